"""Autocast, loss scaling, and float32 weights for a module that came in half precision."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.layers import BATCH_NORMS
from kerastorch._base.messages import check_choice, warn
from kerastorch._devices import shards
from kerastorch._devices.device import capabilities
from kerastorch.exceptions import PerformanceWarning

HALF = (torch.float16, torch.bfloat16)
_DTYPES = {
    "float32": None,
    "mixed_bfloat16": torch.bfloat16,
    "mixed_float16": torch.float16,
    "bfloat16": None,
}
_NOTHING = nullcontext()
_NORMS = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_GIVE_HALF = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_NORMS)  # Under autocast.
# On a layer that was widened while others were not. It goes wherever the module does, into files
# and other models, which tells this mix from one that a module casts for itself, as peft's do.
_WIDENED = "_widened_by_kerastorch"


class PrecisionPolicy:
    """What `compile(precision=...)` means for one module on one device."""

    def __init__(self, asked: str, device: torch.device, module: nn.Module) -> None:
        check_choice("precision", asked, [*_DTYPES, "mixed"])
        self.device_type, able = device.type, capabilities(device)
        self._asked = able.mixed_dtype if asked == "mixed" else _DTYPES[asked]
        # An update smaller than a 256th of a bfloat16 weight is rounded away, and in float16
        # Adam's epsilon is 0.
        self.too_narrow = (torch.float16,) if asked == "bfloat16" else HALF
        if self._asked is not None:
            _widen_other_norms(module, self._asked)
        self.follow(module)
        if asked == "bfloat16" and all(p.dtype is not torch.bfloat16 for p in module.parameters()):
            raise ValueError(
                "precision='bfloat16' trains bfloat16 weights as they are, but the module has "
                "none. Pass precision='mixed_bfloat16', or call module.bfloat16() first."
            )
        if asked == "mixed_bfloat16" and not able.fast_bfloat16:
            warn(
                f"precision='mixed_bfloat16' is emulated on {device}, which shows no bfloat16 "
                "instructions, and is likely several times slower than float32. "
                "precision='mixed' picks what is fast on each device.",
                PerformanceWarning,
            )

    def follow(self, module: nn.Module) -> None:
        """Autocast as asked, or else as a module that has been partly widened needs."""
        self.dtype = self._asked or autocast_needed_by(module)

    def widen(self, module: nn.Module, parameters: Iterable[Tensor], in_pass: bool) -> None:
        """Make these half-precision parameters float32 in place, and keep the module running.

        `in_pass` says that batches have been set up for the dtype that the module had.
        """
        chosen = {id(parameter): parameter for parameter in parameters}
        dtype = next(iter(chosen.values())).dtype
        if any(map(shards.is_shard, chosen.values())):
            raise ValueError(
                f"The module was sharded with {dtype} weights, in which small updates are lost. "
                "Call module.float() before you shard it. Or, to train bfloat16 weights as they "
                "are, pass precision='bfloat16' to compile()."
            )
        _widen(module, chosen)
        self.follow(module)
        if in_pass:
            self.dtype = self.dtype or dtype

    def autocast(self, caches: bool = False) -> AbstractContextManager[Any]:
        """With `caches`, each weight is cast once, so the block must not change any."""
        if self.dtype is None:
            return _NOTHING
        return torch.autocast(self.device_type, self.dtype, cache_enabled=caches)

    def full(self) -> AbstractContextManager[Any]:
        """Leave autocast, for losses, metrics and updates."""
        return _NOTHING if self.dtype is None else torch.autocast(self.device_type, enabled=False)

    def new_scaler(self) -> torch.amp.GradScaler | None:
        if self.dtype is not torch.float16:
            return None
        # Torch's first scale overflows a few times, which one who asked for none would not expect.
        return torch.amp.GradScaler(self.device_type, 2.0 ** (16 if self._asked else 8))


def autocast_needed_by(module: nn.Module) -> torch.dtype | None:
    """Return the dtype of the frozen rest, if training has widened only a part of `module`."""
    if not any(_WIDENED in vars(layer) for layer in module.modules()):
        return None
    return next((p.dtype for p in module.parameters() if p.dtype in HALF), None)


def _widen_other_norms(module: nn.Module, dtype: torch.dtype) -> None:
    """A norm layer in one half-precision type refuses the other, which autocast would give it."""
    norms = [layer for layer in module.modules() if isinstance(layer, _NORMS)]
    tensors = [one for layer in norms for one in (*layer.parameters(), *layer.buffers())]
    other = [one for one in tensors if one.dtype in HALF and one.dtype is not dtype]
    if other and not any(map(shards.is_shard, other)):
        _widen(module, {id(one): one for one in other})


def _widen(module: nn.Module, chosen: dict[int, Tensor]) -> None:
    def size(parameters: Iterable[Tensor]) -> int:
        return sum(0 if is_lazy(parameter) else parameter.numel() for parameter in parameters)

    def direct(layer: nn.Module) -> list[Tensor]:
        return [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]

    rest = [p for p in module.parameters() if p.dtype in HALF and id(p) not in chosen]
    layers, tensors = list(module.modules()), list(chosen.values())
    if 10 * size(rest) <= size(tensors):  # Such as a fixed table of positions. It is no burden.
        tensors = [*module.parameters(), *module.buffers()]
    else:
        widened = [
            layer for layer in layers if not chosen.keys().isdisjoint(map(id, direct(layer)))
        ]
        # Norm layers are not autocast on every device. They take half inputs with float32
        # weights, but not the reverse, which an embedding in float32 would give them.
        passes_float32 = not all(isinstance(layer, _GIVE_HALF) for layer in widened)
        for layer in layers if passes_float32 else widened:
            tensors += direct(layer) if isinstance(layer, _NORMS) else ()
        for layer in widened:
            vars(layer)[_WIDENED] = True
    to_float32(tensors)
    for layer in layers:
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()


def to_float32(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype in HALF:
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.float()  # An optimizer may hold this very object.
            tensor.grad = None if gradient is None else gradient.float()


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
