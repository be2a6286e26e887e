"""Metrics of the distance between outputs and targets."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.docstrings import SharedArgs
from kerastorch._base.messages import check_choice, check_count
from kerastorch._devices.transfer import to_float64
from kerastorch._migrations.metrics import cosine_state, moment_totals
from kerastorch.losses._loss import EPSILON, LinedUp
from kerastorch.losses._spec import OutputSpec, align, spread
from kerastorch.metrics._arguments import metric_args
from kerastorch.metrics._base import (
    OrderGuard,
    SumMetric,
    estimates,
    position_weights,
    total_and_count,
)
from kerastorch.metrics._sums import Floats, Sums

_correlation_args = SharedArgs(
    """
    axis: The axis along which to correlate. By default the outputs of each sample are correlated
        with its targets. With 0, the samples of each batch are, so the batch size matters.
    """
)


class _MeanError(SumMetric):
    direction = "min"
    _order: OrderGuard = "symmetric"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_pred = estimates(y_pred, spec, self.name)
        y_true = align(y_pred, y_true)
        kept = spec.kept_values(y_true)
        if not (y_true.is_floating_point() or y_true.is_complex()):
            y_true = y_true.to(y_pred.dtype)
        errors = self._error(y_pred - y_true, y_true)
        return total_and_count(errors if kept is None else errors.where(kept, 0), weight, kept)

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return (difference.abs() if difference.is_complex() else difference).square()


@metric_args
class MeanSquaredError(_MeanError):
    """The mean squared error, which is the mean of `(y_true - y_pred) ** 2`.

    Example:
        >>> from kerastorch.metrics import MeanSquaredError
        >>> MeanSquaredError()([[0.0], [2.0]], [[0.0], [0.0]])
        2.0
    """


@metric_args
class RootMeanSquaredError(_MeanError):
    """The square root of the mean squared error, over all outputs and all samples."""

    def _finish(self, *totals: Floats) -> Any:
        return math.sqrt(super()._finish(*totals))


@metric_args
class MeanAbsoluteError(_MeanError):
    """The mean absolute error, which is the mean of `abs(y_true - y_pred)`."""

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return difference.abs()


@metric_args
class MeanAbsolutePercentageError(_MeanError):
    """The mean of `100 * abs(y_true - y_pred) / abs(y_true)`, which is a percentage."""

    _order: OrderGuard = "checked"

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return 100 * difference.abs() / y_true.abs().clamp(min=EPSILON)


def _aligned(y_pred: Tensor, y_true: Tensor, spec: OutputSpec, user: str) -> LinedUp:
    _check_real(y_pred, y_true)
    y_pred = estimates(y_pred, spec, user)
    return spec.without_missing(y_pred, align(y_pred, y_true).to(y_pred.dtype))


@metric_args
class CosineSimilarity(SumMetric):
    """The mean cosine similarity of the predictions and the targets.

    Higher is better. The loss of the same name is its negative.

    Args:
        axis: The axis along which the vectors lie. `None` uses the `class_axis` of `compile`, or
            the last axis if there is none.
    """

    direction, _order = "max", "symmetric"
    axis: int | None = None

    def __init__(
        self, name: str = "cosine_similarity", dtype: Any = None, axis: int | None = -1
    ) -> None:
        super().__init__(name, dtype)
        self.axis = axis

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(cosine_state(state, self.axis))

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_pred, y_true, known = _aligned(y_pred, y_true, spec, self.name)
        if self.axis not in (None, spec.class_axis or -1):
            spec = replace(spec, class_axis=self.axis)
        kept = (
            None if known is None else known.any(-1 if spec.class_axis is None else spec.class_axis)
        )
        return total_and_count(spec.cosines(y_pred, y_true), weight, kept)


class _Correlation(SumMetric):
    direction, _order = "max", "symmetric"

    def __init__(self, name: str | None = None, dtype: Any = None, axis: int = -1) -> None:
        super().__init__(name, dtype)
        self.axis = axis
        self._per_sample = axis != 0

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_pred, y_true, known = _aligned(y_pred, y_true, spec, self.name)
        if self.axis != 0 and y_pred.shape[self.axis] == 1:
            raise ValueError(
                f"{self.name} correlates along axis {self.axis}, but the output has shape "
                f"{tuple(y_pred.shape)}. To correlate over the data, pass scipy.stats.pearsonr."
            )

        def mean(values: Tensor) -> Tensor:
            if known is None:
                return values.mean(self.axis, keepdim=True)
            return (values * known).sum(self.axis, True) / known.sum(self.axis, True)

        means = mean(y_pred), mean(y_true)
        a, b = y_pred - means[0], y_true - means[1]
        scale = self._scale(mean(a * a), mean(b * b), means[0] - means[1])
        values = (mean(a * b) / scale).squeeze(self.axis)
        kept = None if known is None else known.sum(self.axis) > 1  # One pair has no correlation.
        return total_and_count(values if kept is None else values.where(kept, 0), weight, kept)

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        raise NotImplementedError


@metric_args
@_correlation_args
class PearsonCorrelation(_Correlation):
    """The Pearson correlation of the predictions and the targets, averaged over the samples.

    To correlate a single output with its target over the whole data, pass `scipy.stats.pearsonr` to
    `compile` instead.
    """

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        return first.sqrt() * second.sqrt()


@metric_args
@_correlation_args
class ConcordanceCorrelation(_Correlation):
    """Lin's concordance correlation of the predictions and the targets, averaged over the samples.

    Unlike the Pearson correlation, it is also lowered by a shift or a difference in scale.
    """

    def _scale(self, first: Tensor, second: Tensor, gap: Tensor) -> Tensor:
        return (first + second + gap.square() + EPSILON) / 2


def _check_real(y_pred: Tensor, y_true: Tensor) -> None:
    if y_pred.is_complex() or y_true.is_complex():
        raise TypeError(
            "The output or the target is complex, which 'r2' and 'cosine_similarity' do not take. "
            "Use 'mse', 'rmse', 'mae' or a function of your own."
        )


def _moments(y_pred: Tensor, y_true: Tensor, weight: Tensor | None) -> Tensor:
    """Return each column's weight, sum, sum of squares and squared error, and then its origin.

    The sums are of distances from the origin, which is one of the targets. From 0, the variance
    of targets near 1e9 would cancel to noise even in float64.
    """
    _check_real(y_pred, y_true)
    y_true = to_float64(align(y_pred, y_true))
    weight = torch.ones_like(y_true) if weight is None else spread(to_float64(weight), y_true)
    columns = y_true.shape[1] if y_true.ndim == 2 else 1
    y_pred, y_true, weight = (v.reshape(-1, columns) for v in (to_float64(y_pred), y_true, weight))
    origin = y_true.gather(0, weight.argmax(0, keepdim=True))
    distance, error = y_true - origin, y_pred - y_true
    parts = (weight, weight * distance, weight * distance.square(), weight * error.square())
    return torch.cat([torch.stack(parts).sum(1), origin])


class Moments(Sums):
    """Adds up `_moments`, moving each to the origin of the first that has any weight."""

    def load_state_dict(self, *states: list[Tensor]) -> None:
        super().load_state_dict(*map(moment_totals, states))

    def _added(self, columns: list[Floats]) -> list[Floats]:
        weight, total, squares, errors, origins = columns[0].swapaxes(0, 1)
        origin = np.take_along_axis(origins, (weight != 0).argmax(0)[None], 0)
        gap = np.where(weight != 0, origins - origin, 0)
        moved = [weight, total + weight * gap, squares + gap * (2 * total + weight * gap), errors]
        first, *rest = super()._added([np.stack(moved, 1), *columns[1:]])
        return [np.concatenate([first, origin]), *rest]


def _explained_shares(totals: Floats) -> tuple[Floats, Floats]:
    """Return each column's R², and its variance times its weight."""
    weight, total, squares, errors, _ = totals
    if not weight.any() or np.isnan(errors).any():
        return np.full_like(weight, math.nan), np.ones_like(weight)
    variance = squares - total**2 / np.where(weight != 0, weight, 1)
    varies = variance > 1e-14 * squares
    # As in scikit-learn, a constant target scores 1 if it is met exactly, and else 0.
    shares = np.where(varies, 1 - errors / np.where(varies, variance, 1), errors == 0)
    return np.where(weight != 0, shares, math.nan), variance * varies


