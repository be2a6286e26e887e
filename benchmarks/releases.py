"""Time this checkout against another one, such as that of the last release.

    python benchmarks/releases.py ../kerastorch-0.1.0            # Every row: under five minutes.
    python benchmarks/releases.py ../kerastorch-0.1.0 small jit  # Some rows.

Each checkout runs in a process of its own, which stays warm. The two take turns in each round, so
that a busy machine slows both alike. A ratio above 1 means that this checkout is slower.
"""

import argparse
import dataclasses
import gc
import multiprocessing
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from workloads import MNIST, RESNET, SMALL, WIDE, Workload

HERE = Path(__file__).resolve().parents[1]
Call = Callable[[], object]


def use_checkout(path: Path) -> None:
    sys.path.insert(0, str(path))
    import kerastorch

    assert Path(kerastorch.__file__).parents[1] == path, f"{path} holds no kerastorch."
    warnings.filterwarnings("error", "jit_compile")  # A fallback is not what we measure.


def compiled(workload: Workload, loss: object = "cross_entropy", **options: object):
    import kerastorch

    model = kerastorch.Model(workload.module(), device="cpu")
    model.compile("adam", loss, **options)
    return model


def fit(workload: Workload, **options: object) -> Call:
    model = compiled(workload, **options)
    return partial(model.fit, *workload.data(), workload.batch_size, verbose=0)


def fit_with_classes() -> Call:
    from kerastorch import losses, metrics

    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    return fit(SMALL, loss=loss, metrics=[metrics.SparseCategoricalAccuracy()])


def predict(rows: int) -> Call:
    x, _ = dataclasses.replace(SMALL, rows=rows).data()
    return partial(compiled(SMALL).predict, x, verbose=0)


def train_on_batch() -> Call:
    batch = dataclasses.replace(SMALL, rows=SMALL.batch_size).data()
    return partial(compiled(SMALL).train_on_batch, *batch)


# The title, what builds the call, and how many calls a round has.
ROWS: dict[str, tuple[str, Callable[[], Call], int]] = {
    "small": ("Small MLP", partial(fit, SMALL), 3),
    "jit": ("Small MLP, jit_compile", partial(fit, SMALL, jit_compile=True), 8),
    "wide": ("Wide MLP", partial(fit, WIDE), 3),
    "wide-jit": ("Wide MLP, jit_compile", partial(fit, WIDE, jit_compile=True), 3),
    "mnist": ("MNIST net", partial(fit, MNIST), 2),
    "resnet": ("ResNet-18", partial(fit, RESNET), 1),
    "predict": ("predict, 200,000 rows", partial(predict, 200_000), 10),
    "one-row": ("predict, one row", partial(predict, 1), 4000),
    "batch": ("train_on_batch", train_on_batch, 400),
    "strings": ("Small MLP, with accuracy", partial(fit, SMALL, metrics=["accuracy"]), 3),
    "classes": ("The same with Keras's classes", fit_with_classes, 3),
}


@cache
def prepared(row: str) -> Call:
    call = ROWS[row][1]()
    call()  # It may compile.
    gc.collect()
    gc.freeze()  # Or a collection in the middle of a round would walk all that is imported.
    return call


def seconds_a_call(row: str) -> float:
    call, repeats = prepared(row), ROWS[row][2]
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def ratio(ours: list[float], theirs: list[float]) -> str:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def take_turns(jobs: list[tuple[ProcessPoolExecutor, str]], rounds: int) -> list[list[float]]:
    """Return each job's time in each round, after a first round that is thrown away."""
    times: list[list[float]] = [[] for _ in jobs]
    for number in range(rounds + 1):
        for index in range(len(jobs))[:: -1 if number % 2 else 1]:
            process, row = jobs[index]
            times[index].append(process.submit(seconds_a_call, row).result())
    return [seconds[1:] for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("rows", nargs="*", metavar="row", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows).difference(ROWS):
        parser.error(f"There is no row {unknown.pop()!r}. The rows are: {', '.join(ROWS)}.")
    if not (arguments.other / "kerastorch").is_dir():
        parser.error(f"{arguments.other} is not a checkout of kerastorch.")
    rows = arguments.rows or list(ROWS)
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), use_checkout)
    with start((HERE,)) as this, start((arguments.other.resolve(),)) as other:
        print(f"{'ms a call':32}{'this':>10}{'other':>10}  this / other")
        for row in rows:
            ours, theirs = take_turns([(this, row), (other, row)], arguments.rounds)
            medians = "".join(f"{statistics.median(one) * 1e3:10.3f}" for one in (ours, theirs))
            print(f"{ROWS[row][0]:32}{medians}  {ratio(ours, theirs)}", flush=True)
        for name, process in {"this": this, "other": other}.items() if "classes" in rows else ():
            times = take_turns([(process, "classes"), (process, "strings")], arguments.rounds)
            print(f"Keras's classes / strings, {name}: {ratio(*times)}", flush=True)


if __name__ == "__main__":
    main()
