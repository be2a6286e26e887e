"""`Model`: the public arguments, and the methods that a subclass may override."""

# So that help() shows `x: Data`, and not the long union that the alias stands for.
from __future__ import annotations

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
from kerastorch._assembly import adapting, checking, exporting, fitting, on_batch, single_call
from kerastorch._assembly.calls import Assembly
from kerastorch._assembly.fitting import FitArguments
from kerastorch._assembly.labels import ClassIds
from kerastorch._assembly.loss_weights import LossWeights
from kerastorch._base.docstrings import SharedArgs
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

# fit, evaluate and predict spell out their own arguments, since an editor reads only the source.
_data_args = SharedArgs("""
    y: The targets, or their key in dict samples. Leave it out if `x` yields them.
    batch_size: The number of rows in a batch. Leave it out if `x` yields batches.
    verbose: `"auto"` or 1 shows a progress bar on a terminal or in a notebook, 2 prints one
        line, and 0 nothing.
    steps: The largest number of batches to predict. By default all of the data is used.
    callbacks: Callbacks whose `on_predict_*` hooks are called.
    loader_options: Arguments for the `DataLoader` that reads a dataset, as in `fit`.
    check_finite: Whether NaN or infinity in the data is an error.
""")
_batch_args = SharedArgs("""
    x: One batch of inputs, as arrays, tensors or frames, or a tuple or a dict of them.
    y: The targets, or their key if `x` is a dict.
    sample_weight: A weight for each row or position.
    return_dict: Whether to return a dict by name rather than a list.
""")
_step_args = SharedArgs("""
    x: The batch's inputs.
    y: The batch's targets.
    y_pred: The module's output for `x`.
    sample_weight: The batch's weights, which include any `class_weight`, or `None`.
""")


def _learner(model: Model) -> Learner:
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


def _assembly(model: Model) -> Assembly:
    return Assembly(model, _learner(model), Model)


def _step(model: Model) -> Step:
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
    ) -> Loaded_co:
        """Load a model that `save`, `ModelCheckpoint` or `BackupAndRestore` has written.

        `Model.load(path)`, which is also `kerastorch.load_model(path)`, builds a new model from the
        file, ready to predict or to continue training. The classes of torch, torchvision, timm,
        transformers, peft, torch_geometric, torchmetrics and schedulefree are found automatically.
        For any other modules, metrics, optimizers, schedulers, preprocessors, dataclasses and
        `Model` subclasses, import the code that defines them first. If only the loss, a metric, the
        optimizer or the scheduler is missing, you get a warning and a model that can predict.

        `model.load(path)` restores the file into a model that you have built, and needs none of the
        network's classes. It restores the weights, the training state, each submodule's mode, and
        attributes that are numbers, tensors or torch generators. A compiled model keeps its own
        loss, metrics and optimizer. If its optimizer or scheduler is of another kind, it takes the
        file's settings, with a warning. Use this form for sharded models and Keras layers, for
        networks with lambdas, hooks, `torch.fx` or `torch.jit` modules, and if a class has gained
        attributes since the file was written.

        Loading runs no pickle, and calls no constructor or function that the file names. It is
        still not a sandbox, since using the model runs installed classes with the file's settings.
        For a file that you do not trust, build the network and use `load_weights`.

        Args:
            path: The path or fsspec URL of the file.
            device: Where the model runs, as for `Model`. With `model.load(path)`, the default keeps
                the model on its device.
            custom_objects: Classes and functions that the file names, as a list such as `[Net]` or
                a dict such as `{"Net": Net}`. It is needed for your own functions, for classes of
                other kinds than those above, and for classes that are defined inside a function or
                in another script.
            compile: Whether to restore the loss, the metrics and the optimizer. `False` is only for
                `Model.load(path)`.
            filepath: Keras's name for `path`.

        Returns:
            The new model, or the one on which it was called.

        Raises:
            LoadError: If the file is damaged, holds only weights, does not fit the model, or needs
                a class of the network that cannot be found. An existing model is left unchanged.
            OSError: If the file cannot be read.

        Example:
            >>> import tempfile
            >>> import torch
            >>> import kerastorch as kt
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     kt.Model(torch.nn.Linear(4, 1)).save(f"{folder}/model.h5")
            ...     new = kt.Model.load(f"{folder}/model.h5")
            ...     built = kt.Model(torch.nn.Linear(4, 1)).load(f"{folder}/model.h5")
            >>> torch.equal(new.module.weight, built.module.weight)
            True
        """


class _Load:
    """`Model.load`, which builds a model on the class, and restores into one on an instance."""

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

        load.__doc__ = _Loader.__call__.__doc__  # It is there for editors, which read the type.
        return load


