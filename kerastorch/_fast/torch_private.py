"""The private torch APIs that the shortcuts use, so that a new torch breaks only these.

Each name is tried once, on a tiny case whose answer is known, since one that has changed its
meaning raises nothing. If it fails, its function or that one's caller takes the public path.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_OPTIMIZER_GLOBALS = Optimizer.__init__.__globals__
TRIALS: list[Any] = []


def trial(function: Callable[[], object]) -> Callable[[], bool]:
    """Make a function that says whether `function` gives a true value. It runs at most once."""

    @functools.cache
    def passes() -> bool:
        try:
            with torch.inference_mode(False), torch.enable_grad():
                return bool(function())
        except Exception:
            return False

    TRIALS.append(passes)
    return passes


def _leaf() -> Tensor:
    return torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=True)


def _guards(*tensors: Tensor) -> Any:
    return torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )


@trial
def _guards_work() -> bool:
    one = _leaf().detach()
    check, others = _guards(one).check, [one.T, one[:1], one.double(), one.to("meta"), _leaf()]
    return check(one.clone()) and not any(map(check, others))


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return `check(*others)`: do they have the types, shapes, strides and devices of `tensors`?

    The check may also say no for a reason of its own, such as a change of autograd mode.
    """
    if _guards_work():
        with contextlib.suppress(TypeError):
            count, guards = len(tensors), _guards(*tensors)
            return lambda *others: len(others) == count and guards.check(*others)
    expected = [_layout(tensor) for tensor in tensors]
    return lambda *others: [_layout(other) for other in others] == expected


def _layout(tensor: Any) -> object:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return None
    facts = (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.requires_grad)
    return type(tensor), facts


def _has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_GLOBALS["_global_optimizer_pre_hooks"]
        or _OPTIMIZER_GLOBALS["_global_optimizer_post_hooks"]
    )


def _ignore(*_: Any) -> None:
    pass


def _sees_each(registers: Iterable[Callable[..., Any]], look: Callable[[], object]) -> bool:
    """Say whether `look` notices a hook that is added in each of these public ways."""
    for register in registers:
        with register(_ignore):
            if not look():
                return False
    return True


@trial
def _sees_step_hooks() -> bool:
    one = new_optimizer(torch.optim.SGD, [_leaf()])
    own = one.register_step_pre_hook, one.register_step_post_hook
    shared = register_optimizer_step_pre_hook, register_optimizer_step_post_hook
    return _sees_each([*own, *shared], lambda: _has_step_hooks(one))


@trial
def _sees_global_hooks() -> bool:
    layers = torch.nn.modules.module
    # Not the backward hooks: to add one forbids the other kind for good.
    registers = layers.register_module_forward_pre_hook, layers.register_module_forward_hook
    return _sees_each(registers, layers._has_any_global_hook)


def why_global_hooks() -> str | None:
    """Say why every module may have a hook. Dynamo does not notice when one is added."""
    if not _sees_global_hooks():
        return "this release of torch does not tell us of hooks on all modules."
    has_any = torch.nn.modules.module._has_any_global_hook()
    return "a hook is registered for all modules." if has_any else None


def step_is_plain(optimizer: Optimizer) -> bool:
    """Say whether `optimizer.step()` runs no hook and no replacement, only the update."""
    if not _sees_step_hooks() or _has_step_hooks(optimizer):
        return False
    replacement = optimizer.__dict__.get("step")
    # A scheduler wraps the step to note that it ran. functools.wraps copies that mark to a
    # further wrapper, so the code is what tells them apart.
    return replacement is None or (
        getattr(replacement, "__globals__", None) is vars(torch.optim.lr_scheduler)
        and getattr(replacement, "__wrapped__", None) is type(optimizer).step
    )


