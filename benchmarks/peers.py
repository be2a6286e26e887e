"""Race kerastorch against Keras, skorch, Poutyne, Lightning and Keras on JAX, on the CPU.

    python benchmarks/peers.py                 # Every row: ten to fifteen minutes.
    python benchmarks/peers.py small mnist     # Some rows.
    python benchmarks/peers.py --chart docs/img/performance.png   # Draw the rows measured so far.

The trainers take turns in each round, so that a busy machine slows all of them alike. "Speed"
is against the fastest peer that trains a torch module. Keras on JAX has a column of its own.
"""

import argparse
import dataclasses
import gc
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from trainers import COMPILED, DEFAULT, JAX, PEERS, TRAINERS
from workloads import MNIST, RESNET, SMALL, WIDE, Workload

RESULTS = Path(__file__).parents[1] / "build" / "peers.json"
Times = dict[str, list[float]]  # Seconds in each round, by trainer.
Losses = dict[str, float]


def take_turns(calls: dict[str, Callable[[], object]], rounds: int, repeats: int = 1) -> Times:
    """Time each call in each round, after a first round that is thrown away."""
    names = list(calls)
    times: Times = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            gc.collect()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            times[name].append((time.perf_counter() - start) / repeats)
    return {name: seconds[1:] for name, seconds in times.items()}


def train(workload: Workload, extra: list[str], rounds: int) -> tuple[Times, Losses]:
    """Time a step, as one whole `fit` call of one epoch over its number of steps."""
    x, y = workload.data()
    names = [DEFAULT, *PEERS, "textbook loop", *extra]
    trainers = {name: TRAINERS[name](workload.module(), workload.batch_size) for name in names}
    untrained = trainers[DEFAULT].loss(x, y)
    times = take_turns({name: partial(one.fit, x, y, 1) for name, one in trainers.items()}, rounds)
    losses = {name: one.loss(x, y) for name, one in trainers.items()}
    check_losses(losses, untrained)
    return {name: [t / workload.steps for t in ts] for name, ts in times.items()}, losses


def check_losses(losses: Losses, untrained: float) -> None:
    """Demand that every trainer lowered the loss by as much as the typical one, within 10%."""
    typical = untrained - statistics.median(losses.values())
    for name, loss in losses.items():
        if typical < 0.1 * untrained or not abs(untrained - loss - typical) < 0.1 * typical:
            raise SystemExit(f"{name} did not learn as it should from {untrained:.3f}: {losses}")


def whole_call(name: str, rows: int, epochs: int) -> tuple[float, float]:
    """Return the seconds from building a trainer to the end of its `fit`, and the loss."""
    x, y = dataclasses.replace(SMALL, rows=rows).data()
    module = SMALL.module()
    if name == JAX:  # Imports are not timed, and those are all that building this one does.
        trainer, start = TRAINERS[name](module, SMALL.batch_size), time.perf_counter()
    else:
        __import__({COMPILED: "kerastorch"}.get(name, name.lower()))
        start, trainer = time.perf_counter(), TRAINERS[name](module, SMALL.batch_size)
    trainer.fit(x, y, epochs)
    return time.perf_counter() - start, trainer.loss(x, y)


def new_process(cache: str) -> ProcessPoolExecutor:
    # Inductor keeps precompiled headers in the temporary folder, apart from its cache.
    places = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache, "KERAS_BACKEND": "torch"}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_environment, (places,))


def set_environment(values: dict[str, str]) -> None:
    os.environ.update(values)
    tempfile.tempdir = None


def cold(rounds: int, rows: int = 8192, epochs: int = 200) -> tuple[Times, Losses]:
    """Time a long run in a new process with an empty cache, once, against the fastest peer."""
    x, y = dataclasses.replace(SMALL, rows=rows).data()
    if "small" in (results := load()):
        steady = results["small"]["times"]
    else:
        peers = {name: peer(SMALL.module(), SMALL.batch_size) for name, peer in PEERS.items()}
        steady = take_turns({name: partial(p.fit, x, y, 1) for name, p in peers.items()}, rounds)
    times, losses = {}, {}
    for name in (COMPILED, fastest_peer(steady)):
        with tempfile.TemporaryDirectory() as cache, new_process(cache) as process:
            seconds, losses[name] = process.submit(whole_call, name, rows, epochs).result()
        times[name] = [seconds]
    seconds, losses[JAX] = whole_call(JAX, rows, epochs)  # It has a new process anyway.
    times[JAX] = [seconds]
    check_losses(losses, TRAINERS["textbook loop"](SMALL.module(), 1).loss(x, y))
    return times, losses


def compiling(rounds: int) -> tuple[Times, Losses]:
    """Time a fit of two batches, which is all compiling, once in each state of the caches."""
    times = {}
    with tempfile.TemporaryDirectory() as cache:
        for states in (["empty cache"], ["warm cache, new process", "second model, same process"]):
            with new_process(cache) as process:
                for state in states:
                    times[state] = [process.submit(whole_call, COMPILED, 64, 1).result()[0]]
    return times, {}