class Model:
    """Wraps a `torch.nn.Module`, adding `compile`, `fit`, `evaluate`, `predict` and `save`.

    The model holds the module that you pass in, without copying it, so you can use `model.module`
    in plain PyTorch at any time. Layers and `forward` belong in the module. To change how it is
    trained, subclass `Model` and override `compute_loss`, `compute_metrics`, `train_step`,
    `test_step` or `predict_step`.

    Any number of threads may call `predict` and `evaluate` at once, even while another is in `fit`.
    They see the weights between two training steps, as `save` and `get_weights` do, and loading
    weights waits for the predictions under way. Direct calls of `model.module` have no such
    protection, nor have two models that hold one module on different devices.

    Args:
        module: The network. It is moved to `device`. A `DataParallel` or `DistributedDataParallel`
            wrapper is removed, with a warning.
        device: Where the model runs. `"auto"` is the accelerator that torch finds (CUDA, MPS, XPU
            or a plug-in), or else the CPU. You can also pass a name such as `"cuda:1"`, a GPU's
            number or a `torch.device`.

            With a list, such as `[0, 1]` or `["cpu", "cpu"]`, each `fit` starts one worker process
            for each device and brings the result back. The script then needs an
            `if __name__ == "__main__":` guard, and the model, data and callbacks must be picklable.
            `evaluate` and `predict` run in the calling process, on the first device. Under
            `torchrun`, leave `device` at `"auto"` and make every call on every worker, `save`
            included.

            A Hugging Face model that a `device_map` has spread over several devices stays where it
            is, and cannot be moved or given to several workers. Layers that the map has offloaded
            must be frozen, and such a model cannot be saved.
        preprocessor: Turns raw inputs into the module's inputs. It is one of
            `kerastorch.preprocessing`, or a dict or tuple of them in the shape of the data, in
            which a part with no entry or `None` passes through unchanged. A dict may also name
            columns of a data frame, and then only those columns are inputs. `fit` adapts
            preprocessors on the training rows, every call applies them, and they are saved with the
            model.
        target_preprocessor: The same for the targets, such as `Labels()` for class names or
            `Standardize()` for a regression. Predictions and metrics are in the targets' original
            units.
        sync_batch_norm: Whether to replace the BatchNorm layers by `nn.SyncBatchNorm`, so that they
            see the rows of all workers rather than only their own. It has no effect on the CPU or
            on MPS.
        shard: Whether to divide the weights, gradients and optimizer state between the workers with
            FSDP2, for a model that is too large for one device. It has no effect with one worker.
            The weights are gathered one block at a time, so the largest block must fit on a device.
            With `True`, the blocks are the classes in a Hugging Face model's `_no_split_modules`,
            or else the items of the outermost `ModuleList` and `Sequential` containers. You can
            also list the blocks' classes, or apply `fully_shard` yourself and leave this argument
            out.

            Every worker must call each block, and a block's weights may be read only inside it. A
            sharded model saves ordinary files. It cannot be exported, copied or pickled, and cannot
            use float16, `jit_compile`, lazy layers, embeddings with `max_norm`, or the optimizers
            LBFGS, Adafactor, Muon and Rprop.

    Attributes:
        stop_training: Set it to `True` in a callback to end `fit` after the current batch or epoch.
        stop_evaluating: Set it to `True` in a callback to end `evaluate` after the current batch.
        stop_predicting: Set it to `True` in a callback to end `predict` after the current batch.

    Example:
        >>> import torch
        >>> import kerastorch as kt
        >>> x = torch.randn(100, 4)
        >>> y = (x[:, 0] > 0).long()
        >>> model = kt.Model(torch.nn.Linear(4, 2))
        >>> model.compile("adam", "cross_entropy", ["accuracy"], learning_rate=0.1)
        >>> history = model.fit(x, y, epochs=5, verbose=0)
        >>> loss, accuracy = model.evaluate(x, y, verbose=0)
        >>> model.predict_proba(x, verbose=0).shape
        (100, 2)

    Note:
        **Several workers.** Each worker takes a part of every batch of arrays, datasets and
        loaders, and the parts are weighted by their rows or tokens.

        - A loader with a `DistributedSampler` is left as it is, and reshuffled in each epoch.
          `evaluate` and `predict` drop its padding.
        - Every worker reads a stream with the same random numbers. If the batches are equal, they
          are divided by rows. If they differ, the stream is taken to shard itself, and `predict`
          refuses it. A stream that only shuffles differently raises an error at the end of its
          first pass.
        - Worker 0's BatchNorm statistics are kept. Embeddings with `sparse=True` are refused.
        - Callbacks run on every worker and see the logs of all, which costs an exchange after each
          batch if one has a batch hook. If one worker sets `stop_training`, all stop. Inside a
          callback, `evaluate`, `predict` and `save` wait for no other worker, unless the model is
          sharded.
        - With a list of devices, each `fit` starts new processes, and each gets a copy of any data
          in memory. A worker's exception is raised in the caller, whose model keeps the training so
          far, unless worker 0 or a worker with shards was killed. Add layers and parameter groups
          between fits, not in a callback. An attribute that cannot be pickled stays in its worker,
          with a warning, or with an error if it is a list, a dict or a set.
        - On a sharded model, every worker must take part in `save`, `get_weights` and `summary`
          too. Under `torchrun`, convert half-precision weights with `module.float()` first, and
          apply `fully_shard` yourself to a module on the meta device, with no `mesh`. With a list
          of devices, `evaluate` and `predict` put the whole model on the first one, so call
          `model.to("cpu")` if it does not fit there.

        **On an accelerator**, arrays stay on the device if they take at most an eighth of its free
        memory, and no callback or custom step could change them. Other data is copied batch by
        batch, through pinned memory where there is any. A default step never waits for the device.
        It does if a batch hook reads the logs, and under float16 with a schedule or an optimizer
        that is not fused. On MPS, the batches of all models take turns, but your own use of tensors
        in other threads is not protected. On CUDA, a frozen recurrent layer runs in training mode
        with its dropout off, because cuDNN has no backward pass in eval mode. cuDNN also keeps the
        random state of any recurrent layer's dropout to itself, so those masks differ after a
        resume.
    """

    stop_training = stop_evaluating = stop_predicting = False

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
        """Run the module on one batch, and return tensors that carry gradients.

        Outside a step, the preprocessors are applied and the output is in the targets' original
        units, as in `predict`. Inside a custom step, whose batch is already preprocessed, this
        calls the module on `x` as it is.

        Args:
            x: The inputs, as tensors, arrays or data frames. They are moved to the model's device.
            training: Whether to run in training mode. By default, the mode is that of the step that
                makes the call, and eval mode anywhere else.

        Returns:
            The module's output, on the model's device.
        """
        return single_call.call(_learner(self), x, training)

    @property
    def module(self) -> nn.Module:
        """The `torch.nn.Module` that was passed to the constructor."""
        return _learner(self).module

    @property
    def preprocessor(self) -> Any:
        """The preprocessor of the inputs, nested as it was given, or `None`. It can be set."""
        return _learner(self).preprocessor

    @preprocessor.setter
    def preprocessor(self, value: Preprocessors) -> None:
        _learner(self).preprocessor = adapting.checked("preprocessor", value)

    @property
    def target_preprocessor(self) -> Any:
        """The preprocessor of the targets, nested as it was given, or `None`. It can be set."""
        return _learner(self).target_preprocessor

    @target_preprocessor.setter
    def target_preprocessor(self, value: Preprocessors) -> None:
        _learner(self).target_preprocessor = adapting.checked("target_preprocessor", value)

    @property
    def layers(self) -> list[nn.Module]:
        """A list of the module's direct children, or of the module itself if it has none.

        As in Keras, `layer.trainable = False` freezes a layer, and `parameter.trainable = False`
        freezes one parameter. Neither needs a new `compile`.
        """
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
        """Return one submodule, by name or by position.

        Args:
            name: Its dotted name as `summary` shows it, such as `"encoder.pool"`, or the name of a
                Keras layer.
            index: Its position in `layers`. Pass either this or `name`.

        Raises:
            ValueError: If there is no such layer.
        """
        named = {one.name: one for one in self.layers if is_keras_layer(one)}
        return find_layer(self.module, self.layers, name, index, named)

    def parameters(self) -> Iterator[nn.Parameter]:
        """Return an iterator over the module's parameters, frozen or not."""
        return self.module.parameters()

    def count_params(self) -> int:
        """Return the total number of values in the module's parameters, frozen or not.

        Unlike in Keras, buffers such as BatchNorm's running statistics do not count.

        Raises:
            ValueError: If the module has lazy layers that have not run yet.
        """
        if any(map(is_lazy, self.module.parameters())):
            raise ValueError(
                "The module has lazy layers with no size yet. Call it on a sample first."
            )
        return sum(parameter.numel() for parameter in self.module.parameters())

    @property
    def trainable_weights(self) -> list[nn.Parameter]:
        """A list of the module's parameters that are not frozen."""
        if not torch.compiler.is_compiling():  # A compute_loss may ask, and a lock stops a capture.
            _learner(self).lock.exclusive(_learner(self).sync_frozen)
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]

    @trainable_weights.setter
    def trainable_weights(self, value: NoReturn) -> None:
        keras_names.refuse_assignment("trainable_weights")

    @property
    def trainable(self) -> bool:
        """Whether any parameter trains. Setting it calls `freeze()` or `unfreeze()`."""
        return bool(self.trainable_weights)

    @trainable.setter
    def trainable(self, value: bool) -> None:
        if not isinstance(value, bool | np.bool_):
            keras_names.refuse_assignment("trainable", "It takes True or False.")
        self.unfreeze() if value else self.freeze()

    @property
    def device(self) -> torch.device:
        """The `torch.device` on which this process runs the module. Use `to` to change it."""
        return _learner(self).device

    @property
    def worker_rank(self) -> int:
        """This process's number among the workers, from 0. Only worker 0 prints and saves."""
        return _learner(self).strategy.workers.rank

    @property
    def worker_count(self) -> int:
        """The number of workers that train together with this process, itself included.

        With a list of devices, it is 1 in the calling process and the list's length in the workers.
        """
        return _learner(self).strategy.workers.count

    @property
    def history(self) -> History | None:
        """The `History` of the latest `fit`, or `None` before the first.

        After an error or Ctrl-C, it holds the epochs that were finished. It is saved with the
        model.
        """
        kept = _learner(self).history
        return with_model(kept, self) if isinstance(kept, History) else None

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """A dict of the torch optimizers that `compile` has built.

        The keys are those of the dict passed to `compile`, or `"optimizer"` for a single one.
        """
        updater = _learner(self).compiled().updater
        updater.sync_rates()
        return dict(updater.optimizers)

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer that `compile` has built, or the first of several.

        As in Keras, `optimizer.learning_rate` can be read and set. Other settings, such as the
        momentum, are in `optimizer.param_groups`.
        """
        if not self.optimizers:
            _learner(self).check_trainable()
        return next(iter(self.optimizers.values()))

    @property
    def learning_rate(self) -> float:
        """The current learning rate. It can be set at any time after `compile`.

        With several parameter groups, it is the rate of the first one whose rate is not 0, and
        setting it keeps all groups and optimizers in proportion.

        Under one of `kerastorch.schedules`, a rate that you set in a callback applies to the next
        update, and the rest of the curve is scaled to match. The same holds between two fits that
        share one curve through `total_steps` and `initial_epoch`. Between any other two fits, it
        becomes the curve's peak. Torch schedulers that work from the current rate, such as
        `StepLR`, continue from it. Under a scheduler that would undo the change, such as
        `LambdaLR`, `OneCycleLR` or a Keras schedule, setting it raises a `ValueError`.
        """
        return get_rate(self.optimizer)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        _learner(self).compiled().updater.set_rate(rate)

    @property
    def loss_weights(self) -> Any:
        """A mapping from the name of each output or loss term to its weight in the total loss.

        Items can be set at any time after `compile`, and apply from the next batch. For example, a
        callback can anneal a term with `model.loss_weights["kl"] = epoch / 10`.
        """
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
        """The names of the values in the list that `evaluate` returns, in the same order.

        Values that a custom step returns are listed once that step has run.
        """
        if (setup := _learner(self).setup) is None:
            return []
        objective = setup.objective
        known = ["loss", *objective.loss_keys(), *(one.key for one in objective.metrics)]
        return list(dict.fromkeys(objective.listed or known))

    @metrics_names.setter
    def metrics_names(self, value: NoReturn) -> None:
        keras_names.refuse_assignment("metrics_names")

    def to(self: AnyModel, device: Device) -> AnyModel:
        """Move the model to another device.

        This moves the module, any loss that is a module, and the optimizer's state. Tensors and
        modules in plain attributes of the module or of a `Model` subclass follow, if they are on
        the module's device.

        Args:
            device: Anything that the constructor's `device` takes.

        Returns:
            This model.
        """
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
        """Choose the optimizer, the loss and the metrics.

        Calling it again keeps the weights and starts a fresh optimizer. That is needed after you
        add or replace a layer, but not after `freeze` or `unfreeze`.

        Losses that are given by name take logits, so the module should not end in a softmax or a
        sigmoid. The loss also tells the metrics and `predict_proba` what the output means.

        Args:
            optimizer: One of the following, or `None` for a model that is only evaluated.

                - The name of a class in `torch.optim`, such as `"adam"`, `"adamw"` or `"sgd"`. It
                  has torch's defaults.
                - One of `kerastorch.optimizers`, such as `Adam(1e-3)`. It has Keras's arguments and
                  defaults.
                - A torch optimizer class, or a function from the parameters to an optimizer.
                - A torch optimizer that you have built over the module's parameters.
                - A dict from the names of submodules to any of these, as for a GAN. A part with no
                  optimizer must be frozen or run under `torch.no_grad()`. See `update`.

            loss: A name such as `"cross_entropy"`, `"bce"` or `"mse"`, one of `kerastorch.losses`,
                a torch loss, or your own function. A function takes the target and the output in
                either order, as the names of its parameters say: for example, `(y_true, y_pred)` or
                `(logits, target)`. A loss that is a module has its parameters trained too.
                `kerastorch.losses` lists the names and the rules.

                A target of shape `(N,)` is aligned with an output of `(N, 1)`, and `(N, H, W)` with
                `(N, 1, H, W)`. Any other mismatch is an error, except in your own function, which
                may mean to broadcast.

                For a module that returns a tuple, pass a list with a loss for each output. For one
                that returns a dict or a named tuple, pass a dict. An entry of `None` skips that
                output. Each loss is logged as `<output>_loss`, where the outputs of a tuple are
                named `output_1`, `output_2` and so on.

                With `None`, the module computes its own loss, as Hugging Face models and detectors
                do, and any `y` reaches `forward` as `labels`. The loss is the module's scalar
                output, the `loss` entry of its output, or else the sum of the scalar entries, each
                of which is also logged. It is taken to be a mean over rows or tokens, and cannot be
                combined with `sample_weight` or `class_weight`.
            metrics: A list of metrics to log in training and evaluation. Each is a name such as
                `"accuracy"`, `"auc"` or `"mae"`, one of `kerastorch.metrics`, a torchmetrics
                object, a function of `sklearn.metrics` or `scipy.stats`, or your own function. They
                ignore sample weights. `kerastorch.metrics` lists the names and the log keys. With
                several outputs, pass a dict by output, or a list as long as the list of losses. Any
                other list applies to every output.
            learning_rate: The learning rate, which is the peak if `scheduler` is one of
                `kerastorch.schedules`. By default it is the optimizer's own. It may also be one of
                `kerastorch.optimizers.schedules`. An optimizer object brings its own rate, so it
                cannot be combined with this argument, `weight_decay` or `optimizer_options`.

                A dict gives different rates to different parameters, as in
                `{"backbone.*": 1e-5, "*": 1e-3}`. A key is a glob pattern of parameter names, a
                module class, or a tuple of classes. Each parameter takes the first key that matches
                it. The rest take the value of `"*"`, or else the optimizer's default. A key that
                matches nothing is an error.
            weight_decay: The optimizer's `weight_decay`. It is a number, or a dict with keys as for
                `learning_rate`, such as `{"*.bias": 0, nn.LayerNorm: 0, "*": 0.05}`.
            regularizers: A dict of penalties on the parameters, with keys as for `learning_rate`. A
                value is `"l1"`, `"l2"`, one of `kerastorch.regularizers`, a function from a
                parameter to a scalar, or `None`. The penalty is part of `loss` and `val_loss`.
                Frozen parameters add nothing.
            optimizer_options: Further arguments for an optimizer that is given by name or class,
                such as `{"momentum": 0.9}`.
            scheduler: Changes the learning rate during training. It is one of
                `kerastorch.schedules`, a scheduler of torch, Hugging Face or timm, or a function
                from the optimizer to a scheduler. With several optimizers, it may be a dict by
                their names. Torch's `ReduceLROnPlateau` watches `val_loss`.
            scheduler_interval: Whether the scheduler advances after each `"epoch"` or each
                `"update"` of the optimizer, for which `"step"` is another name. By default,
                kerastorch's and Hugging Face's schedules, `OneCycleLR` and `CyclicLR` advance with
                each update, timm's follow their `t_in_epochs`, and all others advance with each
                epoch. Where the default is likely to be wrong, as for a warm-up from 0 that
                advances by epoch, `fit` raises an error that asks for this argument.
            loss_weights: The weight of each output's loss or each loss term in the total, as a list
                or a dict by name. The default weight is 1. The separate losses are logged without
                their weights.
            weighted_metrics: Metrics, as for `metrics`, that are weighted by `sample_weight` and
                `class_weight`. A mean becomes `sum(weight * value) / sum(weight)`. One that is also
                in `metrics` is logged as `weighted_<name>`.
            from_logits: Whether the module's output is logits. Pass `False` if the module ends in a
                softmax or a sigmoid, or gives rates for `"poisson"`. Without it that is an error,
                since the loss would apply the activation twice. If the loss is your own function,
                this tells the metrics what the output is. It may be a dict by output.
            class_axis: The axis of the output that holds the classes. By default it is axis 1 or
                the last axis, whichever fits the target's shape, so it is needed only if both fit.
                Torch's loss objects keep axis 1, and Keras's classes take the last where both fit.
                A binary output with more than two axes counts as one label at many positions,
                unless this names the axis of its labels. It may be a dict by output.
            ignore_index: The label that marks padding. Such targets, and one-hot rows that are all
                zero, count in neither the loss nor the metrics. A binary output never ignores 0 or
                1. It may be a dict by output.

                `float("nan")` leaves out missing targets, and is the only value that applies to a
                regression. It works entry by entry, so a row that lacks one of three measurements
                still trains the other two. A loss or metric that needs whole rows gets the complete
                ones, and a partly missing row is then an error.
            label_smoothing: The share of each target that is spread evenly over the classes, for
                the cross-entropies, `"nll"`, `"kl_divergence"` and `"focal"`. It may be a dict by
                output.
            precision: The precision in which the module computes. Losses and metrics are always
                computed in float32 or wider.

                - `"float32"` runs the module in its own dtype, with no autocast.
                - `"mixed"` picks what is fast on the device: bfloat16 on CUDA GPUs from Ampere on
                  and on other hardware that has it, float16 on Volta, Turing and MPS, and otherwise
                  float32.
                - `"mixed_bfloat16"` uses autocast to bfloat16, and warns if the hardware only
                  emulates it.
                - `"mixed_float16"` uses autocast to float16, with loss scaling. An update that
                  overflows is skipped, and does not advance the schedule.
                - `"bfloat16"` trains bfloat16 weights as they are. It halves their memory, and is
                  meant for optimizers that compensate for rounding.

                Apart from that last case, trainable half-precision parameters become float32 when
                training begins, since small updates would otherwise be lost. If they are over nine
                tenths of the module, all of it becomes float32. Otherwise the frozen rest keeps its
                dtype and the model runs the module under autocast, which you then need too if you
                call `model.module` directly.
            gradient_accumulation_steps: The number of batches whose gradients make one update.
                Batches are weighted by their rows or unpadded tokens, so the gradient is that of
                one large batch even if their sizes differ. Batches left over at the end of an epoch
                make an update of their own.
            clipnorm: The largest allowed norm of each parameter's gradient. Like the next two, it
                is applied once for each update, after accumulation and without any loss scale.
            global_clipnorm: The largest allowed norm of all gradients together. It cannot be
                combined with `clipnorm`.
            clipvalue: The largest allowed absolute value in a gradient, applied after any clipping
                by norm.
            jit_compile: Whether to compile the whole training step, from the forward pass to the
                update. This takes seconds or more at the start, and makes the steps of small and
                medium networks faster. It needs a C++ compiler on the CPU, and Triton on CUDA.
                Results agree with eager training to rounding, except that dropout draws other
                masks. Changing the learning rate does not compile again, and neither does another
                model in the same process with the same layers, layer settings, batch size, loss,
                metrics and kind of optimizer, as in a cross-validation. `evaluate`, `predict` and
                batches of another shape than the first stay eager.

                What cannot be compiled runs eagerly, with one warning that gives the reason. The
                update alone stays eager with gradient accumulation, several workers, float16,
                bfloat16 weights, `clipnorm`, hooks on the optimizer or a parameter, several
                optimizers, an optimizer other than SGD, Adam, AdamW and RMSprop, or the
                `weight_decay` of `kerastorch.optimizers.RMSprop` or of its `SGD` with momentum. The
                whole step stays eager with a custom `train_step`, LBFGS, recurrent layers,
                activation checkpointing or sparse gradients, or if `forward` changes Python state
                or branches on a tensor's value. It also does once a fit has needed more than 8
                graphs, so keep a number that a callback changes in a buffer, and change it in
                place.

                On several CPU threads, the compiled gradient of an `Embedding` is repeatable only
                with `set_random_seed(seed, deterministic=True)`. An index that is out of range
                inside your own `autograd.Function` can crash the process, as it can under
                `torch.compile`.
            shift_labels: Whether the output at each position predicts the label at the next one, as
                in a causal language model. By default, the labels of a causal Hugging Face model
                are shifted if it computes its own loss or if they are the input's own tokens, and
                those of other modules are not. Where that cannot be decided, an error asks for this
                argument. It may be a dict by output.
            validation_metrics: Metrics, as for `metrics`, that are computed only in validation and
                `evaluate`. Use it for slow ones.
            run_eagerly: Accepted for compatibility with Keras. Training is eager unless
                `jit_compile` is set, and setting both is an error.

        Raises:
            ValueError: If a name is unknown, or if arguments contradict each other.
            RuntimeError: If it is called during `fit`.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 3))
            >>> model = kt.Model(net)
            >>> model.compile("adam", "cross_entropy", ["accuracy"])

            To train the first layer more slowly, with a schedule and clipping:

            >>> model.compile(
            ...     "adamw",
            ...     "cross_entropy",
            ...     learning_rate={"0.*": 1e-4, "*": 1e-3},
            ...     scheduler=kt.schedules.WarmupCosine(warmup=0.1),
            ...     global_clipnorm=1.0,
            ... )
            >>> len(model.optimizer.param_groups)
            2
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
        """Train the model on some data, for a number of epochs or steps.

        Training continues from the current weights and optimizer state, so you can call `fit` more
        than once. In outline, with the hooks that it calls on each callback::

            on_train_begin()
            for epoch in range(initial_epoch, epochs):
                on_epoch_begin(epoch)
                for index, batch in enumerate(data):
                    on_train_batch_begin(index)
                    # Runs the module, then compute_loss, compute_metrics and update.
                    logs = model.train_step(batch)
                    on_train_batch_end(index, logs)
                if validation is due:
                    # As in evaluate, with the on_test_* hooks.
                    logs.update(model.test_step over the validation data)
                    on_validation_result(logs)
                on_epoch_end(epoch, logs)
                if model.stop_training:
                    break
            on_train_end(logs)

        The logs hold `loss`, each metric under its name, the validation's values with the prefix
        `val_`, and the `learning_rate` of the epoch's last update. Training values are accumulated
        over the epoch while the weights change, so they differ from what `evaluate` gives
        afterwards.

        The module runs in training mode, and each submodule gets its former mode back at the end. A
        `forward` with a `training` parameter is passed the mode. Frozen layers stay in eval mode.
        So does a single BatchNorm layer that you have put in eval mode, or a part in eval mode that
        has no trainable parameter. A module that is wholly in eval mode, as loading leaves a
        Hugging Face model, trains as usual. Any other part in eval mode whose BatchNorm weights are
        trainable is an error: call its `train()`, or freeze it.

        Args:
            x: The training data, in one of these forms.

                - An array: a NumPy array, a tensor, a nested list of numbers, or a pandas or polars
                  frame. Memory maps, h5py datasets and sparse matrices are read a piece at a time.
                  With a `preprocessor`, it may hold raw values such as strings.
                - A tuple or a dict of arrays, for several inputs. The module is called as
                  `forward(a, b)` or `forward(a=a, b=b)`. If `forward` takes one parameter that is
                  not among the keys, it gets the whole dict, or its only value.
                - A `Dataset` or an `IterableDataset`, whose samples are `x`, `(x, y)`,
                  `(x, y, sample_weight)` or dicts. A third entry is always a weight, so nest
                  several inputs, as in `((a, b), y)`. A list of samples works too, with a
                  `collate_fn` in `loader_options`.
                - A `DataLoader`, a Keras `PyDataset`, or any list or generator of batches in those
                  same forms. A generator can be read only once.
                - For a detector, a list of images or of `(image, target)` pairs. For a graph
                  network, a torch_geometric graph, or a list, dataset or loader of graphs.

                Inputs are never transposed, rescaled or modified. Floats take the dtype of the
                module's parameters. Integers stay integers, unless they go straight into a linear,
                convolutional or BatchNorm layer. Even then, uint8 pixels keep their range of 0 to
                255.

                The model remembers the column names of a frame, and later calls select columns by
                name, in any order. A missing column is then an error, and an extra one is ignored,
                except in a later `fit`. A frame with any floats becomes one float matrix, so pass
                integer ids above 16,777,216 as a separate input.
            y: The targets, as an array with a row for each row of `x`, or a tuple or a dict of
                arrays for several outputs. Class labels may be integers, whole floats or one-hot
                rows. For dict samples and graphs, pass the target's key, which the model remembers
                for later calls. Leave it out if `x` yields the targets itself.
            batch_size: The number of rows in a batch, 32 by default. Leave it out if `x` yields
                batches. Several workers divide each batch between them. If the module has
                BatchNorm, a last batch of one row joins the batch before it. Your own `DataLoader`
                needs `drop_last=True` for that case.
            epochs: The number of the epoch after which to stop. It counts the epochs before
                `initial_epoch` too, so `initial_epoch=2, epochs=5` trains for three.
            verbose: `"auto"` or 1 shows a progress bar on a terminal or in a notebook, and one line
                for each epoch elsewhere. 2 prints only those lines, and 0 nothing.
            callbacks: A `kerastorch.callbacks.Callback` or a list of them, such as `EarlyStopping`
                and `ModelCheckpoint`.
            validation_split: The fraction of the rows to hold out for validation, for arrays and
                map-style datasets. These are the last rows, taken before any shuffling. If the rows
                are sorted by class, the last rows of each class are held out instead, unless
                `shuffle=False`. A dataset's classes are read from its `targets` attribute, or else
                from its samples. With `shuffle=False`, it is an error if only the held-out rows
                have some class.
            validation_data: The data to validate on, as `(x, y)`, `(x, y, sample_weight)`, a
                dataset or an iterable of batches. A list of pairs is read as the batches of one
                set. It cannot be combined with `validation_split`.
            shuffle: Whether to shuffle the rows of arrays or of a map-style dataset before each
                pass. For a Keras `PyDataset`, it shuffles the batches. Loaders and other iterables
                keep their own order. Shuffling a compressed h5py dataset is slow, unless each chunk
                is one row.
            class_weight: A dict from class label to a weight for the training loss, in which
                classes that are left out have the weight 1. `"balanced"` weights each class by the
                inverse of its frequency. For a binary or multi-label output, the keys are 0 and 1.
                If several outputs have classes, name those that it is for, as in
                `{"kind": {1: 5.0}}`. It does not apply to validation.
            sample_weight: A weight for each row, or for each position with the shape
                `(rows, positions)`. As in Keras, the loss is the mean of each weight times its
                loss. A target whose weight is 0 may be NaN. Datasets and loaders yield their
                weights as a third entry instead.
            initial_epoch: The epoch at which to start, counted from 0. Use it to continue the
                numbering and the learning rate schedule of an earlier `fit`.
            steps_per_epoch: The number of batches in an epoch. By default an epoch is one whole
                pass over the data. Each epoch continues where the previous one stopped. Arrays,
                datasets and loaders start again when they run out, while a generator that runs out
                is an error.
            validation_steps: The largest number of batches in one validation. By default all of the
                validation data is used, so an endless stream needs this.
            validation_batch_size: The number of rows in a validation batch. It defaults to
                `batch_size`.
            validation_freq: How often to validate: a number of epochs, a collection of epoch
                numbers counted from 1, or an `Every` such as `Every(steps=500)`. The final weights
                are always validated. With an `Every`, callbacks such as `EarlyStopping` act after
                each validation and count their patience in validations, and validating does not
                affect the random numbers of training.
            max_steps: The number of steps after which to stop, counted from the start of this `fit`
                and across resumes. A step is one batch, or `gradient_accumulation_steps` batches.
                If `epochs` is left at 1, the data repeats as often as needed. Otherwise the limit
                that is reached first ends training.
            validation_sets: A dict of named validation sets, each in a form that `validation_data`
                takes. Their values are logged as `val_<name>_loss` and so on. It can be combined
                with the other validation arguments.
            validation_loader_options: `DataLoader` arguments for a validation dataset. By default
                it gets `loader_options` without the samplers and `drop_last`. Pass `{}` to keep an
                augmenting `collate_fn`, such as MixUp, out of validation.
            loader_options: Arguments for the `DataLoader` that reads a dataset, such as
                `num_workers`, `collate_fn` and `sampler`. Arrays take only `sampler` and
                `drop_last`. `drop_last` applies only to training, even in your own loader. If the
                dataset or the sampler has a `set_epoch` method, it is called before each pass.
            check_finite: Whether NaN or infinity in the data is an error. Pass `False` for a module
                that handles them. For missing targets, pass `ignore_index=float("nan")` to
                `compile` instead.
            check_module: Whether to watch the first batch for three mistakes that torch accepts
                silently. Pass `False` if the module does one of these on purpose.

                - A layer gets gradients but is not registered in the module, for example because it
                  is in a plain list. A teacher in eval mode, or a layer whose weights you gave to
                  the optimizer, is accepted.
                - A recurrent or attention layer gets the batch on its sequence axis, usually
                  because it lacks `batch_first=True`. A stateful layer that carries its state from
                  batch to batch is accepted.
                - A lazy convolution gets images with their channels last.

        Returns:
            A `History`, whose `history` attribute maps each log key to its value in each epoch. It
            is also kept as `model.history`.

        Raises:
            RuntimeError: If the model is not compiled, or has a trainable layer that is newer than
                the last `compile`.
            ValueError: If the data does not suit the model, for example because of unequal lengths,
                NaN, or labels outside the classes. Data in memory is checked before any weight
                changes. Data that is read as training goes is checked batch by batch, so earlier
                batches may have been trained on.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> x, y = torch.randn(100, 4), torch.randint(3, (100,))
            >>> model = kt.Model(torch.nn.Linear(4, 3))
            >>> model.compile("adam", "cross_entropy", ["accuracy"])
            >>> history = model.fit(x, y, epochs=3, validation_split=0.2, verbose=0)
            >>> list(history.history)
            ['loss', 'accuracy', 'val_loss', 'val_accuracy', 'learning_rate']

            To train on a dataset for a number of steps:

            >>> dataset = torch.utils.data.TensorDataset(x, y)
            >>> history = model.fit(
            ...     dataset,
            ...     max_steps=20,
            ...     validation_data=(x[:10], y[:10]),
            ...     validation_freq=kt.Every(steps=10),
            ...     verbose=0,
            ... )
            >>> [row["step"] for row in history.validations]
            [10, 20]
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
        """Compute the loss and the metrics on some data, in eval mode.

        The values are those of the data as a whole, so they do not depend on the batch size, unless
        a loss or a function of your own is defined on whole batches. Every row counts, even if a
        loader has `drop_last=True`.

        Args:
            x: The data, in any form that `fit` takes.
            y: The targets, or their key in dict samples. Leave it out if `x` yields them.
            batch_size: The number of rows in a batch. The default is 32, or up to 4,096 for a plain
                table if the result cannot depend on it. Leave it out if `x` yields batches.
            verbose: `"auto"` or 1 shows a progress bar on a terminal or in a notebook, 2 prints one
                line, and 0 nothing.
            sample_weight: A weight for each row or position, which applies to the loss and to
                `weighted_metrics`.
            steps: The largest number of batches to evaluate. By default all of the data is used.
            callbacks: Callbacks whose `on_test_*` hooks are called.
            return_dict: Whether to return a dict by name rather than a list.
            loader_options: Arguments for the `DataLoader` that reads a dataset, as in `fit`.
            check_finite: Whether NaN or infinity in the data is an error.

        Returns:
            A list of the loss and the metrics in the order of `metrics_names`, or one number if
            there is only one. With `return_dict=True` it is a dict, which also holds any named loss
            terms and metrics that are matrices. A torchvision detector has no loss in eval mode, so
            it gives only the metrics.

        Raises:
            RuntimeError: If the model is not compiled.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Identity())
            >>> model.compile(loss="mse", metrics=["mae"])
            >>> model.evaluate([1.0, 2.0], [1.0, 6.0], verbose=0)
            [8.0, 2.0]
            >>> model.evaluate([1.0, 2.0], [1.0, 6.0], verbose=0, return_dict=True)
            {'loss': 8.0, 'mae': 2.0}
        """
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
        """Return the module's output for each sample of `x`, in order.

        No activation is added, so a classifier that ends in a linear layer gives logits. Use
        `predict_proba` for probabilities and `predict_labels` for classes. The module runs in eval
        mode without gradients, and the model need not be compiled.

        Args:
            x: The inputs, in any form that `fit` takes. Targets in a dataset are ignored. A single
                sample needs its first axis too, so pass `x[:1]` rather than `x[0]`.

                A loader that was made for training is read in the order of its dataset with each
                row once, even if it shuffles or has a weighted or distributed sampler. A sampler
                that is a list of indices gives those rows in that order. Any other sampler that
                picks only some rows must pick them in rising order. A `collate_fn` that is seen to
                sort its samples is refused, unless the batch also holds the permutation.
            batch_size: The number of rows in a batch. The default is 32, or up to 4,096 for a plain
                table. Leave it out if `x` yields batches.
            verbose: `"auto"` or 1 shows a progress bar on a terminal or in a notebook, 2 prints one
                line, and 0 nothing. Pass 0 for the lowest latency on a few rows.
            steps: The largest number of batches to predict. By default all of the data is used.
            callbacks: Callbacks whose `on_predict_*` hooks are called.
            loader_options: Arguments for the `DataLoader` that reads a dataset, as in `fit`.
            pad_value: The value with which to pad outputs whose length varies between batches, or a
                `PackedSequence`. Rows are padded at the end, to the longest.
            layer: The dotted name of a submodule, such as `"encoder.pool"`, whose output is
                returned instead of the module's. The whole module still runs, and must call that
                layer exactly once. The samples are on the first axis of the result, even for a
                layer that has its sequence axis first.

        Returns:
            NumPy arrays with a row for each sample, nested in tuples and dicts as the module's
            output is, and in the targets' original units. Lists with an item for each sample, such
            as strings or a detector's dicts, are joined into one list. Key-value caches and scalars
            of a whole batch, such as a `loss` entry, are left out.

        Raises:
            ValueError: If part of the output does not have a row for each sample, as with the state
                of an LSTM. Override `predict_step` to select what you need, or use `iter_predict`.
            RuntimeError: If a preprocessor has not been adapted yet.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Linear(8, 2))
            >>> model = kt.Model(net)
            >>> model.predict(torch.zeros(5, 3), verbose=0).shape
            (5, 2)
            >>> model.predict(torch.zeros(5, 3), layer="0", verbose=0).shape
            (5, 8)
        """
        steps = as_count(steps)
        is_plain = verbose == 0 and batch_size is steps is None and callbacks is None
        is_plain = is_plain and loader_options is None and pad_value is None and layer is None
        if is_plain and (output := _assembly(self).predict_few(x, joins=True)) is not None:
            return output
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        return _assembly(self).predict(data, verbose, steps, callbacks, None, pad_value, layer)

    @_data_args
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
        """Return the class probabilities for each sample of `x`, in order.

        The compiled loss determines the activation. For example, it is a softmax under
        `"cross_entropy"` and a sigmoid under `"bce"`.

        Args:
            x: The inputs, as for `predict`.
            activation: The activation to apply instead: `"softmax"` for one class of many,
                `"sigmoid"` for independent labels, `"exp"` for log-probabilities, `"linear"` for
                probabilities, or a function of the output tensor. Pass it if the model is not
                compiled, or if the loss does not say what the output means, as with a module's own
                loss.
            pad_value: The value with which to pad outputs whose length varies between batches.

        Returns:
            A NumPy array with a column for each class or label. As in scikit-learn, a single logit
            gives two columns, for the negative and the positive class. With several outputs, it is
            a dict or a tuple of those that classify.

        Raises:
            ValueError: If the loss does not say what the output means, and there is no
                `activation`.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Identity())
            >>> model.compile(loss="bce")
            >>> model.predict_proba([[0.0]], verbose=0).tolist()
            [[0.5, 0.5]]
        """
        steps = as_count(steps)
        data, setup = (
            DataArguments(x=x, batch_size=batch_size, loader_options=loader_options),
            _learner(self).setup,
        )
        probabilities = Probabilities(setup.objective.losses if setup else None, activation)
        return _assembly(self).predict(data, verbose, steps, callbacks, probabilities, pad_value)

    @_data_args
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
        """Return the most likely class of each sample of `x`, in order.

        Args:
            x: The inputs, as for `predict`.

        Returns:
            A NumPy array of labels. They are the original labels if the model has a `Labels`
            preprocessor, the class names if it was trained on a dataset with `class_names` or is a
            Hugging Face model with `id2label`, and otherwise indices from 0. A multi-label output
            gives 0 or 1 for each label. With several outputs, it is a dict or a tuple of those that
            classify.

        Raises:
            ValueError: If the model is a regressor.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> labels = kt.preprocessing.Labels(classes=["cat", "dog"])
            >>> model = kt.Model(torch.nn.Identity(), target_preprocessor=labels)
            >>> model.predict_labels([[0.0, 2.0], [3.0, 1.0]], verbose=0).tolist()
            ['dog', 'cat']
        """
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        classes, steps = ClassIds(_learner(self)), as_count(steps)
        ids = _assembly(self).predict(data, verbose, steps, callbacks, classes)
        return classes.named(ids)

    @_data_args
    def iter_predict(
        self,
        x: Data,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        loader_options: Options = None,
        layer: str | None = None,
    ) -> Iterator[Outputs]:
        """Predict one batch at a time, for outputs that are too large or too irregular to join.

        Args:
            x: The inputs, as for `predict`.
            layer: The dotted name of a submodule whose output is wanted, as for `predict`.

        Yields:
            Each batch's output as NumPy arrays, nested as the module's output is.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.LSTM(4, 8, batch_first=True))
            >>> x = torch.zeros(3, 7, 4)
            >>> for output, (hidden, cell) in model.iter_predict(x, batch_size=2):
            ...     print(output.shape, hidden.shape)
            (2, 7, 8) (1, 2, 8)
            (1, 7, 8) (1, 1, 8)
        """
        steps = as_count(steps)
        data = DataArguments(x=x, batch_size=batch_size, loader_options=loader_options)
        return _assembly(self).iterate(data, steps, layer=layer)

    @_data_args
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
        """Evaluate the model and keep each row's outcome, to show where and how it is wrong.

        It works for classification, multi-label and regression outputs. An output with boxes, or
        with a class for each token or pixel, adds only its scores and its loss beside such an
        output. If the loss is your own function, pass `from_logits` to `compile` so that the report
        has probabilities. Under `torchrun`, every worker reads all the rows.

        Args:
            x: The data, in any form that `evaluate` takes. A shuffled loader is read in the order
                of its dataset. A `collate_fn` must not sort or drop samples.
            by: The groups for `Report.slices`, as one value for each row or the name of a column of
                `x`. A dict of such values, a frame or a list of names groups by their combinations.
                Missing values form a group, and `pandas.cut` makes groups of ranges. If the data
                has a pandas index, a series is matched to it by label.
            sample_weight: A weight for each row. The scores use it as `evaluate` does. It also
                weights `per_class`, the thresholds and the classification plots.
            max_inputs: How many of the worst rows keep a copy of their input. Pass 0 if the inputs
                are private and you will share the report.

        Returns:
            A `Report`.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Identity())
            >>> model.compile(loss="mse")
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

    @_batch_args
    def train_on_batch(
        self,
        x: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        class_weight: ClassWeight | None = None,
        return_dict: bool = False,
    ) -> Scores:
        """Run one training step on all of `x`, for a loop that you write yourself.

        No callbacks are called. Gradients accumulate across calls if `compile` asks for that.
        Preprocessors must already be adapted, and a scheduler must be one that advances with each
        update.

        Args:
            class_weight: A dict from class label to weight, as for `fit`.

        Returns:
            The batch's loss and metrics from before the update, in the form that `evaluate`
            returns.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Linear(4, 1))
            >>> model.compile("adam", "mse", ["mae"])
            >>> for _ in range(3):
            ...     loss, mae = model.train_on_batch(torch.randn(8, 4), torch.randn(8))
        """
        return on_batch.train(_assembly(self), x, y, sample_weight, class_weight, return_dict)

    @_batch_args
    def test_on_batch(
        self,
        x: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        return_dict: bool = False,
    ) -> Scores:
        """Evaluate all of `x` as one batch.

        Returns:
            The batch's loss and metrics, in the form that `evaluate` returns.
        """
        data = one_batch(x, y, sample_weight, check_finite=True)
        return _assembly(self).evaluate(data, 0, None, None, return_dict)

    @_batch_args
    def predict_on_batch(self, x: Data) -> Outputs:
        """Run the module on all of `x` as one batch, in eval mode.

        Returns:
            The output as NumPy arrays, nested as the module's output is.
        """
        if (output := _assembly(self).predict_few(x, joins=False)) is not None:
            return output
        if self.worker_count > 1:
            return _assembly(self).predict(one_batch(x), 0, None, None)
        return next(_assembly(self).iterate(one_batch(x), None))

    def train_step(self, batch: Any) -> Mapping[str, Any]:
        """Train on one batch. Override it for full control of the training step.

        The default runs the module, and then calls `compute_loss`, `compute_metrics` and `update`.
        To change only the loss, override `compute_loss` instead. Callbacks, mixed precision,
        gradient accumulation, several workers and checkpoints all keep working with an override.
        Validation uses `test_step`.

        The step runs in training mode and under autocast. It may call `backward` and
        `optimizer.step` itself rather than `update`, unless a setting of `compile`, such as
        clipping, would then go unused. A `Metric` that you keep in an attribute of the model is
        reset before each pass.

        When batches are combined, a loss counts by unpadded tokens if the step has called
        `compute_loss` once, and otherwise by rows.

        Args:
            batch: `x`, `(x, y)` or `(x, y, sample_weight)`, already preprocessed and on the device.

        Returns:
            A dict of the batch's mean values, such as `{"loss": loss}`. The logs show their running
            means, together with the compiled metrics.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> class Noisy(kt.Model):
            ...     def train_step(self, batch):
            ...         x, y = batch
            ...         y_pred = self.module(x + 0.1 * torch.randn_like(x))
            ...         loss = self.compute_loss(x, y, y_pred)
            ...         self.compute_metrics(x, y, y_pred)
            ...         self.update(loss)
            ...         return {"loss": loss}
            >>> model = Noisy(torch.nn.Linear(4, 1))
            >>> model.compile("adam", "mse", ["mae"])
            >>> list(model.fit(torch.randn(8, 4), torch.randn(8), verbose=0).history)
            ['loss', 'mae', 'learning_rate']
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
        """Evaluate one batch. Override it to change what `evaluate` and validation compute.

        The default runs the module, and then calls `compute_loss` and `compute_metrics`. The step
        runs in eval mode, without gradients.

        Args:
            batch: `x`, `(x, y)` or `(x, y, sample_weight)`, already preprocessed and on the device.

        Returns:
            A dict of the batch's mean values, as for `train_step`.
        """
        step = _step(self)
        arguments = step.forward(batch)
        loss = step.total(self.compute_loss(*arguments, **step.options.loss_options))
        return {"loss": loss, **self.compute_metrics(*arguments)}

    def predict_step(self, batch: Any) -> Any:
        """Predict one batch. Override it to select part of the output, or to generate.

        `predict`, its variants and `export` all use it. The step runs in eval mode, without
        gradients. If the `target_preprocessor` scales the targets, the numbers that the step
        returns are converted back as values of the target, so compute a spread or a threshold from
        what `predict` gives. Such a step is first tried in three dry runs, and a spread or a
        difference of the module's outputs is refused.

        Args:
            batch: The inputs, already preprocessed and on the device.

        Returns:
            Tensors with a row for each sample, or lists with an item for each, which may be nested
            in tuples and dicts. The default returns the module's output.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> class LastStep(kt.Model):
            ...     def predict_step(self, batch):
            ...         output, state = self.module(batch)
            ...         return output[:, -1]
            >>> model = LastStep(torch.nn.LSTM(4, 8, batch_first=True))
            >>> model.predict(torch.zeros(5, 7, 4), verbose=0).shape
            (5, 8)
        """
        return _learner(self).forward(unpack(batch)[0])

    @_step_args
    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        """Compute the loss of one batch. Override it to add a term, or to replace the loss.

        The default gives the compiled loss plus the penalties of `regularizers`. It is used in
        training and in evaluation. If the `target_preprocessor` scales the targets, an override
        gets `y` and `y_pred` in the original units, unless `train_step` or `test_step` is
        overridden too.

        Args:
            training: Whether the batch is being trained on. An override may leave this parameter
                out.

        Returns:
            A scalar tensor, or `None` if the module has no loss in this mode. An override may also
            return a dict of named scalars, which are logged separately and summed under
            `loss_weights`.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> class Sparse(kt.Model):
            ...     def compute_loss(self, x, y, y_pred, sample_weight=None):
            ...         error = super().compute_loss(x, y, y_pred, sample_weight)
            ...         return {"error": error, "size": self.module.weight.abs().sum()}
            >>> model = Sparse(torch.nn.Linear(4, 1))
            >>> model.compile("adam", "mse", loss_weights={"size": 0.01})
            >>> sorted(model.fit(torch.randn(8, 4), torch.randn(8), verbose=0).history)
            ['error', 'learning_rate', 'loss', 'size']
        """
        step = _step(self)
        loss, penalty = step.loss(x, y, y_pred, sample_weight), step.learner.compiled().penalty
        if loss is None:
            return None
        return step.learner.family.with_losses(loss if penalty is None else penalty.added_to(loss))

    @_step_args
    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Update the compiled metrics with one batch.

        Call it from a custom step, and the metrics appear in the logs without being returned.
        Override it to give the metrics something other than the raw output, such as generated text
        or decoded boxes, by passing that to `super().compute_metrics`.

        Returns:
            A dict of further mean values of the batch to log. The default is empty.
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
        """Run the backward pass and step the optimizer. Call it from a custom `train_step`.

        It replaces `zero_grad`, `backward` and `optimizer.step`, and also applies loss scaling,
        gradient accumulation, averaging over workers, clipping and the schedule. A step may call it
        several times, or only on some batches. A schedule still spans the whole run, and any length
        given as an integer counts those updates.

        Args:
            loss: A scalar tensor, a dict of loss terms, or a function with no arguments that
                computes the loss. LBFGS needs the function.
            optimizer: The optimizer to step, or its name in the dict passed to `compile`. Only its
                parameters get gradients from this loss. By default all optimizers step.
            retain_graph: Whether to keep the autograd graph, for a later `update` that goes through
                the same computation.

        Raises:
            RuntimeError: If it is called during evaluation, or the model has no optimizer.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> class GAN(kt.Model):
            ...     def train_step(self, real):
            ...         generator, critic = self.module["generator"], self.module["critic"]
            ...         fake = generator(torch.randn_like(real))
            ...         softplus = torch.nn.functional.softplus
            ...         d_loss = (softplus(critic(fake.detach())) + softplus(-critic(real))).mean()
            ...         self.update(d_loss, "critic")
            ...         g_loss = softplus(-critic(fake)).mean()
            ...         self.update(g_loss, "generator")
            ...         return {"d_loss": d_loss, "g_loss": g_loss}
            >>> parts = {"generator": torch.nn.Linear(2, 2), "critic": torch.nn.Linear(2, 1)}
            >>> model = GAN(torch.nn.ModuleDict(parts))
            >>> model.compile({"generator": "adam", "critic": "adam"})
            >>> list(model.fit(torch.randn(64, 2), verbose=0).history)
            ['d_loss', 'g_loss', 'learning_rate']
        """
        _step(self).update(loss, optimizer, retain_graph)

    def get_weights(self) -> list[NDArray[Any]]:
        """Return copies of the module's parameters and buffers, as a list of NumPy arrays.

        They are in the order of `state_dict` and have torch's shapes, so the weight of a `Linear`
        is the transpose of a Keras `Dense` kernel. bfloat16 becomes float32. For a Keras model, the
        list is the one that Keras gives.
        """
        _learner(self).strategy.meet("gather the weights")
        return _learner(self).lock.exclusive(weight_lists.get_weights, self.module, reads=True)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Copy values into the module's parameters and buffers.

        Args:
            weights: Arrays or tensors, in the order and with the shapes that `get_weights` gives.

        Raises:
            ValueError: If their number or any shape is wrong. No weight has changed then.
        """
        _learner(self).lock.exclusive(weight_lists.set_weights, self.module, weights)

    def freeze(self, *patterns: str) -> None:
        """Stop training some layers or parameters, or the whole module.

        A frozen submodule also stays in eval mode during training, so its BatchNorm layers keep
        their statistics and its dropout is off. A container that still holds a trainable layer is
        not frozen itself. No new `compile` is needed.

        Args:
            *patterns: Glob patterns over the names of submodules and parameters, as `summary` shows
                them, such as `"backbone"` or `"layer[12].*.conv*"`. A match includes everything
                inside it. With no pattern, everything is frozen.

        Raises:
            ValueError: If a pattern matches nothing.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> parts = {"backbone": torch.nn.Linear(4, 8), "head": torch.nn.Linear(8, 2)}
            >>> model = kt.Model(torch.nn.ModuleDict(parts))
            >>> model.freeze("backbone")
            >>> [name for name, one in model.module.named_parameters() if one.requires_grad]
            ['head.weight', 'head.bias']
        """
        _learner(self).lock.exclusive(_learner(self).set_frozen, patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        """Train some frozen layers or parameters again, or the whole module.

        No new `compile` is needed, since the optimizer that `compile` builds holds the frozen
        parameters too. If you build the optimizer yourself, give it all of them: `fit` raises an
        error for an unfrozen parameter that the optimizer lacks.

        Args:
            *patterns: Glob patterns, as for `freeze`. With no pattern, everything is unfrozen.

        Raises:
            ValueError: If a pattern matches nothing.
        """
        _learner(self).lock.exclusive(_learner(self).set_frozen, patterns, False)

    def summary(
        self,
        example: Data | None = None,
        *,
        depth: int | None = None,
        print_fn: Callable[[str], object] = print,
    ) -> None:
        """Print a table of the layers, with their output shapes and numbers of parameters.

        Layers are listed in the order of their definition, under the names that `freeze`,
        `get_layer` and `predict(layer=...)` take. A layer that runs twice shows `x2`, or each shape
        if they differ. A tied weight counts in its first row and is marked `shared` in the others.
        The last line adds up the outputs of the innermost layers, as a rough guide to the memory of
        one batch's activations.

        The shapes come from a forward pass in eval mode, which leaves the module and the random
        state unchanged.

        Args:
            example: A batch of inputs, as for `predict_on_batch`. After a `fit` it can be left out,
                and the shapes are then those for one sample of ones, if the module accepts that.
            depth: How many levels of submodules to list. By default all are listed.
            print_fn: The function that is called with the text.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU()))
            >>> model.summary(torch.zeros(2, 4))
            Layer (type)  Output shape  Parameters  Trainable
            -------------------------------------------------
            Sequential    (2, 8)
              0 (Linear)  (2, 8)                40  yes
              1 (ReLU)    (2, 8)
            -------------------------------------------------
            Total parameters: 40 (160 B)
            Trainable parameters: 40 (160 B)
            Frozen parameters: 0 (0 B)
            Layer outputs for this example: 128 B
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

    @_data_args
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
        """Try the compiled model on one batch, and report mistakes that would spoil training.

        Many mistakes raise no error in torch, and only make the network train badly. `Finding`
        lists the kinds that this looks for. One mistake can hide another, so check again after each
        fix. Unused heads, tied weights and frozen teachers are not reported.

        The weights, optimizer, preprocessors, history and random state are left as they were, so a
        seeded `fit` gives the same result with or without a check. A Python generator cannot be
        rewound, so give `check` and `fit` one each.

        Not every test applies to every model. The tests of gradients and of fitting need one
        optimizer and one `update` in each step. Mixing of samples is not tested in a detector, in a
        module that takes only one batch size, or if it is unclear whether the first axis of the
        batch counts the samples.

        Args:
            x: Training data, in any form that `fit` takes.
            batch_size: The number of rows in the batch, 8 by default. Leave it out if `x` yields
                batches.
            overfit: Whether to test that the model can learn a tiny batch, once nothing else has
                been found. This takes a few steps for most sound models, and up to 285 for one that
                cannot. Pass `False` to save that time and memory.

        Returns:
            A list of `Finding` objects, which prints as advice. It is empty for a sound model.

        Raises:
            ValueError: If the model is sharded, or if `fit` would refuse it for another reason,
                such as labels outside the classes.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Softmax(dim=0))
            >>> model = kt.Model(net)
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

    @_data_args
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
        """Train briefly at rising learning rates, and suggest a rate to start from.

        The sweep uses the compiled optimizer, precision and gradient accumulation, but no
        scheduler, and stops early if the loss blows up. Parameter groups keep their proportions. It
        warns if the loss never fell, or was still falling at the end.

        Afterwards, even after Ctrl-C, the weights, optimizer, schedule, history and random state
        are as they were, so the next `fit` is unaffected. A Python generator cannot be rewound, so
        give the sweep and `fit` one each.

        Args:
            x: Training data, in any form that `fit` takes.
            batch_size: The number of rows in a batch, as for `fit`. Use the size that you will
                train with.
            start: The first learning rate.
            end: The last learning rate.
            steps: The number of updates, at least 14. The rate grows by the same factor at each.
            **fit_options: Any of the arguments `shuffle`, `class_weight`, `sample_weight`,
                `loader_options`, `check_finite` and `check_module` of `fit`.

        Returns:
            A `RateSweep`, with the `suggestion` and a `plot` of the loss against the rate.

        Example:
            >>> import torch
            >>> import kerastorch as kt
            >>> kt.set_random_seed(0)
            >>> x = torch.randn(256, 4)
            >>> model = kt.Model(torch.nn.Linear(4, 1))
            >>> model.compile("adam", "mse")
            >>> sweep = model.find_learning_rate(x, x.sum(1))
            >>> model.learning_rate = sweep.suggestion
        """
        return find_learning_rate(
            self, _learner(self), (x, y, batch_size), start, end, steps, fit_options
        )

    def save(self, path: PathLike | None = None, *, filepath: PathLike | None = None) -> None:
        """Save the whole model to one HDF5 file, to predict or continue training later.

        The file holds the module and its weights, the preprocessors, the settings of `compile`, the
        state of the optimizers and schedulers, and the history of the latest `fit`. For a subclass
        of `Model` it also holds the attributes, including other models such as a teacher.
        `torch.compile` and DDP wrappers are left out. Keras cannot read the file.

        Classes and functions are stored by name, without their code. `save` warns if `load` will
        need more than an import of your own code, and says what.

        The path holds either the old file or the complete new one, whatever fails. If another
        process has the file open, as can happen on Windows, `save` waits for up to eight seconds. A
        save from another thread waits for the training step under way, so the file is consistent.
        To save from an `atexit` handler, import `h5py` beforehand.

        Args:
            path: A path that ends in `.h5`, `.hdf5` or `.keras`, all of which give the same
                content. `~` is expanded and missing folders are created.

                It may be any fsspec URL, such as `s3://bucket/model.h5`. That needs the protocol's
                package, such as `s3fs`, which finds its credentials as usual. The bucket must
                exist, and the file passes through the system's temporary folder. A `memory://` URL
                exists only in one process, so workers cannot use it.
            filepath: Keras's name for `path`.

        Raises:
            ValueError: If the weights have diverged to NaN or infinity, and the existing file's are
                finite. Save such a model under a new name.

        Example:
            >>> import tempfile
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Linear(4, 1))
            >>> model.compile("adam", "mse")
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.save(f"{folder}/model.h5")
            ...     loaded = kt.load_model(f"{folder}/model.h5")
            >>> torch.equal(loaded.module.weight, model.module.weight)
            True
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
        """Save the module's parameters and buffers, without the network or the optimizer.

        The file also holds checksums and the state of any preprocessors. In the torch and
        safetensors formats that state is an extra entry, `kerastorch.preprocessors`, so that a
        plain `load_state_dict` refuses the file rather than predict without it. As with `save`, the
        file is replaced atomically, and never by weights that have diverged.

        Args:
            path: A path or an fsspec URL, whose extension selects the format: `.h5` or `.hdf5` for
                HDF5, `.safetensors` (which needs the `safetensors` package), or `.pt` or `.pth` for
                a `state_dict` of CPU tensors. Quantized weights and tensor subclasses can be saved
                only in the last.
            trainable_only: Whether to leave out frozen weights that this model has never trained,
                for example to save only a LoRA adapter or a new head. Buffers are kept unless their
                layer is frozen. The file lists what it leaves out, so it still loads strictly. Load
                it into a network that has the same pretrained weights.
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
        """Load weights from a file into the module.

        The format is detected from the content, and only plain data is read, so no code in the file
        runs. It reads:

        - The files of `save_weights` and `save`.
        - A torch `state_dict`, or a torch or Lightning checkpoint that has one under a usual key
          such as `state_dict` or `model`. A warning lists what else the checkpoint holds.
        - The file or folder that Hugging Face's `save_pretrained` wrote, sharded or not.
        - A peft adapter's file or folder, into the active adapter of a `PeftModel`.

        The key prefixes of `DataParallel`, DDP and `torch.compile` are ignored. So is a common
        prefix such as `model.`, if no key of another tool's file fits with it. Values are cast to
        the module's dtype. If a layer's `get_extra_state` is not plain data, save it as `.h5` and
        use `model.load(path)`.

        The state of any preprocessors in the file is restored too, which needs a model with the
        same classes of preprocessor in the same places. A file without preprocessors leaves the
        model's unchanged.

        Args:
            path: The path or fsspec URL of the file.
            strict: Whether missing, extra or wrongly shaped entries are an error. `False` skips
                them, and any preprocessors that do not fit, although a file in which nothing fits
                is still an error. If weights are skipped, as for a new head, the target
                preprocessors and any that are already adapted stay as they are.
            skip_mismatch: Keras's way to say `strict=False`.
            filepath: Keras's name for `path`.

        Returns:
            The names of the entries that were skipped.

        Raises:
            LoadError: If the file is damaged or does not fit. The model is left unchanged.
            OSError: If the file cannot be read.

        Example:
            >>> import tempfile
            >>> import torch
            >>> import kerastorch as kt
            >>> def network(classes):
            ...     return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, classes))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     kt.Model(network(3)).save_weights(f"{folder}/weights.pt")
            ...     kt.Model(network(10)).load_weights(f"{folder}/weights.pt", strict=False)
            ['1.weight', '1.bias']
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
        """Export the model as a program that runs without kerastorch or the module's classes.

        The program gives what `predict` does, for any batch size. It includes `predict_step`, the
        preprocessors that take numbers, and the conversion back to the targets' units. It runs in
        eval mode, on the CPU, in the dtype of the weights. Named tuples, dataclasses and Hugging
        Face outputs become plain tuples and dicts.

        Its inputs are tensors, named after the parameters of `forward`. With a preprocessor of
        numbers, such as `Standardize`, it takes the raw values in the dtype of `example`, with a
        frame's columns in the order of training. `Text`, `Tokenizer`, `Table` and a `Lookup` of
        strings stay outside, and the program takes what `model.preprocessor(rows)` gives.

        No file is written unless the program reproduces the model's output for `example`. If the
        model draws random numbers, only the shapes are compared. Code that branches on a tensor's
        values, calls NumPy or takes `len(x)` of the batch cannot be exported. Write `x.shape[0]`
        instead of `len(x)`.

        Args:
            path: A path or an fsspec URL. `.pt2` gives a `torch.export` program. `.onnx` gives an
                ONNX model, which needs the packages `onnx`, `onnxscript` and `onnxruntime`, and
                weights under 2 GiB.
            example: A few raw rows, as `predict_on_batch` takes them. With `part`, it is that
                submodule's input.
            dynamic_axes: Axes besides the first that may have any size, such as a sequence's
                length. `[1]` applies to every input that has that axis. A dict applies by input
                name, as in `{"input_ids": [1]}` or `{"input_ids": {1: "length"}}`. All other axes
                keep the sizes of `example`.
            output: `"predict"` gives what `predict` does, and `"probabilities"` what
                `predict_proba` does. `"module"` exports the bare module, with no preprocessors and
                no `predict_step`.
            part: The dotted name of one submodule to export by itself, such as `"generator"`.

        Example:
            >>> import tempfile
            >>> import torch
            >>> import kerastorch as kt
            >>> model = kt.Model(torch.nn.Linear(4, 3))
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     model.export(f"{folder}/model.pt2", torch.randn(2, 4))
            ...     with open(f"{folder}/model.pt2", "rb") as file:
            ...         program = torch.export.load(file).module()
            >>> program(torch.randn(7, 4)).shape
            torch.Size([7, 3])
        """
        learner, exported = (
            _learner(self),
            exporting.exported(_assembly(self), example, output, part),
        )
        learner.write(_saving.export_program, learner, path, exported, dynamic_axes)
