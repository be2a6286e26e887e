"""The `Metric` base class, and the two ways in which our own metrics keep their state."""

import copy
import math
from typing import Any, Literal

import torch
from torch import Tensor

from kerastorch._base.tree import describe, named_leaves
from kerastorch.losses._functions import snake_case
from kerastorch.losses._spec import OutputSpec, differ_by_a_column, spread, takes_target_first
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
    _of_classes = False  # Shows that the targets are labels, where the loss does not.

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name or snake_case(type(self).__name__)

    def reset_state(self) -> None:
        """Forget everything. It is called before each pass over the data."""
        raise NotImplementedError(f"{type(self).__name__} must define reset_state().")

    def update_state(self, y_pred: Any, y_true: Any, sample_weight: Any = None) -> None:
        """Take in one batch. A first parameter named `y_true` gets Keras's order."""
        raise NotImplementedError(f"{type(self).__name__} must define update_state().")

    def result(self) -> Any:
        """Return the value so far: a number, or a dict of numbers."""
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
        pair = (y_true, y_pred) if takes_target_first(self.update_state) else (y_pred, y_true)
        self.update_state(*pair, **({} if weight is None else {"sample_weight": weight}))

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Join the workers' states, if the metric is mergeable."""
        raise NotImplementedError


class BuiltIn(Metric):
    """A metric that learns from the loss how to read the output. On its own, it takes logits."""

    _mergeable = True
    _per_sample = True
    _alone = OutputSpec(scale="logits")

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.reset_state()

    def update_state(self, y_pred: Any, y_true: Any, sample_weight: Any = None) -> None:
        weight = None if sample_weight is None else torch.as_tensor(sample_weight)
        y_pred, y_true = torch.as_tensor(y_pred).detach(), torch.as_tensor(y_true)
        self._add(y_pred, y_true, weight, copy.copy(self._alone))

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
            raise TypeError(
                f"The metric {self.name!r} compares one output with its target, but got "
                f"{describe(y_pred)} and {describe(y_true)}. Pass targets, and for several outputs "
                "pass metrics as a dict, such as {'output_1': ['accuracy']}."
            )
        if type(self).update_state is BuiltIn.update_state:
            return self._add(y_pred, y_true, weight, spec)
        self._alone = spec  # For the subclass's call of super().update_state.
        try:
            super()._update(y_pred, y_true, weight, spec)
        finally:
            del self._alone

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        raise NotImplementedError


class Summed(BuiltIn):
    """A metric that is a function of a few sums, so it needs no memory of the rows."""

    def reset_state(self) -> None:
        self._sums = Sums()

    def __getstate__(self) -> dict[str, Any]:
        own = vars(self).items()  # No private class goes into a pickle.
        return {k: value.state_dict() if isinstance(value, Sums) else value for k, value in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state.get("_sums"), list):
            self._sums = Sums()
            self._sums.load_state_dict(state["_sums"])

    def result(self) -> float:
        totals = self._sums.totals()
        return float(self._finish(*totals)) if totals else math.nan

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.load_state_dict(state["sums"])

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        sums = Sums()
        sums.load_state_dict(*(state["sums"] for state in states))
        return {"sums": sums.state_dict()}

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

    def result(self) -> float:
        rows = self.state_dict()["rows"]
        if not rows or not len(rows[0]):
            return math.nan
        return float(self._finish(*(column.numpy() for column in rows)))

    def state_dict(self) -> dict[str, Any]:
        if len(self._parts) > 1 or (self._parts and not self._parts[0][0].is_cpu):
            columns = zip(*self._parts, strict=True)
            self._parts = [tuple(torch.cat([part.cpu() for part in column]) for column in columns)]
        return {"rows": list(self._parts[0]) if self._parts else []}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._parts = [tuple(state["rows"])] if state["rows"] else []

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        columns = zip(*(state["rows"] for state in states if state["rows"]), strict=True)
        return {"rows": [torch.cat(column) for column in columns]}

    def _keep(self, *columns: Tensor) -> None:
        # Copies, since a module may return a buffer that it goes on to reuse.
        self._parts.append(tuple(column.clone() for column in columns))
        if not columns[0].is_cpu and len(self._parts) % 256 == 0:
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
