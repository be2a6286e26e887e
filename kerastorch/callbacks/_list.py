"""Calling a run's callbacks: only the hooks that they override, with logs read only on demand."""

import weakref
from collections import UserDict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from kerastorch._tree import describe
from kerastorch.callbacks._base import HOOKS, Callback

if TYPE_CHECKING:
    from kerastorch._model import Model
    from kerastorch._steps.scoreboard import Scoreboard

_OTHER_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}


def overrides(callback: Callback, hook: str) -> bool:
    if hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook):
        return True
    return hook in _OTHER_NAMES and overrides(callback, _OTHER_NAMES[hook])


def _has_work(callback: Callback, hook: str) -> bool:
    """A batch hook slows every step, so one that would do nothing is left out."""
    is_ours = getattr(getattr(callback, hook), "__module__", None) == callback._is_idle.__module__
    return overrides(callback, hook) and not (is_ours and callback._is_idle(hook))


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

    def __init__(self, scoreboard: "Scoreboard") -> None:
        self._scoreboard = scoreboard

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._scoreboard.own_results()

    def __getitem__(self, key: str) -> Any:
        # The loss alone is cheap, while a metric such as AUC is not.
        if key == "loss" and "data" not in vars(self):
            return self._scoreboard.means()[key]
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
    def __init__(self, callbacks: Iterable[Callback], model: "Model", params: Any) -> None:
        self.callbacks = sorted(callbacks, key=lambda one: one._runs_last - one._runs_first)
        for callback in self.callbacks:
            callback.set_params(params)
            callback.set_model(model)
        self.hooks: dict[str, list[Callable[..., Any]]] = {
            hook: [getattr(one, hook) for one in self.callbacks if _has_work(one, hook)]
            for hook in HOOKS
        }

    def call(self, hook: str, *arguments: Any) -> None:
        for function in self.hooks[hook]:
            function(*arguments)

    def end_batch(self, hook: str, index: int, scoreboard: "Scoreboard", several: bool) -> None:
        # Joining the workers' values needs all of them, so it cannot wait for one to ask.
        logs = scoreboard.results() if several else BatchLogs(scoreboard)
        self.call(hook, index, logs)
        if isinstance(logs, BatchLogs):
            reference = weakref.ref(logs)
            del logs
            if (kept := reference()) is not None:
                len(kept)  # A callback has stored them. Read later, they would show a later batch.

    def release(self) -> None:
        for callback in self.callbacks:
            callback._release()
