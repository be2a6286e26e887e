"""The settings of a fit, as plain data that is the same in every process."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import torch

from kerastorch._base.every import Every
from kerastorch.callbacks._base import Callback
from kerastorch.optimizers._groups import settings_of

_LONGEST_ARRAY = 100


def plain(value: Any) -> Any:
    """Return numbers, texts and their containers by value, and any other object by its name."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        is_short = np.prod(value.shape) <= _LONGEST_ARRAY
        return value.tolist() if is_short else f"array of shape {tuple(value.shape)}"
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(plain(key)): plain(one) for key, one in value.items() if one is not None}
    if isinstance(value, list | tuple):
        return [plain(one) for one in value]
    if isinstance(value, Every | PathLike | torch.dtype | range):
        return str(value)
    if isinstance(value, partial):
        return plain(value.func)
    return getattr(value, "__name__", type(value).__name__)


def _arguments(value: Any) -> Any:
    """Return the arguments that an object was made with, as far as it keeps them by name."""
    if isinstance(value, Mapping):
        return {key: found for key, one in value.items() if (found := _arguments(one))}
    if isinstance(value, list | tuple):
        return found if any(found := [_arguments(one) for one in value]) else None
    if isinstance(value, partial):
        return value.keywords
    if hasattr(value, "__dict__") and not hasattr(value, "__name__"):
        with suppress(ValueError, TypeError):  # A compiled class has no signature.
            # A torch scheduler counts its steps in `last_epoch`.
            names = inspect.signature(type(value)).parameters.keys() - {"optimizer", "last_epoch"}
            found = {name: getattr(value, name, None) for name in sorted(names)}
            return {name: one for name, one in found.items() if not inspect.ismethod(one)}
    return None


def run_settings(callback: Callback) -> dict[str, Any]:
    """Return the arguments of `compile` and `fit`, and where the training runs."""
    state, model = callback.fit_state, callback.model
    given = state.settings
    options = {name: _arguments(given.get(name)) for name in ("loss", "scheduler", "regularizers")}
    settings = {
        **given,
        **{f"{name}_options": plain(found) or None for name, found in options.items()},
        **state.arguments,
        "module": type(model.module),
        "epochs": callback.params["epochs"],
        "steps_per_epoch": callback.params["steps"],
        "max_steps": state.max_steps,
        "device": model.device.type,
        "workers": model.worker_count,
    }
    return dict(plain(settings))


def optimizer_settings(callback: Callback) -> dict[str, Any]:
    """Return the rate, the weight decay and the other options: by name, for several optimizers."""
    found: dict[str, dict[str, Any]] = {}
    optimizers = callback.model.optimizers
    for name, optimizer in optimizers.items():
        options = {key: one for key, one in settings_of(optimizer).items() if key != "optimizer"}
        for key in ("learning_rate", "weight_decay"):
            found.setdefault(key, {})[name] = options.pop(key, None)
        found.setdefault("optimizer_options", {})[name] = options
    if len(optimizers) == 1:
        return dict(plain({key: one.popitem()[1] for key, one in found.items()}))
    return dict(plain(found))


def unlogged(settings: Mapping[str, Any], logged: Mapping[str, Any], step: int) -> dict[str, Any]:
    """Return what a run lacks of `settings`. It cannot change one, so a new value gets a suffix."""
    found = {}
    for key, value in settings.items():
        prefix = f"{key}.from_step_"
        steps = [name[len(prefix) :] for name in logged if name.startswith(prefix)]
        latest = max(filter(str.isdecimal, steps), key=int, default=None)
        name = key if latest is None else prefix + latest
        if name not in logged:
            found[key] = value
        elif f"{prefix}{step}" not in logged and str(logged[name]) not in map(
            str, (value, plain(value))
        ):
            found[f"{prefix}{step}"] = value
    return found
