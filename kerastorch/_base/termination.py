"""Putting SIGTERM off until the work in hand is safe."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any


@contextmanager
def putting_off_sigterm(
    notify: Callable[[], None], loaders: Sequence[Any] = ()
) -> Iterator[list[int]]:
    """Call `notify` at a SIGTERM, and let the signal take its usual course after the block.

    It gives a list that is empty until then. The processes that `loaders` start live through it.
    """
    received: list[int] = []
    usual = signal.getsignal(signal.SIGTERM)
    # Only the main thread may set a handler, and one from outside Python could not be put back.
    if threading.current_thread() is not threading.main_thread() or usual in (None, signal.SIG_IGN):
        yield received
        return
    process = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() != process:  # A forked child has inherited this handler.
            signal.signal(number, usual)
            signal.raise_signal(number)
            return
        received.append(number)
        notify()

    signal.signal(signal.SIGTERM, handle)
    try:
        with _shielding([one for one in dict.fromkeys(loaders) if one.num_workers]):
            yield received
    finally:
        if signal.getsignal(signal.SIGTERM) is handle:  # Else a callback has set its own since.
            signal.signal(signal.SIGTERM, usual)
        if received:
            with suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()
            signal.raise_signal(signal.SIGTERM)


@cache
def _shields(process: int) -> Any:
    """Count the blocks under way, where loader processes can see it. They may outlast a fit."""
    return multiprocessing.RawValue("i", 0)


@dataclass
class _Shielded:
    """A `worker_init_fn`. A loader process that died would take the unfinished step with it."""

    shields: Any
    own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        signal.signal(signal.SIGTERM, self._handle)
        if self.own is not None:
            self.own(worker)

    def _handle(self, number: int, frame: Any) -> None:
        if not self.shields.value:
            os._exit(0)  # As torch's own handler does when the loader ends its processes.


@contextmanager
def _shielding(loaders: list[Any]) -> Iterator[None]:
    if not loaders:
        yield
        return
    shields, own = _shields(os.getpid()), [loader.worker_init_fn for loader in loaders]
    for loader in loaders:
        loader.worker_init_fn = _Shielded(shields, loader.worker_init_fn)
    shields.value += 1
    try:
        yield
    finally:
        shields.value -= 1
        for loader, function in zip(loaders, own, strict=True):
            loader.worker_init_fn = function
