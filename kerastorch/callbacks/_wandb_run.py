"""A run of Weights & Biases."""

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from kerastorch.callbacks._history import with_place
from kerastorch.callbacks._logger import Status
from kerastorch.callbacks._outbox import Entry
from kerastorch.callbacks._settings import unlogged

_AXIS = "fit/step"
_RESERVED = dict.fromkeys(("_step", "_runtime", "_timestamp"))
_LAST_STEP = "kerastorch-last-step"


class WandBRun:
    refusal: Exception | None = None

    def __init__(self, run: Any, ends: bool, backed_up_step: int | None) -> None:
        """`ends` is false for a run that the user will end."""
        self._run, self._ends, self.run_id = run, ends, str(run.id)
        self.last_step = self._logged = max(int(run.summary.get(_AXIS, 0)), self._offline_step())
        # A killed run has logged steps after its backup. A paused one may add to its last step.
        self._skips_to = self.last_step - (self.last_step == backed_up_step)
        self._defined, self._delivered = {_AXIS}, 0

    def deliver(self, entries: list[Entry]) -> None:
        for kind, values, step, _ in entries[self._delivered :]:
            if kind == "settings":
                self._run.config.update(unlogged(values, dict(self._run.config), step))
            elif step > self._skips_to:
                row = with_place(values, **{_AXIS: step}, **_RESERVED)
                for key in row.keys() - self._defined:
                    self._defined.add(key)
                    with suppress(Exception):  # It takes a name with a `*` for a bad pattern.
                        self._run.define_metric(key, step_metric=_AXIS)
                self._run.log(row)
                self._logged = step
            self._delivered += 1
        self._delivered = 0

    def finish(self, status: Status) -> None:
        if self._ends:
            folder = self._offline_folder()
            self._run.finish(exit_code=int(status == "failed"))
            if folder is not None and status != "finished":
                (folder / _LAST_STEP).write_text(str(self._logged))

    def _offline_folder(self) -> Path | None:
        return Path(self._run.dir).parent if getattr(self._run, "offline", None) is True else None

    def _offline_step(self) -> int:
        """Offline, each job has a folder, and W&B knows nothing of the earlier ones."""
        folder = self._offline_folder()
        pattern = f"*-{glob.escape(self.run_id)}*/{_LAST_STEP}"
        found = () if folder is None else folder.parent.glob(pattern)
        return max((int(path.read_text() or 0) for path in found), default=0)
