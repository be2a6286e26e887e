"""The evaluation loop, for `evaluate` and for validation."""

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from kerastorch._data.batch import Source
from kerastorch._data.sources import Request, open_source
from kerastorch._hints import with_hints
from kerastorch._loops.display import Display
from kerastorch._loops.opening import prepare
from kerastorch._messages import check_count
from kerastorch._steps.eager import Step
from kerastorch._steps.scoreboard import Logs
from kerastorch.callbacks._list import CallbackList, as_callbacks

if TYPE_CHECKING:
    from kerastorch._model import Model


def allows_large_batches(model: "Model", steps: int | None) -> bool:
    custom = any(map(model._overrides, ("test_step", "compute_loss", "compute_metrics")))
    return steps is None and not custom and model._state.compiled().objective.per_sample()


def shortest(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def run_evaluation(
    step: Step,
    source: Source,
    steps: int | None,
    callbacks: CallbackList,
    display: Display | None = None,
) -> Logs:
    scoreboard, done = step.scoreboard, 0
    before, after = callbacks.hooks["on_test_batch_begin"], callbacks.hooks["on_test_batch_end"]
    scoreboard.reset()
    with step.active():
        callbacks.call("on_test_begin", {})
        for batch in islice(source.batches(), steps):
            if before:
                callbacks.call("on_test_batch_begin", done, {})
            step(batch)
            if after:
                callbacks.end_batch("on_test_batch_end", done, scoreboard, step.workers.count > 1)
            done += 1
            if display is not None and display.live:
                display.tick(done, scoreboard.own_results)
        if done == 0:
            raise ValueError(
                "The data to evaluate on gave no batches. A generator can be read only once: pass "
                "a Dataset, a DataLoader or a list, or make it endless and set validation_steps."
            )
        logs = scoreboard.results()
        callbacks.call("on_test_end", logs)
    if display is not None:
        display.end(done, logs)
    return logs


def evaluate(
    model: "Model",
    request: Request,
    verbose: Any,
    steps: int | None,
    callbacks: Any,
    check_finite: bool,
) -> Logs:
    state = model._state
    check_count("steps", steps, optional=True)
    display = Display(verbose, state.workers.rank)
    request = replace(request, large_batches=allows_large_batches(model, steps))
    custom = model._overrides("test_step")
    request, delivery = prepare(state, request, custom, check_finite=check_finite)
    source = open_source(request, delivery)
    step = Step(model, source, delivery.workers, training=False)
    params = {"epochs": 1, "steps": shortest(steps, source.steps), "verbose": display.verbose}
    listed = CallbackList(as_callbacks(callbacks), model, params)
    state.copy_from_chief(delivery.workers)
    display.begin("Evaluate", params["steps"])
    try:
        with with_hints():
            return run_evaluation(step, source, steps, listed, display)
    finally:
        display.close()
        listed.release()


def as_result(logs: Logs, return_dict: bool) -> Any:
    if return_dict:
        return logs
    return next(iter(logs.values())) if len(logs) == 1 else list(logs.values())
