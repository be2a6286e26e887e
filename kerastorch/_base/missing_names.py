"""Errors that say what to use in place of a Keras name that we leave out."""

import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from kerastorch._base.messages import suggest


def explain_missing(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for `module`. A key of `advice` is names with spaces between."""
    errors = {
        f"{module}.{name}": f"{module} has no {name!r}. {text}"
        for names, text in advice.items()
        for name in names.split()
    }

    def missing(name: str) -> NoReturn:
        if f"{module}.{name}" not in errors:
            nearest = suggest(name, vars(sys.modules[module]).get("__all__", ()))
            raise AttributeError(f"module {module!r} has no attribute {name!r}.{nearest}")
        raise AttributeError(errors[f"{module}.{name}"])

    return missing


class LeftOut:
    """Stands on a class for an attribute of Keras's. An instance's own takes its place."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, instance: object, owner: type) -> "LeftOut":
        if instance is None:  # Tools that list a class's members read each of them.
            return self
        raise AttributeError(f"{owner.__name__} lacks this attribute of Keras's. {self._advice}")