def new_optimizer(kind: Callable[..., Optimizer], parameters: Any, **options: Any) -> Optimizer:
    """Return `kind(parameters, **options)`, if possible without importing the compiler.

    That import takes seconds, and a decorator on `add_param_group` is all that asks for it.
    """
    groups = [one if isinstance(one, dict) else {"params": [one]} for one in parameters]
    on_cpu = all(parameter.is_cpu for group in groups for parameter in group["params"])
    is_known = kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
    if on_cpu and is_known and _builds_undecorated():
        return _undecorated(kind, parameters, **options)
    return kind(parameters, **options)


def _undecorated(kind: Any, parameters: Any, **options: Any) -> Optimizer:
    optimizer: Any = object.__new__(kind)
    optimizer.add_param_group = functools.partial(Optimizer.add_param_group.__wrapped__, optimizer)  # type: ignore[attr-defined]
    optimizer.__init__(parameters, **options)
    del optimizer.add_param_group
    return optimizer  # type: ignore[no-any-return]


@trial
def _builds_undecorated() -> bool:
    (group,) = _undecorated(torch.optim.SGD, [weight := _leaf()], lr=0.5).param_groups
    return group["params"][0] is weight and group["lr"] == 0.5


def make_adam_state(optimizer: Any, group: dict[str, Any]) -> None:
    """Make the state that Adam's first `step` would, unless torch has changed how it does that."""
    with contextlib.suppress(AttributeError, TypeError):
        optimizer._init_group(group, [], [], [], [], [], [])


def fused_kernel(name: str) -> Callable[..., None]:
    """Return the kernel behind `fused=True` for "adam", "adamw" or "sgd". The caller tries it."""
    return getattr(torch, f"_fused_{name}_")  # type: ignore[no-any-return]


def _run_backward(loss: Tensor, retain_graph: bool) -> None:
    run = torch.autograd.Variable._execution_engine.run_backward
    run((loss,), (torch.ones_like(loss),), retain_graph, False, (), True, True)


@trial
def _backward_works() -> bool:
    weight = _leaf()
    loss = (weight * weight).sum()
    _run_backward(loss, True)
    _run_backward(loss, False)
    return weight.grad is not None and weight.grad.grad_fn is None and bool(weight.grad.eq(4).all())


def backward(loss: Tensor, retain_graph: bool) -> bool:
    """Do `loss.backward()` for one plain number and return True, or leave it to the caller."""
    is_plain = type(loss) is Tensor and not torch.overrides.has_torch_function_unary(loss)
    if not (is_plain and loss.is_floating_point() and _backward_works()):
        return False
    _run_backward(loss, retain_graph)
    return True


def _gradient_hooks(tensor: Any) -> object:
    return tensor._backward_hooks or tensor._post_accumulate_grad_hooks


@trial
def _sees_gradient_hooks() -> bool:
    weight = _leaf()
    registers = weight.register_hook, weight.register_post_accumulate_grad_hook
    return _sees_each(registers, lambda: _gradient_hooks(weight))


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Say whether a hook waits for this tensor's gradient. If there is no telling, say yes."""
    return not _sees_gradient_hooks() or bool(_gradient_hooks(tensor))


def is_compiled(value: object) -> bool:
    """Say whether a module or function has been through `torch.compile`."""
    attributes = vars(value) if isinstance(value, torch.nn.Module | types.FunctionType) else {}
    marks = ("_compiled_call_impl", "_torchdynamo_orig_callable", "dynamo_ctx")
    return any(attributes.get(mark) is not None for mark in marks)


def autograd_is_plain() -> bool:
    """Say that no `autograd.Function`, `torch.func` transform or hook on saved tensors is at work.

    Only if `sees_autograd`, which `saving_aliases` needs too.
    """
    # Unlike no_grad, a custom function also switches forward-mode differentiation off.
    return (
        (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        and torch._C._functorch.maybe_current_level() is None
        and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
    )


@trial
def sees_autograd() -> bool:
    seen, changed = [], _leaf().detach()

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor) -> Tensor:
            seen.append(autograd_is_plain())
            return x.clone()

    Custom.apply(_leaf())
    with saving_aliases():
        seen.append(autograd_is_plain())
    return seen == [False, False] and changed._version != changed.add_(1)._version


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