@metric_args
class R2Score(SumMetric):
    """The coefficient of determination, R², which is the fraction of variance that is explained.

    A perfect model scores 1, and one that predicts the mean scores 0. As in scikit-learn, a
    constant target scores 1 if it is predicted exactly, and otherwise 0.

    Args:
        class_aggregation: How several targets are combined. "uniform_average" is their plain mean,
            "variance_weighted_average" weights each by its variance, and `None` gives a value for
            each.
        num_regressors: The number of input features, to compute the adjusted R². With 0 there is no
            adjustment.
    """

    direction = "max"
    class_aggregation: str | None = "uniform_average"
    num_regressors = 0
    _sums_class = Moments

    def __init__(
        self,
        class_aggregation: str | None = "uniform_average",
        num_regressors: int = 0,
        name: str = "r2_score",
        dtype: Any = None,
    ) -> None:
        super().__init__(name, dtype)
        choices = ["uniform_average", "variance_weighted_average", None]
        check_choice("class_aggregation", class_aggregation, choices)
        check_count("num_regressors", num_regressors, 0)
        self.class_aggregation, self.num_regressors = class_aggregation, num_regressors
        self._several = class_aggregation is None

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_pred = estimates(y_pred, spec, self.name)
        y_pred, y_true, known = spec.without_missing(y_pred, align(y_pred, y_true))
        weight = weight if known is None else position_weights(known, weight, known)
        rows = (
            len(y_pred) if weight is None else (weight != 0).reshape(len(weight), -1).any(1).sum()
        )
        return _moments(y_pred, y_true, weight), rows

    def _finish(self, *totals: Floats) -> Any:
        (shares, variances), rows = _explained_shares(totals[0]), totals[1]
        if 0 < self.num_regressors < rows - 1:  # With fewer rows, Keras too leaves it as it is.
            shares = 1 - (1 - shares) * (rows - 1) / (rows - self.num_regressors - 1)
        if self.class_aggregation is None:
            return shares
        if (is_scored := totals[0][0] != 0).any():  # A column may have no target that is known.
            shares, variances = shares[is_scored], variances[is_scored]
        by_variance = self.class_aggregation != "uniform_average" and variances.any()
        return np.average(shares, weights=variances if by_variance else None)


