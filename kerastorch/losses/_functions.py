"""Calling a user's loss or metric function with its arguments in the right order and shape."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerastorch._base.messages import plain_name, warn
from kerastorch.losses._spec import differ_by_a_column, parameter_names, takes_target_first

_TARGET = re.compile(r"y?(target|label|true|truth|actual|real|gt|groundtruth|observed|obs)s?|yt")
_PREDICTION = re.compile(r"y?(pred|predicted|prediction|hat|logit|prob|proba)s?|yp|yh")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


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


class _Squares(TorchFunctionMode):
    """Notices a tensor with two batch axes, which is what `(N,)` against `(N, 1)` gives."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.seen = rows, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if "reduction" in (kwargs or {}):
            # Torch's own losses broadcast inside, so only their arguments show it.
            self.seen |= len({arg.shape for arg in args[:2] if isinstance(arg, Tensor)}) > 1
        elif isinstance(result, Tensor) and self.rows > 1:
            self.seen |= result.shape.count(self.rows) > 1
        return result


class UserFunction:
    def __init__(self, function: Callable[..., Any], target_first: bool = False) -> None:
        self.function = function
        self._target_first = target_first or takes_target_first(function)
        self._reshapes: bool | None = None
        if not self._target_first:
            warn_of_names(function)

    def __call__(self, y_pred: Any, y_true: Any) -> Any:
        if differ_by_a_column(y_pred, y_true):
            reshaped = y_true.reshape(y_pred.shape)
            reshapes = self._reshapes
            if reshapes is None:
                # A function that squeezes for itself would broadcast if we aligned as well.
                reshapes = self._risk(y_pred, reshaped) <= self._risk(y_pred, y_true)
                self._reshapes = reshapes if len(y_pred) > 1 else None
            y_true = reshaped if reshapes else y_true
        return self._call(y_pred, y_true)

    def _call(self, y_pred: Any, y_true: Any) -> Any:
        if self._target_first:
            return self.function(y_true, y_pred)
        return self.function(y_pred, y_true)

    def _risk(self, y_pred: Tensor, y_true: Tensor) -> int:
        """Try the function: 2 if it fails, 1 if it broadcasts, else 0."""
        with torch.no_grad(), warnings.catch_warnings(), _Squares(len(y_pred)) as squares:
            warnings.simplefilter("ignore")
            try:
                self._call(y_pred.detach(), y_true)
            except (RuntimeError, ValueError, IndexError):
                return 2
        return int(squares.seen)
