"""The network that a fit starts from."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from kerastorch import Model
from kerastorch._base.messages import check_count, check_number, look_up
from kerastorch._base.tree import describe
from kerastorch.sklearn._copying import copied
from kerastorch.sklearn._options import REQUIRED, arguments_of, takes_any_keyword

FROM_DATA = ("n_features", "n_outputs", "input_shape")
_MAKE_THE_LOSS = ("compute_loss", "train_step")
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
    asked: Any, options: Mapping[str, Any], input_shape: Any, n_outputs: int
) -> nn.Module:
    """Return a module that shares no tensor with anything that the caller holds."""
    if isinstance(asked, nn.Module):
        return copied(asked)
    make: Callable[..., Any] = default_network if asked is None else asked
    if not callable(make):
        raise TypeError(
            "module must be None, a torch.nn.Module, its class, or a function that returns one, "
            f"but got {describe(asked)}."
        )
    arguments = arguments_of(make)
    bound = make.keywords if isinstance(make, partial) else {}
    facts = zip(FROM_DATA, (_first_axis(input_shape), n_outputs, input_shape), strict=True)
    given = {name: value for name, value in facts if name in arguments and name not in bound}
    given.update(copied(options))  # One of them may be a pretrained backbone.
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
        with suppress(RuntimeError, TypeError):
            module = copied(module)
    return module


def _first_axis(shape: Any) -> Any:
    if isinstance(shape, dict):
        return {name: _first_axis(one) for name, one in shape.items()}
    if isinstance(shape, list):
        return [_first_axis(one) for one in shape]
    return shape[0] if shape else 1


def build_model(asked: Any, options: Mapping[str, Any], module: nn.Module, device: Any) -> Model:
    """Return `module` in a `Model`, or in the subclass that is asked for."""
    if asked is None:
        return Model(module, device)
    cls = asked.func if isinstance(asked, partial) else asked
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise TypeError(
            "model_class must be a subclass of kerastorch.Model, of which each fit builds its own, "
            f"but got {asked!r}."
        )
    make, options = copied((asked, options))
    takes_device = "device" in arguments_of(make) or takes_any_keyword(make)
    model: Model = make(module, **options, **({"device": device} if takes_device else {}))
    return model if takes_device else model.to(device)


def has_own_loss(model_class: Any) -> bool:
    cls = getattr(model_class, "func", model_class) or Model
    return any(getattr(cls, name) is not getattr(Model, name) for name in _MAKE_THE_LOSS)


def as_scores(output: Any) -> NDArray[Any]:
    """Return a module's predictions as one row a sample."""
    scores = output.get("logits", output) if isinstance(output, Mapping) else output
    if not isinstance(scores, np.ndarray) or scores.ndim > 2:
        raise ValueError(
            f"module returned {describe(scores)}, but an estimator needs one tensor of shape "
            "(n_samples, n_outputs). Wrap it in a module that returns just that."
        )
    return scores.reshape(len(scores), -1)
