"""The one pass over the data."""

import copy
import heapq
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.labels import known_names
from kerastorch._base.messages import check_count
from kerastorch._base.tree import describe, leaves, map_tensors, with_leaves
from kerastorch._data.batch import Batch, Source
from kerastorch._data.class_names import class_names
from kerastorch._data.readers import is_frame
from kerastorch._data.sources import DataArguments, open_source
from kerastorch._data.streams import Stream
from kerastorch._engine import loops
from kerastorch._engine.learner import Learner
from kerastorch._engine.step import Step
from kerastorch._engine.target_units import TargetUnits, preprocessor_of, scalers_of
from kerastorch._engine.tracker import Tracker
from kerastorch._report import rows as user_rows
from kerastorch._report.outputs import Picked, has_positions, kept_entries, read_output
from kerastorch._report.report import Report
from kerastorch._report.rescoring import Rescorer, RowRecord
from kerastorch._report.row_losses import row_losses
from kerastorch.callbacks._display import Display
from kerastorch.callbacks._list import CallbackList
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss
from kerastorch.losses._resolve import resolve_loss
from kerastorch.losses._spec import Kind, OutputSpec

_PROBLEMS: dict[Any, Kind] = {
    "regression": "regression",
    "single_label_classification": "categorical",
    "multi_label_classification": "binary",
}
_USUAL_LOSSES = {"categorical": "cross_entropy", "binary": "bce", "regression": "mse"}


def make_report(
    assembly: Assembly, asked: DataArguments, by: Any, verbose: Any, max_inputs: int
) -> Report:
    check_count("max_inputs", max_inputs, 0)
    learner, objective = assembly.learner, assembly.learner.compiled().objective
    labels = user_rows.labels_of(asked)
    groups = user_rows.grouping_columns(by, asked.x, labels)
    asked, picked = user_rows.in_order(asked)
    asked.allows_large_batches = partial(assembly.may_evaluate_in_bulk, None)
    strategy = learner.strategy.without_workers()  # Each worker needs every row, in order.
    source = open_source(*assembly.format(asked, strategy, "test_step"))
    for group in groups if source.rows else ():  # Now, rather than after a long pass.
        user_rows.lined_up(group, source.rows or 0, picked)
    step = assembly.step(source, strategy, training=False, keeps_outputs=True)
    units = TargetUnits(learner, assembly.takes_targets_as_given()) if scalers_of(learner) else None
    collector = _Collector(step, units, _WorstInputs(asked, source, picked, max_inputs))
    display = Display(verbose, learner.strategy.workers.rank)
    display.begin("Report", source.steps)
    with assembly.calling(collector, display, 1, source.steps):
        scores = step.tracker.scores(loops.evaluate(step, source, None, collector, display), True)

    outputs, records = {}, {}
    for head, gathered in zip(objective.heads, collector.outputs, strict=True):
        records[head.name] = record = gathered.record()
        if record.for_metrics is not None and head.loss is not None:
            names = partial(_names, learner, head, asked)
            outputs[head.name] = read_output(record.for_metrics, gathered.meaning(record), names)
    for tracked in step.tracker.metrics:
        tracked.metric.reset_state()
    metrics = [replace(one, metric=copy.deepcopy(one.metric)) for one in step.tracker.metrics]
    has_penalty = learner.compiled().penalty is not None and not assembly.adds_terms()
    count = collector.count
    rescorer = Rescorer(dict(scores), records, metrics, count, collector.batch_size, has_penalty)
    index = user_rows.index_of(labels, count, picked)
    groups = [user_rows.lined_up(one, count, picked) for one in groups]
    paths = getattr(getattr(asked.x, "dataset", asked.x), "file_paths", None)
    paths = None if paths is None else np.array(paths, object)[index]
    ranking, inputs = np.concatenate(collector.ranking), collector.worst.by_row()
    return Report(scores, outputs, rescorer, index, groups, ranking, inputs, paths)


def _names(
    learner: Learner, head: Head, asked: DataArguments, count: int, are_classes: bool
) -> Any:
    y: Any = asked.y
    place = "y" if head.name is None else f"y[{head.name!r}]"
    y = y.get(head.name) if isinstance(y, Mapping) else y
    labels = preprocessor_of(head, learner.target_preprocessor)
    if are_classes and labels is not None:
        known = labels.inverse(torch.arange(min(count, labels.width or count)))
        spare = np.array(range(len(known), count), object)  # Outputs that no class has taken.
        return np.concatenate([known, spare]) if len(spare) else known
    columns = getattr(labels, "columns", None) or learner.columns.get(place)
    found = (
        None if are_classes else columns or (list(y.columns) if is_frame(y) else None),
        known_names(learner, head),
        class_names(asked.x),
    )
    return np.array(next((one for one in found if one and len(one) == count), range(count)))


