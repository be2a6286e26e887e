"""Focal and Dice loss, which serve binary and categorical targets alike."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from kerastorch._base.messages import check_choice, check_number
from kerastorch.losses._base import Loss, Term, weighted_mean
from kerastorch.losses._named import (
    as_distribution,
    binary_cross_entropy,
    expected,
    line_up,
    log_probabilities,
)
from kerastorch.losses._spec import Kind, OutputSpec

Task = Literal["auto", "binary", "categorical"]


class TaskLoss(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        check_choice("task", task, ["auto", "binary", "categorical"])
        self.task = task

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:
        """Return the mean loss of a batch of logits."""
        loss = ObjectLoss(self)
        return loss.term(y_pred, y_true, None, OutputSpec(loss.kind, "logits"), len(y_pred)).value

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

    def _focus(self, doubt: Tensor) -> Tensor:
        # For gamma below 1, the power's gradient is infinite at 0.
        return doubt.clamp(min=torch.finfo(doubt.dtype).tiny).pow(self.gamma)

    def _term(
        self, scores: Tensor, target: Tensor, kept: Any, weight: Any, spec: OutputSpec
    ) -> Term:
        if spec.kind == "categorical":
            # A class that is masked to -inf would give the product below a NaN gradient.
            log_p = log_probabilities(scores, spec).clamp(min=torch.finfo(scores.dtype).min)
            values = -expected(self._focus(-log_p.expm1()) * log_p, target)
            return weighted_mean(values * (self.alpha or 1), weight, kept)
        p = spec.probabilities(scores, "binary", "Focal")
        doubt = target * (1 - p) + (1 - target) * p
        values = self._focus(doubt) * binary_cross_entropy(scores, target, spec)
        if self.alpha is not None:
            values = values * (target * self.alpha + (1 - target) * (1 - self.alpha))
        return weighted_mean(values, weight, kept)


class Dice(TaskLoss):
    """`1 - (2 * overlap + smooth) / (predicted + true + smooth)`, for each sample on its own.

    `task="auto"` is binary (a sigmoid) for a target of the output's size. For class indices it is
    categorical (a softmax), and averages over the classes.

    Example:
        >>> round(Dice(smooth=0)(torch.zeros(1, 4), torch.ones(1, 4)).item(), 4)
        0.3333
    """

    def __init__(self, smooth: float = 1e-7, task: Task = "auto") -> None:
        super().__init__(task)
        check_number("smooth", smooth)
        self.smooth = smooth

    def _guess_kind(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Kind:
        return "binary" if y_pred.numel() == y_true.numel() else "categorical"

    def _term(
        self, scores: Tensor, target: Tensor, kept: Any, weight: Any, spec: OutputSpec
    ) -> Term:
        assert spec.kind is not None
        p = spec.probabilities(scores, spec.kind, "Dice")
        groups = 1
        if spec.kind == "categorical":
            target, groups = as_distribution(target, scores), scores.shape[1]
            kept = None if kept is None else kept.unsqueeze(1)
        if kept is not None:
            p, target = p * kept, target * kept
            kept = kept.reshape(len(p), -1).any(1)
        p, target = p.reshape(len(p), groups, -1), target.reshape(len(p), groups, -1)
        sizes = (p + target).sum(2) + self.smooth
        ratio = (2 * (p * target).sum(2) + self.smooth) / sizes.clamp(min=1e-12)
        values = 1 - ratio.mean(1)
        return weighted_mean(values, weight, kept)


class ObjectLoss(Loss):
    named = True
    scale = "logits"

    def __init__(self, module: TaskLoss) -> None:
        self.module = module
        self.kind = None if module.task == "auto" else module.task

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        if spec.kind is None:
            spec.kind = self.module._guess_kind(y_pred, y_true, spec)
        return self.module._term(*line_up(y_pred, y_true, spec), weight, spec)
