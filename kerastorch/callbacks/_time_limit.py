"""Pausing before a scheduler's time runs out."""

import time
from typing import Any

from kerastorch._base.every import Every
from kerastorch._base.messages import check_number
from kerastorch.callbacks._base import Callback


class TimeLimit(Callback):
    """Pause the run once so much time has passed since this object was made.

    The step under way ends, `BackupAndRestore` writes a backup, and `fit` returns with
    `history.paused` true. The same script then goes on from there. Leave a margin for one step,
    one validation and one backup.

    Example:
        >>> TimeLimit(hours=3, minutes=50).limit
        13800
    """

    changes_logs_or_data = False
    hook_order = 2  # By then BackupAndRestore has begun.

    def __init__(self, *, hours: float = 0, minutes: float = 0, seconds: float = 0) -> None:
        for name, value in {"hours": hours, "minutes": minutes, "seconds": seconds}.items():
            check_number(name, value)
        self.limit = 3600 * hours + 60 * minutes + seconds
        if not self.limit:
            raise ValueError("TimeLimit needs a time above 0, such as TimeLimit(hours=3.9).")
        self._made = time.time()  # A worker in another process has to read it too.

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.fit_state.can_pause:
            raise ValueError(
                "TimeLimit pauses the run, which needs a backup to go on from. Add "
                "BackupAndRestore('backup') to the callbacks."
            )
        left = max(self._made + self.limit - time.time(), 1e-9)
        self.fit_state.call_every(Every(minutes=left / 60), self.fit_state.pause)
