"""Training and evaluation modes, and the parts of a module that are frozen."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatchcase

from torch import nn

from kerastorch import _torch_private
from kerastorch._messages import suggest, warn

BATCH_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
)
_TRAIN, _SETATTR = nn.Module.train, nn.Module.__setattr__


def set_mode(module: nn.Module, training: bool, frozen: set[str]) -> None:
    module.train(training)
    if training and frozen:
        for name, part in module.named_modules():
            if name in frozen:
                part.training = False


def in_mode(module: nn.Module, training: bool, frozen: set[str]) -> AbstractContextManager[None]:
    """Switch mode as a hand-written loop does, and put each submodule's own mode back after."""
    parts = _torch_private.submodules(module)
    if training or not all(map(_only_has_a_flag, parts)):
        return _through_train(module, training, frozen)
    return _FlagsDown(parts)


def _only_has_a_flag(part: nn.Module) -> bool:
    kind = type(part)
    return kind.train is _TRAIN and kind.__setattr__ is _SETATTR and "train" not in part.__dict__


class _FlagsDown:
    """Eval mode in a tenth of the time of `train`, which matters when predicting one row."""

    def __init__(self, parts: list[nn.Module]) -> None:
        self._before = [(part.__dict__, part.training) for part in parts]

    def __enter__(self) -> None:
        for attributes, _ in self._before:
            attributes["training"] = False

    def __exit__(self, *exception: object) -> None:
        for attributes, was_training in self._before:
            attributes["training"] = was_training


@contextmanager
def _through_train(module: nn.Module, training: bool, frozen: set[str]) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    try:
        set_mode(module, training, frozen)
        yield
    finally:
        # Through train(), since an override may do more than set the flag.
        module.train(before[0][1])
        for part, was_training in before:
            if part.training != was_training:
                part.training = was_training


def warn_of_overridden_statistics(module: nn.Module, frozen: set[str]) -> None:
    """Warn when training is about to undo a `.eval()` that was meant to hold BatchNorm still."""
    if not module.training:
        return
    resting = {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, BATCH_NORMS) and not part.training and name not in frozen
    }
    if not resting:
        return
    with in_mode(module, True, frozen):
        woken = [name for name, part in resting.items() if part.training]
    if woken:
        warn(
            f"The BatchNorm layer {woken[0]!r} is in eval mode, but training calls module.train(), "
            f"so its statistics will change. To hold them, call model.freeze({woken[0]!r}) or "
            "freeze the whole part; to train them without this warning, call module.train()."
        )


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
