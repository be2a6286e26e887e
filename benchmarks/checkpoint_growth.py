"""Whether saving after each epoch slows down as the history grows. Ten times is linear."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
from loop import ratio

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, ModelCheckpoint


def seconds(make, epochs):
    model = kt.Model(torch.nn.Linear(4, 1), device="cpu")
    model.compile("adam", "mse", ["mae"])
    x, y = torch.randn(16, 4), torch.randn(16, 1)
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [make(Path(folder, "model.h5"))]
        start = time.perf_counter()
        model.fit(x, y, epochs=epochs, validation_split=0.25, callbacks=callbacks, verbose=0)
        return time.perf_counter() - start


if __name__ == "__main__":
    for make in (ModelCheckpoint, BackupAndRestore):
        seconds(make, 3)
        long, short = [], []
        for _ in range(5):  # Short runs on both sides of the long one, for as long as it takes.
            times = [seconds(make, epochs) for epochs in [100] * 5 + [1000] + [100] * 5]
            long.append(times.pop(5))
            short.append(statistics.mean(times))
        print(f"{make.__name__}: {ratio(long, short)} the time")
