"""From a loss to new weights: backward, accumulation, clipping, the step and the schedule."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from kerastorch._messages import warn
from kerastorch._optimizers.building import get_rate, parameters_of, set_rate
from kerastorch._optimizers.fused import Stepper, align_state
from kerastorch._optimizers.scheduling import Scheduling, TorchScheduling
from kerastorch._precision import Precision
from kerastorch._steps.gradients import Gradients
from kerastorch._steps.settings import Settings
from kerastorch._workers import Workers
from kerastorch.losses._base import Term

Names = tuple[str, ...]


@dataclass(slots=True)
class Progress:
    """Counted over every `fit` since `compile`."""

    epochs_done: int = 0
    batches_done: int = 0
    updates_done: int = 0  # Fewer than batches_done when gradients accumulate or overflow.


def _first_options(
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


class Updater:
    def __init__(
        self,
        optimizers: dict[str, Optimizer],
        schedulings: dict[str, Scheduling],
        settings: Settings,
        precision: Precision,
        known: list[nn.Parameter],
    ) -> None:
        """`known` is every parameter of the module and the losses."""
        self.optimizers, self.schedulings, self.known = optimizers, schedulings, known
        self.names: Names = tuple(optimizers)
        held = set(map(id, self.parameters(self.names)))
        # Unlike a trainable parameter that was left out, these were not left out on purpose.
        self.frozen_out = [p for p in known if not p.requires_grad and id(p) not in held]
        self.first_options = _first_options(optimizers, schedulings)
        self.length = int(settings.gradient_accumulation_steps)
        self.clipnorm, self.clipvalue = settings.global_clipnorm, settings.clipvalue
        self.steppers = {name: Stepper(optimizer) for name, optimizer in optimizers.items()}
        self.progress = Progress()
        self.rate_used: float | None = None
        self.rate_asked: float | None = None  # Set by hand since the last fit ended.
        self.needs_closure = any(isinstance(one, LBFGS) for one in optimizers.values())
        self.set_precision(precision)
        scaled = any(self.scalers.values())
        clipped = self.clipnorm is not None or self.clipvalue is not None
        if self.needs_closure and (self.length > 1 or scaled or clipped):
            raise ValueError(
                "LBFGS evaluates one batch many times a step, so it cannot be combined with "
                "gradient accumulation, clipping or float16 loss scaling. Remove those."
            )

    def __getstate__(self) -> dict[str, Any]:
        # A copied parameter has no gradient, so a copy cannot go on with a half-made update.
        return {**vars(self), "_open": {}}

    def set_precision(self, precision: Precision) -> None:
        # One each, since a scale must not change while another optimizer is accumulating.
        self.scalers = {name: precision.new_scaler() for name in self.optimizers}
        self._open: dict[Names, Gradients] = {}

    def parameters(self, names: Names) -> list[nn.Parameter]:
        if len(names) == 1:
            groups = self.optimizers[names[0]].param_groups
            if len(groups) == 1:
                only: list[nn.Parameter] = groups[0]["params"]
                return only
        return list(
            dict.fromkeys(p for name in names for p in parameters_of(self.optimizers[name]))
        )

    def set_rate(self, rate: float) -> None:
        set_rate(list(self.optimizers.values()), rate)
        self.rate_asked = float(rate)
        for scheduling in self.schedulings.values():
            if not scheduling.keeps_changes:
                warn(
                    f"The scheduler {type(scheduling.scheduler).__name__} will undo this rate at "
                    "its next step. Pass the rate to compile(), or use kerastorch.schedules."
                )

    def is_between_updates(self) -> bool:
        return not any(gradients.batches for gradients in self._open.values())

    def gradients(self, names: Names, workers: Workers) -> Gradients:
        gradients = self._open.get(names)
        if gradients is None:
            held = set(map(id, self.parameters(names)))
            only_these = any(id(p) not in held and p.is_floating_point() for p in self.known)
            gradients = self._open[names] = Gradients(
                self.length, self.scalers[names[0]], only_these
            )
        gradients.workers = workers
        return gradients

    def update(
        self,
        loss: Tensor,
        terms: list[Term],
        names: Names,
        workers: Workers,
        stand_in: bool,
        retain_graph: bool,
    ) -> None:
        gradients, parameters = self.gradients(names, workers), self.parameters(names)
        gradients.add(loss, terms, parameters, stand_in, retain_graph)
        if gradients.batches == self.length:
            self._apply(names, gradients, parameters)

    def search(
        self,
        evaluate: Callable[[], tuple[Tensor, list[Term]]],
        names: Names,
        workers: Workers,
        stand_in: bool,
    ) -> None:
        """Step an optimizer that needs to compute the loss again itself."""
        gradients, parameters = self.gradients(names, workers), self.parameters(names)

        def closure() -> Any:
            loss, terms = evaluate()
            gradients.add(loss, terms, parameters, stand_in)
            gradients.finish(parameters)
            if workers.count > 1:  # Every worker must take the same decisions.
                return workers.add(gradients.share_of(terms, stand_in).detach()) / workers.count
            return loss.detach()

        for name in names:
            self.steppers[name].prepare()
            self.optimizers[name].step(closure)
        self.note_update(names)

    def flush(self) -> None:
        """Apply what has accumulated, so that nothing is carried into the next epoch."""
        for names, gradients in self._open.items():
            if gradients.batches:
                self._apply(names, gradients, self.parameters(names))

    def discard(self) -> None:
        """Drop the gradients, and what was set up to gather them."""
        self._open = {}
        for parameter in self.parameters(self.names):
            parameter.grad = None

    def _apply(self, names: Names, gradients: Gradients, parameters: list[nn.Parameter]) -> None:
        gradients.finish(parameters)
        scaler = gradients.scaler
        if scaler is not None:
            for name in names:
                self.steppers[name].prepare()
                scaler.unscale_(self.optimizers[name])
        if self.clipnorm is not None:
            nn.utils.clip_grad_norm_(parameters, self.clipnorm)
        if self.clipvalue is not None:
            nn.utils.clip_grad_value_(parameters, self.clipvalue)
        if scaler is None:
            for name in names:
                self.steppers[name].step()
        else:
            scale = scaler.get_scale()
            for name in names:
                scaler.step(self.optimizers[name])
            scaler.update()
            if scaler.get_scale() < scale:  # An overflow: the step was skipped.
                return
        self.note_update(names)

    def note_update(self, names: Names) -> None:
        """Count an update that has happened, and move the schedules on."""
        # A step with two updates would otherwise go on using casts of the old weights.
        torch.clear_autocast_cache()
        if names[0] == self.names[0]:
            self.progress.updates_done += 1
            self.rate_used = get_rate(self.optimizers[names[0]])
        for name in names:
            scheduling = self.schedulings.get(name)
            if scheduling is not None and scheduling.per_update:
                scheduling.step()

    def end_epoch(self, logs: Mapping[str, Any]) -> None:
        self.progress.epochs_done += 1
        for scheduling in self.schedulings.values():
            if not scheduling.per_update:
                scheduling.step(logs)

    def align(self) -> None:
        for optimizer in self.optimizers.values():
            align_state(optimizer)

    def state_dict(self) -> dict[str, Any]:
        progress = self.progress
        return {
            "optimizers": {name: one.state_dict() for name, one in self.optimizers.items()},
            "schedulers": {name: one.state_dict() for name, one in self.schedulings.items()},
            "scalers": {name: one.state_dict() for name, one in self.scalers.items() if one},
            "progress": {name: getattr(progress, name) for name in Progress.__slots__},
            "rate_used": self.rate_used,
            "first_options": self.first_options,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, scheduling in self.schedulings.items():
            scheduling.load_state_dict(state["schedulers"][name])
        self.load_scalers(state["scalers"])
        self.progress, self.rate_used = Progress(**state["progress"]), state["rate_used"]
        self.first_options = state.get("first_options", {})
        self.discard()
        self.align()

    def load_scalers(self, states: dict[str, Any]) -> None:
        for name, scaler in self.scalers.items():
            if scaler is not None and states.get(name):
                scaler.load_state_dict(states[name])
