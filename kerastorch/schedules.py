"""Learning-rate schedules that adapt to the length of the run.

Pass one to `compile` as `scheduler`. It gives a factor that multiplies the rate of each parameter
group, so `learning_rate` is the peak of the curve. Keras's schedules, which give the rate itself,
are in `kerastorch.optimizers.schedules`.

Example:
    >>> import torch, kerastorch as kt
    >>> from kerastorch.schedules import WarmupLinear
    >>> model = kt.Model(torch.nn.Linear(4, 1))
    >>> model.compile("adamw", "mse", learning_rate=0.01, scheduler=WarmupLinear(warmup=2))
    >>> x, y = torch.randn(32, 4), torch.randn(32, 1)  # One update in each epoch.
    >>> model.fit(x, y, epochs=6, verbose=0).history["learning_rate"]
    [0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025]

A step is one optimizer update, or one epoch with `scheduler_interval="epoch"`. A length such as
`warmup` is a number of steps if it is an integer, and a fraction of the run if it is a float below
1. A schedule learns the length of the run from `fit`, unless you give it `total_steps`.

Each `fit` starts the curve again, unless it resumes from a backup or has an `initial_epoch`. To
spread one curve over several fits, give the schedule `total_steps`, and give each later fit its
`initial_epoch`.

You can still set `model.learning_rate`. In a callback, or between fits that share one curve, the
next update uses your rate and the rest of the curve is scaled to match. Between any other two fits,
your rate becomes the new peak.
"""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from kerastorch._base.docstrings import SharedArgs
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
_schedule_args = SharedArgs("""
    warmup: How long the rate takes to reach its peak, as a number of steps (an integer) or a
        fraction of the run (a float below 1).
    final_factor: The rate at the end of the run, as a fraction of the peak.
    total_steps: The length of the run in steps. By default, `fit` works it out. Pass it for
        `train_on_batch`, for a stream of unknown length, or for a curve that spans several fits.
""")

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


@_schedule_args
@dataclass
class Schedule:
    """The base class of schedules that scale the learning rate. To write one, override `factor`.

    Example:
        >>> from kerastorch.schedules import Schedule
        >>> class HalveAtMidpoint(Schedule):
        ...     def factor(self, step, total):
        ...         return 1.0 if step < total / 2 else 0.5
        >>> import torch, kerastorch as kt
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=0.1, scheduler=HalveAtMidpoint())
        >>> x, y = torch.randn(32, 4), torch.randn(32, 1)
        >>> model.fit(x, y, epochs=4, verbose=0).history["learning_rate"]
        [0.1, 0.1, 0.05, 0.05]
    """

    total_steps: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_count("total_steps", self.total_steps, optional=True)

    def factor(self, step: int, total: int | None) -> float:
        """Return the number by which the learning rate is multiplied at a step.

        Args:
            step: The index of the step, counted from 0. After the last update, it equals `total`.
            total: The number of steps in the run, or `None` if that is unknown, as for a stream
                without a length or for `train_on_batch`.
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


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class WarmupCosine(_WarmupThenDecay):
    """Raise the learning rate linearly to its peak, then lower it along half a cosine.

    Example:
        >>> from kerastorch.schedules import WarmupCosine
        >>> [round(WarmupCosine(warmup=2).factor(step, 6), 2) for step in range(6)]
        [0.5, 1.0, 1.0, 0.85, 0.5, 0.15]
    """

    _curved = True


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class WarmupLinear(_WarmupThenDecay):
    """Raise the learning rate linearly to its peak, then lower it linearly.

    Example:
        >>> from kerastorch.schedules import WarmupLinear
        >>> [WarmupLinear(warmup=2).factor(step, 6) for step in range(6)]
        [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]
    """

    _curved = False


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class OneCycle(Schedule):
    """The one-cycle policy, which raises the learning rate and then lowers it, along cosines.

    The defaults give the same rates as `torch.optim.lr_scheduler.OneCycleLR`, with `learning_rate`
    as its `max_lr`. Unlike that scheduler, it does not change the momentum.

    Args:
        start_factor: The rate of the first step, as a fraction of the peak.

    Example:
        >>> from kerastorch.schedules import OneCycle
        >>> [round(OneCycle().factor(step, 10), 2) for step in (0, 1, 2, 5, 9)]
        [0.04, 0.52, 1.0, 0.61, 0.0]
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


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class StepDecay(Schedule):
    """Multiply the learning rate by a constant factor at regular intervals.

    Args:
        decay_steps: The interval, as a number of steps (an integer) or a fraction of the run (a
            float below 1).
        decay_rate: The factor, above 0 and at most 1.

    Example:
        >>> from kerastorch.schedules import StepDecay
        >>> [StepDecay(decay_steps=2, decay_rate=0.5).factor(step, 6) for step in range(6)]
        [1.0, 1.0, 0.5, 0.5, 0.25, 0.25]
    """

    decay_steps: float
    decay_rate: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_factor("decay_rate", self.decay_rate, positive=True)
        _check_length("decay_steps", self.decay_steps, 1)

    def factor(self, step: int, total: int | None) -> float:
        return self.decay_rate ** (step // max(1, self._steps(self.decay_steps, total)))


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class ExponentialDecay(Schedule):
    """Lower the learning rate smoothly, by the same factor at each step.

    Keras's class of this name, whose first argument is the rate, is in `optimizers.schedules`.

    Args:
        decay_steps: The length over which the rate is multiplied by `decay_rate`, as a number of
            steps (an integer) or a fraction of the run (a float below 1). By default, the whole
            run.
        decay_rate: The factor by which the rate shrinks over that length, above 0 and at most 1.

    Example:
        >>> from kerastorch.schedules import ExponentialDecay
        >>> [ExponentialDecay(decay_rate=0.25).factor(step, 100) for step in (0, 50, 100)]
        [1.0, 0.5, 0.25]
    """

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


@_schedule_args
@_on_wrong_arguments(_KERAS)
@dataclass
class Noam(Schedule):
    """The Transformer's schedule, a linear warm-up followed by inverse square root decay.

    The peak is `learning_rate` itself, with no scaling by the model's width. If `warmup` is an
    integer, the length of the run does not matter, so it also suits an endless stream.

    Example:
        >>> from kerastorch.schedules import Noam
        >>> [Noam(warmup=4).factor(step, None) for step in (0, 1, 3, 15)]
        [0.25, 0.5, 1.0, 0.5]
    """

    warmup: float = 4000

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_length("warmup", self.warmup, 1)

    def factor(self, step: int, total: int | None) -> float:
        done = (step + 1) / max(1, self._steps(self.warmup, total))
        return float(min(done, done**-0.5))
