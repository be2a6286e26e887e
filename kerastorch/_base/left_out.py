"""Errors that say what to use in place of a Keras name that we leave out."""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from kerastorch._base.messages import suggest


def explain_missing(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for `module`. A key of `advice` is names with spaces between."""
    by_name = {name: text for names, text in advice.items() for name in names.split()}

    def missing(name: str) -> NoReturn:
        if name not in by_name:
            nearest = suggest(name, vars(sys.modules[module]).get("__all__", ()))
            raise AttributeError(f"module {module!r} has no attribute {name!r}.{nearest}")
        # `from module import name` would put its own words in place of an AttributeError's.
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        if caller and caller.f_code.co_name == "__getattr__":  # The module's own, round this one.
            caller = caller.f_back
        imports = caller and caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        kind = ImportError if imports else AttributeError
        raise kind(f"{module} has no {name!r}. {by_name[name]}")

    return missing


class LeftOut:
    """Stands on a class for an attribute of Keras's. An instance's own takes its place."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} lacks this attribute of Keras's. {self._advice}")
