"""Integer inputs, cast at the layers that need another type."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from kerastorch._base.layers import BATCH_NORMS, CONVOLUTIONS
from kerastorch._base.messages import warn
from kerastorch._base.tree import leaves
from kerastorch.exceptions import AdviceWarning

_NEED_FLOATS = (nn.Linear, *CONVOLUTIONS, *BATCH_NORMS)
_NEED_IDS = (nn.Embedding, nn.EmbeddingBag)
_TOO_SMALL_FOR_IDS = (torch.int8, torch.uint8, torch.int16)


class IntegerCasts:
    """Makes floats of integer inputs as they enter a layer that needs floats, and widens ids.

    Casting the batch instead would break an Embedding. The hooks are there only during a step,
    and only on the layers that the first batch showed to need them.
    """

    def __init__(self, module: nn.Module, x: Any, warned: set[str]) -> None:
        self.layers: list[nn.Module] = []
        self._needed: dict[nn.Module, None] = {}
        self._warned, self._thread = warned, 0
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return
        dtypes = {leaf.dtype for leaf in leaves(x) if torch.is_tensor(leaf)}
        if not all(dtype.is_floating_point for dtype in dtypes):
            self.layers = list(_float_layers(module))
        if dtypes.intersection(_TOO_SMALL_FOR_IDS):
            self.layers += [part for part in module.modules() if isinstance(part, _NEED_IDS)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        handles = [layer.register_forward_pre_hook(self._cast) for layer in self.layers]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        self.layers = list(self._needed)

    def _cast(self, layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        x = inputs[0] if inputs else None
        if not isinstance(x, torch.Tensor) or x.is_floating_point() or x.is_complex():
            return None
        if threading.get_ident() != self._thread:  # It has hooks of its own, which must see this.
            return None
        if isinstance(layer, _NEED_IDS) and x.dtype not in _TOO_SMALL_FOR_IDS:
            return None
        self._needed[layer] = None
        if isinstance(layer, _NEED_IDS):
            return x.long(), *inputs[1:]
        if x.dtype is torch.uint8 and "uint8" not in self._warned:
            self._warned.add("uint8")
            warn(
                f"uint8 input goes into a {type(layer).__name__} as it is, from 0 to 255. Networks "
                "train better on small values: if these are pixels, pass x / 255.",
                AdviceWarning,
            )
        return x.to(next(layer.parameters(), torch.empty(0)).dtype), *inputs[1:]


def _float_layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _NEED_FLOATS):
        yield module
    # A hook inside this layer would turn its fast path off.
    if not isinstance(module, nn.TransformerEncoderLayer):
        for child in module.children():
            yield from _float_layers(child)
