"""Metrics that a custom step updates itself, and that its model holds, as in Keras."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from kerastorch._base.messages import warn
from kerastorch._base.tree import map_tensors
from kerastorch.losses._keras_arguments import refuse_keras_object
from kerastorch.metrics._base import Metric
from kerastorch.metrics._keras import KerasMetric
from kerastorch.metrics._means import Mean, Sum

Lock = AbstractContextManager[Any]
_OF_KERAS = (KerasMetric, Mean, Sum)


class OwnMetrics:
    """What such a step returns are running results, which must not be averaged again."""

    def __init__(self, metrics: Sequence[Metric] = (), lock: Lock | None = None) -> None:
        """The model's steps cannot be given copies, so an evaluation holds `lock` throughout."""
        self.lock: Lock = lock if metrics and lock else nullcontext()
        self.metrics = {f"own {index}": metric for index, metric in enumerate(metrics)}
        self.sources: dict[str, list[str]] = {}  # For each log key, the metrics that it may be.
        self.unlisted: set[str] = set()  # The names of metrics that the model must reset itself.

    @classmethod
    def of(cls, model: Any, lock: Lock) -> "OwnMetrics":
        """Take what `model.metrics` lists, or else the metrics that its attributes hold."""
        listed = getattr(model, "metrics", None)
        if isinstance(listed, list | tuple):
            for one in listed:
                refuse_keras_object(one, "metrics")
            return cls([one for one in listed if isinstance(one, Metric)], lock)
        held = {id(one): (name, one) for name, one in _held(model)}.values()
        if any(isinstance(one, _OF_KERAS) for _, one in held):
            return cls([one for _, one in held], lock)
        # A program written for 0.1.0, which lacks those classes, may count on no reset.
        own = cls()
        own.unlisted = {key for name, one in held for key in (name, one.name)}
        return own

    def reset(self) -> None:
        self.sources = {}
        with self.lock:
            for metric in self.metrics.values():
                metric.reset_state()

    def match(self, result: Mapping[str, Any]) -> None:
        """A key is the metric of that name, or else one whose result it has been at every batch."""
        for key, value in result.items():
            named = [place for place, metric in self.metrics.items() if metric.name == key]
            others = (p for p, metric in self.metrics.items() if metric.name not in result)
            self.sources[key] = named or [
                place
                for place in self.sources.get(key, others)
                if _is_result(value, self.metrics[place])
            ]

    def results(self, averaged: Mapping[str, Any]) -> dict[str, Any]:
        """Return the running results by log key, to replace those in `averaged`."""
        for key in sorted(self.unlisted & averaged.keys()):
            self.unlisted.remove(key)
            warn(
                f"The step returns {key!r}, which is averaged over the batches. If it is the "
                "running result of the model's metric of that name, list the metric in a "
                "`metrics` property, so that it is reset for each pass and logged as it is."
            )
        found = {key: self.metrics[places[0]] for key, places in self.sources.items() if places}
        for one in self.metrics.values():
            # No step returns what compute_loss has updated.
            is_fed = isinstance(one, _OF_KERAS) and one._sums.totals()
            if is_fed and one.name not in self.sources and one not in found.values():
                found[one.name] = one
        return {key: metric.result() for key, metric in found.items()}

    def unjoined(self) -> list[str]:
        """Return the keys of the metrics whose states cannot be joined across workers."""
        found = self.sources.items()
        return [key for key, places in found if places and not self.metrics[places[0]]._mergeable]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Give their totals back afterwards, to the pass that this one interrupts."""
        states = [metric.state_dict() for metric in self.metrics.values()]
        try:
            yield
        finally:
            for metric, state in zip(self.metrics.values(), states, strict=True):
                metric.load_state_dict(state)


def _held(model: Any) -> Iterator[tuple[str, Metric]]:
    """Yield the metrics that are attributes, or that fill a list or dict which is one."""
    for name, value in vars(model).items():
        parts = value.values() if isinstance(value, dict) else value
        for one in parts if isinstance(value, dict | list | tuple) else [value]:
            if not isinstance(one, Metric):
                break
            yield name, one


def _is_result(value: Any, metric: Metric) -> bool:
    try:
        value, result = map_tensors(Tensor.detach, (value, metric.result()))
        if isinstance(value, np.ndarray):
            return np.array_equal(value, result)
        return float(value) == float(result)
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError):  # It may have seen no data.
        return False
