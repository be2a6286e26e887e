"""Parts of a subclassed Keras model that a port may keep, and that nothing here would use."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kerastorch._engine.learner import Learner


def refuse_call(model_class: type) -> None:
    for name in ("call", "forward"):
        if callable(getattr(model_class, name, None)):
            raise TypeError(
                f"{model_class.__name__}.{name} would never run: a Model calls its module. Move "
                "that code to the forward of a torch.nn.Module, and pass that to Model. If only "
                "your own steps call the method, give it another name."
            )


class OutsideLayers:
    """The weights in a model's attributes that are neither its module's nor in an optimizer."""

    def __init__(self, model: object, learner: Learner) -> None:
        held = list(_held(vars(model)))
        self._names: dict[Tensor, str] = {
            weight: name
            for name, one in held
            if isinstance(one, nn.Module | nn.Parameter)
            for weight in (one.parameters() if isinstance(one, nn.Module) else [one])
            if weight.requires_grad
        }
        if not self._names:
            return
        optimizers = [one for _, one in held if isinstance(one, Optimizer)]
        optimizers += learner.compiled().updater.optimizers.values()
        known = [p for one in optimizers for group in one.param_groups for p in group["params"]]
        for weight in [*known, *learner.module.parameters()]:
            self._names.pop(weight, None)
        self._before = {weight: weight.grad for weight in self._names}

    def refuse_in(self, loss: Tensor) -> None:
        """Refuse a loss that depends on one of them."""
        nodes: list[Any] = [loss.grad_fn] if self._names and loss.grad_fn else []
        seen = set(nodes)
        for node in nodes:
            if (weight := getattr(node, "variable", None)) is not None and weight in self._names:
                self._refuse(weight)
            new = {one for one, _ in node.next_functions if one is not None} - seen
            seen |= new
            nodes += new

    def refuse_gradients(self) -> None:
        """Refuse a gradient that a step's own `backward` has left on one of them."""
        for weight in self._names:
            if weight.grad is not None and weight.grad is not self._before[weight]:
                self._refuse(weight)

    def _refuse(self, weight: Tensor) -> None:
        name = self._names[weight]
        raise ValueError(
            f"The loss depends on self.{name}, which is outside the model's module, so it would "
            "never be trained. Put it in the module, such as a torch.nn.ModuleDict. If it is to "
            f"stay as it is, call self.{name}.requires_grad_(False)."
        )


def _held(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each attribute, and what a list or dict of layers or optimizers holds."""
    for name, value in attributes.items():
        yield name, value
        if isinstance(value, list | tuple | dict):
            for key, one in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(one, nn.Module | nn.Parameter | Optimizer):
                    break
                yield f"{name}[{key!r}]", one
