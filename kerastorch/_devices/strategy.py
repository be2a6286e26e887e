"""Where and how a model computes. This is one device; `ddp.py` and `fsdp.py` have more."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from kerastorch._devices.precision import PrecisionPolicy
from kerastorch._devices.workers import ONE_PROCESS, Workers

Parameters = list[nn.Parameter]


class GradientAverager(Protocol):
    def watch(self, loss: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        """Return `loss`, such that its backward pass also averages the workers' gradients."""

    def average(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that are there already."""


@dataclass(frozen=True)
class Strategy:
    device: torch.device
    precision: PrecisionPolicy
    workers: Workers = ONE_PROCESS

    def without_workers(self) -> "Strategy":
        """Return the strategy of a call that the other workers may not be making."""
        return self if self.workers is ONE_PROCESS else Strategy(self.device, self.precision)

    def for_callback(self) -> "Strategy":
        """Return the strategy of a call that is made while another is under way."""
        return self.without_workers()

    def meet(self, call: str) -> None:
        """Refuse a `call` that takes all workers, if the others are not making it."""

    def check(self, module: nn.Module) -> None:
        """Refuse a module that cannot be trained this way."""

    def synchronize(self, modules: Iterable[nn.Module], parameters: bool = True) -> None:
        """Give every worker the buffers of worker 0, and its parameters."""

    def separate_random_numbers(self) -> AbstractContextManager[None]:
        """Let each worker draw its own masks and noise."""
        return nullcontext()

    def new_averager(self) -> GradientAverager | None:
        return None

    def common(self, counts: list[Any]) -> list[Any]:
        """Return what to weigh batches against, until their window's total count is known."""
        return counts

    def backward(
        self, loss: Tensor, parameters: Parameters, others: Parameters, retain_graph: bool
    ) -> None:
        """Add to the gradients of `parameters`, and leave those of the `others` alone."""
        inputs = [p for p in parameters if p.requires_grad] if others else None
        loss.backward(retain_graph=retain_graph, inputs=inputs)

    def gradients(self, loss: Tensor, parameters: Parameters, others: Parameters) -> Sequence[Any]:
        """Return each parameter's gradient or None, and keep the graph."""
        return torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)

    def gathered(self, values: Callable[[], Any]) -> AbstractContextManager[None]:
        """Let worker 0 write the tensors among nested `values`. Every worker must call it."""
        return nullcontext()
