"""Parameter groups, from rates and decays that are given by pattern."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from kerastorch._base.messages import check_number
from kerastorch._base.parameter_patterns import pick

_ARGUMENTS = {"lr": "learning_rate", "weight_decay": "weight_decay"}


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
