"""Which device a model runs on, and what that kind of device can do."""

import numbers
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
import torch.distributed as dist

DeviceLike = str | int | torch.device
CPU = torch.device("cpu")


def resolve_devices(
    device: DeviceLike | Sequence[DeviceLike], local_rank: int | None = None
) -> list[torch.device]:
    """Return the devices that `device` names. A worker, which has a `local_rank`, gets its own."""
    asked = list(device) if isinstance(device, list | tuple) else [device]
    devices = [_resolve(one, local_rank) for one in asked]
    gpus = [one for one in devices if one.type != "cpu"]
    if len({one.type for one in devices}) != 1 or len(set(gpus)) != len(gpus):
        raise ValueError(
            f"device={device!r} must list devices of one kind, each GPU once, "
            "such as [0, 1] or ['cpu', 'cpu']."
        )
    return devices if local_rank is None else [devices[local_rank % len(devices)]]


def _resolve(device: Any, local_rank: int | None) -> torch.device:
    if device == "auto":
        found = torch.accelerator.current_accelerator(check_available=True) or CPU
        usable = local_rank is None or Capabilities(found).worker_backend is not None
        device = found.type if usable else "cpu"
    elif isinstance(device, numbers.Integral) and not isinstance(device, bool):
        device = (
            f"{(torch.accelerator.current_accelerator() or torch.device('cuda')).type}:{device}"
        )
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


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Pinning and streams act on the current device, and would take memory for a context there."""
    guard: Any = getattr(torch.get_device_module(device), "device", nullcontext)
    return guard(device)  # type: ignore[no-any-return]


def _works(trial: Callable[[], object]) -> bool:
    try:
        trial()
    except (RuntimeError, TypeError):
        return False
    return True


@dataclass(frozen=True)
class Capabilities:
    """What a device can do. Each fact is found out when first asked for, mostly by trying."""

    device: torch.device

    @cached_property
    def float64(self) -> bool:
        return _works(lambda: torch.ones(1, dtype=torch.float64, device=self.device) * 2)

    @cached_property
    def fused_adam(self) -> bool:
        @torch.inference_mode(False)
        def step() -> None:
            weight = torch.zeros(1, dtype=torch.float32, device=self.device)
            weight.grad = torch.zeros_like(weight)
            torch.optim.Adam([weight], fused=True).step()

        # MPS has such a kernel, but until it has been run there, Macs get torch's default.
        return self.device.type == "cpu" or (self.device.type != "mps" and _works(step))

    @cached_property
    def pinning(self) -> bool:
        """Whether a copy from pinned memory may run on after the call has returned.

        From any other memory that is unsafe: MPS reads it later, when it may have been freed.
        """
        if self.device.type in ("cpu", "mps"):
            return False
        with as_current(self.device):
            return _works(lambda: torch.zeros(1, device=CPU).pin_memory())

    @cached_property
    def streams(self) -> bool:
        backend = torch.get_device_module(self.device)
        needed = ("Stream", "stream", "current_stream")
        return self.pinning and all(hasattr(backend, name) for name in needed)

    @cached_property
    def fast_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.get_device_capability(self.device)[0] >= 8
        if self.device.type != "cpu":
            ask: Any = getattr(torch.get_device_module(self.device), "is_bf16_supported", None)
            try:  # Unless told not to, XPU counts emulation and so always says yes.
                return ask is None or bool(ask(including_emulation=False))
            except TypeError:
                return bool(ask())
        try:
            with open("/proc/cpuinfo") as info:
                features = next(line for line in info if line.startswith(("flags", "Features")))
        except (OSError, StopIteration):
            return False
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(features.split())

    @cached_property
    def mixed_dtype(self) -> torch.dtype | None:
        """What `precision="mixed"` computes in, or `None` where float32 is as fast."""
        kind = self.device.type
        if self.fast_bfloat16 and kind != "mps":  # Older Macs only emulate it.
            return torch.bfloat16
        old_gpu = kind == "cuda" and torch.cuda.get_device_capability(self.device)[0] < 7
        can_scale = kind == "mps" or self.float64  # GradScaler inverts its scale in float64.
        return torch.float16 if kind != "cpu" and can_scale and not old_gpu else None

    @cached_property
    def worker_backend(self) -> str | None:
        """What workers talk over. Each has gloo too, for a model that is moved to the CPU."""
        kind = self.device.type
        own = dist.Backend.default_device_backend_map.get(kind) if dist.is_available() else None
        if own and own != "gloo" and dist.is_backend_available(own):
            return f"cpu:gloo,{kind}:{own}"
        return "gloo" if own and kind in ("cpu", "cuda") else None  # Windows has no NCCL.

    def has_room_for(self, size: int) -> bool:
        """Say whether `size` bytes of data can stay on an accelerator and leave it room."""
        try:
            free: int = torch.get_device_module(self.device).mem_get_info(self.device)[0]
        except (AttributeError, RuntimeError):  # MPS has no such call, and some XPUs refuse it.
            return False
        return size <= free // 8


@cache
def capabilities(device: torch.device | str) -> Capabilities:
    """Find out what a device supports. Each fact is determined when you first read it.

    Args:
        device: A `torch.device` such as `model.device`, or a name such as `"cuda:0"`.

    Returns:
        An object with these attributes.

        - `float64`: Whether the device computes in float64. If not, as on MPS, data and buffers
          become float32, and float64 parameters are an error.
        - `fused_adam`: Whether Adam and AdamW use their fused kernel.
        - `pinning`: Whether batches are copied to it through pinned memory.
        - `streams`: Whether those copies run on a second stream.
        - `fast_bfloat16`: Whether bfloat16 is supported in hardware, rather than emulated.
        - `mixed_dtype`: The dtype that `precision="mixed"` uses, or `None` for float32.
        - `worker_backend`: The `torch.distributed` backend for several workers, or `None`.

    Example:
        >>> import kerastorch as kt
        >>> kt.device_capabilities("cpu").float64
        True
    """
    return Capabilities(torch.device(device))
