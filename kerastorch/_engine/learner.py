"""`Learner`: all that a model holds from one call to the next. It is what is saved."""

import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from kerastorch._base.files import LoadError
from kerastorch._base.layers import BATCH_NORMS, LAZY_IMAGE_CONVOLUTIONS, first_parameter
from kerastorch._base.tree import leaves, named_leaves, with_leaves
from kerastorch._data.batch import BatchFormat
from kerastorch._data.frames import FrameReader
from kerastorch._data.graphs import is_batch_object
from kerastorch._devices.device import CPU
from kerastorch._devices.fsdp import check_layout, strategy_for
from kerastorch._devices.precision import HALF, to_float32
from kerastorch._devices.strategy import Strategy
from kerastorch._devices.transfer import check_movable, device_of, mapped_parts, move
from kerastorch._devices.turns import turn_on
from kerastorch._devices.workers import Workers
from kerastorch._engine.freezing import TrainableFlags, freeze, resting_layers
from kerastorch._engine.modes import ModuleLock, keep_training
from kerastorch._engine.objective import Objective
from kerastorch._engine.protocols import HistoryRecord
from kerastorch._engine.settings import Settings
from kerastorch._engine.updater import Updater
from kerastorch._families import Family, GraphNetwork, family_of
from kerastorch.optimizers._building import Construct, build_optimizers, construct_plainly
from kerastorch.optimizers._recipe import moved_arguments
from kerastorch.optimizers._scheduling import apply_rate_scales, build_drivers
from kerastorch.preprocessing import Preprocessor
from kerastorch.regularizers._penalty import Penalty, penalty_for

T = TypeVar("T")
_PLAIN = (torch.Tensor, tuple, list, dict)  # Any file can hold these.
_OF_WEIGHTS = (
    *("optimizer", "learning_rate", "weight_decay", "optimizer_options"),
    *("scheduler", "scheduler_interval", "regularizers"),
)


def _on_meta(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.is_meta]


@dataclass
class Setup:
    """What `compile` builds."""

    settings: Settings  # With the optimizers and schedulers that they gave, in place of recipes.
    objective: Objective
    updater: Updater
    penalty: Penalty | None
    settled: Any = None  # What `train_on_batch` has decided, for as long as nothing else trains.


