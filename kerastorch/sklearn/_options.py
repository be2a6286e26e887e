"""Parameters such as `module__width`: which names exist, and how they reach their part."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn, optim

from kerastorch import LoadError
from kerastorch._base.messages import find_name, suggest
from kerastorch._base.tree import describe
from kerastorch.sklearn._copying import Memo, copied, shared_names

REQUIRED = inspect.Parameter.empty


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def arguments_of(function: Any) -> dict[str, Any]:
    """Return the arguments that a class or function takes by name, with their defaults."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return {p.name: p.default for p in _parameters(function) if p.kind in named}


def takes_any_keyword(function: Any) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _parameters(function))


def _is_recipe(part: Any) -> bool:
    return isinstance(part, type | partial) or inspect.isroutine(part)


class Part:
    """What a prefix such as `optimizer` or `callbacks__0` stands for."""

    def __init__(self, prefix: str, given: Any) -> None:
        self.prefix, self.given = prefix, given
        self.takes_any = False
        self.options: dict[str, Any] = {}  # With the value that each has unless it is set.
        self.advice = "Pass a class, a function or an object that has such an argument."
        if prefix == "optimizer" and isinstance(given, str):
            classes = {name: one for name, one in vars(optim).items() if isinstance(one, type)}
            given = find_name(given, classes) or given
        if isinstance(given, LoadError):  # Its file could not hold it.
            self.takes_any = True
        elif prefix == "module" and isinstance(given, nn.Module):
            self.advice = "It is already built: pass its class instead."
        elif _is_recipe(given) or (prefix == "module" and callable(given)):
            self.options = arguments_of(given)
            self.takes_any = takes_any_keyword(given)
            # The leading arguments are the parameters, the optimizer, or the output and target.
            filled = {"optimizer": 1, "scheduler": 1, "loss": 2}.get(prefix, 0)
            if isinstance(given, type) and not {"params", "optimizer"} & set(self.options):
                filled = int(prefix == "model_class")
            for parameter in _parameters(given)[:filled]:
                self.options.pop(parameter.name, None)
            if prefix == "model_class":
                self.options.pop("device", None)
        elif not isinstance(given, str | None):
            names = arguments_of(type(given))
            self.options = {name: getattr(given, name) for name in names if hasattr(given, name)}

    def check(self, option: str) -> None:
        if option in self.options or (self.takes_any and "__" not in option):
            return
        given = self.given
        label = repr(given) if isinstance(given, str | None) else getattr(given, "__name__", None)
        raise ValueError(
            f"{self.prefix}__{option} would have no effect: {self.prefix} is "
            f"{label or describe(given)}, which has no option {option!r}."
            f"{suggest(option, self.options)} "
            + (f"Its options are: {', '.join(self.options)}." if self.options else self.advice)
        )


def options_for(prefix: str, params: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}__"
    return {k.removeprefix(start): value for k, value in params.items() if k.startswith(start)}


def configured(given: Any, options: Mapping[str, Any], *, build: bool = True) -> Any:
    """Return a copy of `given` with `options` in force. A class is built, if `build` says so."""
    return with_options(copied(given), options, build=build)


def with_options(
    given: Any, options: Mapping[str, Any], *, build: bool = True, memo: Memo | None = None
) -> Any:
    """As `configured`, for a part that is a copy already."""
    shared = shared_names(given)
    options = {
        k: value if k in shared else copied(value, memo=memo) for k, value in options.items()
    }
    if isinstance(given, type) and build:
        return given(**options)
    if not options:
        return given
    if _is_recipe(given):
        return partial(given, **options)
    names = [parameter.name for parameter in _parameters(type(given))]
    if all(hasattr(given, name) for name in names):
        # The constructor may check its arguments, or work out other attributes from them.
        type(given).__init__(given, **{**{name: getattr(given, name) for name in names}, **options})
    else:
        for name, value in options.items():
            setattr(given, name, value)
    return given
