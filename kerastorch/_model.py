"""`Model`: the public arguments, and the methods that a subclass may override."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from kerastorch import _checks, _fast, _legacy, _pickling, _saving
from kerastorch._assembly import adapting, checking, exporting, fitting, single_call
from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.fitting import FitArguments
from kerastorch._assembly.labels import ClassIds
from kerastorch._assembly.loss_weights import LossWeights
from kerastorch._base.every import Every
from kerastorch._base.layers import find_layer
from kerastorch._base.messages import as_count, check_number, warn
from kerastorch._base.tree import describe
from kerastorch._checks import keras_names
from kerastorch._checks.findings import Findings
from kerastorch._data.batch import unpack
from kerastorch._data.sources import DataArguments, one_batch
from kerastorch._devices.blocks import Shard, distribute
from kerastorch._devices.device import resolve_devices
from kerastorch._devices.shards import is_sharded
from kerastorch._devices.transfer import check_movable, input_device
from kerastorch._devices.workers import join, local_rank
from kerastorch._engine.learner import Learner
from kerastorch._engine.settings import Settings
from kerastorch._engine.step import Step
from kerastorch._families.keras_layers import is_keras_layer
from kerastorch._migrations import Retired
from kerastorch._migrations.attributes import rename_hidden
from kerastorch._rate_finder import RateSweep, find_learning_rate
from kerastorch._report import Report, make_report
from kerastorch._saving import SavedModel, weight_lists
from kerastorch._spawning import fit_on_workers
from kerastorch._summary import summary_of
from kerastorch.callbacks import Callback, History
from kerastorch.callbacks._history import with_model
from kerastorch.exceptions import PerformanceWarning
from kerastorch.losses._heads import Probabilities
from kerastorch.optimizers._groups import get_rate
from kerastorch.optimizers.schedules import LearningRateSchedule
from kerastorch.typing import (
    ClassWeight,
    Data,
    Device,
    LossLike,
    MetricsLike,
    OptimizerLike,
    Outputs,
    PathLike,
    Preprocessors,
    SchedulerLike,
    Scores,
    Verbose,
)

Callbacks = Sequence[Callback] | Callback | None
Options = Mapping[str, Any] | None
AnyModel = TypeVar("AnyModel", bound="Model")
Loaded_co = TypeVar("Loaded_co", covariant=True)
_LEARNER = "_Model__learner"  # Mangled, so that a subclass may use any name.
_UNPICKLING = threading.Lock()


def _learner(model: "Model") -> Learner:
    held = model.__dict__.get(_LEARNER)
    if type(held) is Learner:
        return held
    with _UNPICKLING:
        own = vars(model)
        if _LEARNER not in own and isinstance(own.get("_state"), Retired):
            own[_LEARNER] = _legacy.as_plain(own.pop("_state"))
        if _LEARNER not in own:
            raise AttributeError(
                f"{type(model).__name__}.__init__ must call super().__init__(module)."
            )
        if isinstance(own[_LEARNER], dict):
            own[_LEARNER] = _pickling.from_plain(own[_LEARNER])
            rename_hidden(own, type(model), Model)
        return own[_LEARNER]  # type: ignore[no-any-return]


def _assembly(model: "Model") -> Assembly:
    return Assembly(model, _learner(model), Model)


def _step(model: "Model") -> Step:
    """Return the step that is under way, or a bare one for a call from outside any loop."""
    held = model.__dict__.get(_LEARNER)  # A step asks four times, so the usual case saves a call.
    learner = held if type(held) is Learner else _learner(model)
    step: Step | None = getattr(learner.this_thread, "step", None)
    return step or _assembly(model).step(None, learner.strategy.without_workers(), training=True)


class _Loader(Protocol[Loaded_co]):
    def __call__(
        self,
        path: PathLike | None = None,
        device: Device = "auto",
        custom_objects: Any = None,
        *,
        compile: bool = True,
        filepath: PathLike | None = None,
    ) -> Loaded_co: ...


class _Load:
    """`Model.load(path, device="auto", custom_objects=None)` builds the model in a file.

    On an instance, `model.load(path)` restores into that model, on its own device, and returns it.
    `compile=False` leaves out the loss, the metrics and the optimizer.
    """

    def __get__(self, model: AnyModel | None, cls: type[AnyModel]) -> _Loader[AnyModel]:
        def load(
            path: PathLike | None = None,
            device: Device = "auto",
            custom_objects: Any = None,
            *,
            compile: bool = True,
            filepath: PathLike | None = None,
        ) -> Any:
            def start(blank: Model, module: nn.Module) -> Learner:
                Model.__init__(blank, module, device)
                return _learner(blank)

            path = _saving.one_path(path, filepath)
            if model is None:
                place = resolve_devices(device, local_rank())[0]
                return _saving.load_model(cls, path, place, custom_objects, start, compile)
            _saving.load_into(SavedModel(model, _learner(model)), path, custom_objects, compile)
            return model if device == "auto" else model.to(device)

        load.__doc__ = _Load.__doc__
        return load


class Model:
    """Keras's workflow round an `nn.Module`, which stays the very object that you pass in.

    `device` is "auto" (torch's accelerator, else the CPU), a name, a GPU's number, a
    `torch.device`, or a list of these, for which `fit` starts one worker process each. On GPUs,
    `sync_batch_norm` replaces the module's BatchNorm layers by ones that see all workers' rows.
    `shard` divides the weights between the workers too: True, or the classes of the blocks.

    `preprocessor` turns raw inputs into the module's, and `target_preprocessor` does the same for
    the targets. Each is one of `kerastorch.preprocessing`, or a dict or tuple of them in the shape
    of the data. `fit` adapts them on its training rows, and they are saved with the model.

    Example:
        >>> model = Model(torch.nn.Linear(3, 2), device="cpu")
        >>> model.compile("adam", "cross_entropy", ["accuracy"])
        >>> history = model.fit(torch.randn(8, 3), torch.randint(2, (8,)), epochs=2, verbose=0)
        >>> list(history.history)
        ['loss', 'accuracy', 'learning_rate']
    """

    stop_training = False  # A callback sets it to end the fit.
    stop_evaluating = stop_predicting = False  # And these, to end an evaluation or a prediction.

    def __init__(
        self,
        module: nn.Module = None,  # type: ignore[assignment]  # So that the error can say more.
        device: Device = "auto",
        *,
        preprocessor: Preprocessors = None,
        target_preprocessor: Preprocessors = None,
        sync_batch_norm: bool = False,
        shard: Shard = False,
        **unknown: NoReturn,
    ) -> None:
        _checks.refuse_call(type(self))
        _checks.refuse_arguments(module, unknown)
        if not isinstance(module, nn.Module):
            is_class = isinstance(module, type)
            raise TypeError(
                f"Model needs a torch.nn.Module, but got the class {module.__name__}. Build one: "
                f"Model({module.__name__}())."
                if is_class
                else f"Model needs a torch.nn.Module, but got {describe(module)}."
            )
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            warn(
                f"Model uses the module inside this {type(module).__name__}, since it divides the "
                "work itself: pass device=[0, 1], or start the script with torchrun.",
                PerformanceWarning,
            )
            module = module.module
        preprocessor = adapting.checked("preprocessor", preprocessor)
        target_preprocessor = adapting.checked("target_preprocessor", target_preprocessor)
        device = (input_device(module) or device) if device == "auto" else device
        devices = resolve_devices(device, local_rank())
        # On a CPU torch has no such layer, and the script should run there all the same.
        if sync_batch_norm and devices[0].type not in ("cpu", "mps"):
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        workers = join(devices[0])
        check_movable(module, devices, workers.count)
        distribute(module, shard, devices[0], workers, [self])
        learner = vars(self)[_LEARNER] = Learner(module, devices, workers, History)
        learner.shard = shard
        learner.preprocessor, learner.target_preprocessor = preprocessor, target_preprocessor
        learner.move(devices, workers, self)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> Any:
            is_pickled = isinstance(
                vars(self).get(_LEARNER, vars(self).get("_state")), dict | Retired
            )
            if is_pickled and name.endswith("_") and not name.endswith("__") and _learner(self):
                return getattr(self, name)  # Opening the pickle may have renamed an attribute.
            return keras_names.missing_attribute(self, name, super())

    def __call__(self, x: Any, training: bool | None = None) -> Any:
        """Return the module's tensors for one batch, with gradients.

        Args:
            x: The inputs, as tensors or arrays.
            training: Whether to run in training mode. If it is left out, the mode is that of the
                step that makes the call, and eval mode anywhere else.
        """
        return single_call.call(_learner(self), x, training)

    @property
    def module(self) -> nn.Module:
        return _learner(self).module

    @property
    def preprocessor(self) -> Any:
        """What turns raw inputs into the module's, nested as it was given, or None."""
        return _learner(self).preprocessor

    @preprocessor.setter
    def preprocessor(self, value: Preprocessors) -> None:
        _learner(self).preprocessor = adapting.checked("preprocessor", value)

    @property
    def target_preprocessor(self) -> Any:
        """What turns raw targets into the module's, nested as it was given, or None."""
        return _learner(self).target_preprocessor

    @target_preprocessor.setter
    def target_preprocessor(self, value: Preprocessors) -> None:
        _learner(self).target_preprocessor = adapting.checked("target_preprocessor", value)

    @property
    def layers(self) -> list[nn.Module]:
        """The module's children, or the module itself if it has none."""
        module: Any = self.module
        # children() lists a layer once, and a place here must be its place in a Sequential.
        parts = (
            getattr(module, "layers", ()) if is_keras_layer(module) else module._modules.values()
        )
        return [part for part in parts if part is not None] or [module]

    @layers.setter
    def layers(self, value: NoReturn) -> None:
        keras_names.refuse_assignment("layers")

    def get_layer(self, name: str | None = None, index: int | None = None) -> nn.Module:
        """Return one submodule.

        Args:
            name: Its dotted name in the module, or the name of a Keras layer.
            index: Its place in `layers`. Give this or `name`.
        """
        named = {one.name: one for one in self.layers if is_keras_layer(one)}
        return find_layer(self.module, self.layers, name, index, named)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yield the module's parameters."""
        return self.module.parameters()

    def count_params(self) -> int:
        """Return how many numbers the parameters hold, frozen or not. Buffers do not count."""
        if any(map(is_lazy, self.module.parameters())):
            raise ValueError(
                "The module has lazy layers with no size yet. Call it on a sample first."
            )
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def trainable_weights(self) -> list[nn.Parameter]:
        """The module's parameters that are not frozen."""
        if not torch.compiler.is_compiling():  # A compute_loss may ask, and a lock stops a capture.
            _learner(self).lock.exclusive(_learner(self).sync_frozen)
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @trainable_weights.setter
    def trainable_weights(self, value: NoReturn) -> None:
        keras_names.refuse_assignment("trainable_weights")

    @property
    def trainable(self) -> bool:
        """Whether any parameter trains. Setting it freezes or unfreezes the whole module."""
        return bool(self.trainable_weights)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if not isinstance(value, bool | np.bool_):
            keras_names.refuse_assignment("trainable", "It takes True or False.")
        self.unfreeze() if value else self.freeze()

    @property
    def device(self) -> torch.device:
        """Where the module lives in this process."""
        return _learner(self).device

    @property
    def worker_rank(self) -> int:
        """This process's number among the workers. Worker 0 prints and writes files."""
        return _learner(self).strategy.workers.rank

    @property
    def worker_count(self) -> int:
        return _learner(self).strategy.workers.count

    @property
    def history(self) -> History | None:
        """The record of the latest `fit`, as far as it got."""
        kept = _learner(self).history
        return with_model(kept, self) if isinstance(kept, History) else None

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The torch optimizers, under the names that `compile` gave them."""
        updater = _learner(self).compiled().updater
        updater.sync_rates()
        return dict(updater.optimizers)

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer, or the first of several."""
        if not self.optimizers:
            _learner(self).check_trainable()
        return next(iter(self.optimizers.values()))

    @property
    def learning_rate(self) -> float:
        """The rate of the first parameter group. Setting it keeps all groups in proportion."""
        return get_rate(self.optimizer)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        _learner(self).compiled().updater.set_rate(rate)

    @property
    def loss_weights(self) -> Any:
        """The weights of the outputs' losses and of loss terms. Change an item at any time."""
        if (setup := _learner(self).setup) is None:
            raise AttributeError("The model has no loss_weights yet. Call compile() first.")
        return LossWeights(setup.objective, _assembly(self).adds_terms())

    @loss_weights.setter
    def loss_weights(self, weights: Mapping[str, float]) -> None:
        if _learner(self).setup is None or not isinstance(weights, Mapping):
            keras_names.refuse_assignment("loss_weights", "It takes a dict, after compile().")
        self.loss_weights.update(weights)

    @property
    def metrics_names(self) -> list[str]:
        """The log keys of `evaluate`'s list, in its order. A custom step's show once it has run."""
        if (setup := _learner(self).setup) is None:
            return []
        objective = setup.objective
        known = ["loss", *objective.loss_keys(), *(one.key for one in objective.metrics)]
        return list(dict.fromkeys(objective.listed or known))

    @metrics_names.setter
    def metrics_names(self, value: NoReturn) -> None:
        keras_names.refuse_assignment("metrics_names")

    def to(self: AnyModel, device: Device) -> AnyModel:
        """Move the module, the loss, the optimizer's state and a subclass's own tensors."""
        learner, devices = _learner(self), resolve_devices(device, local_rank())
        learner.lock.exclusive(learner.move, devices, learner.strategy.workers, self)
        return self

    def compile(
        self,
        optimizer: OptimizerLike = "adam",
        loss: LossLike = None,
        metrics: MetricsLike = None,
        *,
        learning_rate: float | Mapping[Any, float] | LearningRateSchedule | None = None,
        weight_decay: float | Mapping[Any, float] | None = None,
        regularizers: Mapping[Any, str | Callable[[Tensor], Tensor] | None] | None = None,
        optimizer_options: Options = None,
        scheduler: SchedulerLike = None,
        scheduler_interval: Literal["epoch", "update", "step"] | None = None,
        loss_weights: Sequence[float] | Mapping[str, float] | None = None,
        weighted_metrics: MetricsLike = None,
        from_logits: bool | Mapping[str, bool] | None = None,
        class_axis: int | Mapping[str, int] | None = None,
        ignore_index: float | Mapping[str, float] = -100,
        label_smoothing: float | Mapping[str, float] = 0.0,
        precision: str = "float32",
        gradient_accumulation_steps: int = 1,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        jit_compile: bool = False,
        shift_labels: bool | Mapping[str, bool] | None = None,
        validation_metrics: MetricsLike = None,
        run_eagerly: bool = False,
    ) -> None:
        """Choose how to train. A second call starts a fresh optimizer.

        The optimizer, the loss and each metric may be a name, an object or a function. Named losses
        take logits, unless `from_logits=False`. With `loss=None` the module's own loss is used.
        `learning_rate`, `weight_decay` and `regularizers` may have name patterns or module classes
        as keys: `{"backbone.*": 1e-5, "*": 1e-3}`.
        `ignore_index=float("nan")` leaves missing targets out of the loss and the metrics.
        `from_logits`, `class_axis` and `ignore_index` may each map outputs' names to values.
        `shift_labels` says whether each position predicts the next token. `validation_metrics`
        are computed only in `evaluate` and validation.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        if _learner(self).run is not None:
            raise RuntimeError(
                "compile() was called during fit(), which would go on with the old optimizer. Set "
                "model.learning_rate, call freeze() or unfreeze(), or compile between two fits."
            )
        if arguments.pop("run_eagerly") and jit_compile:
            raise ValueError("run_eagerly=True and jit_compile=True ask for opposites. Keep one.")
        check = partial(_checks.check_objective, adds_terms=_assembly(self).adds_terms())
        _learner(self).compile(Settings(**arguments), _fast.new_optimizer, check)

    def fit(
        self,
        x: Data,
        y: Data | None = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Data | None = None,
        shuffle: bool = True,
        class_weight: ClassWeight | None = None,
        sample_weight: Data | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] | Every = 1,
        *,
        max_steps: int | None = None,
        validation_sets: Mapping[str, Data] | None = None,
        validation_loader_options: Options = None,
        loader_options: Options = None,
        check_finite: bool = True,
        check_module: bool = True,
    ) -> History:
        """Train until epoch `epochs`, going on from the current weights and optimizer state.

        `x` is arrays, a `Dataset`, a `DataLoader` or any iterable of batches. For dict samples, `y`
        is the target's key. `validation_split` holds out the last rows, before any shuffling.
        `check_finite=False` lets NaN and infinity in the data through. `max_steps` ends the run
        after so many steps, and repeats the data if `epochs` is left at 1.
        `check_module=False` allows a module that trains layers it does not hold, reads the batch
        as a sequence, or takes what look like channels-last images into a lazy convolution.
        """
        data = DataArguments(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            shuffle=shuffle,
            loader_options=loader_options,
            training=True,
            check_finite=check_finite,
        )
        arguments = FitArguments(
            data=data,
            epochs=epochs,
            verbose=verbose,
            callbacks=callbacks,
            validation_split=validation_split,
            validation_data=validation_data,
            class_weight=class_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_batch_size=validation_batch_size,
            validation_freq=validation_freq,
            max_steps=max_steps,
            validation_sets=validation_sets,
            validation_loader_options=validation_loader_options,
            check_module=check_module,
        )
        if len(_learner(self).devices) > 1:
            return fit_on_workers(_assembly, self, arguments)
        return fitting.fit(_assembly(self), arguments)

    def evaluate(
        self,
        x: Data,
        y: Data | None = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        sample_weight: Data | None = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
        *,
        loader_options: Options = None,
        check_finite: bool = True,
    ) -> Scores:
        """Return the whole data's loss, or a list of it and the metrics, or a dict of them."""
        steps = as_count(steps)
        data = DataArguments(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            loader_options=loader_options,
            check_finite=check_finite,
        )
        return _assembly(self).evaluate(data, verbose, steps, callbacks, return_dict)

    def predict(
        self,
        x: Data,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        loader_options: Options = None,
        pad_value: float | None = None,
        layer: str | None = None,
    ) -> Outputs:
        """Return the module's output for each sample of `x`, in order, as NumPy.

        No activation is added: a module that ends in a linear layer gives logits. `pad_value`
        pads lengths that vary between batches. Caches and scalars are left out. `layer` is the
        dotted name of a submodule, whose output is then returned in place of the module's.

        Example:
            >>> Model(torch.nn.Linear(3, 2)).predict(torch.zeros(5, 3), verbose=0).shape
            (5, 2)
        """
        steps = as_count(steps)
        is_plain = verbose == 0 and batch_size is steps is None and callbacks is None
        is_plain = is_plain and loader_options is None and pad_value is None and layer is None
        if is_plain and (output := _assembly(self).predict_few(x, joins=True)) is not None:
            return output
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        return _assembly(self).predict(data, verbose, steps, callbacks, None, pad_value, layer)

    def predict_proba(
        self,
        x: Data,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        loader_options: Options = None,
        pad_value: float | None = None,
    ) -> Outputs:
        """Return probabilities. A single logit gives two columns, for no and yes.

        Where the loss does not tell what the output means, `activation` does: "softmax",
        "sigmoid", "exp", "linear" or a function. The other arguments are those of `predict`.
        """
        steps = as_count(steps)
        data, setup = (
            DataArguments(x=x, batch_size=batch_size, loader_options=loader_options),
            _learner(self).setup,
        )
        probabilities = Probabilities(setup.objective.losses if setup else None, activation)
        return _assembly(self).predict(data, verbose, steps, callbacks, probabilities, pad_value)

    def predict_labels(
        self,
        x: Data,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        loader_options: Options = None,
    ) -> Outputs:
        """Return the most likely class of each sample. The arguments are those of `predict`.

        The labels are those of `preprocessing.Labels`, of the image folder that the model trained
        on, or of a Hugging Face model's `id2label`, and else ids from 0. A multi-label output gives
        a 0 or a 1 for each label.

        Example:
            >>> Model(torch.nn.Identity()).predict_labels([[0.0, 2.0], [3.0, 1.0]], verbose=0)
            array([1, 0])
        """
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        classes, steps = ClassIds(_learner(self)), as_count(steps)
        ids = _assembly(self).predict(data, verbose, steps, callbacks, classes)
        return classes.named(ids)

    def iter_predict(
        self,
        x: Data,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        loader_options: Options = None,
        layer: str | None = None,
    ) -> Iterator[Outputs]:
        """Yield each batch's output as NumPy, for results that are too large or ragged to join."""
        steps = as_count(steps)
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        return _assembly(self).iterate(data, steps, layer=layer)

    def report(
        self,
        x: Data,
        y: Data | None = None,
        *,
        by: Any = None,
        sample_weight: Data | None = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        max_inputs: int = 32,
        loader_options: Options = None,
        check_finite: bool = True,
    ) -> Report:
        """Evaluate, and keep each row's outcome, to show where and how the model is wrong.

        Args:
            x: Any data that `evaluate` takes. A shuffled loader is read in its dataset's order.
            y: The targets, as for `evaluate`.
            by: Each row's group, for `slices`: one value a row, or the name of a column of `x`. A
                dict of such values, a frame or a list of names groups by all of them together.
            sample_weight: As for `evaluate`. It also weighs classes, thresholds and plots.
            batch_size: Rows in each forward pass. Leave it out if `x` yields batches.
            verbose: 0 shows no progress.
            max_inputs: How many of the worst rows keep a copy of their input.
            loader_options: Arguments of the `DataLoader` that reads a `Dataset`.
            check_finite: False lets NaN and infinity in the data through.

        Returns:
            A `Report` on the classification, multi-label and regression outputs.

        Example:
            >>> model = Model(torch.nn.PReLU())
            >>> model.compile("adam", "mse")
            >>> model.report([1.0, 2.0, 3.0], [1.0, 5.0, 2.0], verbose=0).worst(1)
               target  prediction  loss input
            1     5.0         2.0   9.0   2.0
        """
        data = DataArguments(
            x=x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            loader_options=loader_options,
            check_finite=check_finite,
        )
        return make_report(_assembly(self), data, by, verbose, max_inputs)

    def train_on_batch(
        self,
        x: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        class_weight: ClassWeight | None = None,
        return_dict: bool = False,
    ) -> Scores:
        """Train on all of `x` as one batch, and return its values as `evaluate` does."""
        data = one_batch(x, y, sample_weight, training=True, check_finite=True)
        return _assembly(self).train_on_batch(data, class_weight, return_dict)

    def test_on_batch(
        self,
        x: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        return_dict: bool = False,
    ) -> Scores:
        """Evaluate all of `x` as one batch."""
        data = one_batch(x, y, sample_weight, check_finite=True)
        return _assembly(self).evaluate(data, 0, None, None, return_dict)

    def predict_on_batch(self, x: Data) -> Outputs:
        """Return the module's output for all of `x` as one batch."""
        if (output := _assembly(self).predict_few(x, joins=False)) is not None:
            return output
        if self.worker_count > 1:
            return _assembly(self).predict(one_batch(x), 0, None, None)
        return next(_assembly(self).iterate(one_batch(x), None))

    def train_step(self, batch: Any) -> Mapping[str, Any]:
        """Train on `x`, `(x, y)` or `(x, y, sample_weight)`, and return a dict of batch means.

        Override it for full control. The batch is on the device, and autocast is on.
        """
        step = _step(self)
        x, y, y_pred, sample_weight = step.forward(batch)
        options = step.options.loss_options
        loss = step.total(self.compute_loss(x, y, y_pred, sample_weight, **options))
        # Before the update, which would change an output that is a view of a parameter.
        extra = self.compute_metrics(x, y, y_pred, sample_weight)
        if step.updater.needs_closure:  # LBFGS asks for the loss again and again.
            ready = [loss]
            again: Any = partial(self.compute_loss, **options)
            self.update(lambda: ready.pop() if ready else again(*step.forward(batch)))
        else:
            self.update(loss)
        return {"loss": loss, **extra}

    def test_step(self, batch: Any) -> Mapping[str, Any]:
        """Evaluate a batch, and return a dict of its means."""
        step = _step(self)
        arguments = step.forward(batch)
        loss = step.total(self.compute_loss(*arguments, **step.options.loss_options))
        return {"loss": loss, **self.compute_metrics(*arguments)}

    def predict_step(self, batch: Any) -> Any:
        """Return the output for a batch of inputs."""
        return _learner(self).forward(unpack(batch)[0])

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        """Return the batch's loss. Override it to add a penalty, or to replace it.

        An override may return a mapping of terms, and is told `training` if it names that.
        """
        step = _step(self)
        loss, penalty = step.loss(x, y, y_pred, sample_weight), step.learner.compiled().penalty
        if loss is None:
            return None
        return step.learner.family.with_losses(loss if penalty is None else penalty.added_to(loss))

    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Feed a batch to the compiled metrics, which then appear in the logs by themselves.

        Returns further batch means to log: none, unless you override it.
        """
        _step(self).measure(x, y, y_pred, sample_weight)
        return {}

    def update(
        self,
        loss: Tensor | Mapping[str, Tensor] | Callable[[], Any],
        optimizer: Optimizer | str | None = None,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Improve `loss` with one optimizer, or with all of them.

        It scales the loss, runs backward into that optimizer's parameters, accumulates, averages
        over workers, clips, steps, and moves the schedule. LBFGS needs `loss` as a function.
        """
        _step(self).update(loss, optimizer, retain_graph)

    def get_weights(self) -> list[NDArray[Any]]:
        """Return copies of the parameters and buffers, in `state_dict` order."""
        _learner(self).strategy.meet("gather the weights")
        return _learner(self).lock.exclusive(weight_lists.get_weights, self.module)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Take what `get_weights` gave. If any shape is wrong, nothing changes."""
        _learner(self).lock.exclusive(weight_lists.set_weights, self.module, weights)

    def freeze(self, *patterns: str) -> None:
        """Stop training what the globs match (everything, with none), and keep it in eval mode."""
        _learner(self).lock.exclusive(_learner(self).set_frozen, patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        """Train what the glob patterns match (everything, with none). It needs no new `compile`."""
        _learner(self).lock.exclusive(_learner(self).set_frozen, patterns, False)

    def summary(
        self,
        example: Data | None = None,
        *,
        depth: int | None = None,
        print_fn: Callable[[str], object] = print,
    ) -> None:
        """Print the layers and their sizes, with their output shapes for an `example` batch.

        After a fit no example is needed, and the shapes are those for one sample.
        """
        learner = _learner(self)
        keras_names.refuse_shape(example)
        learner.lock.exclusive(learner.sync_frozen)

        def run(x: Data, is_raw: bool) -> None:
            x = adapting.for_summary(learner, x) if is_raw else x
            next(_assembly(self).iterate(one_batch(x, is_raw=False), None, alone=True))

        if self.worker_rank == 0 or is_sharded(self.module):  # That runs only on all workers.
            text = learner.lock.exclusive(summary_of, learner, run, example, depth)
        if self.worker_rank == 0:
            print_fn(text)

    def check(
        self,
        x: Data,
        y: Data | None = None,
        *,
        batch_size: int | None = None,
        overfit: bool = True,
        loader_options: Options = None,
        check_finite: bool = True,
    ) -> Findings:
        """Try the compiled model on one batch, and return the mistakes that it shows.

        The model, its preprocessors and the random state are left as they were. What `fit` would
        refuse for another reason, such as labels that are out of range, is an error here too.

        Args:
            x: Training data, in any form that `fit` takes.
            y: The targets, or their key in dict samples.
            batch_size: Rows in the batch, 8 by default. Leave it out if `x` yields batches.
            overfit: False leaves out the one test that updates weights, to save time and memory.
            loader_options: `DataLoader` arguments, for a `Dataset`.
            check_finite: False lets NaN and infinity in the data through.

        Returns:
            A list of `Finding`s, which prints as advice. It is empty for a sound model.

        Example:
            >>> net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softmax(dim=0))
            >>> model = Model(net)
            >>> model.compile("adam", "mse")
            >>> [(one.kind, one.where) for one in model.check(torch.rand(8, 3), torch.rand(8, 2))]
            [('mixes_samples', '1')]
        """
        data = DataArguments(
            x=x,
            y=y,
            batch_size=batch_size,
            shuffle=True,
            loader_options=loader_options,
            training=True,
            check_finite=check_finite,
        )
        return checking.check(_assembly, self, data, overfit)

    def find_learning_rate(
        self,
        x: Data,
        y: Data | None = None,
        batch_size: int | None = None,
        *,
        start: float = 1e-7,
        end: float = 10.0,
        steps: int = 100,
        **fit_options: Any,
    ) -> RateSweep:
        """Train briefly at rising rates, put the model back, and return a suggestion and a plot.

        `fit_options`, such as `class_weight`, go to `fit`.
        """
        return find_learning_rate(
            self, _learner(self), (x, y, batch_size), start, end, steps, fit_options
        )

    def save(self, path: PathLike | None = None, *, filepath: PathLike | None = None) -> None:
        """Write the whole model, with its optimizer and history, to one HDF5 file.

        The file holds one moment's model, whatever other threads do. Weights that have diverged
        never replace a file's finite ones: that is a `ValueError`.

        Args:
            path: A path or an fsspec URL that ends in `.h5`, `.hdf5` or `.keras`.
            filepath: Keras's name for `path`.
        """
        path = _saving.one_path(path, filepath)
        _learner(self).write(_saving.save_model, SavedModel(self, _learner(self)), path, state=True)

    load = _Load()

    def save_weights(
        self,
        path: PathLike | None = None,
        *,
        trainable_only: bool = False,
        filepath: PathLike | None = None,
    ) -> None:
        """Write the module's weights as HDF5, safetensors or a torch file, by the extension.

        Args:
            path: A path or an fsspec URL that ends in `.h5`, `.safetensors`, `.pt` or `.pth`.
            trainable_only: Leave out what is frozen and was never trained by this model. The
                file loads strictly into a network that has the same first weights.
            filepath: Keras's name for `path`.
        """
        save = partial(_saving.save_weights, trainable_only=trainable_only)
        _learner(self).write(save, _learner(self), _saving.one_path(path, filepath))

    def load_weights(
        self,
        path: PathLike | None = None,
        strict: bool = True,
        *,
        skip_mismatch: bool = False,
        filepath: PathLike | None = None,
    ) -> list[str]:
        """Read weights from a file of ours, of torch's or of Hugging Face's, as plain data.

        Args:
            path: A path or an fsspec URL. The format is told from the content.
            strict: Refuse a file with missing, extra or mis-shaped entries. False skips them.
            skip_mismatch: Keras's way to say `strict=False`.
            filepath: Keras's name for `path`.

        Returns:
            The names that were skipped.
        """
        path, strict = _saving.one_path(path, filepath), strict and not skip_mismatch
        return _saving.load_weights(_learner(self), path, strict)

    def export(
        self,
        path: PathLike,
        example: Data,
        *,
        dynamic_axes: _saving.DynamicAxes = None,
        output: Literal["predict", "probabilities", "module"] = "predict",
        part: str | None = None,
    ) -> None:
        """Write a program that gives what `predict` does, for any batch size and with no class.

        It holds `predict_step` and the preprocessors of numbers. Those of text and tables stay
        outside, and the program takes their result. No file is written unless the program gives
        the model's answer for `example`, or one of the same shape if the model samples.

        Args:
            path: A path or an fsspec URL that ends in `.pt2` or `.onnx`.
            example: A few rows, as `predict` takes them. With `part`, that submodule's input.
            dynamic_axes: More axes that take any size: `[1]` of every input, or
                `{"input_ids": {1: "length"}}`.
            output: "probabilities" is `predict_proba`. "module" is the bare module, with no
                preprocessor and no `predict_step`.
            part: The name of one submodule, such as "generator", to export by itself.
        """
        learner, exported = (
            _learner(self),
            exporting.exported(_assembly(self), example, output, part),
        )
        learner.write(_saving.export_program, learner, path, exported, dynamic_axes)
