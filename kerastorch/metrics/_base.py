"""The `Metric` base class, and the two ways in which our own metrics keep their state."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.messages import check_choice
from kerastorch._base.missing_names import LeftOut
from kerastorch._base.tree import describe, named_leaves
from kerastorch._devices.precision import at_least_float32
from kerastorch._migrations.metrics import metric_attributes
from kerastorch.losses._keras_arguments import check_dtype
from kerastorch.losses._missing import known_part, needs_whole_rows, weighing_entries
from kerastorch.losses._order import (
    check_call_order,
    check_probabilities,
    checks_order,
    keywords_needed,
    snake_case,
    target_first,
    target_first_by_name,
    value_range,
)
from kerastorch.losses._spec import OutputSpec, Scale, differ_by_a_column, spread
from kerastorch.metrics._nans import nan_probes
from kerastorch.metrics._sums import Floats, Sums
from kerastorch.metrics._torchmetrics import get_state, is_torchmetric, set_state

# How a direct call by position is kept from giving another number with its arguments swapped.
OrderGuard = Literal["checked", "symmetric", "keywords"]
_NAMED_ORDERS: "WeakKeyDictionary[type, bool | None]" = WeakKeyDictionary()
_INNER = "inner metrics"  # A key that no attribute can have.


def _metrics_in(outer: "Metric") -> dict[str, Any]:
    """Return the metrics that another holds. In a file, they would lack their totals."""
    held = named_leaves(vars(outer))
    return {place: one for place, one in held if isinstance(one, Metric) or is_torchmetric(one)}


class Metric:
    """The base class of the metrics, which accumulate a value over a pass through the data.

    To write your own, subclass it and define `reset_state`, `update_state` and `result`. Keep the
    state in plain attributes.

    You can also subclass a built-in metric. If you pass the output, or a slice of it, on to
    `super().update_state`, it is read as the loss declares. Anything that you compute from logits,
    such as `y_pred.sigmoid()`, is read as in a direct call.

    When you train on several workers, pass a metric with its own state to `compile`. As an
    attribute of the model it is refused, because the workers' states cannot be merged. Totals that
    are kept in `Mean` and `Sum` can be.

    Args:
        name: The key in the logs. The default is the class's name in snake case.

    Attributes:
        direction: "max" if higher values are better, or "min" if lower ones are. With it, callbacks
            such as `EarlyStopping` can monitor the metric without a `mode`.

    Example:
        >>> from kerastorch.metrics import Metric
        >>> class WorstError(Metric):
        ...     direction = "min"
        ...
        ...     def reset_state(self):
        ...         self.worst = 0.0
        ...
        ...     def update_state(self, y_true, y_pred, sample_weight=None):
        ...         self.worst = max(self.worst, (y_pred - y_true).abs().max().item())
        ...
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
    _target_first: bool | None = None  # Where the names of update_state's parameters do not tell.
    _masks_nan = False  # It leaves missing targets out by itself.
    _weighs_entries = False  # It is a mean of values, which may be one for each entry.
    _is_entrywise: bool | None = None  # `known_part` finds that out.

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.name or snake_case(type(self).__name__)

    add_variable = add_weight = LeftOut(
        "Set plain attributes in reset_state(), such as self.total = 0.0, and add to them."
    )

    def reset_state(self) -> None:
        """Clear the state. The model calls this before each pass over the data."""
        raise NotImplementedError(f"{type(self).__name__} must define reset_state().")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Add one batch to the state.

        An override gets the target and the output in the order that its parameter names show. If
        they do not show it, a subclass of a built-in metric gets the target first.

        Args:
            y_true: The targets.
            y_pred: The predictions, such as a module's output.
            sample_weight: A weight for each sample, or for each position in a sample. The model
                passes it only to its `weighted_metrics`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update_state().")

    def result(self) -> Any:
        """Return the value of the batches since the last reset, as a number, an array or a dict."""
        raise NotImplementedError(f"{type(self).__name__} must define result().")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Add one batch with `update_state`, and return the result so far.

        Args:
            *arguments: The positional arguments of `update_state`, usually `y_true` and `y_pred`.
            **keywords: Its keyword arguments, such as `sample_weight`.

        Returns:
            What `result` returns.
        """
        self.update_state(*arguments, **keywords)
        return self.result()

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a backup in the middle of an epoch must keep.

        By default that is a copy of every attribute, apart from functions.
        """
        kept = {k: v for k, v in vars(self).items() if isinstance(v, Metric) or not callable(v)}
        state = {k: copy.deepcopy(v) for k, v in kept.items()}
        inner = {
            place: one.state_dict() if isinstance(one, Metric) else get_state(one)
            for place, one in _metrics_in(self).items()
        }
        return {**state, _INNER: inner} if inner else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state, as when a run resumes from a backup.

        Args:
            state: A dict that `state_dict` returned.
        """
        vars(self).update({k: copy.deepcopy(v) for k, v in state.items() if k != _INNER})
        for place, metric in _metrics_in(self).items():
            if (saved := state.get(_INNER, {}).get(place)) is not None:
                metric.load_state_dict(saved) if isinstance(metric, Metric) else set_state(
                    metric, saved
                )

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if differ_by_a_column(y_pred, y_true):
            y_true = y_true.reshape(y_pred.shape)
        options = {} if weight is None else {"sample_weight": weight}
        if type(self) not in _NAMED_ORDERS:
            _NAMED_ORDERS[type(self)] = target_first_by_name(self.update_state)
        if (is_first := _NAMED_ORDERS[type(self)]) is None:
            if self._target_first is None:
                trial = partial(_result_after, self, **options)
                self._target_first = target_first(self.update_state, y_true, y_pred, through=trial)
            is_first = self._target_first
        self.update_state(*((y_true, y_pred) if is_first else (y_pred, y_true)), **options)

    def _update_known(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        """`_update`, for targets of which some may be missing."""
        if not spec.can_miss(y_true):
            return self._update(y_pred, y_true, weight, spec)
        spec = replace(spec, skips_nan=False)

        def score(metric: Metric, output: Any, target: Tensor) -> Any:
            metric.reset_state()
            metric._update(output, target, None, spec)
            return metric.result()

        known = known_part(self, score, y_pred, y_true, weight)
        if known.mask is not None and not self._weighs_entries:
            raise needs_whole_rows(f"the metric {self.name!r}")
        with weighing_entries(f"the metric {self.name!r}", known):
            if len(known.y_true):
                self._update(*known[:2], known.masked_weight(), spec)

    def _log_names(self) -> list[str]:
        """Return the names of its values, as far as they are known before it has any."""
        return [self.name]

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        """Join the workers' states, if the metric is mergeable."""
        raise NotImplementedError