class _Gathered:
    """One output's part of every batch."""

    def __init__(self, step: Step, head: Head) -> None:
        self.head, self._module = head, step.learner.module
        metrics = [one.metric for one in step.tracker.metrics if one.head is head]
        self._has_classes = any(metric._of_classes for metric in metrics)
        self._labels = preprocessor_of(head, step.learner.target_preprocessor)
        self._parts: list[Any] = []
        self._devices = (step.strategy.device,) * 2
        self.is_kept = True

    def _spec(self, rows: Picked) -> OutputSpec:
        """Return what the output means. Where the loss does not say, shapes and metrics do."""
        spec = copy.copy(self.head.metric_spec())
        problem = getattr(getattr(self._module, "config", None), "problem_type", None)
        spec.kind = spec.kind or _PROBLEMS.get(problem if self.head.name is None else None)
        if spec.kind is None and torch.is_tensor(rows.y_pred) and torch.is_tensor(rows.y_true):
            is_scaled = spec.scale is not None and not isinstance(self.head.loss, ModuleLoss)
            if rows.y_pred.numel() != rows.y_true.numel():
                spec.kind = "categorical" if not rows.y_true.is_floating_point() else None
            elif is_scaled or self._has_classes or getattr(self._labels, "gives_ids", False):
                spec.kind = "binary"
            else:
                spec.kind = "regression"
        return spec

    def meaning(self, record: RowRecord) -> OutputSpec:
        assert record.for_metrics is not None
        spec, y = self._spec(record.for_metrics), record.for_metrics.y_true
        # Only all the rows together tell one-hot targets from multi-label ones.
        is_open = self.head.spec.kind is None and spec.kind == "binary" and y.shape[1:].numel() > 1
        if is_open and not isinstance(self.head.loss, ModuleLoss) and (y.sum(1) == 1).all():
            spec.kind = "categorical"
        return spec

    def add(self, for_metrics: Picked, for_loss: Picked, size: int) -> tuple[Tensor, Tensor] | None:
        """Return each row's loss, and whether it counts."""
        if (head := self.head).loss is not None and head.loss.has_variance:
            for_metrics = for_metrics._replace(y_pred=for_metrics.y_pred[0])
        spec, (y_pred, y_true, _), weight = self._spec(for_metrics), for_metrics, for_loss.weight
        is_plain = all(getattr(one, "shape", ())[:1] == (size,) for one in (y_pred, y_true))
        is_plain = is_plain and spec.kind is not None and not y_pred.is_complex()
        self.is_kept = self.is_kept and is_plain and not has_positions(for_metrics, spec)
        losses = counts = None
        if weight is not None:
            weight = weight.reshape(size, -1).float().mean(1)
        is_own = isinstance(head.loss, ModuleLoss)
        if head.loss is not None and (self.is_kept or not is_own):
            ones = torch.ones(size, device=self._devices[0])
            entries = kept_entries(for_loss, spec).sum(1) if is_plain else ones
            # The module gives its loss for the whole batch only.
            loss = resolve_loss(_USUAL_LOSSES[str(spec.kind)]) if is_own else head.loss
            bare = replace(head, name=None, loss=loss, next_token=None)
            bare.spec = spec if is_own else head.metric_spec()
            losses = row_losses(bare, for_loss, entries).masked_fill(entries == 0, math.nan)
            counts = entries > 0 if weight is None else (entries > 0) & (weight != 0)
        same = for_loss is for_metrics or is_own
        kept = (for_metrics, None if same else for_loss) if self.is_kept else (None, None)
        if self.is_kept:
            self._devices = for_loss.y_true.device, y_pred.device
        # Copies, since a module may return a buffer that it goes on to reuse.
        part = map_tensors(lambda one: one.to("cpu", copy=True), (losses, weight, *kept))
        if self._parts and _shapes(part) != _shapes(self._parts[0]):
            raise ValueError(
                f"report joins the batches row by row, but their outputs, targets and weights have "
                f"the shapes {_shapes(self._parts[0])} and {_shapes(part)}. Pad them to one length."
            )
        self._parts.append(part)
        return None if counts is None else (part[0], counts.cpu())

    def record(self) -> RowRecord:
        parts, self._parts = self._parts, []
        joined = with_leaves(parts[0], map(torch.cat, zip(*map(leaves, parts), strict=True)))
        losses, weights, for_metrics, for_loss = joined
        for_loss = None if isinstance(self.head.loss, ModuleLoss) else for_loss or for_metrics
        head = replace(self.head, name=None, spec=copy.copy(self.head.spec), next_token=None)
        return RowRecord(head, losses, weights, for_loss, for_metrics, *self._devices)


