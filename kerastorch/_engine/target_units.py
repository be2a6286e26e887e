"""Between the units of the module, which trains on preprocessed targets, and the target's own."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kerastorch import metrics
from kerastorch._base.autograd import bounds_of, last_operation
from kerastorch._base.tree import describe, leaves, map_leaves, map_tensors, with_batch_axis
from kerastorch._devices.precision import at_least_float32
from kerastorch._devices.transfer import to_float64
from kerastorch._engine.learner import Learner
from kerastorch._engine.tracker import Tracker
from kerastorch.losses._base import Term
from kerastorch.losses._heads import Head
from kerastorch.preprocessing import Preprocessor, Standardize

Convert = Callable[[Preprocessor, Tensor], Tensor]
_BY_ERROR = (  # The metrics that stay the same when outputs and targets are both shifted.
    *(metrics.MeanAbsoluteError, metrics.MeanSquaredError, metrics.RootMeanSquaredError),
    *(metrics.MAE, metrics.MSE, metrics.RMSE, metrics.R2, metrics.R2Score),
)
_LINKS: dict[Any, Callable[[Tensor], Tensor]] = {
    None: lambda values: values,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "softmax": lambda values: values.softmax(-1),
}


def preprocessor_of(head: Head, nested: Any) -> Any:
    """Return the one of a model's target preprocessors that is for this output, if any."""
    if head.name is None or not isinstance(nested, Mapping | tuple):
        return nested
    if isinstance(nested, tuple):
        nested = {f"output_{place}": one for place, one in enumerate(nested, 1)}
    return nested.get(head.name)


def scalers_of(learner: Learner) -> Any:
    """Return the target preprocessors that change the units, nested as they are, or None."""
    if learner.target_preprocessor is None:
        return None
    nested = map_leaves(lambda one: None if one.gives_ids else one, learner.target_preprocessor)
    return nested if leaves(nested) else None


def restored(learner: Learner, output: Any, size: int = 0) -> Any:
    """Return the module's output for `size` rows in the target's units, by torch operations."""
    return output if scalers_of(learner) is None else TargetUnits(learner).predicted(output, size)


