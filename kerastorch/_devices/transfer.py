"""Moving tensors, modules and what they hold to a device."""

from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._base.strides import is_dense
from kerastorch._devices.device import capabilities

_TABLES = vars(nn.Module()).keys()  # What every module has. `Module.to` sees to those.


class NoFloat64Error(TypeError):
    """The weights are float64, and the device has no such type."""


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a batch's tensor. Where the device allows, the copy overlaps the work that is queued."""
    able = capabilities(device)
    if not (able.pinning and tensor.is_cpu and tensor.layout == torch.strided):
        return tensor.to(device)
    # Pinning keeps the strides: it would fail on an expanded tensor, and pin a slice's gaps too.
    dense = tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride())
    pinned = (tensor if dense else tensor.contiguous()).pin_memory()
    if not able.streams:
        return pinned.to(device, non_blocking=True)
    backend = torch.get_device_module(device)
    side, main = _copy_stream(device), backend.current_stream(device)
    with backend.stream(side):
        moved = pinned.to(device, non_blocking=True)
    main.wait_stream(side)
    # Without this, the allocator could hand the memory to the next copy while a step reads it.
    moved.record_stream(main)
    return moved


def to_float64(tensor: Tensor) -> Tensor:
    """Widen a tensor, on the CPU where the device has no float64."""
    stays = torch.compiler.is_compiling() or capabilities(tensor.device).float64
    return (tensor if stays else tensor.cpu()).double()


def device_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def move(holders: Iterable[object], old: torch.device, new: torch.device) -> None:
    """Move modules, and the tensors and modules that these or other objects keep in attributes.

    A plain tensor goes along only if it is on `old`: one that is elsewhere is there on purpose.
    """
    holders = list(holders)
    modules = [one for one in holders if isinstance(one, nn.Module)]
    narrows = not capabilities(new).float64
    for name, parameter in chain(*(module.named_parameters() for module in modules if narrows)):
        if parameter.dtype is torch.float64:
            raise NoFloat64Error(
                f"The parameter {name!r} is float64, but {new} has no such type. Use "
                "device='cpu', or call module.float() there and then move the model."
            )

    # By id, with the original, so that two names for one tensor still see each other's changes.
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def moved(value: Any, depth: int = 0) -> Any:
        if isinstance(value, nn.Module):
            return value if device_of(value) != old else visit(value)
        if id(value) in copies:
            return copies[id(value)][1]
        if isinstance(value, Tensor) and value.device == old:
            data = (value.float() if narrows and value.dtype is torch.float64 else value).to(new)
            if not (value.requires_grad and value.is_leaf):
                copies[id(value)] = value, data
                return data
            value.data = data  # An optimizer may hold it.
        elif type(value) in (list, tuple, dict) and depth < 3:
            items = dict(value) if type(value) is dict else dict(enumerate(value))
            now = {key: moved(item, depth + 1) for key, item in items.items()}
            if any(now[key] is not item for key, item in items.items()):
                return now if type(value) is dict else type(value)(now.values())
        return value

    def visit(module: nn.Module) -> nn.Module:
        buffers = [(p, *one) for p in module.modules() for one in p.named_buffers(recurse=False)]
        for part, name, buffer in buffers if narrows else ():
            if buffer.dtype is torch.float64:  # As a pos_weight that was made from NumPy is.
                setattr(part, name, buffer.float())
        module.to(new)
        for part, name, buffer in buffers if old != new else ():
            now = getattr(part, name)
            first = copies.setdefault(id(buffer), (buffer, now))[1]
            if first is not now:  # `Module.to` gives each layer its own copy of a shared buffer.
                setattr(part, name, first)
        for part in module.modules():
            follow(part)
        return module

    def follow(holder: object) -> None:
        own = vars(holder)
        own.update({name: moved(own[name]) for name in own.keys() - _TABLES if old != new})

    for holder in holders:
        visit(holder) if isinstance(holder, nn.Module) else follow(holder)
