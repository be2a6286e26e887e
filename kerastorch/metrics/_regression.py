"""Metrics of the distance between outputs and targets."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._devices.transfer import to_float64
from kerastorch.losses._spec import OutputSpec, align, spread
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._sums import Floats, Sums


class _MeanError(Summed):
    direction = "min"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_true = align(y_pred, y_true)
        kept = spec.kept_flags(y_true) if spec.kind == "binary" else None
        if not (y_true.is_floating_point() or y_true.is_complex()):
            y_true = y_true.to(y_pred.dtype)
        return total_and_count(self._error(spec.values(y_pred) - y_true, y_true), weight, kept)

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return (difference.abs() if difference.is_complex() else difference).square()


class MSE(_MeanError):
    """The mean squared error."""


class RMSE(_MeanError):
    """The root of the mean squared error over all outputs of the whole data."""

    def _finish(self, *totals: Floats) -> Any:
        return math.sqrt(super()._finish(*totals))


class MAE(_MeanError):
    """The mean absolute error."""

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return difference.abs()


class MAPE(_MeanError):
    """The mean absolute error as a percentage of the target, as in Keras (100 is 100%)."""

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return 100 * difference.abs() / y_true.abs().clamp(min=1e-7)


class CosineSimilarity(Summed):
    """The mean cosine of the angle between output and target. The loss of that name is minus it."""

    direction = "max"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        _check_real(y_pred, y_true)
        y_true = align(y_pred, y_true).to(y_pred.dtype)
        return total_and_count(spec.cosines(spec.values(y_pred), y_true), weight)


def _check_real(y_pred: Tensor, y_true: Tensor) -> None:
    if y_pred.is_complex() or y_true.is_complex():
        raise TypeError(
            "The output or the target is complex, which 'r2' and 'cosine_similarity' do not take. "
            "Use 'mse', 'rmse', 'mae' or a function of your own."
        )


def moments(y_pred: Tensor, y_true: Tensor, weight: Tensor | None) -> Tensor:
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
    """Adds up `moments`, moving each to the origin of the first that has any weight."""

    def _added(self, columns: list[Floats]) -> list[Floats]:
        rows = columns[0]
        if rows.shape[1] == 4:  # Release 0.1.0 measured from 0.
            rows = np.concatenate([rows, np.zeros_like(rows[:, :1])], 1)
        weight, total, squares, errors, origins = rows.swapaxes(0, 1)
        origin = np.take_along_axis(origins, (weight != 0).argmax(0)[None], 0)
        gap = np.where(weight != 0, origins - origin, 0)
        moved = [weight, total + weight * gap, squares + gap * (2 * total + weight * gap), errors]
        first, *rest = super()._added([np.stack(moved, 1), *columns[1:]])
        return [np.concatenate([first, origin]), *rest]


def explained_shares(totals: Floats) -> tuple[Floats, Floats]:
    """Return each column's R², and its variance times its weight."""
    weight, total, squares, errors, _ = totals
    if not weight.all() or np.isnan(errors).any():
        return np.full_like(weight, math.nan), np.ones_like(weight)
    variance = squares - total**2 / weight
    varies = variance > 1e-14 * squares
    # As in scikit-learn, a constant target scores 1 if it is met exactly, and else 0.
    shares = np.where(varies, 1 - errors / np.where(varies, variance, 1), errors == 0)
    return shares, variance * varies


class R2(Summed):
    """The share of the target's variance that is explained, averaged over a table's columns."""

    direction = "max"
    _sums_class = Moments

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        return (moments(spec.values(y_pred), y_true, weight),)

    def _finish(self, *totals: Floats) -> Any:
        return explained_shares(totals[0])[0].mean()
