"""`train_together`: a joblib backend, under which the fits of one search wait for each other."""

import contextvars
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from joblib import Parallel, cpu_count, delayed, parallel_config
from joblib.parallel import ParallelBackendBase, get_active_backend

from kerastorch._base.messages import check_count, warn
from kerastorch._fast.stacked.pool import MAX_WAITING_TASKS, PooledTask, TaskPool, current_task
from kerastorch.exceptions import PerformanceWarning

Work = Callable[[], Any]
_MEMMAP_OPTIONS = ("max_nbytes", "mmap_mode", "temp_folder")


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
    """Runs tasks in this process, in the pool of the task that starts them."""

    uses_threads = supports_sharedmem = supports_return_generator = True

    def __init__(self, nesting_level: int = 0) -> None:
        # It goes to a worker process with each task, so it takes up nothing before `configure`.
        super().__init__(nesting_level=nesting_level)
        self._tasks: list[PooledTask] = []
        self._open_calls: list[int] = []  # The processes that each `Parallel` under way may use.

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # A search asks from inside its `with Parallel()`. Other libraries cut their work into this
        # many parts, which may change their random draws, so they hear the number that they gave.
        if n_jobs is None:
            return 1
        return MAX_WAITING_TASKS if self._open_calls or n_jobs < 0 else n_jobs

    def configure(self, n_jobs: int = 1, parallel: Any = None, **options: Any) -> int:
        if not getattr(parallel, "return_ordered", True):
            return 1  # A result that is wanted as soon as it is there has nobody to wait for.
        self._as_caller = _with_settings_of_this_thread()  # Any thread may submit its later tasks.
        if (task := current_task()) is not None:
            self._pool = task.pool
        self._open_calls.append(self._processes_for(n_jobs, options))
        return MAX_WAITING_TASKS

    def _processes_for(self, n_jobs: int, options: Mapping[str, Any]) -> int:
        return 1

    def terminate(self) -> None:
        # We are not told which call has ended, and another may need this process's memory.
        self._open_calls = sorted(self._open_calls)[:-1]

    def submit(self, func: Callable[[], Any], callback: Any = None) -> SimpleNamespace:
        then = partial(callback, None)  # Before 1.5, it wants an argument that it does not use.
        return SimpleNamespace(get=self._add(func, then))  # Before 1.5, joblib calls `get`.

    apply_async = submit  # Its name before joblib 1.5.

    def _add(self, work: Work, then: Work) -> Work:
        """Return what waits for the result of `work`. `then` lets joblib submit another task."""
        self._tasks.append(task := self._pool.add(partial(self._as_caller, work), then))
        return partial(self._result, task)

    def retrieve_result(self, out: SimpleNamespace, timeout: float | None = None) -> Any:
        return out.get()

    def _result(self, task: PooledTask) -> Any:
        result = self._pool.wait_for(task)
        self._tasks.remove(task)
        return result

    def get_nested_backend(self) -> tuple["_Backend", None]:
        return _Backend(self.nesting_level + 1), None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        tasks, self._tasks = self._tasks, []
        self._pool.cancel(tasks)


class _OutermostBackend(_Backend):
    """Deals the tasks out to `n_jobs` processes, each of which stacks its own."""

    def __init__(self, pool: TaskPool) -> None:
        super().__init__()
        self._pool, self._outside = pool, get_active_backend()[0]
        self._as_caller = _with_settings_of_this_thread()
        self._undealt: list[tuple[Work, Work, list[Any]]] = []  # The list gets the result.

    def _processes_for(self, n_jobs: int, options: Mapping[str, Any]) -> int:
        self._options = {key: options[key] for key in _MEMMAP_OPTIONS if key in options}
        wants_threads = options.get("prefer") == "threads" or options.get("require") == "sharedmem"
        if wants_threads or getattr(self._outside, "uses_threads", False):
            return 1
        # A bagging with n_jobs=-1 has heard MAX_WAITING_TASKS, and asks for one for each fit.
        return int(min(self._outside.effective_n_jobs(n_jobs), cpu_count()))

    def _add(self, work: Work, then: Work) -> Work:
        if (processes := min(self._open_calls, default=1)) == 1:
            return super()._add(work, then)
        result: list[Any] = []
        self._undealt.append((work, then, result))
        return partial(self._result_from_worker, result, processes)

    def _result_from_worker(self, result: list[Any], processes: int) -> Any:
        if not result:
            tasks, self._undealt = self._undealt, []
            # Neighbours are folds of one candidate, so every process gets as much work.
            hands = [tasks[first::processes] for first in range(min(processes, len(tasks)))]
            run = delayed(partial(_run_in_worker, self._pool.memory // processes))
            workers = Parallel(processes, self._outside, batch_size=1, **self._options)
            returned = workers(run([work for work, _, _ in hand]) for hand in hands)
            for hand, (values, refusals) in zip(hands, returned, strict=True):
                self._pool.refusals |= refusals
                for (_, then, own), value in zip(hand, values, strict=True):
                    own.append(value)
                    then()
        return result.pop()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._undealt = []
        super().abort_everything()


def _run_in_worker(memory: int, works: list[Work]) -> tuple[list[Any], dict[str, None]]:
    """Return the results, and why any fits trained alone."""
    pool = TaskPool(memory)
    tasks = [pool.add(work, lambda: None) for work in works]
    try:
        return list(map(pool.wait_for, tasks)), pool.refusals
    finally:
        pool.cancel(tasks)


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

    With `n_jobs`, a search divides its fits between that many worker processes, up to the number
    of CPU cores, and each process stacks its own. As outside the block, the workers get copies of
    the estimator and the data, and print their own warnings.

    Where a stack would be slower, fits train one by one as they do outside the block. A stack needs
    at least four fits in one process, and more if an epoch has few batches. Fits do not stack if a
    callback has a batch hook, as in the tabular estimators, or if one step touches more than 2 MiB
    of weights, optimizer state and activations on a CPU, or 256 MiB on an accelerator.

    A fit also trains alone in these cases, and a `PerformanceWarning` at the end of the block says
    why:

    - It uses an optimizer other than SGD, Adam, AdamW or RMSprop, gradient accumulation or mixed
      precision.
    - Its `model_class` overrides `train_step`, or reads `learning_rate`, `optimizer` or `history`
      during a step.
    - Its module has hooks, a layer that `torch.vmap` does not support such as `nn.LSTM`, or a
      parameter that does not affect the loss.
    - Its `forward` or its loss changes an attribute, branches on a tensor's value, or draws random
      numbers from Python or NumPy.

    Args:
        max_memory: No further fit starts while those in progress hold about this many bytes of
            data, weights and activations. Worker processes share this amount. At most 128 fits are
            in progress at once in each process.

    Returns:
        A context manager, for use in a `with` statement.

    Note:
        Only the outermost `n_jobs` starts processes. Work that asks joblib for threads, such as a
        random forest's, runs one task at a time inside the block. A search's `fit_time` includes
        the time that a fit waits for the others.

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
    backend = _OutermostBackend(pool := TaskPool(max_memory))
    try:
        with parallel_config(backend=backend):
            yield
    finally:
        backend.abort_everything()  # Of a generator of results that was left half read.
    for reason in pool.refusals:
        warn(f"Inside train_together(), some fits trained alone: {reason}", PerformanceWarning)