@metric_args
class MSE(MeanSquaredError):
    """The `MeanSquaredError` that the string "mse" names. With no data it is NaN, not 0."""

    _empty = math.nan


@metric_args
class RMSE(RootMeanSquaredError):
    """The `RootMeanSquaredError` that the string "rmse" names. With no data it is NaN, not 0."""

    _empty = math.nan


@metric_args
class MAE(MeanAbsoluteError):
    """The `MeanAbsoluteError` that the string "mae" names. With no data it is NaN, not 0."""

    _empty = math.nan


@metric_args
class MAPE(MeanAbsolutePercentageError):
    """The `MeanAbsolutePercentageError` that the string "mape" names.

    A direct call needs `y_true` and `y_pred` by keyword, because swapping them changes the result.
    """

    _empty, _order = math.nan, "keywords"


@metric_args
class R2(R2Score):
    """The `R2Score` that the string "r2" names, averaged over the targets.

    A direct call needs `y_true` and `y_pred` by keyword, because swapping them changes the result.

    Example:
        >>> from kerastorch.metrics import R2
        >>> R2()(y_true=[1.0, 3.0], y_pred=[1.0, 2.0])
        0.5
    """

    _empty, _order = math.nan, "keywords"

    def __init__(self, name: str | None = None) -> None:
        SumMetric.__init__(self, name)
