"""`Every`: how often something happens in a fit."""

from dataclasses import dataclass
from typing import Any

from kerastorch._base.messages import check_count, check_number


@dataclass(frozen=True, kw_only=True, repr=False)
class Every:
    """A frequency in `steps`, `epochs` or `minutes`, for any argument that takes one.

    A step is one batch, or one window of `gradient_accumulation_steps` batches. Steps count from
    the start of the fit, across resumes. Minutes count from the end of the last time.

    Example:
        >>> Every(steps=500)
        Every(steps=500)
    """

    steps: int | None = None
    epochs: int | None = None
    minutes: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) != 1:
            raise ValueError(
                f"Every takes one of steps, epochs and minutes, but got {self!r}. "
                "For example: Every(steps=500)."
            )
        check_count("Every's steps", self.steps, optional=True)
        check_count("Every's epochs", self.epochs, optional=True)
        if self.minutes is not None:
            check_number("Every's minutes", self.minutes, positive=True)

    def __repr__(self) -> str:
        return f"Every({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if v is not None)})"


Every.__module__ = "kerastorch"


def check_frequency(name: str, value: Any, *words: str, least: int = 1) -> None:
    """Take an `Every`, one of `words`, or a whole number."""
    if not isinstance(value, Every) and value not in words:
        others = " or ".join([*map(repr, words), "a kerastorch.Every"])
        check_count(f"{name}, unless it is {others},", value, least)
