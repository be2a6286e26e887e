"""From what `compile` was given as an optimizer to a torch optimizer."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kerastorch._base.messages import check_number, look_up, plain_name, suggest, warn
from kerastorch._base.tree import describe
from kerastorch.exceptions import AdviceWarning
from kerastorch.optimizers._groups import (
    SCHEDULED,
    Grouping,
    parameters_of,
    set_group_rate,
    split,
)
from kerastorch.optimizers._muon import MuonWithAdamW, check_sized, outer_matrices
from kerastorch.optimizers._recipe import Optimizer as Recipe
from kerastorch.optimizers._recipe import arrange, note_built, options_of
from kerastorch.optimizers._stepping import fused_options

NAMES = {
    name.lower(): value
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
}

# Keras's default and torch's, where they are ten times apart or more.
_DEFAULT_RATES = {
    "SGD": (0.01, 0.001),
    "RMSprop": (0.001, 0.01),
    "Adagrad": (0.001, 0.01),
    "Adadelta": (0.001, 1.0),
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
    options = _with_rate(options, rate)
    grouping = Grouping(options, module, of_losses)
    if isinstance(asked, str):
        look_up("optimizer", asked, NAMES)
    # Before they are built, Keras's layers may hold nothing but their integer seeds.
    has_floats = any(p.is_floating_point() or p.is_complex() for p in own.values())
    if asked is None or not (has_floats or of_losses):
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
        if isinstance(one, Optimizer | Recipe):
            _check_unused(one, options)
        if isinstance(one, Optimizer):
            _adopt(one)
        elif isinstance(one, Recipe):
            one = _follow(one, list(floats.values()), module, of_losses, construct)
        else:
            if "lr" not in options:
                _warn_of_default_rate(one)
            one = _build(one, list(floats.values()), grouping, module, construct)
        if {id(p) for p in parameters_of(one)}.isdisjoint(map(id, floats.values())):
            raise ValueError(
                f"This {type(one).__name__} holds none of the module's parameters, so training "
                "would change nothing. Build it from model.module.parameters(), or pass its name."
            )
        optimizers[name] = one
    return optimizers


def _warn_of_default_rate(asked: object) -> None:
    for name, (of_keras, of_torch) in _DEFAULT_RATES.items():
        if isinstance(asked, str) and plain_name(asked) == name.lower():
            warn(
                f"No learning_rate is given, so {asked!r} has torch's default of {of_torch}, where "
                f"Keras has {of_keras}. Pass learning_rate=, or kerastorch.optimizers.{name}() for "
                "Keras's defaults.",
                AdviceWarning,
            )


def _with_rate(options: Mapping[str, Any], rate: Any) -> dict[str, Any]:
    if isinstance(decay := options.get("weight_decay"), Real):
        options = {**options, "weight_decay": float(decay)}
    if rate is None:
        return dict(options)
    if hasattr(rate, "factor"):
        raise TypeError(
            "learning_rate is a schedule, but must be a number. Pass the peak rate as "
            "learning_rate, and the schedule as scheduler=."
        )
    if "lr" in options:
        raise ValueError("Both learning_rate and optimizer_options['lr'] are given. Keep one.")
    if not isinstance(rate, Mapping):
        check_number("learning_rate", rate)
    return {**options, "lr": rate if isinstance(rate, Mapping) else float(rate)}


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


def _check_unused(optimizer: Optimizer | Recipe, options: Mapping[str, Any]) -> None:
    if given := sorted("learning_rate" if name == "lr" else name for name in options):
        raise ValueError(
            f"The optimizer is a {type(optimizer).__name__} that is already built, so {given} "
            "would do nothing. Pass them to its constructor, or pass the optimizer by name."
        )


def _adopt(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:  # Left as an earlier schedule ended, it may be 0.
        if isinstance(group.get(SCHEDULED), tuple):  # Schedule-free optimizers have that key too.
            rate, peak = group.pop(SCHEDULED)
            if rate == group["lr"]:
                set_group_rate(group, peak)


def _follow(
    recipe: Recipe,
    parameters: list[nn.Parameter],
    module: nn.Module,
    of_losses: Mapping[str, nn.Parameter],
    construct: Construct,
) -> Optimizer:
    grouping = Grouping(options_of(recipe), module, of_losses)
    groups = arrange(recipe, grouping.groups(parameters), grouping.shared, module)
    optimizer = _construct(recipe._kind, groups, parameters, grouping.shared, construct)
    note_built(recipe, optimizer)
    return optimizer


def _construct(
    kind: type,
    groups: list[Any],
    parameters: list[nn.Parameter],
    options: Mapping[str, Any],
    construct: Construct,
) -> Optimizer:
    if issubclass(kind, torch.optim.Adagrad | MuonWithAdamW):
        check_sized(parameters, kind.__name__)
    return construct(kind, groups, **{**options, **fused_options(kind, parameters, options)})


def _build(
    asked: Any,
    parameters: list[nn.Parameter],
    grouping: Grouping,
    module: nn.Module,
    construct: Construct,
) -> Optimizer:
    """`parameters` includes the frozen ones, so that thawing them needs no new optimizer."""
    make = look_up("optimizer", asked, NAMES) if isinstance(asked, str) else asked
    if isinstance(make, type) and issubclass(make, Recipe):
        raise TypeError(f"optimizer is the class {make.__name__}. Pass {make.__name__}().")
    if not callable(make) or (isinstance(make, type) and not issubclass(make, Optimizer)):
        is_keras = type(make).__module__.startswith("keras.")
        raise TypeError(
            "optimizer must be a name such as 'adam', one of kerastorch.optimizers, a torch "
            "optimizer or its class, or a function from parameters to one, but got "
            + (f"Keras's own {type(make).__name__}." if is_keras else f"{describe(asked)}.")
        )
    groups, options = grouping.groups(parameters), dict(grouping.shared)
    if make is torch.optim.Muon:
        check_sized(parameters, "Muon")
    if make is torch.optim.Muon and any(parameter.ndim != 2 for parameter in parameters):
        _check_options(make, {k: value for k, value in options.items() if k != "adamw_options"})
        make, groups = MuonWithAdamW, split(groups, outer_matrices(module), use_muon=False)
    if isinstance(make, type):
        _check_options(make, {**options, **grouping.patterns})
        return _construct(make, groups, parameters, options, construct)
    rate = options.pop("lr", None)
    if options:
        raise ValueError(
            f"The optimizer is a function, so {sorted(options)} would do nothing. "
            "Set them inside it, or pass the optimizer by name or class."
        )
    optimizer = make(groups)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"The optimizer function returned {describe(optimizer)}, not an optimizer.")
    _check_taken(optimizer, groups, grouping)
    for group in optimizer.param_groups if rate is not None else ():
        set_group_rate(group, rate)
    return optimizer


def _check_taken(optimizer: Optimizer, groups: list[Any], grouping: Grouping) -> None:
    """Refuse decays by pattern that a function's optimizer would not apply."""
    if "weight_decay" in grouping.patterns:
        held = {id(p): g.get("weight_decay") for g in optimizer.param_groups for p in g["params"]}
        kept = (held.get(id(p)) == g.get("weight_decay") for g in groups for p in g["params"])
        if "weight_decay" not in optimizer.defaults or not all(kept):
            raise ValueError(
                f"The function's {type(optimizer).__name__} does not use the groups that "
                "weight_decay has made. Build it from the function's argument, with a class that "
                "has weight_decay."
            )
