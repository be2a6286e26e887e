"""Functions, scikit-learn's metrics and torchmetrics objects, as a `Metric`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import describe, leaves
from kerastorch.losses._functions import UserFunction
from kerastorch.losses._spec import OutputSpec, align, differ_by_a_column
from kerastorch.metrics._base import (
    Kept,
    Metric,
    Summed,
    position_weights,
    snake_case,
    total_and_count,
)
from kerastorch.metrics._classification import by_label, predicted_and_true
from kerastorch.metrics._torchmetrics import get_state, set_state, stateful_parts


def name_of(function: Any) -> str:
    function = function if hasattr(function, "__name__") else getattr(function, "func", function)
    return str(getattr(function, "__name__", snake_case(type(function).__name__))).strip("<>")


def cannot_weigh(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name!r} is in weighted_metrics, but {reason}, so the weights cannot be applied. "
        "Move it to metrics."
    )


class FunctionMetric(Summed):
    """The mean of a function that returns one value a sample, or one a batch."""

    _per_sample = False

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function))
        self._call = UserFunction(function)
        self.direction = getattr(function, "direction", None)

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        self._add(y_pred, y_true, weight, spec)

    def _statistics(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> Any:
        result = self._call(y_pred, y_true)
        try:
            values = torch.as_tensor(result).detach()
        except (TypeError, RuntimeError):
            raise TypeError(
                f"The metric {self.name!r} returned {describe(result)}. "
                "Return a number, or one value a sample."
            ) from None
        rows = next(len(leaf) for leaf in leaves((y_true, y_pred)) if getattr(leaf, "ndim", 0))
        if values.ndim and (len(values) == rows or values.numel() > 1):
            return total_and_count(values, weight)
        if weight is not None:
            raise cannot_weigh(self.name, "it returns one number for the batch")
        return values.reshape(()) * rows, rows


class SklearnMetric(Kept):
    """A function of `sklearn.metrics`, called once on the labels or scores of the whole data."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function))
        self._function = function
        parameters = list(inspect.signature(function).parameters)
        if parameters[0] == "estimator":
            raise TypeError(
                f"The metric {function!r} is a scorer, which takes an estimator. Pass the "
                "function of sklearn.metrics itself, with any options in functools.partial."
            )
        self._takes_weights = "sample_weight" in parameters
        inner = getattr(function, "func", function)
        original, self._regression = name_of(inner), inner.__module__.endswith("_regression")
        takes_labels = parameters[1] in ("y_pred", "y2", "labels_pred")
        self._wants_scores = "log_loss" in original or not takes_labels
        self._names_classes = "labels" in set(parameters) - set(getattr(function, "keywords", ()))
        self._of_classes = not self._regression
        self._wants_margins = parameters[1] == "pred_decision"
        is_cost = original.endswith(("_loss", "_error", "_deviance"))
        self.direction = "min" if is_cost else "max"

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if weight is not None and not self._takes_weights:
            raise cannot_weigh(self.name, "it takes no sample_weight")
        if self._regression:
            guess, true, kept = spec.values(y_pred), align(y_pred, y_true), None
            guess, true = by_label(guess, spec), by_label(true, spec)
        else:
            guess, true, kept = self._classify(y_pred, y_true, spec)
        rows = true[:, 0]
        weight = None if weight is None else weight.flatten()
        if weight is not None and len(rows) % len(weight) == 0:
            weight = weight.repeat_interleave(len(rows) // len(weight))
        weight = position_weights(rows, weight, kept)
        self._keep(guess, true, torch.ones_like(rows).float() if weight is None else weight.float())

    def _classify(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> tuple[Any, Any, Any]:
        kind = spec.kind_for(y_pred, y_true, self.name)
        raw = self._wants_margins or spec.scale in (None, "margins")
        if self._wants_scores and kind == "binary":
            guess = y_pred if raw else spec.probabilities(y_pred, kind, self.name)
            true, kept = spec.flags(y_pred, y_true, self.name)
        elif self._wants_scores:
            guess, true, kept = spec.labels(y_pred, y_true)
            guess = guess if raw else spec.probabilities(guess, kind, self.name)
            guess = guess[:, 1:] - raw * guess[:, :1] if guess.shape[1] == 2 else guess
            guess = guess.movedim(1, -1).flatten(0, -2)
        else:
            guess, true, kept, _ = predicted_and_true(y_pred, y_true, spec, None, self.name)
            guess = guess.long() if kind == "binary" else guess.reshape(-1, 1)
        if kind == "binary":
            kept = None if kept is None else by_label(kept, spec).all(1)
            return by_label(guess, spec), by_label(true.long(), spec), kept
        return guess, true.reshape(-1, 1), None if kept is None else kept.flatten()

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        y_pred, y_true = (v[:, 0] if v.shape[1] == 1 else v for v in (y_pred, y_true))
        y_pred, y_true, weight = y_pred[weight > 0], y_true[weight > 0], weight[weight > 0]
        options = {} if (weight == 1).all() else {"sample_weight": weight}
        if self._wants_scores and self._names_classes and y_true.ndim == 1:
            # Otherwise they are taken from the targets, which may lack one.
            options["labels"] = list(range(2 if y_pred.ndim == 1 else y_pred.shape[1]))
        return self._function(y_true, y_pred, **options)


class TorchMetric(Metric):
    """A torchmetrics object. It gets probabilities where the loss tells how to make them."""

    def __init__(self, metric: Any) -> None:
        super().__init__(snake_case(type(metric).__name__))
        self.metric = metric
        better = getattr(metric, "higher_is_better", None)
        self.direction = None if better is None else "max" if better else "min"

    def reset_state(self) -> None:
        self.metric.reset()

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if weight is not None:
            raise cannot_weigh(self.name, "torchmetrics takes no sample weights")
        if isinstance(y_pred, Tensor) and isinstance(y_true, Tensor):
            self.metric.to(y_pred.device)
            y_pred, y_true = self._prepare(y_pred, y_true, spec)
            if not y_true.numel():  # All of it was padding.
                return
        self.metric.update(y_pred, y_true)

    def _prepare(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> tuple[Tensor, Tensor]:
        kept = None
        if spec.kind == "categorical" and "perplexity" not in self.name:
            y_pred, y_true, kept = spec.labels(y_pred, y_true)
        elif differ_by_a_column(y_pred, y_true):
            shape = min(y_pred.shape, y_true.shape, key=len)
            y_pred, y_true = y_pred.reshape(shape), y_true.reshape(shape)
        classifies = any(
            ".classification." in type(part).__module__ for part in stateful_parts(self.metric)
        )
        if classifies and spec.kind in ("binary", "categorical") and spec.scale != "margins":
            # Left to itself, torchmetrics guesses from each batch's values whether they are logits.
            y_pred, y_true = spec.probabilities(y_pred, spec.kind, self.name), y_true.long()
        if kept is not None and not kept.all():
            y_pred, y_true = y_pred.movedim(1, -1)[kept], y_true[kept]
        return y_pred, y_true

    def result(self) -> Any:
        parts = stateful_parts(self.metric)
        # Every worker is given every row, so torchmetrics must not join the workers again.
        checks = [getattr(part, "distributed_available_fn", None) for part in parts]
        for part in parts:
            part.distributed_available_fn = bool
        try:
            return self.metric.compute()
        finally:
            for part, check in zip(parts, checks, strict=True):
                part.distributed_available_fn = check

    def state_dict(self) -> dict[str, Any]:
        return get_state(self.metric)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state(self.metric, state)
