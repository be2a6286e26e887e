"""`train_together`: a joblib backend, under which the fits of one search wait for each other."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from joblib import parallel_config
from joblib.parallel import ParallelBackendBase

from kerastorch._base.messages import check_count, warn
from kerastorch._fast.stacked.pool import MAX_WAITING_TASKS, PooledTask, TaskPool, current_task
from kerastorch.exceptions import PerformanceWarning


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

    def __init__(self, pool: TaskPool, nesting_level: int = 0) -> None:
        super().__init__(nesting_level=nesting_level)
        self._pool = pool
        self._tasks: list[PooledTask] = []
        self._open_calls = 0  # Of `Parallel`, between `configure` and `terminate`.
        self._as_caller = _with_settings_of_this_thread()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # A search asks from inside its `with Parallel()`. Other libraries cut their work into this
        # many parts, which may change their random draws, so they hear the number that they gave.
        if n_jobs is None:
            return 1
        return MAX_WAITING_TASKS if self._open_calls or n_jobs < 0 else n_jobs

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        self._as_caller = _with_settings_of_this_thread()  # Any thread may submit its later tasks.
        if not getattr(parallel, "return_ordered", True):
            return 1  # A result that is wanted as soon as it is there has nobody to wait for.
        self._open_calls += 1
        return MAX_WAITING_TASKS

    def terminate(self) -> None:
        self._open_calls = max(self._open_calls - 1, 0)

    def submit(self, func: Callable[[], Any], callback: Any = None) -> SimpleNamespace:
        then = partial(callback, None)  # Before 1.5, it wants an argument that it does not use.
        self._tasks.append(task := self._pool.add(partial(self._as_caller, func), then))
        return SimpleNamespace(get=partial(self._result, task))  # Before 1.5, joblib calls this.

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result(self, out: SimpleNamespace, timeout: float | None = None) -> Any:
        return out.get()

    def _result(self, task: PooledTask) -> Any:
        result = self._pool.wait_for(task)
        self._tasks.remove(task)
        return result

    def get_nested_backend(self) -> tuple["_Backend", None]:
        return _Backend(self._pool, self.nesting_level + 1), None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        tasks, self._tasks = self._tasks, []
        self._pool.cancel(tasks)


@contextmanager
def train_together(*, max_memory: int = 2**30) -> Iterator[None]:
    """Speed up a search or a cross-validation by training its fits as one batched network.

    With small networks, most of the time of a fit is overhead. Inside this context manager, the
    fits that scikit-learn starts are stacked and take their steps together. It works with whatever
    runs its fits through joblib: the searches, `cross_val_score`, `cross_validate`, bagging with
    `n_jobs=-1`, and these nested in each other. It needs no compiler.

    Each fit gives the same result as it would alone, up to rounding, except that dropout draws
    different masks. Each keeps its own history, callbacks, early stopping and errors, and ends as
    an ordinary fitted estimator.

    Fits share a stack even if they differ in their data, initial weights, learning rate, weight
    decay, betas, clipping limits, schedule, epochs or callbacks. Fits that differ in their shapes,
    layer settings, batch size, kind of optimizer, loss or metrics go in separate stacks.

    In these cases a fit trains alone, and a `PerformanceWarning` at the end of the block says why:

    - It uses an optimizer other than SGD, Adam, AdamW or RMSprop, gradient accumulation or mixed
      precision.
    - Its `model_class` overrides `train_step`, or reads `learning_rate`, `optimizer` or `history`
      during a step.
    - Its module has hooks, a layer that `torch.vmap` does not support such as `nn.LSTM`, or a
      parameter that does not affect the loss.
    - Its `forward` or its loss changes an attribute, branches on a tensor's value, or draws random
      numbers from Python or NumPy.
    - One step touches more than 8 MiB of weights, optimizer state and activations on a CPU, or 256
      MiB on an accelerator. Stacking would not make it faster.

    Args:
        max_memory: No further fit starts while those in progress hold about this many bytes of
            data, weights and activations. At most 128 fits are in progress at once.

    Returns:
        A context manager, for use in a `with` statement.

    Note:
        Inside the block, `n_jobs` starts no worker processes, even for other libraries' estimators.
        A search's `fit_time` includes the time that a fit waits for the others. A callback with a
        batch hook makes its fit wait at every batch, which loses most of the gain.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from sklearn.model_selection import cross_val_score
        >>> from kerastorch.sklearn import TorchClassifier, train_together
        >>> with train_together():
        ...     scores = cross_val_score(TorchClassifier(epochs=5), *load_iris(return_X_y=True))
        >>> len(scores)
        5
    """
    check_count("max_memory", max_memory)
    if current_task() is not None:  # An outer block is gathering these fits already.
        yield
        return
    backend = _Backend(pool := TaskPool(max_memory))
    try:
        with parallel_config(backend=backend):
            yield
    finally:
        backend.abort_everything()  # Of a generator of results that was left half read.
    for reason in pool.refusals:
        warn(f"Inside train_together(), some fits trained alone: {reason}", PerformanceWarning)
