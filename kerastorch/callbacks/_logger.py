"""What all experiment trackers have in common."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.messages import warn
from kerastorch._base.random import keeping_random_state
from kerastorch.callbacks._base import Callback, of_this_step

Status = Literal["finished", "paused", "failed"]


def _plain(value: Any) -> Any:
    """Describe a setting in a way that is the same in every process."""
    if isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(_plain(key)): _plain(one) for key, one in value.items() if one is not None}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    return getattr(value, "__name__", type(value).__name__)


class Logger(Callback):
    """The base class of trackers. Override `log_values`, and the other three as you need them.

    Values are sent after each epoch and each validation, and also every `log_freq`, which is an
    `Every` or a number of steps. `settings` are logged beside those of the model and the fit.
    Only worker 0 calls the four methods. Once the run has begun, an error in one costs a warning.

    Example:
        >>> class Printer(Logger):
        ...     def log_values(self, values, step):
        ...         print(step, values["loss"])
    """

    changes_logs_or_data = False
    hook_order = 0.5  # After the callbacks that add to the logs, and before a backup.
    log_freq: Literal["epoch"] | int | Every = "epoch"
    settings: Mapping[str, Any] | None = None
    run_id: str | None = None
    _is_open = False

    def __init__(
        self,
        *,
        log_freq: Literal["epoch"] | int | Every = "epoch",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        check_frequency("log_freq", log_freq, "epoch")
        if not isinstance(settings, Mapping | None):
            raise TypeError(f"settings must be a dict, but got {settings!r}.")
        self.log_freq, self.settings = log_freq, settings

    def open(self, run_id: str | None) -> str | None:
        """Start a run, or go on in `run_id` after a resume. Return the run's id."""
        return run_id

    def log_settings(self, settings: dict[str, Any]) -> None:
        """Called once a run, and not again after a resume."""

    def log_values(self, values: dict[str, float], step: int) -> None:
        """Called with the steps done. One step may get several calls, each with other keys."""
        raise NotImplementedError

    def close(self, status: Status) -> None:
        """Called when `fit` ends, however it ends."""

    def on_train_begin(self, logs: Any = None) -> None:
        if type(self).log_values is Logger.log_values:
            raise TypeError(f"{type(self).__name__} must override log_values(self, values, step).")
        self.run_id, self._is_open, self._has_begun, self._has_warned = None, False, False, False
        self._status: Status = "failed"
        self._sent: tuple[int, list[str]] = (-1, [])  # The latest step, and its keys.
        if self.log_freq != "epoch":
            freq = self.log_freq
            every = freq if isinstance(freq, Every) else Every(steps=int(freq))
            self.fit_state.call_every(every, self._log_step)
            _ = self.fit_state.gradient_norm  # Asking has it measured from now on.

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not sooner, since only now is it known whether there is a run to go on in.
        if not self._has_begun and self.model.worker_rank == 0:
            with keeping_random_state(self.model.device):
                self._open()
        elif not self._is_open:
            self._try(self._open)
        self._has_begun = True

    def on_validation_result(self, logs: Any = None) -> None:
        if not self.fit_state.ends_epoch:
            self._send(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._send({"epoch": epoch, **of_this_step(self.fit_state, logs)})

    def on_train_end(self, logs: Any = None) -> None:
        self._status = "finished"
        if self._has_begun and not self._is_open:  # It was resumed with nothing left to train.
            self._try(self._open)

    def release_resources(self) -> None:
        if self._is_open and not self.fit_state.is_fitting:
            self._is_open, history = False, self.model.history
            self._try(lambda: self.close("paused" if history.paused else self._status))

    def _open(self) -> None:
        before = self.run_id
        self.run_id, self._is_open = self.open(before), True
        if not self._has_begun or self.run_id != before:
            self._try(lambda: self.log_settings(self._all_settings()))

    def _all_settings(self) -> dict[str, Any]:
        state, module = self.fit_state, self.model.module
        settings = {
            **state.settings,
            "learning_rate": state.settings["learning_rate"] or self.model.optimizer.defaults["lr"],
            "module": type(module),
            "epochs": self.params["epochs"],
            "steps_per_epoch": self.params["steps"],
            "max_steps": state.max_steps,
            "device": self.model.device.type,
            "workers": self.model.worker_count,
        }
        return {**_plain(settings), **(self.settings or {})}

    def _log_step(self) -> None:
        state = self.fit_state
        losses = [loss for loss in state.gather(state.batch_loss) if loss is not None]
        latest = {"batch_loss": sum(losses) / len(losses)} if losses else {}
        self._send({**latest, "gradient_norm": state.gradient_norm, **state.read_logs()})

    def _send(self, logs: Mapping[str, Any]) -> None:
        step = self.fit_state.step
        sent = self._sent[1] if self._sent[0] == step else []
        values = {
            key: float(value)
            for key, value in logs.items()
            if key not in sent and (isinstance(value, Real) or getattr(value, "shape", None) == ())
        }
        self._sent = (step, [*sent, *values])
        if values and not self._is_open:
            self._try(self._open)
        if values and self._is_open:
            self._try(lambda: self.log_values(values, step))

    def _try(self, call: Callable[[], None]) -> None:
        if self.model.worker_rank > 0:
            return
        try:
            with keeping_random_state(self.model.device):  # Trackers draw names and ids.
                call()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"{type(self).__name__} failed with {type(error).__name__}: {error}. Training "
                    "goes on and so does logging, but what cannot be sent is lost."
                )

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id, "sent": list(self._sent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_begun, self._sent = True, tuple(state["sent"])
        if not self._is_open:
            self.run_id = state["run_id"]
