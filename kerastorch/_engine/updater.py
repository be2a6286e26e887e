"""From a loss to new weights: backward, accumulation, clipping, the step and the schedule."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from kerastorch._base.layers import parameters_in, parts_of
from kerastorch._devices.precision import PrecisionPolicy
from kerastorch._devices.strategy import Strategy
from kerastorch._engine.gradients import Gradients
from kerastorch._engine.modes import ModuleLock
from kerastorch._engine.settings import Settings
from kerastorch._migrations.updates import upgrade_updater
from kerastorch.losses._base import Term
from kerastorch.optimizers._clipping import clip, keeps_gradients, norm_of
from kerastorch.optimizers._coverage import check_forgotten, check_sparsity
from kerastorch.optimizers._groups import (
    check_settable,
    get_rate,
    guard_rate,
    parameters_of,
    set_rate,
    settings_of,
    sync_rate,
)
from kerastorch.optimizers._recipe import built_from
from kerastorch.optimizers._scheduling import SchedulerDriver, first_options
from kerastorch.optimizers._stepping import (
    align_state,
    cut_to_fit,
    decay_weights,
    decays,
    prepare_step,
    repair_copy,
    set_modes,
    with_modes,
    without_compiler,
)

Names = tuple[str, ...]


@dataclass(slots=True)
class Counters:
    """Counted over every `fit` since `compile`."""

    epochs_done: int = 0
    batches_done: int = 0
    updates_done: int = 0  # Fewer than batches_done when gradients accumulate or overflow.


class Updater:
    is_watched = False  # Someone may ask for `gradient_norm`, so take it before it is lost.
    _always_measures = False

    def __init__(
        self,
        optimizers: dict[str, Optimizer],
        drivers: dict[str, SchedulerDriver],
        settings: Settings,
        precision: PrecisionPolicy,
        known: list[nn.Parameter],
    ) -> None:
        """`known` is every parameter of the module and the losses."""
        self.optimizers, self.known = optimizers, known
        self.set_drivers(drivers)
        self.names: Names = tuple(optimizers)
        for optimizer in optimizers.values():
            repair_copy(optimizer)
        self.with_modes = with_modes(optimizers.values())  # In eval mode, unless a step runs.
        self.decaying = {name for name, one in optimizers.items() if decays(one)}
        held = set(map(id, self.parameters(self.names)))
        # Unlike a trainable parameter that was left out, these were not left out on purpose.
        self.frozen_out = [p for p in known if not p.requires_grad and id(p) not in held]
        self.first_options = first_options(optimizers, drivers)
        self.accumulation_steps = int(settings.gradient_accumulation_steps)
        self.clipnorm, self.clipvalue = settings.global_clipnorm, settings.clipvalue
        self.clipnorm_each = settings.clipnorm
        self._limits = (self.clipnorm_each, self.clipnorm, self.clipvalue)
        self._norm: Tensor | Names | None = None  # Or whose `.grad` still shows it.
        # By name: takes an optimizer's step more quickly and says True, or says False.
        self.shortcuts: dict[str, Callable[[], bool]] = {}
        self.counters = Counters()
        self._first_batch = 0  # Of the run, whose schedules count the updates a batch from there.
        self._module: Callable[[], nn.Module | None] = lambda: None  # Known once it trains.
        self._skipped: Any = 0  # Updates that overflowed, counted on the device until someone asks.
        self.rate_used: float | None = None
        self.rate_asked: float | None = None  # Set by hand since the last fit ended.
        self.needs_closure = any(isinstance(one, LBFGS) for one in optimizers.values())
        self.scalers: dict[str, torch.amp.GradScaler | None] = {}
        self.set_precision(precision)
        self._keeps_gradients = self.accumulation_steps == 1 and not any(self._limits)
        self._keeps_gradients &= all(map(keeps_gradients, optimizers.values()))
        self.sync_rates()

    def set_drivers(self, drivers: dict[str, SchedulerDriver]) -> None:
        self.drivers = drivers
        for name, optimizer in self.optimizers.items():
            driver = drivers.get(name)
            guard_rate(optimizer, None if driver is None or driver.keeps_changes else driver.name)

    def set_precision(self, precision: PrecisionPolicy) -> None:
        is_scaled = precision.dtype is torch.float16
        if self.needs_closure and (self.accumulation_steps > 1 or is_scaled or any(self._limits)):
            raise ValueError(
                "LBFGS evaluates one batch many times a step, so it cannot be combined with "
                "gradient accumulation, clipping or float16 loss scaling. Remove those."
            )
        self._precision = precision
        states = {name: scaler.state_dict() for name, scaler in self.scalers.items() if scaler}
        # One each, since a scale must not change while another optimizer is accumulating.
        self.scalers = {name: precision.new_scaler() for name in self.optimizers}
        self._load_scalers(states)
        self._open: dict[Names, Gradients] = {}
        self.updates_done()

    def names_of(self, optimizer: Any) -> Names:
        """Return the name of an optimizer that is given as itself or by name, or all names."""
        if optimizer is None:
            return self.names
        for name, known in self.optimizers.items():
            if optimizer is known or optimizer == name or built_from(optimizer) is known:
                return (name,)
        raise ValueError(
            f"update() got the optimizer {optimizer!r}, but the model's are "
            f"{list(self.optimizers)}. Pass one of these names, or model.optimizers[name]."
        )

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
        self.sync_rates()
        optimizers = list(self.optimizers.values())
        if optimizers and rate != get_rate(optimizers[0]):
            for optimizer in optimizers:
                check_settable(optimizer)
        set_rate(optimizers, rate)
        self.sync_rates()
        self.rate_asked = float(rate)

    def sync_rates(self) -> None:
        """Take up what has been assigned to `optimizer.learning_rate`, and keep that true."""
        for optimizer in self.optimizers.values():
            if sync_rate(optimizer):
                self.rate_asked = get_rate(optimizer)

    def optimizer_settings(self) -> dict[str, dict[str, Any]]:
        """Return each optimizer's class, rate and options as they are now, for a log."""
        self.sync_rates()
        return {name: settings_of(optimizer) for name, optimizer in self.optimizers.items()}

    def check_holds(self, module: nn.Module, in_pass: bool = True) -> None:
        """See to it that the optimizers can move each trainable parameter, or refuse to train."""
        if not self.optimizers:
            raise RuntimeError(
                "There is nothing to train: compile() had optimizer=None, or the module has no "
                "parameters. Keep layers in attributes, nn.ModuleList or nn.ModuleDict rather than "
                "in a plain list, and pass an optimizer."
            )
        held = set(map(id, self.parameters(self.names)))
        self.sync_rates()
        self._module = weakref.ref(module)
        narrow = self._precision.too_narrow
        trainable = (p for p in parameters_in(parts_of(module)) if p.requires_grad)
        if all(id(p) in held and p.dtype not in narrow for p in trainable):
            return
        known, frozen_out = set(map(id, self.known)), set(map(id, self.frozen_out))
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad or id(parameter) in held:
                continue
            if id(parameter) not in known:
                raise RuntimeError(
                    f"The parameter {name!r} is newer than compile(), so no optimizer would train "
                    "it. Call compile() again, now that the module is complete."
                )
            if id(parameter) in frozen_out:
                raise RuntimeError(
                    f"The parameter {name!r} has been unfrozen, but no optimizer holds it, so it "
                    "would not be trained. Call compile() again, with an optimizer that does."
                )
        trained = (p for p in module.parameters() if p.requires_grad and id(p) in held)
        self.widen(module, [p for p in trained if p.dtype in narrow], in_pass)

    def widen(self, module: nn.Module, parameters: list[nn.Parameter], in_pass: bool) -> None:
        """Make half-precision parameters float32, with all that training keeps for them."""
        if parameters:
            ModuleLock.of(module).exclusive(self._precision.widen, module, parameters, in_pass)
            self._follow_precision()
            self.align()

    def _follow_precision(self) -> None:
        if any(self.scalers.values()) != (self._precision.dtype is torch.float16):
            self.set_precision(self._precision)

    def is_between_updates(self) -> bool:
        return not any(gradients.batches for gradients in self._open.values())

    def searches(self, names: Names) -> bool:
        return any(isinstance(self.optimizers[name], LBFGS) for name in names)

    def _gradients(self, names: Names, strategy: Strategy) -> Gradients:
        gradients = self._open.get(names)
        if gradients is None:
            held = set(map(id, self.parameters(names)))
            others = [p for p in self.known if id(p) not in held and p.is_floating_point()]
            gradients = Gradients(self.accumulation_steps, strategy, self.scalers[names[0]], others)
            self._open[names] = gradients
        return gradients

    def update(
        self,
        loss: Tensor,
        parts: list[Term],
        names: Names,
        strategy: Strategy,
        is_filler: bool = False,
        retain_graph: bool = False,
    ) -> None:
        """Take in one batch's loss, and step the optimizers `names` if that fills the window."""
        gradients, parameters = self._gradients(names, strategy), self.parameters(names)
        module = None if gradients.is_checked else self._module()
        if module is not None:
            check_forgotten(loss, self.optimizers, module, self.known)
        gradients.add(loss, parts, parameters, is_filler, retain_graph)
        if module is not None:
            self._check_first_gradients(gradients, names, module)
        if self.drivers:
            self._count_call(names)
        if gradients.batches == self.accumulation_steps:
            self._apply(names, gradients, parameters)

    def _check_first_gradients(self, gradients: Gradients, names: Names, module: nn.Module) -> None:
        try:
            for name in names:
                check_sparsity(self.optimizers[name], module)
        except ValueError:
            self.discard()
            raise
        gradients.is_checked = True

    def search(
        self,
        compute: Callable[[], tuple[Tensor, list[Term]]],
        names: Names,
        strategy: Strategy,
        is_filler: bool,
    ) -> None:
        """Step an optimizer that needs to compute the loss again itself."""
        gradients, parameters = self._gradients(names, strategy), self.parameters(names)

        def closure() -> Any:
            loss, parts = compute()
            gradients.add(loss, parts, parameters, is_filler, False)
            gradients.finish(parameters)
            if parts:  # There are other workers, and all must take the same decisions.
                share = gradients.share_of(parts, is_filler).detach()
                return strategy.workers.add(share) / strategy.workers.count
            return loss.detach()

        self._count_call(names)
        for name in names:
            prepare_step(self.optimizers[name])
            self.optimizers[name].step(closure)
        self._after_update(names, None)

    def _count_call(self, names: Names) -> None:
        for name in names:
            if (driver := self.drivers.get(name)) and driver.per_update:
                driver.count_call(self.counters.batches_done - self._first_batch)

    def flush(self) -> None:
        """Apply what has accumulated, however little."""
        for names, gradients in self._open.items():
            if gradients.batches:
                set_modes(self.with_modes, True)
                try:
                    self._apply(names, gradients, self.parameters(names))
                finally:
                    set_modes(self.with_modes, False)

    def discard(self) -> None:
        """Drop the gradients, and what was set up to gather them."""
        self._open, self._norm = {}, None
        for parameter in self.parameters(self.names):
            parameter.grad = None

    def _apply(self, names: Names, gradients: Gradients, parameters: list[nn.Parameter]) -> None:
        gradients.finish(parameters)
        self.sync_rates()
        if (scaler := gradients.scaler) is not None:
            return self._apply_scaled(names, scaler, parameters)
        norm = self._clip(parameters)
        for name in names:
            optimizer, shortcut = self.optimizers[name], self.shortcuts.get(name)
            if name in self.decaying:
                decay_weights(optimizer)
            if shortcut is None or not shortcut():
                prepare_step(optimizer)
                optimizer.step()
        self._after_update(names, norm)

    def _apply_scaled(
        self, names: Names, scaler: torch.amp.GradScaler, parameters: list[nn.Parameter]
    ) -> None:
        for name in names:
            prepare_step(self.optimizers[name])
            scaler.unscale_(self.optimizers[name])
        norm = self._clip(parameters)
        one = parameters[0].new_ones((), dtype=torch.float32)
        scale = scaler.scale(one)  # get_scale() would wait for the device.
        for name in names:
            scaler.step(self.optimizers[name])
        scaler.update()
        skipped = scaler.scale(one) < scale
        for name in self.decaying.intersection(names):
            decay_weights(self.optimizers[name], skipped)
        if any(name in self.drivers and self.drivers[name].per_update for name in names):
            if skipped:  # A schedule has to know now.
                return
        elif names[0] == self.names[0]:
            self._skipped = self._skipped + skipped
        self._after_update(names, norm)

    def _clip(self, parameters: list[nn.Parameter]) -> Tensor | None:
        """Return the norm from before, if it had to be taken."""
        if self._keeps_gradients:
            return None
        measures = self.is_watched or self.clipnorm or self._always_measures
        norm = norm_of(parameters) if measures else None
        clip(parameters, norm, *self._limits)
        return norm

    def measure_every_norm(self) -> None:
        self._always_measures, self._keeps_gradients = True, False

    def gradient_norm(self) -> float | None:
        """Return the norm of the latest update's gradient, unscaled and before any clipping."""
        if isinstance(self._norm, tuple):
            self._norm = norm_of(self.parameters(self._norm))
        return None if self._norm is None else float(self._norm)

    def why_not_plain(self) -> str | None:
        """Return what an update does besides `clipnorm`, `clipvalue` and the optimizer's step."""
        if self.decaying:
            return "the weight decay is applied apart from the optimizer's step."
        return "clipnorm clips each gradient by itself." if self.clipnorm_each else None

    def note_update(self, names: Names, norm: Tensor | None = None) -> None:
        """Count an update that a compiled step has made by itself."""
        for driver in self.drivers.values():
            driver.count_call(None)  # Such steps may count their batches only afterwards.
        self._after_update(names, norm)

    def _after_update(self, names: Names, norm: Tensor | None) -> None:
        self._norm = names if norm is None and self._keeps_gradients else norm
        # Inside the user's own autocast, the next step would go on using casts of the old weights.
        torch.clear_autocast_cache()
        if names[0] == self.names[0]:
            self.counters.updates_done += 1
            self.rate_used = get_rate(self.optimizers[names[0]])
        for name in names:
            driver = self.drivers.get(name)
            if driver is not None and driver.per_update:
                driver.step()
                sync_rate(self.optimizers[name])

    def updates_done(self) -> int:
        self.counters.updates_done -= int(self._skipped)
        self._skipped = 0
        return self.counters.updates_done

    def end_epoch(self, logs: Mapping[str, Any] | None) -> float:
        """Move the schedules that go by epochs on, and return the rate of the last update."""
        first = self.optimizers[self.names[0]]
        rate = get_rate(first) if self.rate_used is None else self.rate_used
        self.counters.epochs_done += 1
        self.sync_rates()
        for driver in self.drivers.values():
            if not driver.per_update and (logs is not None or not driver.needs_validation):
                driver.step(logs)
        self.sync_rates()
        return rate

    def end_fit(self) -> None:
        for driver in self.drivers.values():
            driver.end()
        self._first_batch = self.counters.batches_done
        self.rate_asked, self.is_watched = None, False
        if self._precision.dtype is not None and (module := self._module()) is not None:
            self._precision.follow(module)  # A callback may have thawed the last half weights.
            self._follow_precision()
        self.discard()

    def align(self) -> None:
        for optimizer in self.optimizers.values():
            align_state(optimizer)

    def state_dict(self) -> dict[str, Any]:
        self.updates_done()
        self.sync_rates()
        return {
            "optimizers": {k: without_compiler(v.state_dict)() for k, v in self.optimizers.items()},
            "schedulers": {name: one.state_dict() for name, one in self.drivers.items()},
            "scalers": {name: one.state_dict() for name, one in self.scalers.items() if one},
            "progress": asdict(self.counters),
            "rate_used": self.rate_used,
            "first_batch": self._first_batch,
            "first_options": self.first_options,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            saved = cut_to_fit(state["optimizers"][name], optimizer)
            without_compiler(optimizer.load_state_dict)(saved)
        set_modes(self.with_modes, False)  # It may have been saved in the middle of a step.
        self.load_progress(state)
        self.discard()
        self.align()

    def load_progress(self, state: dict[str, Any]) -> None:
        """Take up all of a `state_dict` but the optimizers' own part."""
        state = upgrade_updater(state)
        for name, driver in self.drivers.items():
            driver.load_state_dict(state["schedulers"][name])
        self._load_scalers(state["scalers"])
        self.counters, self._skipped = Counters(**state["progress"]), 0
        self.rate_used = state["rate_used"]
        self.first_options = state["first_options"]
        self._first_batch = state["first_batch"]
        self.sync_rates()

    def _load_scalers(self, states: dict[str, Any]) -> None:
        for name, scaler in self.scalers.items():
            if scaler is not None and states.get(name):
                scaler.load_state_dict(states[name])
