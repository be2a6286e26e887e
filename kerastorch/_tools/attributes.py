"""Keras's attributes of a model. A subclass or a saved file that has its own keeps it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import MethodType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.messages import check_choice, suggest
from kerastorch._base.tree import map_leaves
from kerastorch._engine.learner import Learner
from kerastorch._engine.modes import keep_training, switch

T = TypeVar("T")


class Offered(Generic[T]):
    """A property that gives way to the instance's own attribute, and to its `__getattr__`.

    Methods are offered so too, since a file may not hold an attribute that hides a plain method.
    """

    def __init__(self, read: Callable[[Any], T], doc: str | None = None) -> None:
        self._read, self.__doc__ = read, doc or read.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, owner: type | None = None) -> T:
        if model is None:
            return self  # type: ignore[return-value]
        if self._name in vars(model):
            return vars(model)[self._name]  # type: ignore[no-any-return]
        if hasattr(type(model), "__getattr__"):
            with suppress(AttributeError):
                return model.__getattr__(self._name)  # type: ignore[no-any-return]
        return self._read(model)


def method(function: Callable[..., T]) -> Offered[Callable[..., T]]:
    return Offered(lambda model: MethodType(function, model), function.__doc__)


class Trainable(Offered[bool]):
    """Whether any parameter trains. Setting it freezes or unfreezes the whole module."""

    def __init__(self) -> None:
        super().__init__(lambda model: bool(trainable_weights(model)), Trainable.__doc__)

    def __set__(self, model: Any, value: Any) -> None:
        frame = inspect.currentframe()
        caller = frame.f_back if frame else None
        # What a subclass sets in its constructor is its own attribute, with its own meaning.
        declares = caller is not None and caller.f_code.co_name == "__init__"
        declares = declares and any(one is model for one in _first_argument(caller))
        if declares or self._name in vars(model) or not isinstance(value, bool | np.bool_):
            vars(model)[self._name] = value
        elif value:
            model.unfreeze()
        else:
            model.freeze()


def _first_argument(frame: Any) -> list[Any]:
    return [frame.f_locals.get(name) for name in frame.f_code.co_varnames[:1]]


def layers(model: Any) -> list[nn.Module]:
    """The module's children, or the module itself if it has none."""
    module = model.module
    # children() lists a layer once, and a place here must be its place in a Sequential.
    return [part for part in module._modules.values() if part is not None] or [module]


def trainable_weights(model: Any) -> list[nn.Parameter]:
    """The module's parameters that are not frozen."""
    return [parameter for parameter in model.module.parameters() if parameter.requires_grad]


def parameters(model: Any) -> Iterator[nn.Parameter]:
    """Yield the module's parameters."""
    yield from model.module.parameters()


def get_layer(model: Any, name: str | None = None, index: int | None = None) -> nn.Module:
    """Return the submodule with a dotted `name`, or the one at `index` in `layers`."""
    if (name is None) == (index is None) or not isinstance(name, str | None):
        raise ValueError(f"get_layer takes a name or index=, but got {name=} and {index=}.")
    if index is not None:
        if not -len(found := layers(model)) <= index < len(found):
            raise ValueError(f"get_layer got {index=}, but the model has {len(found)} layers.")
        return found[index]
    named: dict[Any, nn.Module] = dict(model.module.named_modules(remove_duplicate=False))
    if name not in named:
        children = [child for child, _ in model.module.named_children()]
        raise ValueError(
            f"There is no layer named {name!r}.{suggest(str(name), named)} A layer's name is its "
            f"attribute's, and the module has {children}."
        )
    return named[name]


def count_params(model: Any) -> int:
    """Return how many numbers the parameters hold, frozen or not. Buffers do not count."""
    if any(map(is_lazy, parameters(model))):
        raise ValueError("The module has lazy layers with no size yet. Call it on a sample first.")
    return sum(parameter.numel() for parameter in parameters(model))


def call(learner: Learner, x: Any, training: bool | None) -> Any:
    """Run the module on one batch, in the mode that is asked for, and put its modes back."""
    check_choice("training", training, [None, True, False])
    module, lock = learner.module, learner.lock
    floats = (one.dtype for one in module.parameters() if one.is_floating_point())
    dtype = next(floats, torch.get_default_dtype())

    def as_input(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())  # It may be read-only, or run backwards.
        if not isinstance(value, Tensor):
            return value
        return (value.to(dtype) if value.is_floating_point() else value).to(learner.device)

    def run() -> Any:
        with learner.strategy.precision.autocast():
            return learner.forward(map_leaves(as_input, x))

    def run_training() -> Any:
        put_back = switch(module, True)
        try:
            keep_training(module, learner.frozen)
            return run()
        finally:
            put_back()

    if training is None:
        wakes_frozen = learner.frozen and module.training and not learner.steps
        return lock.exclusive(run_training) if wakes_frozen else run()
    if training:
        return lock.exclusive(run_training)
    lock.enter_eval(module)
    try:
        return run()
    finally:
        lock.leave_eval()
