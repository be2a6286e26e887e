"""Time one GridSearchCV: stacked, one fit after another, and with skorch.

Digits, 12 candidates, 5 folds, 30 epochs, batch size 32, the same network, Adam and cross-entropy,
on the CPU. Each search is a new process, and they take turns. The time is that of `fit`, with its
warm-up and the refit, but not the script's imports. The rest is left at the defaults, except that
skorch is told to be silent, to shuffle and to train on all rows, so that all make the same updates.
"""

import argparse
import contextlib
import subprocess
import sys
import time

SHARED = {"batch_size": 32, "device": "cpu"}
WIDTHS, RATES = [32, 64, 128], [1e-3, 3e-3, 1e-2, 3e-2]
WAYS = ["together", "one by one", "skorch", "skorch, n_jobs=2"]


def search(way, epochs):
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

    block = contextlib.nullcontext()
    if way.startswith("skorch"):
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
        rate = "lr"
    else:
        from kerastorch.sklearn import TorchClassifier, train_together

        estimator, rate = TorchClassifier(Net, epochs=epochs, **SHARED), "learning_rate"
        block = train_together() if way == "together" else block
    X, y = load_digits(return_X_y=True)
    grid, jobs = {"module__width": WIDTHS, rate: RATES}, 2 if "n_jobs" in way else None
    found = GridSearchCV(estimator, grid, scoring="accuracy", n_jobs=jobs, error_score="raise")
    start = time.perf_counter()
    with block:
        found.fit((X / 16).astype("float32"), y)
    print(time.perf_counter() - start, found.best_score_)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--only", choices=WAYS, help="run one search in this process")
    arguments = parser.parse_args()
    if arguments.only:
        return search(arguments.only, arguments.epochs)
    seconds = {way: [] for way in WAYS}
    for _ in range(arguments.rounds):
        for way, times in seconds.items():
            printed = subprocess.check_output([sys.executable, *sys.argv, "--only", way])
            took, accuracy = map(float, printed.split())
            times.append(took)
            print(f"{way:18} {took:6.1f} s, best accuracy {accuracy:.3f}", flush=True)
    from loop import ratio  # It imports torch and kerastorch, which each search does for itself.

    for way in WAYS[1:]:
        print(f"{way} takes {ratio(seconds[way], seconds['together'])} the time of together")


if __name__ == "__main__":
    main()
