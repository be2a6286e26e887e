"""Deciding, on a pass's first batch, whether each position predicts the next token."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kerastorch._base.tree import named_leaves
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss, entry, is_tokens


def decide_shift(head: Head, is_causal: bool | None, x: Any, y: Any, y_pred: Any) -> None:
    """Set `head.next_token`, where `compile` left it open. `is_causal` is what the module tells."""
    is_module_loss = isinstance(head.loss, ModuleLoss)
    # A function of the user's may shift the labels itself.
    if is_causal is False or not (is_module_loss or head.spec.kind == "categorical"):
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
        shifts = bool(copies or is_embedded) if real.any() else True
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
