"""One output of the model, row by row, as NumPy: what was true and what was predicted."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.random import keeping_random_state
from kerastorch._devices.device import CPU
from kerastorch.losses._spec import OutputSpec, align, spread
from kerastorch.metrics._classification import decide

Array = NDArray[Any]


class Picked(NamedTuple):
    """Some rows of one output, as a loss or a metric gets them."""

    y_pred: Any
    y_true: Any
    weight: Any


def sklearn_metrics() -> ModuleType:
    with keeping_random_state(CPU):  # The first import draws from Python's generator.
        from sklearn import metrics
    return metrics  # type: ignore[no-any-return]


def kept_entries(rows: Picked, spec: OutputSpec) -> Tensor:
    """Return which entries of each row's target count, as `(rows, entries)`."""
    y_pred, y_true, _ = rows
    if spec.kind == "categorical":
        _, y_true, kept = spec.labels(y_pred, y_true)
    else:
        kept = spec.kept_values(y_true)
    kept = torch.ones_like(y_true, dtype=torch.bool) if kept is None else kept
    return kept.reshape(len(y_true), -1)


@dataclass
class ReportedOutput:
    """A regression. Each array has a row for each sample, and a column for each value."""

    target: Array
    prediction: Array
    weight: Array  # 0 where the target does not count.
    known: Array  # Where there is a target.
    names: Array  # Of the columns, or of the classes.

    def columns(self) -> dict[str, Any]:
        """Return this output's part of `Report.samples`."""
        target = np.where(self.known, self.target, np.nan)
        if target.shape[1] > 1:
            return {"target": list(target), "prediction": list(self.prediction)}
        return {"target": target[:, 0], "prediction": self.prediction[:, 0]}


@dataclass
class MultiLabel(ReportedOutput):
    """A multi-label output, and the base of `Classes`."""

    scores: Array  # For each label or class.
    are_probabilities: bool
    ranks: Array  # In the order of the scores, but with no ties where those round to 0 or 1.

    def against_rest(self, column: int) -> tuple[Array, Array, Array, Array]:
        """Return the truth, the prediction, the score and the weight of the rows that count."""
        found = (self.target, self.prediction, self.scores, self.weight)
        counts = self.weight[:, column] > 0
        return tuple(one[counts, column] for one in found)  # type: ignore[return-value]

    def ranking(self, column: int) -> tuple[Array, Array, Array] | None:
        """Return truth, scores and weights for a curve, or None if there can be no curve."""
        true, _, score, weight = self.against_rest(column)
        has_both = true.any() and not true.all()
        return (true, score, weight) if has_both and np.isfinite(score).all() else None

    def per_class(self) -> Any:
        import pandas

        metrics, rows = sklearn_metrics(), []
        for column in range(len(self.names)):
            true, said, _, weight = self.against_rest(column)
            hits, support, times = (weight[one].sum() for one in (true & said, true, said))
            row = {"precision": hits / (times or 1), "recall": hits / (support or 1)}
            row |= {"f1": 2 * hits / (support + times or 1), "auc": np.nan}
            row |= {"average_precision": np.nan, "support": support}
            if (ranking := replace(self, scores=self.ranks).ranking(column)) is not None:
                true, score, weight = ranking
                row["auc"] = metrics.roc_auc_score(true, score, sample_weight=weight)
                area = metrics.average_precision_score(true, score, sample_weight=weight)
                row["average_precision"] = area
            rows.append(row)
        frame = pandas.DataFrame(rows, pandas.Index(self.names, name="class"))
        return frame.astype({"support": int}) if (frame["support"] % 1 == 0).all() else frame

    def columns(self) -> dict[str, Any]:
        def named(flags: Array) -> list[tuple[Any, ...]]:
            # Few of the sets differ, so the rows share their tuples.
            packed = np.packbits(flags, 1)
            keys = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
            _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
            sets = [tuple(self.names[flags[row]].tolist()) for row in firsts]
            return [sets[place] for place in places.tolist()]

        return {"target": named(self.target & self.known), "prediction": named(self.prediction)}


class Classes(MultiLabel):
    """One class of several. `target`, `prediction` and `weight` have a single column."""

    def against_rest(self, column: int) -> tuple[Array, Array, Array, Array]:
        counts = self.weight[:, 0] > 0
        true, said = (one[counts, 0] == column for one in (self.target, self.prediction))
        return true, said, self.scores[counts, column], self.weight[counts, 0]

    def columns(self) -> dict[str, Any]:
        target, known = self.names[self.target[:, 0]], self.known[:, 0]
        if not known.all():
            target = target.astype(object)
            target[~known] = None
        found = {"target": target}
        found["prediction"] = self.names[self.prediction[:, 0]]
        if self.are_probabilities:
            found["confidence"] = np.take_along_axis(self.scores, self.prediction, 1)[:, 0]
        return found


def has_positions(rows: Picked, spec: OutputSpec) -> bool:
    """Say whether a sample has classes at each of many positions, as tokens and pixels do."""
    return spec.kind != "regression" and sum(size > 1 for size in rows.y_pred.shape[1:]) > 1


def read_output(rows: Picked, spec: OutputSpec, names_for: Any) -> ReportedOutput:
    """`names_for(count, are_classes)` gives the names of so many classes or columns."""
    y_pred, y_true, weight = rows
    count, known = len(y_true), kept_entries(rows, spec)
    if spec.kind == "categorical":
        y_pred, y_true, _ = spec.labels(y_pred, y_true)
    elif spec.quantiles:
        y_pred = y_pred[..., int(np.argmin(np.abs(np.array(spec.quantiles) - 0.5)))]
    if spec.kind != "categorical":
        y_true = align(y_pred, y_true)
    weight = known if weight is None else spread(weight, y_true).reshape(count, -1) * known
    y_pred, y_true = y_pred.reshape(count, -1), y_true.reshape(count, -1)
    counted = weight.double().numpy(), known.numpy()
    width = y_pred.shape[1]
    if spec.kind == "regression":
        values = y_true.double().numpy(), spec.values(y_pred).double().numpy()
        return ReportedOutput(*values, *counted, names_for(width, False))
    is_known = spec.scale not in (None, "margins")
    if spec.kind == "categorical":
        wide = y_pred.double() if width == 2 else y_pred
        scores = spec.probabilities(wide, "categorical", "report") if is_known else wide
        ranks = (wide - wide.flip(1)).nan_to_num(np.nan) if width == 2 else scores
        scored: Any = (scores if is_known else ranks).numpy(), is_known, ranks.numpy()
        labels = y_true.where(known, 0).numpy(), y_pred.argmax(1, keepdim=True).numpy()
        return Classes(*labels, *counted, names_for(width, True), *scored)
    said, true = decide(y_pred, spec, None, "report"), spec.flags(y_pred, y_true, "report")[0]
    scores = spec.probabilities(y_pred.double(), "binary", "report") if is_known else y_pred
    ranks = y_pred.nan_to_num(np.nan)
    if width == 1:
        scores, ranks = (
            torch.cat([int(is_known) - scores, scores], 1),
            torch.cat([-ranks, ranks], 1),
        )
    scored = scores.numpy(), is_known, ranks.numpy()
    if width > 1:
        return MultiLabel(true.numpy(), said.numpy(), *counted, names_for(width, False), *scored)
    labels = true.long().numpy(), said.long().numpy()
    return Classes(*labels, *counted, names_for(2, True), *scored)
