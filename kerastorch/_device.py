"""Which device a model runs on, and how tensors get there."""

import numbers
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

DeviceLike = str | int | torch.device
CPU = torch.device("cpu")


def resolve_devices(
    device: DeviceLike | Sequence[DeviceLike], local_rank: int | None = None
) -> list[torch.device]:
    """Return the devices that `device` names. `local_rank` picks a worker's own GPU."""
    asked = list(device) if isinstance(device, list | tuple) else [device]
    devices = [_resolve(one, local_rank) for one in asked]
    gpus = [one for one in devices if one.type != "cpu"]
    if len({one.type for one in devices}) != 1 or len(set(gpus)) != len(gpus):
        raise ValueError(
            f"device={device!r} must list devices of one kind, each GPU once, "
            "such as [0, 1] or ['cpu', 'cpu']."
        )
    return devices


def _resolve(device: Any, local_rank: int | None) -> torch.device:
    if device == "auto":
        has_mps = torch.backends.mps.is_available() and local_rank is None
        device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    elif isinstance(device, numbers.Integral) and not isinstance(device, bool):
        device = f"cuda:{device}"
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device={device!r} is not a device. Pass 'auto', 'cpu', 'cuda', 'cuda:1', 'mps', "
            "a GPU's number, or a list of these."
        ) from None
    if parsed.type == "cpu":
        return CPU
    backend: Any = getattr(torch, parsed.type, None)
    count = backend.device_count() if backend is not None and backend.is_available() else 0
    index = parsed.index if parsed.index is not None else local_rank
    if index is None:
        index = backend.current_device() if count > 1 else 0
    if index >= count:
        raise ValueError(
            f"device={device!r} needs {parsed.type} device {index}, but torch finds {count} "
            f"{parsed.type} devices here. Pass device='auto' to use what there is, or device='cpu'."
        )
    return torch.device(parsed.type, index)


def fits_on(device: torch.device, size: int) -> bool:
    """Say whether `size` bytes of data can live on a GPU and leave most of it to the model."""
    return device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] // 8


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor. On CUDA the copy overlaps the work that is already queued."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor.to(device)
    side, main = _copy_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(side):
        moved = tensor.pin_memory().to(device, non_blocking=True)
    main.wait_stream(side)
    # Without this, the allocator could hand the memory to the next copy while a step reads it.
    moved.record_stream(main)
    return moved


def to_float64(tensor: torch.Tensor) -> torch.Tensor:
    """Widen a tensor, on the CPU where the device has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
