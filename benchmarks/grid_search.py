"""Time one GridSearchCV with kerastorch and with skorch, from a cold start to the refitted model.

Digits, 6 candidates, 3 folds, 30 epochs, batch size 32, the same network, Adam and cross-entropy,
on the CPU. Each search is a new process, so imports and warm-up count, and the two take turns.
The rest is left at the defaults, except that skorch is told to be silent, to shuffle and to train
on all rows, so that both make the same updates. With --skorch-split it keeps its default of
validating on a fifth of the rows in their given order, and makes a fifth fewer updates.
"""

import argparse
import statistics
import subprocess
import sys
import time

SHARED = {"batch_size": 32, "device": "cpu"}
WIDTHS, RATES = [32, 64, 128], [1e-3, 1e-2]


def search(library, epochs, skorch_split):
    import torch
    from sklearn.datasets import load_digits
    from sklearn.model_selection import GridSearchCV
    from torch import nn

    class Net(nn.Module):
        def __init__(self, width=64):
            super().__init__()
            self.hidden, self.last = nn.Linear(64, width), nn.Linear(width, 10)

        def forward(self, x):
            return self.last(self.hidden(x).relu())

    if library == "kerastorch":
        from kerastorch.sklearn import TorchClassifier

        estimator, rate = TorchClassifier(Net, epochs=epochs, **SHARED), "learning_rate"
    else:
        from skorch import NeuralNetClassifier

        same_updates = (
            {} if skorch_split else {"train_split": None, "iterator_train__shuffle": True}
        )
        estimator = NeuralNetClassifier(
            Net,
            criterion=nn.CrossEntropyLoss,
            optimizer=torch.optim.Adam,
            max_epochs=epochs,
            verbose=0,
            **SHARED,
            **same_updates,
        )
        rate = "lr"
    X, y = load_digits(return_X_y=True)
    grid = {"module__width": WIDTHS, rate: RATES}
    found = GridSearchCV(estimator, grid, cv=3, scoring="accuracy", error_score="raise")
    print(found.fit((X / 16).astype("float32"), y).best_score_)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--skorch-split", action="store_true")
    parser.add_argument("--only", choices=["kerastorch", "skorch"], help="run one search, untimed")
    arguments = parser.parse_args()
    if arguments.only:
        return search(arguments.only, arguments.epochs, arguments.skorch_split)
    seconds = {"kerastorch": [], "skorch": []}
    for _ in range(arguments.rounds):
        for library, times in seconds.items():
            start = time.perf_counter()
            printed = subprocess.check_output([sys.executable, *sys.argv, "--only", library])
            times.append(time.perf_counter() - start)
            print(
                f"{library:10} {times[-1]:6.1f} s, best accuracy {float(printed):.3f}", flush=True
            )
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"kerastorch is {statistics.median(ratios):.2f} times as fast")


if __name__ == "__main__":
    main()
