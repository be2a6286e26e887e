"""Dividing a fit's time among its data, its steps, its validation and its callbacks."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from kerastorch._data.batch import Batch
from kerastorch._engine.run import Run


class Stopwatch:
    """Each moment goes to the innermost use that is under way, which is "step" if none is."""

    def __init__(self, run: Run) -> None:
        self._seconds = dict.fromkeys(("data", "step", "validation", "callback"), 0.0)
        self._device, self._uses, self._since = run.learner.device, ["step"], time.perf_counter()
        run.timed, run.watched = self._timed, self._batches
        run.hooks.wrap(self._hook)  # type: ignore[attr-defined]

    def read(self) -> dict[str, float]:
        self._book()
        return dict(self._seconds)

    def _book(self) -> None:
        if self._device.type != "cpu":  # Or its queued work would count for whoever waits next.
            torch.get_device_module(self._device).synchronize(self._device)
        now = time.perf_counter()
        self._seconds[self._uses[-1]] += now - self._since
        self._since = now

    @contextmanager
    def _timed(self, use: str) -> Iterator[None]:
        self._book()
        self._uses.append(use)
        try:
            yield
        finally:
            self._book()
            self._uses.pop()

    def _batches(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            with self._timed("data"):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _hook(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._timed("callback")(function)
