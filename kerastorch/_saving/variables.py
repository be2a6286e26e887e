"""What training may change that is in no `state_dict`: modes, counters, caches, generators."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch._base.tree import leaves
from kerastorch._base.undo import refill
from kerastorch._devices.shards import class_of
from kerastorch._saving import generators, names, snapshot
from kerastorch._saving.encode import FACTORIES, MAPPINGS, is_plain_class
from kerastorch._saving.objects import shadows_method
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.tensors import to_bytes, viewed_parameter, why_unstorable

SELF = "."  # The Model itself among its submodules, none of whose names can start with this.
HELD = "::"  # Between the name of an owner and that of an object which it holds.
_CONTAINERS = (list, tuple, set, deque, *MAPPINGS.values())
# These are as often a configuration or data that the script shares, which a load must leave alone.
_SHARED = (*_CONTAINERS, str, type(None), np.ndarray, *generators.KINDS)
_MOST_HELD = 64  # A longer list or dict holds samples, not the parts of a model.
Digests = dict[tuple[str, str], Any]


def owners(subject: SavedModel, losses: bool = True, held: bool = True) -> dict[str, Any]:
    """Return the submodules, the `Model`, the parts of its losses and their objects, by name."""
    found: dict[str, Any] = {**snapshot.parts(subject), SELF: subject.model}
    for key, loss in subject.learner.modules().items() if losses else ():
        if key:
            found |= dict(loss.named_modules(prefix=SELF + key))
    seen = set(map(id, found.values()))
    for name, owner in list(found.items()) if held else ():
        found |= dict(_objects_in(vars(owner), name + HELD, seen))
    return found


def _objects_in(holder: Any, prefix: str, seen: set[int], depth: int = 3) -> Iterator[Any]:
    """Yield the user's plain objects, such as running statistics, with their names."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        cls, inside = type(value), getattr(value, "__dict__", None)
        if id(value) in seen or cls.__module__.partition(".")[0] == "kerastorch":
            continue
        if cls in (list, tuple, dict):
            inside = value if len(value) <= _MOST_HELD else None
        elif inside and (cls is SimpleNamespace or is_plain_class(cls)) and not names.is_model(cls):
            seen.add(id(value))
            yield f"{prefix}{key}", value
        else:
            continue
        if inside and depth:
            yield from _objects_in(inside, f"{prefix}{key}.", seen, depth - 1)


def _is_shared(owner: str, value: Any) -> bool:
    return HELD in owner or type(value) in _SHARED or names.is_named_tuple(type(value))


def variables_of(owner: Any) -> dict[str, Any]:
    own = vars(owner).items()
    return {k: value for k, value in own if k != "stop_training" and _is_variable(k, value, owner)}


def is_state(value: Any) -> bool:
    """Say whether a variable is a tensor, or tensors in a row, such as an LSTM's `(h, c)`."""
    if isinstance(value, tuple | list):
        return any(map(is_state, value))
    return isinstance(value, Tensor)


def digests(subject: SavedModel) -> Digests:
    return {
        (name, key): digest(value)
        for name, owner in owners(subject).items()
        for key, value in variables_of(owner).items()
        if _is_shared(name, value)
    }


