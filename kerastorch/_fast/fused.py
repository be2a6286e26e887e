"""Calling a fused optimizer kernel directly, on the CPU, where we have run that."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter, is_, itemgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from kerastorch._base.strides import is_dense
from kerastorch._fast import torch_private
from kerastorch.optimizers._scheduling import note_step
from kerastorch.optimizers._stepping import has_layout_of, is_fusable

Group = dict[str, Any]
_GRAD = attrgetter("grad")


class FusedUpdate:
    """Does what `optimizer.step()` does, without its Python where a fused kernel can do it all.

    That holds for torch's own SGD, Adam and AdamW, unless they have step hooks or were built
    with `fused=False` or `foreach=...`. Nothing is assumed to last from one step to the next.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._checks: dict[int, Callable[..., bool]] = {}  # By group: the last layout found safe.
        self._counts: dict[int, tuple[list[int], list[Any]]] = {}  # Addresses, and their views.

    def __call__(self) -> bool:
        """Take the step and return True, or leave it to the optimizer."""
        optimizer = self.optimizer
        if type(optimizer) not in (Adam, AdamW, SGD) or not torch_private.step_is_plain(optimizer):
            return False
        calls = [self._kernel_call(*group) for group in enumerate(optimizer.param_groups)]
        if None in calls:
            return False
        for call in calls:
            _run_kernel(*call)  # type: ignore[misc]
        note_step(optimizer)
        return True

    def _kernel_call(self, index: int, group: Group) -> tuple[Any, ...] | None:
        """Return the arguments of `_run_kernel` for a group, or None if it is not safe."""
        if group["fused"] is False or group["differentiable"] or group["foreach"] is not None:
            return None
        if type(self.optimizer) is SGD:
            name, keys = "sgd", ["momentum_buffer"] if group["momentum"] else []
        else:
            name = "adamw" if group["decoupled_weight_decay"] else "adam"
            keys = ["exp_avg", "exp_avg_sq", "step"] + ["max_exp_avg_sq"] * group["amsgrad"]
        if isinstance(group["lr"], Tensor) or not _WORKS[name]():
            return None
        parameters, gradients = group["params"], list(map(_GRAD, group["params"]))
        if NoneType in map(type, gradients):
            parameters = [parameter for parameter in parameters if parameter.grad is not None]
            gradients = list(map(_GRAD, parameters))
        columns = {"grad": gradients}
        if keys:
            state = self.optimizer.state  # A defaultdict, as in torch's own step.
            # Hashing a tensor is Python, so take the states as they lie if that is the same.
            in_order = len(state) == len(parameters) and all(map(is_, state, parameters))
            states = list(state.values() if in_order else map(state.__getitem__, parameters))
            if name != "sgd" and not all(states):
                torch_private.make_adam_state(self.optimizer, group)
            try:
                for key in keys:
                    columns[key] = list(map(itemgetter(key), states))
            except KeyError:  # A parameter's first step: torch makes its state.
                return None
        tensors = parameters.copy()
        for column in columns.values():
            tensors += column
        check = self._checks.get(index)
        if check is None or not check(*tensors):
            if not _kernel_accepts(parameters, columns):
                return None
            self._checks[index] = torch_private.layout_check(tensors)
        steps = columns.get("step", [])
        addresses, known = list(map(Tensor.data_ptr, steps)), self._counts.get(index)
        if known is None or known[0] != addresses:  # A view keeps its memory, so none is reused.
            known = self._counts[index] = addresses, _views(steps)
        return torch_private.fused_kernel(name), group, parameters, columns, known[1]


def _views(steps: list[Tensor]) -> list[Any]:
    """Adding 1 to each count through torch would take a thirtieth of a small network's step."""
    return [step.detach().numpy().reshape(1).data for step in steps]


def _run_kernel(
    kernel: Callable[..., None],
    group: Group,
    parameters: list[Tensor],
    columns: dict[str, list[Tensor]],
    counts: list[Any],
) -> None:
    if not parameters:
        return
    if "step" in columns:
        beta1, beta2 = group["betas"]
        for count in counts:
            count[0] += 1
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


def adam_on_rows(group: Group, weights: Tensor, columns: dict[str, Tensor]) -> None:
    """Update the rows of stacked fits that have the same settings and the same count of steps."""
    kernel = torch_private.fused_kernel("adamw" if group["decoupled_weight_decay"] else "adam")
    _run_kernel(kernel, group, [weights], {key: [one] for key, one in columns.items()}, [])


def has_adam_kernel(weights: Tensor) -> bool:
    return weights.is_cpu and is_fusable(weights) and _WORKS["adam"]() and _WORKS["adamw"]()


def _follows_formula(name: str) -> bool:
    """Take the second step of one weight, with a different value for every setting."""
    group = {"lr": 0.1, "weight_decay": 0.2, "momentum": 0.3, "dampening": 0.4, "eps": 0.05}
    group |= {"betas": (0.6, 0.7), "amsgrad": False, "maximize": False, "nesterov": False}  # type: ignore[dict-item]
    state = {"momentum_buffer": 5} if name == "sgd" else {"exp_avg": 5, "exp_avg_sq": 7, "step": 1}
    columns = {
        key: [torch.tensor([value], dtype=torch.float32, device="cpu")]
        for key, value in {"weight": 2, "grad": 3, **state}.items()
    }
    counts = _views(columns.get("step", []))
    _run_kernel(torch_private.fused_kernel(name), group, columns["weight"], columns, counts)
    weight, slope = (2 * (1 - 0.1 * 0.2), 3) if name == "adamw" else (2, 3 + 0.2 * 2)
    mean, square = (0.6 * 5 + 0.4 * slope) / (1 - 0.6**2), (0.7 * 7 + 0.3 * slope**2) / (1 - 0.7**2)
    step = 0.3 * 5 + (1 - 0.4) * slope if name == "sgd" else mean / (square**0.5 + 0.05)
    return bool(abs(columns["weight"][0].item() - (weight - 0.1 * step)) < 1e-5)


_WORKS = {
    name: torch_private.trial(partial(_follows_formula, name)) for name in ("sgd", "adam", "adamw")
}


def _kernel_accepts(parameters: list[Tensor], columns: dict[str, list[Tensor]]) -> bool:
    if len({(parameter.device, parameter.dtype) for parameter in parameters}) > 1:
        return False
    for row, parameter in enumerate(parameters):
        if not (
            parameter.is_cpu
            and is_fusable(parameter)
            and is_dense(parameter.shape, parameter.stride())
        ):
            return False
        for key, column in columns.items():
            value = column[row]
            if type(value) is not Tensor or value.device != parameter.device:
                return False
            is_count = value.dtype is torch.float32 and value.numel() == 1
            if not (is_count if key == "step" else has_layout_of(value, parameter)):
                return False
    return True
