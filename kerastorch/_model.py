"""`Model`: it checks arguments, assembles the parts and delegates."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from kerastorch import _saving, _weights, _workers
from kerastorch._data.batch import unpack
from kerastorch._data.sources import Request, one_batch
from kerastorch._device import DeviceLike, resolve_devices
from kerastorch._loops import evaluation, fitting, prediction
from kerastorch._loops.launching import fit_on_workers
from kerastorch._loops.prediction import Prediction
from kerastorch._loops.probabilities import Probabilities
from kerastorch._messages import check_number, warn
from kerastorch._modes import set_frozen, set_mode
from kerastorch._optimizers.building import get_rate
from kerastorch._rate_finder import RateSweep, find_learning_rate
from kerastorch._saving.export import export_module
from kerastorch._state import State
from kerastorch._steps.eager import Step
from kerastorch._steps.settings import Settings
from kerastorch._summary import summarize
from kerastorch._tree import describe
from kerastorch.callbacks import Callback, History

PathLike = str | os.PathLike[str]
Verbose = Literal["auto", 0, 1, 2]
Callbacks = Sequence[Callback] | None
Options = Mapping[str, Any] | None
AnyModel = TypeVar("AnyModel", bound="Model")


class _Load:
    """`Model.load(path, device="auto", custom_objects=None)` builds the model in a file.

    On an instance, `model.load(path)` restores into that model, on its own device, and returns it.
    """

    def __get__(self, model: AnyModel | None, cls: type[AnyModel]) -> Callable[..., AnyModel]:
        def load(path: PathLike, device: Any = "auto", custom_objects: Options = None) -> Any:
            if model is None:
                return _saving.load_model(cls, path, device, custom_objects)
            _saving.load_into(model, path, custom_objects)
            return model if device == "auto" else model.to(device)

        load.__doc__ = _Load.__doc__
        return load


class Model:
    """Keras's workflow round an `nn.Module`, which stays the very object that you pass in.

    `device` is "auto" (CUDA, then MPS, then the CPU), a name, a GPU's number, a `torch.device`,
    or a list of these, for which `fit` starts one worker process each. On GPUs,
    `sync_batch_norm` replaces the module's BatchNorm layers by ones that see all workers' rows.

    Example:
        >>> model = Model(torch.nn.Linear(3, 2), device="cpu")
        >>> model.compile("adam", "cross_entropy", ["accuracy"])
        >>> history = model.fit(torch.randn(8, 3), torch.randint(2, (8,)), epochs=2, verbose=0)
        >>> list(history.history)
        ['loss', 'accuracy', 'learning_rate']
    """

    stop_training = False  # A callback sets it to end the fit.

    def __init__(
        self,
        module: nn.Module,
        device: DeviceLike | Sequence[DeviceLike] = "auto",
        *,
        sync_batch_norm: bool = False,
    ) -> None:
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
                "work itself: pass device=[0, 1], or start the script with torchrun."
            )
            module = module.module
        devices = self._devices(device)
        # On a CPU torch has no such layer, and the script should run there all the same.
        if sync_batch_norm and devices[0].type == "cuda":
            module = nn.SyncBatchNorm.convert_sync_batchnorm(module)
        self._state = State(module, devices, _workers.join(devices[0]))

    @staticmethod
    def _devices(device: DeviceLike | Sequence[DeviceLike]) -> list[torch.device]:
        rank = _workers.local_rank()
        devices = resolve_devices(device, rank)
        if rank is not None and len(devices) > 1:  # The launcher has started the workers already.
            return [devices[rank % len(devices)]]
        return devices

    @property
    def module(self) -> nn.Module:
        return self._state.module

    @property
    def device(self) -> torch.device:
        """Where the module lives in this process."""
        return self._state.device

    @property
    def worker_rank(self) -> int:
        """This process's number among the workers. Worker 0 prints and writes files."""
        return self._state.workers.rank

    @property
    def worker_count(self) -> int:
        return self._state.workers.count

    @property
    def history(self) -> History | None:
        """The record of the latest `fit`, as far as it got."""
        return self._state.history

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The torch optimizers, under the names that `compile` gave them."""
        return dict(self._state.compiled().updater.optimizers)

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer, or the first of several."""
        if not self.optimizers:
            self._state.check_parameters()
        return next(iter(self.optimizers.values()))

    @property
    def learning_rate(self) -> float:
        """The rate of the first parameter group. Setting it keeps all groups in proportion."""
        return get_rate(self.optimizer)

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        check_number("learning_rate", rate)
        self._state.compiled().updater.set_rate(rate)

    def to(self: AnyModel, device: DeviceLike | Sequence[DeviceLike]) -> AnyModel:
        """Move the module, the loss and the optimizer's state, and return this model."""
        self._state.move(self._devices(device))
        return self

    def compile(
        self,
        optimizer: Any = "adam",
        loss: Any = None,
        metrics: Any = None,
        *,
        learning_rate: float | Mapping[str, float] | None = None,
        weight_decay: float | None = None,
        optimizer_options: Options = None,
        scheduler: Any = None,
        scheduler_interval: Literal["epoch", "update", "step"] | None = None,
        loss_weights: Sequence[float] | Mapping[str, float] | None = None,
        weighted_metrics: Any = None,
        from_logits: bool | Mapping[str, bool] | None = None,
        class_axis: int | Mapping[str, int] | None = None,
        ignore_index: int | Mapping[str, int] = -100,
        precision: str = "float32",
        gradient_accumulation_steps: int = 1,
        global_clipnorm: float | None = None,
        clipvalue: float | None = None,
        jit_compile: bool = False,
    ) -> None:
        """Choose how to train. A second call starts a fresh optimizer.

        The optimizer, the loss and each metric may be a name, an object or a function. Named losses
        take logits, unless `from_logits=False`. With `loss=None` the module's own loss is used.
        `learning_rate` may map name patterns to rates: `{"backbone.*": 1e-5, "*": 1e-3}`.
        `from_logits`, `class_axis` and `ignore_index` may each map outputs' names to values.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        if self._state.run is not None:
            raise RuntimeError(
                "compile() was called during fit(), which would go on with the old optimizer. Set "
                "model.learning_rate, call freeze() or unfreeze(), or compile between two fits."
            )
        self._state.compile(Settings(**arguments))

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Verbose = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | Literal["balanced"] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Collection[int] = 1,
        *,
        loader_options: Options = None,
        check_finite: bool = True,
    ) -> History:
        """Train until epoch `epochs`, going on from the current weights and optimizer state.

        `x` is arrays, a `Dataset`, a `DataLoader` or any iterable of batches. For dict samples, `y`
        is the target's key. `validation_split` holds out the last rows, before any shuffling.
        `check_finite=False` lets NaN and infinity in the data through.
        """
        arguments = fitting.FitArguments(
            Request(x, y, sample_weight, batch_size, shuffle, loader_options, training=True),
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
            check_finite=check_finite,
        )
        if len(self._state.devices) > 1:
            return fit_on_workers(self, arguments)
        return fitting.fit(self, arguments)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Callbacks = None,
        return_dict: bool = False,
        *,
        loader_options: Options = None,
        check_finite: bool = True,
    ) -> Any:
        """Return the whole data's loss, or a list of it and the metrics, or a dict of them."""
        request = Request(x, y, sample_weight, batch_size, loader_options=loader_options)
        logs = evaluation.evaluate(self, request, verbose, steps, callbacks, check_finite)
        return evaluation.as_result(logs, return_dict)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        loader_options: Options = None,
    ) -> Any:
        """Return the module's output for each sample of `x`, in order, as NumPy.

        No activation is added: a module that ends in a linear layer gives logits.

        Example:
            >>> Model(torch.nn.Linear(3, 2)).predict(torch.zeros(5, 3), verbose=0).shape
            (5, 2)
        """
        if verbose == 0 and (batch_size, steps, callbacks, loader_options) == (None,) * 4:
            output = prediction.predict_few(self, x, joins=True)
            if output is not None:
                return output
        request = Request(x, None, None, batch_size, False, loader_options, large_batches=True)
        return prediction.predict(self, Prediction(self, request, steps), verbose, callbacks)

    def predict_proba(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Verbose = "auto",
        steps: int | None = None,
        callbacks: Callbacks = None,
        *,
        activation: str | Callable[[Tensor], Tensor] | None = None,
        loader_options: Options = None,
    ) -> Any:
        """Return probabilities. A single logit gives two columns, for no and yes.

        Where the loss does not tell what the output means, `activation` does: "softmax",
        "sigmoid", "exp", "linear" or a function.
        """
        request = Request(x, None, None, batch_size, False, loader_options, large_batches=True)
        batches = Prediction(self, request, steps, Probabilities(self._state, activation))
        return prediction.predict(self, batches, verbose, callbacks)

    def iter_predict(
        self,
        x: Any,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        loader_options: Options = None,
    ) -> Iterator[Any]:
        """Yield each batch's output as NumPy, for results that are too large or ragged to join."""
        request = Request(x, batch_size=batch_size, loader_options=loader_options)
        return prediction.iterate(Prediction(self, request, steps))

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[int, float] | None = None,
        return_dict: bool = False,
    ) -> Any:
        """Train on all of `x` as one batch, and return its values as `evaluate` does."""
        request = one_batch(x, y, sample_weight, training=True)
        return evaluation.as_result(
            fitting.train_on_batch(self, request, class_weight), return_dict
        )

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        """Evaluate all of `x` as one batch."""
        logs = evaluation.evaluate(self, one_batch(x, y, sample_weight), 0, None, None, True)
        return evaluation.as_result(logs, return_dict)

    def predict_on_batch(self, x: Any) -> Any:
        """Return the module's output for all of `x` as one batch."""
        if (output := prediction.predict_few(self, x, joins=False)) is not None:
            return output
        batch = Prediction(self, one_batch(x), None)
        if self.worker_count > 1:
            return prediction.predict(self, batch, 0, None)
        return next(prediction.iterate(batch))

    def train_step(self, batch: Any) -> Mapping[str, Any]:
        """Train on `x`, `(x, y)` or `(x, y, sample_weight)`, and return a dict of batch means.

        Override it for full control. The batch is on the device, and autocast is on.
        """
        return self._step().default(*unpack(batch), training=True)

    def test_step(self, batch: Any) -> Mapping[str, Any]:
        """Evaluate a batch, and return a dict of its means."""
        return self._step().default(*unpack(batch), training=False)

    def predict_step(self, batch: Any) -> Any:
        """Return the output for a batch of inputs."""
        return self._state.forward(unpack(batch)[0])

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> Tensor:
        """Return the batch's loss. Override it to add a penalty, or to replace it."""
        return self._step().loss(y_pred, y, sample_weight)

    def compute_metrics(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> dict[str, Any]:
        """Feed a batch to the compiled metrics, which then appear in the logs by themselves.

        Returns further batch means to log: none, unless you override it.
        """
        self._step().measure(y_pred, y, sample_weight)
        return {}

    def update(
        self,
        loss: Tensor | Callable[[], Tensor],
        optimizer: Optimizer | str | None = None,
        *,
        retain_graph: bool = False,
    ) -> None:
        """Improve `loss` with one optimizer, or with all of them.

        It scales the loss, runs backward into that optimizer's parameters, accumulates, averages
        over workers, clips, steps, and moves the schedule. LBFGS needs `loss` as a function.
        """
        self._step().update(loss, optimizer, retain_graph)

    def get_weights(self) -> list[NDArray[Any]]:
        """Return copies of the parameters and buffers, in `state_dict` order."""
        return _weights.get_weights(self.module)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Take what `get_weights` gave. If any shape is wrong, nothing changes."""
        _weights.set_weights(self.module, weights)

    def freeze(self, *patterns: str) -> None:
        """Stop training what the globs match (everything, with none), and keep it in eval mode."""
        self._set_frozen(patterns, True)

    def unfreeze(self, *patterns: str) -> None:
        """Train what the glob patterns match (everything, with none). It needs no new `compile`."""
        self._set_frozen(patterns, False)

    def summary(
        self,
        example: Any = None,
        *,
        depth: int | None = None,
        print_fn: Callable[[str], object] = print,
    ) -> None:
        """Print the layers and their sizes. With an `example` batch, also their output shapes."""
        run = None if example is None else lambda: self._predict_here(example)
        if self.worker_rank == 0:
            print_fn(summarize(self.module, run, depth))

    def find_learning_rate(
        self,
        x: Any,
        y: Any = None,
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
        return find_learning_rate(self, x, y, batch_size, start, end, steps, fit_options)

    def save(self, path: PathLike) -> None:
        """Write the whole model, with its optimizer and history, to one HDF5 file."""
        self._state.write(lambda: _saving.save_model(self, path))

    load = _Load()

    def save_weights(self, path: PathLike) -> None:
        """Write the module's weights as HDF5, safetensors or a torch file, by the extension."""
        self._state.write(lambda: _saving.save_weights(self.module, path))

    def load_weights(self, path: PathLike, strict: bool = True) -> list[str]:
        """Read weights of any of those kinds. `strict=False` skips misfits, and returns them."""
        return _saving.load_weights(self.module, path, strict)

    def export(self, path: PathLike, example: Any) -> None:
        """Write a `.pt2` or `.onnx` program for any batch size, which needs no class of yours."""
        batch = next(Prediction(self, one_batch(example), None, alone=True).batches)
        inputs, keywords = self._state.forward.bind(batch.x)
        self._state.write(lambda: export_module(self.module, path, inputs, keywords))

    @property
    def _store(self) -> _saving.Store:
        return _saving.Store(self)

    def _predict_here(self, x: Any) -> Any:
        return next(prediction.iterate(Prediction(self, one_batch(x), None, alone=True)))

    def _set_frozen(self, patterns: Sequence[str], freeze: bool) -> None:
        state = self._state
        set_frozen(state.module, patterns, state.frozen, freeze)
        if state.step is not None and state.step.training:
            set_mode(state.module, True, state.frozen)

    def _overrides(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(Model, method)

    def _step(self) -> Step:
        """Return the step that is under way, or a bare one for a call from outside any loop."""
        return self._state.step or Step(self, None, _workers.ALONE, training=True)
