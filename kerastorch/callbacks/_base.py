"""The hooks."""

from collections.abc import Callable, Collection
from typing import Any, Protocol

import torch

from kerastorch._base.every import Every
from kerastorch._base.messages import suggest
from kerastorch.callbacks._fit_state import FitState


class ModelLike(Protocol):
    """The `Model`, as a callback sees it."""

    stop_training: bool
    stop_evaluating: bool
    stop_predicting: bool
    learning_rate: float

    @property
    def module(self) -> torch.nn.Module: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def optimizer(self) -> torch.optim.Optimizer: ...
    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]: ...
    @property
    def history(self) -> Any: ...
    @property
    def worker_rank(self) -> int: ...
    @property
    def worker_count(self) -> int: ...
    def fit(self, *args: Any, **kwargs: Any) -> Any: ...
    def evaluate(self, *args: Any, **kwargs: Any) -> Any: ...
    def predict(self, *args: Any, **kwargs: Any) -> Any: ...
    def predict_proba(self, *args: Any, **kwargs: Any) -> Any: ...
    def iter_predict(self, *args: Any, **kwargs: Any) -> Any: ...
    def freeze(self, *patterns: str) -> None: ...
    def unfreeze(self, *patterns: str) -> None: ...
    def get_weights(self) -> list[Any]: ...
    def set_weights(self, weights: Any) -> None: ...
    def save(self, path: Any) -> None: ...
    def save_weights(self, path: Any) -> None: ...
    def load_weights(self, path: Any, strict: bool = True) -> list[str]: ...


def say(model: ModelLike, message: str) -> None:
    """Print on worker 0, above any progress bar."""
    from tqdm import tqdm

    if model.worker_rank == 0:
        tqdm.write(message)


def validates_by_clock(callback: Any) -> bool:
    """Say whether `validation_freq` is an `Every`, under which a monitor acts at a validation."""
    state = getattr(callback, "fit_state", None)  # A user's own loop may be calling the hooks.
    return state is not None and state.is_fitting and isinstance(state.validation_freq, Every)


def report(callback: Any, epoch: int, news: str) -> None:
    """Say what a callback has done in an epoch, if it is `verbose`."""
    if callback.verbose:
        step = f", step {callback.fit_state.step}" if validates_by_clock(callback) else ""
        say(callback.model, f"Epoch {epoch + 1}{step}: {news}.")


class Callback:
    """The base class. Override the hooks that you need; the others are never called.

    `self.model` is the `Model`, and setting `self.model.stop_training = True` ends a `fit`.
    `self.params` has `epochs`, `steps` (`None` if unknown) and `verbose`. `self.fit_state` has
    the place in the run.

    Example:
        >>> class StopWhenGood(Callback):
        ...     def on_epoch_end(self, epoch, logs=None):
        ...         self.model.stop_training = logs["loss"] < 0.01
    """

    model: ModelLike
    params: dict[str, Any]
    fit_state: FitState
    hook_order: float = 0  # Lower ones are called first. Equal ones keep their places.
    # A class that sets it to False lets a bad monitor be refused before training, and data stay on
    # an accelerator. A subclass does not inherit that promise.
    changes_logs_or_data = True

    def set_model(self, model: ModelLike) -> None:
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as plain data and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take up `state`. When a run resumes, this comes after `on_train_begin`."""

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a callback is for another run, and must not drag this one's model along.
        return {k: value for k, value in vars(self).items() if k not in ("model", "fit_state")}

    def idle_hooks(self) -> Collection[Callable[..., Any]]:
        """Return hooks, as `MyCallback.on_train_batch_end`, that these settings leave no work for.

        They are not called, since a batch hook slows every step. A subclass's override still is.
        """
        return ()

    def release_resources(self) -> None:
        """Close what is open. Called when a call ends, however it ends."""

    def on_train_begin(self, logs: Any = None) -> None:
        """Called before the first epoch."""

    def on_train_end(self, logs: Any = None) -> None:
        """Called after the last epoch, with its logs. It is not called after an exception."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Called before each epoch, counted from 0."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Called after each epoch and its validation. What you add to `logs` is kept."""

    def on_validation_result(self, logs: Any = None) -> None:
        """Called after each validation in `fit`, with the logs of training so far and of all sets.

        What you add to `logs` is kept.
        """

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Another name for `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """Another name for `on_train_batch_end`."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each training batch, counted from 0 in each epoch."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each training batch. `logs` is a mapping that is filled when read."""
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        """Called before `evaluate`, and before each validation."""

    def on_test_end(self, logs: Any = None) -> None:
        """Called after `evaluate`, and after each validation."""

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of an evaluation."""

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of an evaluation, with the running means."""

    def on_predict_begin(self, logs: Any = None) -> None:
        """Called before `predict`."""

    def on_predict_end(self, logs: Any = None) -> None:
        """Called after `predict`."""

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of `predict`."""

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of `predict`, which is in `logs["outputs"]`."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class LambdaCallback(Callback):
    """A callback made of functions, each under the name of its hook.

    Example:
        >>> log = LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, logs["loss"]))
    """

    def __init__(
        self,
        on_epoch_begin: Callable[..., Any] | None = None,
        on_epoch_end: Callable[..., Any] | None = None,
        on_train_begin: Callable[..., Any] | None = None,
        on_train_end: Callable[..., Any] | None = None,
        on_train_batch_begin: Callable[..., Any] | None = None,
        on_train_batch_end: Callable[..., Any] | None = None,
        **hooks: Callable[..., Any] | None,
    ) -> None:
        hooks.update(
            on_epoch_begin=on_epoch_begin,
            on_epoch_end=on_epoch_end,
            on_train_begin=on_train_begin,
            on_train_end=on_train_end,
            on_train_batch_begin=on_train_batch_begin,
            on_train_batch_end=on_train_batch_end,
        )
        for name, function in hooks.items():
            if name not in HOOKS:
                raise TypeError(f"There is no hook named {name!r}.{suggest(name, HOOKS)}")
            if callable(function):
                setattr(self, name, function)
            elif function is not None:
                raise TypeError(f"{name} must be a function, but got {function!r}.")
