"""The training loop."""

from kerastorch._loops.evaluation import run_evaluation
from kerastorch._loops.run import Run
from kerastorch._steps.scoreboard import Logs


def train(run: Run) -> None:
    model, callbacks, history = run.model, run.callbacks, run.model.history
    assert history is not None
    callbacks.call("on_train_begin", {})  # A backup may move the run forward here.
    while run.epoch < run.epochs and not _should_stop(run):
        epoch = run.epoch
        if run.batches_done == 0:
            run.step.scoreboard.reset()
            run.step.updater.rate_used = None
        callbacks.call("on_epoch_begin", epoch, {})
        run.display.begin(f"Epoch {epoch + 1}/{run.epochs}", run.feed.steps)
        _train_batches(run)
        run.logs = logs = _close_epoch(run)
        run.display.end(run.batches_done, logs)
        run.epoch, run.batches_done = epoch + 1, 0
        history.on_epoch_end(epoch, logs)
        callbacks.call("on_epoch_end", epoch, logs)
    model.stop_training = _should_stop(run)
    callbacks.call("on_train_end", run.logs)


def _train_batches(run: Run) -> None:
    step, callbacks, display = run.step, run.callbacks, run.display
    before, after = callbacks.hooks["on_train_batch_begin"], callbacks.hooks["on_train_batch_end"]
    scoreboard, several = step.scoreboard, step.workers.count > 1
    for batch in run.feed.epoch(run.batches_done):
        if before:
            callbacks.call("on_train_batch_begin", run.batches_done, {})
        step(batch)
        run.batches_done += 1
        step.updater.progress.batches_done += 1
        if after:
            callbacks.end_batch("on_train_batch_end", run.batches_done - 1, scoreboard, several)
        if display.live:
            display.tick(run.batches_done, scoreboard.own_results)
        # Without batch hooks, workers need not ask each other at every batch.
        if _should_stop(run) if before or after else run.model.stop_training and not several:
            break


def _close_epoch(run: Run) -> Logs:
    step, validation = run.step, run.validation
    step.end_epoch()
    step.state.copy_from_chief(step.workers, parameters=False)
    logs = step.scoreboard.results()
    if validation is not None and run.epoch + 1 in validation.epochs:
        results = run_evaluation(
            validation.step, validation.source, validation.steps, run.callbacks
        )
        logs.update({f"val_{key}": value for key, value in results.items()})
    rate = step.updater.rate_used
    logs["learning_rate"] = run.model.learning_rate if rate is None else rate
    step.updater.end_epoch(logs)
    return logs


def _should_stop(run: Run) -> bool:
    return run.step.workers.any(bool(run.model.stop_training))
