"""The private torch APIs that the shortcuts use, so that a new torch breaks only these.

Each function here either works without its private name, more slowly, or raises, and its caller
then takes a path that needs nothing private.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_OPTIMIZER_GLOBALS = Optimizer.__init__.__globals__
_ENGINE = getattr(torch.autograd.Variable, "_execution_engine", None)
_RUN_BACKWARD = getattr(_ENGINE, "run_backward", None)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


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


def new_optimizer(kind: Callable[..., Optimizer], parameters: Any, **options: Any) -> Optimizer:
    """Return `kind(parameters, **options)`, if possible without importing the compiler.

    That import takes seconds, and a decorator on `add_param_group` is all that asks for it.
    """
    add = getattr(Optimizer.add_param_group, "__wrapped__", None)
    groups = [one if isinstance(one, dict) else {"params": [one]} for one in parameters]
    on_cpu = all(parameter.is_cpu for group in groups for parameter in group["params"])
    if not (add and on_cpu and kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)):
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


def fused_kernel(name: str) -> Callable[..., None] | None:
    """Return the kernel behind `fused=True` for "adam", "adamw" or "sgd", if there is one."""
    return getattr(torch, f"_fused_{name}_", None)


def count_steps(steps: list[Tensor]) -> None:
    """Add 1 to each, on the CPU."""
    # A Python number would be made a tensor anew for each, which takes four times as long.
    torch._foreach_add_(steps, _ONE, alpha=1.0)


def backward(loss: Tensor, retain_graph: bool) -> bool:
    """Do `loss.backward()` for one plain number and return True, or leave it to the caller."""
    is_plain = type(loss) is Tensor and not torch.overrides.has_torch_function_unary(loss)
    if not (_RUN_BACKWARD and is_plain and loss.is_floating_point()):
        return False
    _RUN_BACKWARD((loss,), (torch.ones_like(loss),), retain_graph, False, (), True, True)
    return True


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Say whether a hook waits for this tensor's gradient. If there is no telling, say yes."""
    return bool(
        getattr(tensor, "_backward_hooks", True)
        or getattr(tensor, "_post_accumulate_grad_hooks", True)
    )


def is_compiled(value: object) -> bool:
    """Say whether a module or function has been through `torch.compile`."""
    attributes = vars(value) if isinstance(value, torch.nn.Module | types.FunctionType) else {}
    marks = ("_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx")
    return any(attributes.get(mark) is not None for mark in marks)


def autograd_is_plain() -> bool:
    """Say that no `autograd.Function`, `torch.func` transform or hook on saved tensors is at work.

    If there is no telling, say no.
    """
    try:
        # Unlike no_grad, a custom function also switches forward-mode differentiation off.
        return (
            (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
            and torch._C._functorch.maybe_current_level() is None
            and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
        )
    except (AttributeError, TypeError):
        return False


def saving_aliases(
    see: Callable[[Tensor], object] = id,
) -> torch.autograd.graph.saved_tensors_hooks:
    """Have autograd save a tensor's memory but not the tensor, which can then be seen to die."""

    def pack(tensor: Tensor) -> tuple[Tensor, int]:
        see(alias := tensor.detach())
        return alias, tensor._version

    def unpack(saved: tuple[Tensor, int]) -> Tensor:
        if saved[0]._version != saved[1]:  # With hooks, torch leaves this check to us.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(saved[0].shape)}. Use x = x + y in "
                "place of x += y, and inplace=False in layers."
            )
        return saved[0]

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
