"""Stepping a torch scheduler, or one of our schedules, at the right moments."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from kerastorch._base.messages import check_choice
from kerastorch._base.tree import describe
from kerastorch._migrations.updates import upgrade_schedule
from kerastorch.optimizers._groups import SCHEDULED, get_rate, remember_rates, set_group_rate
from kerastorch.optimizers.schedules import LearningRateSchedule
from kerastorch.schedules import Schedule

# These work from the current rate, so a change that something else makes to it lasts.
_RELATIVE = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.MultiplicativeLR,
    lr_scheduler.ConstantLR,
    lr_scheduler.LinearLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.CosineAnnealingLR,
    lr_scheduler.ReduceLROnPlateau,
)


class StepTracker(lr_scheduler.LRScheduler):
    """Patches `optimizer.step` as any scheduler's constructor does. Without that, torch warns."""

    def step(self, epoch: int | None = None) -> None:
        pass


def note_step(optimizer: Optimizer) -> None:
    """Tell torch's schedulers that the optimizer has stepped, or they warn that it has not."""
    vars(optimizer)["_opt_called"] = True


class SchedulerDriver:
    """Drives one optimizer's rates. A step of the run is a window of batches, or an epoch."""

    scheduler: Any
    per_update: bool
    steps_done = 0
    needs_validation = False
    keeps_changes = False  # A rate that something else sets lasts.
    is_guessed = False  # Nobody has said whether it counts epochs or updates.

    @property
    def name(self) -> str:
        return type(self.scheduler).__name__

    def starts_at_zero(self) -> bool:
        """Say whether this is the start of a warm-up, at a rate too low to train anything."""
        return False

    def how_to_step_by_update(self) -> str:
        return "pass scheduler_interval='update' to compile()"

    def begin(self, step: int | None, total: int | None) -> None:
        """Start a run of `total` steps at `step`, or go on where that is `None`."""

    def lengthen(self, steps: int) -> None:
        """Follow a resumed run whose end has moved."""

    def follow_edit(self) -> None:
        """Follow a resumed run whose schedule has other options than the backup's."""

    def count_call(self, batch: int | None) -> None:
        """Hear of a call of `update` in the run's `batch`, or None if each batch makes one."""

    def end(self) -> None:
        pass

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        raise NotImplementedError

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(state)


class TorchDriver(SchedulerDriver):
    def __init__(self, scheduler: Any, per_update: bool) -> None:
        self.scheduler, self.per_update = scheduler, per_update
        self.needs_validation = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        parts = [scheduler]
        if isinstance(scheduler, lr_scheduler.ChainedScheduler):
            parts = vars(scheduler).get("_schedulers", parts)
        self.keeps_changes = all(type(part) in _RELATIVE for part in parts)

    def starts_at_zero(self) -> bool:
        # LinearLR refuses to start at 0, so people give it a factor such as 1e-6.
        groups = self.scheduler.optimizer.param_groups
        shares = [group["lr"] / group["initial_lr"] for group in groups if group.get("initial_lr")]
        first = getattr(self.scheduler, "_schedulers", [self.scheduler])[0]  # Of several in one.
        return bool(shares and getattr(first, "last_epoch", None) == 0 and max(shares) < 1.001e-4)

    def begin(self, step: int | None, total: int | None) -> None:
        """A torch scheduler goes on from where it is."""
        if not self.needs_validation:
            StepTracker(self.scheduler.optimizer)  # A copied optimizer has lost the patch.

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        if not self.needs_validation:
            self.scheduler.step()
        elif logs is not None and "val_loss" in logs:
            self.scheduler.step(logs["val_loss"])


