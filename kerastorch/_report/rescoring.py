"""The scores of some of the rows, for slices and the bootstrap, without running the module."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import suggest
from kerastorch._base.tree import map_tensors
from kerastorch._engine.objective import Tracked
from kerastorch._engine.tracker import named_values
from kerastorch._report.outputs import Picked
from kerastorch.losses._base import Term
from kerastorch.losses._heads import Head
from kerastorch.metrics._resolve import find_metric, resolve_metric

Score = Callable[[Tensor], float]  # Of the rows at these positions, which may repeat.
_BLOCK = 4096


@dataclass
class RowRecord:
    """What was kept of one output, on the CPU."""

    head: Head  # A copy with no name, so that it takes the picked tensors.
    losses: Tensor | None  # Each row's, or NaN where it has no target.
    weights: Tensor | None  # Each row's.
    for_loss: Picked | None  # In the loss's units. None for the module's own loss.
    for_metrics: Picked | None  # In the target's. Both are None for an output with many positions.
    device: torch.device
    metrics_device: torch.device


@dataclass
class Rescorer:
    """A way to compute a score is used only if, over all rows, it gives what `evaluate` gave."""

    scores: Mapping[str, Any]
    records: Mapping[str | None, RowRecord]
    metrics: list[Tracked]
    count: int
    batch_size: int
    has_penalty: bool  # The loss also has a part that does not depend on the rows.
    _found: dict[str, Score | None] = field(default_factory=dict)

    def find(self, key: str) -> Score | None:
        if key not in self._found:
            everything, wanted = torch.arange(self.count), self.scores.get(key)
            self._found[key] = None
            for way in self._ways(key) if isinstance(wanted, float | None) else ():
                # A metric that was not compiled may not suit the output, and should say so.
                value = way(everything) if wanted is None else quietly(way, everything)
                if key == "loss" and self.has_penalty:
                    way, value = partial(_shifted, way, self.scores[key] - value), self.scores[key]
                if wanted is None or np.isclose(value, wanted, 1e-4, 1e-6, equal_nan=True):
                    self._found[key] = way
                    break
        return self._found[key]

    def get(self, key: str) -> Score:
        if (score := self.find(key)) is not None:
            return score
        if key in self.scores:
            raise ValueError(
                f"{key!r} cannot be computed again from the rows that a report keeps: it is no "
                "single number, is of an output with many positions, or comes from your own step."
            )
        raise ValueError(
            f"There is no score named {key!r}.{suggest(key, self.scores)} Pass one of "
            f"{list(self.scores)}, or the name of any metric, after its output's if it has one."
        )

    def _ways(self, key: str) -> Iterator[Score]:
        # A score may depend on which rows share a batch, but large batches are far quicker.
        sizes = dict.fromkeys([max(_BLOCK, self.batch_size), self.batch_size])
        scored = {name: one for name, one in self.records.items() if one.losses is not None}
        parts = [(1.0, one) for name, one in scored.items() if key == f"{name}_loss"]
        if key == "loss":
            parts = [(one.head.weight, one) for one in scored.values()]
        if parts:
            for size in sizes if all(one.for_loss for _, one in parts) else ():
                yield partial(_sum, [(factor, partial(_loss, one, size)) for factor, one in parts])
            yield partial(_sum, [(factor, partial(_mean_loss, one)) for factor, one in parts])
        # A metric with several values logs them under keys that need not start with its own.
        likeliest = sorted(self.metrics, key=lambda one: not key.startswith(one.key))
        for one in likeliest if key in self.scores else self._named(key):
            if (record := self.records[one.head.name]).for_metrics is not None:
                for size in [2**16] if one.metric._per_sample else sizes:
                    yield partial(_metric, record, one, key, size)

    def _named(self, key: str) -> Iterator[Tracked]:
        for name, record in self.records.items():
            metric = key if name is None else key.removeprefix(f"{name}_")
            if (name is None or metric != key) and find_metric(metric):
                yield Tracked(key, resolve_metric(metric), replace(record.head, name=name), True)


def quietly(score: Score, rows: Tensor) -> float:
    """Return NaN where a few rows have no such score, as when they lack a class."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        try:
            return score(rows)
        except (ValueError, ZeroDivisionError):
            return math.nan


def _shifted(score: Score, amount: float, rows: Tensor) -> float:
    return score(rows) + amount


def _sum(parts: list[tuple[float, Score]], rows: Tensor) -> float:
    return sum(factor * score(rows) for factor, score in parts)


def _take(rows: Tensor, device: torch.device, values: Tensor) -> Tensor:
    return values.index_select(0, rows).to(device)


def _batches(picked: Any, rows: Tensor, size: int, device: torch.device) -> Iterator[Picked]:
    for part in rows.split(size):
        yield map_tensors(partial(_take, part, device), picked)


def _mean_loss(record: RowRecord, rows: Tensor) -> float:
    assert record.losses is not None
    losses = record.losses[rows].double()
    return float((losses if record.weights is None else losses * record.weights[rows]).nanmean())


def _loss(record: RowRecord, size: int, rows: Tensor) -> float:
    head = record.head
    sums = np.zeros((len(head.parts) or 1, 2))
    for batch in _batches(record.for_loss, rows, size, record.device):
        sums += [_total_and_count(term) for term in head.terms(*batch, len(batch.y_true))]
    means = sums[:, 0] / np.where(sums[:, 1] > 0, sums[:, 1], np.nan)
    return float(means @ np.array([*head.parts.values()] or [1]))


def _total_and_count(term: Term) -> tuple[float, float]:
    count = float(term.count)
    return float(term.value) * (1 if term.summed else count), count


def _metric(record: RowRecord, tracked: Tracked, key: str, size: int, rows: Tensor) -> float:
    metric, spec = tracked.metric, copy.copy(record.head.metric_spec())
    update = metric._update_known if spec.skips_nan else metric._update
    metric.reset_state()
    for y_pred, y_true, weight in _batches(record.for_metrics, rows, size, record.metrics_device):
        update(y_pred, y_true, weight if tracked.weighted else None, spec)
    prefix = tracked.key.removesuffix(metric.name)
    value = dict(named_values(tracked.key, metric.result(), prefix)).get(key)
    metric.reset_state()  # Some hold every row.
    return value if isinstance(value, float) else math.nan
