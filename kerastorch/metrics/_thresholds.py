"""Counting hits and misses as Keras does: each output on its own, against a threshold."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerastorch.losses._keras_arguments import checked_share
from kerastorch.losses._spec import OutputSpec, align
from kerastorch.metrics._base import position_weights
from kerastorch.metrics._sums import Floats

Thresholds = float | Sequence[float] | None
_UNBOUNDED = ("logits", "log_probabilities", "margins")


def by_label(values: Tensor, spec: OutputSpec) -> Tensor:
    """Return binary values as `(positions, labels)`. A map has one, unless an axis is named."""
    if values.ndim > 2 and spec.class_axis is not None:
        return values.movedim(spec.class_axis, -1).flatten(0, -2)
    return values if values.ndim == 2 else values.reshape(-1, 1)


def weights_to_count(values: Tensor, weight: Any, kept: Tensor | None) -> Tensor:
    counts = position_weights(values, weight, kept)
    if counts is None:
        return torch.ones_like(values, dtype=torch.int64)
    # Counted in their own dtype, small integers would wrap round.
    return counts if counts.is_floating_point() else counts.long()


class ScoreMatrix(NamedTuple):
    """A batch with a row for each position, and a column for each class or label."""

    raw: Tensor
    truth: Tensor
    weight: Tensor
    spec: OutputSpec
    user: str

    def probabilities(self) -> Tensor:
        return probabilities(self.raw, self.spec)


def probabilities(raw: Tensor, spec: OutputSpec) -> Tensor:
    """Margins count as logits, since both say yes above 0. An unknown scale is left as it is."""
    if spec.scale not in _UNBOUNDED:
        return raw
    return raw.softmax(1) if spec.kind == "categorical" else raw.sigmoid()


def is_binary(y_pred: Tensor, y_true: Tensor, spec: OutputSpec, user: str) -> bool:
    """Where the loss does not tell, each output that has a target is a yes or a no, as in Keras."""
    may_be_softmax = spec.scale in _UNBOUNDED and not spec.keras
    if spec.kind != "categorical" and not may_be_softmax and y_pred.numel() == y_true.numel():
        return True
    return spec.kind_for(y_pred, y_true, user) == "binary"


def as_matrix(
    y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec, user: str, labelled: bool = False
) -> ScoreMatrix:
    """`labelled` says that the columns will be told apart, and not only added up."""
    if not is_binary(y_pred, y_true, spec, user):
        scores, labels, kept = spec.labels(y_pred, y_true)
        raw = scores.movedim(1, -1).flatten(0, -2)
        truth = labels.reshape(-1, 1) == torch.arange(raw.shape[1], device=raw.device)
        counts = weights_to_count(labels, weight, kept).reshape(-1, 1).expand(raw.shape)
        spec = spec if spec.kind == "categorical" else replace(spec, kind="categorical")
        return ScoreMatrix(raw, truth, counts, spec, user)
    truth, kept = spec.flags(y_pred, y_true, user)
    if labelled and truth.ndim > 2 and spec.class_axis is None and truth.shape[1] > 1:
        if not spec.keras:
            raise ValueError(
                f"{user} goes by label, but an output of shape {tuple(truth.shape)} does not show "
                "which axis holds them. Pass class_axis=1 or class_axis=-1 to compile()."
            )
        spec = replace(spec, class_axis=-1)
    counts = weights_to_count(truth, weight, kept)
    raw, truth, counts = (by_label(one, spec) for one in (y_pred, truth, counts))
    return ScoreMatrix(raw, truth, counts, spec, user)


def are_probabilities(thresholds: Sequence[float]) -> bool:
    """Keras's way to cut logits is a threshold of 0, which as a probability would mean nothing."""
    return any(0 < one < 1 for one in thresholds)


def scores_for(thresholds: Sequence[float], raw: Tensor, spec: OutputSpec) -> Tensor:
    """Return the output on the scale of the thresholds."""
    return probabilities(raw, spec) if are_probabilities(thresholds) else raw


def column(values: Tensor, class_id: int | None, user: str) -> Tensor:
    if class_id is not None and not class_id < values.shape[1]:
        raise ValueError(
            f"{user} has class_id={class_id}, but the output has {values.shape[1]} columns. "
            "Number them from 0. For a single output, leave class_id out."
        )
    return values if class_id is None else values[:, class_id : class_id + 1]


def checked_thresholds(thresholds: Thresholds) -> list[float] | None:
    if thresholds is None:
        return None
    values = np.ravel(thresholds).tolist() or [thresholds]
    return [checked_share("Each of thresholds", one) for one in values]


