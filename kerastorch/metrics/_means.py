"""Running means and totals of values that a custom step or a function computes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._order import target_first_by_name
from kerastorch.losses._resolve import name_of
from kerastorch.losses._spec import OutputSpec, differ_by_a_column
from kerastorch.metrics._arguments import metric_args
from kerastorch.metrics._base import SumMetric, total_and_count
from kerastorch.metrics._sums import Floats


class _OfValues(SumMetric):
    def update_state(self, values: Any, sample_weight: Any = None) -> None:  # type: ignore[override]
        """Add values to the state.

        Args:
            values: A number, a tensor, an array or a list.
            sample_weight: One weight, or an array of them that matches the leading axes of
                `values`.
        """
        values = torch.as_tensor(values).detach()
        values = at_least_float32(values) if values.is_floating_point() else values.long()
        if sample_weight is not None:
            sample_weight = torch.as_tensor(sample_weight, device=values.device).detach()
        self._sums.add(self._totals(values, sample_weight))

    def _totals(self, values: Tensor, weight: Any) -> tuple[Any, ...]:
        raise NotImplementedError


@metric_args
class Mean(_OfValues):
    """The running weighted mean of the values that you pass to `update_state`.

    Use it to track a quantity in your own `train_step`. It cannot be passed to `compile`, because
    it takes values rather than targets and predictions. If the values have several axes, each row
    counts as one sample.

    Example:
        >>> from kerastorch.metrics import Mean
        >>> mean = Mean(name="loss")
        >>> mean.update_state([1.0, 3.0])
        >>> mean.update_state(8.0, sample_weight=2)
        >>> mean.result()
        5.0
    """

    def _totals(self, values: Tensor, weight: Any) -> tuple[Any, ...]:
        total, count = total_and_count(values, weight)
        width = max(values.shape[1:].numel(), 1)
        return total / width, count / width


@metric_args
class Sum(_OfValues):
    """The running weighted total of the values that you pass to `update_state`.

    Like `Mean`, it is for your own `train_step`, and cannot be passed to `compile`.
    """

    def _totals(self, values: Tensor, weight: Any) -> tuple[Any, ...]:
        return total_and_count(values, weight)[:1]

    def _finish(self, *totals: Floats) -> Any:
        return totals[0]


@metric_args
class MeanMetricWrapper(SumMetric):
    """A metric that averages the values of a function over all samples.

    Args:
        fn: A function of `(y_true, y_pred)` that returns one value for each sample. If its
            parameter names put the output first, it gets the output first.
        **kwargs: Further keyword arguments for `fn`.

    Example:
        >>> from kerastorch.metrics import MeanMetricWrapper
        >>> bias = MeanMetricWrapper(lambda y_true, y_pred: y_pred - y_true, name="bias")
        >>> bias([1.0, 2.0], [2.0, 4.0])
        1.5
    """

    _per_sample, _masks_nan, _weighs_entries = False, False, True
    _output_first = False

    def __init__(
        self, fn: Callable[..., Any], name: str | None = None, dtype: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(name, dtype)
        if not callable(fn):
            raise TypeError(f"fn must be a function of (y_true, y_pred), but got {fn!r}.")
        self._function, self._options = fn, kwargs
        self._output_first = target_first_by_name(fn) is False

    def _statistics(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> Any:
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        pair = (y_pred, y_true) if self._output_first else (y_true, y_pred)
        found = self._function(*pair, **self._options)
        values = torch.as_tensor(found, device=y_pred.device).detach()
        if not values.ndim:
            if weight is not None:
                raise ValueError(
                    f"{name_of(self._function)} returns one number for the batch, so the weights "
                    "cannot be applied. Return one value a sample."
                )
            values = values.expand(len(y_pred))
        return total_and_count(values, weight)