@dataclass(eq=False, repr=False)
class TrainingRecord:
    """What a model remembers as plain data. Files and pickles hold every field that is here."""

    frozen: set[str] = field(default_factory=set)  # Submodules that stay in eval mode.
    # The parameters and buffers that all training has left alone. None before there was any.
    untouched: set[str] | None = None
    target_key: str | None = None
    class_names: list[str] = field(default_factory=list)  # If the training data names them.
    inputs: Any = None  # Those of the latest fit, with no rows: `summary` needs their form.
    columns: dict[str, list[str]] = field(default_factory=dict)  # Of the frames that it trained on.
    # Names this training across saves and loads, so a checkpoint knows its own best file.
    training_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def record(self) -> dict[str, Any]:
        """Return the fields as they are now, with each set as a sorted list."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        values |= {k: v.copy() for k, v in values.items() if type(v) in (list, dict)}
        return {k: sorted(v) if isinstance(v, set) else v for k, v in values.items()}

    def load_record(self, saved: Mapping[str, Any]) -> None:
        """Take the fields up. One that an earlier release did not have gets its default."""
        for name, default in vars(TrainingRecord()).items():
            value = saved.get(name, default)
            setattr(self, name, value if default is None else type(default)(value))
        self.untouched = None if self.untouched is None else set(self.untouched)


class Learner(TrainingRecord):
    shard: Any = False  # As `Model` got it, for the workers that a fit starts.
    preprocessor: Any = None  # Each is one, or a dict or tuple of them.
    target_preprocessor: Any = None

    def __init__(
        self,
        module: nn.Module,
        devices: list[torch.device],
        workers: Workers,
        new_history: Callable[[], HistoryRecord],
    ) -> None:
        super().__init__()
        self.module, self.family, self.lock = module, family_of(module), ModuleLock.of(module)
        self.devices = devices  # More than one if fit starts workers of its own.
        self.lock.turn = turn_on(devices[0])
        self._offloaded = [part for part in mapped_parts(module) if _on_meta(part)]
        self.strategy = strategy_for(devices[0], "float32", workers, module)
        self.setup: Setup | None = None
        self.missing: str | None = None  # Why a loaded model cannot train, and what to do.
        self.history: HistoryRecord | None = None
        self._new_history = new_history
        self.warned: set[str] = set()
        self.flags = TrainableFlags(module, self.frozen)
        # A prediction may give them their size, and another class, before any training sees them.
        self.lazy_convolutions = [
            part for part in module.modules() if isinstance(part, LAZY_IMAGE_CONVOLUTIONS)
        ]
        self.resting: set[str] = set()  # Not frozen, but put in eval mode to stay.
        self.compile_again: Callable[[Learner], None] | None = None  # Once every weight exists.
        # What is under way. The types are `Run` and `Step`, which are built on this class.
        self.run: Any = None
        self.steps: list[Any] = []
        self.this_thread = threading.local()  # Has the innermost `step`.
        self.scoring = threading.RLock()  # Losses and metrics learn from a batch, one at a time.
        self._threads: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # Of every living `Step`.
        self.attribute_metrics_lock = (
            threading.RLock()
        )  # Those of a subclass serve one pass at a time.

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def preprocessors(self) -> dict[str, Preprocessor]:
        """Return each preprocessor under its place in the data, such as "y" or "x['title']"."""
        if self.preprocessor is None and self.target_preprocessor is None:
            return {}
        return dict(
            chain(named_leaves(self.preprocessor, "x"), named_leaves(self.target_preprocessor, "y"))
        )

    def preprocessor_states(self) -> dict[str, dict[str, Any]]:
        found = self.preprocessors().items()
        return {k: {"class": type(one).__name__, "state": one.state_dict()} for k, one in found}

    def load_preprocessors(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        for place, saved in states.items():
            self.preprocessors()[place].load_state_dict(saved["state"])

    def family_for(self, x: Any) -> Family:
        return self.family if type(x) is torch.Tensor or not is_batch_object(x) else self._graphs

    @cached_property
    def _graphs(self) -> GraphNetwork:
        return GraphNetwork(self.module)

    def forward(self, x: Any, labels: Any = None) -> Any:
        return (self.family if type(x) is torch.Tensor else self.family_for(x)).run(x, labels)

    def compile(
        self,
        settings: Settings,
        construct: Construct = construct_plainly,
        check: Callable[[Objective], object] = bool,
    ) -> None:
        self.sync_frozen()
        again = partial(Learner.compile, settings=settings, construct=construct, check=check)
        settings = replace(settings, **moved_arguments(vars(settings)))
        settings.check()
        if not self.family.is_built:  # These need the weights, and come with the second compile.
            later: dict[str, Any] = dict.fromkeys(_OF_WEIGHTS)
            settings = replace(settings, **later)
        objective, module = Objective(settings, self.family), self.module
        check(objective)
        strategy = strategy_for(self.device, settings.precision, self.strategy.workers, module)
        for one in (module, *objective.modules().values()):
            old = device_of(one) or (self.device if one is module else CPU)
            move([one], old, self.device, self._waiting(self.devices))
        penalty = penalty_for(settings.regularizers, module)
        of_losses = objective.parameters_besides(module)
        if strategy.precision.dtype is torch.float16 and self.device != CPU:
            to_float32(of_losses.values())  # Loss scaling takes no half-precision gradients.
        rate, options = settings.learning_rate, settings.all_optimizer_options()
        built = build_optimizers(settings.optimizer, module, of_losses, rate, options, construct)
        drivers = build_drivers(settings.scheduler, built, settings.scheduler_interval)
        apply_rate_scales(built, drivers)
        known = [*module.parameters(), *of_losses.values()]
        updater = Updater(built, drivers, settings, strategy.precision, known)
        self.setup = Setup(settings.as_built(built, drivers), objective, updater, penalty)
        self.strategy, self.missing, self.training_id = strategy, None, secrets.token_hex(8)
        self.compile_again = None if self.family.is_built else again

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

    def _waiting(self, devices: list[torch.device]) -> list[nn.Parameter]:
        """Return the weights that workers will shard. No one device need have room for them."""
        return list(self.module.parameters()) if self.shard and len(devices) > 1 else []

    def move(
        self, devices: list[torch.device], workers: Workers, *holders: object, to_run: bool = False
    ) -> None:
        """Move everything, with the tensors and modules in the attributes of `holders`.

        Weights that workers will shard go to the host, unless this process is `to_run` the module.
        """
        setup, old = self.setup, device_of(self.module) or self.device
        check_layout(self.module, devices[0], workers)
        check_movable(self.module, devices, workers.count)
        waiting = [] if to_run else self._waiting(devices)
        for parameter in waiting:
            if not parameter.is_cpu:
                parameter.data, parameter.grad = parameter.data.cpu(), None
        with turn_on(devices[0]):
            move([*self.modules().values(), *holders], old, devices[0], waiting)
        self.lock.turn = turn_on(devices[0])
        if (devices[0], workers) != (self.device, self.strategy.workers):
            precision = setup.settings.precision if setup else "float32"
            self.strategy = strategy_for(devices[0], precision, workers, self.module)
            if setup is not None:
                setup.updater.set_precision(self.strategy.precision)
        self.devices = devices
        if setup is not None:
            setup.updater.align()

    def set_frozen(self, patterns: Sequence[str], on: bool) -> None:
        self.sync_frozen()
        if self.run is not None:
            self.note_training()
        if patterns := self.family.set_frozen(patterns, on):
            freeze(self.module, patterns, self.frozen, on)
        self.flags.show(self.module, self.frozen)
        self.family.sync_weights(frozen_by_us=True)
        self._follow_frozen()

    def sync_frozen(self) -> None:
        """Obey what has been set on the layers themselves, such as `layer.trainable = False`."""
        self.family.sync_weights()
        self.obey_flags()
        if self.compile_again is not None and self.family.is_built and self.run is None:
            again, self.compile_again = self.compile_again, None
            rate = self.setup.updater.rate_asked if self.setup else None
            again(self)
            if rate is not None:
                self.compiled().updater.set_rate(rate)

    def obey_flags(self, *_: object) -> None:
        if self.flags.obey(self.module, self.frozen):
            self._follow_frozen()

    def obeying_flags(self, step: Callable[[Any], T], batch: Any) -> T:
        """Run a step of the user's, which may switch a layer's flag just before it calls it."""
        if not (parts := self.flags.parts()):
            return step(batch)
        with ExitStack() as undo:
            for part in parts:
                if not isinstance(part, torch.jit.ScriptModule):  # These refuse hooks.
                    undo.enter_context(part.register_forward_pre_hook(self.obey_flags))
            return step(batch)

    def check_built(self) -> None:
        """Refuse to load into layers that have yet to make their weights."""
        self.sync_frozen()
        if not self.family.is_built:
            raise LoadError(
                "The module's Keras layers have no weights yet to load into. Begin the network "
                "with keras.Input, or call model.predict on one sample first."
            )

    def _follow_frozen(self) -> None:
        parts = dict(self.module.named_modules()) if self.resting else {}
        self.resting = {name for name in self.resting if name in parts and not parts[name].training}
        if self.steps and self.steps[-1].training:
            keep_training(self.module, self.frozen | self.resting, wake_all=True)

    def note_resting_layers(self) -> None:
        """Call it before training switches the module's mode."""
        self.sync_frozen()
        if not self.steps:
            self.resting = resting_layers(self.module, self.frozen)

    def keep_training(self, wake_all: bool = False) -> None:
        """Go on in training mode, whatever a callback has done to the module."""
        self.sync_frozen()
        keep_training(self.module, self.frozen | self.resting, wake_all)

    def still_untouched(self) -> set[str]:
        """Name the parameters and buffers that no training has changed, and none would now."""
        parameters = self.module.named_parameters(remove_duplicate=False)
        names = {name for name, one in parameters if not one.requires_grad}
        # BatchNorm's statistics move in training mode, whether or not its parameters do.
        buffers = self.module.named_buffers(remove_duplicate=False) if self.frozen else ()
        names |= {name for name, _ in buffers if name.rpartition(".")[0] in self.frozen}
        return names if self.untouched is None else names & self.untouched

    def note_training(self) -> None:
        if self.untouched is None or self.untouched:
            self.untouched = self.still_untouched()

    def claim_metrics(self, step: Any) -> bool:
        """Say whether a new step may use the compiled metric objects, or needs copies."""
        with self.scoring:
            thread = self._threads[step] = threading.get_ident()
            return not self.steps and set(self._threads.values()) == {thread}

    def strategy_for_call(self) -> Strategy:
        """A callback may make its call on one worker alone, so it must not wait for others."""
        return self.strategy.for_callback() if self.steps else self.strategy

    def input_dtype(self, strategy: Strategy) -> torch.dtype:
        """Return the type that floating inputs must have, with the module back on its device."""
        first: Any = first_parameter(self.module)
        dtype = None if first is None else first.dtype
        if dtype is None or not dtype.is_floating_point:
            tensors = chain(self.module.parameters(), self.module.buffers())
            dtypes = (t.dtype.to_real() for t in tensors if t.is_floating_point() or t.is_complex())
            first, dtype = next(self.module.buffers(), first), next(dtypes, None)
        if first is not None and first.device != strategy.device:
            self.lock.exclusive(
                partial(self.move, to_run=True), self.devices, self.strategy.workers
            )
        return dtype or torch.get_default_dtype()

    def batch_format(self, strategy: Strategy, y: Any, training: bool = False) -> BatchFormat:
        """Return what batches must be like now."""
        dtype = self.input_dtype(strategy)
        norms = training and any(
            isinstance(part, BATCH_NORMS) and name not in self.frozen and name not in self.resting
            for name, part in self.module.named_modules()
        )
        frames = FrameReader(self.columns, self.module, dtype, training)
        form = BatchFormat(self.module, frames, strategy.device, dtype, self.target_key)
        form.least_rows, form.workers = 2 if norms else 1, strategy.workers
        form.preprocessor, form.target_preprocessor = self.preprocessor, self.target_preprocessor
        if isinstance(y, str):
            form.target_key, form.key_required = y, True
        return form

    def note_inputs(self, x: Any) -> None:
        found = leaves(x)
        is_plain = all(
            type(one) is torch.Tensor and one.ndim and not one.is_sparse for one in found
        )
        empty = (torch.empty(0, *one.shape[1:], dtype=one.dtype, device=CPU) for one in found)
        self.inputs = with_leaves(x, empty) if is_plain and type(x) in _PLAIN else None

    def check_trainable(self) -> None:
        if any(weight.requires_grad for part in self._offloaded for weight in _on_meta(part)):
            raise ValueError(
                "The module's device_map has offloaded layers to the CPU or the disk, where no "
                "update would reach them. Freeze those layers, or load it with all on GPUs."
            )
        self.compiled().settled = None
        self.compiled().updater.check_holds(self.module, in_pass=bool(self.steps))
        self.note_training()

    def widen_like(self, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """Before `saved` is loaded into `own`, widen the weights that its training had widened."""
        wide = {key for key, one in saved.items() if getattr(one, "dtype", None) is torch.float32}
        found = [p for key, p in own.items() if key in wide and isinstance(p, nn.Parameter)]
        if narrow := [parameter for parameter in found if parameter.dtype in HALF]:
            owner = self.setup.updater if self.setup else self.strategy.precision
            owner.widen(self.module, narrow, bool(self.steps))

    def write(self, writing: Callable[..., None], *arguments: Any, state: bool = False) -> None:
        """Write a file on worker 0. Outside a fit the others wait, so that they can read it."""
        workers = self.strategy_for_call().workers
        self.sync_frozen()
        with self.gathered(state):
            try:
                if self.strategy.workers.rank == 0:
                    writing(*arguments)
            except Exception as error:  # The others would go on as if the file were there.
                workers.gather(error)
                raise
        if failure := workers.gather(None)[0]:
            raise failure

    def gathered(self, state: bool, more: Any = None) -> AbstractContextManager[None]:
        """Let worker 0 write the weights, the training's `state` and `more`, even if sharded."""
        return self.strategy.gathered(
            lambda: [self.module.state_dict(keep_vars=True), state and self.state_dict(), more]
        )

    def state_dict(self) -> dict[str, Any]:
        """Return what training has changed, other than the module's own tensors."""
        state = self.record()
        state["lineage"] = state.pop("training_id")  # As files spell it.
        state["preprocessors"] = self.preprocessor_states()
        state["history"] = None if self.history is None else self.history.state_dict()
        if self.setup is not None:
            state["updater"] = self.setup.updater.state_dict()
            state["outputs"] = self.setup.objective.state_dict()
            losses = self.setup.objective.modules()
            state["losses"] = {key: loss.state_dict() for key, loss in losses.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.load_record({**state, "training_id": state["lineage"]})
        self.load_preprocessors(state.get("preprocessors", {}))
        if state["history"] is not None:
            self.history = self.history or self._new_history()
            self.history.load_state_dict(state["history"])
        if self.setup is not None and "updater" in state:
            self.setup.settled = None
            self.setup.updater.load_state_dict(state["updater"])
            self.setup.objective.load_state_dict(state["outputs"])
            for key, loss in self.setup.objective.modules().items():
                loss.load_state_dict(state["losses"].get(key, {}))
