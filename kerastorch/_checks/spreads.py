"""A `predict_step` that returns a spread, which would be turned back as a value of the target."""

import copy
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import map_tensors
from kerastorch._base.undo import dry_run, refill
from kerastorch._devices.shards import is_sharded
from kerastorch._engine.learner import Learner
from kerastorch._engine.target_units import TargetUnits
from kerastorch.preprocessing import Preprocessor, Standardize

Step = Callable[[Any], Any]
_PASSED = "predict_step returns no spread"


def refusing_spreads(model: object, learner: Learner, step: Step) -> Step:
    """Return `step`, such that it is tried on its first batch, unless it has passed before."""
    is_due = _PASSED not in learner.warned and not is_sharded(learner.module)

    def checked(batch: Any) -> Any:
        nonlocal is_due
        if is_due:
            is_due = False
            learner.lock.exclusive(_check, model, learner, step, batch)
        return step(batch)

    return checked


def _check(model: object, learner: Learner, step: Step, batch: Any) -> None:
    """A spread stays as it is when the module's output is shifted, and grows when it is scaled."""
    answer, is_found = partial(_answer, model, learner, step, batch), False
    with suppress(Exception):  # The real pass says what is wrong.
        answers = answer(1, 0), answer(1, 1), answer(2, 0)
        for (scaler, plain), (_, shifted), (_, doubled) in zip(*answers, strict=True):
            # With no mean to add, only a variance goes wrong.
            only_scales = isinstance(scaler, Standardize) and not scaler.mean.any()
            for factor in (4,) if only_scales else (2, 4):
                is_spread = torch.isclose(shifted, plain, 0.01, 1e-5)
                is_spread &= torch.isclose(doubled, factor * plain, 0.01, 1e-5)
                is_found |= bool((is_spread.all(0) & (plain.abs() > 1e-4).any(0)).any())
        if not is_found:
            learner.warned.add(_PASSED)
    if is_found:
        raise ValueError(
            "predict_step returns a spread or a difference of the module's outputs, such as their "
            "std(). target_preprocessor turns what the step returns back as values of the target, "
            "which would give a wrong number. Return the outputs themselves, such as "
            "torch.stack(samples, 1), and compute the spread from what predict() gives."
        )


def _answer(
    model: object, learner: Learner, step: Step, batch: Any, factor: int, shift: int
) -> list[tuple[Preprocessor, Tensor]]:
    """Return what would be turned back if the module's output were changed so. Leave no mark."""
    found: list[tuple[Preprocessor, Tensor]] = []

    def change(one: Tensor) -> Tensor:
        return one * factor + shift if one.is_floating_point() else one

    def note(scaler: Preprocessor, values: Tensor) -> Tensor:
        found.append((scaler, values.to("cpu", torch.float32, copy=True)))
        return values

    with dry_run(learner.module), ExitStack() as undo:  # The first also takes the hook off.
        for held in (vars(model), *vars(model).values()):
            if type(held) in (dict, list, set):
                undo.callback(refill, held, copy.copy(held))
        learner.module.register_forward_hook(lambda *given: map_tensors(change, given[2]))
        TargetUnits(learner).restored(step(map_tensors(torch.clone, batch)), 0, note)
    return found
