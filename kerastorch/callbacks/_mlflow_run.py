"""A run of MLflow, and the names that it takes."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from kerastorch.callbacks._logger import Status
from kerastorch.callbacks._outbox import Entry
from kerastorch.callbacks._settings import unlogged

Records = dict[str, list[Callable[[str], Any]]]  # Each makes a record, given its name.
_STATUS = {"finished": "FINISHED", "paused": "SCHEDULED", "failed": "FAILED"}
_LONGEST_NAME = 225  # MLflow takes 250 characters, and a changed setting gets a suffix.


def _mended(key: str) -> str:
    """MLflow refuses a whole batch for one name with an `@`, or one that is no plain path."""
    parts = re.sub(r"[^\w\-. /]", "_", key).split("/")
    name = "/".join(part if part.strip(".") else "_" for part in parts)
    name = f"_{name}" if name.startswith("..") else name
    short = name.encode()[:_LONGEST_NAME].decode(errors="ignore")  # A store may make it a file.
    return name if name == short else _marked(short[:-9], key)


def _marked(name: str, key: str) -> str:
    return f"{name}_{zlib.crc32(key.encode()):08x}"


def _is_refusal(error: Exception) -> bool:
    return getattr(error, "error_code", None) in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")


class MLflowRun:
    def __init__(self, mlflow: Any, tracking_uri: str | None, run_id: str, ends: bool) -> None:
        """It asks the server nothing. `ends` is false for a run that the user will end."""
        self._mlflow, self._uri, self.run_id, self._ends = mlflow, tracking_uri, run_id, ends
        self.last_step = 0
        self.refusal: Exception | None = None
        self._client: Any = None
        self._steps: dict[str, int] | None = None  # Each metric's latest, if we know them.
        self._names: dict[str, str] = {}

    def start(self, experiment: str | None, tags: Mapping[str, Any], keys: Iterable[str]) -> None:
        """Create the run if it has no id, and find the last step at which it has any of `keys`."""
        self._client = client = self._mlflow.MlflowClient(self._uri)
        if not self.run_id:
            self.run_id = client.create_run(self._experiment_id(experiment)).info.run_id
        elif experiment is not None:
            name = client.get_experiment(client.get_run(self.run_id).info.experiment_id).name
            if name != experiment:
                raise ValueError(
                    f"MLflow was given the experiment {experiment!r}, but the active run is in "
                    f"{name!r}. Leave the name out, or end that run first."
                )
        for key, value in tags.items():
            if value is not None:
                client.set_tag(self.run_id, _mended(key), value, synchronous=True)
        steps, self._steps = self._read(), {}  # Nothing that the run has yet is of this fit.
        self.last_step = max(steps.get(_mended(key), 0) for key in keys)

    def deliver(self, entries: list[Entry]) -> None:
        try:
            for kind, records in self._unlogged(entries).items():
                self._log(kind, records)
        except Exception as error:
            self._steps = None  # A part may have arrived.
            if not (_is_refusal(error) or any(map(self._clashes, self._names.values()))):
                raise
            for kind, records in self._unlogged(entries).items():
                self._steps = None
                for name, makers in records.items():
                    self._log_or_rename(kind, name, makers)

    def finish(self, status: Status) -> None:
        if self._ends:
            client = self._client or self._mlflow.MlflowClient(self._uri)
            client.set_terminated(self.run_id, _STATUS[status])

    def _read(self) -> dict[str, int]:
        self._client = self._client or self._mlflow.MlflowClient(self._uri)
        run = self._client.get_run(self.run_id)
        if self._ends and run.info.status != "RUNNING":
            self._client.update_run(self.run_id, status="RUNNING")
        self._params = dict(run.data.params)
        # A metric's latest value is that of its highest step.
        self._steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return self._steps

    def _named(self, keys: Iterable[str]) -> dict[str, str]:
        """Return MLflow's name for each key. One that needs no mending has the first claim."""
        new = [key for key in keys if key not in self._names]
        for key in sorted(new, key=lambda key: _mended(key) != key):
            name = _mended(key)
            self._names[key] = _marked(name, key) if name in self._names.values() else name
        return {key: self._names[key] for key in keys}

    def _unlogged(self, entries: list[Entry]) -> dict[str, Records]:
        """Return what the run lacks, and count it as logged."""
        steps = self._read() if self._steps is None else self._steps
        make, found = self._mlflow.entities, dict[str, Records]()
        for kind, values, step, time in entries:
            named = {name: values[key] for key, name in self._named(values).items()}
            if kind == "settings":
                for name, value in unlogged(named, self._params, step).items():
                    self._params[name] = text = str(value)
                    found.setdefault("params", {})[name] = [partial(make.Param, value=text)]
                continue
            for name, value in named.items():
                if step > steps.get(name, -1):  # A killed run has logged steps after its backup.
                    steps[name] = step
                    metric = partial(make.Metric, value=value, timestamp=int(time * 1e3), step=step)
                    found.setdefault("metrics", {}).setdefault(name, []).append(metric)
        return found

    def _log(self, kind: str, records: Records) -> None:
        batch = [make(name) for name, makers in records.items() for make in makers]
        self._client.log_batch(self.run_id, **{kind: batch}, synchronous=True)

    def _log_or_rename(self, kind: str, name: str, makers: list[Callable[[str], Any]]) -> None:
        plainest = _marked(re.sub(r"\W", "_", name, flags=re.ASCII)[:200], name)
        for tried in (name, plainest):
            try:
                self._log(kind, {tried: makers})
            except Exception as error:
                if not (_is_refusal(error) or self._clashes(tried)):
                    raise
                refusal = error
            else:
                self._names = {k: tried if one == name else one for k, one in self._names.items()}
                return
        self.refusal = refusal

    def _clashes(self, name: str) -> bool:
        """A store of files cannot have both "a" and "a/b", and takes that for its own error."""
        others = self._names.values()
        return any(name.startswith(f"{one}/") or one.startswith(f"{name}/") for one in others)

    def _experiment_id(self, name: str | None) -> Any:
        try:
            return self._find_or_create_experiment(name)
        except self._mlflow.exceptions.MlflowException:  # Another fit has just created it.
            return self._find_or_create_experiment(name)

    def _find_or_create_experiment(self, name: str | None) -> Any:
        if name is not None:
            found = self._client.get_experiment_by_name(name)
            return found.experiment_id if found else self._client.create_experiment(name)
        if self._uri not in (None, self._mlflow.get_tracking_uri()):
            return "0"  # The default one. `set_experiment` speaks of another store.
        # No public function tells what `set_experiment` or the environment has chosen.
        return self._mlflow.tracking.fluent._get_experiment_id()
