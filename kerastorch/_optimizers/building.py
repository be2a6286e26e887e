"""From what `compile` was given as an optimizer to a torch optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from kerastorch._messages import check_number, look_up, suggest
from kerastorch._modes import check_patterns, matches
from kerastorch._optimizers.fused import fused_options
from kerastorch._torch_private import new_optimizer
from kerastorch._tree import describe

NAMES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}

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


def check_rates(learning_rate: Any, names: list[str]) -> None:
    if isinstance(learning_rate, Mapping):
        check_patterns("learning_rate", learning_rate, names)
        for pattern, rate in learning_rate.items():
            check_number(f"learning_rate[{pattern!r}]", rate)
    elif learning_rate is not None:
        if hasattr(learning_rate, "factor"):
            raise TypeError(
                "learning_rate is a schedule, but must be a number. Pass the peak rate as "
                "learning_rate, and the schedule as scheduler=."
            )
        check_number("learning_rate", learning_rate)


def _groups(parameters: Mapping[str, nn.Parameter], rates: Mapping[str, float]) -> list[Any]:
    """Give each parameter to the first pattern that it matches, and the rest their own group."""
    groups: dict[str, Any] = {
        pattern: {"params": [], "lr": rate} for pattern, rate in rates.items()
    }
    rest: list[nn.Parameter] = []
    for name, parameter in parameters.items():
        # "*" means everything else, wherever it stands.
        fitting = sorted((p for p in rates if matches(name, p)), key=lambda p: p == "*")
        chosen: Any = groups[fitting[0]]["params"] if fitting else rest
        chosen.append(parameter)
    for pattern, group in groups.items():
        if not group["params"] and pattern != "*" and any(matches(n, pattern) for n in parameters):
            raise ValueError(
                f"learning_rate[{pattern!r}] would apply to nothing, since earlier patterns take "
                "all that it matches. Put the more specific pattern first."
            )
    return [group for group in (*groups.values(), {"params": rest}) if group["params"]]


def _check_options(optimizer_class: type, options: Mapping[str, Any]) -> None:
    accepted = inspect.signature(optimizer_class).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        return
    for name in options:
        if name not in accepted:
            known = [option for option in accepted if option != "params"]
            raise ValueError(
                f"{optimizer_class.__name__} has no option {name!r}.{suggest(name, known)} "
                f"Its options are: {', '.join(known)}."
            )


def build_optimizer(
    asked: Any,
    parameters: Mapping[str, nn.Parameter],
    learning_rate: Any,
    options: Mapping[str, Any],
) -> Optimizer:
    """`parameters` includes the frozen ones, so that thawing them needs no new optimizer."""
    if isinstance(asked, Optimizer):
        given = {**options, **({} if learning_rate is None else {"learning_rate": learning_rate})}
        if given:
            raise ValueError(
                f"The optimizer is a {type(asked).__name__} that is already built, so "
                f"{sorted(given)} would do nothing. Pass them to its constructor, or pass the "
                "optimizer by name."
            )
        optimizer = asked
        for group in optimizer.param_groups:  # Left as an earlier schedule ended, it may be 0.
            rate, peak = group.pop(SCHEDULED, (None, None))
            if peak is not None and rate == group["lr"]:
                set_group_rate(group, peak)
    else:
        optimizer = _build(asked, parameters, learning_rate, dict(options))
    if {id(p) for p in parameters_of(optimizer)}.isdisjoint(map(id, parameters.values())):
        raise ValueError(
            f"This {type(optimizer).__name__} holds none of the module's parameters, so training "
            "would change nothing. Build it from model.module.parameters(), or pass its name."
        )
    return optimizer


def _build(
    asked: Any, parameters: Mapping[str, nn.Parameter], learning_rate: Any, options: dict[str, Any]
) -> Optimizer:
    make = look_up("optimizer", asked, NAMES) if isinstance(asked, str) else asked
    if not callable(make) or (isinstance(make, type) and not issubclass(make, Optimizer)):
        raise TypeError(
            "optimizer must be a name such as 'adam', a torch optimizer or its class, or a "
            f"function from parameters to one, but got {describe(asked)}."
        )
    groups: list[Any] = list(parameters.values())
    if isinstance(learning_rate, Mapping):
        groups = _groups(parameters, learning_rate)
    elif learning_rate is not None:
        if "lr" in options:
            raise ValueError("Both learning_rate and optimizer_options['lr'] are given. Keep one.")
        options["lr"] = float(learning_rate)
    if isinstance(make, type):
        _check_options(make, options)
        options.update(fused_options(make, parameters.values(), options))
        if issubclass(make, torch.optim.Adagrad) and any(map(is_lazy, parameters.values())):
            raise ValueError(
                "Adagrad sizes its state at once, but the module has lazy layers with no size yet. "
                "Call predict() on one sample before compile()."
            )
        return new_optimizer(make, groups, **options)
    rate = options.pop("lr", None)
    if options:
        raise ValueError(
            f"The optimizer is a function, so {sorted(options)} would do nothing. "
            "Set them inside it, or pass the optimizer by name or class."
        )
    optimizer = make(groups)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"The optimizer function returned {describe(optimizer)}, not an optimizer.")
    for group in optimizer.param_groups if rate is not None else ():
        set_group_rate(group, rate)
    return optimizer
