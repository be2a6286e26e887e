"""Time searches inside `train_together`, outside it, and with skorch.

    python benchmarks/grid_search.py                # Both parts: about four minutes.
    python benchmarks/grid_search.py grid --no-skorch

"grid" is a GridSearchCV over 3 widths and 4 rates with 5 folds, on a network with two hidden
layers, with Adam, cross-entropy and batches of 32. "tabular" cross-validates a TabularRegressor,
which does not gain from stacking. The ways take turns, after a short round that is thrown away, so
the worker processes are warm. A search's time includes its refit. skorch is told to be silent, to
shuffle and to train on all rows, so that all make the same updates.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from loop import ratio
from sklearn.datasets import make_classification, make_friedman1
from sklearn.model_selection import GridSearchCV, cross_val_score
from torch import nn

from kerastorch.sklearn import TabularRegressor, TorchClassifier, train_together

SHARED = {"batch_size": 32, "device": "cpu"}
WIDTHS, RATES = [24, 48, 96], [5e-4, 2e-3, 5e-3, 2e-2]
X, Y = make_classification(2000, 30, n_informative=12, n_classes=6, random_state=0)
Way = Callable[[bool], float]  # It is told whether only to warm up, and returns a score.


class Net(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(30, width), nn.Linear(width, 32)
        self.last = nn.Linear(32, 6)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(self.second(self.first(x).relu()).relu())


def search(kind: str, n_jobs: int | None, epochs: int, warms_up: bool) -> float:
    epochs = 1 if warms_up else epochs
    if kind == "skorch":
        from skorch import NeuralNetClassifier

        estimator = NeuralNetClassifier(
            Net,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            max_epochs=epochs,
            verbose=0,
            train_split=None,
            iterator_train__shuffle=True,
            **SHARED,
        )
    else:
        estimator = TorchClassifier(Net, epochs=epochs, **SHARED)
    grid = {"module__width": WIDTHS, "lr" if kind == "skorch" else "learning_rate": RATES}
    found = GridSearchCV(estimator, grid, scoring="accuracy", n_jobs=n_jobs, error_score="raise")
    with train_together() if kind == "together" else contextlib.nullcontext():
        return found.fit(X.astype("float32"), Y).best_score_


def cross_validate_table(together: bool, warms_up: bool) -> float:
    x, y = make_friedman1(200 if warms_up else 1200, 12, noise=1, random_state=0)
    with train_together() if together else contextlib.nullcontext():
        return cross_val_score(TabularRegressor(random_state=0, device="cpu"), x, y).mean()


def race(ways: dict[str, Way], rounds: int) -> None:
    """Print how long each way takes, against the first."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    scores = {name: way(True) for name, way in ways.items()}
    for number in range(rounds):
        for name in list(ways)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            scores[name] = ways[name](False)
            seconds[name].append(time.perf_counter() - start)
    first = next(iter(ways))
    print(f"{'':30}{'Seconds':>8}{'Score':>7}  Times as long as the first")
    for name, times in seconds.items():
        against = "" if name == first else ratio(times, seconds[first])
        print(f"{name:30}{statistics.median(times):8.1f}{scores[name]:7.3f}  {against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["grid", "tabular"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--no-skorch", action="store_true")
    arguments = parser.parse_args()
    if arguments.part != "tabular":
        ways = {
            "train_together, n_jobs=2": ("together", 2),
            "One by one, n_jobs=2": ("ours", 2),
            "train_together": ("together", None),
            "One by one": ("ours", None),
        }
        if not arguments.no_skorch:
            ways |= {"skorch, n_jobs=2": ("skorch", 2), "skorch": ("skorch", None)}
        calls = {name: partial(search, *way, arguments.epochs) for name, way in ways.items()}
        race(calls, arguments.rounds)
    if arguments.part != "grid":
        inside, outside = (partial(cross_validate_table, flag) for flag in (True, False))
        race({"Tabular, in train_together": inside, "Tabular, outside": outside}, arguments.rounds)


if __name__ == "__main__":
    main()