class TimmDriver(SchedulerDriver):
    """timm's schedulers keep no count, and know themselves whether they go by epochs."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.per_update = scheduler, not getattr(scheduler, "t_in_epochs", True)
        self.needs_validation = _plateau_of(scheduler) is not None

    def starts_at_zero(self) -> bool:
        warms_up = bool(getattr(self.scheduler, "warmup_t", 0)) and not self.steps_done
        return warms_up and not get_rate(self.scheduler.optimizer)

    def how_to_step_by_update(self) -> str:
        return "build it with t_in_epochs=False"

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        self.steps_done += 1
        if self.per_update:
            self.scheduler.step_update(self.steps_done)
        else:
            self.scheduler.step(self.steps_done, (logs or {}).get("val_loss"))

    def state_dict(self) -> Any:
        plateau = _plateau_of(self.scheduler)  # Its own state leaves the patience out.
        return {
            "step": self.steps_done,
            "scheduler": self.scheduler.state_dict(),
            "plateau": plateau and plateau.state_dict(),
        }

    def load_state_dict(self, state: Any) -> None:
        self.steps_done = state["step"]
        self.scheduler.load_state_dict(state["scheduler"])
        if plateau := _plateau_of(self.scheduler):
            plateau.load_state_dict(state["plateau"])


def _plateau_of(scheduler: Any) -> lr_scheduler.ReduceLROnPlateau | None:
    inner = getattr(scheduler, "lr_scheduler", scheduler)
    return inner if isinstance(inner, lr_scheduler.ReduceLROnPlateau) else None


class KerasDriver(SchedulerDriver):
    """Sets the rate itself, from the count of steps since `compile`."""

    def __init__(
        self, schedule: LearningRateSchedule, optimizer: Optimizer, per_update: bool
    ) -> None:
        self.scheduler, self.per_update, self._optimizer = schedule, per_update, optimizer
        self._apply()

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        self.steps_done += 1
        self._apply()

    def _apply(self) -> None:
        rate = self.scheduler.factor(self.steps_done, None)
        for group in self._optimizer.param_groups:
            set_group_rate(group, rate * group.get("lr_scale", 1))

    def state_dict(self) -> Any:
        return {"step": self.steps_done}

    def load_state_dict(self, state: Any) -> None:
        self.steps_done = state["step"]
        self._apply()


class FactorDriver(SchedulerDriver):
    """Keeps each group's rate at its peak rate times the schedule's factor."""

    keeps_changes = True

    def __init__(self, schedule: Schedule, optimizer: Optimizer, per_update: bool) -> None:
        self.scheduler, self.per_update, self._optimizer = schedule, per_update, optimizer
        self.steps_done, self._total = 0, getattr(schedule, "total_steps", None)
        self._planned = self._total  # By the script, whatever total a backup brings.
        # The run's total counts updates up to `_start`, and from there steps of `_pace` updates.
        # `_skipped` steps before it were never taken, as with initial_epoch on a fresh model.
        self._start, self._skipped, self._pace = 0, 0, 1.0
        self._calls = (0, 0, 0)  # The last call's batch, the calls before that batch, and all.
        self._peaks: list[float] = []
        self._set: list[float] = []  # What we last wrote, to notice a change by someone else.

    def begin(self, step: int | None, total: int | None) -> None:
        """Start a run at `step`, or go on where it is `None`."""
        total = getattr(self.scheduler, "total_steps", None) or total
        place = self.steps_done if step is None else step
        factor = self.scheduler.factor(place, total)  # Before any change: it may need the length.
        # Against the factor of another place, such as the last run's end, a rate that was set in
        # between could become a peak thousands of times as high.
        pairs = zip(self._peaks, self._set, strict=True)
        goes_on = all(math.isclose(peak * factor, rate, rel_tol=1e-6) for peak, rate in pairs)
        self._absorb(as_peak=step == 0 or not goes_on)
        self._start, self._pace = (place, 1.0) if place == self.steps_done else (0, 1.0)
        self._skipped = place - self._start
        self.steps_done, self._total, self._planned = place, total, total
        self._apply()

    def follow_edit(self) -> None:
        self._absorb()
        self._total = self._planned
        if getattr(self.scheduler, "total_steps", None):
            self._pace = 1.0
        self._apply()

    def lengthen(self, steps: int) -> None:
        """Follow a resumed run whose end has moved, or its further epochs could get a rate of 0."""
        if self._total is not None and not getattr(self.scheduler, "total_steps", None):
            self._absorb()
            self._total += steps
            self._apply()

    def count_call(self, batch: int | None) -> None:
        """Stretch the curve by the mean number of calls a batch, so that it spans the run."""
        last, earlier, calls = self._calls
        batch = calls if batch is None else batch
        earlier = earlier if batch == last else calls
        self._calls = (batch, earlier, calls + 1)
        # This batch may bring more, so it can only raise the mean of the finished ones.
        pace = max(batch and earlier / batch, (calls + 1) / (batch + 1))
        if pace != self._pace and not getattr(self.scheduler, "total_steps", None):
            self._absorb()
            self.steps_done += round(self._skipped * pace) - round(self._skipped * self._pace)
            self._pace = pace
            self._apply()

    def end(self) -> None:
        self._absorb()
        self._calls = (0, 0, 0)

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        self._absorb()
        self.steps_done += 1
        self._apply()

    def _absorb(self, as_peak: bool = False) -> None:
        """Let a rate that a callback or the user has set scale the rest of the schedule."""
        for index, group in enumerate(self._optimizer.param_groups):
            rate = float(group["lr"])
            if index == len(self._peaks):
                self._peaks.append(rate)
                self._set.append(rate)
            elif rate != (last := self._set[index]):
                scales = last and not as_peak
                self._peaks[index] = self._peaks[index] * rate / last if scales else rate
                self._set[index] = rate

    def _apply(self) -> None:
        total = self._total and self._start + round((self._total - self._start) * self._pace)
        factor = self.scheduler.factor(self.steps_done, total)
        if not factor:
            remember_rates(self._optimizer.param_groups)
        for index, group in enumerate(self._optimizer.param_groups):
            set_group_rate(group, self._peaks[index] * factor)
            self._set[index] = float(group["lr"])
            group[SCHEDULED] = (self._set[index], self._peaks[index])

    def state_dict(self) -> Any:
        return {
            "step": self.steps_done,
            "total": self._total,
            "peaks": self._peaks[:],
            "set": self._set[:],
            "pace": (self._start, self._skipped, self._pace, self._calls),
        }

    def load_state_dict(self, state: Any) -> None:
        self.steps_done, self._total = state["step"], state["total"]
        self._peaks, self._set = list(state["peaks"]), list(state["set"])
        self._start, self._skipped, self._pace, self._calls = upgrade_schedule(state)["pace"]


def _counts_updates(scheduler: Any) -> bool:
    """Say whether a torch scheduler is of a kind that is stepped after each update."""
    functions = (getattr(one, "func", one) for one in getattr(scheduler, "lr_lambdas", ()))
    homes = {getattr(function, "__module__", None) for function in functions}
    return isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR) or bool(
        homes & {"transformers.optimization", "diffusers.optimization"}
    )


def _build(asked: Any, optimizer: Optimizer, interval: str | None) -> SchedulerDriver:
    check_choice("scheduler_interval", interval, [None, "epoch", "update", "step"])
    if isinstance(asked, LearningRateSchedule):
        return KerasDriver(asked, optimizer, per_update=interval != "epoch")
    if isinstance(asked, Schedule):
        return FactorDriver(asked, optimizer, per_update=interval != "epoch")
    if hasattr(asked, "on_epoch_end"):
        name = getattr(asked, "__name__", type(asked).__name__)
        raise TypeError(
            f"This {name} is a callback, not a scheduler. Pass it to fit(callbacks=[...])."
        )
    if isinstance(asked, type) and issubclass(asked, Schedule):
        raise TypeError(f"scheduler is the class {asked.__name__}. Pass {asked.__name__}().")
    if type(asked).__module__.startswith("keras."):
        raise TypeError(
            f"scheduler is Keras's own {type(asked).__name__}. Pass the one in "
            "kerastorch.optimizers.schedules, as the learning_rate."
        )
    scheduler = asked(optimizer) if callable(asked) and not hasattr(asked, "optimizer") else asked
    is_timms = hasattr(scheduler, "step_update") and hasattr(scheduler, "optimizer")
    if not (is_timms or isinstance(scheduler, lr_scheduler.LRScheduler)):
        pair = " timm's create_scheduler_v2 returns a pair: take its [0]."
        raise TypeError(
            "scheduler must be a torch scheduler or timm's, a function from an optimizer to one, "
            f"or one of kerastorch.schedules, but got {describe(scheduler)}."
            + pair
            * isinstance(scheduler, tuple)
        )
    if scheduler.optimizer is not optimizer:
        raise ValueError(
            f"This {type(scheduler).__name__} drives another optimizer than the model's, so it "
            "would do nothing. Pass that optimizer to compile() too, or pass a function: "
            f"scheduler=lambda optimizer: {type(scheduler).__name__}(optimizer, ...)."
        )
    per_update = _counts_updates(scheduler) if interval is None else interval != "epoch"
    driver = TimmDriver(scheduler) if is_timms else TorchDriver(scheduler, per_update)
    if interval is not None and driver.per_update != per_update:
        raise ValueError(
            f"scheduler_interval is {interval!r}, but this {type(scheduler).__name__} has "
            f"t_in_epochs={per_update}, which decides. Leave scheduler_interval out."
        )
    if driver.needs_validation and driver.per_update:
        raise ValueError(
            "ReduceLROnPlateau watches val_loss, which comes once an epoch. "
            f"Remove scheduler_interval={interval!r}."
        )
    if (plateau := _plateau_of(scheduler)) and plateau.mode == "max":
        raise ValueError(
            f"{type(scheduler).__name__} has mode='max', but as a scheduler it watches val_loss. "
            "To watch a metric, pass kerastorch.callbacks.ReduceLROnPlateau(monitor=...) to fit()."
        )
    driver.is_guessed = interval is None
    return driver


def build_drivers(
    asked: Any, optimizers: dict[str, Optimizer], interval: str | None
) -> dict[str, SchedulerDriver]:
    """Return them under the names of the optimizers that they drive."""
    by_name = asked if isinstance(asked, Mapping) else dict.fromkeys(optimizers, asked)
    if unknown := set(by_name).difference(optimizers):
        raise ValueError(
            f"scheduler has the keys {sorted(unknown)}, but the optimizers are named "
            f"{list(optimizers)}."
        )
    given = {name: one for name, one in by_name.items() if one is not None}
    return {name: _build(one, optimizers[name], interval) for name, one in given.items()}


def apply_rate_scales(
    optimizers: dict[str, Optimizer], drivers: dict[str, SchedulerDriver]
) -> None:
    """Apply the `lr_scale` of timm's layer-wise groups, which only timm's schedulers look at."""
    for name, optimizer in optimizers.items():
        groups, driver = optimizer.param_groups, drivers.get(name)
        scales = [group.get("lr_scale", 1) for group in groups]
        if len(set(scales)) == 1 or isinstance(driver, TimmDriver | KerasDriver):
            continue
        if len({(float(one["lr"]), float(one.get("initial_lr", 0))) for one in groups}) > 1:
            continue  # They have been applied, by the user or by an earlier compile.
        for group, scale in zip(groups, scales, strict=True):
            for key in group.keys() & {"lr", "initial_lr", "max_lr", "min_lr"}:
                group[key] = group[key] * scale
        schedulers = [driver.scheduler] if isinstance(driver, TorchDriver) else []
        for scheduler in schedulers:
            own = vars(scheduler)
            schedulers += own.get("_schedulers", ())
            for key in own.keys() & {"base_lrs", "max_lrs", "_last_lr"}:
                own[key] = [rate * scale for rate, scale in zip(own[key], scales, strict=True)]


def first_options(
    optimizers: dict[str, Optimizer], drivers: dict[str, SchedulerDriver]
) -> dict[str, str]:
    """Describe the numbers that a backup would overwrite, before training has changed them."""
    holders: dict[str, Any] = {}
    for name, optimizer in optimizers.items():
        if not optimizer.state:
            groups = enumerate(optimizer.param_groups)
            holders |= {f"{name}.param_groups[{index}]": group for index, group in groups}
            if isinstance(driver := drivers.get(name), TorchDriver):
                holders[f"{name}.scheduler"] = vars(driver.scheduler)
    return {
        f"{place}.{key}": repr(value)
        for place, holder in holders.items()
        for key, value in holder.items()
        if type(value) in (int, float, tuple, Counter) and not key.startswith("_")
    }
