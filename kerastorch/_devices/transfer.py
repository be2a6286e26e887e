"""Moving tensors, modules and what they hold to a device."""

from collections.abc import Iterable
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._base.layers import parts_of
from kerastorch._base.strides import is_dense
from kerastorch._devices.device import CPU, as_current, capabilities
from kerastorch._devices.turns import turn_on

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
        with turn_on(device):
            return tensor.to(device)
    # Pinning keeps the strides: it would fail on an expanded tensor, and pin a slice's gaps too.
    dense = tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride())
    with as_current(device):
        pinned = (tensor if dense else tensor.contiguous()).pin_memory()
        # Memory that came pinned may be refilled for the next batch, so its copy must be over.
        is_ours = pinned.data_ptr() != tensor.data_ptr()
        if not able.streams:
            return pinned.to(device, non_blocking=is_ours)
        backend = torch.get_device_module(device)
        side, main = _copy_stream(device), backend.current_stream(device)
        with backend.stream(side):
            moved = pinned.to(device, non_blocking=is_ours)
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


def mapped_parts(module: nn.Module) -> list[nn.Module]:
    """Return the parts that a Hugging Face `device_map` has spread over devices, or offloaded."""
    maps = ((part, vars(part).get("hf_device_map")) for part in parts_of(module))
    return [
        part
        for part, places in maps
        if places and (len(set(places.values())) > 1 or "disk" in places.values())
    ]


def input_device(module: nn.Module) -> torch.device | None:
    """Return where the batches of a module with a `device_map` go. Its hooks take them on."""
    for part in mapped_parts(module):
        return next((one.device for one in part.parameters() if not one.is_meta), CPU)
    return None


def check_movable(module: nn.Module, devices: list[torch.device], worker_count: int) -> None:
    if (home := input_device(module)) is not None and (devices != [home] or worker_count > 1):
        raise ValueError(
            "The module has a device_map, so it cannot be moved or given to several workers. "
            "Leave device= out and run one process, or load it with no device_map."
        )


def _to(module: nn.Module, device: torch.device, staying: set[int]) -> None:
    if not staying or staying.isdisjoint(map(id, chain(module.parameters(), module.buffers()))):
        module.to(device)
        return
    for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
        if id(tensor) not in staying:
            tensor.data = tensor.data.to(device)
    for child in module.children():
        _to(child, device, staying)


def move(
    holders: Iterable[object], old: torch.device, new: torch.device, kept: Iterable[Tensor] = ()
) -> None:
    """Move modules, and the tensors and modules that these or other objects keep in attributes.

    A plain tensor goes along only if it is on `old`: one that is elsewhere is there on purpose.
    So is all that has a `device_map`, and the parameters in `kept`.
    """
    holders = list(holders)
    modules = [one for one in holders if isinstance(one, nn.Module)]
    mapped = [part for one in modules for top in mapped_parts(one) for part in parts_of(top)]
    fixed = (chain(p.parameters(recurse=False), p.buffers(recurse=False)) for p in mapped)
    staying = set(map(id, chain(kept, mapped, *fixed)))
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
        if id(value) in staying:
            return value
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
        _to(module, new, staying)
        for part, name, buffer in buffers if old != new else ():
            now = getattr(part, name)
            first = copies.setdefault(id(buffer), (buffer, now))[1]
            if first is not now:  # `Module.to` gives each layer its own copy of a shared buffer.
                setattr(part, name, first)
        for part in module.modules():
            if id(part) not in staying:
                follow(part)
        return module

    def follow(holder: object) -> None:
        own = vars(holder)
        own.update({name: moved(own[name]) for name in own.keys() - _TABLES if old != new})

    for holder in holders:
        visit(holder) if isinstance(holder, nn.Module) else follow(holder)
