"""Every use of a torch name that is not public, so that a new torch can break only this file.

Each function here either works without its private name, more slowly, or raises, and its caller
then takes a path that needs nothing private.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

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
