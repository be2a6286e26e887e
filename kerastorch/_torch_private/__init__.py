"""The private torch APIs that training and prediction use, so that a new torch breaks only these.

Each function here either works without its private name, more slowly, or raises, and its caller
then takes a path that needs nothing private.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import has_torch_function

_OPTIMIZER_GLOBALS = Optimizer.__init__.__globals__


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return `check(*others)`: do they have the types, shapes, strides and devices of `tensors`?

    The check may also say no for a reason of its own, such as a change of autograd mode.
    """
    count = len(tensors)
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
    except (AttributeError, TypeError):
        expected = [_layout(tensor) for tensor in tensors]
        return lambda *others: [_layout(other) for other in others] == expected
    return lambda *others: len(others) == count and guards.check(*others)


def _layout(tensor: Any) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return None
    facts = (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)
    return type(tensor), facts


def submodules(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Return what `module.modules()` yields, in another order and without building names."""
    found, seen = [module], {id(None), id(module)}
    try:
        for part in found:
            for child in part._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)  # type: ignore[arg-type]
    except AttributeError:
        return list(module.modules())
    return found


def first_parameter(module: torch.nn.Module) -> Tensor | None:
    """Return the first of `module.parameters()`, without building names."""
    part: Any = module
    with contextlib.suppress(AttributeError, StopIteration):
        for _ in range(8):  # It is nearly always down the first children.
            if part._parameters:
                if (first := next(iter(part._parameters.values()))) is not None:
                    return first  # type: ignore[no-any-return]
                break
            part = next(iter(part._modules.values()))
    return next(module.parameters(), None)


def step_is_plain(optimizer: Optimizer) -> bool:
    """Say whether `optimizer.step()` runs no hook and no replacement, only the update."""
    try:
        if (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _OPTIMIZER_GLOBALS["_global_optimizer_pre_hooks"]
            or _OPTIMIZER_GLOBALS["_global_optimizer_post_hooks"]
        ):
            return False
    except (AttributeError, KeyError):
        return False
    replacement = optimizer.__dict__.get("step")
    # A scheduler wraps the step to note that it ran. functools.wraps copies that mark to a
    # further wrapper, so the code is what tells them apart.
    return replacement is None or (
        getattr(replacement, "__globals__", None) is vars(torch.optim.lr_scheduler)
        and replacement.__wrapped__ is type(optimizer).step
    )


def new_optimizer(kind: Callable[..., Optimizer], parameters: Any, **options: Any) -> Optimizer:
    """Return `kind(parameters, **options)`, if possible without importing the compiler.

    That import takes seconds, and a decorator on `add_param_group` is all that asks for it.
    """
    add = getattr(Optimizer.add_param_group, "__wrapped__", None)
    if add is None or kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        return kind(parameters, **options)
    optimizer: Any = object.__new__(kind)
    optimizer.add_param_group = functools.partial(add, optimizer)
    optimizer.__init__(parameters, **options)
    del optimizer.add_param_group
    return optimizer  # type: ignore[no-any-return]


def make_adam_state(optimizer: Any, group: dict[str, Any]) -> None:
    """Make the state that Adam's first `step` would, unless torch has changed how it does that."""
    with contextlib.suppress(AttributeError, TypeError):
        optimizer._init_group(group, [], [], [], [], [], [])


def backward(loss: Tensor, retain_graph: bool, inputs: Sequence[Tensor] | None) -> None:
    """Do `torch.autograd.backward`, without the checks that cost a small network 5% of its step."""
    run = getattr(torch.autograd.graph, "_engine_run_backward", None)
    if (
        run is None
        or inputs is not None
        or loss.ndim
        or loss.is_complex()
        or has_torch_function((loss,))
    ):
        torch.autograd.backward(loss, retain_graph=retain_graph, inputs=inputs)
    else:
        one = torch.ones_like(loss)
        run((loss,), (one,), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True)


def has_live_workers(loader: object) -> bool:
    """Say whether a `DataLoader` keeps worker processes from an earlier pass."""
    return getattr(loader, "_iterator", None) is not None


def note_step(optimizer: Optimizer) -> None:
    """Tell torch's schedulers that the optimizer has stepped, or they warn that it has not."""
    optimizer.__dict__["_opt_called"] = True


def leave_unscaling_to_scaler(optimizer: Optimizer) -> None:
    """Stop a `GradScaler` from handing its scale to an optimizer that is no longer fused."""
    optimizer.__dict__.pop("_step_supports_amp_scaling", None)


def fused_kernel(name: str) -> Callable[..., None] | None:
    """Return the kernel behind `fused=True` for "adam", "adamw" or "sgd", if there is one."""
    return getattr(torch, f"_fused_{name}_", None)


def add_to_each(tensors: list[Tensor], amount: Tensor) -> None:
    """Add `amount` to each of `tensors`, in place."""
    if hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(tensors, amount, alpha=1.0)
    else:
        for tensor in tensors:
            tensor.add_(amount)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Say whether a hook waits for this tensor's gradient. If there is no telling, say yes."""
    return bool(
        getattr(tensor, "_backward_hooks", True)
        or getattr(tensor, "_post_accumulate_grad_hooks", True)
    )


def inside_custom_function() -> bool:
    """Say whether the `forward` of an `autograd.Function` is running. If in doubt, say yes."""
    if torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    # Unlike no_grad, a custom function also switches forward-mode differentiation off.
    return not getattr(torch._C, "_is_fwd_grad_enabled", bool)()


def still_in_use(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """Return the entries that Python code holds elsewhere too, not counting autograd's hold."""
    holders = getattr(Tensor, "_use_count", None)
    if holders is None:
        return tensors
    alone, saved = _reference_counts()
    return {
        key: tensors[key]
        for key in tensors
        if sys.getrefcount(tensors[key]) > (saved if holders(tensors[key]) > 1 else alone)
    }


@functools.cache
def _reference_counts() -> tuple[int, int]:
    """Measure the count of a tensor that only a dict holds, and of one that C++ holds too."""
    with torch.inference_mode(False):
        tensors = {0: torch.empty(1, device="cpu"), 1: torch.empty(1, device="cpu")}
        holder = torch.empty(1, device="cpu")
        holder.grad = tensors[1]
    return sys.getrefcount(tensors[0]), sys.getrefcount(tensors[1])


def is_compiled(value: object) -> bool:
    """Say whether a module or function has been through `torch.compile`."""
    attributes = vars(value) if isinstance(value, torch.nn.Module | types.FunctionType) else {}
    marks = ("_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx")
    return any(attributes.get(mark) is not None for mark in marks)


def was_written_to(tensor: Tensor) -> bool:
    """Say whether a fresh tensor has since been changed in place. If in doubt, say yes."""
    return tensor.is_inference() or getattr(tensor, "_version", 1) > 0
