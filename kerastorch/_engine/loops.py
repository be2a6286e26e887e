"""The loops behind `fit`, `evaluate` and `predict`. Start reading here."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any

from kerastorch._data.batch import Batch, Source
from kerastorch._data.joining import Joiner
from kerastorch._engine.modes import keep_evaluating
from kerastorch._engine.predictor import Predictor
from kerastorch._engine.protocols import Hooks, Progress, Record
from kerastorch._engine.run import Run
from kerastorch._engine.step import Step
from kerastorch._engine.tracker import Logs


def fit(run: Run, history: Record) -> None:
    learner, updater, strategy = run.learner, run.step.updater, run.step.strategy
    with strategy.own_random_numbers(), ExitStack() as undo:
        undo.callback(setattr, learner, "run", None)
        undo.callback(updater.end_fit)
        learner.turns.alone(updater.flush)  # What train_on_batch has left half done.
        updater.discard()
        run.begin_schedules()
        strategy.synchronize(learner.modules().values())
        learner.run, learner.history, run.model.stop_training = run, history, False
        undo.enter_context(run.step.active())
        run.call("on_train_begin", {})  # A backup may move the run forward here.
        while run.epoch < run.epochs and not run.should_stop():
            _train_epoch(run)
            run.logs = _close_epoch(run)
            run.epoch, run.batches_done = run.epoch + 1, 0
            history.set_row(run.epoch - 1, run.logs)  # First, so that a checkpoint holds it.
            run.call("on_epoch_end", run.epoch - 1, run.logs)
        run.model.stop_training = run.should_stop()
        run.hooks.call("on_train_end", run.logs)


def _train_epoch(run: Run) -> None:
    if run.batches_done == 0:
        run.step.tracker.reset()
        run.step.updater.rate_used = None
    run.call("on_epoch_begin", run.epoch, {})
    run.progress.begin(f"Epoch {run.epoch + 1}/{run.epochs}", run.cursor.steps)
    batches = run.batches()
    while done := run.trainer.run(batches, run.batches_until_due()):
        run.batches_done += done
        run.do_what_is_due()


def _close_epoch(run: Run) -> Logs:
    step, validation = run.step, run.validation
    step.end_epoch()
    step.strategy.synchronize(run.learner.modules().values(), parameters=False)
    logs = step.tracker.results()
    if validation is not None and run.epoch + 1 in validation.epochs:
        results = evaluate(validation.step, validation.source, validation.steps, run.hooks)
        logs.update({f"val_{key}": value for key, value in results.items()})
    logs["learning_rate"] = step.updater.end_epoch(logs)
    run.progress.end(run.batches_done, logs)
    return logs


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
            with step.learner.scoring:
                step.take(batch)
            hooks.end_batch("on_test_batch_end", done, tracker)
            done += 1
            if progress is not None:
                progress.tick(done, tracker.own_results)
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
                hooks.call("on_predict_batch_end", done, {"outputs": output})
            done += 1
            progress.tick(done, dict)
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
