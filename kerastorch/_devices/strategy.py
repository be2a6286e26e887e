"""Where and how a model computes. This is one device; `ddp.py` has several workers."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from kerastorch._devices.precision import Precision
from kerastorch._devices.workers import ALONE, Workers


class GradientAverager(Protocol):
    def watch(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        """Return `loss`, such that its backward pass also averages the workers' gradients."""

    def average(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that are there already."""


@dataclass(frozen=True)
class Strategy:
    device: torch.device
    precision: Precision
    workers: Workers = ALONE

    def alone(self) -> "Strategy":
        """Return the strategy of a call that the other workers may not be making."""
        return self if self.workers is ALONE else Strategy(self.device, self.precision)

    def check(self, module: nn.Module) -> None:
        """Refuse a module that cannot be trained this way."""
        self.precision.check_weights(module)

    def synchronize(self, modules: Iterable[nn.Module], parameters: bool = True) -> None:
        """Give every worker the buffers of worker 0, and its parameters."""

    def own_random_numbers(self) -> AbstractContextManager[None]:
        """Let each worker draw its own masks and noise."""
        return nullcontext()

    def new_averager(self) -> GradientAverager | None:
        return None
