"""Finding out before the first epoch, rather than after it, that validation cannot work."""

import inspect
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import Source
from kerastorch._steps.eager import Step
from kerastorch._undo import refill, rehearsal
from kerastorch._workers import ALONE
from kerastorch.losses._resolve import NoLossError

if TYPE_CHECKING:
    from kerastorch._model import Model

_NEEDS_TEST_STEP = "train_step is overridden, but validation runs test_step. Override that too."


def try_validation(model: "Model", training: Source, held_out: Source) -> None:
    """Rehearse two rows, but only where the first training step says nothing about validation."""
    module, own_step = model.module, model._overrides("test_step")
    half_custom = model._overrides("train_step") and not own_step
    if half_custom and inspect.getattr_static(module, "forward") is nn.Module.forward:
        raise TypeError(f"The module has no forward. {_NEEDS_TEST_STEP}")
    if not isinstance(training, Arrays) or not isinstance(held_out, Arrays):
        return
    if held_out.table.y is None and training.table.y is not None:
        raise ValueError("validation_data has no targets. Pass validation_data=(x_val, y_val).")
    ours, theirs = training.table.sample_shapes(), held_out.table.sample_shapes()
    may_lack_loss = half_custom and model._state.compiled().objective.own_loss
    if own_step or any(map(is_lazy, module.parameters())) or (ours == theirs and not may_lack_loss):
        return
    error = _rehearse(model, held_out)
    if may_lack_loss and isinstance(error, NoLossError):
        raise ValueError(f"{error}\n{_NEEDS_TEST_STEP}") from error
    # If training rows fail too, the model may only be waiting for a callback or its first step.
    if error is not None and ours != theirs and _rehearse(model, training) is None:
        raise ValueError(
            f"Validation would fail after the first epoch: {error}\nIts samples have the shapes "
            f"{theirs}, and the training samples {ours}. Prepare both alike, and nest several "
            "inputs: validation_data=((x1, x2), y)."
        ) from error


def _rehearse(model: "Model", source: Arrays) -> Exception | None:
    step = Step(model, source, ALONE, training=False)
    try:
        with ExitStack() as stack:
            stack.callback(refill, vars(model), dict(vars(model)))
            stack.enter_context(step.active())
            for module in model._state.modules().values():
                stack.enter_context(rehearsal(module))
            step(source.first_rows(2))
    except Exception as error:
        return error
    return None
