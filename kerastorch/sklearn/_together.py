"""`train_together`: a joblib backend, under which the fits of one search wait for each other."""

import contextvars
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from joblib import parallel_config
from joblib.parallel import ParallelBackendBase, ThreadingBackend

from kerastorch._base.crew import MOST_WAITING, Crew, Task, current_task
from kerastorch._base.messages import check_count, warn


def _with_settings_of_this_thread() -> Callable[[Callable[[], Any]], Any]:
    """Return what runs a task on a new thread under the settings that it would have had here."""
    gradients, device = torch.is_grad_enabled(), torch.get_default_device()
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
    casts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    context = contextvars.copy_context()  # It holds `np.errstate`.

    def run(task: Callable[[], Any]) -> Any:
        if device.type != "cpu":
            torch.set_default_device(device)
        with torch.set_grad_enabled(gradients), ExitStack() as stack:
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            return context.copy().run(task)

    return run


class _Backend(ParallelBackendBase):  # type: ignore[misc]
    uses_threads = supports_sharedmem = supports_return_generator = True

    def __init__(self, crew: Crew, nesting_level: int = 0) -> None:
        super().__init__(nesting_level=nesting_level)
        self._crew = crew
        self._tasks: list[Task] = []
        self._as_caller = _with_settings_of_this_thread()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # joblib itself and the ensembles divide their fits by this. Others would start that many
        # threads, or take a path with other random draws, so they hear what they would outside.
        through, asker = sys._getframe(1).f_code.co_name, sys._getframe(2).f_code.co_name
        if through == "effective_n_jobs" and asker != "_partition_estimators":
            return int(ThreadingBackend().effective_n_jobs(n_jobs))
        return MOST_WAITING

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self._as_caller = _with_settings_of_this_thread()  # Any thread may submit its later tasks.
        # A result that is wanted as soon as it is there has nobody to wait for it. 1 is in turn.
        return MOST_WAITING if getattr(parallel, "return_ordered", True) else 1

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Task:
        self._tasks.append(self._crew.add(partial(self._as_caller, func), callback))
        return self._tasks[-1]

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result(self, out: Task, timeout: float | None = None) -> Any:
        result = self._crew.wait_for(out)
        self._tasks.remove(out)
        return result

    def get_nested_backend(self) -> tuple["_Backend", None]:
        return _Backend(self._crew, self.nesting_level + 1), None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        tasks, self._tasks = self._tasks, []
        self._crew.cancel(tasks)


@contextmanager
def train_together(*, max_memory: int = 2**30) -> Iterator[None]:
    """Train the fits that scikit-learn's tools start inside this block as one batched network.

    Each comes out as it would alone, to rounding. Those that cannot be stacked train alone, and a
    warning at the end of the block says why. Further fits wait while those under way hold about
    `max_memory` bytes of data, weights and activations.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.model_selection import cross_val_score
        >>> from kerastorch.sklearn import TorchClassifier
        >>> with train_together():
        ...     scores = cross_val_score(TorchClassifier(epochs=5), *load_iris(return_X_y=True))
        >>> len(scores)
        5
    """
    check_count("max_memory", max_memory)
    if current_task() is not None:  # An outer block is gathering these fits already.
        yield
        return
    backend = _Backend(crew := Crew(max_memory))
    try:
        with parallel_config(backend=backend):
            yield
    finally:
        backend.abort_everything()  # Of a generator of results that was left half read.
    for complaint in crew.complaints:
        warn(f"Inside train_together(), some fits trained alone: {complaint}")
