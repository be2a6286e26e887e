"""The gradient of one update, gathered over several batches and workers.

Each batch weighs as much as its count (its rows, or its real tokens), so that the result is the
gradient of one big batch. The total count is known only at the end, so batches are first weighed
against the first one, and the sum is corrected once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._devices.strategy import Parameters, Strategy
from kerastorch.losses._base import Term


def _or_one(count: Any) -> Any:
    return torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1


def _count(term: Term, is_filler: bool) -> Any:
    count = 1 if term.summed else term.count
    if isinstance(count, Tensor):
        count = count.detach().to(torch.promote_types(term.value.dtype, torch.float32))
    return count * 0 if is_filler else count


class Gradients:
    def __init__(
        self,
        window: int,
        strategy: Strategy,
        scaler: torch.amp.GradScaler | None,
        others: Parameters,
    ) -> None:
        """`others` are the parameters that a backward pass must leave alone."""
        self.window, self.scaler, self._others = window, scaler, others
        self.workers, self._averager = strategy.workers, strategy.new_averager()
        self._strategy, self.batches = strategy, 0
        self.is_checked = False  # The first batch has shown that the optimizers suit the loss.
        self._units: list[Any] = []
        self._counts: list[Any] = []
        self._summed: list[bool] = []
        self._apart: list[dict[nn.Parameter, Tensor]] = []  # Of every term but the first.

    def add(
        self,
        loss: Tensor,
        terms: list[Term],
        parameters: list[nn.Parameter],
        is_filler: bool,
        retain_graph: bool,
    ) -> None:
        """Take in one batch. `loss` is the sum of `terms`."""
        if self.batches == 0:
            for parameter in parameters:
                parameter.grad = None
        if self.window > 1:
            self._accumulate(terms, parameters, is_filler, retain_graph)
        else:
            if self._averager is not None:
                loss = self._averager.watch(self.share_of(terms, is_filler), parameters)
            self._backward(loss, parameters, retain_graph)
        self.batches += 1

    def share_of(self, terms: list[Term], is_filler: bool) -> Tensor:
        """Return the loss whose mean over the workers is the loss of their whole batch."""
        counts = [_count(term, is_filler) for term in terms]
        totals = self._totals(counts, [term.summed for term in terms], terms[0].value.device)
        first, *rest = (
            term.value * (count * self.workers.count / total)
            for term, count, total in zip(terms, counts, totals, strict=True)
        )
        shared: Tensor = sum(rest, first)
        return shared

    def finish(self, parameters: list[nn.Parameter]) -> None:
        """Leave the update's gradient in `.grad`."""
        self.batches = 0
        if self.window == 1:
            return
        totals = self._totals(self._counts, self._summed, parameters[0].device)
        first, *factors = (
            unit * self.workers.count / total
            for unit, total in zip(self._units, totals, strict=True)
        )
        if isinstance(first, Tensor) or first != 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(_beside(parameter, first))
        for gradients, factor in zip(self._apart, factors, strict=True):
            for parameter, gradient in gradients.items():
                part = (gradient * _beside(gradient, factor)).to(gradient.dtype)
                parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)
        self._apart = []
        if self._averager is not None:
            self._averager.average(parameters)

    def _totals(self, counts: list[Any], summed: list[bool], device: torch.device) -> list[Any]:
        if self._averager is not None and not all(summed):
            own = [torch.as_tensor(one, dtype=torch.float64, device=device) for one in counts]
            counts = list(self.workers.add(torch.stack(own)))
        return [1 if flag else _or_one(total) for total, flag in zip(counts, summed, strict=True)]

    def _accumulate(
        self, terms: list[Term], parameters: list[nn.Parameter], is_filler: bool, retain_graph: bool
    ) -> None:
        counts = [_count(term, is_filler) for term in terms]
        if self.batches == 0:
            self._summed = [term.summed for term in terms]
            pairs = zip(self._strategy.common(counts), self._summed, strict=True)
            self._units = [1 if summed else _or_one(one) * self.window for one, summed in pairs]
            self._counts, self._apart = [0] * len(terms), [{} for _ in terms[1:]]
        self._counts = [a + b for a, b in zip(self._counts, counts, strict=True)]
        first, *rest = (
            term.value * (count / unit)
            for term, count, unit in zip(terms, counts, self._units, strict=True)
        )
        # Terms whose counts are not in step need corrections, and so gradients, of their own.
        for loss, gradients in zip(rest, self._apart, strict=True):
            if not loss.requires_grad:
                continue
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            loss = loss if self.scaler is None else self.scaler.scale(loss)
            found = self._strategy.gradients(loss, trainable, self._others)
            for parameter, gradient in zip(trainable, found, strict=True):
                if gradient is not None:
                    gradients[parameter] = gradient + gradients.get(parameter, 0)
        if first.requires_grad or not rest:
            self._backward(first, parameters, retain_graph)

    def _backward(self, loss: Tensor, parameters: list[nn.Parameter], retain_graph: bool) -> None:
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        self._strategy.backward(loss, parameters, self._others, retain_graph)


def _beside(tensor: Tensor, factor: Any) -> Any:
    """A `device_map` may have put the tensor on another device than the loss."""
    return factor.to(tensor.device) if isinstance(factor, Tensor) else factor
