"""What `compile` builds from its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kerastorch._messages import look_up, warn
from kerastorch._modes import matches
from kerastorch._optimizers.building import NAMES, build_optimizer, check_rates, parameters_of
from kerastorch._optimizers.scheduling import build_scheduling
from kerastorch._precision import Precision
from kerastorch._steps.objective import Objective
from kerastorch._steps.settings import Settings
from kerastorch._steps.updater import Updater
from kerastorch.schedules import Schedule

SINGLE = "optimizer"  # The name of the optimizer, where there is only one.


@dataclass
class Setup:
    settings: Settings  # Gives this setup again. Functions are replaced by what they built.
    objective: Objective
    precision: Precision
    updater: Updater


def build_setup(settings: Settings, module: nn.Module, device: torch.device) -> Setup:
    settings.check()
    objective = Objective(settings)
    precision = Precision(settings.precision, device)
    precision.check_weights(module)
    own: dict[str, nn.Parameter] = dict(module.named_parameters())
    of_losses: dict[str, nn.Parameter] = {}
    for key, loss in objective.modules().items():
        held = set(map(id, [*own.values(), *of_losses.values()]))
        named = loss.to(device).named_parameters(prefix=key)
        of_losses.update({name: p for name, p in named if id(p) not in held})
    optimizers = _build_optimizers(settings, module, own, of_losses)
    schedulers = _by_name("scheduler", settings.scheduler, list(optimizers))
    schedulings = {
        name: build_scheduling(scheduler, optimizers[name], settings.scheduler_interval)
        for name, scheduler in schedulers.items()
        if scheduler is not None
    }
    known = [*own.values(), *of_losses.values()]
    updater = Updater(optimizers, schedulings, settings, precision, known)
    return Setup(_without_functions(settings, updater), objective, precision, updater)


def _by_name(argument: str, given: Any, names: list[str]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    if unknown := set(given).difference(names):
        raise ValueError(
            f"{argument} has the keys {sorted(unknown)}, but the optimizers are named {names}."
        )
    return dict(given)


def _build_optimizers(
    settings: Settings,
    module: nn.Module,
    own: dict[str, nn.Parameter],
    of_losses: dict[str, nn.Parameter],
) -> dict[str, Optimizer]:
    asked, rate = settings.optimizer, settings.learning_rate
    check_rates(rate, [*own, *of_losses])
    options = dict(settings.optimizer_options or {})
    if settings.weight_decay is not None:
        options["weight_decay"] = float(settings.weight_decay)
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
        optimizers[name] = build_optimizer(one, floats, rate, options)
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


def _without_functions(settings: Settings, updater: Updater) -> Settings:
    """A lambda can be neither saved nor pickled, but what it built can."""

    def is_plain(given: Any) -> bool:
        if isinstance(given, Mapping):
            return all(map(is_plain, given.values()))
        return isinstance(given, str | type | Schedule | None)

    if not updater.optimizers or (is_plain(settings.optimizer) and is_plain(settings.scheduler)):
        return settings
    return as_built(settings, updater)


def as_built(settings: Settings, updater: Updater) -> Settings:
    """Return `settings` with the very optimizers and schedulers that they gave."""

    def as_given(built: dict[str, Any]) -> Any:
        several = built and isinstance(settings.optimizer, Mapping)
        return dict(built) if several else next(iter(built.values()), None)

    schedulers = {name: scheduling.scheduler for name, scheduling in updater.schedulings.items()}
    return replace(
        settings,
        optimizer=as_given(updater.optimizers),
        scheduler=as_given(schedulers),
        scheduler_interval=settings.scheduler_interval if schedulers else None,
        learning_rate=None,
        weight_decay=None,
        optimizer_options=None,
    )
