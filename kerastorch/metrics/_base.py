"""The `Metric` base class, and the two ways in which our own metrics keep their state."""

import copy
import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.missing_names import LeftOut
from kerastorch._base.tree import describe, named_leaves
from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._functions import snake_case, sounds_swapped
from kerastorch.losses._spec import (
    OutputSpec,
    differ_by_a_column,
    parameter_names,
    spread,
    takes_target_first,
)
from kerastorch.metrics._direct_calls import check_call, seems_swapped
from kerastorch.metrics._sums import Floats, Sums
from kerastorch.metrics._torchmetrics import get_state, is_torchmetric, set_state

_INNER = "inner metrics"  # A key that no attribute can have.


def _metrics_in(outer: "Metric") -> dict[str, Any]:
    """Return the metrics that another holds. In a file, they would lack their totals."""
    held = named_leaves(vars(outer))
    return {place: one for place, one in held if isinstance(one, Metric) or is_torchmetric(one)}


class Metric:
    """A number computed over a whole epoch. Subclass it and write the three methods.

    `name` is the log key. `direction` tells callbacks whether "max" or "min" is better.

    Example:
        >>> class WorstError(Metric):
        ...     direction = "min"
        ...     def reset_state(self):
        ...         self.worst = 0.0
        ...     def update_state(self, y_pred, y_true, sample_weight=None):
        ...         self.worst = max(self.worst, (y_pred - y_true).abs().max().item())
        ...     def result(self):
        ...         return self.worst
        >>> WorstError().name
        'worst_error'
    """

    name: str = ""
    direction: Literal["min", "max"] | None = None
    _mergeable = False  # Workers can each take their own rows, and join their states.
    _per_sample = False  # Known not to depend on which rows share a batch.
    _several = False  # Its result is a vector, so its name is not its log key.
    _of_classes = False  # Shows that the targets are labels, where the loss does not.
    _of_keras = False  # Its subclasses have Keras's order, unless their names say otherwise.

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name or snake_case(type(self).__name__)

    add_variable = add_weight = LeftOut(
        "Set plain attributes in reset_state(), such as self.total = 0.0, and add to them."
    )

    def reset_state(self) -> None:
        """Forget everything. It is called before each pass over the data."""
        raise NotImplementedError(f"{type(self).__name__} must define reset_state().")

    def update_state(self, y_pred: Any, y_true: Any, sample_weight: Any = None) -> None:
        """Take in one batch. A first parameter named `y_true` gets Keras's order."""
        raise NotImplementedError(f"{type(self).__name__} must define update_state().")

    def result(self) -> Any:
        """Return the value so far: a number, an array, or a dict of them."""
        raise NotImplementedError(f"{type(self).__name__} must define result().")

    def state_dict(self) -> dict[str, Any]:
        """Return what a backup in mid-epoch must keep. By default, every attribute."""
        state = {k: copy.deepcopy(v) for k, v in vars(self).items() if not callable(v)}
        inner = {
            place: one.state_dict() if isinstance(one, Metric) else get_state(one)
            for place, one in _metrics_in(self).items()
        }
        return {**state, _INNER: inner} if inner else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({k: copy.deepcopy(v) for k, v in state.items() if k != _INNER})
        for place, metric in _metrics_in(self).items():
            if (saved := state.get(_INNER, {}).get(place)) is not None:
                metric.load_state_dict(saved) if isinstance(metric, Metric) else set_state(
                    metric, saved
                )

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        pair = (y_true, y_pred) if self._takes_target_first() else (y_pred, y_true)
        self.update_state(*pair, **({} if weight is None else {"sample_weight": weight}))

    def _takes_target_first(self) -> bool:
        if not self._of_keras:
            return takes_target_first(self.update_state)
        first, second = [*parameter_names(self.update_state), "", ""][:2]
        return not sounds_swapped(second, first)

    def _log_names(self) -> list[str]:
        """Return the names of its values, as far as they are known before it has any."""
        return [self.name]

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Join the workers' states, if the metric is mergeable."""
        raise NotImplementedError


def _beside(y_pred: Tensor, value: Any) -> Any:
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach()
    if tensor.device != y_pred.device and tensor.is_floating_point():
        tensor = tensor.to(y_pred.dtype)  # The device may have no float64.
    return tensor.to(y_pred.device)


def _plain(value: Any) -> Any:
    return np.asarray(value, np.float64) if np.ndim(value) else float(value)


