"""What training may change that is in no `state_dict`: modes, counters, caches, generators."""

import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kerastorch._base.undo import refill
from kerastorch._devices.shards import class_of
from kerastorch._saving import generators, snapshot
from kerastorch._saving.objects import shadows_method
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.tensors import to_bytes, viewed_parameter, why_unstorable

_SELF = "."  # The Model itself among its submodules, none of whose names can start with this.
# These are as often a configuration or data that the script shares, which a load must leave alone.
_SHARED = (list, dict, np.ndarray, *generators.KINDS)
Digests = dict[tuple[str, str], Any]


def _owners(subject: SavedModel, losses: bool = True) -> dict[str, Any]:
    owners: dict[str, Any] = {**snapshot.parts(subject), _SELF: subject.model}
    for key, loss in subject.learner.modules().items() if losses else ():
        if key:
            owners |= dict(loss.named_modules(prefix=_SELF + key))
    return owners


def _variables(owner: Any) -> dict[str, Any]:
    own = vars(owner).items()
    return {k: value for k, value in own if k != "stop_training" and _is_variable(k, value, owner)}


def digests(subject: SavedModel) -> Digests:
    return {
        (name, key): _digest(value)
        for name, owner in _owners(subject).items()
        for key, value in _variables(owner).items()
        if type(value) in _SHARED
    }


def gather(subject: SavedModel, at_start: Digests | None = None) -> dict[str, Any]:
    """With the digests from the start of a fit, also the shared values that it has changed."""

    def has_changed(name: str, key: str, value: Any) -> bool:
        return at_start is not None and at_start.get((name, key)) != _digest(value)

    found = {}
    for name, owner in _owners(subject).items():
        kept = {
            key: value
            for key, value in _variables(owner).items()
            if type(value) not in _SHARED or has_changed(name, key, value)
        }
        trainable = {}
        if isinstance(owner, nn.Module):
            buffers = {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
            kept |= {key: one for key, one in buffers.items() if one is None or _is_data(one)}
            trainable = {k: p.requires_grad for k, p in owner.named_parameters(recurse=False)}
        found[name] = (class_of(owner).__name__, kept, trainable)
    return found


def put_back(subject: SavedModel, saved: Mapping[str, Any], same_run: bool) -> None:
    """Except in the very same run, a model keeps the loss and the shared values that it has."""
    busy = bool(subject.learner.steps)  # A pass that is under way has set the modes it needs.
    for name, owner in _owners(subject, losses=same_run).items():
        kind, values, trainable = saved.get(name, (None, {}, {}))
        if kind != class_of(owner).__name__:
            continue
        for key, value in values.items():
            is_buffer = isinstance(owner, nn.Module) and key in owner._buffers
            holder = vars(owner)["_buffers"] if is_buffer else vars(owner)
            allowed = isinstance(value, Tensor) if is_buffer else _is_variable(key, value, owner)
            stays = (type(value) in _SHARED and not same_run) or (busy and key == "training")
            if allowed and not stays:
                holder[key] = _updated(holder.get(key), value, subject.learner.device)
        if isinstance(owner, nn.Module):
            for key, parameter in owner.named_parameters(recurse=False):
                parameter.requires_grad = trainable.get(key, parameter.requires_grad)


def _digest(value: Any) -> Any:
    if isinstance(value, list | dict):
        items = enumerate(value) if isinstance(value, list) else value.items()
        return [(key, _digest(item)) for key, item in items]
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor):
        return zlib.crc32(to_bytes(value.to_dense()))
    return zlib.crc32(pickle.dumps(value))


def _is_variable(key: str, value: Any, owner: object) -> bool:
    # A module's private flags and tables, such as "hooks are installed", describe that very object.
    private = isinstance(owner, nn.Module) and key.startswith("_")
    if private and type(value) in (bool, list, dict):
        return False
    return _is_data(value) and not shadows_method(type(owner), key)


def _is_data(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (list, dict):
        plain_keys = kind is list or all(type(key) in (str, int) for key in value)
        items = value if kind is list else value.values()
        # An empty one may be for the module to fill with what is not data.
        can_be_data = bool(value) and plain_keys and depth < 4
        return can_be_data and all(_is_data(item, depth + 1) for item in items)
    if kind is Tensor:
        return why_unstorable(value) is None and viewed_parameter(value) is None
    if kind is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.kind in "biufc")
    if kind in generators.KINDS:
        return generators.state_of(value) is not None
    return kind in (bool, int, float, torch.Generator)


def _updated(old: Any, new: Any, device: torch.device) -> Any:
    """Return `new`, in `old`'s own memory where it fits, since others may refer to that."""
    if isinstance(new, Tensor):
        return _updated_tensor(old, new) if isinstance(old, Tensor) else new.to(device)
    if type(old) is not type(new):
        return new
    if isinstance(new, torch.Generator):
        return old.set_state(new.get_state()) if old.device.type == new.device.type else old
    if type(new) in generators.KINDS:
        return generators.set_state(old, generators.state_of(new))
    if isinstance(new, list):
        earlier = dict(enumerate(old))
        old[:] = [_updated(earlier.get(index), item, device) for index, item in enumerate(new)]
    elif isinstance(new, dict):
        refill(old, {key: _updated(old.get(key), item, device) for key, item in new.items()})
    elif isinstance(new, np.ndarray) and (old.shape, old.dtype) == (new.shape, new.dtype):
        if old.flags.writeable:
            old[...] = new
    else:
        return new
    return old


def _updated_tensor(old: Tensor, new: Tensor) -> Tensor:
    dense = old.layout == new.layout == torch.strided and old.is_contiguous()
    if dense and old.shape == new.shape and old.is_leaf and not old.is_inference():
        old.detach().copy_(new.detach())
        return old
    return new.to(old.device, old.dtype)
