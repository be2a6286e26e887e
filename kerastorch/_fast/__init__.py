"""Shortcuts. Each gives the engine's own result, to rounding, and the engine works without them."""

from collections.abc import Callable
from typing import Any

import torch

from kerastorch._base.isolation import open_blocks
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.protocols import Trainer
from kerastorch._engine.step import Step
from kerastorch._fast.backward import DirectBackward
from kerastorch._fast.channels_last import with_channels_last
from kerastorch._fast.compiled.step import CompiledStep
from kerastorch._fast.fused import FusedUpdate
from kerastorch._fast.stacked.member import Member
from kerastorch._fast.stacked.pool import current_task
from kerastorch._fast.threads import OneThreadIfTiny
from kerastorch._fast.torch_private import new_optimizer

__all__ = ["add_shortcuts", "faster_trainer", "new_optimizer", "with_channels_last"]


def add_shortcuts(step: Step) -> None:
    """These use torch's private API, so they are for the CPU, where we have run them."""
    updater, on_cpu = step.updater, step.strategy.device.type == "cpu"
    if not on_cpu:
        updater.shortcuts = {}
    elif not updater.shortcuts:
        updater.shortcuts = {name: FusedUpdate(one) for name, one in updater.optimizers.items()}
    if on_cpu and type(step.strategy) is Strategy:
        step.strategy = DirectBackward(**vars(step.strategy))
    step.call_module = with_channels_last(step.learner.module, step.call_module)


def faster_trainer(
    step: Step, default: Callable[..., Any] | None, say: Callable[[str], None] | None
) -> Trainer | None:
    """Return what trains in place of the eager step, if anything.

    `default` is `Model.test_step`, or None if the model has a training step of its own. `say`
    prints, and is None outside a fit.
    """
    compiles = step.learner.compiled().settings.jit_compile
    compiled = CompiledStep(step, default, say) if compiles else None
    trainer: Trainer | None = compiled
    if torch.get_num_threads() > 1 and say is not None and default is not None:
        trainer = OneThreadIfTiny(step, compiled or step)
    # Only a fit with random numbers of its own, as an estimator's has, may wait for others.
    if (task := current_task()) is not None and say is not None and open_blocks():
        return Member(step, default, trainer or step, task)
    return trainer
