"""Finding out before the first epoch, rather than after it, that a fit cannot do as it is told."""

import inspect
import math
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from kerastorch._base.messages import warn
from kerastorch._base.undo import dry_run
from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import Source
from kerastorch._engine.run import Run
from kerastorch._engine.step import Step
from kerastorch.exceptions import AdviceWarning
from kerastorch.losses._own import total_of

_NEEDS_TEST_STEP = "train_step is overridden, but validation runs test_step. Override that too."


def check_epochs(run: Run, validation_freq: object) -> None:
    """Warn of what waits for epochs that a run by steps does not have. A stream may be endless."""
    if run.max_steps is None or not run.repeats:
        return
    each = math.ceil((run.cursor.steps or 0) / run.window)
    epochs = math.ceil(run.max_steps / each) if each else 1
    why = f"this run has {epochs}" if each else "a stream that does not end is one epoch"
    last, fix = run.epoch + epochs, "" if each else " Or set steps_per_epoch."
    if run.validations and isinstance(validation_freq, int) and validation_freq > last:
        warn(
            f"validation_freq={validation_freq} counts epochs, and {why}, so only the last step is "
            f"validated. Pass validation_freq=kerastorch.Every(steps={validation_freq}).{fix}",
            AdviceWarning,
        )


def check_resumed(run: Run) -> None:
    """After a paused fit, refuse to begin another that the next job would resume."""
    if run.clock.back_up and not run.steps_done:
        raise RuntimeError(
            "This model's last fit was paused, and this is a new one. Its backup would keep the "
            "half-trained weights, even after the first fit has finished. End the script if "
            "history.paused. To train on from here all the same, set model.history.paused = False."
        )


def check_validation(tester: Step, training: Source, held_out: Source, half: bool) -> None:
    """`half` says that `train_step` is the user's own, and `test_step` is not."""
    module, family = tester.learner.module, tester.learner.family
    if half and inspect.getattr_static(module, "forward") is nn.Module.forward:
        raise TypeError(f"The module has no forward. {_NEEDS_TEST_STEP}")
    if not tester.options.has_loss and any(
        s.needs_validation for s in tester.updater.drivers.values()
    ):
        raise ValueError(
            "The scheduler ReduceLROnPlateau watches val_loss, but a detector has no loss in eval "
            "mode. Use the callback: ReduceLROnPlateau(monitor='val_map', mode='max')."
        )
    if not (isinstance(training, Arrays) and isinstance(held_out, Arrays)):
        return
    if held_out.arrays.y is None and training.arrays.y is not None:
        raise ValueError("validation_data has no targets. Pass validation_data=(x_val, y_val).")
    ours, theirs = training.arrays.sample_shapes(), held_out.arrays.sample_shapes()
    if tester.options.is_default and not half and _differ(ours, theirs, module):
        raise ValueError(
            f"Validation would fail after the first epoch. Its samples have the shapes {theirs}, "
            f"and the training samples {ours}. Prepare both alike, and nest several inputs: "
            "validation_data=((x1, x2), y)."
        )
    # Nothing else has run the module as `test_step` will, and only its output shows a loss.
    if half and tester.objective.module_loss and not tester.purpose.custom_loss:
        batch = held_out.first_rows(2)
        with suppress(RuntimeError, TypeError, AttributeError), dry_run(module):
            with tester.strategy.precision.autocast():
                output = family.run(batch.x, family.labels_for(batch.x, batch.y, tester.purpose))
            loss = total_of(output, tester.objective.term_weights)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise ValueError(
                    f"Neither compile() nor the module gives a loss. {_NEEDS_TEST_STEP}"
                )


def _differ(ours: dict[str, Any], theirs: dict[str, Any], module: nn.Module) -> bool:
    """Say whether the module is sure to refuse one of two kinds of sample. Lengths may vary."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    own, other = ours.get("['x']", ()), theirs.get("['x']")
    return type(module) is nn.Linear and bool(own) and (other is None or own[-1:] != other[-1:])
