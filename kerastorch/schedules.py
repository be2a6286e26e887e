"""Learning-rate schedules that fit themselves to the run: `compile(scheduler=WarmupCosine())`.

A schedule gives a factor that multiplies each parameter group's own rate. A step is one optimizer
update, or one epoch under `scheduler_interval="epoch"`. A length may be a number of steps (an
int) or a share of the run (a float below 1). The run's length comes from `fit`, unless
`total_steps` is given.
"""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from kerastorch._base.messages import check_count, check_number
from kerastorch._base.missing_names import explain_missing as _explain_missing

__all__ = [
    "ExponentialDecay",
    "Noam",
    "OneCycle",
    "Schedule",
    "StepDecay",
    "WarmupCosine",
    "WarmupLinear",
]

_KERAS = (
    "Keras's schedules, which begin with the rate, are in kerastorch.optimizers.schedules. Those "
    "in kerastorch.schedules are factors of compile's learning_rate, and never raise it."
)
_KERAS_NAMES = (
    "CosineDecay CosineDecayRestarts InverseTimeDecay LearningRateSchedule PiecewiseConstantDecay "
    "PolynomialDecay"
)
_Class = TypeVar("_Class", bound=type[Any])

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, {_KERAS_NAMES: _KERAS})


def _on_wrong_arguments(advice: str) -> Callable[[_Class], _Class]:
    """Have a class add `advice` to the error for arguments that its constructor does not take."""

    def decorate(cls: _Class) -> _Class:
        construct = cls.__init__

        @functools.wraps(construct)
        def checked(self: object, *args: object, **kwargs: object) -> None:
            try:
                inspect.signature(construct).bind(self, *args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}(): {error}. {advice}") from None
            construct(self, *args, **kwargs)

        cls.__init__ = checked
        return cls

    return decorate


def _check_factor(name: str, factor: float, *, positive: bool = False) -> None:
    check_number(name, factor, positive=positive)
    if factor > 1:  # Keras's (rate, steps) would otherwise pass for (share of the run, factor).
        raise ValueError(f"{name} must be at most 1, but got {factor!r}. {_KERAS}")


def _check_length(name: str, length: float, least: int = 0) -> None:
    if isinstance(length, float):
        check_number(f"{name}, as a share of the run,", length, positive=least > 0, below=1)
    else:
        check_count(name, length, least)


def _cosine(start: float, end: float, done: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(done, 1))) / 2


@dataclass
class Schedule:
    """The base class. A subclass writes `factor`."""

    total_steps: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("total_steps", self.total_steps, optional=True)

    def factor(self, step: int, total: int | None) -> float:
        """Return what the rate is multiplied by at `step`, counted from 0, of `total`.

        `total` is `None` where the data has no length.
        """
        raise NotImplementedError(f"{type(self).__name__} must define factor(step, total).")

    def _known(self, total: int | None) -> int:
        if total is None:
            raise ValueError(
                f"{type(self).__name__} needs the run's length, which is unknown for a stream with "
                "no length and for train_on_batch. Pass steps_per_epoch to fit(), or total_steps "
                "to the schedule."
            )
        return total

    def _steps(self, length: float, total: int | None) -> int:
        return round(length * self._known(total)) if isinstance(length, float) else length


@dataclass
class _WarmupThenDecay(Schedule):
    warmup: float = 0.05
    final_factor: float = 0.0
    _curved: ClassVar[bool]

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_factor("final_factor", self.final_factor)
        _check_length("warmup", self.warmup)

    def factor(self, step: int, total: int | None) -> float:
        total = self._known(total)
        warmup = self._steps(self.warmup, total)
        if step < warmup:
            return (step + 1) / warmup
        done = min(1, (step - warmup) / max(1, total - warmup))
        if self._curved:
            return _cosine(1, self.final_factor, done)
        return 1 + (self.final_factor - 1) * done


@_on_wrong_arguments(_KERAS)
@dataclass
class WarmupCosine(_WarmupThenDecay):
    """Rise linearly over `warmup`, then fall along half a cosine to `final_factor`.

    Example:
        >>> [round(WarmupCosine(warmup=2).factor(step, 4), 2) for step in range(4)]
        [0.5, 1.0, 1.0, 0.5]
    """

    _curved = True


@_on_wrong_arguments(_KERAS)
@dataclass
class WarmupLinear(_WarmupThenDecay):
    """Rise linearly over `warmup`, then fall linearly to `final_factor`."""

    _curved = False


@_on_wrong_arguments(_KERAS)
@dataclass
class OneCycle(Schedule):
    """Rise from `start_factor` to the full rate over `warmup`, then fall to `final_factor`.

    The defaults give the rates of torch's `OneCycleLR`. Momentum is left alone.
    """

    warmup: float = 0.3
    start_factor: float = 1 / 25
    final_factor: float = 1 / 25e4

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_factor("start_factor", self.start_factor)
        _check_factor("final_factor", self.final_factor)
        _check_length("warmup", self.warmup)

    def factor(self, step: int, total: int | None) -> float:
        total = self._known(total)
        peak = max(0, (self.warmup * total if isinstance(self.warmup, float) else self.warmup) - 1)
        if step <= peak:
            return _cosine(self.start_factor, 1, step / peak if peak else 1)
        return _cosine(1, self.final_factor, (step - peak) / max(total - 1 - peak, 1e-9))


@_on_wrong_arguments(_KERAS)
@dataclass
class StepDecay(Schedule):
    """Multiply the rate by `decay_rate` after every `decay_steps`."""

    decay_steps: float
    decay_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_factor("decay_rate", self.decay_rate, positive=True)
        _check_length("decay_steps", self.decay_steps, 1)

    def factor(self, step: int, total: int | None) -> float:
        return self.decay_rate ** (step // max(1, self._steps(self.decay_steps, total)))


@_on_wrong_arguments(_KERAS)
@dataclass
class ExponentialDecay(Schedule):
    """Shrink the rate smoothly, by `decay_rate` over each `decay_steps` or else over the run."""

    decay_steps: float | None = None
    decay_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_factor("decay_rate", self.decay_rate, positive=True)
        if self.decay_steps is not None:
            _check_length("decay_steps", self.decay_steps, 1)

    def factor(self, step: int, total: int | None) -> float:
        length = self._known(total) if self.decay_steps is None else self.decay_steps
        return float(self.decay_rate ** (step / max(1, self._steps(length, total))))


@_on_wrong_arguments(_KERAS)
@dataclass
class Noam(Schedule):
    """Rise linearly to the full rate over `warmup`, then fall as the step's inverse square root."""

    warmup: float = 4000

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("warmup", self.warmup, 1)

    def factor(self, step: int, total: int | None) -> float:
        done = (step + 1) / max(1, self._steps(self.warmup, total))
        return float(min(done, done**-0.5))
