"""Training for a trial: afterwards the model, its data and the random state are as they were."""

import copy
import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Sampler

from kerastorch._base.layers import layers_apart
from kerastorch._base.random import keeping_random_state
from kerastorch._base.undo import keeping_layers, refill
from kerastorch._engine.learner import Learner

_LONGEST_SEARCHED = 256  # A longer list holds samples, rather than datasets or transforms.


def refuse_during_training(learner: Learner, method: str) -> None:
    if learner.run is not None or not learner.compiled().updater.is_between_updates():
        raise RuntimeError(
            f"{method}() cannot undo its steps in the middle of a fit() or of accumulating "
            "gradients. Call it before you train."
        )


@contextmanager
def rolled_back(model: object, learner: Learner, data: Iterable[object]) -> Iterator[ExitStack]:
    """Let the block train in this process. It may add to what is undone."""
    with keeping_random_state(learner.device), ExitStack() as undo:
        _restore_generators(undo, [*data, *_attributes(model, learner)])
        _restore_model(undo, model, learner)
        yield undo


def _attributes(model: object, learner: Learner) -> list[object]:
    """Return the modules, and what is kept beside them, such as a teacher network."""
    beside = [value for value in vars(model).values() if value is not learner]
    return [*learner.modules().values(), *beside, *dict(layers_apart(learner.module)).values()]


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


def _restore_model(undo: ExitStack, model: object, learner: Learner) -> None:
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
    learner.devices = [learner.device]


def _assign(parameter: torch.Tensor, value: torch.Tensor) -> None:
    parameter.detach().copy_(value)


def _make_lazy(parameter: torch.Tensor, kind: type[torch.Tensor], empty: torch.Tensor) -> None:
    """Undo `materialize`, so that the next fit draws the first weights where it would have."""
    parameter.data = empty
    parameter.__class__ = kind
