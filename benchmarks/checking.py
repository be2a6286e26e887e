"""What checking costs: `fit`'s own checks in milliseconds, and `check` in training steps."""

import argparse
import statistics
import time

import torch
import torchvision
from torch import nn

import kerastorch as kt

MOST_MILLISECONDS, MOST_STEPS = 1, 30


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


SMALL = {
    "MLP": (lambda: nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), (64,)),
    "CNN": (
        lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.Linear(144, 10)),
        (1, 8, 8),
    ),
    "LSTM": (Reader, (8, 8)),
}


def compiled(net):
    model = kt.Model(net, device="cpu")
    model.compile("adam", "cross_entropy", learning_rate=1e-3)
    return model


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def added_to_fit(build, shape, repeats):
    model, x, y = compiled(build()), torch.randn(32, *shape), torch.arange(32) % 10
    pairs = [
        [seconds(model.fit, x, y, verbose=0, check_module=on) for on in (True, False)]
        for _ in range(repeats)
    ]
    return 1000 * statistics.median(checked - plain for checked, plain in pairs)


def steps_of_check(side, rows):
    model = compiled(torchvision.models.resnet18(num_classes=10))
    x, y = torch.randn(rows, 3, side, side), torch.arange(rows) % 10
    compiled(nn.Linear(3, 2)).check(torch.randn(8, 3), torch.arange(8) % 2)  # For torch's imports.
    start = time.perf_counter()
    findings = model.check(x, y)
    whole = time.perf_counter() - start
    assert not findings, findings
    return whole / statistics.median(seconds(model.train_on_batch, x, y) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=128, help="of ResNet-18's images")
    parser.add_argument("--rows", type=int, default=32, help="in one of its training steps")
    parser.add_argument("--repeats", type=int, default=200, help="of each small fit")
    options = parser.parse_args()
    torch.manual_seed(0)
    added = {name: added_to_fit(*case, options.repeats) for name, case in SMALL.items()}
    for name, value in added.items():
        print(f"fit's checks add {value:.2f} ms for a small {name} (limit {MOST_MILLISECONDS})")
    steps = steps_of_check(options.side, options.rows)
    print(f"check on ResNet-18 takes {steps:.1f} training steps (limit {MOST_STEPS})")
    raise SystemExit(max(added.values()) >= MOST_MILLISECONDS or steps >= MOST_STEPS)


if __name__ == "__main__":
    main()
