"""Progress: a bar on a terminal or in a notebook, and one line a pass anywhere else."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from kerastorch._base.messages import check_choice

_REFRESH_SECONDS = 0.1
_LAYOUT = "{desc} {n_fmt}/{total_fmt} |{bar}| {elapsed}<{remaining}{postfix}"
_LAYOUT_WITHOUT_TOTAL = "{desc} {n_fmt}/? {elapsed}{postfix}"


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _size() -> dict[str, Any]:
    """A container's terminal may say that it is 0 by 0, on which tqdm would draw nothing."""
    with suppress(OSError, ValueError):
        if not _in_notebook() and not all(os.get_terminal_size(sys.stdout.fileno())):
            return {"ncols": 80, "nrows": 24}
    return {"dynamic_ncols": True}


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
        self._next_refresh = self._started + _REFRESH_SECONDS

    def tick(self, done: int, read: Callable[[], Mapping[str, Any]]) -> None:
        if not self._live or (now := time.monotonic()) < self._next_refresh:
            return
        if self._bar is None:
            self._bar = self._new_bar(done)
        self._bar.n = done
        self._bar.set_postfix_str(" - ".join(_format(_so_far(read))))
        # A metric that is slow to read, such as AUC, is shown less often.
        self._next_refresh = now + max(_REFRESH_SECONDS, 30 * (time.monotonic() - now))

    def _new_bar(self, done: int) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # In a notebook without widgets it falls back to text.
            from tqdm.auto import tqdm

        return tqdm(
            desc=self._title,
            total=self._steps,
            initial=done,
            file=sys.stdout,
            leave=False,
            **_size(),
            bar_format=_LAYOUT if self._steps else _LAYOUT_WITHOUT_TOTAL,
        )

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
