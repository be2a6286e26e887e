"""Pausing before a scheduler's time runs out."""

import time
from typing import Any

from kerastorch._base.every import Every
from kerastorch._base.messages import check_number
from kerastorch.callbacks._base import Callback


class TimeLimit(Callback):
    """Pause the run before a job's time runs out, so that the next job can continue it.

    The time is counted from when this object is created, so create it at the top of the script. It
    needs a `BackupAndRestore` among the callbacks. When the time is up, the current step finishes,
    a backup is written, and `fit` returns with `history.paused` set to `True`. `on_train_end` is
    not called, so `EarlyStopping` does not restore the best weights yet. End the script there, and
    run it again to continue.

    Leave a margin for one step, one validation and one backup. With several workers, the limit may
    be noticed up to 32 steps late.

    Args:
        hours: The hours allowed. The three arguments are added together.
        minutes: The minutes allowed.
        seconds: The seconds allowed.

    Attributes:
        limit: The total time allowed, in seconds.

    Example:
        >>> import tempfile, torch, kerastorch as kt
        >>> from kerastorch.callbacks import TimeLimit
        >>> limit = TimeLimit(seconds=0.001)  # For a four-hour job: TimeLimit(hours=3.9)
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     backup = kt.callbacks.BackupAndRestore(folder)
        ...     history = model.fit(x, y, epochs=100, callbacks=[backup, limit], verbose=0)
        >>> history.paused
        True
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
