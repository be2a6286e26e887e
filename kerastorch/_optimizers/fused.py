"""Fused optimizer kernels: when to use them, and how to keep them right.

A fused kernel walks the memory of a parameter, its gradient and its state side by side, and on
the CPU it checks nothing. If their strides differ, it pairs the wrong elements without a word.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import SGD, Adam, AdamW, Optimizer

from kerastorch import _torch_private
from kerastorch._strides import is_dense

Group = dict[str, Any]

_DEVICES = ("cpu", "cuda")
# In half precision the fused kernels round differently enough to notice.
_DTYPES = (torch.float32, torch.float64)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def fused_options(
    optimizer_class: object, parameters: Iterable[Tensor], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `{"fused": True}` if the optimizer can take it and `options` leave the choice open.

    SGD never gets it: its fused `step` fails on sparse gradients and on a parameter that thaws
    later. `Stepper` calls SGD's kernel all the same, on the steps where that is safe.

    Example:
        >>> fused_options(torch.optim.Adam, torch.nn.Linear(2, 1).parameters(), {})
        {'fused': True}
    """
    if optimizer_class not in (Adam, AdamW) or {"fused", "foreach"} & options.keys():
        return {}
    if options.get("differentiable") or options.get("capturable"):
        return {}
    return {"fused": True} if all(map(_is_fusable, parameters)) else {}


def align_state(optimizer: Optimizer) -> None:
    """Give the optimizer's state the device, dtype and strides of its parameters."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if key == "step" and isinstance(value, Tensor):
                    on_device = group.get("fused") or group.get("capturable")
                    state[key] = value.to(parameter.device if on_device else "cpu")
                else:
                    state[key] = _aligned(value, parameter)


class Stepper:
    """Does what `optimizer.step()` does, without its Python where a fused kernel can do it all.

    That holds for torch's own SGD, Adam and AdamW, unless they have step hooks or were built
    with `fused=False` or `foreach=...`. Nothing is assumed to last from one step to the next.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._checks: dict[int, Callable[..., bool]] = {}  # By group: the last layout found safe.

    def __reduce__(self) -> tuple[Any, ...]:
        return Stepper, (self.optimizer,)

    def step(self) -> None:
        """Update the parameters from their gradients."""
        optimizer = self.optimizer
        if type(optimizer) in (Adam, AdamW, SGD) and _torch_private.step_is_plain(optimizer):
            groups = optimizer.param_groups
            calls = [self._kernel_call(index, group) for index, group in enumerate(groups)]
            if None not in calls:
                for call in calls:
                    _run_kernel(*call)  # type: ignore[misc]
                _torch_private.note_step(optimizer)
                return
        self.prepare()
        optimizer.step()

    def prepare(self) -> None:
        """Make the optimizer's own `step` safe. Call it before a `GradScaler` takes the step."""
        optimizer = self.optimizer
        fused = [group for group in optimizer.param_groups if group.get("fused")]
        for group in fused:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not all(_is_safe_to_fuse(parameter) for parameter in used) or (
                isinstance(optimizer, SGD) and _momentum_is_partly_missing(optimizer, used)
            ):
                group["fused"] = False
            else:
                for parameter in used:
                    _check_shapes(optimizer.state.get(parameter, {}), parameter)
                    parameter.grad = _aligned(parameter.grad, parameter)
        if fused:
            align_state(optimizer)
        if "fused" in optimizer.defaults and not all(g["fused"] for g in optimizer.param_groups):
            _torch_private.leave_unscaling_to_scaler(optimizer)

    def _kernel_call(self, index: int, group: Group) -> tuple[Any, ...] | None:
        """Return the arguments of `_run_kernel` for a group, or None if it is not safe."""
        if group["fused"] is False or group["differentiable"] or group["foreach"] is not None:
            return None
        if type(self.optimizer) is SGD:
            name, keys = "sgd", ["momentum_buffer"] if group["momentum"] else []
        else:
            name = "adamw" if group["decoupled_weight_decay"] else "adam"
            keys = ["exp_avg", "exp_avg_sq", "step"] + ["max_exp_avg_sq"] * group["amsgrad"]
        kernel = _torch_private.fused_kernel(name)
        if kernel is None or isinstance(group["lr"], Tensor):
            return None
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        columns = {"grad": [parameter.grad for parameter in parameters]}
        if keys:
            # The state is a defaultdict, as in torch's own step.
            states = list(map(self.optimizer.state.__getitem__, parameters))
            if name != "sgd" and not all(states):
                _torch_private.make_adam_state(self.optimizer, group)
            try:
                for key in keys:
                    columns[key] = [state[key] for state in states]
            except KeyError:  # A parameter's first step: torch makes its state.
                return None
        tensors = parameters.copy()
        for column in columns.values():
            tensors += column
        check = self._checks.get(index)
        if check is None or not check(*tensors):
            if not _kernel_accepts(parameters, columns):
                return None
            self._checks[index] = _torch_private.layout_check(tensors)
        return kernel, group, parameters, columns


