"""Focal and Dice loss, which serve binary and categorical targets alike, and the quantile loss."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kerastorch._base.messages import check_choice, check_number, warn
from kerastorch.losses._base import Loss, Term, reduced, weighted_mean
from kerastorch.losses._keras_arguments import check_dtype, checked_reduction
from kerastorch.losses._named import (
    as_distribution,
    binary_cross_entropy,
    expected,
    line_up,
    log_probabilities,
    smoothed,
)
from kerastorch.losses._spec import Kind, OutputSpec, align

Task = Literal["auto", "binary", "categorical"]


def _focus(doubt: Tensor, gamma: float) -> Tensor:
    # For gamma below 1, the power's gradient is infinite at 0.
    return doubt.clamp(min=torch.finfo(doubt.dtype).tiny).pow(gamma)


def categorical_focal(
    scores: Tensor, target: Tensor, spec: OutputSpec, gamma: float, alpha: Tensor | float
) -> Tensor:
    # A class that is masked to -inf would give the product below a NaN gradient.
    log_p = log_probabilities(scores, spec).clamp(min=torch.finfo(scores.dtype).min)
    values = _focus(-log_p.expm1(), gamma) * log_p
    if isinstance(alpha, Tensor):  # One a class.
        return -expected(values * alpha, target)
    return -expected(values, target) * alpha


def binary_focal(
    scores: Tensor, target: Tensor, spec: OutputSpec, gamma: float, alpha: float | None
) -> Tensor:
    p = spec.probabilities(scores, "binary", "Focal")
    doubt = target * (1 - p) + (1 - target) * p
    values = _focus(doubt, gamma) * binary_cross_entropy(scores, target, spec)
    return values if alpha is None else values * (target * alpha + (1 - target) * (1 - alpha))


class TaskLoss(nn.Module):
    _as_in_keras = "BinaryFocalCrossentropy() or CategoricalFocalCrossentropy()"

    def __init__(self, task: Task) -> None:
        super().__init__()
        check_choice("task", task, ["auto", "binary", "categorical"])
        self.task = task

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """Return the mean loss of a batch of logits."""
        self._check_call(y_pred, y_true)
        loss = ObjectLoss(self)
        return loss.term(y_pred, y_true, None, OutputSpec(loss.kind, "logits"), len(y_pred)).value

    def _check_call(self, y_pred: Tensor, y_true: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        source = "" if y_pred.grad_fn is None else y_pred.grad_fn.name()
        is_swapped = y_true.requires_grad and not y_pred.requires_grad
        if is_swapped or source.startswith(("Sigmoid", "Softmax")):
            given = "the target first" if is_swapped else "probabilities"
            warn(
                f"{type(self).__name__} takes (logits, y_true), but seems to be given {given}, as "
                f"in Keras. For (y_true, probabilities), use {self._as_in_keras}."
            )

    def _guess_kind(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
        return spec.kind_for(y_pred, y_true, type(self).__name__)

    def _term(
        self, scores: Tensor, target: Tensor, kept: Any, weight: Any, spec: OutputSpec
    ) -> Term:
        raise NotImplementedError


class Focal(TaskLoss):
    """Cross-entropy scaled by `(1 - p) ** gamma`, where `p` is the true class's probability.

    For binary targets, `alpha` weighs positives and `1 - alpha` negatives. For categorical ones
    it scales the whole loss, as in Keras. `task="auto"` is binary for a single logit and
    categorical for class indices.

    Example:
        >>> round(Focal(gamma=2)(torch.zeros(1, 2), torch.tensor([0])).item(), 4)  # ln 2 / 4
        0.1733
    """

    def __init__(self, gamma: float = 2.0, alpha: float | None = None, task: Task = "auto") -> None:
        super().__init__(task)
        check_number("gamma", gamma)
        if alpha is not None:
            check_number("alpha", alpha, below=1)
        self.gamma, self.alpha = gamma, alpha

    def _term(
        self, scores: Tensor, target: Tensor, kept: Any, weight: Any, spec: OutputSpec
    ) -> Term:
        if spec.kind == "categorical":
            values = categorical_focal(scores, target, spec, self.gamma, self.alpha or 1)
        else:
            values = binary_focal(scores, target, spec, self.gamma, self.alpha)
        return weighted_mean(values, weight, kept)


class Dice(TaskLoss):
    """`1 - (2 * overlap + smooth) / (predicted + true + smooth)`, for each sample on its own.

    `task="auto"` is binary (a sigmoid) for a target of the output's size. For class indices it is
    categorical (a softmax), and averages over the classes. `axis` names other axes to sum over.

    Example:
        >>> round(Dice(smooth=0)(torch.zeros(1, 4), torch.ones(1, 4)).item(), 4)
        0.3333
    """

    axis: int | Sequence[int] | None = None
    reduction: str | None = "sum_over_batch_size"
    name: str | None = None
    _as_in_keras = "Tversky(), which is Keras's Dice"

    def __init__(
        self,
        smooth: float = 1e-7,
        task: Task = "auto",
        *,
        axis: int | Sequence[int] | None = None,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(task)
        check_number("smooth", smooth)
        check_dtype(dtype)
        self.smooth, self.axis, self.name = smooth, axis, name
        self.reduction = checked_reduction(reduction)

    def _guess_kind(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
        return "binary" if y_pred.numel() == y_true.numel() else "categorical"

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """Return the loss of a batch of logits."""
        if self.reduction not in ("none", None):
            return super().forward(y_pred, y_true)
        self._check_call(y_pred, y_true)
        spec = OutputSpec(None if self.task == "auto" else self.task, "logits")
        spec.kind = spec.kind or self._guess_kind(y_pred, y_true, spec)
        values, kept = self._values(*line_up(y_pred, y_true, spec), spec)
        return values if kept is None else values.where(kept, 0)

    def _term(
        self, scores: Tensor, target: Tensor, kept: Any, weight: Any, spec: OutputSpec
    ) -> Term:
        values, kept = self._values(scores, target, kept, spec)
        if not values.ndim and self.reduction != "sum":
            values, kept = values.expand(len(scores)), None
        return reduced(values, weight, kept, self.reduction)

    def _values(
        self, scores: Tensor, target: Tensor, kept: Any, spec: OutputSpec
    ) -> tuple[Tensor, Tensor | None]:
        assert spec.kind is not None
        p = spec.probabilities(scores, spec.kind, "Dice")
        groups = 1
        if spec.kind == "categorical":
            target, groups = as_distribution(target, scores), scores.shape[1]
            kept = None if kept is None else kept.unsqueeze(1)
        if kept is not None:
            p, target = p * kept, target * kept
        if self.axis is None:
            kept = None if kept is None else kept.reshape(len(p), -1).any(1)
            p, target = p.reshape(len(p), groups, -1), target.reshape(len(p), groups, -1)
            return 1 - self._ratio(p, target, 2).mean(1), kept
        place = spec.known_axis(p) if spec.kind == "categorical" else None
        if kept is not None:
            kept = kept.expand_as(p)
            kept = (kept if place is None else kept.movedim(1, place)).sum(self.axis) > 0
        if place is not None:  # The axes are those of the module's output.
            p, target = p.movedim(1, place), target.movedim(1, place)
        return 1 - self._ratio(p, target, self.axis), kept

    def _ratio(self, p: Tensor, target: Tensor, axis: Any) -> Tensor:
        sizes = (p + target).sum(axis) + self.smooth
        return (2 * (p * target).sum(axis) + self.smooth) / sizes.clamp(min=1e-12)


class Quantile(nn.Module):
    """The pinball loss, which makes the output estimate a quantile of the target.

    With several `quantiles`, the output's last axis has a column for each, and the loss is
    their mean.

    Example:
        >>> Quantile([0.25, 0.75])(torch.tensor([[0.0, 6.0]]), torch.tensor([4.0])).item()
        0.75
    """

    def __init__(self, quantiles: float | Sequence[float] = 0.5) -> None:
        super().__init__()
        self.quantiles = torch.as_tensor(quantiles, dtype=torch.float64).flatten().tolist()
        for quantile in self.quantiles or [quantiles]:
            check_number("Each of quantiles", quantile, positive=True, below=1)

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        return self._values(y_pred, y_true).mean()

    def extra_repr(self) -> str:
        return str(self.quantiles)

    def _values(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        count = len(self.quantiles)
        columns = [y_pred] if count == 1 else y_pred.unbind(-1)
        if len(columns) != count or y_pred.numel() != count * y_true.numel():
            raise ValueError(
                f"The loss has the quantiles {self.quantiles}, so the output needs {count} "
                f"for each target value, on its last axis, but it has shape {tuple(y_pred.shape)} "
                f"and the target {tuple(y_true.shape)}. Give one output for each quantile, as in "
                "losses.Quantile([0.1, 0.5, 0.9]) for three."
            )
        target = align(columns[0], y_true).to(y_pred.dtype)
        errors = zip(self.quantiles, (target - column for column in columns), strict=True)
        return torch.stack([torch.maximum(q * e, (q - 1) * e) for q, e in errors]).mean(0)


class QuantileLoss(Loss):
    named = True
    kind = "regression"

    def __init__(self, module: Quantile) -> None:
        self.module = module
        self.quantiles = tuple(module.quantiles) if len(module.quantiles) > 1 else ()

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        return weighted_mean(self.module._values(y_pred, y_true), weight)


class ObjectLoss(Loss):
    named = True
    scale = "logits"
    smoothing = 0.0

    def __init__(self, module: TaskLoss) -> None:
        if hasattr(module, "call") and type(module).forward in (TaskLoss.forward, Dice.forward):
            raise TypeError(
                f"{type(module).__name__}.call would never run, since its base is a torch module. "
                f"Override forward, or derive it from {module._as_in_keras}."
            )
        self.module, self.label = module, type(module).__name__
        self.kind = None if module.task == "auto" else module.task
        if isinstance(module, Dice) and module.axis is not None:  # Axis 0 sums over the batch.
            self.per_sample = 0 not in torch.tensor(module.axis).flatten().tolist()

    def smooth(self, amount: float) -> bool:
        if isinstance(self.module, Focal):
            self.smoothing = amount
        return isinstance(self.module, Focal)

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        if spec.kind is None:
            spec.kind = self.module._guess_kind(y_pred, y_true, spec)
        scores, target, kept = line_up(y_pred, y_true, spec)
        target = smoothed(target, scores, spec, self.smoothing)
        return self.module._term(scores, target, kept, weight, spec)
