"""Copies of an estimator's parts: deep, but for what has to stay one object."""

import copy
import types
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kerastorch._base.tree import describe
from kerastorch.callbacks import Callback

T = TypeVar("T")
Memo = dict[int, Any]
_COLLECTIONS = (dict, list, tuple, set, frozenset)
_HOLDERS = (*_COLLECTIONS, partial, types.MethodType, Callback)
_OPAQUE = (type, types.ModuleType, types.FunctionType, nn.Module, torch.Tensor)
_ATOMS = {type(None), bool, int, float, str}


class _Copying(TorchFunctionMode):
    def __init__(self, device: str | None) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # deepcopy calls the first on a plain tensor, and the second on a parameter's data.
        if self._device and func in (torch.Tensor.__deepcopy__, torch.Tensor.clone):
            moved = args[0].detach().to(self._device, copy=True)
            return moved.requires_grad_(args[0].requires_grad)
        # Torch refuses a computed tensor, such as the one that the old weight_norm keeps.
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copied(value: T, device: str | None = None, memo: Memo | None = None) -> T:
    """Return a deep copy. With a `device`, its tensors are made there, and only there.

    Optuna's trials and studies, the attributes that a callback names in `shared`, and whatever a
    callback holds that cannot be copied are the original's own objects.
    """
    if type(value) in _ATOMS:
        return value
    memo = {} if memo is None else memo
    callbacks = _mark_shared(value, memo)
    with _Copying(device):
        for callback in callbacks:
            _mark_uncopyable(callback, memo, set())
        return copy.deepcopy(value, memo)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, _COLLECTIONS):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, Callback):
        return [part for name, part in vars(value).items() if name not in ("model", "fit_state")]
    return () if isinstance(value, _OPAQUE) else list(getattr(value, "__dict__", {}).values())


def _is_optunas(value: Any) -> bool:
    return any(
        base.__module__.startswith("optuna.") and base.__name__ in ("BaseTrial", "Study")
        for base in type(value).__mro__
    )


def shared_names(callback: Any) -> list[str]:
    names = getattr(callback, "shared", ()) if isinstance(callback, Callback) else ()
    names = [names] if isinstance(names, str) else names
    is_listed = isinstance(names, list | tuple | set | frozenset)
    if not is_listed or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"{type(callback).__name__}.shared must name the attributes that an estimator does not "
            f"copy, as in shared = ('scores',), but is {describe(names)}. Rename the attribute."
        )
    return list(names)


def reports_to_this_process(callbacks: Any) -> bool:
    """Say whether callbacks share something that another process would only have a copy of."""
    shared: Memo = {}
    _mark_shared(callbacks, shared)
    storages = (
        getattr(one, "_storage", None) or getattr(one, "storage", None)
        for one in filter(_is_optunas, shared.values())
    )
    in_memory = any(type(storage).__name__ == "InMemoryStorage" for storage in storages)
    return in_memory or any(isinstance(one, dict | list | set) for one in shared.values())


def _mark_shared(root: Any, memo: Memo) -> list[Callback]:
    """Enter in `memo` what is known to be shared, and return the callbacks on the way."""
    waiting, seen, callbacks = [root], {}, []
    while waiting:
        value = waiting.pop()
        if type(value) in _ATOMS or id(value) in seen or id(value) in memo:
            continue
        seen[id(value)] = value
        if _is_optunas(value):
            memo[id(value)] = value
            continue
        if isinstance(value, Callback):
            callbacks.append(value)
            kept = [part for name, part in vars(value).items() if name in shared_names(value)]
            memo.update({id(part): part for part in kept})
        waiting.extend(_parts(value))
    return callbacks


def _mark_uncopyable(value: Any, memo: Memo, seen: set[int]) -> None:
    if type(value) in _ATOMS or id(value) in memo or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, _HOLDERS):
        for part in _parts(value):
            _mark_uncopyable(part, memo, seen)
    elif not isinstance(value, _OPAQUE):
        try:
            copy.deepcopy(value, dict(memo))
        except Exception:
            # All of it: a queue that shared only its locks would swallow what it is given.
            memo[id(value)] = value
