"""Training and eval mode, and the lock that threads need because a module has only one mode."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from kerastorch._base.layers import parts_of
from kerastorch._devices.turns import ANY_TIME

T = TypeVar("T")
_TRAIN, _SETATTR = nn.Module.train, nn.Module.__setattr__
_RECURRENT_FORWARDS = (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)


def switch(module: nn.Module, training: bool) -> partial[None]:
    """Do `module.train(training)`, and return a function that gives each part its mode back."""
    parts = parts_of(module)
    before = [(part.__dict__, part.training) for part in parts]
    for part in parts:
        kind = type(part)
        if kind.train is not _TRAIN or kind.__setattr__ is not _SETATTR or "train" in part.__dict__:
            module.train(training)
            return partial(_put_back, before, parts)
    for attributes, _ in before:  # That is all that `train` would do, in ten times the time.
        attributes["training"] = training
    return partial(_put_flags_back, before)


def _put_flags_back(before: list[tuple[dict[str, Any], bool]]) -> None:
    for attributes, mode in before:
        attributes["training"] = mode


def _put_back(before: list[tuple[dict[str, Any], bool]], parts: list[nn.Module]) -> None:
    parts[0].train(before[0][1])
    for part, (_, mode) in zip(parts, before, strict=True):
        if part.training != mode:
            part.training = mode


def keep_training(module: nn.Module, frozen: set[str], wake_all: bool = False) -> None:
    """Undo an `eval()` of the whole module, and a `train()` of its frozen parts."""
    if wake_all or not (module.training or any(part.training for part in module.modules())):
        module.train()
    for name, part in module.named_modules() if frozen else ():
        if name in frozen:
            part.training = False


def keep_evaluating(module: nn.Module) -> None:
    """Undo a `train()` of the whole module."""
    if module.training and all(part.training for part in module.modules()):
        module.eval()


def with_cudnn_backward(layers: list[nn.RNNBase], step: Callable[[Any], T], batch: Any) -> T:
    """Run a training step, although cuDNN has no backward pass for a layer in eval mode."""
    with ExitStack() as hooks, ExitStack() as undo:

        def before(layer: nn.RNNBase, inputs: Any) -> None:
            if type(layer).forward in _RECURRENT_FORWARDS:
                undo.callback(vars(layer).update, training=layer.training, dropout=layer.dropout)
                vars(layer).update(training=True, dropout=layer.dropout * layer.training)
            else:  # A subclass may do more in training mode, so it gets torch's slower kernels.
                cudnn = torch.backends.cudnn
                undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False

        for layer in layers:
            if not layer.training:
                hooks.enter_context(layer.register_forward_pre_hook(before))
                after = layer.register_forward_hook(lambda *_: undo.close(), prepend=True)
                hooks.enter_context(after)
        return step(batch)


class ModuleLock:
    """Any number of threads may run a module in eval mode, or one may change it.

    A training step is one change, so a prediction waits for a step but never for a callback.
    """

    _by_part: ClassVar["weakref.WeakValueDictionary[int, ModuleLock]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self.turn = ANY_TIME  # On the device. A reader takes it batch by batch.
        self._queue = threading.RLock()  # Held by a reader that waits, to go before the next step.
        self._room = threading.RLock()
        self._guard = threading.RLock()  # Of the readers and their modes.
        self._left = threading.Condition(self._guard)
        self._readers: dict[int, list[nn.Module]] = {}  # By thread, innermost call last.
        self._put_back: dict[int, partial[None]] = {}  # By module.
        self._resting: set[tuple[int, int]] = set()  # Readers in callbacks, with their depths.
        self._writer: int | None = None
        self._is_awaited = False
        self._sharers = weakref.WeakSet([self])  # All that have this very state.

    @classmethod
    def of(cls, module: nn.Module) -> "ModuleLock":
        """Models that share a layer share one lock."""
        parts = list(map(id, module.modules()))
        lock, *others = dict.fromkeys(filter(None, map(cls._by_part.get, parts))) or [cls()]
        for other in others:  # As for an ensemble of two models' modules.
            if other not in lock._sharers:
                other.exclusive(lock.exclusive, lock._absorb, other)
        cls._by_part.update(dict.fromkeys(parts, lock))
        return lock

    def _absorb(self, other: "ModuleLock") -> None:
        for one in list(other._sharers):
            one.__dict__ = self.__dict__
            self._sharers.add(one)

    def exclusive(self, function: Callable[..., T], *arguments: Any, reads: bool = False) -> T:
        """Call `function` while no other thread runs the module.

        One that only `reads` does not wait for the callbacks of readers, which may wait for it.
        """
        thread = threading.get_ident()
        if thread == self._writer:
            return function(*arguments)
        if self.turn.depth:  # As in a step of another model.
            return self.turn.aside(lambda: self.exclusive(function, *arguments, reads=reads))
        if thread in self._readers:  # As in a callback of `evaluate`. It would wait for itself.
            module = self.leave_eval()
            try:
                return self.exclusive(function, *arguments, reads=reads)
            finally:
                self.enter_eval(module)
        with self._queue:
            pass
        with self._room:  # Only `with` statements, so that Ctrl-C cannot leave a lock held.
            if self._readers:
                with self._left:
                    self._is_awaited = True
                    self._left.wait_for(self._all_rest if reads else lambda: not self._readers)
                    self._is_awaited = False
                    if self._readers:  # They need the guard in order to go on.
                        with self.turn:
                            return function(*arguments)
            try:
                self._writer = thread
                if self.turn is ANY_TIME:
                    return function(*arguments)
                with self.turn:
                    return function(*arguments)
            finally:
                if self._writer == thread:  # After `_absorb`, it may be another's turn already.
                    self._writer = None

    def _all_rest(self) -> bool:
        return self._resting.issuperset((one, len(calls)) for one, calls in self._readers.items())

    def resting(self, callback: Callable[..., object], *arguments: Any) -> None:
        """Call a reader's callback, during which other threads may read the module."""
        thread = threading.get_ident()
        mark = thread, len(self._readers.get(thread, ()))
        try:
            with self._left:
                self._resting.add(mark)
                self._left.notify_all()
            callback(*arguments)
        finally:
            with self._guard:
                self._resting.discard(mark)

    def modes_to_put_back(self) -> dict[int, bool]:
        """Return the modes that readers have replaced, by the id of each layer's `vars`."""
        switches = reversed(list(self._put_back.values()))
        return {id(attributes): mode for one in switches for attributes, mode in one.args[0]}

    def enter_eval(self, module: nn.Module) -> None:
        """Hold `module` in eval mode, and unchanged, until `leave_eval`."""
        thread = threading.get_ident()
        if thread == self._writer or thread in self._readers:
            return self._join(thread, module)
        if self.turn.depth:
            return self.turn.aside(partial(self.enter_eval, module))
        with self._queue, self._room:
            self._join(thread, module)

    def _join(self, thread: int, module: nn.Module) -> None:
        with self._guard:
            if id(module) not in self._put_back:
                self._put_back[id(module)] = switch(module, False)
            self._readers.setdefault(thread, []).append(module)

    def leave_eval(self) -> nn.Module:
        """The last reader to leave puts the modes back."""
        thread = threading.get_ident()
        with self._guard:
            entered = self._readers[thread]
            module = entered.pop()
            try:
                while self._put_back and not entered and len(self._readers) == 1:
                    self._put_back.popitem()[1]()
            finally:
                if not entered:
                    del self._readers[thread]
                    if self._is_awaited:
                        self._left.notify_all()
        return module
