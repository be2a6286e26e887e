"""How a report grows with the rows. Ten times the rows in ten times the time is linear.

The data is a stream, so whatever is left of the inputs afterwards is held by the report.
"""

import argparse
import gc
import resource
import sys
import time

import numpy as np
import torch

import kerastorch as kt

WIDTH, CLASSES, BATCH = 1000, 5, 1000
POOL = torch.randn(10 * BATCH, WIDTH)


def batches(rows):
    generator = torch.Generator().manual_seed(0)
    for _ in range(rows // BATCH):
        x = POOL[torch.randint(len(POOL), (BATCH,), generator=generator)]
        yield x, torch.randint(CLASSES, (BATCH,), generator=generator)


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)


def seconds_of(model, rows):
    times = {}

    def timed(name, function):
        gc.collect()
        start = time.perf_counter()
        result = function()
        times[name] = time.perf_counter() - start
        return result

    timed("evaluate", lambda: model.evaluate(batches(rows), verbose=0))
    report = timed(
        "report", lambda: model.report(batches(rows), by=np.arange(rows) % 20, verbose=0)
    )
    timed("frames", lambda: (report.samples, report.worst(), report.per_class, report.slices))
    timed("interval", lambda: report.interval("accuracy", resamples=50))
    return times, report.worst(100)["input"].notna().sum()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    model = kt.Model(torch.nn.Linear(WIDTH, CLASSES), device="cpu")
    model.compile("adam", "cross_entropy", ["accuracy"])
    seconds_of(model, BATCH)
    before = peak_megabytes()
    (small, _), (large, kept) = seconds_of(model, rows // 10), seconds_of(model, rows)
    for name, seconds in large.items():
        print(
            f"{name}: {seconds:.2f} s for {rows:,} rows, {seconds / small[name]:.1f} times a tenth"
        )
    inputs = rows * WIDTH * 4 / 2**20
    print(f"Peak memory grew by {peak_megabytes() - before:.0f} MB, for {inputs:.0f} MB of inputs.")
    print(f"{kept} inputs are kept.")
