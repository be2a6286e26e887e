"""Progress: a bar on a terminal or in a notebook, and one line a pass anywhere else."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from kerastorch._base.messages import check_choice

_REFRESH_SECONDS = 0.1
_WIDEST_BAR, _NARROWEST_BAR = 30, 6


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def is_interactive() -> bool:
    """Say whether a person may be there to answer a prompt."""
    return getattr(sys.stdin, "isatty", bool)() or _in_notebook()


def _columns() -> int:
    """A container's terminal may say that it is 0 by 0, on which tqdm would draw nothing."""
    with suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return 80


def _pace(seconds: float) -> str:
    """Return a step's time in ten characters."""
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:3.0f}{unit}/step"
    return f"{seconds:4.{1 if seconds < 99.95 else 0}f}s/step"


def _short(value: float) -> str:
    """Return a number in five characters."""
    texts = (f"{value:5.{digits}f}" for digits in (3, 2, 1, 0) if not 0 < abs(value) < 1e-3)
    return next((text for text in texts if len(text) == 5), f"{value:5.0e}")


def _names(keys: list[str], length: int | None) -> list[str]:
    """Cut the keys to a length. Those that would then look alike stand as their initials."""
    cut = [key[:length] for key in keys]
    names = [
        "".join(word[:1] for word in key.split("_")) if cut.count(one) > 1 and "_" in key else one
        for one, key in zip(cut, keys, strict=True)
    ]
    return [one if names.count(one) == 1 else key for one, key in zip(names, keys, strict=True)]


def _lines(
    title: str, count: str, pace: str, clock: str, logs: Mapping[str, Any]
) -> Iterator[tuple[str, str, int]]:
    """Yield what stands left and right of the bar, and the room between, the fullest form first."""

    def values(length: int | None) -> list[str]:
        names = _names(list(logs), length)
        return [f"{name} {_short(v)}" for name, v in zip(names, logs.values(), strict=True)]

    left, bar = f"{title} {count}", len(" || ") + _NARROWEST_BAR
    yield left, " - ".join([f"{clock} {pace}", *_format(logs)]), bar
    yield left, " ".join([clock, pace, *values(None)]), bar
    for length in (None, 9, 6, 4, 3):
        short = left.removeprefix("Epoch ") if length in (4, 3) else left
        yield short, " ".join([pace, *values(length)]), 1
    for count_shown in range(len(logs) - 1, -1, -1):  # Or the line would end within a number.
        yield short, " ".join([pace, *values(3)[:count_shown], "..."]), 1


def _format(logs: Mapping[str, Any]) -> list[str]:
    def number(key: str, value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        if key == "learning_rate":
            return f"{value:.3g}"
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e6 else f"{value:.4e}"

    return [f"{key}: {number(key, value)}" for key, value in logs.items()]


def _so_far(read: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    """A metric need not be defined on the first rows. A real fault shows at the end of the pass."""
    with warnings.catch_warnings(), suppress(ValueError, ArithmeticError):
        warnings.simplefilter("ignore")
        return read()
    return {}


class Display:
    def __init__(self, verbose: Any, rank: int) -> None:
        check_choice("verbose", verbose, ["auto", 0, 1, 2])
        self.verbose = 1 if verbose == "auto" else int(verbose)
        self._shown = self.verbose > 0 and rank == 0
        is_terminal = self._shown and getattr(sys.stdout, "isatty", bool)()
        self._live = self._shown and self.verbose == 1 and (is_terminal or _in_notebook())
        self._bar: Any = None

    def begin(self, title: str, steps: int | None) -> None:
        self._title, self._steps, self._started = title, steps, time.monotonic()
        # A pass that is over in a moment never pays for a bar.
        self._next_refresh = self._next_read = self._started + _REFRESH_SECONDS
        self._first: tuple[int, float] | None = None  # A resumed pass does not begin at 0.
        self._logs: Mapping[str, Any] = {}
        self._read_cost, self._form, self._bar_width = 0.0, 0, _WIDEST_BAR

    def tick(self, done: int, read: Callable[[], Mapping[str, Any]]) -> None:
        if not self._live:
            return
        now = time.monotonic()
        self._first = first = self._first or (done, now)
        if now < self._next_refresh:
            return
        if now >= self._next_read:
            self._logs, cost = _so_far(read), time.monotonic() - now
            # A metric that is slow to read, such as AUC, is read less often. One slow read tells
            # nothing, since the first may import a library.
            self._next_read, self._read_cost = now + 30 * min(cost, self._read_cost), cost
        pace = (now - first[1]) / (done - first[0]) if done > first[0] else now - self._started
        self._draw(done, pace, now - self._started)
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS

    def _draw(self, done: int, pace: float, elapsed: float) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # In a notebook without widgets it falls back to text.
            from tqdm.auto import tqdm

        total, is_notebook = self._steps, _in_notebook()
        count = f"{done:{len(str(total))}}/{total}" if total else f"{done}/?"
        clock = tqdm.format_interval(elapsed)
        clock += f"<{tqdm.format_interval(pace * max(total - done, 0))}" if total else ""
        forms = list(_lines(self._title, count, _pace(pace), clock, self._logs))
        columns = 10_000 if is_notebook else _columns() - 1
        # In one pass the line only ever gets terser and the bar narrower, so neither flickers.
        widths = [len(left + right) + (room if total else 1) for left, right, room in forms]
        while self._form + 1 < len(forms) and widths[self._form] > columns:
            self._form += 1
        left, right, _ = forms[self._form]
        self._bar_width = min(self._bar_width, columns - len(f"{left} || {right}"))
        bar = "{bar}" if is_notebook else f"{{bar:{self._bar_width}}}"
        middle = f" |{bar}| " if total and self._bar_width >= _NARROWEST_BAR else " "
        layout = middle.join(text.replace("{", "{{").replace("}", "}}") for text in (left, right))
        if self._bar is None:
            size: Any = {} if is_notebook else {"ncols": columns, "nrows": 24}
            self._bar = tqdm(
                total=total, initial=done, file=sys.stdout, leave=False, bar_format=layout, **size
            )
        else:
            self._bar.n, self._bar.bar_format = done, layout
            self._bar.ncols = self._bar.ncols if is_notebook else columns
            self._bar.refresh()

    def note(self, title: str, logs: Mapping[str, Any]) -> None:
        self.say(" - ".join([title, *_format(logs)]))

    def say(self, message: str) -> None:
        if self._shown:
            self.close()
            print(message, flush=True)

    def end(self, done: int, logs: Mapping[str, Any]) -> None:
        if self._shown:
            seconds = time.monotonic() - self._started
            parts = [self._title, f"{done}/{self._steps or '?'}", f"{seconds:.1f}s", *_format(logs)]
            self.say(" - ".join(parts))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
