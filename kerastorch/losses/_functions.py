"""Calling a user's loss or metric function with its arguments in the right order and shape."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import describe
from kerastorch.losses._base import LossAdapter, Term, weighted_mean
from kerastorch.losses._order import chosen_trial, target_first_by_name
from kerastorch.losses._spec import OutputSpec, differ_by_a_column
from kerastorch.losses._trials import Padding, Trial, find_padding


class UserFunction:
    """Finds the order on the first batch, if the names do not tell it."""

    # Whether the target comes first, and whether it takes the output's shape.
    _way: tuple[bool, bool] | None = None
    _way_for_one_row: tuple[bool, bool] | None = None  # One row cannot show broadcasting.
    _padding: Padding | None = None

    def __init__(
        self, function: Callable[..., Any], target_first: bool | None = None, gradient: bool = False
    ) -> None:
        self.function, self._gradient = function, gradient
        self._named = target_first_by_name(function) if target_first is None else target_first

    def __call__(self, y_pred: Any, y_true: Any) -> Any:
        target_first, y_true = self._arranged(y_pred, y_true)
        return self.function(y_true, y_pred) if target_first else self.function(y_pred, y_true)

    def count(self, y_pred: Any, y_true: Any, spec: OutputSpec, rows: int) -> Tensor | int:
        """Return what the function's one number is the mean over: real tokens, or else rows."""
        if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
            return rows
        if self._padding is None:
            target_first, target = self._arranged(y_pred, y_true)
            trial = Trial(self.function, target_first, target, y_pred)
            self._padding = find_padding(trial, spec.ignore_index)
        return self._padding.count(y_true) if self._padding.labels else rows

    def _arranged(self, y_pred: Any, y_true: Any) -> tuple[bool, Any]:
        is_column = differ_by_a_column(y_pred, y_true)
        if self._named is not None and not is_column:
            return self._named, y_true
        if self._way is None and is_column and len(y_pred) == 1:
            if self._way_for_one_row is None:
                self._way_for_one_row = self._find_way(y_pred, y_true)
        elif self._way is None:
            self._way = self._find_way(y_pred, y_true)
        target_first, reshapes = self._way or self._way_for_one_row or (False, False)
        return target_first, y_true.reshape(y_pred.shape) if reshapes and is_column else y_true

    def _find_way(self, y_pred: Any, y_true: Any) -> tuple[bool, bool]:
        is_column = differ_by_a_column(y_pred, y_true)

        def best(target_first: bool) -> Trial:
            if not is_column:
                return Trial(self.function, target_first, y_true, y_pred)
            # A function that squeezes for itself would broadcast if we aligned as well.
            targets = (y_true.reshape(y_pred.shape), y_true)
            trials = [Trial(self.function, target_first, y, y_pred, False) for y in targets]
            return min(trials, key=lambda trial: trial.fault)

        if self._named is None:
            trial = chosen_trial(self.function, [best(False), best(True)], self._gradient)
        else:
            trial = best(self._named)
        return trial.target_first, not is_column or trial.y_true is not y_true


class FunctionLoss(LossAdapter):
    """Any other callable. It returns one value a sample (or position), or the batch's mean."""

    per_sample = False
    takes_trees = True

    def __init__(
        self, function: Callable[..., Any], label: str, target_first: bool | None = None
    ) -> None:
        self.module, self.label = function, label
        self._call = UserFunction(function, target_first, gradient=True)

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        if spec.can_miss(y_true):
            return self.term_of_known(y_pred, y_true, weight, spec, size)
        values = self.values(y_pred, y_true)
        if values.ndim and (len(values) == size or values.numel() > 1):
            return weighted_mean(values, weight)
        if weight is not None:
            raise ValueError(
                f"{self.label} returns one number for the batch, so sample_weight and class_weight "
                "cannot be applied to it. Return one value a sample (reduction='none')."
            )
        if getattr(self.module, "reduction", None) == "sum":
            return Term(values.reshape(()), size, summed=True)
        return self.mean(values.reshape(()), y_pred, y_true, spec, size)

    def values(self, y_pred: Any, y_true: Any) -> Tensor:
        values = self._call(y_pred, y_true)
        if not isinstance(values, Tensor):
            raise TypeError(
                f"{self.label} returned {describe(values)}, but a loss must be a tensor computed "
                "with torch, so that it has a gradient. Remove any .item() or NumPy call."
            )
        return values

    def mean(self, value: Tensor, y_pred: Any, y_true: Any, spec: OutputSpec, size: int) -> Term:
        count = self._call.count(y_pred, y_true, spec, size)
        # A mean of no tokens is NaN.
        return Term(value if isinstance(count, int) else torch.where(count > 0, value, 0), count)
