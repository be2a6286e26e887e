"""Keras's metric classes that count hits and misses, with its arguments and defaults."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.docstrings import SharedArgs
from kerastorch._base.messages import check_choice, check_count, check_number
from kerastorch.losses._keras_arguments import checked_share
from kerastorch.losses._spec import OutputSpec
from kerastorch.metrics._arguments import metric_args
from kerastorch.metrics._base import SumMetric
from kerastorch.metrics._sums import Floats
from kerastorch.metrics._thresholds import (
    Overlap,
    Thresholds,
    are_probabilities,
    as_matrix,
    checked_thresholds,
    column,
    count_classes,
    count_outcomes,
    scores_for,
    share,
)

_f_score_args = SharedArgs(
    """
    average: "macro" is the plain mean over the classes, "weighted" weights each by its number of
        targets, and "micro" pools their counts. `None` gives a value for each class.
    threshold: The probability above which an output is positive. With `None`, a sample's highest
        score is positive, and a single output is positive above 0.5. So set it for multi-label
        targets.
    """
)


class _Counting(SumMetric):
    direction: Literal["min", "max"] = "max"
    _of_classes = True
    _assumed = "probabilities"

    def __init__(self, name: str | None, dtype: Any, from_logits: bool | None) -> None:
        super().__init__(name, dtype)
        self._set_from_logits(from_logits)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return True


class _Outcome(_Counting):
    _signs: tuple[int, ...]  # Of true positives, predicted positives, positives and all.

    def __init__(
        self,
        thresholds: Thresholds = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        self.thresholds = checked_thresholds(thresholds)
        self._several = len(self.thresholds or ()) > 1

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return are_probabilities(self.thresholds or [0.5])

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        matrix = as_matrix(y_pred, y_true, weight, spec, self.name)
        return (count_outcomes(matrix, self.thresholds, None, None),)

    def _finish(self, *totals: Floats) -> Any:
        return (np.array(self._signs) @ totals[0]).squeeze()


@metric_args
class TruePositives(_Outcome):
    """The number of outputs that are above the threshold and have a positive target.

    Example:
        >>> from kerastorch.metrics import TruePositives
        >>> TruePositives()([0, 1, 1, 1], [0.9, 0.2, 0.8, 0.7])
        2.0
    """

    _signs = (1, 0, 0, 0)


@metric_args
class FalsePositives(_Outcome):
    """The number of outputs that are above the threshold but have a negative target."""

    direction, _signs = "min", (-1, 1, 0, 0)


@metric_args
class FalseNegatives(_Outcome):
    """The number of outputs that are not above the threshold but have a positive target."""

    direction, _signs = "min", (-1, 0, 1, 0)


@metric_args
class TrueNegatives(_Outcome):
    """The number of outputs that are not above the threshold and have a negative target."""

    _signs = (1, -1, -1, 1)


class _BestAt(_Counting):
    """The highest value of one rate, over the thresholds at which another reaches `value`."""

    _best: str
    _given: str

    def _configure(self, value: float, num_thresholds: int, class_id: int | None) -> None:
        check_count("num_thresholds", num_thresholds)
        check_count("class_id", class_id, 0, optional=True)
        self.value = checked_share(self._given, value)
        self.num_thresholds, self.class_id = num_thresholds, class_id

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        matrix = as_matrix(y_pred, y_true, weight, spec, self.name, self.class_id is not None)
        p, truth, counts = (
            column(one, self.class_id, self.name).flatten()
            for one in (matrix.probabilities(), matrix.truth, matrix.weight)
        )
        # How many of the evenly spaced thresholds each output is above.
        steps = self.num_thresholds - 1
        passed = ((p.nan_to_num().clamp(0, 1) * steps).ceil() if steps else p > 0.5).long()
        bins = counts.new_zeros(2 * (steps + 2))
        return (bins.index_add(0, passed + truth * (steps + 2), counts).reshape(2, -1),)

    def _finish(self, *totals: Floats) -> Any:
        at_least = totals[0][:, ::-1].cumsum(1)[:, ::-1]
        (negatives, positives), (false, true) = at_least[:, :1], at_least[:, 1:]
        rates = {
            "precision": share(true, true + false),
            "recall": share(true, positives),
            "sensitivity": share(true, positives),
            "specificity": share(negatives - false, negatives),
        }
        # In Keras's float32, a rate that equals the value on paper reaches it.
        return rates[self._best].max(initial=0, where=rates[self._given] >= self.value - 1e-7)


@metric_args
class PrecisionAtRecall(_BestAt):
    """The best precision at any threshold that reaches a given recall, or 0 if none does.

    Args:
        recall: The minimum recall, from 0 to 1.
    """

    _best, _given = "precision", "recall"

    def __init__(
        self,
        recall: float,
        num_thresholds: int = 200,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        self._configure(recall, num_thresholds, class_id)


@metric_args
class RecallAtPrecision(_BestAt):
    """The best recall at any threshold that reaches a given precision, or 0 if none does.

    Args:
        precision: The minimum precision, from 0 to 1.
    """

    _best, _given = "recall", "precision"

    def __init__(
        self,
        precision: float,
        num_thresholds: int = 200,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        self._configure(precision, num_thresholds, class_id)


@metric_args
class SensitivityAtSpecificity(_BestAt):
    """The best sensitivity at any threshold that reaches a given specificity, or 0 if none does.

    Sensitivity is the true positive rate, and specificity is the true negative rate.

    Args:
        specificity: The minimum specificity, from 0 to 1.
    """

    _best, _given = "sensitivity", "specificity"

    def __init__(
        self,
        specificity: float,
        num_thresholds: int = 200,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        self._configure(specificity, num_thresholds, class_id)


@metric_args
class SpecificityAtSensitivity(_BestAt):
    """The best specificity at any threshold that reaches a given sensitivity, or 0 if none does.

    Sensitivity is the true positive rate, and specificity is the true negative rate.

    Args:
        sensitivity: The minimum sensitivity, from 0 to 1.
    """

    _best, _given = "specificity", "sensitivity"

    def __init__(
        self,
        sensitivity: float,
        num_thresholds: int = 200,
        class_id: int | None = None,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        self._configure(sensitivity, num_thresholds, class_id)


@metric_args
@_f_score_args
class FBetaScore(_Counting):
    """The F-beta score, a weighted harmonic mean of precision and recall.

    Args:
        beta: How many times as important recall is as precision.
        name: The key in the logs.
    """

    def __init__(
        self,
        average: str | None = None,
        beta: float = 1.0,
        threshold: float | None = None,
        name: str = "fbeta_score",
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        check_choice("average", average, [None, "micro", "macro", "weighted"])
        check_number("beta", beta, positive=True)
        self.average, self.beta, self._several = average, beta, average is None
        self.threshold = None if threshold is None else checked_share("threshold", threshold)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        if self.threshold is None:
            return y_pred.numel() == len(y_pred)
        return are_probabilities([self.threshold])

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        matrix = as_matrix(y_pred, y_true, weight, spec, self.name, labelled=True)
        if self.threshold is None and matrix.raw.shape[1] > 1:
            yes = matrix.raw >= matrix.raw.amax(1, keepdim=True)
        else:  # As its row's highest score, a single output would always say yes.
            threshold = 0.5 if self.threshold is None else self.threshold
            yes = scores_for([threshold], matrix.raw, matrix.spec) > threshold
        return ((torch.stack([yes & matrix.truth, yes, matrix.truth]) * matrix.weight).sum(1),)

    def _finish(self, *totals: Floats) -> Any:
        counts = totals[0].sum(1, keepdims=True) if self.average == "micro" else totals[0]
        hits, predicted, true = counts
        scores = share((1 + self.beta**2) * hits, self.beta**2 * true + predicted)
        if self.average is None:
            return scores.squeeze()
        weighted = self.average == "weighted" and true.any()
        return np.average(scores, weights=true if weighted else None)


@metric_args
@_f_score_args
class F1Score(FBetaScore):
    """The F1 score, with Keras's arguments and defaults.

    By default it gives a value for each class. `F1`, which the string "f1" names, gives one number.
    """

    def __init__(
        self,
        average: str | None = None,
        threshold: float | None = None,
        name: str = "f1_score",
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(average, 1.0, threshold, name, dtype, from_logits=from_logits)


@metric_args
class MeanIoU(_Counting):
    """The intersection over union, averaged over the classes that occur.

    A class occurs if it is among the targets or the predictions. With two classes and a single
    output, a probability above 0.5 predicts class 1.

    Args:
        name: The key in the logs. The default is "mean_io_u", as in Keras.
    """

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(name, dtype, from_logits)
        check_count("num_classes", num_classes)
        self.num_classes, self.target_class_ids = num_classes, list(range(num_classes))
        self.ignore_class, self.axis = ignore_class, axis
        self.sparse_y_true, self.sparse_y_pred = sparse_y_true, sparse_y_pred

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return Overlap.of(self).cuts(is_binary)

    def _choose(self, target_class_ids: Sequence[int]) -> None:
        self.target_class_ids = list(target_class_ids)
        Overlap.of(self).check()

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        return (Overlap.of(self).tally(y_pred, y_true, weight, spec),)

    def _finish(self, *totals: Floats) -> Any:
        return Overlap.of(self).mean(totals[0])


@metric_args
class OneHotMeanIoU(MeanIoU):
    """The intersection over union for one-hot targets, averaged over the classes that occur.

    Args:
        name: The key in the logs. The default is "one_hot_mean_io_u", as in Keras.
    """

    def __init__(
        self,
        num_classes: int,
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ) -> None:
        super().__init__(num_classes, name, dtype, ignore_class, False, sparse_y_pred, axis)


@metric_args
class OneHotIoU(MeanIoU):
    """The intersection over union for one-hot targets, averaged over the chosen classes.

    Args:
        name: The key in the logs. The default is "one_hot_io_u", as in Keras.
    """

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int],
        name: str | None = None,
        dtype: Any = None,
        ignore_class: int | None = None,
        sparse_y_pred: bool = False,
        axis: int = -1,
    ) -> None:
        super().__init__(num_classes, name, dtype, ignore_class, False, sparse_y_pred, axis)
        self._choose(target_class_ids)


@metric_args
class BinaryIoU(MeanIoU):
    """The intersection over union for a binary output.

    Args:
        target_class_ids: The classes to average over. Pass `[1]` to score only the foreground.
        threshold: The probability from which an output is class 1.
        name: The key in the logs. The default is "binary_io_u", as in Keras.
    """

    def __init__(
        self,
        target_class_ids: Sequence[int] = (0, 1),
        threshold: float = 0.5,
        name: str | None = None,
        dtype: Any = None,
        *,
        from_logits: bool | None = None,
    ) -> None:
        super().__init__(2, name, dtype, from_logits=from_logits)
        self._choose(target_class_ids)
        self.threshold = float(threshold)

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        return are_probabilities([self.threshold])

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        matrix = as_matrix(y_pred, y_true, weight, spec, self.name)
        yes = scores_for([self.threshold], matrix.raw, matrix.spec) >= self.threshold
        return (count_classes(yes, matrix.truth, matrix.weight, 2),)
