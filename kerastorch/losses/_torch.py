"""Torch's loss objects and functions, with what their means are taken over."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kerastorch.losses._base import LossAdapter, Term, has_threshold, mean_of
from kerastorch.losses._spec import Kind, OutputSpec, Scale, align, as_rows, spread


class _Facts(NamedTuple):
    function: Callable[..., Tensor]
    kind: Kind | None = None
    scale: Scale | None = None
    by_row: bool = False  # It gives one value a row, not one an element.
    outputs: tuple[str, ...] = ()  # Where it takes several, which the module returns as a tuple.


_FACTS: dict[type[nn.Module], _Facts] = {
    nn.CrossEntropyLoss: _Facts(F.cross_entropy, "categorical", "logits"),
    nn.NLLLoss: _Facts(F.nll_loss, "categorical", "log_probabilities"),
    nn.KLDivLoss: _Facts(F.kl_div, "categorical", "log_probabilities"),
    nn.MultiMarginLoss: _Facts(F.multi_margin_loss, "categorical", "margins", by_row=True),
    nn.BCEWithLogitsLoss: _Facts(F.binary_cross_entropy_with_logits, "binary", "logits"),
    nn.BCELoss: _Facts(F.binary_cross_entropy, "binary", "probabilities"),
    nn.MultiLabelSoftMarginLoss: _Facts(
        F.multilabel_soft_margin_loss, "binary", "logits", by_row=True
    ),
    nn.SoftMarginLoss: _Facts(F.soft_margin_loss, "binary", "margins"),
    nn.MSELoss: _Facts(F.mse_loss, "regression"),
    nn.L1Loss: _Facts(F.l1_loss, "regression"),
    nn.HuberLoss: _Facts(F.huber_loss, "regression"),
    nn.SmoothL1Loss: _Facts(F.smooth_l1_loss, "regression"),
    nn.PoissonNLLLoss: _Facts(F.poisson_nll_loss, "regression", "log_rates"),
    nn.HingeEmbeddingLoss: _Facts(F.hinge_embedding_loss),
    nn.MultiLabelMarginLoss: _Facts(F.multilabel_margin_loss, by_row=True),
    nn.GaussianNLLLoss: _Facts(F.gaussian_nll_loss, outputs=("mean", "variance")),
    nn.CosineEmbeddingLoss: _Facts(
        F.cosine_embedding_loss, by_row=True, outputs=("first", "second")
    ),
    nn.MarginRankingLoss: _Facts(F.margin_ranking_loss, outputs=("first", "second")),
    nn.TripletMarginLoss: _Facts(
        F.triplet_margin_loss, by_row=True, outputs=("anchor", "positive", "negative")
    ),
}
_OPTIONS = {
    cls: sorted(set(signature(cls).parameters) - {"size_average", "reduce", "reduction"})
    for cls in _FACTS
}


def as_torch_object(loss: Any) -> Any:
    """Return the object that stands for one of torch's functions, or `loss` unchanged."""
    bound = isinstance(loss, partial) and not loss.args
    function, options = (loss.func, loss.keywords) if bound else (loss, {})
    loss_class = next((cls for cls, facts in _FACTS.items() if facts.function is function), None)
    try:
        return loss if loss_class is None else loss_class(**options)
    except TypeError:  # An option that only the function has.
        return loss


def torch_class(loss: Any) -> Any:
    """Return the class of torch's whose `forward` this object runs, if there is one."""
    forward = getattr(getattr(loss, "forward", None), "__func__", None)
    return next((cls for cls in _FACTS if cls.forward is forward), None)


