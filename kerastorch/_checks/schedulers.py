"""Refusing a scheduler that would not move the rate as its user means, before any update."""

import math

from torch.optim.lr_scheduler import OneCycleLR

from kerastorch._engine.run import Run
from kerastorch._engine.updater import Updater
from kerastorch.optimizers._scheduling import SchedulerDriver


def check_schedulers(run: Run, updates_each_batch: bool) -> None:
    """`updates_each_batch` is False for a custom step, which may leave batches out."""
    each = math.ceil((run.cursor.steps or 0) / run.window)
    # A stream with no length may be endless, and is then one epoch.
    is_one_epoch = run.repeats and (not each or run.steps_left() <= each)
    updates = min(each * (run.epochs - run.epoch), run.steps_left()) if each else run.max_steps
    for driver in run.step.updater.drivers.values():
        if driver.per_update:
            _check_length(driver, updates if updates_each_batch else None)
        elif driver.is_guessed and not driver.needs_validation:
            if driver.starts_at_zero():
                _ask_for_interval(driver, "it warms up from 0, so an epoch would train nothing")
            if is_one_epoch:
                run_is = "this run by steps has one" if each else "an endless stream is one epoch"
                _ask_for_interval(driver, f"{run_is}, so the rate would never move")


def _check_length(driver: SchedulerDriver, updates: int | None) -> None:
    scheduler = driver.scheduler
    if isinstance(scheduler, OneCycleLR) and updates and updates > scheduler.total_steps:
        raise ValueError(
            f"This run has {updates} updates, but its OneCycleLR has {scheduler.total_steps} and "
            f"would fail after them. Give it total_steps={updates}, which counts a short last "
            "batch too, or use kerastorch.schedules.OneCycle()."
        )


def _ask_for_interval(driver: SchedulerDriver, problem: str) -> None:
    raise ValueError(
        f"This {driver.name} steps once an epoch, and {problem}. If it counts updates, "
        f"{driver.how_to_step_by_update()}. If you do mean epochs, pass scheduler_interval='epoch'."
    )


def check_schedulers_without_epochs(updater: Updater) -> None:
    """Refuse, for `train_on_batch`, a scheduler that waits for the end of an epoch."""
    for driver in updater.drivers.values():
        if not driver.per_update:
            by_update = f"To step it after each update, {driver.how_to_step_by_update()}. "
            raise ValueError(
                f"This {driver.name} steps once an epoch, and train_on_batch has no epochs, so the "
                f"rate would never move. {'' if driver.needs_validation else by_update}"
                "To move the rate yourself, compile without a scheduler, and then step one on "
                "model.optimizer or set model.learning_rate."
            )
