"""Functions, scikit-learn's metrics and torchmetrics objects, as a `Metric`."""

import copy
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.random import keeping_random_state
from kerastorch._base.tree import describe, leaves
from kerastorch._devices.device import CPU
from kerastorch._devices.transfer import to_float64
from kerastorch.losses._functions import UserFunction
from kerastorch.losses._order import snake_case
from kerastorch.losses._resolve import name_of
from kerastorch.losses._spec import OutputSpec, align
from kerastorch.metrics._base import (
    Metric,
    RowMetric,
    SumMetric,
    estimates,
    position_weights,
    total_and_count,
)
from kerastorch.metrics._classification import predicted_and_true
from kerastorch.metrics._nans import finite
from kerastorch.metrics._thresholds import by_label
from kerastorch.metrics._torchmetrics import get_state, set_state, stateful_parts
from kerastorch.metrics._torchmetrics_inputs import (
    MASKED,
    check_can_be_fed,
    ignored_label,
    prepare,
    wants_of,
    with_plain_masks,
)


def cannot_weigh(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name!r} is in weighted_metrics, but {reason}, so the weights cannot be applied. "
        "Move it to metrics."
    )


def _several(name: str, result: Any, fix: str) -> TypeError:
    what = f"{len(result)} different things" if isinstance(result, tuple) else describe(result)
    return TypeError(f"The metric {name!r} gives {what}, which a log cannot hold. {fix}")


def _rows(*sides: Any) -> int:
    for side in sides:  # A list has an item for each sample, such as a string or a dict.
        if isinstance(side, list | tuple) and not any(hasattr(item, "ndim") for item in side):
            return len(side)
    return next((len(leaf) for leaf in leaves(sides) if getattr(leaf, "ndim", 0)), 1)


