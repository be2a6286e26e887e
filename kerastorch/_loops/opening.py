"""From a call's data arguments to a source of batches that suits the model."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kerastorch._data.batch import Delivery
from kerastorch._data.columns import is_numbers
from kerastorch._data.sources import DEFAULT_BATCH_SIZE, Request, is_in_memory
from kerastorch._state import State
from kerastorch._steps.forward import CONVOLUTIONS

# With these, a table's rows are signals or tokens, and activations dwarf the inputs.
_NOT_FOR_TABLES = (
    *CONVOLUTIONS,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
    nn.Embedding,
    torch.jit.ScriptModule,
)


def prepare(
    state: State, request: Request, custom: bool, **wishes: Any
) -> tuple[Request, Delivery]:
    """`custom` says that a step of the user's own, and not `forward`, gets the inputs."""
    delivery = state.delivery(request.y, training=request.training, **wishes)
    x = request.x
    if isinstance(request.y, str):
        request = replace(request, y=None)
    several = isinstance(x, list | tuple) and is_in_memory(x) and not is_numbers(x)
    if several and not custom and not state.forward.names_labels:
        state.forward.bind(x)  # Now, since a list of rows would be read as that many columns.
    if request.large_batches and request.batch_size is None:
        small = hasattr(x, "shape") and tuple(x.shape[:1]) <= (DEFAULT_BATCH_SIZE,)
        if small or any(isinstance(part, _NOT_FOR_TABLES) for part in state.module.modules()):
            request = replace(request, large_batches=False)
    return request, delivery
