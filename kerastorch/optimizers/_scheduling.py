"""Stepping a torch scheduler, or one of our schedules, at the right moments."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from kerastorch._base.messages import check_choice, warn
from kerastorch._base.tree import describe
from kerastorch.optimizers._rates import SCHEDULED, get_rate, remember_rates, set_group_rate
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


class TorchScheduling:
    steps_done = 0  # It keeps its own count.

    def __init__(self, scheduler: Any, per_update: bool) -> None:
        self.scheduler, self.per_update = scheduler, per_update
        self.needs_validation = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        self.keeps_changes = type(scheduler) in _RELATIVE

    def begin(self, step: int | None, total: int | None) -> None:
        """A torch scheduler goes on from where it is."""
        scheduler, steps = self.scheduler, (total or 0) - (step or 0)
        if isinstance(scheduler, lr_scheduler.OneCycleLR) and steps > scheduler.total_steps:
            warn(
                f"This run has {steps} steps, but its OneCycleLR has {scheduler.total_steps} and "
                f"will raise an error after them. Give it total_steps={steps}, which counts a "
                "short last batch too, or use kerastorch.schedules.OneCycle()."
            )
        if not self.needs_validation:
            StepTracker(self.scheduler.optimizer)  # A copied optimizer has lost the patch.

    def lengthen(self, steps: int) -> None:
        pass

    def end(self) -> None:
        pass

    def step(self, logs: Mapping[str, Any] | None = None) -> None:
        if not self.needs_validation:
            self.scheduler.step()
        elif logs is not None and "val_loss" in logs:
            self.scheduler.step(logs["val_loss"])

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(state)


class OwnScheduling:
    """Keeps each group's rate at its peak rate times the schedule's factor."""

    needs_validation = False
    keeps_changes = True

    def __init__(self, schedule: Schedule, optimizer: Optimizer, per_update: bool) -> None:
        self.scheduler, self.per_update, self._optimizer = schedule, per_update, optimizer
        self.steps_done, self._total = 0, getattr(schedule, "total_steps", None)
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
        self.steps_done, self._total = place, total
        self._apply()

    def lengthen(self, steps: int) -> None:
        """Follow a resumed run whose end has moved, or its further epochs could get a rate of 0."""
        if self._total is not None and not getattr(self.scheduler, "total_steps", None):
            self._absorb()
            self._total += steps
            self._apply()

    def end(self) -> None:
        self._absorb()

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
        factor = self.scheduler.factor(self.steps_done, self._total)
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
        }

    def load_state_dict(self, state: Any) -> None:
        self.steps_done, self._total = state["step"], state["total"]
        self._peaks, self._set = list(state["peaks"]), list(state["set"])


Scheduling = TorchScheduling | OwnScheduling


def _build(asked: Any, optimizer: Optimizer, interval: str | None) -> Scheduling:
    check_choice("scheduler_interval", interval, [None, "epoch", "update", "step"])
    if isinstance(asked, Schedule):
        return OwnScheduling(asked, optimizer, per_update=interval != "epoch")
    if hasattr(asked, "on_epoch_end"):
        name = getattr(asked, "__name__", type(asked).__name__)
        raise TypeError(
            f"This {name} is a callback, not a scheduler. Pass it to fit(callbacks=[...])."
        )
    if isinstance(asked, type) and issubclass(asked, Schedule):
        raise TypeError(f"scheduler is the class {asked.__name__}. Pass {asked.__name__}().")
    scheduler = asked(optimizer) if callable(asked) and not hasattr(asked, "optimizer") else asked
    if not isinstance(scheduler, lr_scheduler.LRScheduler):
        raise TypeError(
            "scheduler must be a torch scheduler, a function from an optimizer to one, or one of "
            f"kerastorch.schedules, but got {describe(scheduler)}."
        )
    if scheduler.optimizer is not optimizer:
        raise ValueError(
            f"This {type(scheduler).__name__} drives another optimizer than the model's, so it "
            "would do nothing. Pass that optimizer to compile() too, or pass a function: "
            f"scheduler=lambda optimizer: {type(scheduler).__name__}(optimizer, ...)."
        )
    cyclic = isinstance(scheduler, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
    scheduling = TorchScheduling(scheduler, cyclic if interval is None else interval != "epoch")
    if scheduling.needs_validation and scheduling.per_update:
        raise ValueError(
            "ReduceLROnPlateau watches val_loss, which comes once an epoch. "
            f"Remove scheduler_interval={interval!r}."
        )
    if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) and scheduler.mode == "max":
        raise ValueError(
            "ReduceLROnPlateau has mode='max', but as a scheduler it watches val_loss. To watch a "
            "metric, pass kerastorch.callbacks.ReduceLROnPlateau(monitor=...) to fit()."
        )
    if interval is None and not cyclic and not get_rate(optimizer):
        warn(
            f"This {type(scheduler).__name__} starts at a rate of 0 and steps once an epoch, so "
            "the first epoch would train nothing. If it counts updates, as Hugging Face's warm-up "
            "schedules do, pass scheduler_interval='update'."
        )
    return scheduling


def build_schedulings(
    asked: Any, optimizers: dict[str, Optimizer], interval: str | None
) -> dict[str, Scheduling]:
    """Return them under the names of the optimizers that they drive."""
    by_name = asked if isinstance(asked, Mapping) else dict.fromkeys(optimizers, asked)
    if unknown := set(by_name).difference(optimizers):
        raise ValueError(
            f"scheduler has the keys {sorted(unknown)}, but the optimizers are named "
            f"{list(optimizers)}."
        )
    given = {name: one for name, one in by_name.items() if one is not None}
    return {name: _build(one, optimizers[name], interval) for name, one in given.items()}


def first_options(
    optimizers: dict[str, Optimizer], schedulings: dict[str, Scheduling]
) -> dict[str, str]:
    """Describe the numbers that a backup would overwrite, before training has changed them."""
    holders: dict[str, Any] = {}
    for name, optimizer in optimizers.items():
        if not optimizer.state:
            groups = enumerate(optimizer.param_groups)
            holders |= {f"{name}.param_groups[{index}]": group for index, group in groups}
            if isinstance(scheduling := schedulings.get(name), TorchScheduling):
                holders[f"{name}.scheduler"] = vars(scheduling.scheduler)
    return {
        f"{place}.{key}": repr(value)
        for place, holder in holders.items()
        for key, value in holder.items()
        if type(value) in (int, float, tuple, Counter) and not key.startswith("_")
    }
