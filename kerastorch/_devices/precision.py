"""Autocast and loss scaling."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from kerastorch._base.messages import check_choice, warn
from kerastorch._devices.device import capabilities

_DTYPES = {"float32": None, "mixed_bfloat16": torch.bfloat16, "mixed_float16": torch.float16}
_NOTHING = nullcontext()


class PrecisionPolicy:
    """What `compile(precision=...)` means on one device."""

    def __init__(self, asked: str, device: torch.device) -> None:
        check_choice("precision", asked, [*_DTYPES, "mixed"])
        self.device_type, able = device.type, capabilities(device)
        self.dtype = able.mixed_dtype if asked == "mixed" else _DTYPES[asked]
        if asked == "mixed_bfloat16" and not able.fast_bfloat16:
            warn(
                f"precision='mixed_bfloat16' is emulated on {device}, which shows no bfloat16 "
                "instructions, and is likely several times slower than float32. "
                "precision='mixed' picks what is fast on each device."
            )

    def check_weights(self, module: nn.Module) -> None:
        if self.dtype is not torch.float16:
            return
        for name, parameter in module.named_parameters():
            if parameter.dtype is torch.float16 and parameter.requires_grad:
                raise ValueError(
                    f"Mixed float16 precision needs float32 weights to add small updates to, but "
                    f"{name!r} is float16. Call module.float() first; the maths still runs "
                    "in float16."
                )

    def autocast(self) -> AbstractContextManager[Any]:
        return _NOTHING if self.dtype is None else torch.autocast(self.device_type, self.dtype)

    def full(self) -> AbstractContextManager[Any]:
        """Leave autocast, for losses, metrics and updates."""
        return _NOTHING if self.dtype is None else torch.autocast(self.device_type, enabled=False)

    def new_scaler(self) -> torch.amp.GradScaler | None:
        return torch.amp.GradScaler(self.device_type) if self.dtype is torch.float16 else None


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor
