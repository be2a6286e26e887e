"""`model(x)`: the module's tensors for one batch, outside the loops."""

from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._base.tree import named_leaves, with_leaves
from kerastorch._data.raw import map_paired, preprocess
from kerastorch._data.readers import is_frame
from kerastorch._engine.learner import Learner
from kerastorch._engine.modes import switch
from kerastorch._engine.target_units import restored


def call(learner: Learner, x: Any, training: bool | None) -> Any:
    """Run the module on one batch, in the mode that is asked for, and put its modes back."""
    check_choice("training", training, [None, True, False])
    module, lock = learner.module, learner.lock
    form = learner.batch_format(learner.strategy, None)

    step: Any = getattr(learner.this_thread, "step", None)
    in_step = step is not None and step.batch is not None
    # Within a step, the inputs are the module's already, and the output is in the step's units.
    is_raw = not (in_step or getattr(learner.this_thread, "is_predicting", False))
    if is_raw:
        x = map_paired(preprocess, learner.preprocessor, x, "x")

    def as_input(place: str, value: Any) -> Any:
        if is_frame(value):
            value = form.frames(place, value)
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.copy())  # It may be read-only, or run backwards.
        if not isinstance(value, Tensor):
            return value
        return form.cast(value, is_input=True).to(learner.device)

    def run() -> Any:
        with learner.strategy.precision.autocast():
            output = learner.forward(with_leaves(x, starmap(as_input, named_leaves(x, "x"))))
        return (
            restored(learner, output) if is_raw or (in_step and step.options.unscales) else output
        )

    def run_training() -> Any:
        learner.note_resting_layers()
        put_back = switch(module, True)
        try:
            learner.keep_training()
            return run()
        finally:
            put_back()

    if training is None and in_step:
        return run()
    if training:
        return lock.exclusive(run_training)
    lock.enter_eval(module)
    try:
        with lock.turn:
            return run()
    finally:
        lock.leave_eval()
