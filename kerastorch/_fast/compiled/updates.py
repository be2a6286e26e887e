"""Torch's optimizers as tensor formulas, so that the update can join the compiled graph.

A rule reads one parameter group. What it puts in its fields shapes the graph. The `count`
values of `numbers` are inputs of the graph, so a schedule or a grid search changes them for free.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

Group = dict[str, Any]
State = dict[str, Tensor]


@dataclass(frozen=True)
class SGDRule:
    maximize: bool
    momentum: bool
    nesterov: bool
    count = 4

    @property
    def keys(self) -> list[str]:
        return ["momentum_buffer"] * self.momentum

    @staticmethod
    def numbers(group: Group) -> tuple[float, ...]:
        return group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]

    def apply(self, numbers: list[Tensor], rows: list[tuple[Tensor, Tensor, State]]) -> None:
        rate, decay, momentum, share = numbers
        for parameter, gradient, state in rows:
            step = gradient + decay * parameter
            if self.momentum:
                velocity = state["momentum_buffer"].mul_(momentum).add_(share * step)
                step = step + momentum * velocity if self.nesterov else velocity
            parameter.sub_(rate * step)


@dataclass(frozen=True)
class AdamRule:
    maximize: bool
    amsgrad: bool
    decoupled: bool
    count = 7

    @property
    def keys(self) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * self.amsgrad

    @staticmethod
    def numbers(group: Group) -> tuple[float, ...]:
        # In float32, 1 - beta and log(beta) keep the digits that beta itself would lose.
        first, second = group["betas"]
        logs = (math.log(first) if first else -math.inf, math.log(second) if second else -math.inf)
        return group["lr"], group["weight_decay"], group["eps"], 1 - first, 1 - second, *logs

    def apply(self, numbers: list[Tensor], rows: list[tuple[Tensor, Tensor, State]]) -> None:
        rate, decay, epsilon, first, second, log_first, log_second = numbers
        steps = torch.stack([state["step"].add_(1) for _, _, state in rows]).to(rate.device)
        sizes = rate / (1 - (steps.double() * log_first).exp())
        scales = (1 - (steps.double() * log_second).exp()).rsqrt()
        # Stacking stores them. Otherwise the compiler works them out again for every element.
        corrections = torch.stack([sizes.to(rate.dtype), scales.to(rate.dtype)])
        for index, (parameter, gradient, state) in enumerate(rows):
            if self.decoupled:
                parameter.mul_(1 - rate * decay)
            else:
                gradient = gradient + decay * parameter
            mean = _move(state["exp_avg"], gradient, first)
            square = _move(state["exp_avg_sq"], gradient * gradient, second)
            if self.amsgrad:
                square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
            spread = square.sqrt() * corrections[1, index] + epsilon
            parameter.sub_(corrections[0, index] * mean / spread)


@dataclass(frozen=True)
class RMSpropRule:
    maximize: bool
    momentum: bool
    centered: bool
    count = 5

    @property
    def keys(self) -> list[str]:
        optional = ["momentum_buffer"] * self.momentum + ["grad_avg"] * self.centered
        return ["step", "square_avg", *optional]

    @staticmethod
    def numbers(group: Group) -> tuple[float, ...]:
        decay = group["weight_decay"]
        return group["lr"], decay, group["eps"], 1 - group["alpha"], group["momentum"]

    def apply(self, numbers: list[Tensor], rows: list[tuple[Tensor, Tensor, State]]) -> None:
        rate, decay, epsilon, share, momentum = numbers
        for parameter, gradient, state in rows:
            state["step"].add_(1)
            gradient = gradient + decay * parameter
            square = _move(state["square_avg"], gradient * gradient, share)
            if self.centered:
                square = square - _move(state["grad_avg"], gradient, share).square()
            step = gradient / (square.sqrt() + epsilon)
            if self.momentum:
                step = state["momentum_buffer"].mul_(momentum).add_(step)
            parameter.sub_(rate * step)


Rule = SGDRule | AdamRule | RMSpropRule


def rule_for(optimizer: Optimizer, group: Group) -> Rule | None:
    """Return the rule for one of the optimizer's groups, or None if there is none."""
    kind = type(optimizer)
    if kind not in (SGD, Adam, AdamW, RMSprop) or group["differentiable"]:
        return None
    if kind is SGD:
        return SGDRule(group["maximize"], bool(group["momentum"]), group["nesterov"])
    if kind is RMSprop:
        return RMSpropRule(group["maximize"], bool(group["momentum"]), group["centered"])
    return AdamRule(group["maximize"], group["amsgrad"], group["decoupled_weight_decay"])


def _move(average: Tensor, value: Tensor, share: Tensor) -> Tensor:
    """Move a running average towards `value`, in place."""
    moved = average + share * (value - average)
    return average.copy_(moved)
