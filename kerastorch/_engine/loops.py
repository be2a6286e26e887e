"""The loops behind `fit`, `evaluate` and `predict`. Start reading here."""

from collections.abc import Container, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from kerastorch._base.random import keeping_random_state
from kerastorch._data.batch import Batch, Source
from kerastorch._data.joining import Joiner
from kerastorch._engine.clock import Alarm
from kerastorch._engine.modes import keep_evaluating
from kerastorch._engine.predictor import Predictor
from kerastorch._engine.protocols import HistoryRecord, Hooks, Progress
from kerastorch._engine.run import Run
from kerastorch._engine.step import Step
from kerastorch._engine.tracker import Logs


def fit(run: Run, history: HistoryRecord) -> None:
    learner, updater, strategy = run.learner, run.step.updater, run.step.strategy
    with strategy.separate_random_numbers(), ExitStack() as undo:
        undo.callback(setattr, learner, "run", None)
        undo.callback(updater.end_fit)
        learner.lock.exclusive(updater.flush)  # What train_on_batch has left half done.
        updater.discard()
        run.begin_schedules()
        strategy.synchronize(learner.modules().values())
        learner.run, learner.history, run.model.stop_training = run, history, False
        undo.enter_context(run.step.active())
        run.call("on_train_begin", {})  # A backup may move the run forward here.
        while not run.is_over():
            _train_epoch(run, history)
            if not run.clock.pausing:
                _close_epoch(run, history)
            if run.clock.pauses():
                for back_up in run.clock.back_up:
                    back_up()
                history.paused = True
                return
        run.model.stop_training = run.should_stop()
        run.hooks.call("on_train_end", run.logs)


def _train_epoch(run: Run, history: HistoryRecord) -> None:
    if run.batches_done == 0:
        run.step.tracker.reset()
        run.step.updater.rate_used, run.validated, run.ends_interval = None, {}, False
    run.call("on_epoch_begin", run.epoch, {})
    of = "" if run.repeats else f"/{run.epochs}"
    run.progress.begin(f"Epoch {run.epoch + 1}{of}", run.epoch_length())
    batches = run.batches()
    # Asked first, since a backup from a batch hook comes before what is due at its step.
    while do_what_is_due(run, history):
        while run.before_next_batch:
            run.before_next_batch.pop(0)()
        if run.ends_interval and not run.should_stop():
            run.step.tracker.start_interval()
            run.ends_interval = False
        done = run.trainer.run(run.clock.until_it_rings(batches), run.batches_until_due())
        if not done:
            if run.may_be_endless() and not run.should_stop():  # It was an epoch after all.
                run.step.tracker.join_intervals()
            return
        run.batches_done += done
        run.end_batches()


def do_what_is_due(run: Run, history: HistoryRecord) -> bool:
    """Do what follows a step in the middle of an epoch, and say whether the epoch goes on."""
    if (run.clock.alarms or run.clock.back_up) and run.is_between_steps():
        run.steps_settled = run.steps_done
        due = run.clock.due(run.steps_done, None)
        if run.validation_alarm in due:
            logs = _validate(run, history, run.step.tracker.results())
            run.progress.note(f"Step {run.steps_done}", logs)
            run.end_interval()
        if due:
            _ring(run, due)
            if run.should_stop():
                return False
        if run.step.updater.is_between_updates() and run.clock.pauses():
            run.clock.pausing = not run.should_stop()  # Else the epoch is closed first.
            return False
    return run.max_steps is None or run.steps_left() > 0


def _close_epoch(run: Run, history: HistoryRecord) -> None:
    step, run.ends_epoch = run.step, True
    step.end_epoch()
    run.learner.note_training()  # A callback may have thawed a layer.
    step.strategy.synchronize(run.learner.modules().values(), parameters=False)
    is_new, run.steps_settled = run.steps_done > run.steps_settled, run.steps_done
    due = run.clock.due(run.steps_done if is_new else None, run.epoch + 1)
    logs, freq = step.tracker.results(), run.validation_freq
    is_due = run.epoch + 1 in freq if isinstance(freq, Container) else run.validation_alarm in due
    is_due = is_due or run.steps_left() <= 0
    is_unscored = run.validations and run.validated_at != run.steps_done
    # The last weights are always scored, or an earlier epoch would pass for the best.
    if is_unscored and (is_due or run.epoch + 1 == run.epochs or run.should_stop()):
        logs = _validate(run, history, logs, is_extra=not is_due)
    rate = step.updater.end_epoch(None if run.validation_alarm else logs)
    run.logs = logs = {**logs, **run.validated, "learning_rate": rate}
    _ring(run, due)
    run.progress.end(run.batches_done, logs)
    run.steps_before, run.batches_done, run.epoch = run.steps_done, 0, run.epoch + 1
    history.set_row(run.epoch - 1, logs)  # First, so that a checkpoint holds it.
    run.call("on_epoch_end", run.epoch - 1, logs)
    run.ends_epoch = False


