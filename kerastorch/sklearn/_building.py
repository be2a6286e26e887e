"""From an estimator's parameters to a compiled `Model`, at first and when training goes on."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from kerastorch import Model
from kerastorch._base.messages import check_count, check_number, look_up
from kerastorch._base.tree import describe
from kerastorch.losses import OutputSpec, output_spec
from kerastorch.schedules import Schedule
from kerastorch.sklearn._copying import copied
from kerastorch.sklearn._options import (
    REQUIRED,
    arguments_of,
    configured,
    options_for,
    takes_any_keyword,
)

_AS_GIVEN = (
    "learning_rate",
    "metrics",
    "scheduler_interval",
    "from_logits",
    "precision",
    "gradient_accumulation_steps",
    "global_clipnorm",
    "clipvalue",
    "jit_compile",
)
COMPILED = ("optimizer", "loss", "scheduler", *_AS_GIVEN)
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


def overrides(model_class: Any, *methods: str) -> bool:
    cls = getattr(model_class, "func", model_class) or Model
    return any(getattr(cls, name, None) is not getattr(Model, name) for name in methods)


def as_scores(output: Any) -> NDArray[Any]:
    """Return a module's predictions as one row a sample."""
    scores = output.get("logits", output) if isinstance(output, Mapping) else output
    if not isinstance(scores, np.ndarray) or scores.ndim > 2:
        raise ValueError(
            f"module returned {describe(scores)}, but an estimator needs one tensor of shape "
            "(n_samples, n_outputs). Wrap it in a module that returns just that."
        )
    return scores.reshape(len(scores), -1)


def changed_names(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def same(old: Any, new: Any) -> bool:
        try:
            return old is new or bool(old == new)
        except (RuntimeError, ValueError):  # Two arrays.
            return False

    return [name for name in now if name not in before or not same(before[name], now[name])]


def build_loss(params: Mapping[str, Any]) -> Any:
    return configured(params["loss"], options_for("loss", params))


def build_scheduler(params: Mapping[str, Any]) -> Any:
    given = params["scheduler"]
    ours = isinstance(given, type) and issubclass(given, Schedule)
    return configured(given, options_for("scheduler", params), build=ours)


def meaning_of(loss: Any, from_logits: bool | None) -> OutputSpec:
    """Return what a module's output means under this loss."""
    if isinstance(loss, list | tuple | Mapping):
        raise TypeError(f"loss must be one name, torch loss or function, but got {loss!r}.")
    return output_spec(loss, from_logits)


def moves_with_targets(loss: Any, width: int, n_targets: int) -> bool:
    """Say whether a loss stays the same when every output and target moves by one amount.

    Then each output is a place on the target's axis, and where zero is does not matter.
    """
    generator = np.random.default_rng(0)
    outputs, targets = (generator.uniform(1, 2, (5, n)) for n in (width, n_targets))
    here, there = _losses(loss, [(outputs + by, targets + by) for by in (0, 3)])
    return math.isclose(here, there, rel_tol=1e-3)


def aims_at_targets(loss: Any, y: NDArray[Any]) -> bool:
    """Say whether a loss wants outputs that equal `y`, and not, say, its logarithms."""
    with suppress(Exception):  # It may refuse outputs that no module of its own would give.
        here, *others = _losses(loss, [(y * share, y) for share in (1, 0.5, 0)])
        return not any(other < here for other in others)
    return True


def _losses(loss: Any, pairs: list[tuple[NDArray[Any], NDArray[Any]]]) -> list[float]:
    model = Model(nn.Identity(), "cpu")
    model.compile(None, copied(loss, "cpu"))
    return [cast(float, model.test_on_batch(*pair)) for pair in pairs]


def compile_model(model: Model, params: Mapping[str, Any], loss: Any) -> None:
    optimizer, options = params["optimizer"], options_for("optimizer", params)
    if isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "optimizer must be a name such as 'adam', a class, or a function of the parameters, "
            f"since each fit builds its own, but got {optimizer and type(optimizer).__name__}."
        )
    if not isinstance(optimizer, str | type):
        optimizer, options = configured(optimizer, options), {}
    model.compile(
        optimizer,
        _as_wide_as(model.module, loss),
        optimizer_options=options,
        scheduler=build_scheduler(params),
        **{name: copied(params[name]) for name in _AS_GIVEN},
    )


def _as_wide_as(module: nn.Module, loss: Any) -> Any:
    """The default network may be float64, and torch refuses class weights of another dtype."""
    if not any(parameter.dtype == torch.float64 for parameter in module.parameters()):
        return loss
    if isinstance(loss, partial):
        for name, value in loss.keywords.items():
            if torch.is_tensor(value) and value.is_floating_point():
                loss.keywords[name] = value.double()
    return loss.double() if isinstance(loss, nn.Module) else loss


def recompile(model: Model, params: Mapping[str, Any], loss: Any, changed: list[str]) -> None:
    """Compile with new parameters, keeping the optimizer's moments wherever they still fit."""
    before = model.optimizers
    compile_model(model, params, loss)
    # These decide which tensors an optimizer keeps.
    reshaping = {"optimizer", "optimizer__amsgrad", "optimizer__centered", "optimizer__fused"}
    if reshaping.isdisjoint(changed):
        for name, optimizer in model.optimizers.items():
            had_momentum = bool(before[name].defaults.get("momentum"))
            if had_momentum or not optimizer.defaults.get("momentum"):
                optimizer.state.update(before[name].state)


def check_open_ended(scheduler: Any) -> None:
    if isinstance(scheduler, Schedule) and scheduler.total_steps is None:
        try:
            scheduler.factor(0, None)
        except ValueError:
            raise ValueError(
                f"scheduler is a {type(scheduler).__name__}, which needs the run's length, and "
                "partial_fit does not know it. Pass scheduler__total_steps, or use fit."
            ) from None
