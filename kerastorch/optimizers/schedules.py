"""Keras's schedules, which are passed as the rate: `Adam(learning_rate=CosineDecay(1e-3, 1000))`.

Each gives the rate itself, from the number of updates since `compile`. So it goes on from one
`fit` to the next. Those in `kerastorch.schedules` fit themselves to each run instead.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kerastorch._base.messages import check_number
from kerastorch._base.missing_names import explain_missing as _explain_missing
from kerastorch.schedules import Schedule, _on_wrong_arguments

__all__ = [
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "InverseTimeDecay",
    "LearningRateSchedule",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
]

_FACTORS = (
    "The schedules that fit themselves to the run, and take no rate, are in kerastorch.schedules."
)
_ADVICE = {
    "serialize deserialize": "Pass the object to compile(). Model.save stores it.",
    "Noam OneCycle StepDecay WarmupCosine WarmupLinear": _FACTORS,
}

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)


class LearningRateSchedule(Schedule):
    """The base class. A subclass writes `__call__(step)`, which gets an int and returns a rate."""

    __hash__ = object.__hash__

    def __init__(self) -> None:
        pass

    def __call__(self, step: int) -> float:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(step).")

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def factor(self, step: int, total: int | None) -> float:
        rate = float(self(step))
        check_number(f"What {type(self).__name__} returns for step {step}", rate)
        return rate


def _numbers(**given: Any) -> dict[str, float]:
    for name, value in given.items():
        check_number(name, value, positive=name.endswith("decay_steps") or name == "t_mul")
    return {name: value if type(value) is int else float(value) for name, value in given.items()}


def _half_cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


@_on_wrong_arguments(_FACTORS)
class _ByPeriods(LearningRateSchedule):
    initial_learning_rate: float
    decay_steps: float
    decay_rate: float

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        decay_rate: float,
        staircase: bool = False,
        name: str | None = None,
    ) -> None:
        vars(self).update(
            _numbers(
                initial_learning_rate=initial_learning_rate,
                decay_steps=decay_steps,
                decay_rate=decay_rate,
            )
        )
        self.staircase, self.name = staircase, name

    def _periods(self, step: int) -> float:
        return step // self.decay_steps if self.staircase else step / self.decay_steps


class ExponentialDecay(_ByPeriods):
    """Multiply the rate by `decay_rate` over each `decay_steps`, or at their end with `staircase`.

    Example:
        >>> [ExponentialDecay(1.0, 2, 0.5, staircase=True)(step) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __call__(self, step: int) -> float:
        return float(self.initial_learning_rate * self.decay_rate ** self._periods(step))


class InverseTimeDecay(_ByPeriods):
    """Divide the rate by a number that starts at 1 and gains `decay_rate` each `decay_steps`."""

    def __call__(self, step: int) -> float:
        return self.initial_learning_rate / (1 + self.decay_rate * self._periods(step))


class PiecewiseConstantDecay(LearningRateSchedule):
    """Give `values[i]` up to and including step `boundaries[i]`, and the last value after that."""

    def __init__(
        self, boundaries: Sequence[float], values: Sequence[float], name: str | None = None
    ) -> None:
        self.boundaries, self.values = list(map(float, boundaries)), list(map(float, values))
        self.name = name
        if len(values) != len(boundaries) + 1 or self.boundaries != sorted(self.boundaries):
            raise ValueError(
                "boundaries must rise, and values must have one entry more than they, but got "
                f"{list(boundaries)} and {list(values)}."
            )

    def __call__(self, step: int) -> float:
        return self.values[bisect_left(self.boundaries, step)]


@_on_wrong_arguments(_FACTORS)
class PolynomialDecay(LearningRateSchedule):
    """Fall to `end_learning_rate` over `decay_steps`. With `cycle`, rise and fall again."""

    initial_learning_rate: float
    decay_steps: float
    end_learning_rate: float
    power: float

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        end_learning_rate: float = 0.0001,
        power: float = 1.0,
        cycle: bool = False,
        name: str | None = None,
    ) -> None:
        vars(self).update(
            _numbers(
                initial_learning_rate=initial_learning_rate,
                decay_steps=decay_steps,
                end_learning_rate=end_learning_rate,
                power=power,
            )
        )
        self.cycle, self.name = cycle, name

    def __call__(self, step: int) -> float:
        cycles = max(1, math.ceil(step / self.decay_steps)) if self.cycle else 1
        left = max(0, 1 - step / (self.decay_steps * cycles))
        span = self.initial_learning_rate - self.end_learning_rate
        return float(self.end_learning_rate + span * left**self.power)


@_on_wrong_arguments(_FACTORS)
class CosineDecay(LearningRateSchedule):
    """Fall along half a cosine over `decay_steps`, to `alpha` times the highest rate.

    With `warmup_target`, first rise to that linearly over `warmup_steps`.
    """

    initial_learning_rate: float
    decay_steps: float
    alpha: float
    warmup_steps: float

    def __init__(
        self,
        initial_learning_rate: float,
        decay_steps: float,
        alpha: float = 0.0,
        name: str | None = None,
        warmup_target: float | None = None,
        warmup_steps: float = 0,
    ) -> None:
        vars(self).update(
            _numbers(
                initial_learning_rate=initial_learning_rate,
                decay_steps=decay_steps,
                alpha=alpha,
                warmup_steps=warmup_steps,
            )
        )
        if warmup_target is not None:
            check_number("warmup_target", warmup_target)
        elif warmup_steps:
            raise ValueError(
                f"warmup_steps={warmup_steps} would do nothing without a rate to rise to. Pass "
                "warmup_target too, or leave it out."
            )
        self.warmup_target, self.name = warmup_target, name

    def __call__(self, step: int) -> float:
        first = self.initial_learning_rate
        peak = first if self.warmup_target is None else self.warmup_target
        if step < self.warmup_steps:
            return first + (peak - first) * step / self.warmup_steps
        done = min(1, (step - self.warmup_steps) / self.decay_steps)
        return peak * (self.alpha + (1 - self.alpha) * _half_cosine(done))


class CosineDecayRestarts(LearningRateSchedule):
    """Fall along half a cosine again and again: each `t_mul` times as long, `m_mul` as high."""

    initial_learning_rate: float
    first_decay_steps: float
    t_mul: float
    m_mul: float
    alpha: float

    def __init__(
        self,
        initial_learning_rate: float,
        first_decay_steps: float,
        t_mul: float = 2.0,
        m_mul: float = 1.0,
        alpha: float = 0.0,
        name: str | None = None,
    ) -> None:
        vars(self).update(
            _numbers(
                initial_learning_rate=initial_learning_rate,
                first_decay_steps=first_decay_steps,
                t_mul=t_mul,
                m_mul=m_mul,
                alpha=alpha,
            )
        )
        self.name = name

    def __call__(self, step: int) -> float:
        length, into, restarts = self.first_decay_steps, float(step), 0.0
        if self.t_mul == 1:
            restarts, into = divmod(into, length)
        # Periods that shrink add up to a finite length, after which the rate stays at its lowest.
        while into >= length > 1e-9:
            length, into, restarts = length * self.t_mul, into - length, restarts + 1
        height = self.m_mul**restarts * _half_cosine(min(1, into / length))
        return float(self.initial_learning_rate * (self.alpha + (1 - self.alpha) * height))
