"""What an optimizer needs round its `step`: fused kernels, weight decay and its modes.

A fused kernel walks the memory of a parameter, its gradient and its state side by side, and on
the CPU it checks nothing. If their strides differ, it pairs the wrong elements without a word.
"""

from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from operator import attrgetter, itemgetter, ne
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer

from kerastorch._base.strides import is_dense
from kerastorch._devices import shards
from kerastorch._devices.device import capabilities
from kerastorch.optimizers._groups import DECAY

# In half precision the fused kernels round differently enough to notice.
_DTYPES = (torch.float32, torch.float64)
_BYTES, _GRAD = attrgetter("nbytes"), attrgetter("grad")


def decays(optimizer: Optimizer) -> bool:
    return any(DECAY in group for group in optimizer.param_groups)


@torch.no_grad()
def decay_weights(optimizer: Optimizer, skipped: Tensor | None = None) -> None:
    """Shrink the weights that have a gradient, unless the update was `skipped`."""
    for group in optimizer.param_groups:
        if share := group.get(DECAY, 0) * group["lr"]:
            factor = 1 - share if skipped is None else 1 - share * ~skipped
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(factor)


def with_modes(optimizers: Iterable[Optimizer]) -> list[Any]:
    """Return the schedule-free ones, whose `train()` and `eval()` swap two sets of weights."""
    modes = ("train", "eval")
    return [one for one in optimizers if all(callable(getattr(one, m, None)) for m in modes)]


def set_modes(optimizers: list[Any], training: bool) -> None:
    for optimizer in optimizers:
        optimizer.train() if training else optimizer.eval()


def without_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    """Take torch's decorator off an optimizer's method, as its first call imports for seconds."""
    function: Any = getattr(method, "__func__", None)
    if function in (Optimizer.state_dict, Optimizer.load_state_dict):
        return MethodType(getattr(function, "__wrapped__", function), method.__self__)  # type: ignore[attr-defined]
    return method


def repair_copy(optimizer: Optimizer) -> None:
    """Give LBFGS back what a copy or a pickle drops, which is all but its groups and state."""
    if isinstance(optimizer, LBFGS):
        vars(optimizer).update(_params=optimizer.param_groups[0]["params"], _numel_cache=None)


def fused_options(
    optimizer_class: object, parameters: Iterable[Tensor], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `{"fused": True}` if the optimizer can take it and `options` leave the choice open.

    SGD never gets it: its fused `step` fails on sparse gradients and on a parameter that thaws
    later. On the CPU, `_fast/fused.py` calls SGD's kernel on the steps where that is safe.

    Example:
        >>> fused_options(torch.optim.Adam, torch.nn.Linear(2, 1).parameters(), {})
        {'fused': True}
    """
    chosen = options.get("fused") is not None or options.get("foreach") is not None
    if optimizer_class not in (Adam, AdamW) or chosen:
        return {}
    if options.get("differentiable") or options.get("capturable"):
        return {}
    return {"fused": True} if all(map(is_fusable, parameters)) else {}


def align_state(optimizer: Optimizer) -> None:
    """Give the optimizer's state the device, dtype and strides of its parameters."""
    for group in optimizer.param_groups:
        _align(optimizer, group, _doubtful(optimizer, group, group["params"]))


def _align(optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor]) -> None:
    # Loaded state lies beside its parameters even on a device that has no fused kernel.
    devices = {one.device for one in parameters + group["params"][:1] if group.get("fused")}
    if not all(capabilities(device).fused_adam for device in devices):
        group["fused"] = None
        parameters = group["params"]  # Their counts of steps go back to the CPU.
    on_device = group.get("fused") or group.get("capturable")
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if key != "step" or not isinstance(value, Tensor):
                state[key] = _aligned(value, parameter)
            elif on_device or not value.is_cpu:
                state[key] = value.to(parameter.device if on_device else "cpu")


