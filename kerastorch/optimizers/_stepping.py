"""What some optimizers need round their `step`."""

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

# In a group: Keras's weight decay, for a class whose own would be added to the gradient.
DECAY = "decoupled_decay"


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
