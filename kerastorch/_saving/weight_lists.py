"""A module's `state_dict` as a list of NumPy arrays, as Keras hands weights round."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kerastorch._devices import shards
from kerastorch._families.keras_layers import is_keras_layer


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    if is_keras_layer(module):  # Its state_dict has seeds, and a weight once for each level.
        weights = enumerate(cast(Any, module).weights)
        return {f"{place}_{weight.name}": weight.value for place, weight in weights}
    tensors = {k: v for k, v in module.state_dict(keep_vars=True).items() if torch.is_tensor(v)}
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise ValueError("The module has lazy layers with no weights yet. Call predict() once.")
    return tensors


def get_weights(module: nn.Module) -> list[NDArray[Any]]:
    tensors = map(shards.joined, _tensors(module).values())
    return [
        (t.float() if t.dtype is torch.bfloat16 else t).numpy(force=True).copy() for t in tensors
    ]


def set_weights(module: nn.Module, weights: Sequence[Any]) -> None:
    tensors = _tensors(module)
    if len(weights) != len(tensors):
        raise ValueError(
            f"set_weights got {len(weights)} arrays, but the module has {len(tensors)}: "
            f"{list(tensors)}. Pass what get_weights() returns."
        )
    values = [w if torch.is_tensor(w) else torch.from_numpy(np.array(w)) for w in weights]
    for (name, tensor), value in zip(tensors.items(), values, strict=True):
        if value.shape != tensor.shape:
            raise ValueError(
                f"set_weights got the shape {tuple(value.shape)} for {name!r}, which has the shape "
                f"{tuple(tensor.shape)}. Torch keeps a Linear's weight as (outputs, inputs)."
            )
    with torch.no_grad():
        for tensor, value in zip(tensors.values(), values, strict=True):
            tensor.copy_(shards.like(value, tensor))
