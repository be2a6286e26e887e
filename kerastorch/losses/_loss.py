"""The base of every loss class, and the adapter through which `compile` uses one."""

from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._devices.precision import at_least_float32
from kerastorch.losses._arguments import loss_args
from kerastorch.losses._base import LossAdapter, Term, has_threshold, reduced
from kerastorch.losses._functions import FunctionLoss
from kerastorch.losses._keras_arguments import check_dtype, checked_reduction
from kerastorch.losses._order import (
    check_call_order,
    check_probabilities,
    checks_order,
    target_first_by_name,
)
from kerastorch.losses._spec import Kind, OutputSpec, Scale, align, spread

EPSILON = 1e-7  # Keras's.
MEAN = "sum_over_batch_size"
Reduction = str | None
Values = tuple[Tensor, Tensor | None]  # A loss for each position, and which positions count.
LinedUp = tuple[Tensor, Tensor, Tensor | None]  # Output, target, and which positions count.


@loss_args
class Loss(nn.Module):
    """The base class of the losses, which are called as `loss(y_true, y_pred, sample_weight)`.

    To write your own, subclass it and define `call` with torch operations. The base class applies
    the weights and the reduction. A loss is an `nn.Module`, so any parameters that it has are
    trained with the model.

    Example:
        >>> from kerastorch.losses import Loss
        >>> class Cubed(Loss):
        ...     def call(self, y_true, y_pred):
        ...         return (y_true - y_pred).abs().pow(3).mean(-1)
        >>> Cubed()([[2.0], [0.0]], [[0.0], [0.0]]).item()
        4.0
    """

    name: str | None = None
    reduction: Reduction = MEAN
    _kind: Kind | None = None
    _scale: Scale | None = None  # In a direct call.
    _per_sample = True
    _by_error = False  # It depends on nothing but `y_pred - y_true`.
    _by_element = False  # `_values` has an axis left that Keras has averaged by then.
    _symmetric = False
    _as_keras = True  # In `compile` it has Keras's habits, and ignores from_logits.
    _is_preset = False  # It was made from a string, so it reads the output as `compile` says.
    _smooths = False  # It takes `compile`'s label_smoothing, unless it is as in Keras.
    _output_first = False  # The names of the parameters of `call` say so.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(call := vars(cls).get("call"), FunctionType):
            cls._output_first = target_first_by_name(partial(call, None)) is False

    def __init__(self, name: str | None = None, reduction: Reduction = MEAN, dtype: Any = None):
        super().__init__()
        check_dtype(dtype)
        self.name, self.reduction = name, checked_reduction(reduction)

    @loss_args
    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        """Return the loss of each sample, before any weights and reduction.

        An override gets the targets first, unless its parameter names put the output first.
        """
        values, kept = self._direct_values(*as_tensors(y_true, y_pred))
        return values if kept is None else values.where(kept, 0)

    @checks_order
    @loss_args
    def forward(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """Compute the loss. Calling the object runs this method.

        Returns:
            A scalar tensor, or with `reduction="none"` the weighted loss of each sample.
        """
        y_true, y_pred = as_tensors(y_true, y_pred)
        if type(self).call is Loss.call:
            values, kept = self._direct_values(y_true, y_pred)
        else:
            pair = (y_pred, y_true) if self._output_first else (y_true, y_pred)
            values, kept = self.call(*pair), None
        weight = None
        if sample_weight is not None:
            weight = torch.as_tensor(sample_weight, dtype=values.dtype, device=values.device)
            values = values.expand(weight.shape) if not values.ndim else values
        if self.reduction not in ("none", None):
            return reduced(values, weight, kept, self.reduction).value
        values = values if weight is None else values * spread(weight, values)
        return values if kept is None else values.where(kept, 0)

    def extra_repr(self) -> str:
        """Return the settings, as `repr` shows them."""
        settings = vars(self).items()
        return ", ".join(f"{k}={v!r}" for k, v in settings if k[0] != "_" and k != "training")

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred).")

    def _fused(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float
    ) -> Term | None:
        """Return the mean of `_values` from one of torch's kernels, where one gives it."""
        return None

    def _check_order(self, y_true: Any, y_pred: Any) -> None:
        check_order(type(self).__name__, y_true, y_pred, self._direct_spec())

    def _direct_spec(self) -> OutputSpec:
        ignored = getattr(self, "ignore_class", None)
        axis = getattr(self, "axis", -1) if self._kind == "categorical" and self._as_keras else None
        return OutputSpec(self._kind, self._scale, axis, -100 if ignored is None else ignored)

    def _direct_values(self, y_true: Tensor, y_pred: Tensor) -> Values:
        if self._scale == "probabilities":
            check_probabilities(type(self).__name__, y_pred)
        return self._averaged(*self._values(y_pred, y_true, self._direct_spec()))

    def _averaged(self, values: Tensor, kept: Tensor | None) -> Values:
        if not self._by_element or values.ndim < 2:
            return values, kept
        axis = getattr(self, "axis", -1)
        if kept is None:
            return values.mean(axis), None
        return values.where(kept, 0).sum(axis) / kept.sum(axis).clamp(min=1), kept.any(axis)


class FormulaLoss(Loss):
    """A loss that is a formula of each position's output and target."""

    _name: str | None = None

    def __init__(self, reduction: Reduction = MEAN, name: str | None = None, dtype: Any = None):
        super().__init__(name or self._name, reduction, dtype)

    def _values(
        self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, smoothing: float = 0.0
    ) -> Values:
        scores, target, kept = self._lined_up(y_pred, y_true, spec, smoothing)
        return self._formula(scores, target, spec), kept

    def _lined_up(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec, _: float, /) -> LinedUp:
        return line_up(y_pred, y_true, spec)

    def _formula(self, scores: Tensor, target: Tensor, spec: OutputSpec, /) -> Tensor:
        raise NotImplementedError


