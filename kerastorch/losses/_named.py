"""The losses that have names. Each formula gives one value a position."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kerastorch.losses._base import Loss, Term, mean_of, weighted_mean
from kerastorch.losses._spec import Kind, OutputSpec, Scale, align

EPSILON = 1e-7  # Keras's.
Formula = Callable[[Tensor, Tensor, OutputSpec], Tensor]


def log_probabilities(scores: Tensor, spec: OutputSpec) -> Tensor:
    if spec.scale == "probabilities":
        return scores.clamp(min=EPSILON).log()
    return scores if spec.scale == "log_probabilities" else scores.log_softmax(1)


def as_distribution(target: Tensor, scores: Tensor) -> Tensor:
    if target.ndim == scores.ndim:
        return target
    return torch.zeros_like(scores).scatter(1, target.unsqueeze(1), 1.0)


def expected(values: Tensor, target: Tensor) -> Tensor:
    """Pick each position's value at its label, or average over its distribution."""
    if target.ndim == values.ndim:
        # A class that is masked to -inf must add 0, not NaN.
        return (torch.where(target > 0, values, 0) * target).sum(1)
    return values.gather(1, target.unsqueeze(1)).squeeze(1)


def smoothed(target: Tensor, scores: Tensor, spec: OutputSpec, amount: float) -> Tensor:
    """Spread `amount` of each target evenly over the classes, of which a binary output has two."""
    if not amount:
        return target
    classes = scores.shape[1] if spec.kind == "categorical" else 2
    return as_distribution(target, scores) * (1 - amount) + amount / classes


def cross_entropy(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    return -expected(log_probabilities(scores, spec), target)


def kl_divergence(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    loss = cross_entropy(scores, target, spec)
    return loss + torch.xlogy(target, target).sum(1) if target.ndim == scores.ndim else loss


def categorical_hinge(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    target = as_distribution(target, scores)
    return F.relu(1 + ((1 - target) * scores).amax(1) - (target * scores).sum(1))


def binary_cross_entropy(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    if spec.scale == "probabilities":
        return F.binary_cross_entropy(scores, target, reduction="none")
    return F.binary_cross_entropy_with_logits(scores, target, reduction="none")


def hinge(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    return F.relu(1 - torch.where(target > 0, scores, -scores))


def squared_hinge(scores: Tensor, target: Tensor, spec: OutputSpec) -> Tensor:
    return hinge(scores, target, spec).square()


def percentage_error(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Tensor:
    return 100 * (y_pred - y_true).abs() / y_true.abs().clamp(min=EPSILON)


def squared_log_error(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Tensor:
    return (y_pred.clamp(min=EPSILON).log1p() - y_true.clamp(min=EPSILON).log1p()).square()


def log_cosh(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Tensor:
    error = y_pred - y_true
    return error + F.softplus(-2 * error) - math.log(2)  # cosh itself overflows at 89.


def poisson(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Tensor:
    is_log = spec.scale == "log_rates"
    return F.poisson_nll_loss(y_pred, y_true, log_input=is_log, reduction="none")


def cosine(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Tensor:
    return -spec.cosines(y_pred, y_true)


def line_up(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> tuple[Tensor, Tensor, Any]:
    """Return output and target ready for a formula, and which positions count (`None` for all)."""
    if y_pred.is_complex() or y_true.is_complex():
        raise TypeError(
            "The output or the target is complex, and of the named losses only 'mse', 'mae', "
            "'huber' and 'smooth_l1' take that. Pass one of them, or a function of your own."
        )
    if spec.kind == "regression":
        return y_pred, align(y_pred, y_true).to(y_pred.dtype), None
    if spec.kind == "categorical":
        scores, target = spec.classes(y_pred, y_true)
        if target.ndim == scores.ndim:
            target = target.clamp(min=0)
            return scores, target, spec.kept_rows(target)
        kept = spec.kept(target)
    else:
        scores, target = y_pred, align(y_pred, y_true).to(y_pred.dtype)
        kept = spec.kept_flags(target)
    return scores, target if kept is None else torch.where(kept, target, 0), kept


@dataclass
class NamedLoss(Loss):
    kind: Kind | None
    scale: Scale | None
    formula: Formula | None = None
    # Torch's function, where there is one. It takes `reduction`, and the scale above.
    native: Callable[..., Tensor] | None = None
    named = True
    smoothing = 0.0

    def smooth(self, amount: float) -> bool:
        if self.formula not in (cross_entropy, binary_cross_entropy, kl_divergence):
            return False
        self.smoothing = amount
        return True

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        native = self.native if spec.scale == self.scale or self.formula is None else None
        if self.smoothing:
            only_torchs = native is F.cross_entropy
            native = (
                partial(F.cross_entropy, label_smoothing=self.smoothing) if only_torchs else None
            )
        if self.formula is None and (y_pred.is_complex() or y_true.is_complex()):
            y_pred = (y_pred - align(y_pred, y_true)).abs()
            y_true = torch.zeros_like(y_pred)
        if native and weight is None and self.kind == "categorical":
            scores, labels = spec.classes(y_pred, y_true)
            if labels.ndim < scores.ndim:
                if not spec.may_ignore:
                    return Term(native(scores, labels), labels.numel())
                ignored = spec.ignore_index
                total = native(scores, labels, ignore_index=ignored, reduction="sum")
                return mean_of(total, (labels != ignored).sum())
        y_pred, y_true, kept = line_up(y_pred, y_true, spec)
        if native and weight is None and kept is None and self.kind != "categorical":
            return Term(native(y_pred, y_true), y_pred.numel())
        if self.formula is not None:
            y_true = smoothed(y_true, y_pred, spec, self.smoothing)
            return weighted_mean(self.formula(y_pred, y_true, spec), weight, kept)
        assert native is not None
        return weighted_mean(native(y_pred, y_true, reduction="none"), weight, kept)
