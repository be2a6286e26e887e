"""Finding out before the first epoch, rather than after it, that validation cannot work."""

from typing import TYPE_CHECKING

from torch import nn
from torch.nn.parameter import is_lazy

from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import Source
from kerastorch._hints import with_hints
from kerastorch._steps.eager import Step
from kerastorch._undo import rehearsal
from kerastorch._workers import ALONE

if TYPE_CHECKING:
    from kerastorch._model import Model

_NEEDS_TEST_STEP = "train_step is overridden, but validation runs test_step. Override that too."


def try_validation(model: "Model", training: Source, held_out: Source) -> None:
    """Rehearse one batch, but only where the first training step says nothing about it."""
    module, own_step = model.module, model._overrides("test_step")
    half_custom = model._overrides("train_step") and not own_step
    if half_custom and type(module).forward is nn.Module.forward and "forward" not in vars(module):
        raise TypeError(f"The module has no forward. {_NEEDS_TEST_STEP}")
    if not isinstance(training, Arrays) or not isinstance(held_out, Arrays):
        return
    if held_out.table.y is None and training.table.y is not None:
        raise ValueError("validation_data has no targets. Pass validation_data=(x_val, y_val).")
    ours, theirs = training.table.sample_shapes(), held_out.table.sample_shapes()
    if own_step or any(map(is_lazy, module.parameters())) or (ours == theirs and not half_custom):
        return
    step = Step(model, held_out, ALONE, training=False)
    try:
        with with_hints(), step.active(), rehearsal(module):
            step(next(held_out.batches()))
    except Exception as error:
        fix = (
            _NEEDS_TEST_STEP
            if ours == theirs
            else f"Its samples have the shapes {theirs}, and the training samples {ours}. Prepare "
            "both alike, and nest several inputs: validation_data=((x1, x2), y)."
        )
        raise ValueError(f"Validation would fail after the first epoch: {error}\n{fix}") from error