def gather(subject: SavedModel, at_start: Digests | None = None) -> dict[str, Any]:
    """With the digests from the start of a fit, also the shared values that it has changed."""

    def has_changed(name: str, key: str, value: Any) -> bool:
        if at_start is None:
            return False
        # A state that was just reset may have moved on in the model that this is put into.
        may_be_reset = HELD not in name and (value is None or is_state(value))
        return may_be_reset or at_start.get((name, key)) != digest(value)

    found, modes = {}, subject.learner.lock.modes_to_put_back()
    for name, owner in owners(subject, held=at_start is not None).items():
        kept = {
            key: value
            for key, value in variables_of(owner).items()
            if not _is_shared(name, value) or has_changed(name, key, value)
        }
        trainable = {}
        if isinstance(owner, nn.Module):
            if id(vars(owner)) in modes:
                kept["training"] = modes[id(vars(owner))]
            buffers = {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
            kept |= {key: one for key, one in buffers.items() if one is None or _is_data(one)}
            trainable = {k: p.requires_grad for k, p in owner.named_parameters(recurse=False)}
        found[name] = (class_of(owner).__name__, kept, trainable)
    return found


def put_back(subject: SavedModel, saved: Mapping[str, Any], same_run: bool) -> None:
    """Except in the very same run, a model keeps the loss and the shared values that it has."""
    busy = bool(subject.learner.steps)  # A pass that is under way has set the modes it needs.
    weights = subject.learner.module.state_dict(keep_vars=True).values()
    filled = {*map(id, weights), *map(_memory, weights)}
    for name, owner in owners(subject, losses=same_run, held=same_run).items():
        kind, values, trainable = saved.get(name, (None, {}, {}))
        if kind != class_of(owner).__name__:
            continue
        for key, value in values.items():
            is_buffer = isinstance(owner, nn.Module) and key in owner._buffers
            holder = vars(owner)["_buffers"] if is_buffer else vars(owner)
            allowed = isinstance(value, Tensor) if is_buffer else _is_variable(key, value, owner)
            stays = (_is_shared(name, value) and not same_run) or (busy and key == "training")
            stays |= value is None and not _is_data(holder.get(key))
            if allowed and not stays:
                holder[key] = _updated(holder.get(key), value, subject.learner.device, filled)
        if isinstance(owner, nn.Module):
            for key, parameter in owner.named_parameters(recurse=False):
                parameter.requires_grad = trainable.get(key, parameter.requires_grad)
    subject.learner.family.sync_weights(frozen_by_us=True)


def digest(value: Any) -> Any:
    """Return something small that differs if a variable's value does."""
    if isinstance(value, list | tuple | deque | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(key, digest(item)) for key, item in items]
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        return zlib.crc32(to_bytes(value.to_dense()))
    return zlib.crc32(pickle.dumps(value))


def _is_variable(key: str, value: Any, owner: object) -> bool:
    # A module's private flags and tables, such as "hooks are installed", describe that very object.
    private = isinstance(owner, nn.Module) and key.startswith("_")
    if private and isinstance(value, bool | str | list | set | dict):
        return False
    return (type(value) is str or _is_data(value)) and not shadows_method(type(owner), key)


def _is_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    # A file holds the class of a named tuple by its name, under which it has to be found again.
    if kind in _CONTAINERS or (
        names.is_named_tuple(kind) and names.imported(names.name_of(kind)) is kind
    ):
        if getattr(value, "default_factory", None) not in (None, *FACTORIES.values()):
            return False
        plain_keys = not isinstance(value, dict) or all(type(key) in (str, int) for key in value)
        items = value.values() if isinstance(value, dict) else value
        # An empty one may be for the module to fill with what is not data.
        can_be_data = bool(value) and plain_keys and depth < 4
        return can_be_data and all(_is_data(item, depth + 1) for item in items)
    if kind is Tensor:
        return why_unstorable(value) is None and viewed_parameter(value) is None
    if kind is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biufc")
    if kind in generators.KINDS:
        return generators.state_of(value) is not None
    return kind in (bool, int, float, type(None), torch.Generator)


def _updated(old: Any, new: Any, device: torch.device, filled: set[int]) -> Any:
    """Return `new`, in `old`'s own memory where it fits, since others may refer to that.

    `filled` has the ids and the memory of tensors that already hold another value from the file.
    """
    if isinstance(new, Tensor):
        return _updated_tensor(old, new, filled) if isinstance(old, Tensor) else new.to(device)
    if isinstance(new, list | tuple | deque):
        earlier = dict(enumerate(old)) if type(old) is type(new) else {}
        if isinstance(new, tuple):  # Training has replaced it, and the old may be a first state.
            filled.update(map(id, leaves(old)))
        items = [_updated(earlier.get(i), item, device, filled) for i, item in enumerate(new)]
        build = getattr(new, "_make", type(new))
        new = deque(items, new.maxlen) if isinstance(new, deque) else build(items)
    elif isinstance(new, dict):
        earlier, new = old if type(old) is type(new) else {}, new.copy()
        for key in new:
            new[key] = _updated(earlier.get(key), new[key], device, filled)
    if type(old) is not type(new):
        return new
    if isinstance(new, torch.Generator):
        return old.set_state(new.get_state()) if old.device.type == new.device.type else old
    if type(new) in generators.KINDS:
        return generators.set_state(old, generators.state_of(new))
    if isinstance(new, list | set | deque | dict):
        refill(old, new)
    elif isinstance(new, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if old.flags.writeable:
            old[...] = new
    else:
        return new
    return old


def _memory(value: Any) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return int(value.untyped_storage().data_ptr()) if is_plain else id(value)


def _updated_tensor(old: Tensor, new: Tensor, filled: set[int]) -> Tensor:
    dense = old.layout == new.layout == torch.strided and old.is_contiguous()
    new = new.to(old.device, old.dtype)
    if not (dense and old.shape == new.shape and old.is_leaf and not old.is_inference()):
        return new
    # As after `self.h = self.c = torch.zeros(...)`, or where spectral_norm has set `weight.data`.
    if id(old) in filled or _memory(old) in filled:
        return old if torch.equal(old, new) else new
    filled.add(id(old))
    old.detach().copy_(new.detach())
    return old
