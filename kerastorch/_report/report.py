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
    """A model's results on each row of some data, as returned by `Model.report`.

    A notebook shows it as a page, and `print` shows it as text. It keeps each row's target, output
    and loss, so none of its methods runs the module again. A score that a custom step or
    `compute_loss` computes has no interval and no slices.

    Attributes:
        scores: The dict that `evaluate(return_dict=True)` gives for the same rows.

    Example:
        >>> import torch
        >>> import kerastorch as kt
        >>> logits, y = [[2.0], [-1.0], [0.5], [-3.0]], [1, 0, 0, 0]
        >>> model = kt.Model(torch.nn.Identity())
        >>> model.compile(loss="bce", metrics=["accuracy"])
        >>> report = model.report(logits, y, by=["new", "new", "old", "old"], verbose=0)
        >>> report.scores["accuracy"]
        0.75
        >>> report.slices["accuracy"].to_dict()
        {'new': 1.0, 'old': 0.5}
        >>> report.worst(1).index.tolist()
        [2]
        >>> round(report.best_threshold("f1"), 2)
        0.75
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
        """Compute a percentile bootstrap confidence interval for one score.

        The rows are resampled with a fixed seed, so the result is the same each time. The interval
        assumes independent rows, and says nothing about how another training run would score. With
        only a few dozen rows, or a handful of mistakes, it is too narrow.

        Args:
            name: A key of `scores`, or the name of a metric that was not compiled, such as `"f1"`.
                Such a metric is weighted by any sample weights.
            confidence: The confidence level, between 0 and 1.
            resamples: The number of resamples. The default is 1,000, or 200 above 10,000 rows.

        Returns:
            The pair `(low, high)`, which is NaN if the score is not finite.
        """
        check_number("confidence", confidence, positive=True, below=1)
        check_count("resamples", resamples, 2, optional=True)
        count, score = len(self._index), self._rescorer.get(name)
        key = name, confidence, resamples or (1000 if count <= 10_000 else 200)
        if key not in self._intervals:
            random = np.random.default_rng(0)
            # Rows in random order would miss the CPU's cache, the more often the more there are.
            drawn = (np.sort(random.integers(count, size=count)) for _ in range(key[2]))
            draws = map(torch.from_numpy, drawn)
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
        """A pandas frame with each row's `target`, `prediction` and `loss`.

        The index is that of the frame or series that was passed, or else each row's position in the
        data. A class appears under its name if the model knows one, with the probability of the
        prediction as `confidence`. A multi-label output gives a tuple of the labels that are on,
        which the columns of a frame `y` name. A regression is in the target's units, and of several
        quantiles it shows the one nearest to the median. Images from files also have their `path`.

        `loss` is the compiled loss of that row alone, before any sample weight. If `compile` has no
        loss, it is the cross-entropy or the squared error. With several outputs, each output's
        columns start with its name, as in `kind_target`, and `loss` is the sum under
        `loss_weights`.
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
        """Find the rows with the highest loss.

        A loss of NaN comes first. Rows with no target or a weight of 0 are left out.

        Args:
            n: The number of rows.

        Returns:
            Those rows of `samples`, worst first, with a further column `input` that holds what was
            passed, before any preprocessor. Only the first `max_inputs` rows have an input.
        """
        import pandas

        check_count("n", n, 0)
        rows = np.argsort(-self._ranking, kind="stable")[:n]
        rows = rows[self._ranking[rows] > -math.inf].tolist()
        inputs = pandas.Series([self._inputs.get(row) for row in rows], dtype=object)
        return self.samples.iloc[rows].assign(input=inputs.to_numpy())

    @cached_property
    def per_class(self) -> Any:
        """A pandas frame with the scores of each class or label against the rest.

        The columns are `precision`, `recall`, `f1`, `auc`, `average_precision` and `support`, all
        weighted by any sample weights. With several outputs, `per_class.loc[name]` is the frame of
        one output. For a regression, reading it raises a `ValueError`.
        """
        import pandas

        frames = {name: one.per_class() for name, one in self._classifiers().items()}
        if not frames:
            raise ValueError("A regression has no classes. For groups of rows, use report(by=...).")
        return frames[None] if None in frames else pandas.concat(frames, names=["output"])

    @cached_property
    def slices(self) -> Any:
        """A pandas frame with the number of `rows` and the scores of each group.

        The groups are those passed as `by` to `Model.report`. Without any, reading it raises a
        `ValueError`.
        """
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
        """Find the decision threshold at which a metric is best on these rows.

        It is for binary and multi-label outputs. Predict the positive class where its probability
        is above the threshold. To avoid an optimistic score, choose the threshold on validation
        rows and measure it on others.

        Args:
            metric: `"f1"`, `"accuracy"`, `"balanced_accuracy"`, `"mcc"`, `"iou"`, `"precision"` or
                `"recall"`, for which every threshold is tried. It may also be a function of
                `(y_true, y_pred)` on labels of 0 and 1, as in `sklearn.metrics`, which gets any
                weights as `sample_weight`. A function is searched from coarse to fine, and is
                maximized unless its name ends in `_loss` or `_error`.
            output: The name of the output, if the model has several that qualify.

        Returns:
            For two classes, the threshold for the second. For a multi-label output, a pandas series
            with a threshold for each label, which is NaN if the label is always or never true.

        Raises:
            ValueError: If no output is binary or multi-label, or the rows have only one of two
                classes.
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
        """Draw the report's charts. This needs matplotlib.

        A classifier gets its confusion matrix, precision-recall curves and calibration, and a
        regression gets its residuals. If the inputs are images, the worst are shown too.

        Args:
            path: A file or URL to write. Without it, the figure belongs to pyplot, so a notebook or
                `plt.show()` displays it.

        Returns:
            The matplotlib figure.
        """
        return plots.figure_of(self._outputs, page.pictures(self.worst(8)), path)

    def to_html(self, path: PathLike | None = None) -> str:
        """Render the report as one self-contained HTML page, with no scripts.

        The page shows the scores with their intervals (up to 50,000 rows), the charts, the tables,
        and the worst rows with their inputs. If the inputs are private, pass `max_inputs=0` to
        `Model.report`.

        Args:
            path: A file or URL to write the page to.

        Returns:
            The page's HTML.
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
