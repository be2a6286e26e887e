"""Talking to a tracker on a thread of its own, so that training never waits for a server."""

import contextvars
import random
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Protocol, TypeVar

from kerastorch.callbacks._logger import Status

T = TypeVar("T")
_MOST_WAITING, _MOST_AT_ONCE = 100_000, 1_000  # Entries. Past the first, the oldest are dropped.
_PAUSE, _PAUSE_AFTER_ERROR = 0.25, 2.0  # Seconds in which the next entries gather.
# These draw the pauses between their retries from Python's global generator. On our thread that
# would change the training's numbers, and no state can be put back while training draws too.
_DRAWING_MODULES = (
    "urllib3.util.retry",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.telemetry.client",
)


class Entry(NamedTuple):
    kind: str  # "settings" or "values".
    values: dict[str, Any]
    step: int
    time: float


class RemoteRun(Protocol):
    """A run of a tracker. Its methods may take any time."""

    run_id: str
    last_step: int  # As of its opening.
    refusal: Exception | None  # Why something was left out that no retry would get through.

    def deliver(self, entries: list[Entry]) -> None:
        """Log the entries. After an error it gets them again, and must log none twice."""

    def finish(self, status: Status) -> None: ...


def _give_retries_a_generator() -> None:
    for module in filter(None, map(sys.modules.get, _DRAWING_MODULES)):
        if vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()


def _in_background(function: Callable[[], T]) -> "Future[T]":
    """An executor's threads are joined at exit, where one that hangs would hold the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    _give_retries_a_generator()
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(run,), name="kerastorch-log", daemon=True).start()
    return future


def open_within(seconds: float, function: Callable[[], T]) -> T:
    future = _in_background(function)
    if not wait([future], seconds).done:
        raise TimeoutError(
            f"The tracker did not open a run within {seconds:g} seconds. Check its address and "
            "that it is up, or pass a longer timeout."
        )
    return future.result()


class Outbox:
    """Delivers entries in order, and keeps them while the tracker is down."""

    def __init__(self, run: RemoteRun, waiting: list[Entry]) -> None:
        self.run = run
        self.error: Exception | None = None  # The latest.
        self._queue, self._sending = deque(waiting, _MOST_WAITING), list[Entry]()
        self._changed = threading.Condition()
        self._status: Status | None = None  # Set when the fit has ended.
        self._is_abandoned = False
        self._done = _in_background(self._work)

    def put(self, entry: Entry) -> None:
        with self._changed:
            if not self._queue:
                self._changed.notify()
            self._queue.append(entry)

    def waiting(self) -> list[Entry]:
        with self._changed:
            return [*self._sending, *self._queue]

    def close(self, status: Status, seconds: float) -> None:
        """Wait so long for the rest to arrive, and raise if it does not."""
        with self._changed:
            self._status = status
            self._changed.notify()
        try:
            if not wait([self._done], seconds).done:
                raise TimeoutError(
                    f"it still lacks {len(self.waiting())} logs, {seconds:g} seconds after the fit"
                )
        finally:
            self._is_abandoned = True
        self._done.result()

    def _work(self) -> None:
        while not self._is_abandoned:
            with self._changed:
                self._changed.wait_for(lambda: self._sending or self._queue or self._status)
                while self._queue and len(self._sending) < _MOST_AT_ONCE:
                    self._sending.append(self._queue.popleft())
                status = self._status
            if status and not self._sending:
                return self.run.finish(status)
            pause = self._deliver(is_last_try=status is not None)
            with self._changed:
                self._changed.wait_for(lambda: self._status, pause)

    def _deliver(self, is_last_try: bool) -> float:
        try:
            _give_retries_a_generator()  # A store's module is imported when it is first used.
            self.run.deliver(self._sending)
        except Exception as error:
            self.error = error
            if is_last_try:
                raise
            return _PAUSE_AFTER_ERROR
        is_behind, self._sending = len(self._sending) == _MOST_AT_ONCE, []
        return 0 if is_behind else _PAUSE
