"""Metrics that a custom step updates itself, and that its model holds, as in Keras."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from kerastorch._base.tree import map_tensors
from kerastorch.losses._keras_arguments import refuse_keras_object
from kerastorch.metrics._base import BuiltIn, Metric

Lock = AbstractContextManager[Any]
_MOST_SEARCHED = 1_000  # A longer list is data.


class AttributeMetrics:
    """They are reset before each pass. Their results are running ones, and are not averaged."""

    def __init__(self, metrics: Sequence[Metric] = (), lock: Lock | None = None) -> None:
        """The model's steps cannot be given copies, so an evaluation holds `lock` throughout."""
        self.lock: Lock = lock if metrics and lock else nullcontext()
        # Backups hold these keys.
        self.metrics = {f"own {index}": metric for index, metric in enumerate(metrics)}
        self.sources: dict[str, list[str]] = {}  # For each log key, the metrics that it may be.
        self._logged_unasked: list[BuiltIn] = []

    @classmethod
    def of(
        cls, model: Any, lock: Lock, compiled: Sequence[Metric], workers: int
    ) -> "AttributeMetrics":
        """Take what `model.metrics` lists, and the metrics that the model's attributes hold."""
        held, listed = list(_held(vars(model).values())), getattr(model, "metrics", None)
        listed = listed if isinstance(listed, list | tuple) else held
        for one in listed:
            refuse_keras_object(one, "metrics")
        unique = {id(one): one for one in [*listed, *held] if isinstance(one, Metric)}
        found = cls(list(unique.values()), lock)
        for one in compiled:  # The tracker feeds and logs these.
            unique.pop(id(one), None)
        found._logged_unasked = [
            one for one in listed if id(one) in unique and isinstance(one, BuiltIn)
        ]
        for one in unique.values():
            if workers > 1 and not one._mergeable:
                raise TypeError(
                    f"The model holds a {type(one).__name__} for its steps to update, but each of "
                    f"the {workers} workers would show it only its share of the rows. Pass it in "
                    "compile(metrics=[...]), where it gets all rows, or keep the totals in "
                    "kerastorch.metrics.Mean or Sum, which are added up over the workers."
                )
        return found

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

    def results(self) -> dict[str, Any]:
        """Return the running results by log key."""
        found = {key: self.metrics[places[0]] for key, places in self.sources.items() if places}
        with self.lock:
            for one in self._logged_unasked:  # No step returns what compute_loss has updated.
                if one._is_fed() and one.name not in self.sources and one not in found.values():
                    found[one.name] = one
            return {key: metric.result() for key, metric in found.items()}

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Give their totals back afterwards, to the pass that this one interrupts."""
        states = [metric.state_dict() for metric in self.metrics.values()]
        try:
            yield
        finally:
            for metric, state in zip(self.metrics.values(), states, strict=True):
                metric.load_state_dict(state)


def _held(values: Iterable[Any], depth: int = 3) -> Iterator[Metric]:
    """Yield the metrics among `values`, and those in the lists and dicts among them."""
    for value in values:
        if isinstance(value, Metric):
            yield value
        elif depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_SEARCHED:
            yield from _held(value.values() if isinstance(value, dict) else value, depth - 1)


def _is_result(value: Any, metric: Metric) -> bool:
    try:
        value, result = map_tensors(Tensor.detach, (value, metric.result()))
        if isinstance(value, np.ndarray):
            return np.array_equal(value, result)
        return float(value) == float(result)
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError):  # It may have seen no data.
        return False