def _run_kernel(
    kernel: Callable[..., None],
    group: Group,
    parameters: list[Tensor],
    columns: dict[str, list[Tensor]],
) -> None:
    if not parameters:
        return
    if "step" in columns:
        beta1, beta2 = group["betas"]
        _torch_private.add_to_each(columns["step"], _ONE)
        kernel(
            parameters,
            columns["grad"],
            columns["exp_avg"],
            columns["exp_avg_sq"],
            columns.get("max_exp_avg_sq", []),
            columns["step"],
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )
    else:
        kernel(
            parameters,
            columns["grad"],
            columns.get("momentum_buffer", []),
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=False,
        )
    # The kernels do not, and autograd would then miss a backward pass through stale weights.
    torch.autograd.graph.increment_version(parameters)


def _kernel_accepts(parameters: list[Tensor], columns: dict[str, list[Tensor]]) -> bool:
    if len({(parameter.device, parameter.dtype) for parameter in parameters}) > 1:
        return False
    for row, parameter in enumerate(parameters):
        if not (_is_fusable(parameter) and is_dense(parameter.shape, parameter.stride())):
            return False
        for key, column in columns.items():
            value = column[row]
            if type(value) is not Tensor or value.device != parameter.device:
                return False
            if not (value.dtype == _ONE.dtype if key == "step" else _matches(value, parameter)):
                return False
    return True


def _is_fusable(parameter: Tensor) -> bool:
    return (
        (type(parameter) in (Tensor, torch.nn.Parameter) or is_lazy(parameter))
        and parameter.device.type in _DEVICES
        and parameter.dtype in _DTYPES
        and parameter.layout == torch.strided
    )


def _is_safe_to_fuse(parameter: Tensor) -> bool:
    assert parameter.grad is not None
    strided = parameter.grad.layout == parameter.layout == torch.strided
    return strided and is_dense(parameter.shape, parameter.stride())


def _check_shapes(state: dict[str, Any], parameter: Tensor) -> None:
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"):
        if state.get(key) is not None and state[key].shape != parameter.shape:
            raise RuntimeError(
                f"A parameter has shape {tuple(parameter.shape)}, but the optimizer's {key} for it "
                f"has shape {tuple(state[key].shape)}. After resizing a layer, call compile() "
                "again for a fresh optimizer."
            )


def _momentum_is_partly_missing(optimizer: Optimizer, parameters: list[Tensor]) -> bool:
    states = (optimizer.state.get(parameter, {}) for parameter in parameters)
    return len({state.get("momentum_buffer") is None for state in states}) > 1


def _matches(value: Tensor, parameter: Tensor) -> bool:
    if (value.shape, value.dtype, value.layout) != (
        parameter.shape,
        parameter.dtype,
        torch.strided,
    ):
        return False
    strides = zip(value.shape, value.stride(), parameter.stride(), strict=True)
    return all(ours == theirs for size, ours, theirs in strides if size > 1)


def _aligned(value: Any, parameter: Tensor) -> Any:
    if type(value) is list:  # LBFGS keeps its history in lists.
        return [_aligned(item, parameter) for item in value]
    if not isinstance(value, Tensor):
        return value
    strided = value.layout == parameter.layout == torch.strided
    if not strided or is_lazy(parameter) or value.shape != parameter.shape:
        # Scalars such as NAdam's mu_product stay on the CPU, as torch keeps them.
        return value if value.ndim == 0 and value.is_cpu else value.to(parameter.device)
    if not (value.is_floating_point() and parameter.is_floating_point()):
        return value.to(parameter.device)
    if value.device == parameter.device and _matches(value, parameter):
        return value
    return torch.empty_like(parameter).copy_(value)
