"""Metrics of how scores rank the samples. These need every score."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._base.random import keeping_random_state
from kerastorch._devices.device import CPU
from kerastorch.losses._spec import OutputSpec
from kerastorch.metrics._base import Kept, position_weights
from kerastorch.metrics._classification import by_label


class _Ranking(Kept):
    direction = "max"
    _of_classes = True
    _function: str  # In sklearn.metrics.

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
        with keeping_random_state(CPU):  # The first import draws from Python's generator.
            from sklearn import metrics

        weight = np.broadcast_to(weight, y_pred.shape).astype(np.float64)
        if np.isnan(y_pred).any():
            return math.nan
        if self.average == "micro":
            y_pred, y_true, weight = (values.reshape(-1, 1) for values in (y_pred, y_true, weight))
        scores, supports = [], []
        for score, true, counts in zip(np.nan_to_num(y_pred).T, y_true.T, weight.T, strict=True):
            score, true, counts = score[counts > 0], true[counts > 0], counts[counts > 0]
            if true.any() and not true.all():
                scores.append(getattr(metrics, self._function)(true, score, sample_weight=counts))
                supports.append(counts[true].sum())
        if not scores:
            return math.nan
        return np.average(scores, weights=supports if self.average == "weighted" else None)


class AUC(_Ranking):
    """The area under the ROC curve, from every score rather than from a grid of thresholds."""

    _function = "roc_auc_score"


class AveragePrecision(_Ranking):
    """The area under the precision-recall curve, as scikit-learn sums it."""

    _function = "average_precision_score"
