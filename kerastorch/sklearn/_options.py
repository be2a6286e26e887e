"""An estimator's parts: which options such as `module__width` they have, and a fit's copies."""

import inspect
from collections.abc import Mapping
from functools import partial
from pathlib import PurePath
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


def named_callbacks(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the callbacks by name, or by place. `callbacks__stop=...` takes the place of one."""
    given = params.get("callbacks")
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        given = {str(index): callback for index, callback in enumerate(listed)}
    return {name: params.get(f"callbacks__{name}", one) for name, one in given.items()}


def callbacks_for_fit(params: Mapping[str, Any], fit_name: str) -> dict[str, Any]:
    """Return copies by name, with their options in force and `fit_name` in place of `{fit}`."""
    made: dict[str, Any] = {}
    memo: Memo = {}  # One for all, so that a callback that holds another gets the one that runs.
    for name, given in named_callbacks(params).items():
        if not isinstance(name, str) or "__" in name or name.endswith("_"):
            raise ValueError(
                f"callbacks has the key {name!r}, but a key must be a string with no '__' in it "
                "and no '_' at its end, to be written as in callbacks__stop__patience."
            )
        options = options_for(f"callbacks__{name}", params)
        if given is None:
            continue
        made[name] = callback = with_options(copied(given, memo=memo), options, memo=memo)
        for key, value in list(getattr(callback, "__dict__", {}).items()):
            if isinstance(value, str | PurePath) and "{fit}" in str(value):
                vars(callback)[key] = type(value)(str(value).replace("{fit}", fit_name))
    return made
