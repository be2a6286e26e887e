"""Metrics of the distance between outputs and targets."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._devices.transfer import to_float64
from kerastorch.losses._spec import OutputSpec, align, spread
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._sums import Floats


class _MeanError(Summed):
    direction = "min"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        y_true = align(y_pred, y_true)
        kept = spec.kept_flags(y_true) if spec.kind == "binary" else None
        y_true = y_true if y_true.is_floating_point() else y_true.to(y_pred.dtype)
        return total_and_count(self._error(spec.values(y_pred) - y_true, y_true), weight, kept)

    def _error(self, difference: Tensor, y_true: Tensor) -> Tensor:
        return difference.square()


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
        y_true = align(y_pred, y_true).to(y_pred.dtype)
        return total_and_count(spec.cosines(spec.values(y_pred), y_true), weight)


class R2(Summed):
    """The share of the target's variance that is explained, averaged over a table's columns."""

    direction = "max"

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        # In float32, the variance of targets that are far from 0 would cancel to noise.
        y_true = to_float64(align(y_pred, y_true))
        error = to_float64(spec.values(y_pred)) - y_true
        weight = torch.ones_like(y_true) if weight is None else spread(to_float64(weight), y_true)
        parts = (weight, weight * y_true, weight * y_true.square(), weight * error.square())
        columns = y_true.shape[1] if y_true.ndim == 2 else 1
        return (torch.stack(parts).reshape(4, -1, columns).sum(1),)

    def _finish(self, *totals: Floats) -> Any:
        weight, total, squares, errors = totals[0]
        if not weight.all() or np.isnan(errors).any():
            return math.nan
        variance = squares - total**2 / weight
        varies = variance > 1e-14 * squares
        # As in scikit-learn, a constant target scores 1 if it is met exactly, and else 0.
        return np.where(varies, 1 - errors / np.where(varies, variance, 1), errors == 0).mean()
