"""Tasks that take turns, each on a thread of its own, so that their work can be done in bulk.

Only one thread runs at a time, in an order that depends on nothing but the tasks. So results
repeat, and code that is not safe for threads is safe here. The thread that made the `TaskPool`
drives it: it runs each task until that ends or makes a `BulkRequest`, and then has those served.
"""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from kerastorch._base.isolation import open_blocks

MAX_WAITING_TASKS = 128  # Each holds a thread.
_THREAD = threading.local()


class Cancelled(BaseException):
    """Unwinds a task whose result is no longer wanted."""


class BulkRequest(Protocol):
    memory: int  # Bytes that its task holds while it waits.

    def serve(self, requests: Sequence[Any]) -> None:
        """Do the work of all waiting requests, of which this is the first."""


class PooledTask:
    def __init__(self, pool: "TaskPool", work: Callable[[], Any], then: Callable[[], None]) -> None:
        self.pool, self.then = pool, then
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_done = self.is_cancelled = False
        self.watcher: PooledTask | None = None  # A task that waits for this one's result.
        self.thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def _run(self, work: Callable[[], Any]) -> None:
        _THREAD.task = self
        try:
            self.result = work()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._paused.release()

    def resume(self) -> None:
        """Let the task run until it pauses or ends."""
        filters = warnings.filters  # Each task has its own, and they do not end in order.
        self._resumed.release() if self.thread.ident else self.thread.start()
        self._paused.acquire()
        warnings.filters = filters

    def pause(self) -> None:
        """Give way, from the task's own thread."""
        self.check()
        blocks, filters = open_blocks(), warnings.filters
        for block in reversed(blocks):
            block.leave()
        self._paused.release()
        self._resumed.acquire()
        warnings.filters = filters
        for block in blocks:
            block.enter()
        self.check()

    def check(self) -> None:
        if self.is_cancelled:
            raise Cancelled

    def cancel(self) -> None:
        """End the task, and wait until its thread is gone."""
        self.is_cancelled = True
        self._resumed.release()
        if self.thread.ident is not None:
            self.thread.join()
        self.is_done = True

    def request(self, request: BulkRequest) -> None:
        """Return when `request` has been served."""
        self.pool.requests[self] = request
        self.pause()


def current_task() -> PooledTask | None:
    task: PooledTask | None = getattr(_THREAD, "task", None)
    return task


class TaskPool:
    def __init__(self, memory: int) -> None:
        """No further task is started while those that wait hold `memory` bytes."""
        self.memory = memory
        self.requests: dict[PooledTask, BulkRequest] = {}
        self.refusals: dict[str, None] = {}  # Why some work could not be done in bulk.
        self._new: deque[PooledTask] = deque()
        self._ready: deque[PooledTask] = deque()
        self._running: PooledTask | None = None

    def add(self, work: Callable[[], Any], then: Callable[[], None]) -> PooledTask:
        """`then` is called when `work` has returned."""
        self._new.append(task := PooledTask(self, work, then))
        return task

    def wait_for(self, task: PooledTask) -> Any:
        caller = current_task()
        if caller is not None and caller.pool is self and not task.is_done:
            task.watcher = caller
            caller.pause()
        while not task.is_done:
            self._advance()
        error, task.error = task.error, None
        if error is not None:
            raise error
        return task.result

    def cancel(self, tasks: list[PooledTask]) -> None:
        """After Ctrl-C one may still be running, which has to end before another is woken."""
        running = self._running if self._running is not current_task() else None
        for task in tasks:
            task.is_cancelled = True
        with warnings.catch_warnings():
            for task in [*filter(None, [running]), *tasks]:
                task.cancel()
                self.requests.pop(task, None)

    def _advance(self) -> None:
        if self._ready or (self._new and self._has_room()):
            self._resume((self._ready or self._new).popleft())
            return
        requests, self.requests = self.requests, {}
        self._ready.extend(requests)
        served = list(requests.values())
        served[0].serve(served)

    def _has_room(self) -> bool:
        held = sum(request.memory for request in self.requests.values())
        return not self.requests or (len(self.requests) < MAX_WAITING_TASKS and held < self.memory)

    def _resume(self, task: PooledTask) -> None:
        if task.is_done:  # It was cancelled.
            return
        self._running = task
        task.resume()
        self._running = None
        if not task.is_done:
            return
        task.thread.join()
        if isinstance(task.error, KeyboardInterrupt | SystemExit):
            raise task.error
        if task.watcher is not None:
            self._ready.append(task.watcher)
        if task.error is None:
            task.then()
