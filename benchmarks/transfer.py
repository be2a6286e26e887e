"""Run examples/fine_tune_resnet.py from ImageNet's weights and from random ones, seed by seed.

    python benchmarks/transfer.py /usr/share/tuxpaint/stamps   # Pictures of six kinds of thing.
    python benchmarks/transfer.py                              # The example's digits.

The pictures are Tux Paint's stamps, in Debian's package tuxpaint-stamps-default. Their folders are
the labels. Both starts train for five epochs at 128 pixels, and get the same split for a seed.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "fine_tune_resnet.py"
KINDS = ["animals/birds", "animals/mammals", "food/fruit", "household", "plants", "vehicles"]


def collect(stamps: Path, folder: Path) -> None:
    for kind in KINDS:
        (folder / Path(kind).name).mkdir()
        for index, file in enumerate(sorted((stamps / kind).rglob("*.png"))):
            if not re.search("_mirror|_flip", file.name):  # Its twin could be in the other part.
                shutil.copy(file, folder / Path(kind).name / f"{index}.png")
    print(len(list(folder.rglob("*.png"))), "pictures")


def accuracy(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as place:
        command = [sys.executable, str(EXAMPLE), "--size", "128", *arguments]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        printed = subprocess.check_output(command, cwd=place, env=environment, text=True)
    return float(printed.split()[-1].removesuffix("%"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stamps", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        if args.stamps:
            collect(args.stamps, Path(folder))
        data = [folder] if args.stamps else []
        runs = {
            name: pool.map(accuracy, [[*data, *flags, f"--seed={s}"] for s in range(args.seeds)])
            for name, flags in {"pretrained": [], "from scratch": ["--scratch"]}.items()
        }
        for name, results in runs.items():
            scores = list(results)
            print(f"{name:14} mean {statistics.mean(scores):.1f}%, by seed {scores}")


if __name__ == "__main__":
    main()
