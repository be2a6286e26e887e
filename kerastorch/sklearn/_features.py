"""A layer's values as features: which layer that is, and a prediction that returns them."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kerastorch import Model
from kerastorch._base.messages import suggest
from kerastorch._base.tree import describe
from kerastorch.sklearn._inputs import count_rows

Tap = tuple[str, bool]  # A layer's name, and whether its input is wanted rather than its output.


def find_tap(model: Model, name: str | None, first: Any) -> Tap:
    """Return where the features are read. The `first` rows show in which order the layers run."""
    layers = dict(model.module.named_modules(remove_duplicate=False))
    if name is None and "encoder" not in layers:
        return _last_to_run(model, first), True
    if (name := "encoder" if name is None else name) not in layers:
        raise ValueError(
            f"layer={name!r} is not in the module.{suggest(str(name), layers)} Its layers are "
            f"{list(layers)[1:30]}."
        )
    return name, False


def _last_to_run(model: Model, first: Any) -> str:
    # A parametrized layer keeps its weights in a child, which runs when they are read.
    owners = {
        name.rpartition(".")[0].partition(".parametrizations.")[0]
        for name, parameter in model.module.named_parameters(remove_duplicate=False)
        if parameter.ndim > 1
    }
    layers = {layer: name for name, layer in model.module.named_modules() if name in owners}
    ran: list[str] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_hook(lambda one, *_: ran.append(layers[one]))
            )
        model.predict(first, verbose=0)
    if not (inner := [name for name in ran if name]):
        raise ValueError(
            f"The module, a {type(model.module).__name__}, runs no layer with weights, whose input "
            "could be the features. Name the one that you want with layer=, or add a hidden layer."
        )
    return inner[-1]


def read_features(model: Model, tap: Tap, x: Any, batch_size: int | None) -> NDArray[Any]:
    if type(model).predict_step is not Model.predict_step:  # It expects the module's own output.
        model = Model(model.module, model.device)
    with _tapped(model.module, tap):
        features: Any = model.predict(x, batch_size, verbose=0)
    if len(features) != count_rows(x):
        raise ValueError(
            f"layer={tap[0]!r} gives {len(features)} rows for {count_rows(x)} samples. Name a "
            "layer whose first axis is the batch."
        )
    return np.asarray(features).reshape(len(features), -1)


@contextmanager
def _tapped(module: nn.Module, tap: Tap) -> Iterator[None]:
    """Make the module return that layer's output, in this thread only."""
    name, wants_input = tap
    layer = module.get_submodule(name)
    thread, seen = threading.get_ident(), []

    def keep(_: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            value = inputs if wants_input else output
            # A recurrent or attention layer gives its output first, and a model has a name for it.
            value = next(iter(value.values())) if isinstance(value, dict) else value
            value = value[0] if isinstance(value, tuple | list) and value else value
            # A copy, since the next layer may work in place.
            seen.append(value.clone() if isinstance(value, torch.Tensor) else value)

    def replace(*_: Any) -> Any:
        if threading.get_ident() != thread:
            return None
        if len(seen) != 1 or not isinstance(seen[0], torch.Tensor):
            raise ValueError(
                f"layer={name!r} must run once in forward and give a tensor, but it gave "
                f"{[describe(value) for value in seen] or 'nothing'}. Name another layer."
            )
        return seen.pop()

    with layer.register_forward_hook(keep), module.register_forward_hook(replace):
        yield
