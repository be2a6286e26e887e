"""Parameter groups: making them from patterns, and reading and setting their rates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kerastorch._base.messages import check_number, plain_name, warn
from kerastorch._base.parameter_patterns import pick

_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}
SCHEDULED = "scheduled_lr"  # In a group: the rate that one of our schedules last set, and its peak.
_SHOWN = "_learning_rate_shown"
_TOLD = "_attributes_warned_of"
# What a Keras script may set on its optimizer, and where torch's has it.
_SETTINGS = {
    "lr": "Set learning_rate.",
    "momentum": "Set 'momentum' in each of its param_groups.",
    "weight_decay": "Set 'weight_decay' in each of its param_groups.",
    "epsilon": "Set 'eps' in each of its param_groups.",
    **dict.fromkeys(["beta_1", "beta_2"], "Set 'betas' in each of its param_groups."),
    **dict.fromkeys(["clipnorm", "clipvalue", "global_clipnorm"], "Pass it to compile()."),
}
# Keras's default and torch's, where they are ten times apart or more.
_DEFAULT_RATES = {
    "SGD": (0.01, 0.001),
    "RMSprop": (0.001, 0.01),
    "Adagrad": (0.001, 0.01),
    "Adadelta": (0.001, 1.0),
}


class Grouping:
    """Splits `options` into those that are `shared`, and those that make groups."""

    def __init__(
        self, options: Mapping[str, Any], module: nn.Module, others: Mapping[str, nn.Parameter]
    ) -> None:
        self.shared = dict(options)
        self.patterns: dict[str, Mapping[Any, float]] = {}
        self._keys: dict[str, dict[int, Any]] = {}
        for option, argument in _ARGUMENTS.items():
            if isinstance(options.get(option), Mapping):
                given = self.patterns[option] = self.shared.pop(option)
                self._keys[option] = pick(argument, given, module, others)
                for key, value in given.items():
                    check_number(f"{argument}[{key!r}]", value)

    def groups(self, parameters: list[nn.Parameter]) -> list[Any]:
        """Return a group for each pair of keys, in the keys' order. With no keys, `parameters`."""
        if not self.patterns:
            return parameters
        groups: dict[tuple[int, ...], dict[str, Any]] = {}
        for parameter in parameters:
            keys = {option: taken.get(id(parameter)) for option, taken in self._keys.items()}
            place = tuple([*self.patterns[option], None].index(k) for option, k in keys.items())
            own = {option: self.patterns[option][k] for option, k in keys.items() if k is not None}
            groups.setdefault(place, {"params": [], **own})["params"].append(parameter)
        return [groups[place] for place in sorted(groups)]


def as_groups(groups: list[Any]) -> list[dict[str, Any]]:
    return groups if groups and isinstance(groups[0], dict) else [{"params": groups}]


def split(groups: list[Any], chosen: set[int], **options: Any) -> list[dict[str, Any]]:
    """Move the parameters whose `id` is `chosen` into further groups, which have `options`."""
    halves = [
        {**group, **own, "params": [p for p in group["params"] if (id(p) in chosen) == is_chosen]}
        for is_chosen, own in ((False, {}), (True, options))
        for group in as_groups(groups)
    ]
    return [group for group in halves if group["params"]]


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


def sync_rate(optimizer: Optimizer) -> bool:
    """Keep `optimizer.learning_rate` true, and say whether someone had set it.

    It is a plain attribute, since a property would need another class than torch's own.
    """
    own = vars(optimizer)
    if _SHOWN not in own and hasattr(optimizer, "learning_rate"):
        return False  # It is the optimizer's own.
    if not own.keys().isdisjoint(_SETTINGS) and type(optimizer).__module__.startswith("torch."):
        for name in sorted((own.keys() & _SETTINGS) - own.setdefault(_TOLD, set())):
            own[_TOLD].add(name)
            warn(f"optimizer.{name} has been set, but torch ignores that. {_SETTINGS[name]}")
    was_set = _SHOWN in own and own.get("learning_rate", own[_SHOWN]) != own[_SHOWN]
    if was_set:
        rate, own["learning_rate"] = own["learning_rate"], own[_SHOWN]
        rate = rate.item() if hasattr(rate, "item") else rate
        check_number("optimizer.learning_rate", rate)
        set_rate([optimizer], rate)
    own["learning_rate"] = own[_SHOWN] = get_rate(optimizer)
    return bool(was_set)


def warn_of_default_rate(asked: Any) -> None:
    for name, (of_keras, of_torch) in _DEFAULT_RATES.items():
        if isinstance(asked, str) and plain_name(asked) == name.lower():
            warn(
                f"No learning_rate is given, so {asked!r} has torch's default of {of_torch}, where "
                f"Keras has {of_keras}. Pass learning_rate=, or kerastorch.optimizers.{name}() for "
                "Keras's defaults."
            )


def warn_of_trainable(module: nn.Module, warned: set[str]) -> None:
    """Warn of a `layer.trainable` that is not so. It is no error: the layer may own that name."""
    for name, part in module.named_modules():
        asked = vars(part).get("trainable")
        if not isinstance(asked, bool) or name in warned:
            continue
        trains = [parameter.requires_grad for parameter in part.parameters()]
        if trains and any(trains) != asked:
            warned.add(name)
            call = f"model.{'unfreeze' if asked else 'freeze'}({repr(name) if name else ''})"
            warn(
                f"{f'The layer {name!r}' if name else 'The module'} has trainable={asked}, but "
                f"torch ignores that, and its parameters {'stay frozen' if asked else 'will train'}"
                f". Call {call} instead."
            )
