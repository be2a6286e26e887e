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
    """The base class of callbacks. Override the hooks that you need.

    Hooks that you do not override are never called, so they cost nothing. They run in this order:

    - `fit` calls `on_train_begin`. For each epoch it then calls `on_epoch_begin`,
      `on_train_batch_begin` and `on_train_batch_end` for each batch, and `on_epoch_end`. Each
      validation calls the hooks of `evaluate`, followed by `on_validation_result`. Last comes
      `on_train_end`.
    - `evaluate` calls `on_test_begin`, then `on_test_batch_begin` and `on_test_batch_end` for each
      batch, then `on_test_end`.
    - `predict` calls `on_predict_begin`, then `on_predict_batch_begin` and `on_predict_batch_end`
      for each batch, then `on_predict_end`.

    A hook may call the model's `predict`, `evaluate`, `freeze` and `unfreeze`, and set its
    `learning_rate`. To end the current call, set the model's `stop_training`, `stop_evaluating` or
    `stop_predicting` to `True`.

    If your callback has state that must survive a resume by `BackupAndRestore`, also override
    `state_dict` and `load_state_dict`.

    Attributes:
        model: The `Model`. It stays set after the call, so drop the callback too if you want to
            free the model's memory.
        params: A dict with the call's `epochs`, `steps` (the batches in an epoch, or `None` if
            unknown) and `verbose`.
        fit_state: A `FitState`, which has the position in the run, the current batch and more. It
            exists only during a call.
        hook_order: Callbacks with a lower number are called first, and those with equal numbers in
            the order of the list. The default is 0. `Timing` has -2, `WeightAveraging` -1, `Logger`
            0.5 and `BackupAndRestore` 1.
        changes_logs_or_data: Set this class attribute to `False` if the callback neither adds to
            the logs nor modifies the training data. A misspelled `monitor` is then reported before
            training starts, and arrays can stay on an accelerator between epochs. The promise is
            not inherited, so each subclass has to repeat it.

    Example:
        >>> import torch, kerastorch as kt
        >>> class StopAfterBatches(kt.callbacks.Callback):
        ...     def __init__(self, limit):
        ...         self.limit = limit
        ...
        ...     def on_train_begin(self, logs=None):
        ...         self.done = 0
        ...
        ...     def on_train_batch_end(self, batch, logs=None):
        ...         self.done += 1
        ...         if self.done == self.limit:
        ...             self.model.stop_training = True
        ...
        ...     def state_dict(self):
        ...         return {"done": self.done}
        ...
        ...     def load_state_dict(self, state):
        ...         self.done = state["done"]
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(96, 4), torch.randn(96, 1)  # Three batches of 32.
        >>> model.fit(x, y, epochs=20, callbacks=[StopAfterBatches(4)], verbose=0).epoch
        [0, 1]
    """

    model: ModelLike
    params: dict[str, Any]
    fit_state: FitState
    hook_order: float = 0
    changes_logs_or_data = True

    def set_model(self, model: ModelLike) -> None:
        """Set `self.model`. It is called at the start of `fit`, `evaluate` and `predict`.

        Args:
            model: The `Model` that makes the call.
        """
        self.model = model

    def set_params(self, params: dict[str, Any]) -> None:
        """Set `self.params`. It is called at the start of `fit`, `evaluate` and `predict`.

        Args:
            params: The call's `epochs`, `steps` and `verbose`.
        """
        self.params = params

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a backup should keep, as a dict of plain data and tensors."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state from a backup. When a run resumes, this follows `on_train_begin`.

        Args:
            state: What `state_dict` returned when the backup was made.
        """

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a callback is for another run, and must not drag this one's model along.
        return {k: value for k, value in vars(self).items() if k not in ("model", "fit_state")}

    def idle_hooks(self) -> Collection[Callable[..., Any]]:
        """Return the overridden hooks that have nothing to do with this object's settings.

        These hooks are skipped, which is worthwhile because any batch hook slows every step. Name
        them through the class, as in `[MyCallback.on_train_batch_end]`. If a subclass overrides
        such a hook again, its version is still called.
        """
        return ()

    def release_resources(self) -> None:
        """Close files and connections. It is called when a call ends, even by an exception."""

    def on_train_begin(self, logs: Any = None) -> None:
        """Called at the start of `fit`, also when the run is about to resume from a backup.

        Args:
            logs: An empty dict.
        """

    def on_train_end(self, logs: Any = None) -> None:
        """Called at the end of `fit`, unless an exception or a pause ended the run.

        Args:
            logs: The logs of the last epoch.
        """

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Called before each epoch.

        Args:
            epoch: The index of the epoch, counted from 0.
            logs: An empty dict.
        """

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Called after each epoch and its validation.

        Args:
            epoch: The index of the epoch, counted from 0.
            logs: The epoch's loss, metrics and `learning_rate`, and the `val_` keys if it was
                validated. What you add is seen by later callbacks and kept in the history.
        """

    def on_validation_result(self, logs: Any = None) -> None:
        """Called after each validation in `fit`, once all validation sets have been evaluated.

        With `validation_freq=Every(...)`, callbacks such as `EarlyStopping` act here and not at the
        end of the epoch. So this is the place to add a value of your own for them to monitor.

        Args:
            logs: The running means of training, and the `val_` keys. What you add is seen by
                later callbacks and kept in the history.
        """

    def on_batch_begin(self, batch: int, logs: Any = None) -> None:
        """An older name for `on_train_batch_begin`, as in Keras.

        Args:
            batch: The index of the batch in its epoch, counted from 0.
            logs: An empty dict.
        """

    def on_batch_end(self, batch: int, logs: Any = None) -> None:
        """An older name for `on_train_batch_end`, as in Keras.

        Args:
            batch: The index of the batch in its epoch, counted from 0.
            logs: The running means of the loss and the metrics over the epoch so far.
        """

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each training batch.

        Args:
            batch: The index of the batch in its epoch, counted from 0.
            logs: An empty dict.
        """
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each training batch.

        The batch itself is in `self.fit_state.inputs`, `.targets` and `.outputs`, and its own loss
        in `self.fit_state.batch_loss`.

        Args:
            batch: The index of the batch in its epoch, counted from 0.
            logs: The running means of the loss and the metrics over the epoch so far. They are
                computed only if you read them, so this is a mapping but not a `dict`. Pass
                `dict(logs)` to functions such as `json.dumps`.
        """
        self.on_batch_end(batch, logs)

    def on_test_begin(self, logs: Any = None) -> None:
        """Called at the start of `evaluate`, and before each validation set in `fit`.

        Args:
            logs: An empty dict.
        """

    def on_test_end(self, logs: Any = None) -> None:
        """Called at the end of `evaluate`, and after each validation set in `fit`.

        Args:
            logs: The loss and the metrics, without the prefix `val_`.
        """

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of `evaluate` or of a validation.

        Args:
            batch: The index of the batch, counted from 0.
            logs: An empty dict.
        """

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of `evaluate` or of a validation.

        Args:
            batch: The index of the batch, counted from 0.
            logs: The running means so far, as in `on_train_batch_end`.
        """

    def on_predict_begin(self, logs: Any = None) -> None:
        """Called at the start of `predict`.

        Args:
            logs: An empty dict.
        """

    def on_predict_end(self, logs: Any = None) -> None:
        """Called at the end of `predict`.

        Args:
            logs: An empty dict.
        """

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Called before each batch of `predict`.

        Args:
            batch: The index of the batch, counted from 0.
            logs: An empty dict.
        """

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        """Called after each batch of `predict`.

        Args:
            batch: The index of the batch, counted from 0.
            logs: A dict with the batch's predictions under `"outputs"`.
        """


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))


class LambdaCallback(Callback):
    """Make a callback from functions, without writing a class.

    Each function gets the arguments of the `Callback` hook that it is named after.

    Args:
        on_epoch_begin: Called as `function(epoch, logs)` before each epoch.
        on_epoch_end: Called as `function(epoch, logs)` after each epoch.
        on_train_begin: Called as `function(logs)` at the start of `fit`.
        on_train_end: Called as `function(logs)` at the end of `fit`.
        on_train_batch_begin: Called as `function(batch, logs)` before each training batch.
        on_train_batch_end: Called as `function(batch, logs)` after each training batch.
        **hooks: Functions for any other hook, such as `on_validation_result`. A name that is not
            a hook is an error.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import LambdaCallback
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> show = LambdaCallback(on_epoch_end=lambda epoch, logs: print(epoch, sorted(logs)))
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> history = model.fit(x, y, epochs=2, callbacks=[show], verbose=0)
        0 ['learning_rate', 'loss']
        1 ['learning_rate', 'loss']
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
