"""The moments at which the host would stand still until the device has caught up."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


@dataclass(slots=True, eq=False)
class Waits:
    """Each entry names an operation and the line, outside torch, that led to it."""

    reads: list[str] = field(default_factory=list)  # Values copied to the host.
    shapes: list[str] = field(default_factory=list)  # Results whose shape depends on values.
    synchronizations: list[str] = field(default_factory=list)
    uploads: list[str] = field(default_factory=list)  # Blocking copies to the device.

    @property
    def for_results(self) -> list[str]:
        """Every wait but the uploads, which a device with no pinned memory cannot avoid."""
        return self.reads + self.shapes + self.synchronizations


_counting: list[Waits] = []
_failures: list[str] = []
_at_next_wait: list[Callable[[], object]] = []


@contextmanager
def count_waits() -> Iterator[Waits]:
    """Record the waits of every thread, since backward passes run in one of their own."""
    waits = Waits()
    _counting.append(waits)
    try:
        yield waits
    finally:
        _counting.remove(waits)


def at_next_wait(finish: Callable[[], object]) -> None:
    _at_next_wait.append(finish)


def fail_later(message: str) -> None:
    """Raise at the next wait. In a backward pass, an error from Python would abort the process."""
    _failures[:] = [message]


def wait(kind: str, operation: str) -> None:
    """Finish the queued work, and record why under the field `kind` of `Waits`."""
    while _at_next_wait:
        _at_next_wait.pop(0)()
    if _failures:
        raise RuntimeError(_failures.pop())
    for waits in _counting:
        getattr(waits, kind).append(f"{operation} at {_caller()}")


def _caller() -> str:
    frame = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_CALLERS) or Path(file).name.startswith("test_"):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "a backward pass"
