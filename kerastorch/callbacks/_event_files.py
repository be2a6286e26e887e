"""TensorBoard's event files, which can go back to where a backup found them."""

import os
import re
from pathlib import Path
from typing import Any

import torch

from kerastorch._base.files import Location, atomic_write, check_writable, list_folder, remove
from kerastorch._base.random import keeping_random_state
from kerastorch.callbacks._file_logger import Spool

_RUNS = ("train", "validation")


class EventFiles:
    """The files of one fit, in numbered parts: one for each job, or at a URL for each upload.

    TensorBoard's own `purge_step` cannot take events back, since it drops those of every tag from
    one step on, and our tags count epochs, steps or batches.
    """

    def __init__(self, root: Location, run_id: str, place: dict[str, Any] | None = None) -> None:
        """With what `place` has returned, the events that came later are removed."""
        try:
            # An import may draw random numbers, which would change a seeded run.
            with keeping_random_state(torch.device("cpu")):
                from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise ImportError("TensorBoard is missing. Run: pip install tensorboard") from error
        self._new_writer, self._root, self._run_id = SummaryWriter, root, run_id
        self._writers: dict[str, Any] = {}
        self._uploaded: dict[Path, int] = {}  # The bytes of each event file.
        self._part, self._spool = 0, None
        if place is not None:
            self._rewind(place["part"], place["sizes"])
        if isinstance(root, Path):
            self.folder = root
        else:
            check_writable(root / "events")
            self._spool = Spool(root)
            self.folder = self._spool.folder

    def writer(self, run: str) -> Any:
        if run not in self._writers:
            folder, suffix = str(self.folder / run), self._suffix(self._part)
            self._writers[run] = self._new_writer(folder, filename_suffix=suffix)
        return self._writers[run]

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()
        if self._spool is not None:
            self._spool.upload_if_due(self._upload)

    def place(self) -> dict[str, Any]:
        self.flush()
        if self._spool is not None:
            self._spool.upload(self._upload)
            return {"part": self._part, "sizes": {}}
        found = self.folder.glob(f"*/events.*{self._suffix(self._part)}")
        return {"part": self._part, "sizes": {f.parent.name: f.stat().st_size for f in found}}

    def close(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
        if self._spool is not None:
            self._spool.close(self._upload)

    def _suffix(self, part: int) -> str:
        return f".{self._run_id}-{part:06}"

    def _rewind(self, part: int, sizes: dict[str, int]) -> None:
        self._part = part + 1
        for run in _RUNS:
            for path in list_folder(self._root / run):
                found = re.search(rf"\.{re.escape(self._run_id)}-(\d+)$", path.name)
                if not found or int(found[1]) < part:
                    continue
                if int(found[1]) > part or run not in sizes:
                    remove(path)
                elif isinstance(path, Path) and path.stat().st_size > sizes[run]:
                    os.truncate(path, sizes[run])

    def _upload(self) -> None:
        # Raised first, so that a second try does not overwrite what the first has got through.
        suffix, self._part = self._suffix(self._part), self._part + 1
        for local in filter(Path.is_file, sorted(self.folder.rglob("*"))):
            name, done = local.relative_to(self.folder).as_posix(), self._uploaded.get(local, 0)
            is_events = local.name.startswith("events.out.")
            if is_events and local.stat().st_size == done:
                continue
            # Each event is a record that stands by itself, so what is new makes a whole file.
            name = name.rpartition(".")[0] + suffix if is_events else name
            with atomic_write(self._root / name) as temporary, local.open("rb") as file:
                file.seek(done)
                size = temporary.write_bytes(file.read())
            if is_events:
                self._uploaded[local] = done + size
            else:
                local.unlink()