class FunctionMetric(SumMetric):
    """The mean of a function that returns one value a sample, or one a batch."""

    _per_sample, _empty = False, math.nan
    _masks_nan, _weighs_entries = False, True

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function))
        self._call = UserFunction(function)
        self.direction = getattr(function, "direction", None)

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        self._add(y_pred, y_true, weight, spec)

    def _statistics(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> Any:
        result, rows = self._call(y_pred, y_true), _rows(y_true, y_pred)
        if isinstance(result, tuple) and (type(result) is not tuple or len(result) != rows):
            raise _several(self.name, result, "Return only the one to log, such as result[0].")
        try:
            values = torch.as_tensor(result).detach()
        except (TypeError, RuntimeError):
            raise TypeError(
                f"The metric {self.name!r} returned {describe(result)}. "
                "Return a number, or one value a sample."
            ) from None
        if values.ndim and (len(values) == rows or values.numel() > 1):
            return total_and_count(values, weight)
        if weight is not None:
            raise cannot_weigh(self.name, "it returns one number for the batch")
        count, mean = self._call.count(y_pred, y_true, spec, rows), values.reshape(())
        if isinstance(count, Tensor):  # A mean of no tokens is NaN.
            mean = torch.where(count > 0, mean, 0)
        return mean * count, count


class ScipyMetric(RowMetric):
    """The statistic of a function of `scipy.stats`, called once on the whole data."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function))
        self._function = function
        correlations = ("pearsonr", "spearmanr", "kendalltau", "weightedtau", "pointbiserialr")
        if name_of(getattr(function, "func", function)) in correlations:
            self.direction = "max"

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if weight is not None:
            raise cannot_weigh(self.name, "scipy takes no sample weights")
        y_pred = estimates(to_float64(y_pred), spec, self.name)
        if y_pred.numel() != len(y_pred):
            raise ValueError(
                f"{self.name} compares two lists of numbers, but the output has shape "
                f"{tuple(y_pred.shape)}. Choose the column in a subclass of Metric."
            )
        y_true = align(y_pred, y_true).flatten()
        kept = spec.kept_values(y_true)
        kept = torch.ones_like(y_true, dtype=torch.bool) if kept is None else kept
        self._keep(y_pred.flatten(), y_true, kept)

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        # The bar may ask after a single row.
        if weight.sum() < 2 or np.isnan(y_pred[weight]).any():
            return np.nan
        result = self._function(y_pred[weight], y_true[weight].astype(np.float64))
        return getattr(result, "statistic", result)


def _whole_rows(kept: Tensor | None, true: Tensor) -> Tensor | None:
    """Return which rows count: those with no padding, and with a target that is not missing."""
    return None if kept is None else (kept | true.isnan()).all(1) & kept.any(1)


class SklearnMetric(RowMetric):
    """A function of `sklearn.metrics`, called once on the labels or scores of the whole data."""

    _classes = 0  # As the output has shown. 0 where it is not a choice between classes.
    _is_array: bool | None = None  # Known once the function has been tried.

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name_of(function))
        self._function = function
        parameters = [*inspect.signature(function).parameters, "", ""]
        if parameters[0] == "estimator":
            raise TypeError(
                f"The metric {function!r} is a scorer, which takes an estimator. Pass the "
                "function of sklearn.metrics itself, with any options in functools.partial."
            )
        self._of_features = parameters[:2] == ["X", "labels"]
        if parameters[0] not in ("y_true", "y1", "labels_true") and not self._of_features:
            raise TypeError(
                f"{self.name} takes ({', '.join(parameters[:2])}), not targets and predictions, "
                "so it cannot be a metric. Call it from a function of (y_true, y_pred)."
            )
        self._takes_weights = "sample_weight" in parameters
        inner = getattr(function, "func", function)
        original, self._regression = name_of(inner), inner.__module__.endswith("_regression")
        takes_labels = parameters[1] in ("y_pred", "y2", "labels_pred")
        self._wants_scores = "log_loss" in original or not takes_labels
        self._names_classes = "labels" in set(parameters) - set(getattr(function, "keywords", ()))
        self._of_classes = not self._regression
        self._wants_margins = parameters[1] == "pred_decision"
        # top_k_accuracy_score guesses a threshold from the range of binary scores.
        self._ranks = parameters[1] == "y_score" and "top_k" not in original
        self._of_gains = "dcg" in original
        options = getattr(function, "keywords", {})
        averaged = isinstance(options.get("average", ""), str)
        self._several = not averaged or str(options.get("multioutput")) == "raw_values"
        is_cost = original.endswith(("_loss", "_error", "_deviance", "bouldin_score"))
        self.direction = "min" if is_cost else "max"
        by_column = self._regression or original in ("roc_auc_score", "average_precision_score")
        self._averages_columns = (
            by_column
            and options.get("average", "macro") == "macro"
            and str(options.get("multioutput", "uniform_average")) == "uniform_average"
        )

    def _update_known(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        is_masked = self._averages_columns or spec.kind == "categorical"
        update = Metric._update_known if self._of_features or not is_masked else RowMetric._update
        update(self, y_pred, y_true, weight, spec)

    def _add(self, y_pred: Tensor, y_true: Tensor, weight: Any, spec: OutputSpec) -> None:
        if weight is not None and not self._takes_weights:
            raise cannot_weigh(self.name, "it takes no sample_weight")
        if self._of_features:
            guess, true = y_pred.reshape(len(y_pred), -1), y_true.reshape(len(y_pred), -1)
            if spec.kind == "categorical" and true.shape == guess.shape:
                true = true.argmax(1, keepdim=True)
            kept = spec.kept(true[:, 0])
        elif self._regression or (self._of_gains and y_pred.shape == y_true.shape):
            quantile = getattr(self._function, "keywords", {}).get("alpha", 0.5)
            guess = estimates(y_pred, spec, self.name, quantile) if self._regression else y_pred
            guess, true = by_label(guess, spec), by_label(align(guess, y_true), spec)
            kept = _whole_rows(spec.kept_values(true), true)
        else:
            guess, true, kept = self._classify(y_pred, y_true, spec)
        if self._is_array is None:
            is_whole = weight is None and (kept is None or bool(kept.all())) and not spec.skips_nan
            self._is_array = self._try(guess, true, self._regression and is_whole)
        rows = true[:, 0]
        weight = None if weight is None else weight.flatten()
        if weight is not None and len(rows) % len(weight) == 0:
            weight = weight.repeat_interleave(len(rows) // len(weight))
        weight = position_weights(rows, weight, kept)
        self._keep(guess, true, torch.ones_like(rows).float() if weight is None else weight.float())

    def _classify(self, y_pred: Tensor, y_true: Tensor, spec: OutputSpec) -> tuple[Any, Any, Any]:
        kind = spec.kind_for(y_pred, y_true, self.name)
        raw = self._wants_margins or spec.scale in (None, "margins")
        # In float32, the probabilities of logits from 17 up are all 1.
        if self._wants_scores and kind == "binary":
            # Raw scores rank as their probabilities do.
            raw = raw or self._ranks
            guess = y_pred if raw else spec.probabilities(to_float64(y_pred), kind, self.name)
            (true, kept), classes = spec.flags(y_pred, y_true, self.name), 2
        elif self._wants_scores:
            guess, true, kept = spec.labels(y_pred, y_true)
            classes = guess.shape[1]
            raw = raw or (self._ranks and classes == 2)
            if not raw and spec.scale != "probabilities":
                guess = spec.probabilities(to_float64(guess), kind, self.name)
            guess = guess[:, 1:] - raw * guess[:, :1] if classes == 2 else guess
            guess = guess.movedim(1, -1).flatten(0, -2)
        else:
            guess, true, kept, classes = predicted_and_true(y_pred, y_true, spec, None, self.name)
            guess = guess.long() if kind == "binary" else guess.reshape(-1, 1)
        self._classes = classes or 2
        if kind == "binary":
            known = spec.known(align(y_pred, y_true))
            true = by_label(
                true.long() if known is None else true.float().where(known, math.nan), spec
            )
            kept = _whole_rows(None if kept is None else by_label(kept, spec), true)
            return by_label(guess, spec), true, kept
        return guess, true.reshape(-1, 1), None if kept is None else kept.flatten()

    def _try(self, guess: Tensor, true: Tensor, as_they_are: bool) -> bool:
        """Call the function, so that it fails before the pass does. Say if it gives an array.

        Labels are made up, since the first batch may lack a class.
        """
        options = getattr(self._function, "keywords", {})
        if any(np.ndim(options.get(name, 0)) for name in ("sample_weight", "labels")):
            return False  # They describe the real rows.
        random, classes = np.random.default_rng(0), self._classes or 3
        steps = np.arange(max(2 * classes, 8))[:, None]
        y_true = (steps + np.arange(true.shape[1])) % classes + self._regression
        y_pred = random.uniform(0.1, 0.9, (len(steps), guess.shape[1]))
        if as_they_are and len(true) > 1 and guess.isfinite().all():
            y_pred, y_true = guess.cpu().numpy(), true.cpu().numpy()
        elif not guess.is_floating_point():
            y_pred = y_true
        elif guess.shape[1] > true.shape[1]:
            y_pred /= y_pred.sum(1, keepdims=True)
        try:
            with warnings.catch_warnings(), keeping_random_state(CPU):
                warnings.simplefilter("ignore")
                result = self._call(y_pred, y_true, {})
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The metric {self.name!r} cannot score this output: {error} To give it options, "
                "pass functools.partial(function, ...)."
            ) from error
        if isinstance(result, tuple | str | dict) or (self._of_features and np.ndim(result)):
            raise _several(self.name, result, "Use a function that gives one score.")
        return bool(np.ndim(result))

    def _finish(self, y_pred: Any, y_true: Any, weight: Any) -> Any:
        y_pred, y_true, weight = y_pred[weight > 0], y_true[weight > 0], weight[weight > 0]
        if self._averages_columns and y_true.shape[1] > 1 and (gaps := np.isnan(y_true)).any():
            # The function would average its columns, so here each has the rows that it knows.
            scores = [
                self._finish(y_pred[:, [index]], y_true[:, [index]], weight * ~missing)
                for index, missing in enumerate(gaps.T)
                if len(np.unique(y_true[~missing, index])) > self._ranks
            ]
            return np.mean(scores) if scores else np.nan
        if not len(weight):
            return np.nan
        factor = 1.0
        if np.isnan(y_pred).any() or not (self._ranks or np.isfinite(y_pred).all()):
            # scikit-learn would raise. The log still needs the result's shape.
            y_pred, factor = np.full_like(y_pred, 1 / y_pred.shape[1]), np.nan
            if not self._is_array:
                return factor
        if self._ranks:
            y_pred = finite(y_pred)
        if self._wants_scores and self._classes > 2 and y_pred.dtype == np.float64:
            # Rows from a backup of 0.1.0 were float32, and scikit-learn checks their sums.
            sums = y_pred.sum(1, keepdims=True)
            y_pred = y_pred / np.where(abs(sums - 1) < 1e-5, sums, 1)
        options = {} if (weight == 1).all() else {"sample_weight": weight}
        return self._call(y_pred, y_true, options) * factor

    def _call(self, y_pred: Any, y_true: Any, options: dict[str, Any]) -> Any:
        if self._of_features:
            return self._function(y_pred, y_true[:, 0] if y_true.shape[1] == 1 else y_true)
        y_pred, y_true = (v[:, 0] if v.shape[1] == 1 else v for v in (y_pred, y_true))
        positive = getattr(self._function, "keywords", {}).get("pos_label", 1)
        if self._wants_scores and y_pred.ndim == 1 and positive == 0:
            # The rows hold class 1's score, and the function wants that of its positive class.
            y_pred = -y_pred if self._ranks or self._wants_margins else 1 - y_pred
        if self._names_classes and y_true.ndim == 1:
            # Otherwise they are taken from the targets, which may lack one.
            if self._wants_scores:
                options["labels"] = list(range(2 if y_pred.ndim == 1 else y_pred.shape[1]))
            elif self._is_array:
                options["labels"] = list(range(self._classes))
        return self._function(y_true, y_pred, **options)


class TorchMetric(Metric):
    """A torchmetrics object, or a collection of them, each fed as its family needs."""

    _device: torch.device | None = None
    _tried = False

    def __init__(self, metric: Any) -> None:
        super().__init__(vars(metric).get("__name__") or snake_case(type(metric).__name__))
        check_can_be_fed(metric)
        self.metric = metric
        better = getattr(metric, "higher_is_better", None)
        self.direction = None if better is None else "max" if better else "min"
        self._is_collection = hasattr(metric, "compute_groups")
        members = list(metric.values(copy_state=False)) if self._is_collection else [metric]
        self._fed = [(member, wants_of(member)) for member in members]
        if len({wants for _, wants in self._fed}) == 1:  # Its members may then share their work.
            self._fed = [(metric, self._fed[0][1])]
        elif any(len(group) > 1 for group in metric.compute_groups.values()):
            raise ValueError(
                "The members of this collection need different inputs, so they cannot share "
                "their states. Build it with compute_groups=False."
            )

    def reset_state(self) -> None:
        self.metric.reset()
        self._device = None

    def _log_names(self) -> list[str]:
        return list(self.metric.keys()) if self._is_collection else [self.name]

    def _update(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        if weight is not None:
            raise cannot_weigh(self.name, "torchmetrics takes no sample weights")
        if not isinstance(y_pred, Tensor) or not isinstance(y_true, Tensor):
            self.metric.update(with_plain_masks(y_pred), with_plain_masks(y_true))
            return
        if y_pred.is_floating_point():  # Some would raise. The tracker logs NaN for them.
            y_pred = y_pred.masked_fill(y_pred.isnan(), 0)
        made = {
            wants: prepare(wants, y_pred, y_true, spec, self.name)
            for wants in dict.fromkeys(wants for _, wants in self._fed)
        }
        # Float64 scores come on the CPU where the device has none.
        device = next((p.device for p, _ in made.values() if p.is_cpu), y_pred.device)
        if device != self._device:  # Moving walks all that the metric has kept.
            self.metric.to(device)
            self._device = device
        for member, wants in self._fed:
            if made[wants][1].numel():  # Else all of it was padding.
                member.update(*(one.to(device) for one in made[wants]))
        if not self._tried:
            self._try()
            self._tried = True

    def _update_known(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec) -> None:
        wanted = {(wants.family, wants.task) for _, wants in self._fed}
        if not spec.can_miss(y_true) or spec.scale is None:
            super()._update_known(y_pred, y_true, weight, spec)
        elif wanted == {("classification", "Multilabel")} and spec.kind != "categorical":
            self._update(y_pred, y_true.nan_to_num(ignored_label(self.metric)), weight, spec)
        elif wanted <= MASKED and spec.kind != "regression":
            self._update(y_pred, y_true, weight, spec)
        else:
            super()._update_known(y_pred, y_true, weight, spec)

    def _try(self) -> None:
        """Refuse a result that cannot be logged now, and not after a whole pass."""
        try:
            with warnings.catch_warnings(), keeping_random_state(CPU):
                warnings.simplefilter("ignore")
                result = copy.deepcopy(self).result()  # Some remember what they have computed.
        except Exception:  # One batch may be too little for it.
            return
        for name, one in (result if isinstance(result, dict) else {self.name: result}).items():
            if isinstance(one, tuple):
                raise _several(name, one, "Choose one by indexing the metric: metric[0].")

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
        self._device = None
