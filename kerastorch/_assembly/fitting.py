"""Putting a `fit` together: its arguments, its data and its `Run`."""

import copy
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from kerastorch import _checks
from kerastorch._assembly import adapting
from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.splitting import open_split, split
from kerastorch._base.every import Every, check_frequency
from kerastorch._base.messages import as_count, check_choice, check_count
from kerastorch._base.tree import describe
from kerastorch._data.arrays import Arrays
from kerastorch._data.batch import BatchFormat, Source
from kerastorch._data.cursor import Cursor
from kerastorch._data.datasets import Indexed
from kerastorch._data.sources import (
    DEFAULT_BATCH_SIZE,
    DataArguments,
    open_source,
    validation_arguments,
)
from kerastorch._devices.workers import Workers
from kerastorch._engine import loops
from kerastorch._engine.run import Run, Validation
from kerastorch._engine.updater import Updater
from kerastorch.callbacks import History
from kerastorch.callbacks._display import Display
from kerastorch.callbacks._history import without_model
from kerastorch.callbacks._list import CallbackList


@dataclass(frozen=True, kw_only=True)
class FitArguments:
    data: DataArguments
    epochs: int
    verbose: Any
    callbacks: Any
    validation_split: float
    validation_data: Any
    class_weight: Mapping[Any, Any] | str | None
    initial_epoch: int
    steps_per_epoch: int | None
    validation_steps: int | None
    validation_batch_size: int | None
    validation_freq: int | Collection[int] | Every
    max_steps: int | None = None
    validation_sets: Mapping[str, Any] | None = None
    validation_loader_options: Mapping[str, Any] | None = None
    check_module: bool = True

    def __post_init__(self) -> None:
        check_count("epochs", self.epochs, 0)
        check_count("initial_epoch", self.initial_epoch, 0)
        check_choice("shuffle", self.data.shuffle, [True, False])
        check_choice("check_module", self.check_module, [True, False])
        for name in ("steps_per_epoch", "validation_steps", "max_steps", "validation_batch_size"):
            vars(self)[name] = as_count(getattr(self, name))
            check_count(name, getattr(self, name), optional=True)
        freq, sets = self.validation_freq, self.validation_sets
        for epoch in freq if isinstance(freq, Collection) else ():
            check_count("validation_freq", epoch)
        if not isinstance(freq, Collection):
            check_frequency("validation_freq", freq)
        is_named = isinstance(sets, Mapping) and all(isinstance(k, str) and k for k in sets)
        if sets is not None and not is_named:
            raise TypeError(
                "validation_sets maps names to data, as in {'clean': (x, y), 'noisy': dataset}, "
                f"but got {describe(sets)}."
            )
        validates = sets or self.validation_split or self.validation_data is not None
        if (
            isinstance(freq, Every) or self.validation_loader_options is not None
        ) and not validates:
            name = "validation_freq" if isinstance(freq, Every) else "validation_loader_options"
            raise ValueError(
                f"{name} is given, but there is nothing to validate on. Pass "
                "validation_data, validation_sets or validation_split."
            )
        if self.initial_epoch > self.epochs and not self.repeats:
            raise ValueError(
                f"initial_epoch={self.initial_epoch} is past epochs={self.epochs}, so nothing "
                "would be trained. epochs is the number of the last epoch, not how many to add."
            )
        if self.validation_split and self.validation_data is not None:
            raise ValueError("Both validation_split and validation_data are given. Keep one.")

    @property
    def repeats(self) -> bool:
        return self.max_steps is not None and self.epochs == 1


def fit(assembly: Assembly, arguments: FitArguments) -> History:
    with assembly.training():
        return _fit(assembly, arguments)


def _fit(assembly: Assembly, arguments: FitArguments) -> History:
    learner, strategy = assembly.learner, assembly.learner.strategy
    if learner.run is not None:
        raise RuntimeError("fit() was called while this model is in fit(). Use train_on_batch.")
    display = Display(arguments.verbose, strategy.workers.rank)
    hooks = CallbackList(arguments.callbacks, with_history=True)
    _adapt(assembly, arguments, hooks)
    adapting.check_ignored(learner)
    assembly.check_trainable(strategy, arguments.data)
    source, held_out = _open(assembly, arguments, hooks)
    for one in held_out.values() if learner.preprocessors() else ():
        adapting.check_held_out(learner, one, arguments.validation_steps)
    validations = [_validation(assembly, arguments, source, *one) for one in held_out.items()]
    _check_keys(learner.compiled().updater, validations)
    validation = next(iter(validations), None)
    step = assembly.step(source, strategy, True, arguments.class_weight, validation)
    if arguments.check_module:
        _checks.watch_structure(step, source)
    if isinstance(arguments.data.y, str):
        learner.target_key = arguments.data.y
    first, max_steps, freq = arguments.initial_epoch, arguments.max_steps, arguments.validation_freq
    passes = max(step.updater.counters.epochs_done, first)
    cursor = Cursor(source, arguments.steps_per_epoch, learner.device, passes)
    last = expected = arguments.epochs
    if max_steps is not None:
        last = first + max_steps if arguments.repeats else last  # An epoch has a step or more.
        each = math.ceil((cursor.steps or 1) / step.updater.accumulation_steps)
        expected = min(last, first + math.ceil(max_steps / each))
    when = freq if isinstance(freq, Collection | Every) else range(0, last + 1, freq)
    testers = [one.step for one in validations]
    with assembly.calling(hooks, display, expected, cursor.steps, step, *testers):
        trainer, ends = assembly.trainer(step, display.say), (max_steps, arguments.repeats)
        run = Run(step, trainer, cursor, validations, when, hooks, display, last, first, *ends)
        run.arguments = _recorded(arguments, source)
        step.updater.is_watched = hooks.has_users_code()
        _checks.check_epochs(run, freq)
        _checks.check_schedulers(run, not assembly.overrides("train_step", "update"))
        if getattr(learner.history, "paused", False):
            run.before_next_batch.append(partial(_checks.check_resumed, run))
        loops.fit(run, without_model(hooks.history))
    return hooks.history


