"""A device with no streams has one queue. On MPS, the process dies if two threads fill it."""

import threading
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


class Turn:
    """What a thread holds while it uses a device. This one lets any number do so at once."""

    depth = 0  # How often this thread has entered it.

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def aside(self, wait: Callable[[], T]) -> T:
        """Call what may wait for a thread that is waiting for its turn."""
        return wait()


class _OneAtATime(Turn, threading.local):
    _lock = threading.Lock()

    def __enter__(self) -> None:
        if not self.depth:
            self._lock.acquire()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            self._lock.release()

    def aside(self, wait: Callable[[], T]) -> T:
        depth, self.depth = self.depth, 0
        self._lock.release()
        try:
            return wait()
        finally:
            self._lock.acquire()
            self.depth = depth


ANY_TIME, _ONE_AT_A_TIME = Turn(), _OneAtATime()


def turn_on(device: torch.device) -> Turn:
    has_streams = device.type == "cpu" or hasattr(torch.get_device_module(device), "stream")
    return ANY_TIME if has_streams and device.type != "mps" else _ONE_AT_A_TIME
