"""What preprocessors cost: adapting in time and in memory, and a fit against one on scaled data."""

import argparse
import importlib.util
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from loop import ratio
from sklearn.feature_extraction.text import CountVectorizer
from torch import nn

import kerastorch as kt
from kerastorch.preprocessing import Labels, Lookup, Standardize, Text

RANDOM = np.random.default_rng(0)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(title: str, slow: Callable, fast: Callable, rounds: int, limit: float) -> bool:
    """Print the ratio of two times, from rounds in which each has its turn."""
    slow(), fast()
    ours, theirs = zip(*((seconds(slow), seconds(fast)) for _ in range(rounds)), strict=True)
    print(f"{title}: {ratio(ours, theirs)}, in {statistics.median(ours):.2f} s. Limit {limit}x")
    return statistics.median(map(float.__truediv__, ours, theirs)) <= limit


def adapting_is_linear(size: float, rounds: int) -> bool:
    rows = int(1_000_000 * size)
    ids = RANDOM.integers(0, 1000, rows)
    kinds = {
        Standardize: RANDOM.random((rows, 16), np.float32),
        Lookup: [f"user {one}" for one in ids],
        Labels: ids % 10,
    }
    results = []
    for kind, data in kinds.items():
        tenth = data[: rows // 10]
        long, short = (lambda k=kind, d=one: k().adapt(d) for one in (data, tenth))
        results.append(compare(f"{kind.__name__} at ten times the rows", long, short, rounds, 12))
    return all(results)


def adapting_needs_little_memory(size: float, rounds: int) -> bool:
    """The pages of a mapped file are the system's cache, so this counts what is allocated."""
    with tempfile.TemporaryDirectory() as folder:
        rows, path = int(2**22 * size), Path(folder, "x.npy")
        x = np.lib.format.open_memmap(path, "w+", np.float32, (rows, 64))
        block = RANDOM.random((2**14, 64), np.float32)
        for start in range(0, rows, len(block)):
            x[start : start + len(block)] = block[: rows - start]
        before, peak, scaler = private_bytes(), 0, Standardize()
        update = scaler.update_state

        def watched(rows: torch.Tensor) -> None:  # Torch's allocations escape tracemalloc.
            nonlocal peak
            update(rows)
            peak = max(peak, private_bytes() - before)

        scaler.update_state = watched
        tracemalloc.start()
        took = seconds(lambda: scaler.adapt(x))
        peak = max(peak, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    print(
        f"A {x.nbytes / 1e9:.2f} GB memory map: {peak / 1e6:.1f} MB, in {took:.1f} s. Limit 50 MB"
    )
    return peak < 50e6


def private_bytes() -> int:
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def fitting_costs_little(size: float, rounds: int) -> bool:
    x = RANDOM.normal(100, 10, (int(20_000 * size), 32)).astype(np.float32)
    y = x[:, :4].sum(1)
    scaled = (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()

    def fit(data: tuple, metrics: list[str], raw: bool) -> None:
        net = nn.Sequential(
            nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
        )
        names = ("preprocessor", "target_preprocessor") if raw else ()
        model = kt.Model(net, device="cpu", **{name: Standardize() for name in names})
        model.compile("adam", "mse", metrics, learning_rate=1e-3)
        model.fit(*data, epochs=2, validation_split=0.1, verbose=0)

    results = [
        compare(
            f"A fit with Standardize and metrics={metrics}, against one on scaled arrays",
            lambda m=metrics: fit((x, y), m, raw=True),
            lambda m=metrics: fit(scaled, m, raw=False),
            rounds,
            1.1,
        )
        for metrics in ([], ["mae"])
    ]
    return all(results)


def text_is_no_slower(size: float, rounds: int) -> bool:
    """Learn a vocabulary and then apply it, as Keras does. Its layer runs only on TensorFlow."""

    def ours(sentences: list[str]) -> None:
        Text().adapt(sentences)(sentences)

    def theirs(sentences: list[str]) -> None:
        CountVectorizer().fit(sentences).transform(sentences)

    peer, results = "CountVectorizer", []
    if importlib.util.find_spec("tensorflow") and importlib.util.find_spec("keras"):
        os.environ.setdefault("KERAS_BACKEND", "torch")
        from keras.layers import TextVectorization

        peer = "TextVectorization"

        def theirs(sentences: list[str]) -> None:
            layer = TextVectorization()
            layer.adapt(sentences)
            layer(sentences)

    alphabets = {
        "English": "abcdefghijklmnopqrstuvwxyz",
        "French": "abcdefghijklmnopqrstuvwxyzéè",
        "Russian": "абвгдежзиклмнопрстуфя",
    }
    for language, letters in alphabets.items():
        # Made-up words, whose frequencies follow Zipf's law as real ones do.
        lengths, shares = RANDOM.integers(2, 10, 20_000), 1 / np.arange(1, 20_001)
        words = np.array(["".join(RANDOM.choice(list(letters), n)) for n in lengths], object)
        rows = RANDOM.choice(words, (int(20_000 * size), 20), p=shares / shares.sum())
        rows[:, 8] += ","
        sentences = [" ".join(row).capitalize() + "." for row in rows]
        pair = (lambda f=one, s=sentences: f(s) for one in (ours, theirs))
        results.append(compare(f"Text on {language} letters, against {peer}", *pair, rounds, 1))
    return all(results)


ROWS = {
    "linear": adapting_is_linear,
    "memory": adapting_needs_little_memory,
    "fit": fitting_costs_little,
    "text": text_is_no_slower,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {list(ROWS)}; all by default")
    parser.add_argument("--size", type=float, default=1.0, help="scales the data")
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    if missed := [name for name in asked.rows or ROWS if not ROWS[name](asked.size, asked.rounds)]:
        raise SystemExit(f"Over the limit: {missed}")