def count_outcomes(
    matrix: ScoreMatrix, thresholds: list[float] | None, top_k: int | None, class_id: int | None
) -> Tensor:
    """Return true positives, predicted positives, positives and all, for each threshold."""
    thresholds = thresholds or [0.5] * (top_k is None)
    scores = scores_for(thresholds, matrix.raw, matrix.spec)
    said = [scores > one for one in thresholds]
    if top_k is not None:
        best = matrix.raw.topk(min(top_k, matrix.raw.shape[1]), dim=1).indices
        among = torch.zeros_like(matrix.raw).scatter(1, best, 1.0) > 0
        said = [yes & among for yes in said] or [among]
    truth, weight = (column(one, class_id, matrix.user) for one in (matrix.truth, matrix.weight))
    rows = []
    for yes in said:
        predicted = weight * column(yes, class_id, matrix.user)
        parts = (predicted * truth, predicted, weight * truth, weight)
        rows.append(torch.stack([part.sum() for part in parts]))
    return torch.stack(rows, 1)


def count_classes(predicted: Tensor, true: Tensor, weight: Tensor, classes: int) -> Tensor:
    """Return each class's hits, times predicted and times true."""
    predicted, true, weight = predicted.flatten().long(), true.flatten().long(), weight.flatten()
    empty = weight.new_zeros(classes)
    hits = empty.index_add(0, true, weight * (predicted == true))
    return torch.stack(
        [hits, empty.index_add(0, predicted, weight), empty.index_add(0, true, weight)]
    )


def share(top: Floats, bottom: Floats) -> Floats:
    """Divide, with 0 where there is nothing to divide by."""
    ratio: Floats = np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
    return ratio


class Overlap(NamedTuple):
    """The arguments of Keras's IoU classes."""

    num_classes: int
    target_class_ids: Sequence[int]
    ignore_class: int | None
    sparse_y_true: bool
    sparse_y_pred: bool
    axis: int

    @classmethod
    def of(cls, metric: Any) -> "Overlap":
        return cls(*[getattr(metric, name) for name in cls._fields])

    def check(self) -> None:
        ids, classes = self.target_class_ids, self.num_classes
        if not ids or not all(one in range(classes) for one in ids):
            raise ValueError(
                f"target_class_ids must be among the classes 0 to {classes - 1}, but got {ids!r}."
            )

    def tally(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Tensor:
        predicted, true, kept = self._labels(y_pred, y_true, spec)
        masks = [] if kept is None else [kept]
        if spec.kind != "categorical":  # No loss has checked the labels.
            masks += [(one >= 0) & (one < self.num_classes) for one in (true, predicted)]
        if self.ignore_class is not None:
            masks.append(true != self.ignore_class)
        valid = reduce(torch.logical_and, masks) if masks else None
        if valid is not None:
            predicted, true = predicted * valid, true * valid
        counts = weights_to_count(true, weight, valid)
        return count_classes(predicted, true, counts, self.num_classes)

    def cuts(self, is_binary: bool) -> bool:
        """Say whether the output may be one probability a position."""
        return is_binary and self.num_classes == 2 and self.sparse_y_pred

    def mean(self, counts: Floats) -> Any:
        hits, predicted, true = counts[:, list(self.target_class_ids)]
        union = predicted + true - hits
        return share(hits, union).sum() / max((union > 0).sum(), 1)

    def _labels(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> tuple[Any, Any, Any]:
        same_size = y_pred.numel() == y_true.numel()
        dense = spec.kind == "categorical" or y_pred.numel() > y_true.numel()
        if dense or not (self.sparse_y_pred or spec.kind == "binary"):
            spec = spec if self.axis == -1 else replace(spec, class_axis=self.axis)
            scores, true = spec.classes(y_pred, y_true)
            if scores.shape[1] > self.num_classes:
                raise ValueError(
                    f"An IoU has num_classes={self.num_classes}, but the module gives "
                    f"{scores.shape[1]} scores. Pass num_classes={scores.shape[1]}."
                )
            if same_size:
                return scores.argmax(1), true.argmax(1), spec.kept_rows(true)
            return scores.argmax(1), true, spec.kept(true)
        true = y_true if self.sparse_y_true or same_size else y_true.argmax(self.axis)
        if spec.kind == "binary" or self.num_classes == 2:
            # Cut to whole numbers, every probability would be class 0.
            y_pred = y_pred > (0 if spec.scale in _UNBOUNDED else 0.5)
        true = align(y_pred, true)
        return y_pred.long(), true.long(), spec.known(true)