def in_module_units(learner: Learner, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return `predict_step`, such that a `self(x)` in it does not preprocess a second time."""

    def call(batch: Any) -> Any:
        before = getattr(learner.this_thread, "is_predicting", False)
        learner.this_thread.is_predicting = True
        try:
            return function(batch)
        finally:
            learner.this_thread.is_predicting = before

    return call if learner.preprocessors() else function


def _convert(function: Convert, scalers: Any, values: Any) -> Any:
    """Apply `function` to each part of an output, or of the targets, that has a preprocessor."""
    if not leaves(scalers) or values is None:
        return values
    if isinstance(scalers, Preprocessor):
        if isinstance(values, Tensor):
            return function(scalers, values)
        if isinstance(values, tuple | list) and _are_columns(values, scalers.width):
            joined = function(scalers, torch.cat(list(values), 1))
            return joined.split([one.shape[1] for one in values], 1)
        scalers = {"logits": scalers}  # As Hugging Face calls a regression's output, too.
    if isinstance(values, Mapping) and isinstance(scalers, Mapping):
        wanted = [key for key, one in scalers.items() if leaves(one)]
        if all(key in values for key in wanted):
            values = dict(values) if torch.compiler.is_compiling() else copy.copy(values)
            for key in wanted:
                values[key] = _convert(function, scalers[key], values[key])
            return values
    elif isinstance(values, tuple | list) and type(scalers) is tuple and values[len(scalers) - 1 :]:
        parts = [_convert(function, *pair) for pair in zip(scalers, values, strict=False)]
        return getattr(values, "_make", type(values))([*parts, *values[len(parts) :]])
    raise ValueError(
        f"The module's output is {describe(values)}, so target_preprocessor cannot tell which "
        "part to turn back into the target's units. Nest the outputs, the targets and the "
        "preprocessors alike, with None for a part that needs none. A predict_step of your own "
        "must return tensors in that nesting too."
    )


def _are_columns(parts: Any, width: int | None) -> bool:
    """Say whether each of several heads gives some of the target's columns."""
    are_tables = all(isinstance(one, Tensor) and one.ndim == 2 for one in parts)
    return are_tables and sum(one.shape[1] for one in parts) == width


def is_for_every_loss(scaler: Any) -> bool:
    return isinstance(scaler, Standardize) and scaler._for_every_loss


def _lent(scaler: Preprocessor, values: Tensor) -> Tensor:
    """A user's code may work in place, on tensors that the loss and the metrics still need."""
    return values if type(scaler) is Standardize else values.clone()


def _forward(scaler: Preprocessor, values: Tensor) -> Tensor:
    scaled: Tensor = scaler.transform(_lent(scaler, values))
    return scaled


def _answer(scaler: Preprocessor, values: Tensor) -> Tensor:
    if isinstance(scaler, Standardize):
        # scikit-learn's regressors predict in float64.
        is_widened = scaler._by_estimator and not torch.compiler.is_compiling()
        if scaler._needs_float64:  # An export runs on the CPU, but may be traced without float64.
            is_widened, values = True, values.cpu() if torch.compiler.is_exporting() else values
        values = _LINKS[scaler._link](to_float64(values) if is_widened else values)
    return _inverse(scaler, values)


def _inverse(scaler: Preprocessor, values: Tensor) -> Tensor:
    inverse: Tensor = scaler.inverse(_lent(scaler, values))
    return inverse


def _as_given(scaler: Preprocessor, values: Tensor) -> Tensor:
    """Undo the scaling of targets. Whole numbers come back exactly, as for a mask of `y > 0`."""
    restored = _inverse(scaler, values)
    if scaler.takes != "tensors":
        return restored
    whole = restored.round()
    is_whole = torch.isclose(_forward(scaler, whole).to(values.dtype), values, 2.0**-22, 0)
    return torch.where(is_whole, whole, restored)


def _layout_of(scaler: Preprocessor, scalers: Any, heads: list[Head]) -> dict[str, Any]:
    """Return what the losses say of the outputs that are in this preprocessor's units."""
    own = [head for head in heads if preprocessor_of(head, scalers) is scaler]
    return {
        "quantiles": any(head.spec.quantiles for head in own),
        "variance": len(heads) == 1 and any(head.loss and head.loss.has_variance for head in own),
        "outputs": [head.name for head in own if head.name is not None],
    }


def _by_output(scaler: Preprocessor, names: list[str], output: Any) -> Any:
    """Nest one target's preprocessor as the output is, of which only some parts may be for it."""
    if names and isinstance(output, Mapping):
        return dict.fromkeys(names, scaler)
    if names and isinstance(output, tuple | list):
        return tuple(scaler if f"output_{n + 1}" in names else None for n in range(len(output)))
    return scaler


def _check_reaches(scaler: Preprocessor, output: Tensor) -> None:
    if not (isinstance(scaler, Standardize) and scaler._is_centred) or output.grad_fn is None:
        return
    last, (low, high) = last_operation(output), bounds_of(output)
    is_activated = last not in (None, "linear")
    if is_activated or low > -0.01 or high < 0.01:
        bounds = f"lies between {round(low, 3) + 0.0:g} and {round(high, 3) + 0.0:g}"
        cause = f"comes straight from {last}" if is_activated else bounds
        raise ValueError(
            f"The module's output {cause}, so it cannot reach standardised "
            "targets, which lie far to both sides of 0. Remove that activation, or scale the "
            "targets into its range: Standardize(mean=0, variance=size**2) only divides them."
        )


class TargetUnits:
    """Gives each loss its units. With `as_given`, the step has the target's, else the module's."""

    def __init__(self, learner: Learner, as_given: bool = False) -> None:
        self.scalers, self._as_given = scalers_of(learner), as_given
        self._heads = learner.setup.objective.losses if learner.setup else []
        self._objective = learner.setup.objective if learner.setup else None
        self._layouts = [
            (one, (not self._heads and one._layout) or _layout_of(one, self.scalers, self._heads))
            for one in leaves(self.scalers)
        ]
        self._by_quantile = [one for one, layout in self._layouts if layout["quantiles"]]
        self._has_variance = any(layout["variance"] for _, layout in self._layouts)
        self._is_checked = False
        own = self.heads_in_target_units()
        # Those whose loss needs other units than the step has.
        self._others = [h for h in self._scaled() if any(h is one for one in own) != as_given]

    def scaler_of(self, head: Head) -> Any:
        return preprocessor_of(head, self.scalers)

    def _scaled(self) -> list[Head]:
        """Return the heads for which the units are ours to choose."""
        pairs = ((head, self.scaler_of(head)) for head in self._heads)
        return [head for head, one in pairs if leaves(one) and not is_for_every_loss(one)]

    def heads_in_target_units(self) -> list[Head]:
        """Those whose loss may go by more than the size of the error, as a relative one does."""
        return [head for head in self._scaled() if head.loss and not head.loss.takes_scaled_targets]

    def note_layouts(self) -> None:
        """Keep them with the preprocessors, which a model without its losses still has."""
        for one, layout in self._layouts:
            if one._layout or any(layout.values()):
                vars(one)["_layout"] = layout

    def check_losses(self) -> None:
        for head in self._scaled():
            if head.loss and head.loss.scale is not None:
                found = leaves(self.scaler_of(head))
                raise ValueError(
                    f"{head.loss.label} reads the output as {head.loss.scale.replace('_', ' ')}, "
                    f"so its targets cannot go through {type(found[0]).__name__}. Leave that out "
                    "of target_preprocessor. Labels is the one for classes."
                )

    def restored(self, output: Any, size: int = 0, function: Convert = _inverse) -> Any:
        def convert(scaler: Preprocessor, values: Tensor) -> Tensor:
            if function is _answer and values.dtype is torch.bool:  # A predict_step's flags.
                return values
            if function is _inverse and not (self._is_checked or torch.compiler.is_compiling()):
                _check_reaches(scaler, values)
            values = at_least_float32(with_batch_axis(values, size))
            if not any(scaler is one for one in self._by_quantile):
                return function(scaler, values)
            return torch.stack([function(scaler, one) for one in values.unbind(-1)], -1)

        is_pair = isinstance(output, tuple | list) and len(output) == 2
        if self._has_variance and is_pair and isinstance(self.scalers, Standardize):
            mean, variance = convert(self.scalers, output[0]), with_batch_axis(output[1], size)
            scale = self.scalers._operands(mean)[3]
            return mean, variance.to(mean.device) * scale ** (-2 if function is _forward else 2)
        scalers = self.scalers
        if isinstance(scalers, Preprocessor):
            scalers = _by_output(scalers, self._layouts[0][1]["outputs"], output)
        return _convert(convert, scalers, output)

    def predicted(self, output: Any, size: int = 0) -> Any:
        """Return the output as `predict` gives it."""
        return self.restored(output, size, _answer)

    def calling(self, module: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda x, labels: self.restored(module(x, labels), _rows(x))

    def terms(self, y_pred: Any, y: Any, weight: Any, size: int) -> list[Term]:
        """Stand in for `Objective.terms`."""
        assert self._objective is not None
        if not (self._is_checked or torch.compiler.is_compiling()):
            self.restored(y_pred, size)  # An output that does not fit must not wait for predict.
            self._is_checked = True
        if not (pairs := self.for_losses(y_pred, y, size)):
            return self._objective.terms(y_pred, y, weight, size)
        each = ((head, pairs.get(head.name, (y_pred, y))) for head in self._heads)
        return [term for head, pair in each for term in head.terms(*pair, weight, size)]

    def for_losses(self, y_pred: Any, y: Any, size: int) -> dict[str | None, tuple[Any, Any]]:
        """Return the output and the targets for each loss whose units are not the step's."""
        if not self._others:
            return {}
        converted = (
            self.restored(y_pred, size, _forward if self._as_given else _inverse),
            _convert(_forward if self._as_given else _as_given, self.scalers, y),
        )
        return {head.name: converted for head in self._others}

    def for_metrics(
        self, y_pred: Any, y: Any, size: int, back: Convert = _as_given
    ) -> tuple[Any, Any]:
        """Return the step's output and targets in the target's units."""
        if self._as_given:
            return y_pred, y
        y_pred = self.restored(y_pred, size, lambda one, values: _inverse(one, _widen(values)))
        return y_pred, _convert(lambda one, values: back(one, _widen(values)), self.scalers, y)


def _widen(values: Tensor) -> Tensor:
    """In float32, a large mean would swallow the errors."""
    return to_float64(values.detach())


def _rows(x: Any) -> int:
    return next((one.shape[0] for one in leaves(x) if getattr(one, "ndim", 0)), 0)


class RescalingTracker(Tracker):
    """Takes outputs and targets in the module's units, and measures them in the target's."""

    def __init__(self, tracker: Tracker, units: TargetUnits) -> None:
        vars(self).update(vars(tracker))
        self.units = units
        by_error = all(type(one.metric) in _BY_ERROR for one in self.metrics)
        self._back, self._scale = _inverse if by_error else _as_given, None
        # The mean cancels in an error. Leaving it out takes a tenth off a small step.
        if by_error and type(scaler := units.scalers) is Standardize and scaler.width == 1:
            self._scale = scale if 1e-9 < (scale := scaler.scale.item()) < 1e9 else None

    def measure(self, y_pred: Any, y: Any, weight: Any, size: int, is_filler: bool) -> None:
        if self._scale is not None and type(y_pred) is Tensor and type(y) is Tensor:
            y_pred, y = at_least_float32(y_pred.detach()) * self._scale, y * self._scale
        else:
            y_pred, y = self.units.for_metrics(y_pred, y, size, self._back)
            weight = map_tensors(_widen, weight)
        super().measure(y_pred, y, weight, size, is_filler)
