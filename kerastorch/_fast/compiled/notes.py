"""What a step gives its tracker, recorded during capture and replayed after every run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import leaves, map_leaves, map_tensors
from kerastorch._data.batch import Batch
from kerastorch._engine.tracker import Key, Scored, Tracker
from kerastorch._fast.compiled.compiler import Output
from kerastorch.metrics._base import SumMetric
from kerastorch.metrics._sums import Sums

Note = tuple[str, Any, tuple[Any, ...]]  # What to call, for which key or metric, and with what.


class RecordingTracker(Tracker):
    """Stands in for a tracker, and changes nothing but its list of notes."""

    def __init__(self, tracker: Tracker) -> None:
        vars(self).update(vars(tracker))
        self.notes: list[Note] = []
        # Any other metric is Python of its own, and gets the outputs after the step.
        self.sums_metrics = type(tracker) is Tracker and all(
            isinstance(one.metric, SumMetric)
            and one.metric._is_plain()
            and (one.metric._masks_nan or not one.head.metric_spec().skips_nan)
            for one in self.metrics
        )

    def add(self, key: Key, mean: Any, count: Any) -> None:
        self.notes.append(("add", key, own_outputs((mean, count))))

    def keep(self, scored: Scored) -> None:
        if not any(note[0] == "keep" for note in self.notes):
            # A graph gives tensors, and not such objects as a language model's cache.
            found = map_leaves(lambda v: v.detach() if torch.is_tensor(v) else None, scored.y_pred)
            self.notes.append(("keep", None, own_outputs((found,))))

    def measure(self, y_pred: Any, y: Any, weight: Any, size: int, is_filler: bool) -> None:
        if not self.sums_metrics:
            rows = map_tensors(Tensor.detach, (y_pred, y, weight, size))
            self.notes.append(("measure", None, own_outputs(rows)))
            return
        head = None
        for index, tracked in enumerate(self.metrics):
            assert isinstance(tracked.metric, SumMetric)
            if head is not tracked.head:
                head = tracked.head
                output, target, weights = head.pick(y_pred, y, weight, size)
                self._probe(head, output.detach(), target)
            row = tracked.metric._statistics(
                output.detach(),
                target,
                weights if tracked.weighted else None,
                tracked.metric._told(head.metric_spec()),
            )
            # A stack adds up the "sum" notes of its steps, which would spoil the origins of R².
            call = "sum" if tracked.metric._sums_class is Sums else "row"
            self.notes.append((call, index, own_outputs(row)))


def own_outputs(values: Any) -> Any:
    """Copy tensors, which makes each an output of the graph even if it was an input."""
    return map_tensors(Tensor.clone, values)


def filled(values: Any, outputs: Sequence[Tensor]) -> Any:
    return map_leaves(lambda leaf: outputs[leaf.index] if type(leaf) is Output else leaf, values)


def replay(tracker: Tracker, notes: list[Note], outputs: Sequence[Tensor]) -> None:
    for call, key, values in notes:
        if call == "measure":
            y_pred, y, weight, size = filled(values, outputs)
            tracker.measure(y_pred, y, weight, size, is_filler=False)
            continue
        if call == "keep":
            tracker.keep(Scored(None, filled(values, outputs)[0], None))
            continue
        row = [outputs[value.index] if type(value) is Output else value for value in values]
        if call == "add":
            tracker.add(key, *row)
        elif call == "latest":
            tracker.latest[key] = row[0], row[1]
        else:
            tracker.measured = True
            tracker.metrics[key].metric._sums.add(tuple(row))  # type: ignore[attr-defined]


def batch_tensors(batch: Batch) -> list[Tensor]:
    x, y = batch.x, batch.y
    if type(x) is Tensor and type(y) is Tensor and batch.weight is None:
        return [x, y]
    return [leaf for leaf in leaves((x, y, batch.weight)) if isinstance(leaf, Tensor)]
