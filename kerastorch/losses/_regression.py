"""The losses of numbers. Those with Keras's names have its arguments and defaults."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_number
from kerastorch.losses._base import Term, weighted_mean
from kerastorch.losses._loss import (
    EPSILON,
    MEAN,
    FormulaLoss,
    LinedUp,
    Loss,
    Reduction,
    Values,
    line_up,
)
from kerastorch.losses._order import keywords_needed
from kerastorch.losses._spec import Kind, OutputSpec, Scale, align


class _Regression(FormulaLoss):
    _kind: Kind = "regression"
    _by_element = True


class _Distance(_Regression):
    """A function of the size of the error, for which torch has a kernel."""

    _symmetric = _by_error = True

    def _lined_up(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, _: float) -> LinedUp:
        y_true, known = align(y_pred, y_true), None
        if spec.skips_nan:
            y_pred, y_true, known = spec.without_missing(y_pred, y_true)
        if y_pred.is_complex() or y_true.is_complex():
            error = (y_pred - y_true).abs()
            return error, torch.zeros_like(error), known
        return y_pred, y_true.to(y_pred.dtype), known

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return self._kernel(scores, target, reduction="none")

    def _fused(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float) -> Term:
        scores, target, known = self._lined_up(y_pred, y_true, spec, smoothing)
        if known is not None:
            return weighted_mean(self._formula(scores, target, spec), None, known)
        return Term(self._kernel(scores, target, reduction="mean"), scores.numel())

    def _kernel(self, scores: Tensor, target: Tensor, /, *, reduction: str) -> Tensor:
        raise NotImplementedError


class MeanSquaredError(_Distance):
    """The mean of `(y_true - y_pred) ** 2`."""

    _name = "mean_squared_error"
    _kernel = staticmethod(F.mse_loss)


class MeanAbsoluteError(_Distance):
    """The mean of `abs(y_true - y_pred)`."""

    _name = "mean_absolute_error"
    _kernel = staticmethod(F.l1_loss)


class Huber(_Distance):
    """Quadratic for errors up to `delta`, and linear beyond."""

    def __init__(
        self,
        delta: float = 1.0,
        reduction: Reduction = MEAN,
        name: str = "huber_loss",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        check_number("delta", delta, positive=True)
        self.delta = delta

    def _kernel(self, scores: Tensor, target: Tensor, *, reduction: str) -> Tensor:
        return F.huber_loss(scores, target, reduction=reduction, delta=self.delta)


class MeanAbsolutePercentageError(_Regression):
    """The mean absolute error, in percent of the target."""

    _name = "mean_absolute_percentage_error"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return 100 * (scores - target).abs() / target.abs().clamp(min=EPSILON)


class MeanSquaredLogarithmicError(_Regression):
    """The mean squared error of `log(1 + value)`."""

    _name, _symmetric = "mean_squared_logarithmic_error", True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return (scores.clamp(min=EPSILON).log1p() - target.clamp(min=EPSILON).log1p()).square()


class LogCosh(_Regression):
    """The mean of `log(cosh(y_pred - y_true))`."""

    _name, _symmetric, _by_error = "log_cosh", True, True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        error = scores - target
        return error + F.softplus(-2 * error) - math.log(2)  # cosh itself overflows at 89.


class Poisson(_Regression):
    """The Poisson loss of an output that is a rate, or with `from_logits` the log of one."""

    from_logits = False

    def __init__(
        self,
        reduction: Reduction = MEAN,
        name: str = "poisson",
        dtype: Any = None,
        *,
        from_logits: bool = False,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.from_logits = bool(from_logits)

    @property
    def _scale(self) -> Scale | None:  # type: ignore[override]
        return "log_rates" if self.from_logits else None

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if self._is_preset:
            return F.poisson_nll_loss(scores, target, spec.scale == "log_rates", reduction="none")
        return F.poisson_nll_loss(scores, target, self.from_logits, eps=EPSILON, reduction="none")


class CosineSimilarity(_Regression):
    """Minus the cosine of the angle between output and target, which are vectors along `axis`."""

    _by_element, _symmetric = False, True

    def __init__(
        self,
        axis: int = -1,
        reduction: Reduction = MEAN,
        name: str = "cosine_similarity",
        dtype: Any = None,
    ) -> None:
        super().__init__(reduction, name, dtype)
        self.axis = axis

    def _lined_up(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, _: float) -> LinedUp:
        scores, target, known = line_up(y_pred, y_true, spec)
        axis = (spec.class_axis or -1) if self._is_preset else self.axis
        return scores, target, None if known is None else known.any(axis)

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        if self._is_preset:
            return -spec.cosines(scores, target)
        if scores.ndim == 1 and spec.class_axis is None and not spec.keras:  # A call on one vector.
            return -torch.cosine_similarity(scores, target, dim=0)
        return -replace(spec, class_axis=self.axis).cosines(scores, target)


class Quantile(Loss):
    """The pinball loss, which makes the output estimate a quantile of the target.

    For one quantile other than the median, a direct call takes `y_true` and `y_pred` by keyword,
    since swapping them would give the opposite quantile.

    Args:
        quantiles: One or several, each between 0 and 1. With several, the output's last axis has
            a column for each, and the loss is their mean.

    Example:
        >>> Quantile([0.25, 0.75])([4.0], [[0.0, 6.0]]).item()
        0.75
    """

    _kind, _as_keras, _by_error = "regression", False, True

    def __init__(self, quantiles: float | Sequence[float] = 0.5) -> None:
        super().__init__()
        self.quantiles = torch.as_tensor(quantiles, dtype=torch.float64).flatten().tolist()
        for quantile in self.quantiles or [quantiles]:
            check_number("Each of quantiles", quantile, positive=True, below=1)

    def extra_repr(self) -> str:
        return str(self.quantiles)

    @property
    def _quantiles(self) -> tuple[float, ...]:
        return tuple(self.quantiles)

    @property
    def _symmetric(self) -> bool:  # type: ignore[override]
        return self._quantiles == (0.5,)

    def _check_order(self, y_true: Any, y_pred: Any) -> None:
        if len(self.quantiles) == 1 and not self._symmetric:
            raise keywords_needed(f"Quantile({self.quantiles[0]})")
        super()._check_order(y_true, y_pred)

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        count = len(self.quantiles)
        columns = [y_pred] if count == 1 else y_pred.unbind(-1)
        if len(columns) != count or y_pred.numel() != count * y_true.numel():
            raise ValueError(
                f"The loss has the quantiles {self.quantiles}, so the output needs {count} "
                f"for each target value, on its last axis, but y_pred has shape "
                f"{tuple(y_pred.shape)} and y_true {tuple(y_true.shape)}. Give one output for each "
                "quantile, as in losses.Quantile([0.1, 0.5, 0.9]) for three."
            )
        target = align(columns[0], y_true).to(y_pred.dtype)
        _, target, known = spec.without_missing(columns[0], target)
        errors = zip(self.quantiles, (target - column for column in columns), strict=True)
        return torch.stack([torch.maximum(q * e, (q - 1) * e) for q, e in errors]).mean(0), known
