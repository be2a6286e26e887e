"""MLflow and Weights & Biases."""

import importlib
import json
import os
import pickle
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from kerastorch._base.messages import check_number
from kerastorch.callbacks._base import ModelLike
from kerastorch.callbacks._display import is_interactive
from kerastorch.callbacks._logger import LogFrequency, Logger, Status, logger_args
from kerastorch.callbacks._mlflow_run import MLflowRun
from kerastorch.callbacks._outbox import Entry, Outbox, RemoteRun, open_within
from kerastorch.callbacks._settings import plain
from kerastorch.callbacks._wandb_run import WandBRun

_OPEN_RUNS: dict[int, RemoteRun] = {}  # Of this process's fits, by their logger.


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"The tracker {name} is missing. Run: pip install {name}") from error


def _is_in_use(run_id: str | None) -> bool:
    return any(run.run_id == run_id for run in list(_OPEN_RUNS.values()))


class RemoteLogger(Logger):
    """Hands everything to a background thread. A backup holds what has yet to arrive."""

    timeout: float = 30
    _retries_opening = False  # Each try could hold the training up.
    _outbox: Outbox | None = None
    _callers_run: tuple[int, Any] | None = None  # A process, and the run that is active in it.

    def __init__(
        self, log_freq: LogFrequency, settings: Mapping[str, Any] | None, timeout: float
    ) -> None:
        super().__init__(log_freq=log_freq, settings=settings)
        check_number("timeout", timeout, positive=True)
        self.timeout = timeout

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {key: value for key, value in state.items() if key not in ("_outbox", "_is_open")}

    def set_model(self, model: ModelLike) -> None:
        super().set_model(model)
        # With a list of devices, this is called in the user's process and again in each worker.
        if self._callers_run is None or self._callers_run[0] == os.getpid():
            active = self._describe_active_run()
            self._callers_run = None if active is None else (os.getpid(), active)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._waiting: list[Entry] = []

    def open(self, run_id: str | None) -> str:
        _OPEN_RUNS[id(self)] = run = self._open_run(run_id)
        # What was on its way at the backup may have arrived since.
        left = [one for one in self._waiting if one.kind == "settings" or one.step > run.last_step]
        self._outbox, self._waiting = Outbox(run, left), []
        return run.run_id

    def log_settings(self, settings: dict[str, Any]) -> None:
        named = {str(k): plain(v) if hasattr(v, "tolist") else v for k, v in settings.items()}
        self._put(
            Entry("settings", named, self._steps_before_fit + self.fit_state.step, time.time())
        )

    def log_values(self, values: dict[str, float], step: int) -> None:
        self._put(Entry("values", dict(values), step, time.time()))

    def close(self, status: Status) -> None:
        outbox = vars(self).pop("_outbox")
        del _OPEN_RUNS[id(self)]
        outbox.close(status, self.timeout)
        if outbox.run.refusal is not None:
            raise outbox.run.refusal

    def release_resources(self) -> None:
        if not self.fit_state.is_fitting:
            self._callers_run = None
        super().release_resources()

    def state_dict(self) -> dict[str, Any]:
        waiting = self._outbox.waiting() if self._outbox else self._waiting
        # As one text, since a file stores thousands of small records slowly.
        return {**super().state_dict(), "waiting": json.dumps(waiting, skipkeys=True, default=str)}

    def _take_up(self, state: dict[str, Any]) -> None:
        super()._take_up(state)
        self._waiting = [Entry(*entry) for entry in json.loads(state.get("waiting", "[]"))]

    def _put(self, entry: Entry) -> None:
        assert self._outbox is not None
        self._outbox.put(entry)
        if error := self._outbox.error or self._outbox.run.refusal:
            self._warn_of(error)

    def _steps_in_run(self) -> int:
        return self._outbox.run.last_step if self._outbox else 0

    def _describe_active_run(self) -> Any:
        """Return what another process needs to join the run that the user has started, or None."""
        raise NotImplementedError

    def _open_run(self, run_id: str | None) -> RemoteRun:
        raise NotImplementedError


