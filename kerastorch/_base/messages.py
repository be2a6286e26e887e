"""Errors and warnings that many arguments share."""

import difflib
import inspect
import math
import numbers
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from kerastorch.exceptions import KerastorchWarning

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str, category: type[KerastorchWarning]) -> None:
    """Warn, pointing at the user's line rather than at ours."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_globals.get("__name__") == "contextlib"
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def plain_name(name: str) -> str:
    """Drop what Keras's and torch's spellings of a name differ in: case and separators."""
    return re.sub(r"[\s_-]", "", name.lower())


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or nothing."""
    spellings = {plain_name(option): option for option in known}
    nearest = difflib.get_close_matches(plain_name(name), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def find_name(name: str, table: Mapping[str, T]) -> T | None:
    wanted = plain_name(name)
    return next((value for key, value in table.items() if plain_name(key) == wanted), None)


def look_up(kind: str, name: str, table: Mapping[str, T]) -> T:
    found = find_name(name, table)
    if found is None:
        raise ValueError(
            f"There is no {kind} named {name!r}.{suggest(name, table)} "
            f"The names are: {', '.join(table)}."
        )
    return found


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")


def as_count(value: Any) -> Any:
    """Return a whole float, such as `np.ceil` gives, as an int, and anything else as it is."""
    if value is None:  # The usual case, and the test of an abstract class is slow.
        return None
    is_float = isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral)
    return int(value) if is_float and float(value).is_integer() else value


def check_count(name: str, value: Any, least: int = 1, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(
            f"{name} must be a whole number, {least} or more{', or None' * optional}, "
            f"but got {value!r}."
        )


def check_number(name: str, value: Any, *, positive: bool = False, below: float = math.inf) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < below or (positive and value == 0):
        low = "above 0" if positive else "0 or more"
        high = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number, {low}{high}, but got {value!r}.")
