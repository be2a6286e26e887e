"""Calling a run's callbacks: only the hooks that they override, with logs read only on demand."""

import weakref
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from kerastorch._base.tree import describe
from kerastorch._data.batch import Batch
from kerastorch._engine.learner import Learner
from kerastorch._engine.tracker import Tracker
from kerastorch._saving.backups import backup_files, read_run
from kerastorch.callbacks._backup import BackupAndRestore
from kerastorch.callbacks._base import HOOKS, Callback, ModelLike
from kerastorch.callbacks._fit_state import FitState
from kerastorch.callbacks._history import History

_OTHER_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def _has_work(callback: Callback, hook: str) -> bool:
    function = getattr(getattr(callback, hook), "__func__", None)
    if function is getattr(Callback, hook):
        return hook in _OTHER_NAMES and _has_work(callback, _OTHER_NAMES[hook])
    return function not in callback.idle_hooks()


def _may_change(callback: Callback, hooks: tuple[str, ...]) -> bool:
    promised = not vars(type(callback)).get("changes_logs_or_data", True)
    return any(
        hook in vars(callback) or (not promised and _has_work(callback, hook)) for hook in hooks
    )


def _agrees(callback: Callback, state: Any, name: str) -> bool:
    saved = state.get(name) if isinstance(state, dict) else None
    return isinstance(saved, str) and saved == str(getattr(callback, name, None))


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for callback in callbacks:
        if isinstance(callback, type) and issubclass(callback, Callback):
            name = callback.__name__
            raise TypeError(f"callbacks holds the class {name}. Pass an object: {name}().")
        if isinstance(callback, LRScheduler):
            raise TypeError(
                f"callbacks holds torch's {type(callback).__name__}, which is a scheduler. "
                "Pass it to compile(scheduler=...)."
            )
        if not isinstance(callback, Callback):
            raise TypeError(
                f"callbacks holds {describe(callback)}, but takes kerastorch.callbacks.Callback "
                "objects. Subclass it, or wrap a function in LambdaCallback."
            )
    return callbacks


