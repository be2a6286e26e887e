"""Metrics of how scores rank the samples. These need every score."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice, check_count
from kerastorch._base.random import keeping_random_state
from kerastorch._devices.device import CPU
from kerastorch.losses._keras_arguments import check_dtype
from kerastorch.losses._spec import OutputSpec
from kerastorch.metrics._base import Kept, position_weights
from kerastorch.metrics._nans import finite
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import as_table, by_label, checked_thresholds, share


class _Ranking(Kept):
    direction = "max"
    _of_classes = True
    _function: str  # In sklearn.metrics.
    label_weights: list[float] | None = None

    def __init__(
        self, average: Literal["macro", "micro", "weighted"] = "macro", *, name: str | None = None
    ) -> None:
        """Several classes are scored one against the rest, then averaged as in scikit-learn.

        A class that has only one outcome in the data is left out. With none left, it is NaN.
        """
        super().__init__(name)
        check_choice("average", average, ["macro", "micro", "weighted"])
        self.average = average

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if spec.kind_for(y_pred, y_true, self.name) == "binary":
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
        if np.isnan(y_pred[weight > 0]).any():
            return math.nan
        if self.average == "micro":
            weight, shares = weight * shares, np.ones(1)
            y_pred, y_true, weight = (values.reshape(-1, 1) for values in (y_pred, y_true, weight))
        scores, supports = [], []
        columns = zip(finite(y_pred).T, y_true.T, weight.T, shares, strict=True)
        for score, true, counts, part in columns:
            score, true, counts = score[counts > 0], true[counts > 0], counts[counts > 0]
            if part and true.any() and not true.all():
                scores.append(self._area(true, score, counts))
                supports.append(part * (counts[true].sum() if self.average == "weighted" else 1))
        return np.average(scores, weights=supports) if scores else math.nan

    def _area(self, true: Any, score: Any, counts: Floats) -> Any:
        with keeping_random_state(CPU):  # The first import draws from Python's generator.
            from sklearn import metrics

        return getattr(metrics, self._function)(true, score, sample_weight=counts)


class AUC(_Ranking):
    """The area under the ROC curve, or with `curve="PR"` under the precision-recall curve.

    It uses every score. `num_thresholds` or `thresholds` asks for Keras's grid instead.
    """

    _function = "roc_auc_score"
    curve, summation_method = "ROC", "interpolation"
    thresholds: list[float] | None = None
    multi_label: bool | None = None
    num_labels: int | None = None
    from_logits: bool | None = None

    def __init__(
        self,
        average: Literal["macro", "micro", "weighted"] = "macro",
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
        """Several classes are scored one against the rest, then averaged as in scikit-learn.

        `multi_label=False` pools them, as Keras does by default. A class that has only one
        outcome in the data is left out. With none left, it is NaN.
        """
        if multi_label is not None and average not in (
            "macro",
            "macro" if multi_label else "micro",
        ):
            raise ValueError(
                f"average={average!r} contradicts multi_label={multi_label}. Keep one."
            )
        super().__init__("micro" if multi_label is False else average, name=name)
        check_dtype(dtype)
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
        self.multi_label, self.num_labels, self.from_logits = multi_label, num_labels, from_logits

    def _spec_alone(self) -> OutputSpec:
        as_keras = (self.thresholds, self.multi_label, self.from_logits) != (None, None, None)
        return OutputSpec(keras=True) if as_keras else super()._spec_alone()

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if self.from_logits is not None and (spec.scale is None or spec.kind == "regression"):
            spec = replace(spec, scale="logits" if self.from_logits else "probabilities")
        elif self.from_logits and spec.scale == "probabilities":
            raise ValueError(
                f"{self.name} has from_logits=True, but the loss takes probabilities. "
                "Leave it out: the loss tells the metric what the output is."
            )
        if self.thresholds is None and self.multi_label is None:
            super()._add(y_pred, y_true, weight, spec)
        else:
            table = as_table(y_pred, y_true, weight, spec, self.name, bool(self.multi_label))
            scores, is_binary = table.raw, table.spec.kind != "categorical"
            if self.thresholds is not None or not is_binary:
                scores = table.probabilities()
            if (
                table.spec.kind == "categorical"
                and self.multi_label is None
                and scores.shape[1] == 2
            ):
                self._keep(scores[:, 1:], table.truth[:, 1:], table.weight[:, 1:].float())
            else:
                self._keep(scores, table.truth, table.weight.float())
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


class AveragePrecision(_Ranking):
    """The area under the precision-recall curve, as scikit-learn sums it."""

    _function = "average_precision_score"
