"""Settings that differ by parameter: `{"*.bias": 0, nn.LayerNorm: 0, "*": 0.05}`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from kerastorch._base.layers import check_patterns, matches


def _is_class_key(key: Any) -> bool:
    kinds = key if isinstance(key, tuple) and key else (key,)
    return all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds)


def pick(
    what: str, keys: Iterable[Any], module: nn.Module, others: Mapping[str, nn.Parameter]
) -> dict[int, Any]:
    """Return, by each parameter's `id`, the first of `keys` that matches it.

    A key is a glob of names, or module classes, which match all the parameters within such a
    module. `"*"` takes the rest, wherever it stands. `others` are parameters outside `module`.
    """
    named = {**dict(module.named_parameters()), **others}
    taken: dict[int, Any] = {}
    for key in sorted(keys, key=lambda key: key == "*"):
        if isinstance(key, str):
            check_patterns(what, [key], list(named))
            found = [parameter for name, parameter in named.items() if matches(name, key)]
        elif _is_class_key(key):
            found = [
                p for one in module.modules() if isinstance(one, key) for p in one.parameters()
            ]
        else:
            raise TypeError(
                f"The keys of {what} are name patterns such as 'backbone.*', or module classes "
                f"such as nn.LayerNorm, but got {key!r}."
            )
        if not found:
            kinds = {type(part).__name__ for part in module.modules() if part._parameters}
            raise ValueError(
                f"{what}: the class {key!r} matches nothing. The layers that have parameters are: "
                f"{', '.join(sorted(kinds))}."
            )
        if key != "*" and all(id(parameter) in taken for parameter in found):
            raise ValueError(
                f"{what}[{key!r}] would apply to nothing, since earlier patterns take all that it "
                "matches. Put the more specific pattern first."
            )
        for parameter in found:
            taken.setdefault(id(parameter), key)
    return taken
