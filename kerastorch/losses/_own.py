"""The loss that a module computes itself: its terms, and the tokens that it is the mean over."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.messages import suggest
from kerastorch._base.tree import describe
from kerastorch.losses._base import LossAdapter, Term
from kerastorch.losses._spec import OutputSpec


def is_tokens(labels: Any) -> bool:
    return isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()


def entry(output: Any, name: str, default: Any = None) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, default)


def scalars(output: Any) -> dict[str, Tensor]:
    """Return a mapping's single numbers other than its loss."""
    items = output.items() if isinstance(output, Mapping) else ()
    return {
        key: value
        for key, value in items
        if isinstance(value, Tensor) and not value.ndim and key not in ("loss", "logits")
    }


def logged_scalars(output: Any) -> dict[str, Tensor]:
    """Return those, and the terms that a module gives in a mapping beside its finished loss."""
    found = scalars(output)
    if isinstance(output, Mapping) and output.get("loss") is not None:
        for value in output.values():
            found = scalars(value) | found
    return found


def total_of(output: Any, weights: Mapping[str, float]) -> Any:
    """Return an output's `loss`, or else the weighted sum of its scalars, or else None."""
    loss = entry(output, "loss", output)
    if loss is not None or not isinstance(output, Mapping):
        return loss
    terms = scalars(output)
    for name, value in output.items():
        # An output's scalar may be a temperature, and a vector may be a term that lacks its mean.
        is_vector = isinstance(value, Tensor) and value.ndim == 1 and value.is_floating_point()
        if terms and (name == "logits" or is_vector) and not terms.keys() <= weights.keys():
            raise ValueError(
                f"The output has no 'loss' entry, and holds {name!r}, {describe(value)}, beside "
                f"the scalars {list(terms)}. If it is a loss term, return its mean. If those "
                "scalars are the whole loss, name each in loss_weights. Else give the module its "
                "labels, or pass a loss to compile()."
            )
    for name in weights if terms else ():
        if name not in terms:
            raise ValueError(
                f"loss_weights names {name!r}, but the loss terms are {list(terms)}."
                f"{suggest(name, terms) or ' Use the same keys.'}"
            )
    parts = [value * weights[key] if key in weights else value for key, value in terms.items()]
    return sum(parts[1:], parts[0]) if parts else None


class ModuleLoss(LossAdapter):
    per_sample = False
    takes_trees = takes_scaled_targets = True

    def __init__(self, weights: Mapping[str, float], summed: bool = False) -> None:
        self.weights, self.summed = weights, summed

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        """`y_true` is the labels that the loss is the mean over, or None if that is the rows."""
        loss = total_of(y_pred, self.weights)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (1,)):
            raise ValueError(
                "compile() was given no loss, so the module must return a scalar, a mapping of "
                f"scalars or an output with a 'loss' entry, but it returned {describe(y_pred)}. "
                "Pass one, such as loss='cross_entropy' or loss='mse', or give the module its "
                "labels."
            )
        if weight is not None:
            raise ValueError(
                "The module's own loss is one number for the batch, so sample_weight and "
                "class_weight cannot be applied to it. Pass a loss to compile()."
            )
        if spec.skips_nan:
            raise ValueError(
                "ignore_index=nan cannot reach the loss that the module computes itself. Pass a "
                "loss to compile(), such as loss='mse' or loss='binary_cross_entropy'."
            )
        if y_true is None or self.summed:
            return Term(loss.reshape(()), size, self.summed)
        labels = y_true.long()
        count = ((labels != -100) & (labels != spec.ignore_index)).sum()
        return Term(torch.where(count > 0, loss.reshape(()), 0), count)  # A mean of none is NaN.
