"""Torch's optimizers as tensor formulas, for a compiled graph and for stacked fits.

A rule reads one parameter group. What it puts in its fields shapes the graph. The `count`
values of `numbers` are inputs of the graph, so a schedule or a grid search changes them for free.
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

    def apply(self, numbers: Sequence[Tensor], rows: list[Row], wide: torch.dtype) -> None:
        rate, decay, epsilon, first, second, log_first, log_second = numbers
        steps = torch.stack([state["step"].add_(1) for _, _, state in rows]).to(rate.device)
        sizes = rate / -(steps.to(wide) * log_first).expm1()
        scales = (-(steps.to(wide) * log_second).expm1()).rsqrt()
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

    def apply(self, numbers: Sequence[Tensor], rows: list[Row], wide: torch.dtype) -> None:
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


class Recipe(NamedTuple):
    """All that shapes an update."""

    places: tuple[tuple[int, ...], ...]  # By group: which of some tensors it trains.
    rules: tuple[Rule, ...]
    groups: tuple[int, ...]  # Which of the optimizer's groups these are: the others train nothing.
    clips_norm: bool
    clips_value: bool


def recipe_for(updater: Updater, tensors: Sequence[Tensor]) -> Recipe:
    optimizer = updater.optimizers[updater.names[0]]
    # The first place of a tied tensor stands for them all.
    known = {id(one): i for i, one in reversed(list(enumerate(tensors))) if one.requires_grad}
    found = [
        (places, rule, index)
        for index, group in enumerate(optimizer.param_groups)
        if (places := tuple(known[key] for key in map(id, group["params"]) if key in known))
        and (rule := rule_for(optimizer, group))
    ]
    places, rules, groups = (tuple(one[column] for one in found) for column in range(3))
    return Recipe(
        places, rules, groups, updater.clipnorm is not None, updater.clipvalue is not None
    )  # type: ignore[arg-type]


def hyperparameters(updater: Updater, recipe: Recipe) -> list[float]:
    """Return the two limits of clipping, then each group's numbers."""
    values = [updater.clipnorm or 0, updater.clipvalue or 0]
    groups = updater.optimizers[updater.names[0]].param_groups
    for rule, index in zip(recipe.rules, recipe.groups, strict=True):
        values += map(float, rule.numbers(groups[index]))
    return values


def update_all(
    recipe: Recipe,
    numbers: Sequence[Tensor],
    groups: list[list[Row]],
    total: Callable[[Tensor], Tensor] = torch.sum,
    wide: torch.dtype = torch.float64,
) -> list[Tensor]:
    """Clip and update in place, and return the clipped gradients. `total` sums one fit's values."""
    most_norm, most_value, *numbers = numbers
    found = [gradient for rows in groups for _, gradient, _ in rows]
    if recipe.clips_norm:  # The formula of torch.nn.utils.clip_grad_norm_.
        norm = torch.stack([total(gradient.square()) for gradient in found]).sum(0).sqrt()
        found = [gradient * (most_norm / (norm + 1e-6)).clamp(max=1) for gradient in found]
    if recipe.clips_value:
        found = [gradient.clamp(-most_value, most_value) for gradient in found]
    clipped = iter(found)
    for rows, rule in zip(groups, recipe.rules, strict=True):
        own, numbers = numbers[: rule.count], numbers[rule.count :]
        rows = [(p, -next(clipped) if rule.maximize else next(clipped), s) for p, _, s in rows]
        if rows:
            rule.apply(own, rows, wide)
    return found


def _move(average: Tensor, value: Tensor, share: Tensor) -> Tensor:
    """Move a running average towards `value`, in place."""
    moved = average + share * (value - average)
    return average.copy_(moved)
