"""Show where a step of the MNIST net goes, operator by operator, beside a textbook loop.

Run it as `python benchmarks/operators.py`.
"""

import statistics
import time
from collections import Counter

import torch
from trainers import DEFAULT, TRAINERS
from workloads import MNIST

ROUNDS = 3


def milliseconds(trainer, x, y) -> Counter[str]:
    """Profile one epoch, and return each kind of work's share of a step."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        start = time.perf_counter()
        trainer.fit(x, y, 1)
        total = 1e3 * (time.perf_counter() - start) / MNIST.steps
    spent: Counter[str] = Counter()
    for event in profile.key_averages():
        if event.key in ("aten::convolution", "aten::convolution_backward"):
            spent["convolutions"] += event.cpu_time_total / 1e3 / MNIST.steps
        elif event.key.startswith("aten::max_pool2d_with_indices"):
            spent["max-pooling"] += event.cpu_time_total / 1e3 / MNIST.steps
    spent["everything else"] = total - spent.total()
    return spent


def main() -> None:
    x, y = MNIST.data()
    names = (DEFAULT, "textbook loop")
    trainers = {name: TRAINERS[name](MNIST.module(), MNIST.batch_size) for name in names}
    rounds = [{n: milliseconds(t, x, y) for n, t in trainers.items()} for _ in range(ROUNDS + 1)]
    print(f"{'ms a step':20}", *(f"{name:>15}" for name in names))
    for kind in rounds[0][DEFAULT]:
        medians = (statistics.median(one[name][kind] for one in rounds[1:]) for name in names)
        print(f"{kind:20}", *(f"{median:15.1f}" for median in medians))


if __name__ == "__main__":
    main()
