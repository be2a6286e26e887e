"""Keras's `Loss`, and the way in which it and its subclasses give a `Term`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._base.tree import describe
from kerastorch._devices.precision import at_least_float32
from kerastorch.losses import _base
from kerastorch.losses._base import Term, reduced
from kerastorch.losses._functions import UserFunction
from kerastorch.losses._keras_arguments import check_dtype, checked_reduction
from kerastorch.losses._spec import Kind, OutputSpec, Scale, spread

Values = tuple[Tensor, Tensor | None]  # A loss for each position, and which positions count.


class Loss(nn.Module):
    """The base of the losses with Keras's names. They are called as `loss(y_true, y_pred)`.

    A subclass writes `call`, and returns one value a sample.

    Example:
        >>> class Cubed(Loss):
        ...     def call(self, y_true, y_pred):
        ...         return (y_true - y_pred).abs().pow(3).mean(-1)
        >>> Cubed()([[2.0], [0.0]], [[0.0], [0.0]]).item()
        4.0
    """

    _kind: Kind | None = None
    _scale: Scale | None = None
    _per_sample = True
    _by_element = False  # `_values` has an axis left that Keras has averaged by then.

    def __init__(
        self,
        name: str | None = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_dtype(dtype)
        self.name, self.reduction = name, checked_reduction(reduction)

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        """Return the loss of each sample, before any weights and reduction."""
        y_true, y_pred = _as_tensors(y_true, y_pred)
        values, kept = self._averaged(*self._values(y_pred, y_true, self._spec_alone()))
        return values if kept is None else values.where(kept, 0)

    def forward(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        y_true, y_pred = _as_tensors(y_true, y_pred)
        if self._has_own_call():
            values, kept = self.call(y_true, y_pred), None
        else:
            values, kept = self._averaged(*self._values(y_pred, y_true, self._spec_alone()))
        weight = None
        if sample_weight is not None:
            weight = torch.as_tensor(sample_weight, dtype=values.dtype, device=values.device)
            values = values.expand(weight.shape) if not values.ndim else values
        if self.reduction not in ("none", None):
            return reduced(values, weight, kept, self.reduction).value
        values = values if weight is None else values * spread(weight, values)
        return values if kept is None else values.where(kept, 0)

    def extra_repr(self) -> str:
        own = vars(self).items()
        return ", ".join(f"{k}={v!r}" for k, v in own if k[0] != "_" and k != "training")

    def _values(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> Values:
        raise NotImplementedError(f"{type(self).__name__} must define call(y_true, y_pred).")

    def _has_own_call(self) -> bool:
        return type(self).call is not Loss.call

    def _averaged(self, values: Tensor, kept: Tensor | None) -> Values:
        if not self._by_element or values.ndim < 2:
            return values, kept
        axis = getattr(self, "axis", -1)
        if kept is None:
            return values.mean(axis), None
        return values.where(kept, 0).sum(axis) / kept.sum(axis).clamp(min=1), kept.any(axis)

    def _spec_alone(self) -> OutputSpec:
        ignored = getattr(self, "ignore_class", None)
        axis = getattr(self, "axis", -1) if self._kind == "categorical" else None
        return OutputSpec(self._kind, self._scale, axis, -100 if ignored is None else ignored)


def _as_tensors(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    if isinstance(y_pred, dict | tuple):  # Several outputs, for a subclass that takes them.
        return y_true, y_pred
    y_pred = torch.as_tensor(y_pred)
    if not y_pred.is_complex():
        y_pred = at_least_float32(y_pred) if y_pred.is_floating_point() else y_pred.float()
    if not isinstance(y_true, Tensor | dict | tuple):
        y_true = torch.as_tensor(y_true)
        y_true = y_true.to(y_pred.dtype) if y_true.is_floating_point() else y_true
    return y_true.to(y_pred.device) if isinstance(y_true, Tensor) else y_true, y_pred


class KerasLoss(_base.Loss):
    named = fixed_scale = keras = True

    def __init__(self, module: Loss) -> None:
        self.module, self.label = module, type(module).__name__
        self.kind, self.scale = module._kind, module._scale
        self.ignore_index = getattr(module, "ignore_class", None)
        self.per_sample = module._per_sample and not module._has_own_call()
        self.takes_trees = module._has_own_call()
        self._call = UserFunction(module.call, target_first=True)
        # Keras's default of -1 leaves room for torch's layout, which has the classes on axis 1.
        if self.kind == "categorical" and getattr(module, "axis", -1) != -1:
            self.class_axis = module.axis  # type: ignore[assignment]

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        module = self.module
        if module._has_own_call():
            values, kept = self._call(y_pred, y_true), None
            if not isinstance(values, Tensor):
                raise TypeError(
                    f"{self.label}.call returned {describe(values)}, but a loss must be a tensor "
                    "computed with torch, so that it has a gradient."
                )
        else:
            if self.kind not in (None, spec.kind):  # As a metric, beside another loss.
                spec = replace(spec, kind=self.kind)
            values, kept = module._values(y_pred, y_true, spec)
            if module.reduction == "sum":
                values, kept = module._averaged(values, kept)
        if not values.ndim and module.reduction != "sum":
            values = values.expand(size)  # One value for the batch, which Keras gives to each row.
        term = reduced(values, weight, kept, module.reduction)
        return term._replace(count=size) if term.summed else term
