"""What is due at the end of which step. All workers get the same answers."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kerastorch._base.every import Every
from kerastorch._data.batch import Batch
from kerastorch._devices.workers import Workers

_POLL_SECONDS = 0.2  # Workers compare clocks about this often, since asking makes each one wait.
_LONGEST_POLL = 32  # In steps, which may become slower at any time.


@dataclass(eq=False)
class Alarm:
    every: Every
    action: Callable[[], None] | None = None
    deadline: float = math.inf

    def wind(self) -> None:
        self.deadline = time.monotonic() + 60 * (self.every.minutes or math.inf)


class Clock:
    def __init__(self, workers: Workers) -> None:
        self.alarms: list[Alarm] = []
        self.back_up: list[Callable[[], None]] = []  # With none, the run cannot pause.
        self.pause_asked = False  # On this worker, and perhaps by a signal.
        self.pausing = False  # Agreed by all.
        self._workers, self._polled, self._next_poll = workers, (0, time.monotonic()), 0

    def add(self, every: Every, action: Callable[[], None] | None = None) -> Alarm:
        self.alarms.append(alarm := Alarm(every, action))
        alarm.wind()
        return alarm

    def _is_watching(self) -> bool:
        return bool(self.back_up) or any(alarm.every.minutes for alarm in self.alarms)

    def steps_until_due(self, step: int) -> int:
        waits = [n - step % n for alarm in self.alarms if (n := alarm.every.steps)]
        if self._workers.count > 1 and self._is_watching():
            waits.append(max(1, self._next_poll - step))
        return min(waits, default=sys.maxsize)

    def until_it_rings(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Cut a stretch of batches short once a time has come, or a pause is asked for."""
        if self._workers.count > 1 or not self._is_watching():
            return batches
        deadline = min((alarm.deadline for alarm in self.alarms), default=math.inf)

        def stretch() -> Iterator[Batch]:
            for batch in batches:
                yield batch
                if self.pause_asked or time.monotonic() >= deadline:
                    return

        return stretch()

    def due(self, step: int | None, epoch: int | None) -> list[Alarm]:
        """Return the alarms for the end of a step, of an epoch or of both. Each counts from 1."""
        now = time.monotonic()
        late = [now >= alarm.deadline for alarm in self.alarms]
        if self._workers.count > 1 and step is not None and self._is_watching():
            pace = (step - self._polled[0]) / max(now - self._polled[1], 1e-9)
            stride = min(int(pace * _POLL_SECONDS), _LONGEST_POLL) if self._next_poll else 1
            (late, stride), self._polled = self._workers.from_rank_zero((late, stride)), (step, now)
            self._next_poll = step + stride
        return [
            alarm
            for alarm, is_late in zip(self.alarms, late, strict=True)
            if (step and (is_late or step % (alarm.every.steps or math.inf) == 0))
            or (epoch and epoch % (alarm.every.epochs or math.inf) == 0)
        ]

    def pauses(self) -> bool:
        self.pausing = self.pausing or (bool(self.back_up) and self._workers.any(self.pause_asked))
        return self.pausing