class BatchLogs(UserDict[str, Any]):
    """Running means. Reading them waits for the device, so that happens only if someone does."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._tracker.local_results()

    def __getitem__(self, key: str) -> Any:
        # The loss alone is cheap, while a metric such as AUC is not.
        if key == "loss" and "data" not in vars(self):
            return self._tracker.means()[key]
        return self.data[key]

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def copy(self) -> Any:
        return dict(self.data)

    __copy__ = copy

    def __or__(self, other: Any) -> Any:
        return {**self, **other}

    def __ror__(self, other: Any) -> Any:
        return {**other, **self}

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


class CallbackList:
    history: History

    def __init__(self, given: Any, with_history: bool = False) -> None:
        self.callbacks = as_callbacks(given)
        self._hooks: dict[str, list[Callable[..., Any]]] = {}
        self._before: list[tuple[Callback, FitState | None]] = []
        if with_history:  # Last, so that it holds what the other callbacks add to the logs.
            own = (one for one in self.callbacks if isinstance(one, History))
            self.history = history = next(own, None) or History()
            self.callbacks = [*(one for one in self.callbacks if one is not history), history]
        self.callbacks.sort(key=lambda one: one.hook_order)

    def attach(
        self, model: ModelLike, learner: Learner, epochs: int, steps: int | None, verbose: int
    ) -> None:
        self._model, self._workers = model, learner.strategy_for_call().workers
        for flag in ("stop_evaluating", "stop_predicting"):
            vars(model).pop(flag, None)
        if not self.callbacks:
            return
        params = {"epochs": epochs, "steps": steps, "verbose": verbose}
        state = self._state = FitState(model, learner)
        for callback in self.callbacks:
            self._before.append((callback, vars(callback).get("fit_state")))
            callback.fit_state = state
            callback.set_params(params)
            callback.set_model(model)
        for hook in HOOKS:
            listening = (one for one in self.callbacks if _has_work(one, hook))
            found = [getattr(one, hook) for one in listening]
            is_reader = hook.startswith(("on_test", "on_predict"))
            self._hooks[hook] = [
                partial(learner.lock.resting, f) if is_reader else f for f in found
            ]
        # First of all, so that a second run is refused before it has touched the first one's logs.
        backups = (one for one in self.callbacks if isinstance(one, BackupAndRestore))
        self._hooks["on_train_begin"][:0] = [one._take_lock for one in backups]

    def stops(self, flag: str) -> bool:
        """Say whether the model's `stop_evaluating` or `stop_predicting` is set, and clear it."""
        is_set = bool(vars(self._model).pop(flag, False))
        if self._workers.count == 1:
            return is_set
        hook = "on_test_batch" if flag == "stop_evaluating" else "on_predict_batch"
        if self.listens(f"{hook}_begin") or self.listens(f"{hook}_end"):
            return self._workers.any(is_set)
        if is_set:
            raise RuntimeError(f"With several workers, set {flag} in a callback's batch hook.")
        return False

    def saved_run(self) -> Mapping[str, Any] | None:
        """Return the `Run.state_dict()` that this fit would resume from. It changes no file."""
        backups = (one for one in self.callbacks if isinstance(one, BackupAndRestore))
        runs = (read_run(path) for one in backups for path in backup_files(one.backup_dir))
        return next(filter(None, runs), None)

    def release(self) -> None:
        with ExitStack() as stack:  # One that fails must not keep the others open.
            stack.callback(self._take_states_back)
            for callback in reversed(self.callbacks):
                stack.callback(callback.release_resources)

    def _take_states_back(self) -> None:
        vars(self).pop("_state", None)
        for callback, before in reversed(self._before):
            if before is None:
                vars(callback).pop("fit_state", None)
            else:  # This call was made from within another.
                callback.fit_state = before

    def may_change_data(self) -> bool:
        return any(_may_change(one, HOOKS) for one in self.callbacks)

    def has_users_code(self) -> bool:
        return self.may_change_data() or any(
            not type(one).__module__.startswith("kerastorch.") for one in self.callbacks
        )

    def wrap(self, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._hooks = {hook: list(map(wrapper, found)) for hook, found in self._hooks.items()}

    def may_change_logs(self, reader: object) -> bool:
        """Say whether a callback up to `reader` may add to an epoch's logs."""
        if any(_may_change(one, ("on_validation_result",)) for one in self.callbacks):
            return True
        for callback in self.callbacks:
            changes = _may_change(callback, ("on_epoch_end", "on_test_end"))
            if changes or callback is reader:
                return changes
        return False

    def listens(self, hook: str) -> bool:
        return bool(self._hooks.get(hook))

    def call(self, hook: str, *arguments: Any) -> None:
        for function in self._hooks.get(hook, ()):
            function(*arguments)

    def may_read_batch(self, hook: str) -> bool:
        return self.listens(hook) and self.has_users_code()

    def call_on_batch(self, hook: str, index: int, logs: Any, batch: Batch, outputs: Any) -> None:
        """Call a batch-end hook, during which `fit_state` shows the batch."""
        if not self.listens(hook):
            return
        # In `predict`, each worker is shown the outputs of all, and has only its own inputs.
        is_mixed = hook == "on_predict_batch_end" and self._workers.count > 1
        self._state._ended = None if is_mixed else (batch, outputs)
        try:
            self.call(hook, index, logs)
        finally:
            self._state._ended = None

    def end_batch(self, hook: str, index: int, tracker: Tracker, batch: Batch) -> None:
        if not self.listens(hook):
            return
        # Joining the workers' values needs all of them, so it cannot wait for one to ask.
        logs = tracker.results() if tracker.workers.count > 1 else BatchLogs(tracker)
        scored, tracker.scored = tracker.scored, None
        self.call_on_batch(hook, index, logs, batch, scored and scored.y_pred)
        if isinstance(logs, BatchLogs):
            reference = weakref.ref(logs)
            del logs
            if (kept := reference()) is not None:
                len(kept)  # A callback has stored them. Read later, they would show a later batch.
                del kept._tracker

    def state_dict(self) -> Any:
        return [[type(one).__name__, one.state_dict()] for one in self.callbacks]

    def load_state_dict(self, state: Any) -> None:
        """Pair by class and order, but first by file and key: the script may have changed."""
        saved, found = dict(enumerate(state)), {}
        for marks in (("filepath", "monitor"), ("filepath",), ("monitor",), ()):
            for index, callback in enumerate(self.callbacks):
                for place, (name, own) in list(saved.items()):
                    is_free = index not in found and name == type(callback).__name__
                    if is_free and all(_agrees(callback, own, mark) for mark in marks):
                        found[index] = saved.pop(place)[1]
        for index in sorted(found):
            self.callbacks[index].load_state_dict(found[index])
