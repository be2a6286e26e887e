"""Time `fit` beside a textbook loop, and show how its time and memory grow with the data.

Run it as `python benchmarks/loop.py`. It needs no other trainer. Memory is measured on Linux.
"""

import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch
from peers import take_turns
from saving import STATUS, extra_megabytes
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from workloads import SMALL, mlp

import kerastorch as kt


def compiled(module: torch.nn.Module) -> kt.Model:
    model = kt.Model(module, device="cpu")
    model.compile("adam", "cross_entropy")
    return model


def ratio(slow: list[float], fast: list[float]) -> str:
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def against_the_textbook() -> None:
    x, y = map(torch.from_numpy, SMALL.data())
    model, module, losses = compiled(SMALL.module()), SMALL.module(), []
    optimizer = torch.optim.Adam(module.parameters())
    loader = DataLoader(TensorDataset(x, y), SMALL.batch_size, shuffle=True)

    def textbook() -> None:
        losses.clear()
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = F.cross_entropy(module(inputs), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

    times = take_turns({"textbook": textbook, "fit": partial(model.fit, x, y, verbose=0)}, 9)
    reached = {"textbook": statistics.mean(losses), "fit": model.history.history["loss"][-1]}
    for name, seconds in times.items():
        step = statistics.median(seconds) / SMALL.steps * 1e6
        print(f"{name:10}{step:8.0f} µs a step, loss {reached[name]:.3f}")
    print(f"fit is faster by {ratio(times['textbook'], times['fit'])}")


def growth() -> None:
    x, y = SMALL.data()
    fit = partial(compiled(SMALL.module()).fit, verbose=0)
    calls = {
        "base": partial(fit, x[:8192], y[:8192]),
        "rows": partial(fit, np.tile(x[:8192], (10, 1)), np.tile(y[:8192], 10)),
        "epochs": partial(fit, x[:8192], y[:8192], epochs=10),
    }
    times = take_turns(calls, 5)
    for name in ("rows", "epochs"):
        print(f"Ten times the {name} take {ratio(times[name], times['base'])} the time")


class PrivateMemory(kt.callbacks.Callback):
    """The rise in memory that is the process's own, and not the system's cache of a file."""

    def __init__(self) -> None:
        self.before = self.peak = self.read()

    def read(self) -> float:
        return int(re.findall(r"RssAnon:\s+(\d+)", STATUS.read_text())[0]) * 1024 / 1e6

    def on_train_batch_end(self, batch, logs=None) -> None:
        self.peak = max(self.peak, self.read())


def memory(folder: Path) -> None:
    rows, width = 25_000, 4_000
    memmap = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (rows, width))
    memmap[:] = 1
    y, model = np.arange(rows) % 10, compiled(mlp(width, 10))
    model.fit(memmap[:64], y[:64], verbose=0)
    with h5py.File(folder / "x.h5", "w") as file:
        for name, x in {"memmap": memmap, "h5py": file.create_dataset("x", data=memmap)}.items():
            used = PrivateMemory()
            model.fit(x, y, callbacks=[used], verbose=0)
            print(
                f"fit on {x.nbytes / 1e6:.0f} MB in {name}: {used.peak - used.before:.0f} MB more"
            )
    x, model = np.ones((400_000, 32), np.float32), kt.Model(mlp(32, 64, 250), device="cpu")
    model.predict(x[:64], verbose=0)
    extra = extra_megabytes(lambda: model.predict(x, verbose=0))
    print(f"predict with a result of {len(x) * 250 * 4 / 1e6:.0f} MB: {extra:.0f} MB more")


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    against_the_textbook()
    growth()
    if STATUS.exists():
        with tempfile.TemporaryDirectory() as name:
            memory(Path(name))
