"""Where a fit's `BackupAndRestore` writes, so that no fit resumes another's run.

A search fits clones of one estimator, and `warm_start` fits one several times. Each such fit gets a
subfolder, named after all that decides its result. So it finds its backup when the script runs
again, and finds no other.
"""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import joblib
import numpy as np
import torch
from torch.nn.parameter import is_lazy

from kerastorch._base.files import Location, as_path, atomic_write, remove
from kerastorch._saving.backups import backup_files
from kerastorch.callbacks import BackupAndRestore, Callback, TimeLimit
from kerastorch.sklearn._inputs import DatasetRows
from kerastorch.sklearn._options import arguments_of, callbacks_for_fit, named_callbacks

_RECORD = "kerastorch-fit.json"
# The next job may have another machine and another time limit, and is still the same fit.
_OF_THE_JOB = ("device", "verbose", "jit_compile", "callbacks", "check_module")
_SAMPLES = 32  # Those that are read from a dataset.


class FitBackups:
    """The folders of one fit's backups, with a record of what its rerun has to repeat.

    That is the seed, which chooses the validation rows, and the name that `{fit}` stands for.
    """

    def __init__(self, params: Mapping[str, Any], data: Any, is_one_of_many: bool) -> None:
        self.folders: dict[str, Location] = {}  # By the callback's name.
        self._kept: list[Location] = []  # The user's folders, which stay even when empty.
        if not any(isinstance(one, BackupAndRestore) for one in named_callbacks(params).values()):
            return
        callbacks = callbacks_for_fit(params, "{fit}")
        for name, callback in callbacks.items():
            if not isinstance(callback, BackupAndRestore):
                continue
            folder = as_path(callback.backup_dir)
            self._kept += [folder] if folder.exists() else []
            if "{fit}" in str(folder):
                folder = as_path(str(folder).replace("{fit}", _digest(params, callbacks, data)))
            elif is_one_of_many and not (callback.delete_checkpoint and _is_unclaimed(folder)):
                folder = folder / _digest(params, callbacks, data)
            self.folders[name] = folder

    def recorded(self) -> tuple[int, str] | None:
        """Return the seed and the name of the fit that is to be resumed, if there is one."""
        for folder in filter(_has_backup, self.folders.values()):
            with suppress(FileNotFoundError):
                record = json.loads((folder / _RECORD).read_text("utf-8"))
                return int(record["seed"]), str(record["name"])
        return None

    @contextmanager
    def in_use(self, seed: int, name: str) -> Iterator[None]:
        """Keep the record beside each backup, for as long as there is one."""
        for folder in self.folders.values():
            if not _has_backup(folder):
                with atomic_write(folder / _RECORD) as temporary:
                    temporary.write_text(json.dumps({"seed": seed, "name": name}), "utf-8")
        try:
            yield
        finally:
            for folder in self.folders.values():
                if _has_backup(folder):
                    continue
                remove(folder / _RECORD)
                if folder not in self._kept:
                    with suppress(OSError):  # Other files are in it.
                        folder.rmdir()


def _has_backup(folder: Location) -> bool:
    return any(path.exists() for path in backup_files(folder))


def _is_unclaimed(folder: Location) -> bool:
    """Say whether a backup is of an earlier release, which had no subfolders and no record."""
    return _has_backup(folder) and not (folder / _RECORD).exists()


def _digest(params: Mapping[str, Any], callbacks: Mapping[str, Any], data: Any) -> str:
    settings = {k: v for k, v in params.items() if k.partition("__")[0] not in _OF_THE_JOB}
    others = [v for v in callbacks.values() if not isinstance(v, BackupAndRestore | TimeLimit)]
    return str(joblib.hash(_as_data([settings, others, data], {}))[:16])


def _as_data(value: Any, seen: dict[int, Any]) -> Any:
    """Describe a value by strings, lists and arrays, which are the same in every process."""
    if isinstance(value, torch.Tensor):
        value = None if is_lazy(value) else value.detach().cpu().to_dense()
        value = value.float() if getattr(value, "dtype", None) == torch.bfloat16 else value
        value = None if value is None else value.numpy(force=True)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return np.asarray(value)  # A worker is sent a large one as a memmap.
    if id(value) in seen:
        return seen[id(value)][0]
    if (parts := _parts(value)) is None:
        return re.sub(r" at 0x\w+", "", repr(value))
    if not isinstance(value, tuple):  # Whether equal tuples are one object is up to Python.
        seen[id(value)] = len(seen), value  # Held, so that no later object gets its id.
    return [_as_data(part, seen) for part in parts]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple | np.ndarray):
        return list(np.ravel(value) if isinstance(value, np.ndarray) else value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, DatasetRows):
        return [len(value), *_steady_samples(value)]
    if isinstance(value, np.random.RandomState):
        return [value.get_state()]
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        fixed = [one for one in cells if not isinstance(one, list | dict | set)]  # Not its notes.
        return [value.__qualname__, _lambda_source(value), value.__defaults__, fixed]
    if isinstance(value, type) or inspect.isroutine(value) or inspect.ismodule(value):
        return [getattr(value, "__qualname__", value.__name__)]
    if not hasattr(value, "__dict__"):
        return None
    state = vars(value)
    if isinstance(value, Callback):  # It may have a clock or a count beside its arguments.
        state = {name: state.get(name) for name in arguments_of(type(value))}
    elif isinstance(value, torch.nn.Module):  # A hook's key counts the hooks of the process.
        state = {name: one for name, one in state.items() if "_hooks" not in name}
    return [type(value).__name__, sorted(state.items(), key=lambda item: item[0])]


def _lambda_source(function: Any) -> str:
    with suppress(OSError):
        return inspect.getsource(function).strip() if function.__name__ == "<lambda>" else ""
    return ""


def _steady_samples(rows: DatasetRows) -> list[str]:
    """Return digests of some samples, without those that a random augmentation changes."""
    chosen = rows.take(np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).astype(np.int64)))
    first, second = (
        [joblib.hash(_as_data(one, {})) for one in chosen.inputs(len(chosen))] for _ in range(2)
    )
    return first if first == second else []
