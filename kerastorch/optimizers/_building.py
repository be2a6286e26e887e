"""From what `compile` was given as an optimizer to a torch optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from kerastorch._base.layers import check_patterns, matches
from kerastorch._base.messages import check_number, look_up, suggest, warn
from kerastorch._base.tree import describe
from kerastorch.optimizers._fusing import fused_options
from kerastorch.optimizers._rates import SCHEDULED, parameters_of, set_group_rate

NAMES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}

SINGLE = "optimizer"  # The name of the optimizer, where there is only one.
Construct = Callable[..., Optimizer]  # Called with an optimizer's class, and then its arguments.


def construct_plainly(kind: Callable[..., Optimizer], parameters: Any, **options: Any) -> Optimizer:
    return kind(parameters, **options)


def build_optimizers(
    asked: Any,
    module: nn.Module,
    of_losses: dict[str, nn.Parameter],
    rate: Any,
    options: Mapping[str, Any],
    construct: Construct,
) -> dict[str, Optimizer]:
    """Return the optimizers by name. The first also trains the parameters `of_losses`."""
    own = dict(module.named_parameters())
    _check_rates(rate, [*own, *of_losses])
    if isinstance(asked, str):
        look_up("optimizer", asked, NAMES)
    if asked is None or not (own or of_losses):
        return {}
    parts = {SINGLE: own}
    if isinstance(asked, Mapping):
        submodules = dict(module.named_modules(remove_duplicate=False))
        if not asked or set(asked).difference(submodules):
            raise ValueError(
                f"The keys of optimizer must name submodules, but got {list(asked)}. The module's "
                f"are {[name for name, _ in module.named_children()]}."
            )
        parts = {name: dict(submodules[name].named_parameters(prefix=name)) for name in asked}
    optimizers: dict[str, Optimizer] = {}
    for name, parameters in parts.items():
        parameters = parameters if optimizers else {**parameters, **of_losses}
        floats = {k: p for k, p in parameters.items() if p.is_floating_point() or p.is_complex()}
        one = asked[name] if isinstance(asked, Mapping) else asked
        if isinstance(one, Optimizer):
            _adopt(one, rate, options)
        else:
            one = _build(one, floats, rate, dict(options), construct)
        if {id(p) for p in parameters_of(one)}.isdisjoint(map(id, floats.values())):
            raise ValueError(
                f"This {type(one).__name__} holds none of the module's parameters, so training "
                "would change nothing. Build it from model.module.parameters(), or pass its name."
            )
        optimizers[name] = one
    held = {id(p) for optimizer in optimizers.values() for p in parameters_of(optimizer)}
    # An optimizer that the user built may hold any part of the module, as in their own loop.
    unassigned = {k: p for k, p in own.items() if not any(matches(k, part) for part in parts)}
    expected = {**(unassigned if isinstance(asked, Mapping) else {}), **of_losses}
    if held.difference(map(id, [*own.values(), *of_losses.values()])):
        expected |= own  # It may be from before a layer was replaced.
    if left := [name for name, p in expected.items() if p.requires_grad and id(p) not in held]:
        warn(
            f"No optimizer holds the parameter {left[0]!r}, so it will not be trained. "
            "Give it to one, or set its requires_grad to False."
        )
    return optimizers


def _check_rates(learning_rate: Any, names: list[str]) -> None:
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
    members: dict[str, list[nn.Parameter]] = {pattern: [] for pattern in rates}
    rest: list[nn.Parameter] = []
    for name, parameter in parameters.items():
        # "*" means everything else, wherever it stands.
        fitting = sorted((p for p in rates if matches(name, p)), key=lambda p: p == "*")
        (members[fitting[0]] if fitting else rest).append(parameter)
    for pattern, group in members.items():
        if not group and pattern != "*" and any(matches(n, pattern) for n in parameters):
            raise ValueError(
                f"learning_rate[{pattern!r}] would apply to nothing, since earlier patterns take "
                "all that it matches. Put the more specific pattern first."
            )
    groups = [{"params": own, "lr": rates[pattern]} for pattern, own in members.items() if own]
    return [*groups, {"params": rest}] if rest else groups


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


def _adopt(optimizer: Optimizer, learning_rate: Any, options: Mapping[str, Any]) -> None:
    given = {**options, **({} if learning_rate is None else {"learning_rate": learning_rate})}
    if given:
        raise ValueError(
            f"The optimizer is a {type(optimizer).__name__} that is already built, so "
            f"{sorted(given)} would do nothing. Pass them to its constructor, or pass the "
            "optimizer by name."
        )
    for group in optimizer.param_groups:  # Left as an earlier schedule ended, it may be 0.
        rate, peak = group.pop(SCHEDULED, (None, None))
        if peak is not None and rate == group["lr"]:
            set_group_rate(group, peak)


def _build(
    asked: Any,
    parameters: Mapping[str, nn.Parameter],
    learning_rate: Any,
    options: dict[str, Any],
    construct: Construct,
) -> Optimizer:
    """`parameters` includes the frozen ones, so that thawing them needs no new optimizer."""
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
        return construct(make, groups, **options)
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
