"""Putting a `fit` together: its arguments, its data and its `Run`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from kerastorch import _checks
from kerastorch._assembly.calls import Assembly
from kerastorch._base.messages import check_choice, check_count
from kerastorch._data.batch import Source
from kerastorch._data.cursor import Cursor
from kerastorch._data.sources import (
    DataArguments,
    open_source,
    open_split,
    validation_arguments,
)
from kerastorch._engine import loops
from kerastorch._engine.run import Run, Validation
from kerastorch.callbacks import History
from kerastorch.callbacks._display import Display
from kerastorch.callbacks._history import without_model
from kerastorch.callbacks._list import CallbackList


@dataclass(frozen=True)
class FitArguments:
    data: DataArguments
    epochs: int
    verbose: Any
    callbacks: Any
    validation_split: float
    validation_data: Any
    class_weight: Mapping[int, float] | str | None
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | Collection[int]

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, 0)
        check_count("initial_epoch", self.initial_epoch, 0)
        check_choice("shuffle", self.data.shuffle, [True, False])
        for name in ("steps_per_epoch", "validation_steps", "validation_batch_size"):
            check_count(name, getattr(self, name), optional=True)
        freq = self.validation_freq
        for epoch in freq if isinstance(freq, Collection) else [freq]:
            check_count("validation_freq", epoch)
        if self.initial_epoch > self.epochs:
            raise ValueError(
                f"initial_epoch={self.initial_epoch} is past epochs={self.epochs}, so nothing "
                "would be trained. epochs is the number of the last epoch, not how many to add."
            )
        if self.validation_split and self.validation_data is not None:
            raise ValueError("Both validation_split and validation_data are given. Keep one.")


def fit(assembly: Assembly, arguments: FitArguments) -> History:
    learner, strategy = assembly.learner, assembly.learner.strategy
    if learner.run is not None:
        raise RuntimeError("fit() was called while this model is in fit(). Use train_on_batch.")
    display = Display(arguments.verbose, strategy.workers.rank)
    hooks = CallbackList(arguments.callbacks, with_history=True)
    assembly.check_trainable(strategy)
    source, held_out = _open(assembly, arguments, not hooks.may_change_data())
    validation = None
    if held_out is not None:
        freq = arguments.validation_freq
        epochs = freq if isinstance(freq, Collection) else range(0, arguments.epochs + 1, freq)
        tester = assembly.step(held_out, strategy, training=False)
        validation = Validation(tester, held_out, arguments.validation_steps, epochs)
        half = assembly.overrides("train_step") and not assembly.overrides("test_step")
        _checks.check_validation(tester, source, held_out, half, assembly.overrides("compute_loss"))
    elif any(one.needs_validation for one in learner.compiled().updater.schedulings.values()):
        raise ValueError(
            "The scheduler ReduceLROnPlateau watches val_loss, but this run has no validation. "
            "Pass validation_data or validation_split to fit()."
        )
    step = assembly.step(source, strategy, True, arguments.class_weight, validation)
    if isinstance(arguments.data.y, str):
        learner.target_key = arguments.data.y
    passes = max(step.updater.counters.epochs_done, arguments.initial_epoch)
    cursor = Cursor(source, arguments.steps_per_epoch, learner.device, passes)
    with assembly.calling(hooks, display, arguments.epochs, cursor.steps):
        trainer, last = assembly.trainer(step, display.say), arguments.epochs
        run = Run(step, trainer, cursor, validation, hooks, display, last, arguments.initial_epoch)
        loops.fit(run, without_model(hooks.history))
    return hooks.history


def _open(assembly: Assembly, fit: FitArguments, unchanging: bool) -> tuple[Source, Source | None]:
    strategy = assembly.learner.strategy
    asked, form = assembly.format(fit.data, strategy, "train_step")
    form.unchanging = unchanging and not assembly.overrides("train_step")
    if not fit.validation_split and fit.validation_data is None:
        return open_source(asked, form), None
    data = (asked.x,) if fit.validation_split else fit.validation_data
    held_out = validation_arguments(data, asked, fit.validation_batch_size)
    held_out.allows_large_batches = partial(assembly.may_evaluate_in_bulk, fit.validation_steps)
    held_out, testing = assembly.format(held_out, strategy, "test_step")
    if fit.validation_split:
        head, tail = open_split(asked, form, fit.validation_split, held_out)
        if not assembly.overrides("train_step"):
            _checks.warn_of_one_sided_classes(
                assembly.learner.compiled().objective, asked.x, head, tail
            )
        return head, tail
    testing.unchanging = form.unchanging
    if not testing.key_required:
        testing.target_key = form.target_key
    return open_source(asked, form), open_source(held_out, testing)
