"""Metrics that a custom step updates itself, and that its model lists in `metrics`, as in Keras."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kerastorch.metrics._base import Metric


class OwnMetrics:
    """What such a step returns are running results, which must not be averaged again."""

    def __init__(self, metrics: Sequence[Metric] = ()) -> None:
        self.metrics = {f"own {index}": metric for index, metric in enumerate(metrics)}
        self.sources: dict[str, list[str]] = {}  # For each log key, the metrics that it may be.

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

    def results(self) -> dict[str, float]:
        found = {key: places[0] for key, places in self.sources.items() if places}
        return {key: float(self.metrics[place].result()) for key, place in found.items()}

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
        return float(value) == float(result)
    except (TypeError, ValueError, RuntimeError):
        return False