def _result_after(metric: Metric, first: Any, second: Any, **options: Any) -> Any:
    metric.reset_state()
    metric.update_state(first, second, **options)
    return metric.result()


def _beside(y_pred: Tensor, value: Any) -> Any:
    if value is None:
        return None
    tensor = torch.as_tensor(value).detach()
    if tensor.device != y_pred.device and tensor.is_floating_point():
        # The device may have no float64.
        tensor = tensor.to(y_pred.dtype if y_pred.is_floating_point() else torch.float32)
    return tensor.to(y_pred.device)


def _is_view(value: Any, of: Tensor) -> bool:
    if value is of or not isinstance(value, Tensor):
        return value is of
    return value.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


def _plain(value: Any) -> Any:
    return np.asarray(value, np.float64) if np.ndim(value) else float(value)


class BuiltIn(Metric):
    """One of our metrics. In `compile` the loss says what the output is, and else the class."""

    from_logits: bool | None = None
    _mergeable = True
    _per_sample = True
    _masks_nan = True
    _target_first = True  # A subclass has its parent's order, unless its names say otherwise.
    _assumed: Scale | None = None  # What a direct call is taken to give. Presets take logits.
    _order: OrderGuard = "checked"
    _saw_nan: bool | Tensor = False  # In a direct call. The tracker watches compiled metrics.
    _handed: tuple[Tensor, OutputSpec] | None = None  # While a compiled subclass has a batch.

    def __init__(self, name: str | None = None, dtype: Any = None) -> None:
        check_dtype(dtype)
        super().__init__(name)
        self.reset_state()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.reset_state.__module__ != __name__:  # It has more state, which we cannot join.
            cls._mergeable = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_saw_nan": bool(self._saw_nan)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(metric_attributes(type(self), state))

    def reset_state(self) -> None:
        self._saw_nan = False

    @checks_order
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Add one batch to the state.

        Args:
            y_true: The targets, as a tensor, an array or a list.
            y_pred: The predictions. For classification they are probabilities, unless the metric
                takes logits by default or has `from_logits=True`.
            sample_weight: A weight for each sample, or for each position in a sample.
        """
        spec, is_assumed = self._spec_of_call(y_pred)
        y_pred = at_least_float32(torch.as_tensor(y_pred).detach())
        y_true, weight = (_beside(y_pred, one) for one in (y_true, sample_weight))
        if not self._looks_at(y_pred):
            spec.targets_checked = True
        elif is_assumed:
            self._check_scale(y_pred, y_true, spec)
        self._add_called(y_pred, y_true, weight, spec)
        for probe in nan_probes(y_pred, y_true, spec):
            self._saw_nan = probe.isnan() | self._saw_nan

    def result(self) -> Any:
        """Return the value of the batches since the last reset, or NaN if a prediction was NaN."""
        return _plain(self._value()) * (math.nan if self._saw_nan else 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"saw_nan": bool(self._saw_nan)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saw_nan = state.get("saw_nan", False)

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return {"saw_nan": any(state.get("saw_nan") for state in states)}

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
            raise TypeError(
                f"The metric {self.name!r} compares one output with its target, but got "
                f"{describe(y_pred)} and {describe(y_true)}. Pass targets, and for several outputs "
                "pass metrics as a dict, such as {'output_1': ['accuracy']}."
            )
        if not self._is_plain():
            self._handed = (y_pred, spec)  # For the subclass's call of super().update_state.
            try:
                return super()._update(y_pred, y_true, weight, spec)
            finally:
                del self._handed
        told = self._told(spec)
        must_check = told.scale is None and self._looks_at(y_pred)
        self._add(y_pred, y_true, weight, told)
        spec.targets_checked = told.targets_checked
        if must_check:  # Only now, so that a metric that assumes nothing has raised its own error.
            self._check_scale(y_pred, y_true, told)

    def _update_known(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        update = self._update if self._masks_nan and self._is_plain() else super()._update_known
        update(y_pred, y_true, weight, spec)

    def _is_plain(self) -> bool:
        """Say whether `update_state` is ours, so that `_add` may be called in its place."""
        return type(self).update_state is BuiltIn.update_state

    def _looks_at(self, values: Tensor) -> bool:
        """Reading values makes the host wait for a device, so there one batch a pass must do."""
        return values.is_cpu or not self._is_fed()

    def _set_from_logits(self, from_logits: bool | None) -> None:
        check_choice("from_logits", from_logits, [None, True, False])
        self.from_logits = from_logits

    def _told(self, spec: OutputSpec) -> OutputSpec:
        """Return what the loss declares. `from_logits` counts where it declares no scale."""
        if self.from_logits is None:
            return spec
        if spec.scale is None or spec.kind == "regression":
            return replace(spec, scale="logits" if self.from_logits else "probabilities")
        if self.from_logits and spec.scale == "probabilities":
            raise ValueError(
                f"{self.name} has from_logits=True, but the loss takes probabilities. "
                "Leave it out: the loss tells the metric what the output is."
            )
        return spec

    def _spec_of_call(self, y_pred: Any) -> tuple[OutputSpec, bool]:
        """Return how to read the argument of `update_state`, and whether its scale is assumed."""
        if self._handed is None:
            spec = OutputSpec(keras=self._assumed != "logits")
        else:
            output, spec = self._handed
            spec, shape = copy.copy(spec), torch.as_tensor(y_pred).shape
            if len(shape) < output.ndim or shape[-1:] == (1,) != output.shape[-1:]:
                # The subclass has picked a column, or reduced the scores to labels.
                spec.kind, spec.quantiles = None if spec.kind == "categorical" else spec.kind, ()
            if spec.scale in ("probabilities", "log_rates") or _is_view(y_pred, output):
                spec = self._told(spec)
                return spec, spec.scale is None
            # The subclass has computed something, and the loss cannot say what that is.
            spec.scale = None
        spec = self._told(spec)
        return replace(spec, scale=spec.scale or self._assumed), not self.from_logits

    def _check_order(self, first: Any, second: Any) -> None:
        user = f"{type(self).__name__}().update_state"
        if self._handed is not None:
            output, spec = self._handed
            if _is_view(second, output):
                return
            is_harmless = self._order == "symmetric" and spec.scale in (None, "probabilities")
            if _is_view(first, output) and not is_harmless:
                raise ValueError(
                    f"{type(self).__name__} passes the output first to super().update_state, "
                    "which takes (y_true, y_pred). Swap the two."
                )
        if self._order == "keywords":
            raise keywords_needed(user)
        if self._order == "checked":
            y_true, y_pred = torch.as_tensor(first), torch.as_tensor(second)
            check_call_order(
                user, y_true, y_pred, of_classes=self._of_classes and self._looks_at(y_true)
            )

    def _check_scale(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> None:
        """Refuse values that are evidently not on the scale that is assumed for them."""
        if not self._depends_on_scale(y_pred, y_pred.numel() == y_true.numel(), spec):
            return
        if spec.scale != "logits":
            return check_probabilities(self.name, y_pred)
        low, high = (None if self._is_fed() else value_range(y_pred)) or (0, 0)
        # An untrained network's logits may lie between 0 and 1 too, but close together.
        if 0 <= low < high - 0.5 and high <= 1 and y_pred.float().frac().any():
            raise ValueError(
                f"{type(self).__name__} takes logits, but y_pred runs from {low:.3g} to "
                f"{high:.3g}, as probabilities do. Say which they are: pass from_logits=False or "
                "from_logits=True."
            )

    def _depends_on_scale(self, y_pred: Tensor, is_binary: bool, spec: OutputSpec) -> bool:
        """Say whether logits and probabilities must not be taken for each other."""
        return False

    def _add_called(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        is_whole = not (y_pred.is_floating_point() or y_pred.is_complex())
        self._add(y_pred.float() if is_whole else y_pred, y_true, weight, spec)

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        raise NotImplementedError

    def _is_fed(self) -> bool:
        raise NotImplementedError

    def _value(self) -> Any:
        raise NotImplementedError


class SumMetric(BuiltIn):
    """A metric that is a function of a few sums, so it needs no memory of the rows."""

    _sums_class = Sums
    _empty = 0.0  # The value of no data, as in Keras. Those that strings name have NaN.

    def reset_state(self) -> None:
        super().reset_state()
        self._sums = self._sums_class()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__().items()  # No private class goes into a pickle.
        # Reading sums changes them, and another thread's pass may be using these.
        return {k: copy.copy(v).state_dict() if isinstance(v, Sums) else v for k, v in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        totals, self._sums = vars(self).get("_sums", []), self._sums_class()
        self._sums.load_state_dict(totals)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"sums": self._sums.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._sums.load_state_dict(state["sums"])

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        sums = self._sums_class.merged([state["sums"] for state in states])
        return super()._merged(states) | {"sums": sums}

    def _is_fed(self) -> bool:
        return not self._sums.is_empty()

    def _value(self) -> Any:
        totals = self._sums.totals()
        return self._finish(*totals) if totals else self._empty

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        self._sums.add(self._statistics(y_pred, y_true, weight, spec))

    def _statistics(
        self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec
    ) -> tuple[Any, ...]:
        """Return the batch's sums. It changes nothing, so that a compiled step can hold it."""
        raise NotImplementedError

    def _finish(self, *totals: Floats) -> Any:
        """By default the sums are those of `total_and_count`, and the result is their ratio."""
        return totals[0] / totals[1] if totals[1] else self._empty


