"""Reading and setting the rates of an optimizer's parameter groups."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

SCHEDULED = "scheduled_lr"  # In a group: the rate that one of our schedules last set, and its peak.


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_rate(optimizer: Optimizer) -> float:
    """Return the first group's rate, passing over groups that a rate of 0 holds still."""
    for group in optimizer.param_groups:
        if rate := float(group.get("lr") or 0.0):
            return rate
    return 0.0


def set_group_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = float(rate)


def remember_rates(groups: list[dict[str, Any]]) -> None:
    """Call it before all rates become 0, which would wipe their proportions out."""
    if any(group["lr"] for group in groups):
        for group in groups:
            group["remembered_lr"] = float(group["lr"])


def set_rate(optimizers: list[Optimizer], rate: float) -> None:
    """Give the first group that moves `rate`, and keep the others in proportion to it."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if len(groups) == 1:
        return set_group_rate(groups[0], rate)
    remember_rates(groups)
    # A torch scheduler that has brought the rates to 0 has left initial_lr.
    rates = [float(group.get("remembered_lr", group.get("initial_lr", 0))) for group in groups]
    first = next(filter(None, rates), 0)
    for group, own in zip(groups, rates, strict=True):
        set_group_rate(group, rate * (own / first) if first else rate)
