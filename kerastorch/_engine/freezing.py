"""What stays as it is while the rest trains: frozen layers, and those that rest in eval mode."""

from collections.abc import Iterator, Sequence
from glob import escape
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import nn

from kerastorch._base.layers import BATCH_NORMS, matches, parameters_in, parts_of, set_frozen
from kerastorch._engine.modes import switch
from kerastorch._families.hugging_face import pretrained_in

_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class TrainableFlags:
    """Keras's `layer.trainable = False`, which on a module or a parameter only sets an attribute.

    Each flag that has changed since the last look is obeyed: outer layers first, parameters last.
    """

    def __init__(self, module: nn.Module, frozen: set[str]) -> None:
        self._seen: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()
        self._of_weights: dict[int, bool] = {}  # By id. Tensors cannot be weak keys.
        self.obey(module, frozen, is_first=True)

    def obey(self, module: nn.Module, frozen: set[str], is_first: bool = False) -> bool:
        """Freeze and unfreeze as the flags say, and return whether any had changed."""
        parts = parts_of(module)
        layers = [part for part in parts if "trainable" in part.__dict__ and self._is_new(part)]
        weights = [
            (one, bool(flag))
            for one in parameters_in(parts)
            if _is_flag(flag := one.__dict__.get("trainable"))
            and flag != self._of_weights.get(id(one))
        ]
        if not (layers or weights):
            return False
        for part in layers:
            if isinstance(flag := part.trainable, bool | np.bool_):
                continue
            if is_first and flag:  # A 1 may be a count, which `show` must not overwrite.
                self._seen[part] = flag
            else:
                part.__dict__["trainable"] = bool(flag)
        for name, part in _flagged(module):
            patterns = [escape(name)] if name else []
            # A True that was there from the start may be the layer's own word for something else.
            is_request = not (is_first and part.trainable) or name in frozen
            if self._is_new(part) and is_request:
                freeze(module, patterns, frozen, not part.trainable)
        for weight, trains in weights:
            if not trains:
                weight.requires_grad, weight.grad = False, None
            elif not is_first:
                weight.requires_grad = True
        self.show(module, frozen)
        return True

    def parts(self) -> list[nn.Module]:
        """Return the layers that have had a flag."""
        return list(self._seen)

    def _is_new(self, part: nn.Module) -> bool:
        flag = part.__dict__.get("trainable")
        if flag is np.True_:  # Unless it follows a False, it is the one that `show` has set.
            return self._seen.get(part) is False
        return _is_flag(flag) and self._seen.get(part) is not flag

    def show(self, module: nn.Module, frozen: set[str]) -> None:
        """Make each flag say what holds now, so that it means the same in a copy or a file."""
        for name, part in _flagged(module):
            is_mixed = any(not name or one.startswith(f"{name}.") for one in frozen)
            # NumPy's True reads the same, and lets us notice a plain True that is set over it.
            flag = False if name in frozen else np.True_ if is_mixed else True
            self._seen[part] = part.__dict__["trainable"] = flag
        for one in parameters_in(parts_of(module)):
            if _is_flag(one.__dict__.get("trainable")):
                self._of_weights[id(one)] = one.__dict__["trainable"] = one.requires_grad


def _is_flag(value: object) -> bool:
    return value is not None and isinstance(value, (int, np.bool_, np.integer)) and value in (0, 1)


def _flagged(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, part in module.named_modules():
        if isinstance(part.__dict__.get("trainable"), bool | np.bool_):
            yield name, part


def freeze(module: nn.Module, patterns: Sequence[str], frozen: set[str], on: bool) -> None:
    """What is unfrozen gets the module's mode back, or it would seem to rest on purpose."""
    set_frozen(module, patterns, frozen, on)
    for name, part in () if on else module.named_modules():
        weights = [f"{name}.{key}".lstrip(".") for key, _ in part.named_parameters(recurse=False)]
        is_hit = any(matches(one, p) for one in [name, *weights] for p in patterns or ["*"])
        if is_hit and name not in frozen:
            part.training = module.training


def resting_layers(module: nn.Module, frozen: set[str]) -> set[str]:
    """Return the layers that the user has put in eval mode to stay, or raise if that is unclear."""
    if all(part.training for part in parts_of(module)):
        return set()
    resting: set[str] = set()
    unclear: dict[str, nn.Module] = {}
    for top, branch, parent in _branches_in_eval(module, "", None):
        parts = dict(branch.named_modules(prefix=top))
        # peft wraps a frozen model as it was loaded, which is in eval mode.
        is_singled_out = parent is not None and not type(parent).__module__.startswith("peft.")
        if is_singled_out and (_has_statistics(branch) or _is_frozen(branch)):
            resting |= {name for name, part in parts.items() if not part.training}
            continue
        is_as_loaded = parent is None or pretrained_in(branch) is not None
        for name, part in parts.items():
            if _has_statistics(part) and not part.training and name not in frozen:
                if _is_frozen(part):
                    resting.add(name)
                elif not is_as_loaded:
                    unclear[name] = part
    if unclear:
        _refuse_to_wake(module, unclear)
    return resting - frozen


def _branches_in_eval(
    module: nn.Module, name: str, parent: nn.Module | None
) -> Iterator[tuple[str, nn.Module, nn.Module | None]]:
    if not module.training:
        yield name, module, parent
        return
    for key, child in module.named_children():
        yield from _branches_in_eval(child, f"{name}.{key}".lstrip("."), module)


def _has_statistics(part: nn.Module) -> bool:
    return isinstance(part, BATCH_NORMS + _INSTANCE_NORMS) and part.track_running_stats


def _is_frozen(part: nn.Module) -> bool:
    trains = [parameter.requires_grad for parameter in part.parameters()]
    return bool(trains) and not any(trains)


def _refuse_to_wake(module: nn.Module, unclear: dict[str, nn.Module]) -> None:
    put_back = switch(module, True)  # An override of train() may keep them in eval mode.
    woken = [name for name, part in unclear.items() if part.training]
    put_back()
    if woken:
        raise ValueError(
            f"The layer {woken[0]!r} is in a part that is in eval mode but whose weights train, so "
            "it is unclear whether its statistics should change. To train it all, call "
            "model.module.train() first. To hold it still, call "
            f"model.freeze({woken[0]!r}), or freeze the whole part."
        )
