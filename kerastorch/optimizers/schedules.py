"""Keras's learning-rate schedules, which you pass in place of the learning rate.

Each gives the rate itself as a function of the step, which is the number of optimizer updates since
`compile`. So a second `fit` continues along the curve, and the rate cannot be set by hand or by a
callback. For schedules that adapt to the length of each run, see `kerastorch.schedules`.

Example:
    >>> import torch, kerastorch as kt
    >>> from kerastorch.optimizers.schedules import PiecewiseConstantDecay
    >>> rate = PiecewiseConstantDecay(boundaries=[3], values=[0.1, 0.01])
    >>> model = kt.Model(torch.nn.Linear(4, 1))
    >>> model.compile(kt.optimizers.SGD(learning_rate=rate), "mse")
    >>> x, y = torch.randn(64, 4), torch.randn(64, 1)  # Two updates in each epoch.
    >>> model.fit(x, y, epochs=3, verbose=0).history["learning_rate"]
    [0.1, 0.1, 0.01]
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kerastorch._base.docstrings import SharedArgs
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
_schedule_args = SharedArgs("""
    initial_learning_rate: The rate at step 0.
    staircase: Whether to round `step / decay_steps` down, so that the rate drops at intervals
        instead of falling smoothly.
    name: Accepted for compatibility with Keras. It has no effect.
""")

if not TYPE_CHECKING:  # Or a type checker would accept every name.
    __getattr__ = _explain_missing(__name__, _ADVICE)


class LearningRateSchedule(Schedule):
    """The base class of Keras-style schedules. To write your own, override `__call__`.

    Example:
        >>> from kerastorch.optimizers.schedules import LearningRateSchedule
        >>> class Warmup(LearningRateSchedule):
        ...     def __call__(self, step):
        ...         return 0.1 * min(1, (step + 1) / 4)
        >>> import torch, kerastorch as kt
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile(kt.optimizers.SGD(Warmup()), "mse")
        >>> model.learning_rate
        0.025
    """

    __hash__ = object.__hash__

    def __init__(self) -> None:
        pass

    def __call__(self, step: int) -> float:
        """Return the learning rate at a step.

        Args:
            step: The number of updates since `compile`, as a Python integer.
        """
        raise NotImplementedError(f"{type(self).__name__} must define __call__(step).")

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def factor(self, step: int, total: int | None) -> float:
        """Return `self(step)`, after checking that it is a valid rate. Do not override it.

        Args:
            step: The number of updates since `compile`.
            total: Ignored, since these schedules do not depend on the length of the run.
        """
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


@_schedule_args
class ExponentialDecay(_ByPeriods):
    """Decay the learning rate exponentially.

    The rate is `initial_learning_rate * decay_rate ** (step / decay_steps)`.

    Args:
        decay_steps: The number of steps over which the rate is multiplied by `decay_rate`.
        decay_rate: The factor by which the rate shrinks in that many steps.

    Example:
        >>> from kerastorch.optimizers.schedules import ExponentialDecay
        >>> [ExponentialDecay(1.0, 2, 0.5, staircase=True)(step) for step in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    def __call__(self, step: int) -> float:
        return float(self.initial_learning_rate * self.decay_rate ** self._periods(step))


@_schedule_args
class InverseTimeDecay(_ByPeriods):
    """Decay the learning rate in inverse proportion to the step.

    The rate is `initial_learning_rate / (1 + decay_rate * step / decay_steps)`.

    Args:
        decay_steps: The number of steps over which the divisor grows by `decay_rate`.
        decay_rate: The amount by which the divisor grows in that many steps.

    Example:
        >>> from kerastorch.optimizers.schedules import InverseTimeDecay
        >>> [InverseTimeDecay(1.0, 10, 1.0)(step) for step in (0, 10, 30)]
        [1.0, 0.5, 0.25]
    """

    def __call__(self, step: int) -> float:
        return self.initial_learning_rate / (1 + self.decay_rate * self._periods(step))


@_schedule_args
class PiecewiseConstantDecay(LearningRateSchedule):
    """Keep the learning rate constant between given steps.

    Args:
        boundaries: The steps after which the rate changes, in increasing order.
        values: The rates, one more than there are boundaries. `values[i]` applies up to and
            including step `boundaries[i]`, and the last value applies from then on.

    Example:
        >>> from kerastorch.optimizers.schedules import PiecewiseConstantDecay
        >>> schedule = PiecewiseConstantDecay([100, 200], [1.0, 0.5, 0.1])
        >>> [schedule(step) for step in (100, 101, 200, 201)]
        [1.0, 0.5, 0.5, 0.1]
    """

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


@_schedule_args
@_on_wrong_arguments(_FACTORS)
class PolynomialDecay(LearningRateSchedule):
    """Decay the learning rate to a final value along a polynomial, by default a straight line.

    The rate lies above `end_learning_rate` by its initial distance times
    `(1 - step / decay_steps) ** power`.

    Args:
        decay_steps: The number of steps until the rate reaches `end_learning_rate`.
        end_learning_rate: The final rate.
        power: The exponent of the polynomial.
        cycle: Whether to jump back up after every `decay_steps` and decay again, each time from a
            lower rate. By default, the rate stays at `end_learning_rate`.

    Example:
        >>> from kerastorch.optimizers.schedules import PolynomialDecay
        >>> schedule = PolynomialDecay(1.0, 100, end_learning_rate=0.5)
        >>> [schedule(step) for step in (0, 50, 100, 150)]
        [1.0, 0.75, 0.5, 0.5]
    """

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


@_schedule_args
@_on_wrong_arguments(_FACTORS)
class CosineDecay(LearningRateSchedule):
    """Decay the learning rate along half a cosine, after an optional linear warm-up.

    Args:
        decay_steps: The number of steps that the decay takes, not counting the warm-up. After them,
            the rate stays at its lowest.
        alpha: The lowest rate, as a fraction of the rate at which the decay starts.
        warmup_target: The rate at the end of the warm-up, from which the decay starts. By default
            there is no warm-up, and the decay starts from `initial_learning_rate`.
        warmup_steps: The number of steps in the warm-up. It needs `warmup_target`.

    Example:
        >>> from kerastorch.optimizers.schedules import CosineDecay
        >>> schedule = CosineDecay(0.0, decay_steps=100, warmup_target=1.0, warmup_steps=10)
        >>> [round(schedule(step), 2) for step in (0, 5, 10, 60, 110)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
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


@_schedule_args
class CosineDecayRestarts(LearningRateSchedule):
    """Decay the learning rate along half a cosine, and restart from the top each time (SGDR).

    Args:
        first_decay_steps: The number of steps in the first decay.
        t_mul: The length of each decay, as a multiple of the previous one.
        m_mul: The height of each decay, as a multiple of the previous one.
        alpha: The lowest rate, as a fraction of `initial_learning_rate`.

    Example:
        >>> from kerastorch.optimizers.schedules import CosineDecayRestarts
        >>> schedule = CosineDecayRestarts(1.0, first_decay_steps=10, t_mul=2.0, m_mul=0.5)
        >>> [round(schedule(step), 2) for step in (0, 5, 10, 20, 30)]
        [1.0, 0.5, 0.5, 0.25, 0.25]
    """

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
