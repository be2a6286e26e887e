"""Everything that a `Model` holds, as one record that the loops and the files share."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from kerastorch._data.batch import Delivery
from kerastorch._modes import BATCH_NORMS
from kerastorch._precision import Precision
from kerastorch._steps.eager import Step
from kerastorch._steps.forward import Forward
from kerastorch._steps.settings import Settings
from kerastorch._steps.setup import Setup, build_setup
from kerastorch._workers import ALONE, Workers
from kerastorch.callbacks._history import History

if TYPE_CHECKING:
    from kerastorch._loops.run import Run


@dataclass
class State:
    module: nn.Module
    devices: list[torch.device]  # More than one if fit starts workers of its own.
    workers: Workers = ALONE
    setup: Setup | None = None
    missing: str | None = None  # Why a loaded model cannot train, and what to do about it.
    frozen: set[str] = field(default_factory=set)  # Submodules that stay in eval mode.
    target_key: str | None = None
    history: History | None = None
    # Names this training across saves and loads, so a checkpoint knows its own best file.
    lineage: str = field(default_factory=lambda: secrets.token_hex(8))
    warned: set[str] = field(default_factory=set)
    step: Step | None = None  # The step and the fit that are under way.
    run: "Run | None" = None

    def __post_init__(self) -> None:
        self.set_module(self.module)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "step": None, "run": None, "workers": ALONE}

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def set_module(self, module: nn.Module) -> None:
        self.module, self.forward = module.to(self.device), Forward(module)

    def compile(self, settings: Settings) -> None:
        self.setup = build_setup(settings, self.module.to(self.device), self.device)
        self.missing, self.lineage = None, secrets.token_hex(8)

    def compiled(self) -> Setup:
        if self.setup is None or self.missing:
            raise RuntimeError(
                self.missing
                or "The model has no loss or optimizer yet. Call compile() first, for example "
                "model.compile('adam', 'cross_entropy', ['accuracy'])."
            )
        return self.setup

    def modules(self) -> dict[str, nn.Module]:
        """Return the module under the name "", and each loss that is a module under its log key."""
        return {"": self.module, **(self.setup.objective.modules() if self.setup else {})}

    def move(self, devices: list[torch.device]) -> None:
        setup, device = self.setup, devices[0]
        if setup is not None and device != self.device:
            precision = Precision(setup.settings.precision, device)
            scalers = setup.updater.state_dict()["scalers"]
            setup.precision = precision
            setup.updater.set_precision(precision)
            setup.updater.load_scalers(scalers)
        self.devices = devices
        for module in self.modules().values():
            module.to(device)
        if setup is not None:
            setup.updater.align()

    def delivery(self, y: Any = None, *, training: bool = False, **wishes: Any) -> Delivery:
        """Return how to deliver batches now, having put the module back on its device."""
        dtype = None
        for tensor in chain(self.module.parameters(), self.module.buffers()):
            if tensor.device != self.device:
                self.move(self.devices)
            if tensor.is_floating_point():
                dtype = tensor.dtype
                break
        norms = training and any(
            isinstance(part, BATCH_NORMS) and name not in self.frozen
            for name, part in self.module.named_modules()
        )
        return Delivery(
            self.device,
            dtype or torch.get_default_dtype(),
            target_key=y if isinstance(y, str) else self.target_key,
            key_required=isinstance(y, str),
            least_rows=2 if norms else 1,
            # A callback may make its call on one worker alone, so it must not wait for others.
            workers=self.workers if self.step is None else ALONE,
            **wishes,
        )

    def check_parameters(self) -> None:
        """Refuse to train a module that has parameters which `compile` never saw."""
        setup = self.compiled()
        updater = setup.updater
        if not updater.optimizers:
            raise RuntimeError(
                "There is nothing to train: compile() had optimizer=None, or the module has no "
                "parameters. Keep layers in attributes, nn.ModuleList or nn.ModuleDict rather than "
                "in a plain list, and pass an optimizer."
            )
        setup.precision.check_weights(self.module)
        held = set(map(id, updater.parameters(updater.names)))
        known, frozen_out = set(map(id, updater.known)), set(map(id, updater.frozen_out))
        for name, parameter in self.module.named_parameters():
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

    def copy_from_chief(self, workers: Workers, parameters: bool = True) -> None:
        for module in self.modules().values() if workers.count > 1 else ():
            workers.copy_from_chief(
                [*(module.parameters() if parameters else ()), *module.buffers()]
            )

    def write(self, writing: Callable[[], None]) -> None:
        """Write a file on worker 0. Outside a fit the others wait, so that they can read it."""
        if self.workers.rank == 0:
            writing()
        if self.step is None:
            self.workers.gather(None)

    def state_dict(self) -> dict[str, Any]:
        """Return what training has changed, other than the module's own tensors."""
        state: dict[str, Any] = {
            "frozen": sorted(self.frozen),
            "target_key": self.target_key,
            "lineage": self.lineage,
            "history": None if self.history is None else self.history.state_dict(),
        }
        if self.setup is not None:
            state["updater"] = self.setup.updater.state_dict()
            state["outputs"] = self.setup.objective.state_dict()
            losses = self.setup.objective.modules()
            state["losses"] = {key: loss.state_dict() for key, loss in losses.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frozen.clear()
        self.frozen.update(state["frozen"])
        self.target_key, self.lineage = state["target_key"], state["lineage"]
        if state["history"] is not None:
            self.history = self.history or History()
            self.history.load_state_dict(state["history"])
        if self.setup is not None and "updater" in state:
            self.setup.updater.load_state_dict(state["updater"])
            self.setup.objective.load_state_dict(state["outputs"])
            for key, loss in self.setup.objective.modules().items():
                loss.load_state_dict(state["losses"].get(key, {}))