def _recorded(fit: FitArguments, source: Source) -> dict[str, Any]:
    """Return the arguments that a logger records, with the batch size that is in force."""
    data = getattr(source, "order", None) or getattr(source, "data", None)
    size = getattr(getattr(data, "batch_sampler", data), "batch_size", fit.data.batch_size)
    if size is None and isinstance(fit.data.x, Dataset):
        size = DEFAULT_BATCH_SIZE
    names = ("initial_epoch", "class_weight", "validation_split")
    # A loader or a stream has an order of its own.
    is_ours = isinstance(source, Arrays | Indexed) and not isinstance(fit.data.x, DataLoader)
    order = {"shuffle": fit.data.shuffle} if is_ours else {}
    return {name: getattr(fit, name) for name in names} | {"batch_size": size} | order


def _validation(
    assembly: Assembly, fit: FitArguments, training: Source, prefix: str, source: Source
) -> Validation:
    tester = assembly.step(source, assembly.learner.strategy, training=False)
    half = assembly.overrides("train_step") and not assembly.overrides("test_step")
    _checks.check_validation(tester, training, source, half)
    if isinstance(fit.validation_freq, Every) and not fit.validation_freq.epochs:
        # In the middle of an epoch, the metric objects hold the totals of training.
        tracker = tester.tracker
        tracker.metrics = [
            replace(one, metric=copy.deepcopy(one.metric)) for one in tracker.metrics
        ]
    return Validation(tester, source, fit.validation_steps, prefix)


def _check_keys(updater: Updater, validations: list[Validation]) -> None:
    keys = [one.prefix + key for one in validations for key in one.step.log_keys()]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"Two validation sets would both log {twice[0]!r}. Rename one of them.")
    if "val_loss" not in keys and any(one.needs_validation for one in updater.drivers.values()):
        raise ValueError(
            f"The scheduler ReduceLROnPlateau watches val_loss, but validation logs only {keys}. "
            "Pass kerastorch.callbacks.ReduceLROnPlateau(monitor=...) to fit() in its place."
            if validations
            else "The scheduler ReduceLROnPlateau watches val_loss, but this run has no "
            "validation. Pass validation_data or validation_split to fit()."
        )


def _adapt(assembly: Assembly, fit: FitArguments, hooks: CallbackList) -> None:
    learner = assembly.learner
    if all(one.adapted for one in learner.preprocessors().values()):
        return
    asked, form = assembly.unchecked_format(fit.data, learner.strategy, "train_step")

    def training_rows(form: BatchFormat) -> Any:
        held_out = validation_arguments(
            (asked.x,), asked, fit.validation_batch_size, fit.validation_loader_options
        )
        sides, objective = ((asked, form), (held_out, form)), learner.compiled().objective
        resumes = partial(_resumes_plain_tail, hooks, form.workers)
        return split(*sides, fit.validation_split, objective, resumes).rows[0]

    counts_steps = fit.steps_per_epoch is not None or fit.max_steps is not None
    choose_rows = training_rows if fit.validation_split else None
    adapting.adapt(learner, asked, form, choose_rows, counts_steps)


def _resumes_plain_tail(hooks: CallbackList, workers: Workers) -> bool:
    saved = hooks.saved_run() if workers.rank == 0 else None
    is_older = saved is not None and saved["workers"][0]["feed"].get("plain_tail", True)
    return workers.from_rank_zero(bool(is_older))


def _open(
    assembly: Assembly, fit: FitArguments, hooks: CallbackList
) -> tuple[Source, dict[str, Source]]:
    """Return the training data, and each validation set under the prefix of its log keys."""
    strategy = assembly.learner.strategy
    asked, form = assembly.format(fit.data, strategy, "train_step")
    form.unchanging = not (hooks.may_change_data() or assembly.overrides("train_step"))
    form.reads_again = True

    def held_out(data: Any) -> tuple[DataArguments, BatchFormat]:
        arguments = validation_arguments(
            data, asked, fit.validation_batch_size, fit.validation_loader_options
        )
        arguments.allows_large_batches = partial(
            assembly.may_evaluate_in_bulk, fit.validation_steps
        )
        arguments, testing = assembly.format(arguments, strategy, "test_step")
        testing.unchanging, testing.reads_again = form.unchanging, True
        testing.frames.read_by_position = form.frames.read_by_position
        if not testing.key_required:
            testing.target_key = form.target_key
        return arguments, testing

    resumes_plain_tail = partial(_resumes_plain_tail, hooks, strategy.workers)
    sources = {}
    if fit.validation_split:
        objective = assembly.learner.compiled().objective
        source, sources["val_"] = open_split(
            (asked, form), held_out((asked.x,)), fit.validation_split, objective, resumes_plain_tail
        )
    else:
        source = open_source(asked, form)
    sets = {} if fit.validation_data is None else {"val_": fit.validation_data}
    sets |= {f"val_{name}_": data for name, data in (fit.validation_sets or {}).items()}
    return source, sources | {prefix: open_source(*held_out(data)) for prefix, data in sets.items()}