@logger_args
class MLflow(RemoteLogger):
    """Log the settings and the logs of a fit to MLflow. It needs `pip install mlflow`.

    If you have started a run yourself, it logs to that run and leaves it open. Otherwise it uses
    the run in the environment variable `MLFLOW_RUN_ID`, or starts a new one. When
    `BackupAndRestore` resumes the fit, the same run continues and no step is repeated. While the
    fit is paused, a run that it started has the status `SCHEDULED`. Fits that overlap in one
    process get a run each.

    A second `fit` in one run continues from the last step, and logs a setting that has changed
    under a name such as `learning_rate.from_step_500`. Characters that MLflow does not allow in a
    name are replaced, so `mAP@0.5` becomes `mAP_0.5`. See `Logger` for what is sent, and when.

    A background thread does the sending, so training never waits for the server. If the server
    goes down, the latest 100,000 entries are kept, in backups too, and sent when it is back.

    Args:
        experiment_name: The experiment of a new run, which is created if it does not exist. By
            default, MLflow's current experiment.
        run_name: The name of a new run. By default, MLflow generates one.
        tracking_uri: The address of the tracking server or store. By default, MLflow's current one.
        tags: Tags to set on the run.

    Example:
        >>> from kerastorch.callbacks import MLflow
        >>> tracker = MLflow("my-experiment", log_freq=50, settings={"dataset": "v2"})
    """

    changes_logs_or_data = False

    def __init__(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
        log_freq: LogFrequency = "epoch",
        settings: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        super().__init__(log_freq, settings, timeout)
        self.experiment_name, self.run_name = experiment_name, run_name
        self.tracking_uri, self.tags = tracking_uri, tags

    def _describe_active_run(self) -> tuple[str, str] | None:
        mlflow = sys.modules.get("mlflow")
        active = mlflow.active_run() if mlflow else None
        return (active.info.run_id, mlflow.get_tracking_uri()) if mlflow and active else None

    def _open_run(self, run_id: str | None) -> RemoteRun:
        mlflow = _imported("mlflow")
        active = self._describe_active_run() or (self._callers_run and self._callers_run[1])
        given, uri = active or (os.environ.get("MLFLOW_RUN_ID"), None)
        if _is_in_use(given):  # Two fits at once would mix their curves.
            given = active = None
        # Now, since the background thread may ask when the script has chosen another store.
        uri = self.tracking_uri or uri or mlflow.get_tracking_uri()
        run = MLflowRun(mlflow, uri, given or run_id or "", ends=not active)
        if run.run_id != run_id:  # A resumed run needs no answer, and so trains while none comes.
            tags = {**(self.tags or {}), "mlflow.runName": self.run_name}
            keys = [*self.fit_state.log_keys, "epoch", "restored_epoch"]
            open_within(self.timeout, partial(run.start, self.experiment_name, tags, keys))
        return run


@logger_args
class WandB(RemoteLogger):
    """Log the settings and the logs of a fit to Weights & Biases. It needs `pip install wandb`.

    If you have called `wandb.init` yourself, it logs to that run and leaves it open. Otherwise it
    starts a new run, which continues when `BackupAndRestore` resumes the fit. Fits that overlap in
    one process get a run each. In offline mode, each job writes its own folder under the same run
    id, and after a crash two folders may both hold the steps since the last backup.

    Values are plotted against `fit/step`, so W&B's own step counter remains yours to use. A second
    `fit` in one run continues from the last step, and logs a setting that has changed under a name
    such as `learning_rate.from_step_500`. See `Logger` for what is sent, and when.

    A background thread does the sending, so training never waits for the server. `timeout` also
    limits W&B's upload of your artifacts at the end, and `wandb sync` sends whatever is left.

    Args:
        project: The project of a new run.
        **options: Further arguments for `wandb.init`, such as `name`, `mode` and `dir`. They are an
            error if a run is already active.

    Example:
        >>> from kerastorch.callbacks import WandB
        >>> tracker = WandB("my-project", log_freq=50, mode="offline")
    """

    changes_logs_or_data = False

    def __init__(
        self,
        project: str | None = None,
        *,
        log_freq: LogFrequency = "epoch",
        settings: Mapping[str, Any] | None = None,
        timeout: float = 30,
        **options: Any,
    ) -> None:
        super().__init__(log_freq, settings, timeout)
        self.project, self.options = project, options

    def _describe_active_run(self) -> bytes | None:
        run = getattr(sys.modules.get("wandb"), "run", None)
        with suppress(pickle.PicklingError, TypeError, AttributeError):
            return None if run is None or _is_in_use(run.id) else pickle.dumps(run)
        return None

    def _open_run(self, run_id: str | None) -> RemoteRun:
        wandb, callers = _imported("wandb"), self._callers_run
        active = wandb.run
        if active is None and callers and callers[0] != os.getpid():
            active = pickle.loads(callers[1])
        if active is not None and _is_in_use(active.id):  # Two fits would mix their curves.
            active = None
        if active is not None and (self.options or self.project not in (None, active.project)):
            raise ValueError(
                "WandB has arguments for a new run, but a run is active already. Pass them to "
                "your wandb.init, or call wandb.finish() first."
            )
        # With these, W&B's own process gives up when we do, and does not hold up the exit.
        limits = dict.fromkeys(("init_timeout", "finish_timeout"), float(self.timeout))
        known = getattr(getattr(wandb, "Settings", None), "model_fields", ())
        options = {"settings": {k: limits[k] for k in limits if k in known}, **self.options}
        if any(isinstance(run, WandBRun) for run in list(_OPEN_RUNS.values())):
            options["reinit"] = "create_new"  # Or it would hand out the other fit's run.
        if run_id is not None:
            options |= {"id": run_id, "resume": "allow"}

        def start() -> RemoteRun:
            run = active or wandb.init(project=self.project, **options)
            return WandBRun(run, active is None, self._sent[0] if run_id else None)

        # W&B may ask a person to log in, who needs no deadline.
        return start() if is_interactive() else open_within(self.timeout, start)
