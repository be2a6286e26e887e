"""What all loggers have in common: when they log, on which worker, and how they resume."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal

from kerastorch._base.docstrings import SharedArgs
from kerastorch._base.every import Every, check_frequency
from kerastorch._base.messages import warn
from kerastorch._base.random import keeping_random_state
from kerastorch.callbacks._base import Callback
from kerastorch.callbacks._history import with_place
from kerastorch.callbacks._settings import optimizer_settings, plain, run_settings
from kerastorch.callbacks._stopping import EarlyStopping
from kerastorch.exceptions import TrackerWarning

Status = Literal["finished", "paused", "failed"]
LogFrequency = Literal["epoch"] | int | Every

logger_args = SharedArgs("""
    log_freq: `"epoch"` to log only after each epoch and each validation. A number of steps or an
        `Every` also logs the running means, `batch_loss` and `gradient_norm` at that interval.
    settings: A dict of your own settings, to log along with those of the model and the fit.
    timeout: The seconds to wait for a new run to open, after which `fit` raises an error. It is
        also how long `fit` waits at the end for unsent logs, before it gives a `TrackerWarning`.
""")


def numbers_in(logs: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: float(value)
        for key, value in logs.items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }


@logger_args
class Logger(Callback):
    """The base class for sending the settings and the logs of a fit to an experiment tracker.

    Override `log_values`, and also `open`, `log_settings` and `close` if you need them. The base
    class decides when to log, keeps the steps in order across fits and resumes, and calls these
    methods on worker 0 only.

    Values are sent after each epoch and each validation. If `EarlyStopping` restores earlier
    weights, their logs are sent once more, one step after the last and with a `restored_epoch`
    key, so that the run ends on the scores of the model that you have. After a crash, the steps
    since the last backup are sent again.

    The four methods run on the training thread, so they may read the model, and training waits for
    them. Their use of random generators does not affect the training. An error in the `open` of a
    new run stops the fit. Any later error only gives a `TrackerWarning`.

    Attributes:
        run_id: The id that `open` has returned.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import Logger
        >>> class Printer(Logger):
        ...     def log_values(self, values, step):
        ...         print(step, sorted(values))
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> history = model.fit(x, y, epochs=2, callbacks=[Printer()], verbose=0)
        2 ['epoch', 'learning_rate', 'loss']
        4 ['epoch', 'learning_rate', 'loss']
    """

    changes_logs_or_data = False
    hook_order = 0.5  # After the callbacks that add to the logs, and before a backup.
    log_freq: LogFrequency = "epoch"
    settings: Mapping[str, Any] | None = None
    run_id: str | None = None
    _is_open = False
    _retries_opening = True
    _steps_before_fit = 0  # The steps that earlier fits have logged to this run.
    _sent: tuple[int, list[str]] = (-1, [])  # The latest step, and its keys.
    _settings_as_logged: dict[str, str] | None = None

    def __init__(
        self, *, log_freq: LogFrequency = "epoch", settings: Mapping[str, Any] | None = None
    ) -> None:
        check_frequency("log_freq", log_freq, "epoch")
        if not isinstance(settings, Mapping | None):
            raise TypeError(f"settings must be a dict, but got {settings!r}.")
        self.log_freq, self.settings = log_freq, settings

    def open(self, run_id: str | None) -> str | None:
        """Start a run in the tracker, or continue one. It is called before the first epoch.

        Args:
            run_id: After a resume, the id that this method returned before. Otherwise `None`.

        Returns:
            The id of the run, or `None` if the tracker has no ids. If it is the same id as in this
            logger's previous fit, the steps continue from where that fit ended.
        """
        return run_id

    def log_settings(self, settings: dict[str, Any]) -> None:
        """Record the settings of the fit. It is called after `open`.

        Args:
            settings: The arguments of `compile`, the optimizer's rate and options, the batch size,
                the length of the run, and your own `settings`. After a resume it has only those
                that have changed, and the method is not called if there are none.
        """

    def log_values(self, values: dict[str, float], step: int) -> None:
        """Record some of the logs. A subclass must override it.

        Args:
            values: Numbers, by log key. One step may get several calls, each with different keys.
            step: The number of steps done.
        """
        raise NotImplementedError

    def close(self, status: Status) -> None:
        """End the run in the tracker. It is called when `fit` ends, even by an exception.

        Args:
            status: `"finished"`, `"paused"` or `"failed"`.
        """

    def on_train_begin(self, logs: Any = None) -> None:
        if type(self).log_values is Logger.log_values:
            raise TypeError(f"{type(self).__name__} must override log_values(self, values, step).")
        self._last_fit = (self.run_id, max(self._sent[0], 0))
        self.run_id, self._is_open, self._has_begun, self._has_warned = None, False, False, False
        self._status: Status = "failed"
        self._steps_before_fit, self._sent, self._settings_as_logged = 0, (-1, []), None
        self._may_open = True
        self._schedule_logging()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Not sooner, since only now is it known whether there is a run to go on in.
        if not self._has_begun and self.model.worker_rank == 0:
            with keeping_random_state(self.model.device):
                self._open()
        self._has_begun = True
        self._open_if_closed()

    def on_validation_result(self, logs: Any = None) -> None:
        if not self.fit_state.ends_epoch:
            self._send(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_stale = self.fit_state.validated_step not in (None, self.fit_state.step)
        self._send({k: v for k, v in logs.items() if not (is_stale and k[:4] == "val_")}, epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self._status = "finished"
        if self._has_begun:  # It may have been resumed with nothing left to train.
            self._open_if_closed()
            self._try(self._after_last_epoch)

    def release_resources(self) -> None:
        if self._is_open and not self.fit_state.is_fitting:
            self._is_open, history = False, self.model.history
            self._try(lambda: self.close("paused" if history.paused else self._status))

    def state_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "sent": list(self._sent),
            "first_step": self._steps_before_fit,
            "settings": self._settings_as_logged,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A resume in mid-epoch restores a second time, when the run is open already.
        if not self._is_open:
            self._has_begun = True
            self._take_up(state)

    def _take_up(self, state: dict[str, Any]) -> None:
        self.run_id, self._sent = state.get("run_id"), tuple(state.get("sent", (-1, [])))
        self._steps_before_fit, self._settings_as_logged = (
            state.get("first_step", 0),
            state.get("settings"),
        )

    def _schedule_logging(self) -> None:
        if self._log_step_every(self.log_freq):
            _ = self.fit_state.gradient_norm  # Asking has it measured from now on.

    def _log_step_every(self, freq: LogFrequency) -> bool:
        if freq != "epoch":
            every = freq if isinstance(freq, Every) else Every(steps=int(freq))
            self.fit_state.call_every(every, self._log_step)
        return freq != "epoch"

    def _open(self) -> None:
        before = self.run_id
        self.run_id, self._is_open = self.open(before), True
        is_new, self._has_begun = not self._has_begun or self.run_id != before, True
        if is_new:
            self._steps_before_fit = self._steps_in_run()
        self._try(lambda: self._log_new_settings(is_new))

    def _open_if_closed(self) -> None:
        if self._may_open and not self._is_open:
            self._may_open = self._retries_opening
            self._try(self._open)

    def _steps_in_run(self) -> int:
        """Return how many steps earlier fits have logged to the run that has just been opened."""
        run_id, steps = self._last_fit
        return steps if run_id is not None and run_id == self.run_id else 0

    def _log_new_settings(self, is_new: bool) -> None:
        settings = {**run_settings(self), **(self.settings or {})}
        before = self._settings_as_logged
        self._settings_as_logged = now = {str(k): repr(plain(v)) for k, v in settings.items()}
        if is_new:
            # Training moves an optimizer's values, so they cannot show an edit to the script.
            self.log_settings({**optimizer_settings(self), **settings})
        elif before and (changed := now.items() - before.items()):
            self.log_settings({k: v for k, v in settings.items() if str(k) in dict(changed)})

    def _log_step(self) -> None:
        self._send(self._read_step_logs())
        self.fit_state.end_interval()

    def _read_step_logs(self) -> Mapping[str, Any]:
        state = self.fit_state
        losses = [loss for loss in state.gather(state.batch_loss) if loss is not None]
        latest = {"batch_loss": sum(losses) / len(losses)} if losses else {}
        return {**latest, "gradient_norm": state.gradient_norm, **state.read_logs()}

    def _after_last_epoch(self) -> None:
        """Have the run end on the scores of the weights that the model ends with."""
        history, step = self.model.history, self.fit_state.step
        found = [one for one in self.fit_state.callbacks if isinstance(one, EarlyStopping)]
        restoring = [one for one in found if one.restore_best_weights and one.best is not None]
        if not restoring:
            return
        epoch, best_step = restoring[-1].best_epoch, restoring[-1].best_step
        if best_step is None and epoch != history.epoch[-1]:
            row = dict(history.rows[history.epoch.index(epoch)])
        elif best_step not in (None, step):
            row = dict(next(row for row in history.validations if row["step"] == best_step))
            del row["step"], row["epoch"]
        else:
            return
        row.pop("learning_rate", None)
        self._send({**row, "restored_epoch": epoch}, ahead=1)

    def _send(self, logs: Mapping[str, Any], epoch: int | None = None, ahead: int = 0) -> None:
        if not logs or self.model.worker_rank > 0:
            return
        self._open_if_closed()
        step = self._steps_before_fit + self.fit_state.step + ahead
        sent = self._sent[1] if self._sent[0] == step else []
        values = self._values_to_log(logs, epoch, sent)
        if values and self._is_open:
            self._try(lambda: self.log_values(values, step))
        self._sent = (step, list(dict.fromkeys([*sent, *values])))

    def _values_to_log(self, logs: Mapping[str, Any], epoch: int | None, sent: list[str]) -> Any:
        """Return what `log_values` gets, given the keys that this step has had."""
        values = numbers_in(with_place(logs, epoch=epoch))
        return {key: value for key, value in values.items() if key not in sent}

    def _try(self, function: Callable[[], None]) -> None:
        if self.model.worker_rank > 0:
            return
        try:
            with keeping_random_state(self.model.device):  # Trackers draw names and ids.
                function()
        except Exception as error:
            self._warn_of(error)

    def _warn_of(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{type(self).__name__} failed with {type(error).__name__}: {error}. Training "
                "is not affected, but what cannot be sent is lost.",
                TrackerWarning,
            )
