"""Picking a module's parts, by kind and by name pattern."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._base.messages import suggest

BATCH_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d),
)
CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
LAZY_IMAGE_CONVOLUTIONS = (nn.LazyConv2d, nn.LazyConv3d)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
# With these, a table's rows are signals or tokens, and activations dwarf the inputs.
_NOT_FOR_TABLES = (
    *(*CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase),
    *(nn.MultiheadAttention, nn.Embedding, torch.jit.ScriptModule),
)


def parts_of(module: nn.Module) -> list[nn.Module]:
    """Return `module.modules()`, level by level, in a third of the time: it builds no names."""
    found, seen = [module], {id(None), id(module)}
    try:
        for part in found:
            for child in part._modules.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)  # type: ignore[arg-type]
    except AttributeError:  # The name is private to torch.
        return list(module.modules())
    return found


def parameters_in(parts: list[nn.Module]) -> list[nn.Parameter]:
    """Return the parameters that these layers hold directly. A shared one comes more than once."""
    try:
        return [one for part in parts for one in part._parameters.values() if one is not None]
    except AttributeError:
        return [one for part in parts for one in part.parameters(recurse=False)]


def layers_apart(module: nn.Module) -> list[tuple[str, nn.Module | nn.Parameter]]:
    """Return what attributes hold but torch has not registered, as in a plain list, by name."""
    named = dict(module.named_modules())
    seen = {*map(id, named.values()), *map(id, module.parameters())}
    waiting = [
        (f"{name}.{key}".lstrip("."), value, 0)
        for name, part in named.items()
        for key, value in vars(part).items()
        if key not in _OF_EVERY_MODULE
    ]
    found = []
    for name, value, depth in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, nn.Module | nn.Parameter):
            found.append((name, value))
        elif isinstance(value, dict | list | tuple | set) and depth < 3 and len(value) <= 1024:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [(f"{name}[{key!r}]", one, depth + 1) for key, one in items]
    return found


def first_parameter(module: nn.Module) -> nn.Parameter | None:
    """Return the first of `module.parameters()`, which is nearly always down the first children."""
    part: Any = module
    try:
        for _ in range(8):
            for parameter in part._parameters.values():
                return parameter if parameter is not None else next(module.parameters(), None)
            part = next(iter(part._modules.values()), None)
    except AttributeError:  # The last part had no child, or torch has changed these names.
        pass
    return next(module.parameters(), None)


def find_layer(
    module: nn.Module,
    layers: Sequence[nn.Module],
    name: str | None,
    index: int | None,
    aliases: Mapping[Any, nn.Module],
) -> nn.Module:
    """Return the submodule with a dotted name or one of `aliases`, or the one at `index`."""
    if (name is None) == (index is None) or not isinstance(name, str | None):
        raise ValueError(f"get_layer takes a name or index=, but got {name=} and {index=}.")
    if index is not None:
        if not -len(layers) <= index < len(layers):
            raise ValueError(f"get_layer got {index=}, but the model has {len(layers)} layers.")
        return layers[index]
    named: dict[Any, nn.Module] = {**dict(module.named_modules(remove_duplicate=False)), **aliases}
    if name not in named:
        children = list(aliases) or [child for child, _ in module.named_children()]
        raise ValueError(
            f"There is no layer named {name!r}.{suggest(str(name), named)} A layer's name is its "
            f"attribute's, and the module has {children}."
        )
    return named[name]


def has_large_activations(module: nn.Module) -> bool:
    return any(isinstance(part, _NOT_FOR_TABLES) for part in module.modules())


def activation_size(module: nn.Module, width: int) -> int:
    """Return about how many numbers the widest layer makes of a table's row of this width."""
    shapes = [p.shape for p in module.parameters() if not is_lazy(p) and p.ndim > 1]
    widest = max((shape.numel() // (min(shape[-2:]) or 1) for shape in shapes), default=1)
    # A first layer that does not take the whole row may be applied to each feature.
    by_feature = bool(shapes) and len(shapes[0]) == 2 and shapes[0][1] != width
    return max(1, widest) * (width if by_feature else 1)


def matches(name: str, pattern: str) -> bool:
    """Say whether a glob matches a dotted name, or a submodule that the name lies in."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def check_patterns(what: str, patterns: Iterable[str], names: Sequence[str]) -> None:
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{what} takes name patterns such as 'backbone.*', one an argument, "
                f"but got a {type(pattern).__name__}."
            )
        if not any(matches(name, pattern) for name in names):
            roots = list(dict.fromkeys(name.split(".")[0] for name in names if name))
            raise ValueError(
                f"{what}: the pattern {pattern!r} matches nothing.{suggest(pattern, names)} "
                f"The module's names start with: {', '.join(roots)}."
            )


def set_frozen(module: nn.Module, patterns: Sequence[str], frozen: set[str], freeze: bool) -> None:
    """Freeze or thaw what `patterns` match, keeping the submodules' names in `frozen`."""
    patterns = patterns or ["*"]
    parameters = dict(module.named_parameters(remove_duplicate=False))
    parts = dict(module.named_modules(remove_duplicate=False))
    check_patterns("freeze" if freeze else "unfreeze", patterns, [*parameters, *parts])

    def hit(name: str) -> bool:
        return any(matches(name, pattern) for pattern in patterns)

    chosen = {id(parameter) for name, parameter in parameters.items() if hit(name)}
    for parameter in parameters.values():
        if id(parameter) in chosen and (parameter.is_floating_point() or parameter.is_complex()):
            parameter.requires_grad = not freeze
            if freeze:
                parameter.grad = None  # An optimizer would go on applying the last one.
    named = {id(part) for name, part in parts.items() if hit(name)}
    for name, part in parts.items():
        own = [id(parameter) in chosen for parameter in part.parameters(recurse=False)]
        whole = id(part) in named or (own and all(own)) or hit(f"{name}.")
        # A container's own forward may hold dropout, which what trains inside it must get.
        holds_trained = any(
            p.requires_grad for child in part.children() for p in child.parameters()
        )
        if holds_trained or (whole and not freeze):
            frozen.discard(name)
        elif whole:
            frozen.add(name)
