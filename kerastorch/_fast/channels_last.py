"""Channels-last convolutions on the CPU, without a change to the module.

Convolutions, pooling and batch norm are faster when the channels of a pixel lie side by side in
memory. But `.view` fails on such a tensor, and dropout draws another mask for it. So a tensor stays
channels-last only while it passes through functions known not to care. Before any other function
sees it, and before it outlives the forward pass, that very tensor gets the standard layout back.

What happens depends on the module and the shapes alone, never on timing or on earlier batches, so
results repeat exactly.
"""

import functools
import inspect
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kerastorch._base.layers import parts_of
from kerastorch._fast import torch_private

Result = TypeVar("Result")


def _functions(names: str) -> set[Any]:
    spellings = [spelling for name in names.split() for spelling in (name, f"{name}_")]
    owners = (torch, F, Tensor)
    return {getattr(owner, name) for owner in owners for name in spellings if hasattr(owner, name)}


# These give the same values for any layout, and never a view of their input.
_INDIFFERENT = _functions(
    "relu relu6 leaky_relu elu selu gelu silu mish hardtanh hardswish hardsigmoid sigmoid tanh "
    "add sub mul div __iadd__ __imul__ __radd__ __rmul__ cat batch_norm dropout2d "
    "max_pool2d avg_pool2d adaptive_avg_pool2d"
)
_QUESTIONS = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
_GRADIENT_READERS = {Tensor.register_hook, Tensor.retain_grad}
_KNOWN_PACKAGES = {"torch", "torchvision", "numpy", "kerastorch", *sys.stdlib_module_names}
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


def with_channels_last(module: nn.Module, forward: Callable[..., Result]) -> Callable[..., Result]:
    """Return `forward`, which calls `module`, sped up by channels-last if that suits the module."""
    convolutions = [part for part in parts_of(module) if isinstance(part, nn.Conv2d)]
    if not convolutions or not torch.backends.mkldnn.is_available() or _hides_calls(module):
        return forward
    if not (all(one.is_cpu for one in module.parameters()) and torch_private.sees_autograd()):
        return forward

    def call(*args: Any) -> Result:
        if torch.compiler.is_compiling():  # Compiled code has its own way to do this.
            return forward(*args)
        with _ChannelsLast():
            return forward(*args)

    return call


class _ChannelsLast(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By id: the tensors that are channels-last because of us, for as long as anyone has them.
        self._ours: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._active = True

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._stop()

    def __torch_function__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._active and (func in _GRADIENT_READERS or not torch_private.autograd_is_plain()):
            self._stop()  # The user's code is going to see gradients, where we cannot follow.
        if not self._active or func in _QUESTIONS or not (self._ours or func is torch.conv2d):
            return func(*args, **kwargs)

        tensors = list(_tensors([*args, *kwargs.values()]))
        ours = [tensor for tensor in tensors if id(tensor) in self._ours]
        starts = func is torch.conv2d and len(args) > 1 and _may_start(args[0], args[1])
        stride = args[3] if len(args) > 3 else kwargs.get("stride", 1)
        starts = starts and suits_channels_last(args[0], args[1], stride)
        if (
            not (starts or (ours and func in _INDIFFERENT))
            or "out" in kwargs
            or not all(id(tensor) in self._ours or _is_standard(tensor) for tensor in tensors)
        ):
            for tensor in ours:
                self._restore(tensor)
            return func(*args, **kwargs)

        if starts:
            args = (as_channels_last(args[0]), *args[1:])
        with torch_private.saving_aliases():
            result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            # An in-place function returns its input, which may be a view that is not ours.
            if tensor.ndim >= 4 and not any(tensor is given for given in tensors):
                self._ours[id(tensor)] = tensor
        return result

    def _restore(self, tensor: Tensor) -> None:
        if self._ours.pop(id(tensor), None) is not None and not _is_standard(tensor):
            # Setting .data keeps the tensor's identity and its place in the autograd graph.
            tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)

    def _stop(self) -> None:
        self._active = False
        for tensor in list(self._ours.values()):
            self._restore(tensor)


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _is_standard(tensor: Tensor) -> bool:
    """Say whether this is an ordinary tensor, which nobody has given a layout on purpose."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    if tensor.is_nested or torch.func.debug_unwrap(tensor) is not tensor:  # As under a vmap.
        return False
    return has_standard_strides(tensor)


def has_standard_strides(tensor: Tensor) -> bool:
    # With one channel or one pixel, a tensor is contiguous either way, but torch tells them apart.
    return tensor.is_contiguous() and (
        tensor.ndim != 4
        or tensor.stride()[1:] == (tensor.size(2) * tensor.size(3), tensor.size(3), 1)
    )


def as_channels_last(images: Tensor) -> Tensor:
    if images.size(1) == 1:  # The memory is the same either way, so a view will do.
        return images.squeeze(1).unsqueeze(3).permute(0, 3, 1, 2)
    return images.to(memory_format=torch.channels_last)


def _may_start(images: Tensor, weight: Tensor) -> bool:
    if images.is_nested or images.ndim != 4 or not images.is_cpu or images.dtype != torch.float32:
        return False
    return not torch_private.has_gradient_hooks(weight)


def suits_channels_last(images: Tensor, weight: Tensor, stride: Any) -> bool:
    """Say whether it is safe, and saves more on the images than reordering the weight costs."""
    if is_narrow(weight) and max(stride if isinstance(stride, tuple | list) else [stride]) > 1:
        return False
    return images.numel() // max(images.size(1), 1) * weight.size(0) >= weight.numel()


def is_narrow(weight: Tensor) -> bool:
    """With fewer channels than a vector holds, oneDNN's strided 1x1 kernel corrupts the heap."""
    return weight.shape[2:] == (1, 1) and weight.size(1) < 16


def _hides_calls(module: nn.Module) -> bool:
    """Say whether a tensor may reach scripted, compiled or native code, unseen by the mode.

    The rule goes by files. Such code must not be among a layer's attributes, nor among the names
    at the top of a file that defines a layer, nor of the user's own files that these import from.
    """
    parts = list(module.modules())
    values = [*parts, *(one for part in parts for one in vars(part).values() if callable(one))]
    layers, files = len(values), set()
    for index, value in enumerate(values):  # The list grows as files are found.
        value = value.func if isinstance(value, functools.partial) else value
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            return True
        if torch_private.is_compiled(value):
            return True
        for name in _homes(value):
            if name in files or name.partition(".")[0] in _KNOWN_PACKAGES:
                continue
            file = sys.modules.get(name)
            path = getattr(file, "__file__", None) or ""
            if isinstance(value, types.BuiltinFunctionType) or path.endswith((".so", ".pyd")):
                return True
            if file is not None and (index < layers or not path.startswith(_INSTALLED)):
                files.add(name)
                values += vars(file).values()
    return False


def _homes(value: Any) -> list[str]:
    """Return the names of the Python modules that hold a value's code."""
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if inspect.isroutine(value):
        return [getattr(value, "__module__", None) or "builtins"]
    kind = value if isinstance(value, type) else type(value)
    return [base.__module__ for base in kind.__mro__ if "forward" in vars(base)]