def _validate(run: Run, history: HistoryRecord, trained: Logs, is_extra: bool = False) -> Logs:
    """Return the logs of training so far, with those of every validation set."""
    updater, logs = run.step.updater, dict(trained)
    if not run.ends_epoch:
        run.step.strategy.synchronize(run.learner.modules().values(), parameters=False)
    with ExitStack() as undo:
        undo.enter_context(run.timed("validation"))
        if run.validation_alarm is not None:
            undo.callback(run.validation_alarm.wind)
        if run.validation_alarm or is_extra:  # How often we look must not change the training.
            undo.enter_context(keeping_random_state(run.learner.device))
            for generator in (own for one in run.validations for own in one.source.generators):
                undo.callback(generator.set_state, generator.get_state())
        for one in run.validations:
            results = evaluate(one.step, one.source, one.steps, run.hooks)
            logs.update({one.prefix + key: value for key, value in results.items()})
    logs["learning_rate"] = run.last_rate()
    for driver in updater.drivers.values():
        if driver.needs_validation and run.validation_alarm:  # Else they go by epochs.
            driver.step(logs)
    run.validated_at = run.steps_done
    history.set_validation(run.steps_done, run.epoch, logs)  # As with an epoch's row.
    run.validated = {key: value for key, value in logs.items() if key not in trained}
    run.call("on_validation_result", logs)
    run.validated = {key: value for key, value in logs.items() if key not in trained}
    history.set_validation(run.steps_done, run.epoch, logs, again=True)
    return logs


def _ring(run: Run, due: list[Alarm]) -> None:
    for alarm in due:
        if alarm.action is not None:
            with run.timed("callback"):
                alarm.action()
            alarm.wind()
            run.keep_training()


def evaluate(
    step: Step, source: Source, steps: int | None, hooks: Hooks, progress: Progress | None = None
) -> Logs:
    tracker, done = step.tracker, 0
    with step.active():
        tracker.reset()
        hooks.call("on_test_begin", {})
        for batch in islice(source.batches(), steps):
            hooks.call("on_test_batch_begin", done, {})
            keep_evaluating(step.learner.module)
            with step.learner.scoring, tracker.turn:
                step.take(batch)
            hooks.end_batch("on_test_batch_end", done, tracker, batch)
            done += 1
            if progress is not None:
                progress.tick(done, tracker.local_results)
            if hooks.stops("stop_evaluating"):
                break
        if done == 0:
            raise ValueError(
                "The data to evaluate on gave no batches. A generator can be read only once: pass "
                "a Dataset, a DataLoader or a list, or make it endless and set validation_steps."
            )
        logs = tracker.results()
        hooks.call("on_test_end", logs)
    if progress is not None:
        progress.end(done, logs)
    return logs


def predict(
    predictor: Predictor, batches: Iterator[Batch], joiner: Joiner, hooks: Hooks, progress: Progress
) -> Any:
    done = 0
    with predictor:
        hooks.call("on_predict_begin", {})
        for batch in batches:
            hooks.call("on_predict_batch_begin", done, {})
            for output, size in predictor(batch, copy=False):
                joiner.add(output, size)
                logs = {"outputs": output}
                hooks.call_on_batch("on_predict_batch_end", done, logs, batch, output)
            done += 1
            progress.tick(done, dict)
            if hooks.stops("stop_predicting"):
                break
        result = joiner.result()
        hooks.call("on_predict_end", {})
    progress.end(done, {})
    return result


def iterate(predictor: Predictor, batches: Iterator[Batch]) -> Iterator[Any]:
    for batch in batches:
        with predictor:  # Left before each yield, or the caller's code would have no gradients.
            parts = predictor(batch, copy=True)
        for output, _ in parts:
            yield output
