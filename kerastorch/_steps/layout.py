"""Channels-last convolutions on the CPU, without a change to the module.

Convolutions, pooling and batch norm are faster when the channels of a pixel lie side by side in
memory. But `.view` fails on such a tensor, and dropout draws another mask for it. So a tensor stays
channels-last only while it passes through functions known not to care. Before any other function
sees it, and before it outlives the forward pass, that very tensor gets the standard layout back.

What happens depends on the module and the shapes alone, never on timing or on earlier batches, so
results repeat exactly.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from kerastorch import _torch_private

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
_TRANSPARENT_PACKAGES = {"torch", "torchvision", "numpy", "kerastorch", *sys.stdlib_module_names}


def with_channels_last(module: nn.Module, forward: Callable[..., Result]) -> Callable[..., Result]:
    """Return `forward`, which calls `module`, sped up by channels-last if that suits the module."""
    convolutions = [part for part in module.modules() if isinstance(part, nn.Conv2d)]
    if not convolutions or not torch.backends.mkldnn.is_available() or _hides_calls(module):
        return forward
    if not all(parameter.is_cpu for parameter in module.parameters()):
        return forward

    def call(*args: Any, **kwargs: Any) -> Result:
        if torch.compiler.is_compiling():  # The compiler picks layouts itself.
            return forward(*args, **kwargs)
        with _ChannelsLast():
            return forward(*args, **kwargs)

    return call


class _ChannelsLast(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._ours: dict[int, Tensor] = {}  # By id: tensors that are channels-last because of us.
        self._active = True

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self._stop()

    def __torch_function__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._active and (func in _GRADIENT_READERS or _torch_private.inside_custom_function()):
            self._stop()  # The user's code is going to see gradients, where we cannot follow.
        if not self._active or func in _QUESTIONS or not (self._ours or func is torch.conv2d):
            return func(*args, **kwargs)

        self._ours = _torch_private.still_in_use(self._ours)
        tensors = list(_tensors([*args, *kwargs.values()]))
        ours = [tensor for tensor in tensors if id(tensor) in self._ours]
        starts = func is torch.conv2d and len(args) > 1 and _gains(args[0], args[1])
        if (
            not (starts or (ours and func in _INDIFFERENT))
            or "out" in kwargs
            or not all(id(tensor) in self._ours or _is_standard(tensor) for tensor in tensors)
        ):
            for tensor in ours:
                self._restore(tensor)
            return func(*args, **kwargs)

        if starts:
            args = (_channels_last(args[0]), *args[1:])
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
        for tensor in list(_torch_private.still_in_use(self._ours).values()):
            self._restore(tensor)
        self._ours = {}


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
    # With one channel or one pixel, a tensor is contiguous either way, but torch tells them apart.
    return tensor.is_contiguous() and (
        tensor.ndim != 4
        or tensor.stride()[1:] == (tensor.size(2) * tensor.size(3), tensor.size(3), 1)
    )


def _channels_last(images: Tensor) -> Tensor:
    if images.size(1) == 1:  # The memory is the same either way, so a view will do.
        return images.squeeze(1).unsqueeze(3).permute(0, 3, 1, 2)
    return images.to(memory_format=torch.channels_last)


def _gains(images: Tensor, weight: Tensor) -> bool:
    """Say whether channels-last saves more on the images than reordering the weight costs."""
    if images.is_nested or images.ndim != 4 or not images.is_cpu or images.dtype != torch.float32:
        return False
    outputs = images.numel() // max(images.size(1), 1) * weight.size(0)
    return outputs >= weight.numel() and not _torch_private.has_gradient_hooks(weight)


def _hides_calls(module: nn.Module) -> bool:
    """Say whether a tensor may reach scripted, compiled or native code, unseen by the mode.

    This follows the names that the user's classes mention, through their helper functions.
    """
    pending: list[Any] = []
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) or _torch_private.is_compiled(part):
            return True
        pending += [type(part), *filter(callable, vars(part).values())]
    seen = {}
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.jit.ScriptFunction) or _torch_private.is_compiled(value):
            return True
        if isinstance(value, types.MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, functools.partial):
            pending.append(value.func)
        elif isinstance(value, type) and not _is_transparent(value.__module__):
            pending += [*value.__bases__, *vars(value).values()]
        elif isinstance(value, types.FunctionType):
            home = value.__globals__.get("__name__", "")
            if "functorch" in home:  # vmap and its kin wrap their inputs natively.
                return True
            if not _is_transparent(home):
                pending += _mentioned(value)
            pending.append(getattr(value, "__wrapped__", None))
        elif inspect.isroutine(value) and not _is_transparent(getattr(value, "__module__", None)):
            return True
    return False


def _is_transparent(module_name: str | None) -> bool:
    return (module_name or "builtins").partition(".")[0] in _TRANSPARENT_PACKAGES


def _mentioned(function: types.FunctionType) -> list[Any]:
    """Return the globals and closure values that `function` names, and their named attributes."""
    names: set[str] = set()
    codes = [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            values.append(cell.cell_contents)
    packages = [vars(value) for value in values if isinstance(value, types.ModuleType)]
    return values + [package.get(name) for package in packages for name in names]
