"""Leaving missing targets out of a loss or a metric that cannot mask them itself.

Our own classes mask, and never read a value. Anything else is given the known targets alone.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import leaves, map_tensors
from kerastorch.losses._spec import differ_by_a_column, spread


class Known(NamedTuple):
    """What is left of a batch."""

    y_pred: Any
    y_true: Tensor
    weight: Tensor | None
    # Where rows are partly missing, which entries count. The others then hold a known value.
    mask: Tensor | None = None

    def masked_weight(self) -> Tensor | None:
        if self.mask is None or self.weight is None:
            return self.weight if self.mask is None else self.mask
        return spread(self.weight, self.mask) * self.mask


def known_part(
    user: Any, score: Callable[[Any, Any, Tensor], Any], y_pred: Any, y_true: Tensor, weight: Any
) -> Known:
    """Return the known entries as a column if `user` treats all entries alike, else the known rows.

    Which it is shows once, from `score(a copy of user, y_pred, y_true)` in both layouts.
    """
    if differ_by_a_column(y_pred, y_true):
        y_true = y_true.reshape(y_pred.shape) if y_true[0].numel() > 1 else y_true
    known = ~y_true.isnan()
    filled = y_true.where(known, y_true[known][0]) if known.any() else y_true
    fits = all(torch.is_tensor(one) and one.shape == y_true.shape for one in leaves(y_pred))
    if fits and known[0].numel() > 1 and known.any():
        if user._is_entrywise is None:
            user._is_entrywise = _is_entrywise(user, score, y_pred, filled)
        if user._is_entrywise:
            weight = None if weight is None else spread(weight, known)[known]
            y_pred, y_true = map_tensors(lambda one: one[known][:, None], (y_pred, y_true))
            return Known(y_pred, y_true, weight)
    if not (rows := known.reshape(len(known), -1).any(1)).all():
        y_pred, filled, weight, known = map_tensors(
            lambda one: one[rows] if one.shape[:1] == rows.shape else one,
            (y_pred, filled, weight, known),
        )
    return Known(y_pred, filled, weight, None if known.all() else known)


def _is_entrywise(user: Any, score: Callable[..., Any], y_pred: Any, y_true: Tensor) -> bool:
    given = map_tensors(lambda one: one.detach().clone(), (y_pred, y_true))
    column = map_tensors(lambda one: one.reshape(-1, 1).clone(), given)
    try:
        with warnings.catch_warnings(), keeping_random_state(y_true.device):
            warnings.simplefilter("ignore")
            results = [score(copy.deepcopy(user), *pair) for pair in (given, column)]
        first, second = (
            np.hstack([torch.as_tensor(one).flatten().tolist() for one in leaves(result)])
            for result in results
        )
    except Exception:  # It needs its columns.
        return False
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=0)


def needs_whole_rows(name: str) -> ValueError:
    return ValueError(
        f"Some rows have only part of their targets, but {name} scores a row's targets together, "
        "so the missing ones cannot be left out. Pass a loss or metric by name or as one of "
        "kerastorch's classes, or a function that returns one value for each entry of the target."
    )


@contextmanager
def weighing_entries(name: str, known: Known) -> Iterator[None]:
    """Explain why a weight for each entry does not fit what the block computes."""
    try:
        yield
    except ValueError as error:
        if known.mask is None:
            raise
        raise needs_whole_rows(name) from error
