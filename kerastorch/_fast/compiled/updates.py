"""Torch's optimizers as tensor formulas, for a compiled graph and for stacked fits.

A rule reads one parameter group. What it puts in its fields shapes the graph. The `count`
values of `numbers` are inputs of the graph, so a schedule or a grid search changes them for free.
Rules work in the gradient's own memory: on a stack, a new tensor costs more than the arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from kerastorch._engine.updater import Updater

Group = dict[str, Any]
Row = tuple[Tensor, Tensor, dict[str, Tensor]]  # A parameter, its gradient and its state.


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

    def apply(self, numbers: Sequence[Tensor], rows: list[Row], wide: torch.dtype) -> None:
        rate, decay, momentum, share = numbers
        for parameter, gradient, state in rows:
            step = gradient.addcmul_(parameter, decay)
            if self.momentum:
                velocity = state["momentum_buffer"].mul_(momentum).addcmul_(step, share)
                step = step.addcmul_(velocity, momentum) if self.nesterov else velocity
            parameter.addcmul_(step, -rate)


@dataclass(frozen=True)
class AdamRule:
    maximize: bool
    amsgrad: bool
    decoupled: bool
    floors: bool  # Beside epsilon, the root of the smallest number is nothing.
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

    def apply(self, numbers: Sequence[Tensor], rows: list[Row], wide: torch.dtype) -> None:
        rate, decay, epsilon, first, second, log_first, log_second = numbers
        steps = torch.stack([state["step"].add_(1) for _, _, state in rows]).to(rate.device)
        sizes = rate / -(steps.to(wide) * log_first).expm1()
        roots = (-(steps.to(wide) * log_second).expm1()).sqrt()
        # Stacking stores them. Otherwise the compiler works them out again for every element.
        shifts, scales = torch.stack([epsilon * roots, 1 / (sizes * roots)]).to(rate.dtype)
        for index, (parameter, gradient, state) in enumerate(rows):
            if self.decoupled:
                parameter.mul_(1 - rate * decay)
            else:
                gradient.addcmul_(parameter, decay)
            mean = state["exp_avg"].lerp_(gradient, first)
            square = state["exp_avg_sq"].lerp_(gradient.mul_(gradient), second)
            if self.amsgrad:
                square = state["max_exp_avg_sq"].clamp_(min=square)
            # MKL takes ten times as long over the root of 0, which a dead unit has.
            least = torch.finfo(square.dtype).tiny * self.floors
            spread = torch.clamp(square, min=least, out=gradient).sqrt_()
            spread.add_(shifts[index]).mul_(scales[index])
            parameter.addcdiv_(mean, spread, value=-1)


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

    def apply(self, numbers: Sequence[Tensor], rows: list[Row], wide: torch.dtype) -> None:
        rate, decay, epsilon, share, momentum = numbers
        for parameter, gradient, state in rows:
            state["step"].add_(1)
            gradient.addcmul_(parameter, decay)
            square = state["square_avg"].lerp_(gradient * gradient, share)
            if self.centered:
                square = square - state["grad_avg"].lerp_(gradient, share).square()
            step = gradient.div_(square.sqrt().add_(epsilon))
            if self.momentum:
                step = state["momentum_buffer"].mul_(momentum).add_(step)
            parameter.addcmul_(step, -rate)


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
    floors = bool(group["eps"] >= 1e-12)
    return AdamRule(group["maximize"], group["amsgrad"], group["decoupled_weight_decay"], floors)


class UpdatePlan(NamedTuple):
    """All that shapes an update."""

    places: tuple[tuple[int, ...], ...]  # By group: which of some tensors it trains.
    rules: tuple[Rule, ...]
    groups: tuple[int, ...]  # Which of the optimizer's groups these are: the others train nothing.
    clips_norm: bool
    clips_value: bool


def plan_for(updater: Updater, tensors: Sequence[Tensor]) -> UpdatePlan:
    optimizer = updater.optimizers[updater.names[0]]
    # The first place of a tied tensor stands for them all.
    known = {id(one): i for i, one in reversed(list(enumerate(tensors))) if one.requires_grad}
    found = [
        (places, rule, index)
        for index, group in enumerate(optimizer.param_groups)
        if (places := tuple(known[key] for key in map(id, group["params"]) if key in known))
        and (rule := rule_for(optimizer, group))
    ]
    columns: list[Any] = [tuple(one[column] for one in found) for column in range(3)]
    clips = updater.clipnorm is not None, updater.clipvalue is not None
    return UpdatePlan._make([*columns, *clips])


def hyperparameters(updater: Updater, plan: UpdatePlan) -> list[float]:
    """Return the two limits of clipping, then each group's numbers."""
    values = [updater.clipnorm or 0, updater.clipvalue or 0]
    groups = updater.optimizers[updater.names[0]].param_groups
    for rule, index in zip(plan.rules, plan.groups, strict=True):
        values += map(float, rule.numbers(groups[index]))
    return values


def clip(
    plan: UpdatePlan,
    numbers: Sequence[Tensor],
    gradients: list[Tensor],
    total: Callable[[Tensor], Tensor] = torch.sum,
) -> Tensor | None:
    """Clip in place, and return the norm if it was needed. `total` sums one fit's values."""
    norm = None
    if plan.clips_norm:  # The formula of torch.nn.utils.clip_grad_norm_.
        norm = torch.stack([total(gradient.square()) for gradient in gradients]).sum(0).sqrt()
    for gradient in gradients:
        if norm is not None:
            gradient.mul_((numbers[0] / (norm + 1e-6)).clamp(max=1))
        if plan.clips_value:
            gradient.clamp_(-numbers[1], numbers[1])
    return norm


def update(
    plan: UpdatePlan,
    numbers: Sequence[Tensor],
    groups: list[list[Row]],
    wide: torch.dtype = torch.float64,
) -> None:
    """Update in place. The gradients are overwritten."""
    numbers = numbers[2:]
    for rows, rule in zip(groups, plan.rules, strict=True):
        own, numbers = numbers[: rule.count], numbers[rule.count :]
        for _, gradient, _ in rows if rule.maximize else ():
            gradient.neg_()
        if rows:
            rule.apply(own, rows, wide)
