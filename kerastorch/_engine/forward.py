"""Fitting a batch's inputs to the parameters of `forward`."""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from kerastorch._base.layers import BATCH_NORMS, CONVOLUTIONS
from kerastorch._base.messages import warn
from kerastorch._base.tree import describe, leaves
from kerastorch._data.graphs import declared_signature, entries_for, is_batch_object
from kerastorch._data.samples import is_images, is_records, takes_samples

_NEED_FLOATS = (nn.Linear, *CONVOLUTIONS, *BATCH_NORMS)
_NEED_IDS = (nn.Embedding, nn.EmbeddingBag)
_TOO_SMALL_FOR_IDS = (torch.int8, torch.uint8, torch.int16)


class Forward:
    """Calls a module. `labels` is passed too, where the module computes its own loss."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        # torch.compile's wrapper has one child, and a forward that takes anything.
        inner = dict(module.named_children()).get("_orig_mod", module)
        try:
            self.signature = declared_signature(inner) or inspect.signature(inner.forward)
        except (TypeError, ValueError):  # A traced module shows none.
            self.signature = inspect.signature(lambda *inputs, **keywords: None)
        parameters = self.signature.parameters
        self.names_labels = "labels" in parameters
        self.takes_labels = self.names_labels or any(
            p.kind is p.VAR_KEYWORD for p in parameters.values()
        )
        self.takes_samples = takes_samples(self.signature)
        self._forms: dict[Any, str] = {}

    def __call__(self, x: Any, labels: Any = None) -> Any:
        if labels is None and isinstance(x, torch.Tensor) and None in self._forms:
            return self.module(x)
        inputs, keywords = self.bind(x, labels)
        return self.module(*inputs, **keywords)

    def bind(self, x: Any, labels: Any = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.takes_samples and (is_images(x) or is_records(labels)):
            return ((x,) if labels is None else (x, labels)), {}
        extra = {} if labels is None else {"labels": labels}
        key: Any = None
        if is_batch_object(x) and not self._fits(x, **extra):
            named = entries_for(x, self.signature) | extra
            if self._fits(**named):
                return (), named
        if isinstance(x, Mapping):
            key = tuple(x)
        elif isinstance(x, list | tuple) and not isinstance(x, nn.utils.rnn.PackedSequence):
            key = len(x)
        cached = key if labels is None else (key, "labels")
        if cached not in self._forms:
            self._forms[cached] = self._form(x, key, extra)
        form = self._forms[cached]
        if form == "keywords":
            return (), {**x, **extra}
        return tuple(x) if form == "several" else (x[key[0]] if form == "value" else x,), extra

    def _fits(self, *inputs: Any, **keywords: Any) -> bool:
        try:
            self.signature.bind(*inputs, **keywords)
        except TypeError:
            return False
        return True

    def _form(self, x: Any, key: Any, extra: dict[str, Any]) -> str:
        takes = f"forward takes ({', '.join(self.signature.parameters)})"
        if isinstance(key, tuple):
            if all(isinstance(name, str) for name in key) and self._fits(**{**x, **extra}):
                return "keywords"
            if self._fits(x, **extra) and not set(key) & set(self.signature.parameters):
                return "value" if len(key) == 1 else "whole"
            raise TypeError(
                f"The input is {describe(x)}, but {takes}. Rename the keys to match. "
                "If one of them is the target, name it: y='label'."
            )
        if self._fits(*(x if isinstance(key, int) else [x]), **extra):
            return "several" if isinstance(key, int) else "whole"
        if key is None:
            raise TypeError(
                f"The input is {describe(x)}, but {takes}. Pass several inputs as a tuple, "
                "x=(a, b), or as batches of ((a, b), y)."
            )
        raise TypeError(
            f"The input is {describe(x)}, which means {key} inputs, but {takes}. If they are one "
            "input's samples, join them with numpy.stack. If forward takes the list itself, wrap "
            "it: x=(inputs,). If they are inputs and targets, pass them apart: fit(x, y)."
        )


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
                "train better on small values: if these are pixels, pass x / 255."
            )
        return x.to(next(layer.parameters(), torch.empty(0)).dtype), *inputs[1:]


def _float_layers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, _NEED_FLOATS):
        yield module
    # A hook inside this layer would turn its fast path off.
    if not isinstance(module, nn.TransformerEncoderLayer):
        for child in module.children():
            yield from _float_layers(child)
