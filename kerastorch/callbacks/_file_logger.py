"""What the loggers that write files have in common, on a disk or at a URL."""

import json
import shutil
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from kerastorch._base.files import Location, as_path, atomic_write, remove
from kerastorch._base.messages import warn
from kerastorch._base.random import keeping_random_state
from kerastorch.callbacks._backup import BackupAndRestore
from kerastorch.callbacks._logger import Logger
from kerastorch.exceptions import TrackerWarning

_LEAST_SECONDS = 10.0  # Between uploads.


class FileLogger(Logger):
    """A write that fails raises. A resume takes back what was written after the backup."""

    hook_order = 0  # A later callback may read the file.
    _files: Any = None  # What is open.
    _writes_on_opening = True
    _start: Location | None = None  # The `_start_file`, until it is written.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {key: value for key, value in state.items() if key not in ("_files", "_is_open")}

    def _rewinds(self) -> str | None:
        """Name what a rerun has to take back after a kill before the first backup, if anything."""
        raise NotImplementedError

    def _start_file(self) -> Location | None:
        """Say where this logger's first state is kept, which stands in for a backup until then."""
        backups = [one for one in self.fit_state.callbacks if isinstance(one, BackupAndRestore)]
        # A subclass may not pass the end on, and its finished run would then be taken back.
        hears_the_end = getattr(self.on_train_end, "__func__", None) is Logger.on_train_end
        if not (backups and hears_the_end) or (name := self._rewinds()) is None:
            return None
        return as_path(backups[0].backup_dir) / f"kerastorch-log-{zlib.crc32(name.encode())}.json"

    def _open(self) -> None:
        start = None if self._has_begun else self._start_file()
        if start is not None and start.exists():
            self.load_state_dict(json.loads(start.read_text()))
        super()._open()
        self._start = start
        if self._writes_on_opening:
            self._note_start()

    def _note_start(self) -> None:
        """Call it just before the first write. Until then, what the file gains is another run's."""
        if (start := vars(self).pop("_start", None)) is not None:
            with atomic_write(start) as temporary:
                temporary.write_text(json.dumps(self.state_dict()))

    def _after_last_epoch(self) -> None:
        if (start := self._start_file()) is not None:
            remove(start)

    def _log_new_settings(self, is_new: bool) -> None:
        pass

    def _read_step_logs(self) -> Mapping[str, Any]:
        return self.fit_state.read_logs()

    def _try(self, function: Callable[[], None]) -> None:
        if self.model.worker_rank == 0:
            function()


class Spool:
    """A local folder for the logs of a URL, where nothing can be appended, and when to upload."""

    def __init__(self, target: Location) -> None:
        self.folder, self._target = Path(mkdtemp(prefix="kerastorch-log-")), target
        self._began = self._next = time.monotonic()
        self._has_warned = False

    def upload_if_due(self, upload: Callable[[], None]) -> None:
        if (start := time.monotonic()) >= self._next:
            self.upload(upload)
            now = time.monotonic()
            # Uploads take a twentieth of the time at most, and a long run does not make thousands.
            self._next = now + max(_LEAST_SECONDS, 20 * (now - start), (now - self._began) / 100)

    def upload(self, upload: Callable[[], None]) -> bool:
        """Say whether it worked. If not, a later one makes up for it."""
        try:
            with keeping_random_state(torch.device("cpu")):  # Retries draw their pauses.
                upload()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                warn(
                    f"The logs did not reach {self._target} ({type(error).__name__}: {error}). "
                    f"Training is not affected, and until they do they are in {self.folder}.",
                    TrackerWarning,
                )
            return False
        return True

    def close(self, upload: Callable[[], None]) -> None:
        self._has_warned = False
        if self.upload(upload):
            shutil.rmtree(self.folder, ignore_errors=True)
