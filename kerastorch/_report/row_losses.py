"""Each row's loss, from a loss that gives only the batch's."""

from contextlib import suppress

import torch
from torch import Tensor

from kerastorch._base.tree import map_tensors
from kerastorch._report.outputs import Picked
from kerastorch.losses._base import Term
from kerastorch.losses._heads import Head


def total_of(head: Head, terms: list[Term]) -> Tensor:
    factors = zip(head.parts.values() or [1], terms, strict=True)
    return torch.stack([factor * term.value.reshape(()) for factor, term in factors]).sum()


def row_losses(head: Head, rows: Picked, entries: Tensor) -> Tensor:
    """Return the loss that each row would have alone. `entries` counts each one's targets."""
    size = len(entries)
    with suppress(ValueError):  # The loss takes no weights.
        if (found := _from_weights(head, rows, entries)) is not None:
            return found
    alone = (map_tensors(lambda one, i=i: one[i : i + 1], rows[:2]) for i in range(size))  # type: ignore[misc]
    return torch.stack([total_of(head, head.terms(y_pred, y, None, 1)) for y_pred, y in alone])


def _from_weights(head: Head, rows: Picked, entries: Tensor) -> Tensor | None:
    """A loss is linear in the sample weights, so its gradient along them holds every row's."""
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(len(entries), device=entries.device, requires_grad=True)
        y_pred, y_true = map_tensors(Tensor.clone, rows[:2])
        terms, found = head.terms(y_pred, y_true, ones, len(entries)), []
        for factor, term in zip(head.parts.values() or [1], terms, strict=True):
            if not term.value.requires_grad:
                return None
            (slope,) = torch.autograd.grad(term.value, ones, retain_graph=True, allow_unused=True)
            if slope is None or (slope.sum() - term.value).abs() > 1e-3 * slope.abs().sum():
                return None  # It is not linear after all, as when it divides by their sum.
            # Torch's mean over class weights counts by those, and they are part of a row's loss.
            count = term.count if head.spec.kind == "categorical" else entries.sum()
            found.append(factor * (slope if term.summed else slope * count / entries.clamp(min=1)))
    return torch.stack(found).sum(0).detach()
