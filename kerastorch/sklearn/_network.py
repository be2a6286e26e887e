"""The network that a fit starts from."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from kerastorch._base.messages import check_count, check_number, look_up
from kerastorch._base.tree import describe
from kerastorch.sklearn._options import REQUIRED, arguments_of

FROM_DATA = ("n_features", "n_outputs", "input_shape")
_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


def default_network(
    input_shape: tuple[int, ...],
    n_outputs: int,
    width: int = 128,
    depth: int = 1,
    activation: str = "relu",
    dropout: float = 0.0,
) -> nn.Module:
    """Return `depth` hidden layers of `width` units."""
    check_count("module__width", width)
    check_count("module__depth", depth, 0)
    check_number("module__dropout", dropout, below=1)
    make_activation = look_up("module__activation", str(activation), _ACTIVATIONS)
    layers: list[nn.Module] = [nn.Flatten()] if len(input_shape) > 1 else []
    inputs = math.prod(input_shape)
    for _ in range(depth):
        layers += [nn.Linear(inputs, int(width)), make_activation()]
        layers += [nn.Dropout(float(dropout))] if dropout else []
        inputs = int(width)
    return nn.Sequential(*layers, nn.Linear(inputs, n_outputs))


def build_module(
    asked: Any, options: Mapping[str, Any], input_shape: tuple[int, ...], n_outputs: int
) -> nn.Module:
    """Return a module that shares no tensor with anything that the caller holds."""
    if isinstance(asked, nn.Module):
        return copy.deepcopy(asked)
    make: Callable[..., Any] = default_network if asked is None else asked
    if not callable(make):
        raise TypeError(
            "module must be None, a torch.nn.Module, its class, or a function that returns one, "
            f"but got {describe(asked)}."
        )
    arguments = arguments_of(make)
    bound = make.keywords if isinstance(make, partial) else {}
    facts = zip(FROM_DATA, (input_shape[0], n_outputs, input_shape), strict=True)
    given = {name: value for name, value in facts if name in arguments and name not in bound}
    given.update(copy.deepcopy(options))  # One of them may be a pretrained backbone.
    for name, default in arguments.items():
        if default is REQUIRED and name not in given:
            raise ValueError(
                f"module needs the argument {name!r}. Pass module__{name}=..., or give it one of "
                f"the names that are filled in from the data: {', '.join(FROM_DATA)}."
            )
    module = make(**given)
    if not isinstance(module, nn.Module):
        raise TypeError(f"module returned {describe(module)}, but must build a torch.nn.Module.")
    if asked is not None:
        # It may hand out the same layers each time, and one fold would train the next one's.
        # Torch cannot copy a computed tensor, such as the one that the old weight_norm keeps.
        with suppress(RuntimeError, TypeError):
            module = copy.deepcopy(module)
    return module


def as_scores(output: Any) -> NDArray[Any]:
    """Return a module's predictions as one row a sample."""
    scores = output.get("logits", output) if isinstance(output, Mapping) else output
    if not isinstance(scores, np.ndarray) or scores.ndim > 2:
        raise ValueError(
            f"module returned {describe(scores)}, but an estimator needs one tensor of shape "
            "(n_samples, n_outputs). Wrap it in a module that returns just that."
        )
    return scores.reshape(len(scores), -1)
