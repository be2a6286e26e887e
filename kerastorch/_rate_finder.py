"""The learning-rate range test: train at rising rates, watch the loss, and undo it all."""

import copy
import math
import os
import random
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Sampler

from kerastorch._base.messages import check_count, check_number, warn
from kerastorch._base.random import keeping_random_state
from kerastorch._base.undo import keeping_layers, refill
from kerastorch._engine.learner import Learner
from kerastorch.callbacks import Callback
from kerastorch.callbacks._base import ModelLike
from kerastorch.callbacks._plots import plot_rate_sweep
from kerastorch.exceptions import AdviceWarning

_FIT_OPTIONS = ("check_finite", "class_weight", "loader_options", "sample_weight", "shuffle")
_WINDOW = 7  # Batches averaged, to see through their noise.
_LONGEST_SEARCHED = 256  # A longer list holds samples, rather than datasets or transforms.


@dataclass(frozen=True)
class RateSweep:
    """What `find_learning_rate` found.

    Attributes:
        suggestion: A tenth of the rate at which the loss was lowest.
        rates: The rates tried, up to where the loss blew up.
        losses: The loss at each of them, averaged with its neighbours.
    """

    suggestion: float
    rates: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a matplotlib figure of the loss against the rate, saved if `path` is given."""
        return plot_rate_sweep(self.rates, self.losses, self.suggestion, path)


class _Sweep(Callback):
    """Each epoch is one update, so its logged loss is that update's and no running mean."""

    def __init__(self, rates: list[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.model.learning_rate = self.rates[epoch]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if "loss" not in logs:
            raise ValueError(
                f"find_learning_rate watches 'loss', but train_step logs only {list(logs)}. "
                "Return the value to minimise under the key 'loss'."
            )
        if math.isfinite(logs["loss"]):
            self.losses.append(logs["loss"])
            first, last = fmean(self.losses[:_WINDOW]), fmean(self.losses[-_WINDOW:])
            self.model.stop_training = last - first > 3 * abs(first)
        else:
            self.model.stop_training = True


def find_learning_rate(
    model: ModelLike,
    learner: Learner,
    data: tuple[Any, Any, int | None],
    start: float,
    end: float,
    steps: int,
    fit_options: Mapping[str, Any],
) -> RateSweep:
    check_number("end", end, positive=True)
    check_number("start", start, positive=True, below=end)
    check_count("steps", steps, 2 * _WINDOW)
    if unknown := sorted(set(fit_options).difference(_FIT_OPTIONS)):
        raise TypeError(
            f"find_learning_rate got {unknown}. Of fit's arguments it takes {list(_FIT_OPTIONS)}."
        )
    sweep = _Sweep(np.geomspace(start, end, steps).tolist())
    updater = learner.compiled().updater
    if learner.run is not None or not updater.is_between_updates():
        raise RuntimeError(
            "find_learning_rate() cannot undo its steps in the middle of a fit() or of "
            "accumulating gradients. Call it before you train."
        )
    learner.check_trainable()  # It may widen weights, which must come before they are set aside.
    with keeping_random_state(model.device), ExitStack() as undo:
        _restore_generators(undo, [*data, *fit_options.values(), *_attributes(model, learner)])
        _restore_model(undo, model, learner)
        model.fit(
            *data,
            epochs=steps,
            steps_per_epoch=updater.accumulation_steps,
            verbose=0,
            callbacks=[sweep],
            **fit_options,
        )
    return _read(sweep)


def _attributes(model: ModelLike, learner: Learner) -> list[object]:
    """Return the modules, and what a subclass keeps beside them, such as a teacher network."""
    return [*learner.modules().values(), *(v for v in vars(model).values() if v is not learner)]


def _restore_generators(undo: ExitStack, roots: Iterable[object]) -> None:
    """Have `undo` put back the generators and samplers that `roots` hold, at any depth."""
    waiting, seen = list(roots), set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, torch.Tensor | type | ModuleType | Learner):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
        elif isinstance(value, np.random.RandomState):
            undo.callback(value.set_state, value.get_state(legacy=False))
        elif isinstance(value, np.random.Generator):
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            undo.callback(value.setstate, value.getstate())
        elif isinstance(value, dict | list | tuple):
            if len(value) <= _LONGEST_SEARCHED:
                waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            waiting += attributes.values()
            if isinstance(value, DataLoader | Sampler):  # Counts of passes, and lasting workers.
                undo.callback(refill, attributes, dict(attributes))


def _restore_model(undo: ExitStack, model: ModelLike, learner: Learner) -> None:
    """Have `undo` put the model back. A copy would double its memory and break closures."""
    updater = learner.compiled().updater
    undo.callback(refill, vars(model), dict(vars(model)))
    helpers = {id(one): one for one in _attributes(model, learner)}
    modules = [one for one in helpers.values() if isinstance(one, nn.Module)]
    for parameter in dict.fromkeys(p for module in modules for p in module.parameters()):
        undo.callback(setattr, parameter, "grad", parameter.grad)
        if is_lazy(parameter):
            undo.callback(_make_lazy, parameter, type(parameter), parameter.data)
        else:
            undo.callback(_assign, parameter, parameter.detach().to("cpu", copy=True))
    for helper in helpers.values():
        if isinstance(helper, nn.Module):
            undo.enter_context(keeping_layers(helper))
        elif type(helper) in (list, dict, set):
            undo.callback(refill, helper, copy.copy(helper))
        elif isinstance(helper, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            undo.callback(helper.load_state_dict, copy.deepcopy(helper.state_dict()))
    undo.callback(setattr, learner, "history", learner.history)
    learner.history = None
    undo.callback(setattr, updater, "rate_asked", updater.rate_asked)
    undo.callback(learner.load_state_dict, copy.deepcopy(learner.state_dict()))
    undo.callback(updater.set_drivers, updater.drivers)
    undo.callback(setattr, learner, "devices", learner.devices)
    updater.set_drivers({})
    learner.devices = [learner.device]


def _assign(parameter: torch.Tensor, value: torch.Tensor) -> None:
    parameter.detach().copy_(value)


def _make_lazy(parameter: torch.Tensor, kind: type[torch.Tensor], empty: torch.Tensor) -> None:
    """Undo `materialize`, so that the next fit draws the first weights where it would have."""
    parameter.data = empty
    parameter.__class__ = kind


def _read(sweep: _Sweep) -> RateSweep:
    raw, half = sweep.losses, _WINDOW // 2
    if len(raw) < _WINDOW:
        raise ValueError(
            f"The loss was NaN or infinite after {len(raw)} updates, at the rate "
            f"{sweep.rates[len(raw)]:.2g}. Pass a lower start=, or check the data and the loss."
        )
    # Centred, since a trailing mean would shift the curve towards higher rates.
    losses = [fmean(raw[max(0, i - half) : i + half + 1]) for i in range(len(raw))]
    lowest = losses.index(min(losses))
    noise = float(np.median(np.abs(np.diff(raw[: 2 * _WINDOW]))))
    if fmean(raw[:_WINDOW]) - losses[lowest] <= noise:
        warn(
            "The loss fell by no more than its noise at any rate, so the suggestion means little. "
            "Try a larger batch_size, more steps, or a wider range from start to end.",
            AdviceWarning,
        )
    elif lowest == len(sweep.rates) - 1:
        warn(
            f"The loss was still falling at end={sweep.rates[-1]:.2g}. Pass a higher end.",
            AdviceWarning,
        )
    return RateSweep(float(f"{sweep.rates[lowest] / 10:.2g}"), sweep.rates[: len(raw)], losses)