def _shapes(tensors: Any) -> list[tuple[int, ...]]:
    return [tuple(one.shape[1:]) for one in leaves(tensors)]


class _WorstInputs:
    """Copies of the raw inputs of the rows with the highest loss so far."""

    def __init__(self, asked: DataArguments, source: Source, picked: Any, limit: int) -> None:
        self._limit, self._picked = limit, picked
        self._arrays = asked.x if asked.is_arrays() and not isinstance(source, Stream) else None
        self._rows = len(source.arrays) if hasattr(source, "arrays") else 0
        self._heap: list[tuple[float, int, Any]] = []
        self._items = items = [None]
        self._target_key = asked.y if isinstance(asked.y, str) else None
        if isinstance(source, Stream) and source.form.preprocessor is not None:
            source.on_inputs = partial(items.__setitem__, 0)

    def add(self, batch: Batch, ranking: NDArray[Any], start: int) -> None:
        heap, item = self._heap, self._items[0]
        inputs = batch.x if item is None else item
        for row in np.argsort(-ranking, kind="stable")[: self._limit].tolist():
            key = float(ranking[row]), -(start + row)
            if key[0] == -math.inf or (len(heap) == self._limit and key < heap[0][:2]):
                break
            push = heapq.heapreplace if len(heap) == self._limit else heapq.heappush
            is_later = self._arrays is not None
            push(heap, (*key, None if is_later else user_rows.copy_of_row(inputs, row, batch.size)))

    def by_row(self) -> dict[int, Any]:
        found = {-row: inputs for _, row, inputs in self._heap}
        for row in found if self._arrays is not None else ():
            place = row if self._picked is None else int(self._picked[row])
            found[row] = user_rows.copy_of_row(self._arrays, place, self._rows)
            if isinstance(found[row], dict):
                found[row].pop(self._target_key, None)
        return found


class _Collector(CallbackList):
    """Stands in for the callbacks of `evaluate`."""

    def __init__(self, step: Step, units: TargetUnits | None, worst: _WorstInputs) -> None:
        super().__init__(None)
        self._step, self._units, self.worst = step, units, worst
        self.outputs = [_Gathered(step, head) for head in step.objective.heads]
        self.ranking: list[NDArray[Any]] = []  # The rows' losses, and -inf if one does not count.
        self.count = self.batch_size = 0

    def end_batch(self, hook: str, index: int, tracker: Tracker, batch: Batch) -> None:
        scored, tracker.scored = tracker.scored, None
        if scored is None:
            raise ValueError(
                "report needs each batch's outputs, but this test_step passes them to neither "
                "compute_loss nor compute_metrics. Call self.compute_metrics(x, y, y_pred) in it."
            )
        (y, y_pred, weight), size, units = scored, batch.size, self._units
        heads = self._step.objective.heads
        given = (y_pred, y) if units is None else units.for_metrics(y_pred, y, size)
        pairs = {} if units is None else units.for_losses(y_pred, y, size)
        ranking, counted = (
            torch.zeros(size, dtype=torch.float64),
            torch.zeros(size, dtype=torch.bool),
        )
        for head, output in zip(heads, self.outputs, strict=True):
            for_metrics = for_loss = Picked(
                *head.pick(*pairs.get(head.name, (y_pred, y)), weight, size)
            )
            if units is not None:
                for_metrics = Picked(*head.pick(*given, weight, size))
            with self._step.strategy.precision.full():
                found = output.add(for_metrics, for_loss, size)
            if found is not None:
                ranking += head.weight * found[0].where(found[1], 0)
                counted |= found[1]
        if not any(one.is_kept and one.head.loss for one in self.outputs):
            raise ValueError(
                "report is for outputs with one class, one set of labels or some numbers for each "
                f"sample, but the module gives {describe(y_pred)} for targets that are "
                f"{describe(y)}. For tokens, masks and boxes, use evaluate with metrics."
            )
        worst = ranking.nan_to_num(math.inf, math.inf).where(counted, -math.inf).numpy()
        self.worst.add(batch, worst, self.count)
        self.ranking.append(worst)
        self.count, self.batch_size = self.count + size, max(self.batch_size, size)
