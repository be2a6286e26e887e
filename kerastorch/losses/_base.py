"""What every kind of loss is reduced to: a value, and how much of the data it stands for."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerastorch._base.tree import describe, leaves
from kerastorch.losses._missing import known_part, weighing_entries
from kerastorch.losses._spec import Kind, OutputSpec, Scale, spread


class Term(NamedTuple):
    """A batch's loss. Batches combine as `sum(value * count) / sum(count)`."""

    value: Tensor
    # What `value` is the mean over: rows, elements, tokens, class weights.
    count: Tensor | int  # type: ignore[assignment]
    summed: bool = False  # `value` is a total instead, and gradients add up.


def has_threshold(loss: Any) -> bool:
    """Say whether a Huber loss was given a threshold, which is in the target's units."""
    return any(getattr(loss, name, 1) != 1 for name in ("delta", "beta"))


class LossAdapter:
    """What `compile` makes of a loss, of whichever kind it was given."""

    module: Any = None  # The user's object or function.
    kind: Kind | None = None
    scale: Scale | None = None
    class_axis: int | None = None
    ignore_index: int | None = None
    quantiles: tuple[float, ...] = ()
    named = False  # Follows compile's from_logits, class_axis and ignore_index.
    fixed_scale = False  # But it has a from_logits of its own.
    keras = False  # One of Keras's classes.
    per_sample = True  # Known not to depend on which rows share a batch.
    symmetric = False  # Known to give the same with output and target swapped.
    takes_trees = False
    takes_scaled_targets = False  # It has the same minimum after both are shifted and scaled.
    has_variance = False  # The output is a pair of a mean and a variance.
    label = "The loss"
    _is_entrywise: bool | None = None  # `known_part` finds that out.

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        raise NotImplementedError

    def term_of_known(
        self, y_pred: Any, y_true: Tensor, weight: Any, spec: OutputSpec, size: int
    ) -> Term:
        """Return `term` without the missing targets, for a loss that cannot mask them."""
        spec = replace(spec, skips_nan=False)

        def mean(loss: LossAdapter, output: Any, target: Tensor) -> Tensor:
            return loss.term(output, target, None, spec, len(target)).value

        known = known_part(self, mean, y_pred, y_true, weight)
        reduction = getattr(self.module, "reduction", None)
        summed = reduction == "sum"
        if not len(known.y_true):
            empty = (one.flatten()[:0].sum().real for one in leaves(y_pred) if torch.is_tensor(one))
            value, count = torch.stack(list(empty)).sum(), torch.zeros(())
        else:
            with weighing_entries(self.label, known):
                value, count, summed = self.term(  # type: ignore[assignment]
                    *known[:2], known.masked_weight(), spec, len(known.y_true)
                )
        if summed:
            return Term(value, size, summed)
        # As a tensor, since a plain number would say that the count follows the rows.
        count = torch.as_tensor(count).to(value.device)
        if known.mask is None or reduction == "mean_with_sample_weight":
            return Term(value, count)
        return mean_of(value * count, known.mask.sum())

    def smooth(self, amount: float) -> bool:
        """Take `compile`'s label_smoothing, or say that it does not apply."""
        return False

    def check_tensors(self, y_pred: Any, y_true: Any) -> None:
        if not isinstance(y_pred, Tensor):
            raise TypeError(
                f"{self.label} compares one tensor with its target, but the module returned "
                f"{describe(y_pred)}. Give one loss an output, as a list or a dict (None skips an "
                "output), or pass a function that picks what it needs."
            )
        if not isinstance(y_true, Tensor):
            raise TypeError(
                f"{self.label} needs one array of targets, but got {describe(y_true)}. Pass y, "
                "make the data yield (x, y), or name the target of dict samples: y='label'."
            )


def mean_of(total: Tensor, count: Tensor | int) -> Term:
    """Divide, giving 0 rather than NaN when everything in the batch is ignored."""
    if isinstance(count, int):
        return Term(total / max(count, 1), count)
    return Term(total / torch.where(count > 0, count, 1), count)


def weighted_mean(values: Tensor, weight: Tensor | None, kept: Tensor | None = None) -> Term:
    if weight is not None:
        values = values * spread(weight, values)
    if kept is None:
        return Term(values.mean(), values.numel())
    return mean_of(torch.where(kept, values, 0).sum(), kept.sum())


def reduced(values: Tensor, weight: Any, kept: Tensor | None, reduction: str | None) -> Term:
    """Reduce as Keras does. Training needs one number, so "none" is a mean too."""
    if reduction != "sum" and (reduction != "mean_with_sample_weight" or weight is None):
        return weighted_mean(values, weight, kept)
    weight = torch.ones_like(values) if weight is None else spread(weight, values)
    if kept is not None:
        values, weight = torch.where(kept, values, 0), weight * kept
    total = (values * weight).sum()
    if reduction == "sum":
        return Term(total, len(values) if values.ndim else 1, summed=True)
    return mean_of(total, weight.sum())