def predict(rows: int, repeats: int, rounds: int) -> tuple[Times, Losses]:
    x, _ = dataclasses.replace(SMALL, rows=rows).data()
    expected = SMALL.module()(torch.from_numpy(x)).detach().numpy()
    trainers = {name: TRAINERS[name](SMALL.module(), 32) for name in [DEFAULT, *PEERS]}
    for name, trainer in trainers.items():
        np.testing.assert_allclose(trainer.predict(x), expected, atol=1e-5, err_msg=name)
    calls = {name: partial(trainer.predict, x) for name, trainer in trainers.items()}
    return take_turns(calls, rounds, repeats), {}


ROWS = {
    "small": ("32-64-64-10 MLP, a step", partial(train, SMALL, [COMPILED, JAX, "scikit-learn"])),
    "cold": ("32-64-64-10 MLP, 200 epochs from a cold cache", cold),
    "compiling": ("32-64-64-10 MLP, compiling alone", compiling),
    "wide": ("784-256-128-10 MLP, a step", partial(train, WIDE, [COMPILED, JAX])),
    "mnist": ("MNIST convolutional net, a step", partial(train, MNIST, [COMPILED, JAX])),
    # JAX takes seconds for each of these steps on a CPU, so it is no rival here.
    "resnet": ("ResNet-18 on 64x64 images, a step", partial(train, RESNET, [])),
    "predict": ("predict on 200,000 rows", partial(predict, 200_000, 1)),
    "predict-one": ("predict on one row", partial(predict, 1, 100)),
}


def fastest_peer(times: Times) -> str:
    return min(PEERS.keys() & times.keys(), key=lambda name: statistics.median(times[name]))


def speedups(times: Times) -> dict[str, float]:
    """Return how many times faster than the fastest peer each trainer is, by their medians."""
    if not PEERS.keys() & times.keys():
        return dict.fromkeys(times, 0)
    best = statistics.median(times[fastest_peer(times)])
    return {name: best / statistics.median(seconds) for name, seconds in times.items()}


def report(title: str, times: Times, losses: Losses) -> None:
    quickest = min(map(min, times.values()))
    unit, size = ("s", 1) if quickest > 0.5 else ("ms", 1e-3) if quickest > 5e-3 else ("µs", 1e-6)
    heads = f"{'median':>13}{'least to most':>24}{'speed':>9}{'over JAX':>10}{'loss':>8}"
    print(f"\n{title}\n{'':30}{heads}")
    for name, ratio in sorted(speedups(times).items(), key=lambda item: -item[1]):
        scaled = [seconds / size for seconds in times[name]]
        spread = f"{min(scaled):,.1f} to {max(scaled):,.1f}"
        loss = f"{losses[name]:.3f}" if losses else ""
        median, speed = statistics.median(scaled), f"{ratio:.2f}x" if ratio else ""
        jax = f"{statistics.median(times[JAX]) / size / median:.2f}x" if JAX in times else ""
        print(
            f"{name:30}{median:10,.1f} {unit:2}{spread:>24}{speed:>9}{jax:>10}{loss:>8}", flush=True
        )


def draw(path: str) -> None:
    from matplotlib.figure import Figure

    results = load()
    bars = [
        (ROWS[row][0], name, ratio)
        for row in ROWS
        if row in results
        for name, ratio in speedups(results[row]["times"]).items()
        if name in (DEFAULT, COMPILED)
    ]
    if not bars:
        raise SystemExit("No row has been measured yet. Run once without --chart.")
    figure = Figure(figsize=(9, 1.4 + 0.35 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for name, colour in ((DEFAULT, "#2a6fb0"), (COMPILED, "#d9822b")):
        places = [place for place, bar in enumerate(bars) if bar[1] == name]
        ratios = [bars[place][2] for place in places]
        drawn = axes.barh(places, [r - 1 for r in ratios], left=1, color=colour, label=name)
        axes.bar_label(drawn, [f"{ratio:.1f}x" for ratio in ratios], padding=3)
    axes.set_yticks(range(len(bars)), [title for title, _, _ in bars])
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    axes.set_xlim(0.9 * min(1, *(bar[2] for bar in bars)), 1.5 * max(bar[2] for bar in bars))
    axes.set_xlabel("Speed against the fastest of Keras on torch, skorch, Poutyne and Lightning")
    axes.axvline(1, color="black", linewidth=1)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def load() -> dict:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(ROWS)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="PNG")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"there is no row named {unknown.pop()!r}; the rows are {', '.join(ROWS)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for row in arguments.rows or ([] if arguments.chart else ROWS):
        title, measure = ROWS[row]
        times, losses = measure(rounds=arguments.rounds)
        report(title, times, losses)
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps(load() | {row: {"times": times, "losses": losses}}))
    if arguments.chart:
        draw(arguments.chart)


if __name__ == "__main__":
    main()
