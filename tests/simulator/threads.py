"""MPS has one command buffer, and the process dies if two threads write to it at once."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_buffer = threading.RLock()
_watching: list[list[str]] = []


@contextmanager
def count_clashes() -> Iterator[list[str]]:
    """Name each thread that starts a kernel while another is in one."""
    _watching.append(clashes := [])
    try:
        yield clashes
    finally:
        _watching.pop()


def watched(kernel: Callable) -> Callable:
    @functools.wraps(kernel)
    def run(*arguments, **options):
        if not _watching:
            return kernel(*arguments, **options)
        if not _buffer.acquire(blocking=False):
            _watching[-1].append(threading.current_thread().name)
            _buffer.acquire()
        try:
            time.sleep(1e-4)  # Any other thread that may run does so now.
            return kernel(*arguments, **options)
        finally:
            _buffer.release()

    return run
