"""The gradient of one update, gathered over several batches and workers.

Each batch counts by its extent (its rows, or its real tokens), so that the result is the gradient
of one big batch. The total extent is known only at the end, so batches are first weighed against
the first one, and the sum is corrected once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kerastorch import _torch_private
from kerastorch._steps.averaging import Averager
from kerastorch._workers import ALONE, Workers
from kerastorch.losses._base import Term


def _or_one(extent: Any) -> Any:
    return torch.where(extent > 0, extent, 1) if isinstance(extent, Tensor) else extent or 1


def _extent(term: Term, stand_in: bool) -> Any:
    extent = 1 if term.summed else term.extent
    if isinstance(extent, Tensor):
        extent = extent.detach().to(torch.promote_types(term.value.dtype, torch.float32))
    return extent * 0 if stand_in else extent


class Gradients:
    def __init__(self, length: int, scaler: torch.amp.GradScaler | None, only_these: bool) -> None:
        """`only_these` keeps a backward pass out of parameters that the caller does not list."""
        self.length, self.scaler, self._only_these = length, scaler, only_these
        self.workers: Workers = ALONE
        self.batches = 0
        self._averager = Averager()
        self._units: list[Any] = []
        self._extents: list[Any] = []
        self._summed: list[bool] = []
        self._apart: list[dict[nn.Parameter, Tensor]] = []  # Of every term but the first.

    def add(
        self,
        loss: Tensor,
        terms: list[Term],
        parameters: list[nn.Parameter],
        stand_in: bool = False,
        retain_graph: bool = False,
    ) -> None:
        """Take in one batch. `loss` is the sum of `terms`."""
        if self.batches == 0:
            for parameter in parameters:
                parameter.grad = None
        if self.length > 1:
            self._accumulate(terms, parameters, stand_in, retain_graph)
        elif self.workers.count > 1:
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            loss = self._averager.watch(self.share_of(terms, stand_in), trainable)
            self._backward(loss, parameters, retain_graph)
        else:
            self._backward(loss, parameters, retain_graph)
        self.batches += 1

    def share_of(self, terms: list[Term], stand_in: bool) -> Tensor:
        """Return the loss whose mean over the workers is the loss of their whole batch."""
        extents = [_extent(term, stand_in) for term in terms]
        totals = self._totals(extents, [term.summed for term in terms], terms[0].value.device)
        first, *rest = (
            term.value * (extent * self.workers.count / total)
            for term, extent, total in zip(terms, extents, totals, strict=True)
        )
        shared: Tensor = sum(rest, first)
        return shared

    def finish(self, parameters: list[nn.Parameter]) -> None:
        """Leave the update's gradient in `.grad`."""
        self.batches = 0
        if self.length == 1:
            return
        totals = self._totals(self._extents, self._summed, parameters[0].device)
        first, *factors = (
            unit * self.workers.count / total
            for unit, total in zip(self._units, totals, strict=True)
        )
        if isinstance(first, Tensor) or first != 1:
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.grad.mul_(first)
        for gradients, factor in zip(self._apart, factors, strict=True):
            for parameter, gradient in gradients.items():
                part = (gradient * factor).to(gradient.dtype)
                parameter.grad = part if parameter.grad is None else parameter.grad.add_(part)
        self._apart = []
        if self.workers.count > 1:
            self._averager.average([p for p in parameters if p.requires_grad])

    def _totals(self, extents: list[Any], summed: list[bool], device: torch.device) -> list[Any]:
        if self.workers.count > 1 and not all(summed):
            own = [torch.as_tensor(one, dtype=torch.float64, device=device) for one in extents]
            extents = list(self.workers.add(torch.stack(own)))
        return [1 if flag else _or_one(total) for total, flag in zip(extents, summed, strict=True)]

    def _accumulate(
        self, terms: list[Term], parameters: list[nn.Parameter], stand_in: bool, retain_graph: bool
    ) -> None:
        extents = [_extent(term, stand_in) for term in terms]
        if self.batches == 0:
            self._summed = [term.summed for term in terms]
            pairs = zip(extents, self._summed, strict=True)
            self._units = [1 if summed else _or_one(one) * self.length for one, summed in pairs]
            self._extents, self._apart = [0] * len(terms), [{} for _ in terms[1:]]
        self._extents = [a + b for a, b in zip(self._extents, extents, strict=True)]
        first, *rest = (
            term.value * (extent / unit)
            for term, extent, unit in zip(terms, extents, self._units, strict=True)
        )
        # Terms whose extents are not in step need corrections, and so gradients, of their own.
        for loss, gradients in zip(rest, self._apart, strict=True):
            if not loss.requires_grad:
                continue
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            loss = loss if self.scaler is None else self.scaler.scale(loss)
            found = torch.autograd.grad(loss, trainable, retain_graph=True, allow_unused=True)
            for parameter, gradient in zip(trainable, found, strict=True):
                if gradient is not None:
                    gradients[parameter] = gradient + gradients.get(parameter, 0)
        if first.requires_grad or not rest:
            self._backward(first, parameters, retain_graph)

    def _backward(self, loss: Tensor, parameters: list[nn.Parameter], retain_graph: bool) -> None:
        inputs = [p for p in parameters if p.requires_grad] if self._only_these else None
        if self.scaler is not None:
            loss = self.scaler.scale(loss)
        _torch_private.backward(loss, retain_graph, inputs)
