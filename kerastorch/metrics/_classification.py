"""Metrics of predicted labels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch.losses._spec import OutputSpec, Scale, align
from kerastorch.metrics._arguments import logit_args, metric_args, rate_args
from kerastorch.metrics._base import SumMetric, total_and_count
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import (
    Overlap,
    Thresholds,
    are_probabilities,
    as_matrix,
    by_label,
    checked_thresholds,
    count_classes,
    count_outcomes,
    is_binary,
    scores_for,
    share,
    weights_to_count,
)

Average = Literal["auto", "binary", "micro", "macro", "weighted", None]


def decide(y_pred: Tensor, spec: OutputSpec, threshold: float | None, user: str) -> Tensor:
    """Return which binary outputs say yes."""
    if threshold is None and spec.scale in ("logits", "margins"):
        return y_pred > 0
    return spec.probabilities(y_pred, "binary", user) > (0.5 if threshold is None else threshold)


def predicted_and_true(
    y_pred: Tensor,
    y_true: Tensor,
    spec: OutputSpec,
    threshold: float | None,
    user: str,
    binary: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Return predicted and true labels, which count, and the number of classes (0 if binary)."""
    if binary or spec.kind_for(y_pred, y_true, user) == "binary":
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


class _Accuracy(SumMetric):
    direction = "max"
    _of_classes = True


