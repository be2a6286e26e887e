"""`Rescaled`: a metric in the target's own units, for a module that trains on scaled targets."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kerastorch._base.tree import map_tensors
from kerastorch._devices.transfer import to_float64
from kerastorch.losses._order import checks_order, keywords_needed
from kerastorch.losses._spec import OutputSpec, differ_by_a_column
from kerastorch.metrics._base import Metric
from kerastorch.metrics._resolve import resolve_metric

# Not an attribute, since a file or a pickle would then name the private class of an adapter.
_RESOLVED: "WeakKeyDictionary[Rescaled, Metric]" = WeakKeyDictionary()


class Rescaled(Metric):
    """A metric in the original units, for a module that trains on targets that you have scaled.

    The wrapped metric gets each output and each target as `value * scale + mean`, in float64, and
    keeps its name. You do not need this if the model scales the targets itself, with
    `target_preprocessor=Standardize()`.

    Args:
        metric: Anything that `compile` accepts as a metric.
        scale: What the targets were divided by, as one number or one for each target.
        mean: What was subtracted from them before that, as one number or one for each target.

    Example:
        >>> from kerastorch.metrics import Rescaled
        >>> metric = Rescaled("mae", scale=10, mean=150)
        >>> metric.update_state(y_true=[1.0], y_pred=[0.5])
        >>> metric.name, metric.result()
        ('mae', 5.0)
    """

    def __init__(self, metric: Any, scale: ArrayLike = 1.0, mean: ArrayLike = 0.0) -> None:
        self.metric = metric
        self.scale, self.mean = np.array(scale, np.float64), np.array(mean, np.float64)
        inner = self._inner
        super().__init__(inner.name)
        self.direction = inner.direction
        self._mergeable, self._per_sample = inner._mergeable, inner._per_sample
        self._several = inner._several

    @property
    def _inner(self) -> Metric:
        if self not in _RESOLVED:
            _RESOLVED[self] = resolve_metric(self.metric)
        return _RESOLVED[self]

    def reset_state(self) -> None:
        self._inner.reset_state()

    def _check_order(self, first: Any, second: Any) -> None:
        if getattr(self._inner, "_order", None) != "symmetric":
            raise keywords_needed(f"Rescaled({self.name!r}).update_state")

    @checks_order
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Add one batch to the state.

        Pass the first two by keyword, unless their order makes no difference, as for "mae".

        Args:
            y_true: The scaled targets.
            y_pred: The predictions, on the same scale.
            sample_weight: A weight for each sample, or for each position in a sample.
        """
        weight = None if sample_weight is None else torch.as_tensor(sample_weight)
        self._update(
            torch.as_tensor(y_pred).detach(), torch.as_tensor(y_true), weight, OutputSpec()
        )

    def result(self) -> Any:
        return self._inner.result()

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        y_pred, y_true = map_tensors(self._rescaled, (y_pred, y_true))
        update = self._inner._update_known if spec.skips_nan else self._inner._update
        update(y_pred, y_true, map_tensors(to_float64, weight), spec)

    _update_known = _update

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return self._inner._merged(states)

    def _rescaled(self, values: Tensor) -> Tensor:
        values = to_float64(values)  # In float32, a large mean would swallow the errors.
        if self.scale.size == self.mean.size == 1:
            return values * float(self.scale.item()) + float(self.mean.item())
        return values * values.new_tensor(self.scale) + values.new_tensor(self.mean)
