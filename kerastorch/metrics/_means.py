"""Running means and totals of values that a custom step computes itself."""

from typing import Any

import torch

from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._keras_arguments import check_dtype
from kerastorch.metrics._base import Summed, total_and_count
from kerastorch.metrics._sums import Floats


class _OfValues(Summed):
    _of_keras = True

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        check_dtype(dtype)
        super().__init__(name)

    def update_state(self, values: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        """Take in a number or an array. The weights match its leading axes."""
        values = torch.as_tensor(values).detach()
        values = at_least_float32(values) if values.is_floating_point() else values.long()
        if sample_weight is not None:
            sample_weight = torch.as_tensor(sample_weight, device=values.device).detach()
        self._sums.add(self._totals(values, sample_weight))

    def __call__(self, values: Any, sample_weight: Any = None) -> Any:
        """Take in values, and return the result so far."""
        self.update_state(values, sample_weight)
        return self.result()

    def result(self) -> Any:
        return super().result() if self._sums.totals() else 0.0

    def _totals(self, values: torch.Tensor, weight: Any) -> tuple[Any, ...]:
        raise NotImplementedError


class Mean(_OfValues):
    """The weighted mean of the values that you give to `update_state`. Each row counts once.

    Example:
        >>> mean = Mean(name="loss")
        >>> mean.update_state([1.0, 3.0])
        >>> mean.update_state(8.0, sample_weight=2)
        >>> mean.result()
        5.0
    """

    def _totals(self, values: torch.Tensor, weight: Any) -> tuple[Any, ...]:
        total, count = total_and_count(values, weight)
        width = max(values.shape[1:].numel(), 1)
        return total / width, count / width

    def _finish(self, *totals: Floats) -> Any:
        return totals[0] / totals[1] if totals[1] else 0.0


class Sum(_OfValues):
    """The weighted total of the values that you give to `update_state`."""

    def _totals(self, values: torch.Tensor, weight: Any) -> tuple[Any, ...]:
        return total_and_count(values, weight)[:1]

    def _finish(self, *totals: Floats) -> Any:
        return totals[0]
