"""`Every`: how often something happens in a fit."""

from dataclasses import dataclass
from typing import Any

from kerastorch._base.messages import check_count, check_number


@dataclass(frozen=True, kw_only=True, repr=False)
class Every:
    """A frequency in steps, epochs or minutes.

    Pass it wherever a frequency is expected, such as `validation_freq` of `Model.fit`, `save_freq`
    of a checkpoint or a backup, and `log_freq` of a logger. Give exactly one of the three
    arguments. Whatever is due happens at the end of a step, and at the same step on all workers.

    Args:
        steps: A number of steps. A step is one batch, or `gradient_accumulation_steps` batches.
            Steps count from the start of the `fit`, across resumes.
        epochs: A number of epochs.
        minutes: A number of minutes. They count from the end of the previous occurrence, so a slow
            validation cannot crowd out the training.

    Example:
        >>> import kerastorch as kt
        >>> checkpoint = kt.callbacks.ModelCheckpoint("{step}.h5", save_freq=kt.Every(minutes=10))
        >>> kt.Every(steps=500)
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
