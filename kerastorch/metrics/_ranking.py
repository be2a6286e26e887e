"""Metrics of how scores rank the samples. These need every score."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_choice, check_count
from kerastorch._base.random import keeping_random_state
from kerastorch._devices.device import CPU
from kerastorch._devices.transfer import to_float64
from kerastorch.losses._spec import OutputSpec
from kerastorch.metrics._arguments import metric_args, ranking_args
from kerastorch.metrics._base import RowMetric, position_weights
from kerastorch.metrics._nans import finite
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import (
    as_matrix,
    by_label,
    checked_thresholds,
    is_binary,
    probabilities,
    share,
)

Average = Literal["macro", "micro", "weighted", None]


def _untied(scores: NDArray[Any]) -> NDArray[Any]:
    """Turn rows of log-probabilities into log-odds, which rank alike, and leave any others.

    From a lead of 17, a class's log-probability is 0 in float32. The other classes' still tell
    how sure it is.
    """
    if scores.shape[1] < 3 or scores.max() > 0:
        return scores
    logs, rows = scores.astype(np.float64), np.arange(len(scores))
    if not np.allclose(np.exp(logs).sum(1), 1, rtol=0, atol=1e-4):
        return scores
    top = logs.argmax(1)
    rest = np.logaddexp.reduce(np.sort(logs)[:, :-1], axis=1)
    with np.errstate(divide="ignore"):
        odds: Floats = logs - np.log(-np.expm1(logs))
    is_sure = logs[rows, top] > -1e-3
    odds[rows[is_sure], top[is_sure]] = (logs[rows, top] - rest)[is_sure]
    return odds


class _Ranking(RowMetric):
    direction = "max"
    _of_classes = True
    _function: str  # In sklearn.metrics.
    label_weights: list[float] | None = None

    def __init__(
        self,
        average: Average = "macro",
        *,
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)
        check_choice("average", average, get_args(Average))
        self.average, self._several = average, average is None

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        has_many_classes = not is_binary and y_pred.shape[1:].numel() > 2
        return spec.scale == "probabilities" or (spec.scale == "logits" and has_many_classes)

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if spec.scale is None:  # One-hot rows may then need a softmax.
            spec.kind_for(y_pred, y_true, self.name)
        if is_binary(y_pred, y_true, spec, self.name):
            truth, kept = spec.flags(y_pred, y_true, self.name)
            weight = position_weights(truth, weight, kept)
            weight = torch.ones_like(y_pred) if weight is None else weight.to(y_pred.dtype)
            # Raw scores rank as their probabilities do, and do not tie at 1.0.
            columns = [by_label(values, spec) for values in (y_pred, truth, weight)]
        else:
            scores, labels, kept = spec.labels(y_pred, y_true)
            weight = position_weights(labels, weight, kept)
            weight = torch.ones_like(labels) if weight is None else weight
            classes = torch.arange(scores.shape[1], device=scores.device)
            if len(classes) == 2:
                if spec.scale == "probabilities":  # In float32, one near 1 swallows the other.
                    scores = to_float64(scores)
                scores, classes = scores[:, 1:] - scores[:, :1], classes[1:]
            elif spec.scale in ("logits", "log_probabilities"):
                scores = scores.log_softmax(1)
            elif spec.scale != "margins":
                scores = spec.probabilities(scores, "categorical", self.name)
            scores = scores.movedim(1, -1).flatten(0, -2)
            columns = [scores, labels.reshape(-1, 1) == classes, weight.reshape(-1, 1).float()]
        self._keep(*columns)

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        weight = np.broadcast_to(weight, y_pred.shape).astype(np.float64)
        shares = np.array(self.label_weights or [1.0] * y_pred.shape[1])
        is_counted = (weight > 0).any(1)
        if np.isnan(y_pred[weight > 0]).any() or not is_counted.any():
            return np.full(len(shares) if self.average is None else (), math.nan)
        y_pred = finite(_untied(y_pred[is_counted]))
        y_true, weight = y_true[is_counted], weight[is_counted]
        if self.average == "micro":
            weight, shares = weight * shares, np.ones(1)
            y_pred, y_true, weight = (values.reshape(-1, 1) for values in (y_pred, y_true, weight))
        scores, supports = np.full((2, len(shares)), math.nan)
        for index, (score, true, counts) in enumerate(
            zip(y_pred.T, y_true.T, weight.T, strict=True)
        ):
            score, true, counts = score[counts > 0], true[counts > 0], counts[counts > 0]
            if shares[index] and true.any() and not true.all():
                scores[index] = self._area(true, score, counts)
                supports[index] = counts[true].sum() if self.average == "weighted" else 1
        if self.average is None:
            return scores.squeeze()
        has_score = ~np.isnan(scores)
        weights = (shares * supports)[has_score]
        return np.average(scores[has_score], weights=weights) if has_score.any() else math.nan

    def _area(self, true: Any, score: Any, counts: Floats) -> Any:
        with keeping_random_state(CPU):  # The first import draws from Python's generator.
            from sklearn import metrics

        return getattr(metrics, self._function)(true, score, sample_weight=counts)


@metric_args
@ranking_args
class AUC(_Ranking):
    """The area under the ROC curve, or under the precision-recall curve. The string is "auc".

    Each class or label is scored against the rest. One that has only positives or only negatives is
    left out, and the result is NaN if none remains. Every score of the pass is kept in memory.

    By default the area is exact. Keras approximates it on a grid and pools the columns, so for its
    number use `AUC(num_thresholds=200, multi_label=False)`.

    Args:
        curve: "ROC", or "PR" for the precision-recall curve.
        num_thresholds: If given, the curve is evaluated only at this many evenly spaced thresholds.
        thresholds: A list of probabilities to use as that grid instead.
        summation_method: How the area between two points of the curve is computed. "interpolation"
            interpolates, "minoring" uses the lower of their heights, and "majoring" the higher.
        multi_label: Keras's way to choose `average`. `True` is "macro", and `False` is "micro".
        num_labels: If given, it is an error if the output has another number of columns.
        label_weights: A weight for each column.

    Example:
        >>> from kerastorch.metrics import AUC
        >>> AUC()([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
        0.75
    """

    _function, _assumed = "roc_auc_score", "probabilities"
    curve, summation_method = "ROC", "interpolation"
    thresholds: list[float] | None = None
    multi_label: bool | None = None
    num_labels: int | None = None

    def __init__(
        self,
        average: Average = "macro",
        *,
        curve: str = "ROC",
        num_thresholds: int | None = None,
        thresholds: Sequence[float] | None = None,
        summation_method: str = "interpolation",
        multi_label: bool | None = None,
        num_labels: int | None = None,
        label_weights: Sequence[float] | None = None,
        from_logits: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        allowed = ("macro", None if multi_label else "micro")
        if multi_label is not None and average not in allowed:
            raise ValueError(
                f"average={average!r} contradicts multi_label={multi_label}. Keep one."
            )
        average = "micro" if multi_label is False else average
        super().__init__(average, from_logits=from_logits, name=name, dtype=dtype)
        self.curve, self.summation_method = str(curve).upper(), str(summation_method).lower()
        check_choice("curve", self.curve, ["ROC", "PR"])
        methods = ["interpolation", "minoring", "majoring"]
        check_choice("summation_method", self.summation_method, methods)
        check_count("num_thresholds", num_thresholds, 2, optional=True)
        check_count("num_labels", num_labels, optional=True)
        if thresholds is not None and num_thresholds is not None:
            raise ValueError("Pass thresholds or num_thresholds, but not both.")
        self.thresholds = checked_thresholds(thresholds)
        if num_thresholds is not None:
            self.thresholds = np.linspace(0, 1, num_thresholds)[1:-1].tolist()
        if label_weights is not None:
            self.label_weights = [float(one) for one in label_weights]
        self.multi_label, self.num_labels = multi_label, num_labels

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return self.thresholds is not None or super()._depends_on_scale(y_pred, is_binary, spec)

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if self.thresholds is None and self.multi_label is None:
            super()._add(y_pred, y_true, weight, spec)
        else:
            matrix = as_matrix(y_pred, y_true, weight, spec, self.name, bool(self.multi_label))
            scores, has_classes = matrix.raw, matrix.spec.kind == "categorical"
            if self.thresholds is not None:
                scores = matrix.probabilities()
            elif has_classes and spec.scale != "margins":  # In float32, they would tie at 1.
                scores = probabilities(to_float64(scores), matrix.spec)
            first = int(has_classes and self.multi_label is None and scores.shape[1] == 2)
            self._keep(*(one[:, first:] for one in (scores, matrix.truth, matrix.weight.float())))
        width = self._parts[-1][0].shape[1]
        for count in (self.num_labels, self.label_weights and len(self.label_weights)):
            if count not in (None, width):
                raise ValueError(
                    f"{self.name} has num_labels or label_weights for {count} labels, but scores "
                    f"{width}. Give it one for each column of the output."
                )

    def _area(self, true: Any, score: Any, counts: Floats) -> Any:
        if self.thresholds is not None:
            score = np.searchsorted(np.sort(self.thresholds).astype(score.dtype), score)
        if (self.curve, self.summation_method) == ("ROC", "interpolation"):
            return super()._area(true, score, counts)
        # True and false positives as the threshold falls through the distinct scores.
        _, level = np.unique(-score, return_inverse=True)
        hits, false = (np.r_[0, np.bincount(level, counts * one).cumsum()] for one in (true, ~true))
        recall, said = hits / hits[-1], hits + false
        if self.summation_method == "interpolation":
            # Between two points it is the counts that are linear, and not the precision.
            slope = np.diff(hits) / np.diff(said)
            growth = np.log(
                np.divide(said[1:], said[:-1], np.ones_like(slope), where=said[:-1] > 0)
            )
            start = hits[:-1] - slope * said[:-1]
            return (slope * (np.diff(hits) + start * growth)).sum() / hits[-1]
        x, y = (false / false[-1], recall) if self.curve == "ROC" else (recall, share(hits, said))
        pick = np.minimum if self.summation_method == "minoring" else np.maximum
        return (np.diff(x) * pick(y[:-1], y[1:])).sum()


@metric_args
@ranking_args
class AveragePrecision(_Ranking):
    """The average precision, which summarizes the precision-recall curve as scikit-learn does.

    Each class or label is scored against the rest. One that has only positives or only negatives is
    left out, and the result is NaN if none remains. Every score of the pass is kept in memory.

    Args:
        from_logits: Whether `y_pred` holds logits in a direct call, as it does by default. It
            matters only for more than two classes. In `compile`, the loss says what the output is.
    """

    _function, _assumed = "average_precision_score", "logits"