class BuiltIn(Metric):
    """A metric that learns from the loss how to read the output. On its own, it takes logits."""

    _mergeable = True
    _per_sample = True
    _alone = OutputSpec(scale="logits")
    _order_checked = False
    _handed: tuple[Tensor, Tensor] | None = None  # While a subclass in Keras's order has a batch.

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.reset_state()

    def update_state(self, y_pred: Any, y_true: Any, sample_weight: Any = None) -> None:
        if self._handed is not None:  # Its call of super() may have either order.
            output, target = self._handed
            is_in_order = y_pred is output or y_true is target
            is_swapped = y_pred is target or y_true is output
            if not is_in_order and (is_swapped or seems_swapped(y_pred, y_true, self._of_classes)):
                y_pred, y_true = y_true, y_pred
        elif not self._order_checked and "_alone" not in vars(self):
            self._order_checked = True
            takes_logits = self._of_classes and not self._spec_alone().keras
            check_call(self, y_pred, y_true, takes_logits, ranks=isinstance(self, Kept))
        self._add_alone(y_pred, y_true, sample_weight)

    def _add_alone(self, y_pred: Any, y_true: Any, weight: Any) -> None:
        spec = self._spec_for(y_pred)
        y_pred = torch.as_tensor(y_pred).detach()
        if not y_pred.is_complex():
            y_pred = at_least_float32(y_pred) if y_pred.is_floating_point() else y_pred.float()
        y_true, weight = (_beside(y_pred, one) for one in (y_true, weight))
        self._add(y_pred, y_true, weight, copy.copy(spec))

    def _spec_for(self, y_pred: Any) -> OutputSpec:
        """The loss tells what the output is, but not what a Keras subclass has made of it."""
        if "_alone" not in vars(self):
            return self._spec_alone()
        spec = self._alone
        if self._handed is None or y_pred is self._handed[0]:
            return spec
        y_pred, output = torch.as_tensor(y_pred), self._handed[0]
        if y_pred.is_floating_point() and not spec.keras:
            return spec
        has_classes = y_pred.shape[1:] == output.shape[1:]
        kind = None if spec.kind == "categorical" and not has_classes else spec.kind
        scale: Any = None if self._spec_alone().keras else "probabilities"
        return replace(spec, kind=kind, scale=scale, keras=True)

    def _spec_alone(self) -> OutputSpec:
        return type(self)._alone

    def _is_fed(self) -> bool:
        raise NotImplementedError

    def _is_plain(self) -> bool:
        """Say whether `update_state` is our own, so that `_add` may be called in its place."""
        return type(self).update_state is BuiltIn.update_state

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
            raise TypeError(
                f"The metric {self.name!r} compares one output with its target, but got "
                f"{describe(y_pred)} and {describe(y_true)}. Pass targets, and for several outputs "
                "pass metrics as a dict, such as {'output_1': ['accuracy']}."
            )
        if self._is_plain():
            return self._add(y_pred, y_true, weight, spec)
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        self._alone = spec  # For the subclass's call of super().update_state.
        self._handed = (y_pred, y_true) if self._takes_target_first() else None
        try:
            super()._update(y_pred, y_true, weight, spec)
        finally:
            del self._alone, self._handed

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        raise NotImplementedError


class Summed(BuiltIn):
    """A metric that is a function of a few sums, so it needs no memory of the rows."""

    _sums_class = Sums

    def reset_state(self) -> None:
        self._sums = self._sums_class()

    def __getstate__(self) -> dict[str, Any]:
        own = vars(self).items()  # No private class goes into a pickle.
        # Reading sums changes them, and another thread's pass may be using these.
        return {k: copy.copy(v).state_dict() if isinstance(v, Sums) else v for k, v in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if (sums := state.get("_sums")) is not None:  # Release 0.1.0 pickled the object.
            self._sums = self._sums_class()
            self._sums.load_state_dict(sums if isinstance(sums, list) else sums.state_dict())

    def result(self) -> Any:
        totals = self._sums.totals()
        return _plain(self._finish(*totals)) if totals else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.load_state_dict(state["sums"])

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return {"sums": self._sums_class.merged([state["sums"] for state in states])}

    def _is_fed(self) -> bool:
        return bool(self._sums.totals())

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        self._sums.add(self._statistics(y_pred, y_true, weight, spec))

    def _statistics(
        self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec
    ) -> tuple[Any, ...]:
        """Return the batch's sums. It changes nothing, so that a compiled step can hold it."""
        raise NotImplementedError

    def _finish(self, *totals: Floats) -> Any:
        """By default the sums are those of `total_and_count`, and the result is their ratio."""
        return totals[0] / totals[1] if totals[1] else math.nan


class Kept(BuiltIn):
    """A metric that needs every row: it keeps predictions, targets and weights on the CPU."""

    def reset_state(self) -> None:
        self._parts: list[tuple[Tensor, ...]] = []

    def result(self) -> Any:
        rows = self.state_dict()["rows"]
        if not rows or not len(rows[0]):
            return math.nan
        return _plain(self._finish(*(column.numpy() for column in rows)))

    def state_dict(self) -> dict[str, Any]:
        if len(self._parts) > 1 or not all(t.is_cpu for part in self._parts for t in part):
            columns = zip(*self._parts, strict=True)
            self._parts = [tuple(torch.cat([part.cpu() for part in column]) for column in columns)]
        return {"rows": list(self._parts[0]) if self._parts else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._parts = [tuple(state["rows"])] if state["rows"] else []

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        columns = zip(*(state["rows"] for state in states if state["rows"]), strict=True)
        return {"rows": [torch.cat(column) for column in columns]}

    def _is_fed(self) -> bool:
        return bool(self._parts)

    def _keep(self, *columns: Tensor) -> None:
        # Copies, since a module may return a buffer that it goes on to reuse.
        self._parts.append(tuple(column.clone() for column in columns))
        if len(self._parts) % 256 == 0:
            self._parts[-256:] = [tuple(t.cpu() for t in part) for part in self._parts[-256:]]

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        raise NotImplementedError


def position_weights(values: Tensor, weight: Tensor | None, kept: Tensor | None) -> Tensor | None:
    """Return each position's weight, with 0 where it is ignored, or `None` if all weigh 1."""
    if weight is None:
        return kept
    weight = spread(weight, values)
    return weight if kept is None else weight * kept


def total_and_count(values: Tensor, weight: Any, kept: Any = None) -> tuple[Any, Any]:
    weight = position_weights(values, weight, kept)
    if weight is None:
        return values.sum(), values.numel()
    return (values * weight).sum(), weight.sum()
