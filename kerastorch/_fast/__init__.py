"""Shortcuts. Each gives the engine's own result, to rounding, and the engine works without them."""

from kerastorch._engine.step import Step
from kerastorch._fast.channels_last import with_channels_last
from kerastorch._fast.compiled.step import CompiledStep
from kerastorch._fast.fused import FusedUpdate
from kerastorch._fast.torch_private import new_optimizer

__all__ = ["CompiledStep", "add_shortcuts", "new_optimizer", "with_channels_last"]


def add_shortcuts(step: Step) -> None:
    """These use torch's private API, so they are for the CPU, where we have run them."""
    updater, on_cpu = step.updater, step.strategy.device.type == "cpu"
    if not on_cpu:
        updater.shortcuts = {}
    elif not updater.shortcuts:
        updater.shortcuts = {name: FusedUpdate(one) for name, one in updater.optimizers.items()}
    step.call_module = with_channels_last(step.learner.module, step.call_module)