@metric_args
class Accuracy(_Accuracy):
    """The fraction of predicted labels that are correct. The string is "accuracy".

    For several classes, the prediction is the class with the highest score. For binary and
    multi-label outputs, each output is compared with a threshold and counts separately. Keras's
    `Accuracy` differs, as it compares the output itself with the target.

    A direct call takes probabilities, scores for several classes, or integer labels.

    Args:
        task: "binary" or "categorical", to override the kind of classification that the loss
            implies.

    Example:
        >>> from kerastorch.metrics import Accuracy
        >>> Accuracy()([0, 1], [[0.8, 0.2], [0.8, 0.2]])
        0.5
    """

    _assumed, _empty = "probabilities", math.nan

    def __init__(
        self,
        threshold: float | None = None,
        *,
        task: Literal["auto", "binary", "categorical"] = "auto",
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)
        check_choice("task", task, ["auto", "binary", "categorical"])
        self.threshold, self.task = _checked(threshold), task

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        is_cut = self.threshold is not None or (is_binary and self.task != "categorical")
        return is_cut and y_pred.is_floating_point()

    def _add_called(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        is_labels = not y_pred.is_floating_point() and y_pred.numel() == y_true.numel()
        if not is_labels or self.from_logits or self.task != "auto" or self.threshold is not None:
            return super()._add_called(y_pred, y_true, weight, spec)
        labels = align(y_pred, y_true)
        self._sums.add(total_and_count(y_pred == labels, weight, spec.kept(labels)))

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if self.task != "auto" and self.task != spec.kind:
            spec = replace(spec, kind=self.task)
        predicted, true, kept, _ = predicted_and_true(
            y_pred, y_true, spec, self.threshold, self.name
        )
        return total_and_count(predicted == true, weight, kept)


@metric_args
class TopKAccuracy(_Accuracy):
    """The fraction of samples whose true class is among the `k` highest scores.

    The targets are class indices or one-hot rows.

    Args:
        name: The key in the logs. The default for `k=5` is "top_5_accuracy".
    """

    _empty = math.nan

    def __init__(self, k: int = 5, *, name: str | None = None) -> None:
        check_count("k", k)
        super().__init__(name or f"top_{k}_accuracy")
        self.k = k

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        top = scores.topk(min(self.k, scores.shape[1]), dim=1).indices
        return total_and_count((top == labels.unsqueeze(1)).any(1), weight, kept)


@metric_args
class BinaryAccuracy(_Accuracy):
    """The fraction of binary outputs that are on the correct side of a threshold.

    Args:
        threshold: The probability above which an output is positive. As in Keras, 0 is compared
            with the raw output, so for logits it acts like 0.5.
    """

    _assumed = "probabilities"

    def __init__(
        self,
        name: str = "binary_accuracy",
        dtype: Any = None,
        threshold: float = 0.5,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)
        self.threshold = float(threshold)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return are_probabilities([self.threshold])

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if spec.kind == "categorical" or y_pred.numel() != y_true.numel():
            y_pred, truth, weight, spec, _ = as_matrix(y_pred, y_true, weight, spec, self.name)
            kept = None
        else:
            truth, kept = spec.flags(y_pred, y_true, self.name)
        if self.threshold == 0.5 and spec.scale == "logits" and spec.kind != "categorical":
            yes = y_pred > 0
        else:
            yes = scores_for([self.threshold], y_pred, spec) > self.threshold
        return total_and_count(yes == truth, weight, kept)


@metric_args
class CategoricalAccuracy(_Accuracy):
    """The fraction of samples whose true class has the highest score, for one-hot targets."""

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        return total_and_count(scores.argmax(1) == labels, weight, kept)


@metric_args
class SparseCategoricalAccuracy(CategoricalAccuracy):
    """The fraction of samples whose true class has the highest score, for class indices."""


@metric_args
class TopKCategoricalAccuracy(_Accuracy):
    """The fraction of samples whose true class is in the top `k`, for one-hot targets.

    As in Keras, a class that ties for the last of those places counts as correct.
    """

    def __init__(
        self, k: int = 5, name: str = "top_k_categorical_accuracy", dtype: Any = None
    ) -> None:
        check_count("k", k)
        super().__init__(name, dtype)
        self.k = k

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        scores, labels, kept = spec.labels(y_pred, y_true)
        true = scores.gather(1, (labels if kept is None else labels * kept).unsqueeze(1))
        hits = (scores > true).sum(1) < self.k
        return total_and_count(hits, weight, kept)


@metric_args
class SparseTopKCategoricalAccuracy(TopKCategoricalAccuracy):
    """The fraction of samples whose true class is in the top `k`, for class indices.

    Args:
        from_sorted_ids: Whether `y_pred` holds class ids, with the best first, instead of scores.
    """

    def __init__(
        self,
        k: int = 5,
        name: str = "sparse_top_k_categorical_accuracy",
        dtype: Any = None,
        from_sorted_ids: bool = False,
    ) -> None:
        super().__init__(k, name, dtype)
        self.from_sorted_ids = from_sorted_ids

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if not self.from_sorted_ids:
            return super()._statistics(y_pred, y_true, weight, spec)
        labels = align(y_pred[..., 0], y_true)
        hits = (y_pred[..., : self.k] == labels.unsqueeze(-1)).any(-1)
        return total_and_count(hits, weight, spec.kept(labels))


class _Confusion(SumMetric):
    """A ratio of three counts a class: hits, times predicted and times true."""

    direction = "max"
    _of_classes = True
    _assumed: Scale = "probabilities"
    _empty = math.nan

    def __init__(
        self,
        average: Average = "auto",
        threshold: float | None = None,
        *,
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)
        check_choice("average", average, get_args(Average))
        self.average, self.threshold = average, _checked(threshold)
        self._several = average is None

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return is_binary or self.threshold is not None or spec.scale == "probabilities"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        binary = spec.keras and is_binary(y_pred, y_true, spec, self.name)
        predicted, true, kept, classes = predicted_and_true(
            y_pred, y_true, spec, self.threshold, self.name, binary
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

    def _check_unmixed(self, keywords: str) -> None:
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
        if self.average is None:
            return share(*self._ratio(*counts))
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
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(average, threshold, from_logits=from_logits, name=name, dtype=dtype)
        check_count("top_k", top_k, optional=True)
        check_count("class_id", class_id, 0, optional=True)
        self.thresholds, self.top_k, self.class_id = checked_thresholds(thresholds), top_k, class_id
        self._several |= len(self.thresholds or ()) > 1
        if self._pools():
            self._check_unmixed("thresholds, top_k or class_id")

    def _pools(self) -> bool:
        return (self.thresholds, self.top_k, self.class_id) != (None, None, None)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        if not self._pools():
            return super()._depends_on_scale(y_pred, is_binary, spec)
        return are_probabilities(self.thresholds or [0.5] * (self.top_k is None))

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if not self._pools():
            return super()._statistics(y_pred, y_true, weight, spec)
        labelled = (self.top_k, self.class_id) != (None, None)
        matrix = as_matrix(y_pred, y_true, weight, spec, self.name, labelled)
        return (count_outcomes(matrix, self.thresholds, self.top_k, self.class_id),)

    def _finish(self, *totals: Floats) -> Any:
        if not self._pools():
            return super()._finish(*totals)
        return share(*self._ratio(*totals[0][:3])).squeeze()


@metric_args
@rate_args
class Precision(_Rate):
    """The fraction of predicted positives that are true positives.

    For a single output it equals Keras's Precision. For several, it scores each class or label
    and averages them. `Precision(thresholds=0.5)` pools them instead, as Keras does.

    Example:
        >>> from kerastorch.metrics import Precision
        >>> Precision()([1, 1, 0, 1], [0.9, 0.2, 0.7, 0.1])
        0.5
    """

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return hits, predicted


@metric_args
@rate_args
class Recall(_Rate):
    """The fraction of actual positives that are predicted to be positive.

    For a single output it equals Keras's Recall. For several, it scores each class or label and
    averages them. `Recall(thresholds=0.5)` pools them instead, as Keras does.

    Example:
        >>> from kerastorch.metrics import Recall
        >>> Recall()([1, 1, 0], [0.9, 0.2, 0.7])
        0.5
    """

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return hits, true


@metric_args
@logit_args
class F1(_Confusion):
    """The F1 score, which is the harmonic mean of precision and recall. The string is "f1".

    For masks it is the Dice coefficient of the predicted labels. For Keras's arguments and
    defaults, use `F1Score`.

    Example:
        >>> from kerastorch.metrics import F1
        >>> F1()([1, 1, 0, 0], [2.0, -1.0, 3.0, -2.0])
        0.5
    """

    _assumed = "logits"

    def _ratio(self, hits: Floats, predicted: Floats, true: Floats) -> tuple[Floats, Floats]:
        return 2 * hits, predicted + true


@metric_args
class IoU(_Confusion):
    """The intersection over union, or Jaccard index, of the predicted and the true labels.

    By default it scores class 1 if there are two classes, and otherwise averages over the classes.

    Args:
        num_classes: The number of classes. If given, the metric works as Keras's IoU does. The
            next five arguments need it, and it cannot be combined with `average` or `threshold`.
        target_class_ids: The classes to average over. The default is all of them.
        name: The key in the logs. The default is "iou".

    Example:
        >>> from kerastorch.metrics import IoU
        >>> IoU()([1, 1, 0, 0], [0.9, 0.2, 0.1, 0.3])
        0.5
    """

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
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        if isinstance(average, int):
            raise TypeError(f"Name Keras's arguments: IoU(num_classes={average}, ...).")
        super().__init__(average, threshold, from_logits=from_logits, name=name, dtype=dtype)
        check_count("num_classes", num_classes, optional=True)
        others = (target_class_ids, ignore_class, sparse_y_true, sparse_y_pred, axis)
        if num_classes is not None:
            self._check_unmixed("num_classes")
            ids = list(range(num_classes) if target_class_ids is None else target_class_ids)
            vars(self).update(Overlap(num_classes, ids, *others[1:])._asdict())
            Overlap.of(self).check()
        elif others != (None, None, True, True, -1):
            raise ValueError("IoU needs num_classes for Keras's other arguments to have an effect.")

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        if self.num_classes is None:
            return super()._depends_on_scale(y_pred, is_binary, spec)
        return Overlap.of(self).cuts(is_binary)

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
