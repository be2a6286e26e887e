"""Errors that say what to use in place of a Keras name that we leave out."""

import dis
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import NoReturn

from kerastorch._base.messages import suggest


class _Submodules:
    """The last finder that `import` asks. It explains `from kerastorch.layers import Dense`."""

    def __init__(self) -> None:
        self.errors: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self.errors:
            raise ModuleNotFoundError(self.errors[name], name=name)


_SUBMODULES = _Submodules()
sys.meta_path.append(_SUBMODULES)


def explain_missing(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """Return a `__getattr__` for `module`. A key of `advice` is names with spaces between."""
    errors = {
        f"{module}.{name}": f"{module} has no {name!r}. {text}"
        for names, text in advice.items()
        for name in names.split()
    }
    _SUBMODULES.errors |= errors

    def missing(name: str) -> NoReturn:
        if f"{module}.{name}" not in errors:
            nearest = suggest(name, vars(sys.modules[module]).get("__all__", ()))
            raise AttributeError(f"module {module!r} has no attribute {name!r}.{nearest}")
        # `from module import name` would put its own words in place of an AttributeError's.
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        if caller and caller.f_code.co_name == "__getattr__":  # The module's own, round this one.
            caller = caller.f_back
        imports = caller and caller.f_code.co_code[caller.f_lasti] == dis.opmap["IMPORT_FROM"]
        kind = ImportError if imports else AttributeError
        raise kind(errors[f"{module}.{name}"])

    return missing


class LeftOut:
    """Stands on a class for an attribute of Keras's. An instance's own takes its place."""

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __get__(self, instance: object, owner: type) -> "LeftOut":
        if instance is None:  # Tools that list a class's members read each of them.
            return self
        raise AttributeError(f"{owner.__name__} lacks this attribute of Keras's. {self._advice}")
