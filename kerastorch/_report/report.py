"""`Report`: the public face."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from kerastorch._base.files import PathLike, atomic_write
from kerastorch._base.messages import check_count, check_number
from kerastorch._base.tree import describe
from kerastorch._report import page, plots
from kerastorch._report.outputs import Array, Classes, MultiLabel, ReportedOutput
from kerastorch._report.rescoring import Rescorer, quietly
from kerastorch._report.thresholds import best_threshold
from kerastorch.metrics import Metric

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS_FOR_PAGE_INTERVALS = 50_000  # Beyond, they are slow to compute and too narrow to matter.


class Report:
    """What `Model.report` returns. A notebook shows it as a page, and `print` as text.

    Attributes:
        scores: The dict that `evaluate(return_dict=True)` gives for the same rows.
    """

    def __init__(
        self,
        scores: dict[str, Any],
        outputs: Mapping[str | None, ReportedOutput],
        rescorer: Rescorer,
        index: Any,
        groups: list[Any],
        ranking: Array,
        inputs: Mapping[int, Any],
        paths: Array | None,
    ) -> None:
        self.scores, self._outputs, self._rescorer = scores, outputs, rescorer
        self._index, self._groups, self._paths = index, groups, paths
        self._ranking, self._inputs = ranking, inputs
        self._intervals: dict[tuple[str, float, int], tuple[float, float]] = {}

    def interval(
        self, name: str, confidence: float = 0.95, *, resamples: int | None = None
    ) -> tuple[float, float]:
        """Return a percentile bootstrap interval for one score. It is the same each time.

        Args:
            name: A key of `scores`, or the name of any other metric, which is then weighted.
            confidence: How often such an interval should hold the score of endless data.
            resamples: How often the rows are drawn again: 1,000, or 200 above 10,000 rows.
        """
        check_number("confidence", confidence, positive=True, below=1)
        check_count("resamples", resamples, 2, optional=True)
        count, score = len(self._index), self._rescorer.get(name)
        key = name, confidence, resamples or (1000 if count <= 10_000 else 200)
        if key not in self._intervals:
            random = np.random.default_rng(0)
            draws = (torch.from_numpy(random.integers(count, size=count)) for _ in range(key[2]))
            values = [value for rows in draws if math.isfinite(value := quietly(score, rows))]
            if not values or not math.isfinite(self.scores.get(name, 0)):
                return math.nan, math.nan
            tail = (1 - confidence) / 2
            # With few resamples, the default method would give an interval that is too short.
            low, high = np.quantile(values, [tail, 1 - tail], method="weibull").tolist()
            self._intervals[key] = low, high
        return self._intervals[key]

    @cached_property
    def samples(self) -> Any:
        """A pandas frame with each row's `target`, `prediction` and `loss`, under its index.

        The loss is before any sample weight. With several outputs, each has these columns after
        its name, and `loss` is their sum under `loss_weights`.
        """
        import pandas

        columns: dict[str, Any] = {}
        total, records = np.zeros(len(self._index)), self._rescorer.records
        for name, record in records.items():
            own = self._outputs[name].columns() if name in self._outputs else {}
            if record.losses is not None:
                own["loss"] = losses = record.losses.double().numpy()
                total = total + record.head.weight * np.where(np.isnan(losses), 0, losses)
            if record.weights is not None:
                own["weight"] = record.weights.numpy()
            columns |= {key if name is None else f"{name}_{key}": one for key, one in own.items()}
        if None not in records:
            columns["loss"] = np.where(self._ranking == math.inf, math.nan, total)
        if self._paths is not None:
            columns["path"] = self._paths
        for group in self._groups:
            columns[f"by_{group.name}" if group.name in columns else group.name] = group.array
        return pandas.DataFrame(columns, self._index)

    def worst(self, n: int = 10) -> Any:
        """Return the `n` rows of `samples` with the highest loss, and each one's raw `input`.

        A loss of NaN is the worst. Rows with no target or a weight of 0 are left out. Only the
        first `max_inputs` have an `input`.
        """
        import pandas

        check_count("n", n, 0)
        rows = np.argsort(-self._ranking, kind="stable")[:n]
        rows = rows[self._ranking[rows] > -math.inf].tolist()
        inputs = pandas.Series([self._inputs.get(row) for row in rows], dtype=object)
        return self.samples.iloc[rows].assign(input=inputs.to_numpy())

    @cached_property
    def per_class(self) -> Any:
        """A frame of each class's or label's scores against the rest, under the sample weights.

        The columns are `precision`, `recall`, `f1`, `auc`, `average_precision` and `support`. With
        several outputs, the index has the output's name first.
        """
        import pandas

        frames = {name: one.per_class() for name, one in self._classifiers().items()}
        if not frames:
            raise ValueError("A regression has no classes. For groups of rows, use report(by=...).")
        return frames[None] if None in frames else pandas.concat(frames, names=["output"])

    @cached_property
    def slices(self) -> Any:
        """A frame with the number of `rows` and the `scores` for each value of `by`."""
        import pandas

        if not self._groups:
            raise ValueError("There are no slices without groups. Call report(x, y, by=groups).")
        scores = {key: way for key in self._numbers() if (way := self._rescorer.find(key))}
        keys = self._groups if len(self._groups) > 1 else self._groups[0]
        grouped = self._groups[0].groupby(keys, dropna=False, observed=True)
        sizes = grouped.size()
        order = torch.from_numpy(np.argsort(grouped.ngroup().to_numpy(), kind="stable"))
        rows = [
            {"rows": len(part), **{key: quietly(way, part) for key, way in scores.items()}}
            for part in order.split(sizes.tolist())
        ]
        return pandas.DataFrame(rows, sizes.index)

    def best_threshold(
        self, metric: str | Callable[..., float] = "f1", *, output: str | None = None
    ) -> Any:
        """Return the probability above which to say yes, so that `metric` is best on these rows.

        Args:
            metric: "f1", "accuracy", "balanced_accuracy", "mcc", "iou", "precision" or "recall",
                or a function of `(y_true, y_pred)` on 0 and 1 as in `sklearn.metrics`.
            output: The output's name, if several could be meant.

        Returns:
            A number for two classes, which is for the second. For a multi-label output, a pandas
            series with one for each label, and NaN for a label that is always or never true.
        """
        import pandas

        if isinstance(metric, Metric) or not (isinstance(metric, str) or callable(metric)):
            raise TypeError(f"metric must be a name or a function, but got {describe(metric)}.")
        found = self._classifiers()
        found = {k: v for k, v in found.items() if type(v) is MultiLabel or len(v.names) == 2}
        if not found:
            raise ValueError("best_threshold is for binary and multi-label outputs. There is none.")
        if output not in found and (output is not None or len(found) > 1):
            raise ValueError(f"output is {output!r}, but must be one of {list(found)}.")
        chosen = found[output] if output in found else next(iter(found.values()))

        def best(column: int) -> float:
            usual, ranking = 0.5 * chosen.are_probabilities, chosen.ranking(column)
            return math.nan if ranking is None else best_threshold(*ranking, metric, usual)

        if not isinstance(chosen, Classes):
            return pandas.Series(
                map(best, range(len(chosen.names))), chosen.names, name="threshold"
            )
        if math.isnan(threshold := best(1)):
            raise ValueError("A threshold needs finite outputs, and rows of both classes.")
        return threshold

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Draw confusion, precision-recall and calibration, or residuals, and the worst images.

        Args:
            path: A file or URL to write. Without it the figure is pyplot's, for `plt.show()`.

        Returns:
            The matplotlib figure.
        """
        return plots.figure_of(self._outputs, page.pictures(self.worst(8)), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """Return the report as one page that needs no other file and runs no script.

        Args:
            path: A file or URL to write it to. It shows the worst rows' inputs to whoever reads it.
        """
        text = page.document(self._repr_html_())
        if path is not None:
            with atomic_write(path) as temporary:
                temporary.write_text(text, "utf-8", "replace")
        return text

    def _repr_html_(self) -> str:
        intervals = {}
        if len(self._index) <= _MOST_ROWS_FOR_PAGE_INTERVALS:
            intervals = {k: self.interval(k) for k in self._numbers() if self._rescorer.find(k)}
        return page.section(
            len(self._index),
            self._numbers(),
            intervals,
            plots.drawings(self._outputs),
            self.per_class if self._classifiers() else None,
            self.slices if self._groups else None,
            self.worst(min(len(self._inputs), 24) or 24),
        )

    def __repr__(self) -> str:
        scores = ", ".join(f"{key} {value:.4g}" for key, value in self._numbers().items())
        frames = [self.per_class] if self._classifiers() else []
        frames += [self.slices] if self._groups else []
        tables = (one.to_string(max_rows=40, float_format="{:.4g}".format) for one in frames)
        return "\n\n".join([f"Report on {len(self._index):,} rows: {scores}", *tables])

    def _numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.scores.items() if isinstance(value, float)}

    def _classifiers(self) -> dict[str | None, MultiLabel]:
        return {name: one for name, one in self._outputs.items() if isinstance(one, MultiLabel)}
