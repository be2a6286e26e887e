"""From what `compile` was given as `regularizers` to one term of the loss."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kerastorch._base.messages import look_up
from kerastorch._base.parameter_patterns import pick
from kerastorch._base.tree import describe
from kerastorch._devices import shards
from kerastorch.regularizers._classes import L1, L2

_NAMES = {"l1": L1, "l2": L2}


class Penalty:
    def __init__(self, asked: Any, module: nn.Module) -> None:
        if not isinstance(asked, Mapping):
            raise TypeError(
                "regularizers must say which parameters each is for, as in "
                f"{{'*.weight': L2(1e-4)}}, but got {describe(asked)}."
            )
        functions = {key: _resolve(key, one) for key, one in asked.items()}
        keys = pick("regularizers", asked, module, {})
        chosen = ((p, functions[keys[id(p)]]) for p in module.parameters() if id(p) in keys)
        self._pairs = [(parameter, function) for parameter, function in chosen if function]

    def added_to(self, loss: Tensor) -> Tensor:
        """As in Keras, a frozen parameter adds nothing."""
        for parameter, function in self._pairs:
            if parameter.requires_grad:
                value = _applied(function, parameter)
                if not isinstance(value, Tensor) or value.ndim:
                    raise ValueError(
                        f"The regularizer {function!r} returned {describe(value)}, but must "
                        "return one number, as a tensor. End it with .sum()."
                    )
                loss = loss + value.to(loss.device)  # A device_map may have put it elsewhere.
        return loss


def _applied(function: Callable[[Tensor], Tensor], parameter: Tensor) -> Any:
    if shards.is_shard(parameter):  # Gathered again for the backward pass, rather than kept.
        return checkpoint(
            lambda: _applied(function, shards.for_loss(parameter)), use_reentrant=False
        )
    # In half precision, a sum over a large matrix would overflow.
    return function(parameter.to(torch.promote_types(parameter.dtype, torch.float32)))


def penalty_for(asked: Any, module: nn.Module) -> Penalty | None:
    return None if asked is None else Penalty(asked, module)


def _resolve(key: Any, asked: Any) -> Callable[[Tensor], Tensor] | None:
    if isinstance(asked, str):
        return look_up("regularizer", asked, _NAMES)()
    if asked is not None and (isinstance(asked, type) or not callable(asked)):
        raise TypeError(
            f"regularizers[{key!r}] must be an object such as L2(1e-4), a function of a parameter, "
            f"or None, but got {asked!r}."
        )
    return asked
