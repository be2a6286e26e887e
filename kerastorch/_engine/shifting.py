"""Deciding, on a pass's first batch, whether each position predicts the next token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kerastorch._base.tree import named_leaves
from kerastorch._devices.device import CPU
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss, entry, is_tokens
from kerastorch.losses._trials import Trial


def decide_shift(
    head: Head, is_causal: bool | None, x: Any, y: Any, y_pred: Any, has_ready_metrics: bool
) -> None:
    """Set `head.next_token`, where `compile` left it open. `is_causal` is what the module tells."""
    is_module_loss = isinstance(head.loss, ModuleLoss)
    is_function = head.loss is not None and head.loss.takes_trees and not is_module_loss
    # A loss such as "focal" learns its kind from the shapes, which have yet to be looked at.
    is_of_classes = head.spec.kind == "categorical" and not is_function
    is_of_classes |= bool(is_causal) and head.spec.kind in ("categorical", None)
    if is_causal is False or not (is_module_loss or is_of_classes):
        return
    if is_module_loss and head.next_token is not None:
        return
    logits, labels = head.output(y_pred), head.target(y)
    if not is_tokens(labels) or getattr(logits, "ndim", 0) != 3:
        return
    real = (labels >= 0) & (labels != head.spec.ignore_index)
    inputs = [ids for name, ids in named_leaves(x) if name != "['labels']" and is_tokens(ids)]
    copies = any(ids.shape == labels.shape and (ids == labels)[real].all() for ids in inputs)
    if is_causal:
        is_embedded = isinstance(x, dict) and "inputs_embeds" in x and "input_ids" not in x
        copies = copies or any(_mostly_copies(ids, labels, real) for ids in inputs)
        shifts = bool(copies or is_embedded) if real.any() else True
        # A function of the user's may shift the labels itself.
        lead = _label_lead(head, logits, labels) if is_function and shifts else 0
        if lead == 1 and has_ready_metrics:
            raise ValueError(
                "The loss function shifts the labels itself, so the metrics would compare each "
                "position with its own token. Take the shift out of the function, and pass "
                "shift_labels=True to compile(), which shifts them for both."
            )
        if lead != 0:
            return
        if head.next_token is None:
            head.next_token = shifts
        elif head.next_token != shifts and real.sum() > 5:
            raise ValueError(
                f"These labels are {'' if shifts else 'not '}the input's own tokens, unlike those "
                "that this model has seen so far. Prepare all the data alike, or say what is "
                "meant: compile(shift_labels=True) or False."
            )
    elif copies and real.sum() > 5:  # A few could match by chance.
        head.next_token = _shift_in_loss(y_pred, logits, labels) if is_module_loss else None
        if head.next_token is None:
            raise ValueError(
                "The labels are the input's own tokens. If each position is to predict the next "
                "token, pass shift_labels=True to compile(). If it is to give its own token back, "
                "as in an autoencoder, pass shift_labels=False."
            )


def _mostly_copies(ids: Tensor, labels: Tensor, real: Tensor) -> bool:
    """Say whether the labels are the input's tokens as they were before some got noise."""
    if ids.shape != labels.shape:
        return False
    same, ahead = (ids == labels) & real, (ids[:, 1:] == labels[:, :-1]) & real[:, :-1]
    return bool(same.sum() > real.sum() / 2 and same[:, :-1].sum() > ahead.sum())


def _label_lead(head: Head, logits: Tensor, labels: Tensor) -> int | None:
    """Return how far ahead the label is that a user's loss raises at each position, if it shows."""
    if logits.shape[:2] != labels.shape:
        return None
    scores = logits[:1, :8].detach().float()
    made_up = torch.arange(3, 3 + scores.shape[1], device=CPU)[None] % scores.shape[2]
    trial = Trial(partial(_value, head), False, made_up, torch.zeros_like(scores))
    if scores.shape[1] < 2 or (slopes := trial.gradient()) is None:
        return None
    raised = slopes[0, :-1].argmin(-1)
    return next((n for n in (0, 1) if torch.equal(raised, made_up[0, n:][: len(raised)])), None)


def _value(head: Head, logits: Tensor, labels: Tensor) -> Tensor:
    assert head.loss is not None
    return head.loss.term(logits, labels, None, head.spec, 1).value


def _shift_in_loss(y_pred: Any, logits: Tensor, labels: Tensor) -> bool | None:
    """Return which of the two cross-entropies the module's own loss is, if it is one of them."""
    loss = entry(y_pred, "loss")
    if logits.shape[:2] != labels.shape or not isinstance(loss, Tensor):
        return None
    scores, labels = logits.detach().float(), labels.long()
    ways = {True: (scores[:, :-1], labels[:, 1:]), False: (scores, labels)}
    found = [
        shifts
        for shifts, (part, target) in ways.items()
        if torch.isclose(F.cross_entropy(part.flatten(0, 1), target.flatten()), loss.float(), 1e-4)
    ]
    return found[0] if len(found) == 1 else None
