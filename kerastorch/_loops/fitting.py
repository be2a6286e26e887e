"""Checking `fit`'s arguments, assembling a run, and cleaning up after it."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from kerastorch._data.batch import Source
from kerastorch._data.feed import Feed
from kerastorch._data.sources import Request, open_source, open_split, validation_request
from kerastorch._hints import with_hints
from kerastorch._loops.display import Display
from kerastorch._loops.evaluation import allows_large_batches
from kerastorch._loops.opening import prepare
from kerastorch._loops.run import Run, Validation
from kerastorch._loops.split_check import warn_of_one_sided_classes
from kerastorch._loops.training import train
from kerastorch._loops.validation_check import try_validation
from kerastorch._messages import check_choice, check_count
from kerastorch._modes import warn_of_overridden_statistics
from kerastorch._random import draw_seed, get_random_state, set_random_seed, set_random_state
from kerastorch._state import State
from kerastorch._steps.averaging import check_dense_gradients
from kerastorch._steps.compiled import training_step
from kerastorch._steps.eager import Step
from kerastorch._steps.scoreboard import Logs
from kerastorch._workers import Workers
from kerastorch.callbacks._history import History
from kerastorch.callbacks._list import CallbackList, as_callbacks

if TYPE_CHECKING:
    from kerastorch._model import Model


@dataclass(frozen=True)
class FitArguments:
    data: Request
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
    check_finite: bool

    def check(self) -> None:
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


def fit(model: "Model", arguments: FitArguments) -> History:
    state = model._state
    run = _assemble(model, arguments)
    updater, workers = run.step.updater, run.step.workers
    with ExitStack() as stack:
        stack.enter_context(with_hints())
        stack.enter_context(_own_random_numbers(state.device, workers))
        stack.callback(run.callbacks.release)
        stack.callback(run.display.close)
        stack.callback(updater.discard)
        stack.callback(setattr, updater, "rate_asked", None)
        stack.callback(setattr, state, "run", None)
        updater.flush()  # What train_on_batch has left half done.
        updater.discard()
        run.begin_schedules()
        for scheduling in updater.schedulings.values():
            stack.callback(scheduling.end)
        state.copy_from_chief(workers)
        history = next(one for one in run.callbacks.callbacks if isinstance(one, History))
        state.run, state.history, model.stop_training = run, history, False
        with run.step.active():
            train(run)
    return history


def train_on_batch(model: "Model", request: Request, class_weight: Any) -> Logs:
    state = model._state
    _check_model(state)
    request, delivery = prepare(state, request, model._overrides("train_step"), check_finite=True)
    source = open_source(request, delivery)
    step = training_step(model, source, delivery.workers, class_weight)
    for scheduling in step.updater.schedulings.values() if state.run is None else ():
        scheduling.begin(None, None)
    if not step.updater.progress.batches_done:
        state.copy_from_chief(delivery.workers)
    with with_hints(), step.active():
        step(next(source.batches()))
    step.updater.progress.batches_done += 1
    return step.scoreboard.results()


def _check_model(state: State) -> None:
    state.check_parameters()
    state.compiled().updater.align()
    warn_of_overridden_statistics(state.module, state.frozen)


def _assemble(model: "Model", arguments: FitArguments) -> Run:
    state = model._state
    if state.run is not None:
        raise RuntimeError("fit() was called while this model is in fit(). Use train_on_batch.")
    arguments.check()
    display, callbacks = (
        Display(arguments.verbose, state.workers.rank),
        as_callbacks(arguments.callbacks),
    )
    _check_model(state)
    if state.workers.count > 1:
        check_dense_gradients(state.module)
    source, held_out = _open_sources(model, arguments)
    step = training_step(model, source, state.workers, arguments.class_weight)
    validation = None
    if held_out is not None:
        freq = arguments.validation_freq
        epochs = freq if isinstance(freq, Collection) else range(0, arguments.epochs + 1, freq)
        tester = Step(model, held_out, state.workers, training=False)
        step.first.validation = tester.first
        try_validation(model, source, held_out)
        validation = Validation(tester, held_out, arguments.validation_steps, epochs)
    elif any(scheduling.needs_validation for scheduling in step.updater.schedulings.values()):
        raise ValueError(
            "The scheduler ReduceLROnPlateau watches val_loss, but this run has no validation. "
            "Pass validation_data or validation_split to fit()."
        )
    if isinstance(arguments.data.y, str):
        state.target_key = arguments.data.y
    passes = max(step.updater.progress.epochs_done, arguments.initial_epoch)
    feed = Feed(source, arguments.steps_per_epoch, state.device, passes)
    # Last, so that it holds what the other callbacks add to the logs.
    history = next((one for one in callbacks if isinstance(one, History)), None) or History()
    callbacks = [*(one for one in callbacks if one is not history), history]
    params = {"epochs": arguments.epochs, "steps": feed.steps, "verbose": display.verbose}
    listed = CallbackList(callbacks, model, params)
    return Run(
        model, step, feed, validation, listed, display, arguments.epochs, arguments.initial_epoch
    )


def _open_sources(model: "Model", arguments: FitArguments) -> tuple[Source, Source | None]:
    state, checked = model._state, arguments.check_finite
    custom = model._overrides("train_step")
    request, delivery = prepare(state, arguments.data, custom, check_finite=checked)
    if not arguments.validation_split and arguments.validation_data is None:
        return open_source(request, delivery), None
    data = (request.x,) if arguments.validation_split else arguments.validation_data
    held_out = validation_request(data, request, arguments.validation_batch_size)
    held_out = replace(
        held_out, large_batches=allows_large_batches(model, arguments.validation_steps)
    )
    held_out, testing = prepare(
        state, held_out, model._overrides("test_step"), check_finite=checked
    )
    if arguments.validation_split:
        head, tail = open_split(request, delivery, arguments.validation_split, held_out)
        if not custom:
            warn_of_one_sided_classes(state.compiled().objective, request.x, head, tail)
        return head, tail
    if not testing.key_required:
        testing = replace(testing, target_key=delivery.target_key)
    return open_source(request, delivery), open_source(held_out, testing)


@contextmanager
def _own_random_numbers(device: torch.device, workers: Workers) -> Iterator[None]:
    """Keep workers that were seeded alike from drawing the same masks and noise."""
    alike = (
        workers.count > 1 and len(set(workers.gather(torch.get_rng_state().numpy().tobytes()))) == 1
    )
    if alike and workers.rank > 0:
        set_random_seed(draw_seed() + workers.rank)
    yield
    if alike:  # The rest of the script may count on their being alike.
        set_random_state(workers.from_chief(get_random_state(device)), device)
