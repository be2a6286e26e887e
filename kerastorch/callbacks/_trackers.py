"""MLflow and Weights & Biases."""

import importlib
import re
import time
from collections.abc import Mapping
from typing import Any, Literal

from kerastorch._base.every import Every
from kerastorch.callbacks._logger import Logger, Status

_MLFLOW_STATUS = {"finished": "FINISHED", "paused": "SCHEDULED", "failed": "FAILED"}
_WANDB_AXIS = "fit/step"


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"The tracker {name} is missing. Run: pip install {name}") from error


def _mlflow_key(key: str) -> str:
    return re.sub(r"[^\w\-. /]", "_", key)  # It would refuse a whole batch for one `@`.


class MLflow(Logger):
    """Log to the active MLflow run if there is one, and else to a run of its own.

    A run of its own goes on after a resume, and is "SCHEDULED" while it is paused. `tracking_uri`
    and `experiment_name` default to MLflow's own settings. See `Logger` for the rest.
    """

    changes_logs_or_data = False

    def __init__(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        tags: Mapping[str, str] | None = None,
        log_freq: Literal["epoch"] | int | Every = "epoch",
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(log_freq=log_freq, settings=settings)
        self.experiment_name, self.run_name = experiment_name, run_name
        self.tracking_uri, self.tags = tracking_uri, tags

    def open(self, run_id: str | None) -> str:
        mlflow = _imported("mlflow")
        client, active = mlflow.MlflowClient(self.tracking_uri), mlflow.active_run()
        self._is_own, resumed = active is None, run_id
        if active is not None:
            run_id = active.info.run_id
            self._check_active(client, run_id)
        elif run_id is None:
            run_id = client.create_run(self._experiment(mlflow, client)).info.run_id
        else:
            client.update_run(run_id, status="RUNNING")
        for key, value in {**(self.tags or {}), "mlflow.runName": self.run_name}.items():
            if value is not None:
                client.set_tag(run_id, key, value)
        # A killed run has logged steps after its backup, which it is about to take again.
        keys = client.get_run(run_id).data.metrics if run_id == resumed else ()
        self._logged = {k: max(m.step for m in client.get_metric_history(run_id, k)) for k in keys}
        self._client = client
        return str(run_id)

    def _check_active(self, client: Any, run_id: str | None) -> None:
        name = client.get_experiment(client.get_run(run_id).info.experiment_id).name
        if self.experiment_name not in (None, name):
            raise ValueError(
                f"MLflow was given the experiment {self.experiment_name!r}, but the active run is "
                f"in {name!r}. Leave the name out, or end that run first."
            )

    def _experiment(self, mlflow: Any, client: Any) -> Any:
        if self.experiment_name is not None:
            found = client.get_experiment_by_name(self.experiment_name)
            return found.experiment_id if found else client.create_experiment(self.experiment_name)
        if self.tracking_uri not in (None, mlflow.get_tracking_uri()):
            return "0"  # The default one. `set_experiment` speaks of another store.
        # No public function tells what `set_experiment` or the environment has chosen.
        return mlflow.tracking.fluent._get_experiment_id()

    def log_settings(self, settings: dict[str, Any]) -> None:
        make = _imported("mlflow.entities").Param
        taken = self._client.get_run(self.run_id).data.params  # These cannot be changed.
        named = {_mlflow_key(key): str(value) for key, value in settings.items()}
        params = [make(key, value) for key, value in named.items() if key not in taken]
        self._client.log_batch(self.run_id, params=params)

    def log_values(self, values: dict[str, float], step: int) -> None:
        make, now = _imported("mlflow.entities").Metric, int(time.time() * 1000)
        named = {_mlflow_key(key): value for key, value in values.items()}
        new = [make(k, v, now, step) for k, v in named.items() if step > self._logged.get(k, -1)]
        self._client.log_batch(self.run_id, metrics=new)

    def close(self, status: Status) -> None:
        client = vars(self).pop("_client")
        if self._is_own:
            client.set_terminated(self.run_id, _MLFLOW_STATUS[status])


class WandB(Logger):
    """Log to the active Weights & Biases run if there is one, and else to a run of its own.

    `options`, such as `name`, `mode` and `dir`, go to `wandb.init`. Values are drawn against
    `fit/step`, so W&B's own step is left to you. See `Logger` for the rest.
    """

    changes_logs_or_data = False

    def __init__(
        self,
        project: str | None = None,
        *,
        log_freq: Literal["epoch"] | int | Every = "epoch",
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(log_freq=log_freq, settings=settings)
        self.project, self.options = project, options

    def open(self, run_id: str | None) -> str:
        wandb = _imported("wandb")
        self._is_own, self._defined = wandb.run is None, {_WANDB_AXIS}
        if not self._is_own and (self.options or self.project not in (None, wandb.run.project)):
            raise ValueError(
                "WandB has arguments for a run of its own, but a run is active already. Pass "
                "them to your wandb.init, or call wandb.finish() first."
            )
        again = {} if run_id is None else {"id": run_id, "resume": "allow"}
        self._run = wandb.run or wandb.init(project=self.project, **{**self.options, **again})
        return str(self._run.id)

    def log_settings(self, settings: dict[str, Any]) -> None:
        self._run.config.setdefaults(settings)

    def log_values(self, values: dict[str, float], step: int) -> None:
        for key in values.keys() - self._defined:
            self._run.define_metric(key, step_metric=_WANDB_AXIS)
            self._defined.add(key)
        self._run.log({**values, _WANDB_AXIS: step})

    def close(self, status: Status) -> None:
        run = vars(self).pop("_run")
        if self._is_own:
            run.finish(exit_code=int(status == "failed"))
