"""Parameter groups: making them from patterns, and reading and setting their rates."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kerastorch._base.messages import check_number
from kerastorch._base.parameter_patterns import pick

_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}
SCHEDULED = "scheduled_lr"  # In a group: the rate that one of our schedules last set, and its peak.
# In a group: Keras's weight decay, for a class whose `weight_decay` is added to the gradient.
DECAY = "decoupled_decay"
_DEVICE_OPTIONS = ("fused", "foreach", "capturable", "differentiable")
_SHOWN = "_learning_rate_shown"
_UNDONE_BY = "_learning_rate_undone_by"
# What a Keras script may set on its optimizer, and where torch's has it.
_SETTINGS = {
    "lr": "Set learning_rate.",
    "momentum": "Set 'momentum' in each of its param_groups.",
    "weight_decay": "Set 'weight_decay' in each of its param_groups.",
    "epsilon": "Set 'eps' in each of its param_groups.",
    **dict.fromkeys(["beta_1", "beta_2"], "Set 'betas' in each of its param_groups."),
    **dict.fromkeys(["clipnorm", "clipvalue", "global_clipnorm"], "Pass it to compile()."),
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


def guard_rate(optimizer: Optimizer, scheduler: str | None) -> None:
    """Name the scheduler that would undo a rate set by hand, or say that there is none."""
    vars(optimizer)[_UNDONE_BY] = scheduler


def check_settable(optimizer: Optimizer) -> None:
    if scheduler := vars(optimizer).get(_UNDONE_BY):
        raise ValueError(
            f"The learning rate cannot be set, as the scheduler {scheduler} would undo that at its "
            "next step. Call compile() again with the new rate, or use one of "
            "kerastorch.schedules, which scale their curve to a rate that you set."
        )


def sync_rate(optimizer: Optimizer) -> bool:
    """Keep `optimizer.learning_rate` true, and say whether someone had set it.

    It is a plain attribute, since a property would need another class than torch's.
    """
    attributes = vars(optimizer)
    if _SHOWN not in attributes and hasattr(optimizer, "learning_rate"):
        return False  # The optimizer's class has an attribute of that name.
    if not attributes.keys().isdisjoint(_SETTINGS):
        _refuse_ignored_settings(optimizer)
    shown = attributes.get(_SHOWN)
    was_set = shown is not None and attributes.get("learning_rate", shown) != shown
    if was_set:
        rate, attributes["learning_rate"] = attributes["learning_rate"], shown
        rate = rate.item() if hasattr(rate, "item") else rate
        check_number("optimizer.learning_rate", rate)
        check_settable(optimizer)
        set_rate([optimizer], rate)
    attributes["learning_rate"] = attributes[_SHOWN] = get_rate(optimizer)
    return bool(was_set)


def _refuse_ignored_settings(optimizer: Optimizer) -> None:
    if not type(optimizer).__module__.startswith("torch."):
        return  # Another library's class may read them.
    for name in sorted(vars(optimizer).keys() & _SETTINGS):
        value = vars(optimizer).pop(name)  # So that the model can still be saved and trained.
        if any(group.get(name) != value for group in optimizer.param_groups):
            raise ValueError(
                f"optimizer.{name} has been set to {value!r}, but torch's optimizers ignore such "
                f"an attribute. {_SETTINGS[name]}"
            )


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's class and options as plain values, in a list where groups differ.

    Under a scheduler that works from a peak or a first rate, `learning_rate` is that rate.
    """
    columns: dict[str, list[Any]] = {}
    for group in optimizer.param_groups:
        peak = group.get("max_lr", group.get("initial_lr", group.get("lr")))
        if isinstance(group.get(SCHEDULED), tuple):
            peak = group[SCHEDULED][1]
        options = {key: group[key] for key in optimizer.defaults if key in group and key != "lr"}
        if decay := group.get(DECAY, group.get("weight_decay")):
            options["weight_decay"] = decay
        for key, value in {"learning_rate": peak, **options}.items():
            if value is not None and key not in _DEVICE_OPTIONS:
                columns.setdefault(key, []).append(_plain(value))
    merged = {k: one[0] if one.count(one[0]) == len(one) else one for k, one in columns.items()}
    return {"optimizer": type(optimizer).__name__, **merged}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else value
