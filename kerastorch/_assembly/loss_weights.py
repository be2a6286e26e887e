"""`model.loss_weights`."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from kerastorch._engine.objective import Objective


class LossWeights(MutableMapping[str, float]):
    """A view of the compiled weights. A change holds from the next batch on."""

    def __init__(self, objective: Objective, adds_terms: bool) -> None:
        self._objective, self._is_open = objective, adds_terms or objective.module_loss

    def __getitem__(self, name: str) -> float:
        if not torch.compiler.is_compiling():
            self._objective.weights_read = True
        return self._objective.weights()[name]

    def __setitem__(self, name: str, weight: float) -> None:
        if not self._is_open and (name != "loss" or self._objective.several):
            self._objective.check_names("loss_weights", [name])
        self._objective.set_weight(name, weight.item() if torch.is_tensor(weight) else weight)

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"A weight cannot be removed. Set loss_weights[{name!r}] to 0 or to 1.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._objective.weights())

    def __len__(self) -> int:
        return len(self._objective.weights())

    def __repr__(self) -> str:
        return repr(self._objective.weights())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._objective.weights(),)
