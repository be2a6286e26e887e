"""What a file holds so that it can be put into a model that already exists."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._saving.objects import shadows_method, unwrap
from kerastorch._saving.tensors import why_unstorable
from kerastorch._saving.weights import plain_names

if TYPE_CHECKING:
    from kerastorch._model import Model

_SELF = "."  # The Model itself among its submodules, none of which can have this name.
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


def parts(model: Model) -> dict[str, nn.Module]:
    """Return every submodule under its plain name."""
    names = plain_names(model.module)
    modules = model.module.named_modules(remove_duplicate=False)
    return {names[name]: unwrap(part) for name, part in modules}


def attributes(model: Model) -> dict[str, Any]:
    """Return what a subclass, or the user, has put on the model."""
    return {k: value for k, value in vars(model).items() if k not in ("_state", "stop_training")}


def helpers(model: Model) -> dict[str, Any]:
    """Return the attributes that have a `state_dict` of their own, such as a teacher network."""
    setup = model._state.setup
    known = [*model.module.modules(), *(setup.updater.optimizers.values() if setup else ())]
    return {
        name: value
        for name, value in attributes(model).items()
        if hasattr(value, "load_state_dict") and not any(value is one for one in known)
    }


def signature(model: Model) -> dict[str, dict[str, str]]:
    """Describe the model in words that differ if a saved state would not belong to it."""
    setup = model._state.setup
    described: dict[str, dict[str, str]] = {
        "model": {"": type(model).__name__},
        "layer": {name: _describe(part) for name, part in parts(model).items()},
        **{kind: {} for kind in ("optimizer", "options", "scheduler", "loss", "metrics")},
    }
    if setup is None:
        return described
    for name, optimizer in setup.updater.optimizers.items():
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        described["optimizer"][name] = f"{type(optimizer).__name__} over {sizes} tensors"
        for option, value in optimizer.defaults.items():
            if option not in _DEVICE_OPTIONS and isinstance(value, int | float | tuple):
                described["options"][f"{name}.{option}"] = repr(value)
    for name, scheduling in setup.updater.schedulings.items():
        described["scheduler"][name] = type(scheduling.scheduler).__name__
    described["options"] |= setup.updater.first_options
    described["loss"] = describe_loss(model)
    described["metrics"][""] = str([tracked.key for tracked in setup.objective.metrics])
    return described


def describe_loss(model: Model) -> dict[str, str]:
    setup = model._state.setup
    return {} if setup is None else {"": _name(setup.settings.loss)}


def difference(saved: Mapping[str, Any], own: Mapping[str, Any], *kinds: str) -> str | None:
    """Return the first way in which two signatures differ, in `kinds` or else in anything."""
    for kind in kinds or own:
        for name in {**saved[kind], **own[kind]}:
            there, here = saved[kind].get(name, "absent"), own[kind].get(name, "absent")
            # Another torch may have other options, and a used optimizer shows no first ones.
            if there != here and not (kind == "options" and "absent" in (there, here)):
                which = f"{kind} {name!r}" if name not in ("", "optimizer") else kind
                return f"{which}: {there} in the file, {here} here"
    return None


def variables(model: Model) -> dict[str, Any]:
    """Return what may change in training but is in no `state_dict`: modes, counters, caches."""
    found = {}
    for name, owner in {**parts(model), _SELF: model}.items():
        values = attributes(model) if owner is model else vars(owner)
        kept = {key: value for key, value in values.items() if _is_variable(key, value, owner)}
        trainable = {}
        if isinstance(owner, nn.Module):
            kept |= {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
            trainable = {k: p.requires_grad for k, p in owner.named_parameters(recurse=False)}
        kept = {k: v for k, v in kept.items() if not (torch.is_tensor(v) and why_unstorable(v))}
        found[name] = (type(owner).__name__, kept, trainable)
    return found


def set_variables(model: Model, saved: Mapping[str, Any]) -> None:
    busy = model._state.step is not None  # A pass that is under way has set the modes it needs.
    for name, owner in {**parts(model), _SELF: model}.items():
        kind, values, trainable = saved.get(name, (None, {}, {}))
        if kind != type(owner).__name__:
            continue
        for key, value in values.items():
            is_buffer = isinstance(owner, nn.Module) and key in owner._buffers
            holder = vars(owner)["_buffers"] if is_buffer else vars(owner)
            allowed = isinstance(value, Tensor) if is_buffer else _is_variable(key, value, owner)
            if allowed and not (busy and key == "training"):
                holder[key] = _updated(holder.get(key), value, model.device)
        if isinstance(owner, nn.Module):
            for key, parameter in owner.named_parameters(recurse=False):
                parameter.requires_grad = trainable.get(key, parameter.requires_grad)


def _is_variable(key: str, value: Any, owner: object) -> bool:
    # A module's private flags, such as "hooks are installed", describe that very object.
    private = isinstance(owner, nn.Module) and key.startswith("_") and type(value) is bool
    is_data = type(value) in (bool, int, float, Tensor, torch.Generator)
    return is_data and not private and not shadows_method(type(owner), key)


def _updated(old: Any, new: Any, device: torch.device) -> Any:
    """Return `new`, in `old`'s own memory where it fits, since others may refer to that."""
    if isinstance(old, torch.Generator) and isinstance(new, torch.Generator):
        return old.set_state(new.get_state()) if old.device.type == new.device.type else old
    if not isinstance(new, Tensor):
        return new
    if not isinstance(old, Tensor):
        return new.to(device)
    dense = old.layout == new.layout == torch.strided and old.is_contiguous()
    if dense and old.shape == new.shape and old.is_leaf and not old.is_inference():
        old.detach().copy_(new.detach())
        return old
    return new.to(old.device, old.dtype)


def _describe(part: nn.Module) -> str:
    own = part.named_parameters(recurse=False)
    shapes = {name: "lazy" if is_lazy(p) else (*p.shape, str(p.dtype)[6:]) for name, p in own}
    settings = re.sub(r" at 0x\w+", "", part.extra_repr())
    return f"{type(part).__name__}({settings})" + (f" with {shapes}" if shapes else "")


def _name(loss: Any) -> str:
    if isinstance(loss, Mapping):
        return str({key: _name(one) for key, one in loss.items()})
    if isinstance(loss, list | tuple):
        return str([_name(one) for one in loss])
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