def line_up(y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> LinedUp:
    """Return output and target ready for a formula, and which positions count (`None` for all)."""
    if y_pred.is_complex() or y_true.is_complex():
        raise TypeError(
            "The output or the target is complex, and of the named losses only 'mse', 'mae', "
            "'huber' and 'smooth_l1' take that. Pass one of them, or a function of your own."
        )
    if spec.kind == "regression":
        return spec.without_missing(y_pred, align(y_pred, y_true).to(y_pred.dtype))
    if spec.kind == "categorical":
        scores, target = spec.classes(y_pred, y_true)
        if target.ndim == scores.ndim:
            target = target.clamp(min=0)
            return scores, target, spec.kept_rows(target)
        kept = spec.kept(target)
    else:
        scores, target = y_pred, align(y_pred, y_true).to(y_pred.dtype)
        kept = spec.kept_flags(target)
    return scores, target if kept is None else torch.where(kept, target, 0), kept


def as_tensors(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    if isinstance(y_pred, dict | tuple):  # Several outputs, for a subclass that takes them.
        return y_true, y_pred
    y_pred = torch.as_tensor(y_pred)
    if not y_pred.is_complex():
        y_pred = at_least_float32(y_pred) if y_pred.is_floating_point() else y_pred.float()
    if not isinstance(y_true, Tensor | dict | tuple):
        y_true = torch.as_tensor(y_true)
        y_true = y_true.to(y_pred.dtype) if y_true.is_floating_point() else y_true
    return y_true.to(y_pred.device) if isinstance(y_true, Tensor) else y_true, y_pred


def check_order(user: str, y_true: Any, y_pred: Any, spec: OutputSpec) -> None:
    """Refuse a direct call of a loss whose first argument cannot be its target."""
    if isinstance(y_true, dict | tuple) or isinstance(y_pred, dict | tuple):
        return
    of_classes = spec.scale is not None and spec.kind != "regression"
    if of_classes or not isinstance(y_true, Tensor) or not isinstance(y_pred, Tensor):
        y_true, y_pred = torch.as_tensor(y_true), torch.as_tensor(y_pred)
    bounds = (-1 if spec.scale == "margins" else 0, 1)
    check_call_order(
        user, y_true, y_pred, of_classes=of_classes, ignored=spec.ignore_index, bounds=bounds
    )


class ClassLoss(LossAdapter):
    """One of our classes, as an object of the user's or as the preset that a string names."""

    named = True
    fuses = True
    _smoothing = 0.0

    def __init__(self, loss: Loss, preset: str | None = None, scale: Scale | None = None) -> None:
        self.loss, self.kind, self.scale = loss, loss._kind, scale or loss._scale
        if preset is None:
            self.module, self.label = loss, type(loss).__name__
        else:
            loss._is_preset, loss._as_keras, self.label = True, False, f"The loss {preset!r}"
        self._own_call = None
        if type(loss).call is not Loss.call:
            self._own_call = FunctionLoss(loss.call, f"{self.label}.call", not loss._output_first)
        self.keras, self.takes_trees = loss._as_keras, self._own_call is not None
        has_choice = getattr(loss, "from_logits", None) is not None and preset is None
        self.fixed_scale = self.keras or has_choice or self.takes_trees
        if self.scale == "probabilities" and not self.fixed_scale:
            self.scale = "logits"
        self.ignore_index = getattr(loss, "ignore_class", None)
        self.per_sample, self.symmetric = loss._per_sample and not self.takes_trees, loss._symmetric
        self.takes_scaled_targets = loss._by_error and not (self.takes_trees or has_threshold(loss))
        if len(quantiles := getattr(loss, "_quantiles", ())) > 1:
            self.quantiles = quantiles
        # Keras's default of -1 leaves room for torch's layout, which has the classes on axis 1.
        if (axis := loss._direct_spec().class_axis) != -1:
            self.class_axis = axis

    def smooth(self, amount: float) -> bool:
        applies = self.loss._smooths and not (self.keras or self.takes_trees)
        self._smoothing = amount if applies else 0.0
        return applies

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        loss, kept = self.loss, None
        is_mean = loss.reduction != "sum"
        if spec.skips_nan and spec.can_miss(y_true) and not self._masks():
            return self.term_of_known(y_pred, y_true, weight, spec, size)
        if self._own_call is not None:
            values = self._own_call.values(y_pred, y_true)
            if is_mean and weight is None and not values.ndim:
                return self._own_call.mean(values, y_pred, y_true, spec, size)
        else:
            if self.kind not in (None, spec.kind):  # As a metric, beside another loss.
                spec = replace(spec, kind=self.kind)
            fuses = is_mean and weight is None and self.fuses
            if fuses and (term := loss._fused(y_pred, y_true, spec, self._smoothing)) is not None:
                return term
            values, kept = loss._values(y_pred, y_true, spec, self._smoothing)
            if not is_mean:
                values, kept = loss._averaged(values, kept)
        if is_mean and not values.ndim:  # One value for the batch, which Keras gives to each row.
            values, kept = values.expand(size), None
        term = reduced(values, weight, kept, loss.reduction)
        return term if is_mean else term._replace(count=size)

    def _masks(self) -> bool:
        is_formula = isinstance(self.loss, FormulaLoss) or self.kind == "regression"
        return is_formula and self._own_call is None
