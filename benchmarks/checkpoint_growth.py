"""Whether saving after each epoch slows down as the history grows. Ten times is linear."""

import tempfile
import time
from pathlib import Path

import torch

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, ModelCheckpoint


def seconds(make, epochs):
    model = kt.Model(torch.nn.Linear(4, 1), device="cpu")
    model.compile("adam", "mse", ["mae"])
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [make(Path(folder, "model.h5"))]
        start, cpu = time.perf_counter(), time.process_time()
        model.fit(x, y, epochs=epochs, validation_split=0.25, callbacks=callbacks, verbose=0)
        return time.perf_counter() - start, time.process_time() - cpu


if __name__ == "__main__":
    for make in (ModelCheckpoint, BackupAndRestore):
        seconds(make, 3)
        short = [sorted(part)[1] for part in zip(*(seconds(make, 100) for _ in "abc"), strict=True)]
        for clock, few, many in zip(("wall", "CPU"), short, seconds(make, 1000), strict=True):
            print(f"{make.__name__}, {clock}: {few:.2f} s, {many:.2f} s, {many / few:.1f} times")