class RowMetric(BuiltIn):
    """A metric that needs every row: it keeps predictions, targets and weights on the CPU."""

    def reset_state(self) -> None:
        super().reset_state()
        self._parts: list[tuple[Tensor, ...]] = []

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rows": self._rows()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._parts = [tuple(state["rows"])] if state["rows"] else []

    def _merged(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        columns = zip(*(state["rows"] for state in states if state["rows"]), strict=True)
        return super()._merged(states) | {"rows": [torch.cat(column) for column in columns]}

    def _is_fed(self) -> bool:
        return bool(self._parts)

    def _value(self) -> Any:
        rows = self._rows()
        return self._finish(*(one.numpy() for one in rows)) if rows and len(rows[0]) else math.nan

    def _rows(self) -> list[Tensor]:
        if len(self._parts) > 1 or not all(t.is_cpu for part in self._parts for t in part):
            columns = zip(*self._parts, strict=True)
            self._parts = [tuple(torch.cat([part.cpu() for part in column]) for column in columns)]
        return list(self._parts[0]) if self._parts else []

    def _keep(self, *columns: Tensor) -> None:
        # Copies, since a module may return a buffer that it goes on to reuse.
        self._parts.append(tuple(column.clone() for column in columns))
        if len(self._parts) % 256 == 0:
            self._parts[-256:] = [tuple(t.cpu() for t in part) for part in self._parts[-256:]]

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        raise NotImplementedError


def estimates(y_pred: Tensor, spec: OutputSpec, user: str, quantile: float = 0.5) -> Tensor:
    """Return the output as an estimate of the target: on its scale, and one for each value."""
    if not spec.quantiles:
        return spec.values(y_pred)
    for index, one in enumerate(spec.quantiles):
        if abs(one - quantile) < 1e-6:
            return y_pred[..., index]
    raise ValueError(
        f"{user} scores the estimate of the quantile {quantile}, but the loss has only "
        f"{list(spec.quantiles)}. Add {quantile} to them, or pass a function that picks a column."
    )


def position_weights(values: Tensor, weight: Tensor | None, kept: Tensor | None) -> Tensor | None:
    """Return each position's weight, with 0 where it is ignored, or `None` if all weigh 1."""
    if weight is None:
        return kept
    weight = spread(weight, values)
    return weight if kept is None else weight * kept


def total_and_count(values: Tensor, weight: Any, kept: Any = None) -> tuple[Any, Any]:
    weight = position_weights(values, weight, kept)
    if weight is None:
        # A sum of booleans first copies them to integers, which takes as long again.
        is_flags = values.dtype is torch.bool and values.is_cpu
        return values.count_nonzero() if is_flags else values.sum(), values.numel()
    return (values * weight).sum(), weight.sum()
