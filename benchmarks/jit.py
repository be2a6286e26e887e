"""Time `jit_compile=True` against Keras on JAX, and against our own eager step.

    python benchmarks/jit.py              # Every row: three minutes, once the cache is warm.
    python benchmarks/jit.py mlp search   # Some rows.
    python benchmarks/jit.py --tuning     # The shapes that the code was tuned on.

The two sides take turns. A figure is the median of the rounds' ratios, with their range, and above
1x `jit_compile=True` is the faster. A step is timed after a round that is thrown away, so without
compiling. Each round of searches is a new process, and pays for loading and running the compiler.
"""

import argparse
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from peers import check_losses, take_turns
from torch import nn
from trainers import COMPILED, DEFAULT, JAX, TRAINERS
from workloads import CLASSES, MNIST, SMALL, Workload, mlp


def colour_net() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 12, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(12, 24, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(24 * 5 * 5, 40), nn.ReLU(), nn.Linear(40, CLASSES)),
    )


def steps(workload: Workload, rival: str, rounds: int) -> dict[str, list[float]]:
    x, y = workload.data()
    names = (COMPILED, rival)
    trainers = {name: TRAINERS[name](workload.module(), workload.batch_size) for name in names}
    untrained = trainers[COMPILED].loss(x, y)
    times = take_turns({name: partial(one.fit, x, y, 2) for name, one in trainers.items()}, rounds)
    check_losses({name: one.loss(x, y) for name, one in trainers.items()}, untrained)
    return {name: [t / (2 * workload.steps) for t in ts] for name, ts in times.items()}


class Net(nn.Module):
    def __init__(self, features: int, width: int = 64) -> None:
        super().__init__()
        self.hidden, self.last = nn.Linear(features, width), nn.Linear(width, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.hidden(x).relu())


def searches(features: int, rows: int, batch_size: int, widths: list[int]) -> dict[str, float]:
    from sklearn.model_selection import GridSearchCV

    from kerastorch.sklearn import TorchClassifier

    warnings.filterwarnings("error", "jit_compile")  # A fallback is not what we measure.
    x, y = table(features, rows=rows, batch_size=batch_size).data()
    grid = {"module__width": widths, "learning_rate": [3e-4, 1e-3, 3e-3, 1e-2]}
    shared = {"batch_size": batch_size, "module__features": features, "device": "cpu"}
    TorchClassifier(Net, epochs=1, **shared).fit(x, y)  # What both need is loaded for both.
    seconds, scores = {}, {}
    for name in (DEFAULT, COMPILED):
        one = TorchClassifier(
            Net, epochs=30, random_state=0, jit_compile=name == COMPILED, **shared
        )
        start = time.perf_counter()
        found = GridSearchCV(one, grid, error_score="raise").fit(x, y)
        seconds[name] = time.perf_counter() - start
        scores[name] = found.cv_results_["mean_test_score"]
    torch.testing.assert_close(scores[COMPILED], scores[DEFAULT], rtol=0, atol=0.02)
    return seconds


def search(*arguments: object, rounds: int) -> dict[str, list[float]]:
    found = []
    for _ in range(min(rounds, 3)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found.append(process.submit(searches, *arguments).result())
    return {name: [one[name] for one in found] for name in (COMPILED, DEFAULT)}


def table(*widths: int, rows: int, batch_size: int, dropout: float = 0) -> Workload:
    make = partial(mlp, *widths, CLASSES, dropout=dropout)
    return Workload(make, widths[:1], rows, batch_size, signal=0.4)


TITLES = {
    "mlp": "Small MLP, a step",
    "dropout": "Small MLP with dropout, a step",
    "conv": "Small convolutional net, a step",
    "search": "Grid search of 41 fits",
}
TUNING = {
    "mlp": partial(steps, SMALL, JAX),
    "dropout": partial(steps, table(32, 64, 64, rows=16_384, batch_size=32, dropout=0.2), JAX),
    "conv": partial(steps, MNIST, DEFAULT),
    "search": partial(search, 64, 1_800, 32, [32, 64]),
}
HELD_OUT = {
    "mlp": partial(steps, table(20, 80, 40, rows=24_576, batch_size=48), JAX),
    "dropout": partial(steps, table(50, 100, 30, rows=12_288, batch_size=24, dropout=0.3), JAX),
    "conv": partial(steps, Workload(colour_net, (3, 24, 24), 2_048, 32, signal=0.3), DEFAULT),
    "search": partial(search, 30, 1_500, 24, [24, 100]),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(TITLES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - TITLES.keys():
        parser.error(f"there is no row named {unknown.pop()!r}; the rows are {', '.join(TITLES)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for row in arguments.rows or TITLES:
        times = (TUNING if arguments.tuning else HELD_OUT)[row](rounds=arguments.rounds)
        (_, ours), (rival, theirs) = times.items()
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        unit, size = ("s", 1) if min(ours) > 1 else ("ms", 1e-3)
        own, other = (statistics.median(one) / size for one in (ours, theirs))
        print(
            f"{TITLES[row]:32} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to "
            f"{max(ratios):.2f}) over {'eager' if rival == DEFAULT else rival}: "
            f"{own:.3g} {unit} against {other:.3g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
