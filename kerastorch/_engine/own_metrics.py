"""Metrics that a custom step updates itself, and that its model holds, as in Keras."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kerastorch.losses._keras_arguments import refuse_keras_object
from kerastorch.metrics._base import Metric
from kerastorch.metrics._keras import KerasMetric
from kerastorch.metrics._means import Mean, Sum

_OF_KERAS = (KerasMetric, Mean, Sum)


class OwnMetrics:
    """What such a step returns are running results, which must not be averaged again."""

    def __init__(self, metrics: Sequence[Metric] = ()) -> None:
        self.metrics = {f"own {index}": metric for index, metric in enumerate(metrics)}
        self.sources: dict[str, list[str]] = {}  # For each log key, the metrics that it may be.

    @classmethod
    def of(cls, model: Any) -> "OwnMetrics":
        """Take what `model.metrics` lists, or else the attributes that have Keras's classes."""
        listed = getattr(model, "metrics", None)
        if not isinstance(listed, list | tuple):
            listed = [one for one in vars(model).values() if isinstance(one, _OF_KERAS)]
        for one in listed:
            refuse_keras_object(one, "metrics")
        return cls([one for one in listed if isinstance(one, Metric)])

    def reset(self) -> None:
        self.sources = {}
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
                if _equal(value, self.metrics[place].result())
            ]

    def results(self) -> dict[str, Any]:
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


def _equal(value: Any, result: Any) -> bool:
    try:
        if isinstance(value, np.ndarray):
            return np.array_equal(value, result)
        return float(value) == float(result)
    except (TypeError, ValueError, RuntimeError):
        return False