def _doubtful(
    optimizer: Optimizer, group: dict[str, Any], parameters: list[Tensor], *gradients: list[Any]
) -> list[Tensor]:
    """Return the parameters whose state or gradient may lie otherwise in memory than they do.

    This runs before every fused step on an accelerator, so it reads few attributes and leaves the
    loops to C. State is dense, so with equal strides and bytes a parameter is dense too.
    """
    if shards.in_group() and any(map(shards.is_shard, parameters)):
        return parameters  # A shard reports the size and strides of the whole tensor.
    states: list[Any] = list(map(optimizer.state.get, parameters))
    stateless = [] if all(states) else [p for p, s in zip(parameters, states, strict=True) if not s]
    if stateless:
        parameters = list(compress(parameters, states))
        gradients = tuple(list(compress(one, states)) for one in gradients)
        states = list(filter(None, states))
    try:
        columns = {key: list(map(itemgetter(key), states)) for key in set().union(*states)}
        steps, places = columns.pop("step", []), list(map(Tensor.get_device, parameters))
        on_device = group.get("fused") or group.get("capturable")
        pairs: list[Any] = [
            (places if on_device else [-1] * len(steps), map(Tensor.get_device, steps))
        ]
        pairs += [(places, map(Tensor.get_device, one)) for one in columns.values()]
        sizes, strides = list(map(_BYTES, parameters)), list(map(Tensor.stride, parameters))
        pairs += [(sizes, map(_BYTES, one)) for one in columns.values()]
        # Torch itself sees to the shape, dtype and device of a gradient.
        pairs += [(strides, map(Tensor.stride, one)) for one in (*columns.values(), *gradients)]
        unequal = [(own, other) for own, read in pairs if (other := list(read)) != own]
    except (KeyError, TypeError, AttributeError, RuntimeError):  # Not all are strided tensors.
        return stateless + parameters
    found = {id(p): p for pair in unequal for p in compress(parameters, map(ne, *pair))}
    return stateless + list(found.values())


def cut_to_fit(saved: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """Shard a `state_dict` as its parameters are. Torch would first put it on the device whole."""
    own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(shards.is_shard, own)):
        return saved
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    state = dict(saved["state"])
    for number, parameter in zip(numbers, own, strict=False):
        if number in state:
            state[number] = {k: shards.like(one, parameter) for k, one in state[number].items()}
    return saved | {"state": state}


def prepare_step(optimizer: Optimizer) -> None:
    """Make `optimizer.step()` safe for the gradients that are there now."""
    groups = optimizer.param_groups
    for group in groups if any(one.get("fused") for one in groups) else ():
        used = [parameter for parameter in group["params"] if parameter.grad is not None]
        doubtful = _doubtful(optimizer, group, used, list(map(_GRAD, used)))
        if group.get("fused") and (
            not all(map(_is_safe_to_fuse, doubtful))
            or (isinstance(optimizer, SGD) and _momentum_is_partly_missing(optimizer, used))
        ):
            group["fused"], doubtful = False, group["params"]
        for parameter in doubtful if group.get("fused") else ():
            _check_shapes(optimizer.state.get(parameter, {}), parameter)
            parameter.grad = _aligned(parameter.grad, parameter)
        _align(optimizer, group, doubtful)
    if "fused" in optimizer.defaults and not all(g["fused"] for g in optimizer.param_groups):
        # Or a GradScaler would hand its scale to an optimizer that is no longer fused.
        vars(optimizer).pop("_step_supports_amp_scaling", None)


def is_fusable(parameter: Tensor) -> bool:
    is_plain = type(parameter) in (Tensor, torch.nn.Parameter)
    return (
        (is_plain or is_lazy(parameter) or shards.is_shard(parameter))
        and capabilities(parameter.device).fused_adam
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


def has_layout_of(value: Tensor, parameter: Tensor) -> bool:
    if value.shape != parameter.shape or value.dtype != parameter.dtype:
        return False
    if value.layout != torch.strided:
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
    if type(parameter) is not torch.nn.Parameter and shards.is_shard(parameter):
        return shards.like(value, parameter)
    if value.device == parameter.device and has_layout_of(value, parameter):
        return value
    return torch.empty_like(parameter).copy_(value)
