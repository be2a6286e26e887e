"""Calling a user's loss or metric function with its arguments in the right order and shape."""

import re
from collections.abc import Callable
from typing import Any

from kerastorch._base.messages import plain_name, warn
from kerastorch.losses._order import chosen_trial, snake_case, target_first_by_name
from kerastorch.losses._spec import differ_by_a_column, parameter_names
from kerastorch.losses._trials import Trial

__all__ = ["UserFunction", "snake_case"]
_TARGET = re.compile(r"y?(target|label|true|truth|actual|real|gt|groundtruth|observed|obs)s?|yt")
_PREDICTION = re.compile(r"y?(pred|predicted|prediction|hat|logit|prob|proba)s?|yp|yh")


def sounds_swapped(first: str, second: str) -> bool:
    """Say whether two names are those of a target and a prediction, in that order."""
    first, second = plain_name(first), plain_name(second)
    swapped = _TARGET.fullmatch(first) or _PREDICTION.fullmatch(second)
    return bool(swapped or (first, second) == ("t", "p")) and not _PREDICTION.fullmatch(first)


def warn_of_names(function: Any) -> None:
    """Warn if a function that gets the prediction first seems to expect the target."""
    names = parameter_names(function)
    if sounds_swapped(*[*names, "", ""][:2]):
        title = getattr(function, "__qualname__", type(function).__name__).split("<locals>.")[-1]
        warn(
            f"{title} takes ({', '.join(names)}), but is given the prediction first. "
            f"Swap its parameters, or rename {names[0]} to y_true to get the target first."
        )


class UserFunction:
    """Finds the order on the first batch, if the names do not tell it."""

    # Whether the target comes first, and whether it takes the output's shape.
    _way: tuple[bool, bool] | None = None
    _way_for_one_row: tuple[bool, bool] | None = None  # One row cannot show broadcasting.

    def __init__(
        self, function: Callable[..., Any], target_first: bool | None = None, gradient: bool = False
    ) -> None:
        self.function, self._gradient = function, gradient
        self._named = target_first_by_name(function) if target_first is None else target_first

    def __call__(self, y_pred: Any, y_true: Any) -> Any:
        is_column = differ_by_a_column(y_pred, y_true)
        if self._named is not None and not is_column:
            target_first, reshapes = self._named, False
        elif self._way is None and is_column and len(y_pred) == 1:
            self._way_for_one_row = self._way_for_one_row or self._find_way(y_pred, y_true)
            target_first, reshapes = self._way_for_one_row
        else:
            target_first, reshapes = self._way = self._way or self._find_way(y_pred, y_true)
        if reshapes and is_column:
            y_true = y_true.reshape(y_pred.shape)
        return self.function(y_true, y_pred) if target_first else self.function(y_pred, y_true)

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
