"""The losses of numbers. Those with Keras's names have its arguments and defaults."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch._base.messages import check_number
from kerastorch.losses._arguments import loss_args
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


@loss_args
class MeanSquaredError(_Distance):
    """The mean squared error, which is the mean of `(y_true - y_pred) ** 2`.

    Example:
        >>> from kerastorch.losses import MeanSquaredError
        >>> MeanSquaredError()([[1.0], [3.0]], [[1.0], [1.0]], sample_weight=[1.0, 0.5]).item()
        1.0
    """

    _name = "mean_squared_error"
    _kernel = staticmethod(F.mse_loss)


@loss_args
class MeanAbsoluteError(_Distance):
    """The mean absolute error, which is the mean of `abs(y_true - y_pred)`."""

    _name = "mean_absolute_error"
    _kernel = staticmethod(F.l1_loss)


@loss_args
class Huber(_Distance):
    """The Huber loss, which is quadratic for small errors and linear for large ones.

    An error up to `delta` costs `error ** 2 / 2`, and a larger one costs
    `delta * (abs(error) - delta / 2)`. So outliers count less than in the squared error.

    Args:
        delta: The size of the error at which the loss becomes linear.
    """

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


@loss_args
class MeanAbsolutePercentageError(_Regression):
    """The mean absolute error as a percentage of the target.

    It is the mean of `100 * abs(y_true - y_pred) / abs(y_true)`. The divisor is at least 1e-7, so a
    target of 0 gives a huge loss.
    """

    _name = "mean_absolute_percentage_error"

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return 100 * (scores - target).abs() / target.abs().clamp(min=EPSILON)


@loss_args
class MeanSquaredLogarithmicError(_Regression):
    """The mean of `(log(1 + y_true) - log(1 + y_pred)) ** 2`, for values that are not negative.

    Values below 1e-7 are raised to that, so a negative prediction gets no gradient.
    """

    _name, _symmetric = "mean_squared_logarithmic_error", True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        return (scores.clamp(min=EPSILON).log1p() - target.clamp(min=EPSILON).log1p()).square()


@loss_args
class LogCosh(_Regression):
    """The mean of `log(cosh(y_pred - y_true))`, a smooth loss that is robust to outliers."""

    _name, _symmetric, _by_error = "log_cosh", True, True

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
        error = scores - target
        return error + F.softplus(-2 * error) - math.log(2)  # cosh itself overflows at 89.


@loss_args
class Poisson(_Regression):
    """The Poisson loss for counts, which is the mean of `rate - y_true * log(rate)`.

    Args:
        from_logits: Whether `y_pred` holds the logarithm of the rate, as it does for the string
            "poisson". By default it holds the rate itself, and must be positive.
    """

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


@loss_args
class CosineSimilarity(_Regression):
    """The negative cosine similarity of the predictions and the targets.

    It is -1 for vectors that point the same way, and 1 for opposite ones.

    Args:
        axis: The axis along which the vectors lie.
    """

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
    """The quantile, or pinball, loss, which trains a module to predict quantiles of the target.

    For a single quantile other than the median, a direct call needs `y_true` and `y_pred` by
    keyword, because swapping them would score the opposite quantile.

    Args:
        quantiles: One quantile or several, each between 0 and 1. With several, the output's last
            axis has a column for each, and the loss is their mean. Metrics such as "mae" then score
            the median, so include 0.5.

    Example:
        >>> from kerastorch.losses import Quantile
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
