"""Time and memory of saving and loading a ResNet-50 with Adam's state, against torch's own calls.

Run it as `python benchmarks/saving.py [--folder DIR] [--rounds N]`. Memory is measured on Linux.
"""

import argparse
import gc
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision

import kerastorch as kt

STATUS = Path("/proc/self/status")


def extra_megabytes(action: Callable[[], object]) -> float:
    """Return how far the process's resident memory rises while `action` runs."""

    def read(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", STATUS.read_text())[0])

    STATUS.with_name("clear_refs").write_text("5")  # Resets the peak.
    before = read("VmRSS")
    action()
    return (read("VmHWM") - before) * 1024 / 1e6


def measure(folder: Path, rounds: int) -> None:
    model = kt.Model(torchvision.models.resnet50(), device="cpu")
    model.compile("adam", "cross_entropy")
    model.fit(torch.randn(2, 3, 32, 32), torch.arange(2), verbose=0)
    ours, theirs = folder / "model.h5", folder / "model.pt"

    def torch_save() -> None:
        with theirs.open("wb") as file:
            torch.save([model.module.state_dict(), model.optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())

    kt.Model(torch.nn.Linear(1, 1)).save(ours)  # Imports h5py, which is no part of a save's cost.
    if STATUS.exists():
        extra = extra_megabytes(lambda: model.save(ours))
        print(f"file: {ours.stat().st_size / 1e6:.0f} MB; extra memory to save: {extra:.0f} MB")

    actions = {
        "torch.save + fsync": torch_save,
        "Model.save": lambda: model.save(ours),
        "torch.load": lambda: torch.load(theirs, weights_only=True),
        "Model.load": lambda: kt.Model.load(ours, device="cpu"),
    }
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds + 1):
        for name, action in actions.items():
            gc.collect()
            start = time.perf_counter()
            action()
            times[name].append(time.perf_counter() - start)
    median = {name: statistics.median(values[1:]) for name, values in times.items()}
    for name, peer, limit in [
        ("Model.save", "torch.save + fsync", 1.5),
        ("Model.load", "torch.load", 2.0),
    ]:
        print(
            f"{name}: {median[name]:.2f} s; {peer}: {median[peer]:.2f} s; "
            f"ratio {median[name] / median[peer]:.2f} (aim: at most {limit})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; by default, the temporary folder")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        measure(Path(temporary), arguments.rounds)
