"""Metrics of predicted labels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch.losses._keras_arguments import check_dtype
from kerastorch.losses._spec import OutputSpec
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import (
    Overlap,
    Thresholds,
    as_table,
    by_label,
    checked_thresholds,
    count_classes,
    count_outcomes,
    share,
    weights_to_count,
)

Average = Literal["auto", "binary", "micro", "macro", "weighted"]


def decide(y_pred: Tensor, spec: OutputSpec, threshold: float | None, user: str) -> Tensor:
    """Return which binary outputs say yes."""
    if threshold is None and spec.scale in ("logits", "margins"):
        return y_pred > 0
    return spec.probabilities(y_pred, "binary", user) > (0.5 if threshold is None else threshold)


def predicted_and_true(
    y_pred: Tensor, y_true: Tensor, spec: OutputSpec, threshold: float | None, user: str
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Return predicted and true labels, which count, and the number of classes (0 if binary)."""
    if spec.kind_for(y_pred, y_true, user) == "binary":
        truth, kept = spec.flags(y_pred, y_true, user)
        return decide(y_pred, spec, threshold, user), truth, kept, 0
    scores, labels, kept = spec.labels(y_pred, y_true)
    if threshold is None:
        return scores.argmax(1), labels, kept, scores.shape[1]
    if scores.shape[1] != 2:
        raise ValueError(
            f"{user} has threshold={threshold}, but the output has {scores.shape[1]} classes, "
            "of which the likeliest is predicted. Remove the threshold."
        )
    positive = spec.probabilities(scores, "categorical", user)[:, 1]
    return (positive > threshold).long(), labels, kept, 2


def _checked(threshold: float | None) -> float | None:
    if threshold is not None:
        check_number("threshold", threshold, below=1)
    return threshold


class Accuracy(Summed):
    """The share of labels that are right. For multi-label outputs it is element-wise.

    `threshold` is a probability (0.5 unless given). `task` overrules what the loss implies.

    Example:
        >>> accuracy = Accuracy()
        >>> accuracy.update_state([[2.0, 0.0], [2.0, 0.0]], [0, 1])
        >>> accuracy.result()
        0.5
    """

    direction = "max"
    _of_classes = True

    def __init__(
        self,
        threshold: float | None = None,
        *,
        task: Literal["auto", "binary", "categorical"] = "auto",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name)
        check_dtype(dtype)
        check_choice("task", task, ["auto", "binary", "categorical"])
        self.threshold, self.task = _checked(threshold), task

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if self.task != "auto" and self.task != spec.kind:
            spec = replace(spec, kind=self.task)
        predicted, true, kept, _ = predicted_and_true(
            y_pred, y_true, spec, self.threshold, self.name
        )
        return total_and_count(predicted == true, weight, kept)


class TopKAccuracy(Summed):
    """The share of samples whose class is among the `k` highest scores."""

    direction = "max"
    _of_classes = True

    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        check_count("k", k)
        super().__init__(name or f"top_{k}_accuracy")
        self.k = k

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        top = scores.topk(min(self.k, scores.shape[1]), dim=1).indices
        return total_and_count((top == labels.unsqueeze(1)).any(1), weight, kept)


class _Confusion(Summed):
    """A ratio of three counts a class: hits, times predicted and times true."""

    direction = "max"
    _of_classes = True

    def __init__(
        self, average: Average = "auto", threshold: float | None = None, *, name: str | None = None
    ) -> None:
        """`average` is scikit-learn's. "auto" is "binary" for two classes, and else "macro".

        `threshold` is a probability, for binary and multi-label outputs (0.5 unless given).
        """
        super().__init__(name)
        check_choice("average", average, get_args(Average))
        self.average, self.threshold = average, _checked(threshold)

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        predicted, true, kept, classes = predicted_and_true(
            y_pred, y_true, spec, self.threshold, self.name
        )
        weight = weights_to_count(true, weight, kept)
        is_map = true.ndim <= 2 or 1 in (true.shape[1], true.shape[-1])
        if not (classes or is_map or spec.class_axis or self.average in ("auto", "binary")):
            raise ValueError(
                f"{self.name} averages over labels, but an output of shape {tuple(true.shape)} "
                "does not show which axis holds them. Pass class_axis=1 or class_axis=-1 to "
                "compile(). If it is a single mask, give it a channel axis: (N, 1, H, W)."
            )
        if not classes and by_label(true, spec).shape[1] > 1:
            if self.average == "binary":
                raise self._not_binary("several labels")
            flags = (predicted & true, predicted, true)
            return (torch.stack([by_label(flag * weight, spec).sum(0) for flag in flags]), 1)
        if self.average == "binary" and classes > 2:
            raise self._not_binary(f"{classes} classes")
        true = true if kept is None else true * kept
        return (count_classes(predicted, true, weight, classes or 2), 0)

    def _check_alone(self, keywords: str) -> None:
        if self.average != "auto" or self.threshold is not None:
            raise ValueError(
                f"{type(self).__name__} counts as Keras does when it has {keywords}, so average "
                "and threshold would have no effect. Pass one set of arguments or the other."
            )

    def _not_binary(self, what: str) -> ValueError:
        return ValueError(
            f"{self.name} has average='binary', but the output has {what}. "
            "Use 'macro', 'micro' or 'weighted'."
        )

    def _finish(self, *totals: Floats) -> Any:
        counts, multi_label = totals
        if self.average in ("auto", "binary") and counts.shape[1] == 2 and not multi_label:
            counts = counts[:, 1:]
        elif self.average == "micro":
            counts = counts.sum(1, keepdims=True)
        elif not multi_label:
            counts = counts[:, counts[1] + counts[2] > 0]  # As scikit-learn: the classes seen.
        scores = share(*self._ratio(*counts))
        if self.average == "weighted" and counts[2].sum():
            return np.average(scores, weights=counts[2])
        return scores.mean() if len(scores) else math.nan

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        raise NotImplementedError


