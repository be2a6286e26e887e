"""Time the Python that goes round one step: `train_on_batch`, and the host's part in an update.

Run it as `python benchmarks/overhead.py`. Each ratio is the median of interleaved rounds, with
their range. The time is this process's CPU time on one thread, so other programs matter little.
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from unittest import mock

import torch
from loop import ratio
from torch import nn
from torch.nn import functional as F
from workloads import mlp

import kerastorch as kt
from kerastorch.optimizers._stepping import prepare_step

Call = Callable[[], object]


def take_turns(calls: dict[str, Call], repeats: int, rounds: int = 15) -> dict[str, list[float]]:
    """Return each call's seconds in each round, after a first round that is thrown away."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            start = time.process_time()
            for _ in range(repeats):
                call()
            times[name].append((time.process_time() - start) / repeats)
    return {name: seconds[1:] for name, seconds in times.items()}


def plain_step(module: nn.Module, x: torch.Tensor, y: torch.Tensor, **options: bool) -> Call:
    module = copy.deepcopy(module)
    optimizer = torch.optim.Adam(module.parameters(), **options)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(module(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def one_batch() -> None:
    convolutions = [
        nn.Conv2d(3, 12, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(972, 5),
    ]
    rows = {
        "12-40-5 MLP, 24 rows": (mlp(12, 40, 5), (24, 12)),
        "60-80-80-80-5 MLP, 48 rows": (mlp(60, 80, 80, 80, 5), (48, 60)),
        "400-200-100-5 MLP, 100 rows": (mlp(400, 200, 100, 5), (100, 400)),
        "Convolutional net, 32 images": (nn.Sequential(*convolutions), (32, 3, 20, 20)),
    }
    print(f"{'train_on_batch':30}{'µs':>6}  {'Speed over plain torch':24}With fused=True there")
    for title, (module, shape) in rows.items():
        x, y = torch.randn(shape), torch.randint(5, shape[:1])
        model = kt.Model(copy.deepcopy(module), device="cpu")
        model.compile("adam", "cross_entropy")
        calls = {
            "ours": partial(model.train_on_batch, x, y),
            "plain": plain_step(module, x, y),
            "fused": plain_step(module, x, y, fused=True),
        }
        assert abs(calls["ours"]() - calls["plain"]()) < 1e-5, "The first losses differ."
        times = take_turns(calls, 30)
        plain, fused = (ratio(times[name], times["ours"]) for name in ("plain", "fused"))
        print(f"{title:30}{statistics.median(times['ours']) * 1e6:6.0f}  {plain:24}{fused}")


def before_an_update() -> None:
    """On an accelerator, an update is `prepare_step` and then the optimizer's own `step`."""
    blocks = (nn.Sequential(nn.Conv1d(8, 8, 5), nn.Linear(8, 8)) for _ in range(49))
    module = nn.Sequential(*blocks, nn.LayerNorm(8), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(parameters := list(module.parameters()), fused=True)
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()

    def nothing(*arguments: object, **options: object) -> None:
        pass

    with mock.patch.multiple(torch, _fused_adam_=nothing, _foreach_add_=nothing):
        times = take_turns({"ours": partial(prepare_step, optimizer), "torch": optimizer.step}, 30)
    ours, theirs = (statistics.median(times[name]) * 1e6 for name in ("ours", "torch"))
    print(
        f"Before a fused update of {len(parameters)} tensors, with the kernels stubbed, our checks "
        f"take {ours:.0f} µs and Adam.step {theirs:.0f} µs: "
        f"{ratio(times['ours'], times['torch'])} its time"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    one_batch()
    before_an_update()