class TorchLoss(LossAdapter):
    def __init__(self, module: Any) -> None:
        self.module, self.label = module, type(module).__name__
        self._class = torch_class(module)
        facts = _FACTS[self._class]
        self.kind, self.scale, self.takes_trees = facts.kind, facts.scale, bool(facts.outputs)
        self.ignore_index = getattr(module, "ignore_index", None)
        if self.kind == "categorical" and not isinstance(module, nn.KLDivLoss):
            self.class_axis = 1
        self.symmetric = facts.kind == "regression" and facts.scale is None
        self.has_variance = self._class is nn.GaussianNLLLoss
        by_error = self.symmetric and not has_threshold(module)
        self.takes_scaled_targets = by_error or self.has_variance
        if not getattr(module, "log_input", True):
            self.scale = None

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        module = self.module
        if spec.can_miss(y_true) and (self.ignore_index is None or y_true.shape == y_pred.shape):
            return self.term_of_known(y_pred, y_true, weight, spec, size)
        arguments = self._arguments(y_pred, y_true, spec)
        one_hot = self.class_axis is not None and y_true.shape == y_pred.shape
        count = self._count(arguments, spec.may_ignore or one_hot)
        summed, scores = module.reduction == "sum", arguments[0]
        if self.class_axis is not None and self._class is not nn.MultiMarginLoss:
            arguments = as_rows(*arguments)
        if weight is None and module.reduction != "none" and (summed or isinstance(count, int)):
            return Term(module(*arguments), size if summed else count, summed)
        values = self._unreduced(arguments)
        if arguments[0] is not scores:
            values = values.view(len(scores), *scores.shape[2:])
        total = (values if weight is None else values * spread(weight, values)).sum()
        return Term(total, size, summed) if summed else mean_of(total, count)

    def _unreduced(self, arguments: tuple[Tensor, ...]) -> Any:
        # The object's attributes are its function's options. Calling the function leaves the
        # user's object as it is.
        options = {name: getattr(self.module, name) for name in _OPTIONS[self._class]}
        return _FACTS[self._class].function(*arguments, **options, reduction="none")

    def _arguments(self, y_pred: Any, y_true: Any, spec: OutputSpec) -> tuple[Tensor, ...]:
        module = self.module
        if self.class_axis is not None:
            scores, target = spec.classes(y_pred, y_true)
            if target.ndim == scores.ndim and not isinstance(module, nn.CrossEntropyLoss):
                kept, target = spec.kept_rows(target), target.argmax(1)
                if self.ignore_index is not None:
                    target = torch.where(kept, target, self.ignore_index)
            is_wide = (weights := module.weight) is not None and weights.dtype is torch.float64
            if is_wide and target.ndim < scores.ndim:
                scores = scores.double()  # Beside labels, torch refuses weights from NumPy.
            return scores, target
        if isinstance(module, nn.MultiLabelMarginLoss):
            return y_pred, y_true.long()
        if not self.takes_trees:
            return y_pred, align(y_pred, y_true).to(y_pred.dtype)
        names = _FACTS[self._class].outputs
        if not isinstance(y_pred, tuple | list) or len(y_pred) != len(names):
            raise TypeError(f"{self.label} needs the module to return ({', '.join(names)}).")
        if isinstance(module, nn.TripletMarginLoss):
            return tuple(y_pred)
        first, second = y_pred
        self.check_tensors(first, y_true)
        if isinstance(module, nn.CosineEmbeddingLoss):
            return first, second, y_true.flatten()
        target = align(first, y_true).to(first.dtype)
        is_gaussian = isinstance(module, nn.GaussianNLLLoss)
        return (first, target, second) if is_gaussian else (first, second, target)

    def _count(self, arguments: tuple[Tensor, ...], may_ignore: bool) -> Tensor | int:
        """Return what torch divides by under `reduction="mean"`."""
        module, (scores, target) = self.module, arguments[:2]
        if _FACTS[self._class].by_row or module.reduction == "batchmean":
            return len(scores)
        if self.class_axis is None:
            return scores.numel()
        if target.ndim == scores.ndim:
            return scores.numel() // scores.shape[1]
        if module.weight is None and not may_ignore:
            return target.numel()
        kept: Tensor = target != module.ignore_index
        if module.weight is None:
            return kept.sum()
        total: Tensor = (module.weight[torch.where(kept, target, 0)] * kept).sum()
        return total