class _Rate(_Confusion):
    thresholds: list[float] | None = None
    top_k: int | None = None
    class_id: int | None = None

    def __init__(
        self,
        average: Average = "auto",
        threshold: float | None = None,
        *,
        thresholds: Thresholds = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        """`average` is scikit-learn's. "auto" is "binary" for two classes, and else "macro".

        With `thresholds`, `top_k` or `class_id` it counts as Keras does instead: each output is
        a yes or a no of its own, and a list of thresholds gives a value for each.
        """
        super().__init__(average, threshold, name=name)
        check_dtype(dtype)
        check_count("top_k", top_k, optional=True)
        check_count("class_id", class_id, 0, optional=True)
        self.thresholds, self.top_k, self.class_id = checked_thresholds(thresholds), top_k, class_id
        self._several = len(self.thresholds or ()) > 1
        if self._as_keras():
            self._check_alone("thresholds, top_k or class_id")

    def _as_keras(self) -> bool:
        return (self.thresholds, self.top_k, self.class_id) != (None, None, None)

    def _spec_alone(self) -> OutputSpec:
        return OutputSpec(keras=True) if self._as_keras() else super()._spec_alone()

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if not self._as_keras():
            return super()._statistics(y_pred, y_true, weight, spec)
        labelled = (self.top_k, self.class_id) != (None, None)
        table = as_table(y_pred, y_true, weight, spec, self.name, labelled)
        return (count_outcomes(table, self.thresholds, self.top_k, self.class_id),)

    def _finish(self, *totals: Floats) -> Any:
        if not self._as_keras():
            return super()._finish(*totals)
        return share(*self._ratio(*totals[0][:3])).squeeze()


class Precision(_Rate):
    """Of the samples predicted to be in a class, the share that are."""

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return hits, predicted


class Recall(_Rate):
    """Of the samples in a class, the share that are predicted to be."""

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return hits, true


class F1(_Confusion):
    """The harmonic mean of precision and recall."""

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return 2 * hits, predicted + true


class IoU(_Confusion):
    """Intersection over union of the predicted and the true positions (the Jaccard index)."""

    name = "iou"
    num_classes: int | None = None

    def __init__(
        self,
        average: Average = "auto",
        threshold: float | None = None,
        *,
        num_classes: int | None = None,
        target_class_ids: Sequence[int] | None = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        """`average` is scikit-learn's. "auto" is "binary" for two classes, and else "macro".

        With `num_classes` it is Keras's instead: the mean over `target_class_ids`.
        """
        if isinstance(average, int):
            raise TypeError(f"Name Keras's arguments: IoU(num_classes={average}, ...).")
        super().__init__(average, threshold, name=name)
        check_dtype(dtype)
        check_count("num_classes", num_classes, optional=True)
        others = (target_class_ids, ignore_class, sparse_y_true, sparse_y_pred, axis)
        if num_classes is not None:
            self._check_alone("num_classes")
            ids = list(range(num_classes) if target_class_ids is None else target_class_ids)
            vars(self).update(Overlap(num_classes, ids, *others[1:])._asdict())
            Overlap.of(self).check()
        elif others != (None, None, True, True, -1):
            raise ValueError("IoU needs num_classes for Keras's other arguments to have an effect.")

    def _spec_alone(self) -> OutputSpec:
        return super()._spec_alone() if self.num_classes is None else OutputSpec(keras=True)

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if self.num_classes is None:
            return super()._statistics(y_pred, y_true, weight, spec)
        return (Overlap.of(self).tally(y_pred, y_true, weight, spec),)

    def _finish(self, *totals: Floats) -> Any:
        if self.num_classes is None:
            return super()._finish(*totals)
        return Overlap.of(self).mean(totals[0])

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return hits, predicted + true - hits
