"""Keeps what a file has named from being called while the file is opened.

A rebuilt object has whatever attributes the file gives it. One with a class under the name `items`
could lie where any code, ours or a library's, expects a dict, and that code would run the
constructor. No list of such places would stay complete, so the callables are held back instead.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer

from kerastorch._base.files import LoadError
from kerastorch._saving import names, objects

# What gives each object back its own, when the outermost `opening` ends.
_RELEASES: ContextVar[ExitStack | None] = ContextVar("releases", default=None)
# Under these names, a callable passes for a method of something that loading goes through.
_METHOD_NAMES = frozenset(
    name
    for cls in (dict, list, set, str, float, np.ndarray, Tensor, nn.Module, Optimizer)
    for name in (*dir(cls), "reset", "reset_state")
)


@contextmanager
def opening() -> Iterator[None]:
    """Within the block, calling what a file has named raises `LoadError`."""
    if _RELEASES.get() is not None:
        yield
        return
    with ExitStack() as releases:
        releases.callback(_RELEASES.reset, _RELEASES.set(releases))
        yield


class Held:
    """Stands in for a callable attribute. A copy that outlasts the opening passes calls on."""

    def __init__(self, value: Callable[..., Any], name: str) -> None:
        self.__wrapped__, self._name = value, name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if _RELEASES.get() is not None:
            _refuse(self._name)
        return self.__wrapped__(*arguments, **keywords)


def fill(owner: Any, attributes: dict[str, Any]) -> None:
    """Give a bare object its attributes, with stand-ins for callables until the opening ends."""
    releases, cls = _RELEASES.get(), type(owner)
    assert releases is not None
    if hasattr(owner, "__dict__") and names.copies_itself(cls):
        vars(owner)["__deepcopy__"] = functools.partial(_copy, owner)
        releases.callback(vars(owner).pop, "__deepcopy__", None)
    if isinstance(owner, nn.Module):
        # Torch calls this in place of `forward`. Moving an LSTM reads its parametrized weights.
        is_weight = isinstance(owner, ParametrizationList)
        refusal = functools.partial(_refuse, f"{cls.__name__}.forward")
        vars(owner)["_compiled_call_impl"] = (lambda: None) if is_weight else refusal
        releases.callback(_wake, owner)
    objects.put_together(owner, held_back(owner, attributes))


def held_back(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return what `owner` is to hold until the opening ends, when it gets `attributes` instead."""
    releases, cls = _RELEASES.get(), type(owner)
    assert releases is not None
    # `compile` looks closely at the function in one of our losses or metrics, so those keep theirs.
    is_ours = any(base.__module__.startswith("kerastorch.") for base in cls.__mro__)
    is_ours &= not names.is_model(cls)
    held = {}
    for name, value in attributes.items():
        if callable(value) and not isinstance(value, nn.Module):
            is_named = isinstance(value, type | functools.partial) or inspect.isroutine(value)
            if name in _METHOD_NAMES or (is_named and not is_ours):
                held[name] = Held(value, f"{cls.__name__}.{name}")
                releases.callback(_give_back, owner, name, held[name])
    return attributes | held


def _copy(owner: Any, memo: dict[int, Any]) -> Any:
    """Copy an object as it was rebuilt, with none of its class's code."""
    cls, attributes = objects.take_apart(owner)
    twin = memo[id(owner)] = objects.allocate(cls)
    own = {k: one.__wrapped__ if type(one) is Held else one for k, one in attributes.items()}
    fill(twin, copy.deepcopy(own, memo))
    return twin


def _refuse(name: str, /, *arguments: Any, **keywords: Any) -> None:
    raise LoadError(f"Opening this file would call its {name}, which a file may not bring about.")


def _wake(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)
    if "_flat_weights" in vars(module) and "parametrizations" in module._modules:
        objects.forget_flat_weights(module)


def _give_back(owner: Any, name: str, held: Held) -> None:
    if getattr(owner, "__dict__", {}).get(name) is held:
        vars(owner)[name] = held.__wrapped__
    elif name in objects.slots(type(owner)):
        object.__setattr__(owner, name, held.__wrapped__)
