"""A report's panels, each drawn on one pair of axes."""

from __future__ import annotations

import importlib.util
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kerastorch._base.files import PathLike
from kerastorch._report.outputs import Array, Classes, MultiLabel, ReportedOutput, sklearn_metrics
from kerastorch.callbacks._plots import add_legend, finish_axes, new_figure, save_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Panel = Callable[[Any, "Axes"], str]  # Draws an output, and returns its title.
_WIDTH, _HEIGHT = 4.2, 3.9
_MOST_CLASSES, _MOST_CURVES, _MOST_POINTS = 12, 6, 1500
_GUIDE: dict[str, Any] = {"color": "0.4", "linestyle": ":", "linewidth": 1.2}


def figure_of(
    outputs: Mapping[str | None, ReportedOutput],
    pictures: Sequence[tuple[Array, str]],
    path: PathLike | None,
) -> Figure:
    heights = [_HEIGHT] * len(outputs) + [2.2] * bool(pictures)
    columns = max(len(_panels(one)) for one in outputs.values())
    figure = new_figure(_WIDTH * columns, sum(heights), path)
    lines = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for line, (name, output) in zip(lines, outputs.items(), strict=False):
        for place, panel in enumerate(_panels(output), start=1):
            _draw(panel, name, output, line.add_subplot(1, columns, place))
    for place, (image, caption) in enumerate(pictures[: 3 * columns], start=1):
        axes = lines[-1].add_subplot(1, min(3 * columns, 8), place)
        axes.imshow(image, cmap="gray", vmin=0, vmax=255)
        axes.set_title(caption, fontsize="x-small", parse_math=False)
        axes.set_axis_off()
    if path is not None:
        save_figure(figure, path)
    return figure


def drawings(outputs: Mapping[str | None, ReportedOutput]) -> list[tuple[str, bytes]] | None:
    """Return each panel's title and its SVG, or None without matplotlib."""
    if importlib.util.find_spec("matplotlib") is None:
        return None
    from matplotlib import rc_context

    found = []
    # The text stays text, so that the browser finds a font for any script. With a salt, the
    # ids are not random, so the same report gives the same page.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        for name, output in outputs.items():
            for panel in _panels(output):
                figure = new_figure(_WIDTH, _HEIGHT, file := io.BytesIO())
                title = _draw(panel, name, output, figure.add_subplot())
                figure.savefig(file, format="svg", metadata={"Date": None})
                found.append((title, file.getvalue()))
    return found


def short(name: Any, most: int = 16) -> str:
    text = "".join(one if one.isprintable() else " " for one in str(name))
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _panels(output: ReportedOutput) -> list[Panel]:
    if not isinstance(output, MultiLabel):
        return [_predicted, _residuals]
    first: Panel = _confusion if isinstance(output, Classes) else _outcomes
    return [first, _precision_recall, _calibration][: 2 + output.are_probabilities]


def _draw(panel: Panel, name: str | None, output: ReportedOutput, axes: Axes) -> str:
    title = panel(output, axes)
    title = title if name is None else f"{short(name)}: {title}"
    axes.set_title(title, fontsize="medium", parse_math=False)
    return title


def _name_ticks(axis: Any, names: Sequence[Any], **style: Any) -> None:
    labels = [short(name) for name in names]
    axis.set_ticks(range(len(names)), labels, parse_math=False, fontsize="small", **style)


def _most_wrong(output: MultiLabel, most: int) -> tuple[Array, str]:
    """Return the columns with the most errors, in their own order, and words for a title."""
    found = map(output.against_rest, range(len(output.names)))
    errors = np.array([weight[true != said].sum() for true, said, _, weight in found])
    note = f", worst {most} of {len(errors)}" if len(errors) > most else ""
    return np.sort(np.argsort(-errors, kind="stable")[:most]), note


def _confusion(output: Classes, axes: Axes) -> str:
    shown, note = _most_wrong(output, _MOST_CLASSES)
    place = np.full(len(output.names), len(shown))
    place[shown] = range(len(shown))
    names = [*output.names[shown], *["others"] * bool(note)]
    true, said = place[output.target[:, 0]], place[output.prediction[:, 0]]
    matrix = np.bincount(true * len(names) + said, output.weight[:, 0], len(names) ** 2)
    matrix = matrix.reshape(len(names), -1)
    # Shaded by each true class's share, or one large class would leave the others white.
    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1e-300)
    display = sklearn_metrics().ConfusionMatrixDisplay(shares)
    display.plot(ax=axes, cmap="Blues", colorbar=False, im_kw={"vmin": 0, "vmax": 1})
    for text, count, share in zip(display.text_.flat, matrix.flat, shares.flat, strict=True):
        words = f"{count:.2g}" if count < 10 else f"{count:.0f}"
        words = f"{count / 1000:.0f}k" if count >= 10_000 else words
        color = "white" if share > 0.6 else "black" if count else "0.7"
        text.set(text=words, color=color, fontsize=min(11, 3 + 40 / len(names)))
    is_long = max(len(short(name)) for name in names) * len(names) > 32
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_long else {}
    _name_ticks(axes.xaxis, names, **slant)
    _name_ticks(axes.yaxis, names)
    axes.set(xlabel="prediction", ylabel="target")
    return f"Confusion{note}"


def _outcomes(output: MultiLabel, axes: Axes) -> str:
    shown, note = _most_wrong(output, _MOST_CLASSES)
    found = map(output.against_rest, shown)
    sums = np.array([[w[t & s].sum(), w[t & ~s].sum(), w[~t & s].sum()] for t, s, _, w in found])
    starts = sums.cumsum(1) - sums
    colors = enumerate(("C0", "C1", "C3"))
    bars = [axes.barh(range(len(shown)), sums[:, i], 0.7, starts[:, i], color=c) for i, c in colors]
    _name_ticks(axes.yaxis, list(output.names[shown]))
    axes.set(xlabel="rows", ylim=(len(shown) - 0.5, -0.5 - 0.15 * len(shown)))
    finish_axes(axes)
    kinds = dict(zip(("found", "missed", "false alarm"), bars, strict=True))
    add_legend(axes, kinds, loc="upper left", ncols=3, columnspacing=0.8, handlelength=1)
    return f"Outcomes{note}"


def _precision_recall(output: MultiLabel, axes: Axes) -> str:
    is_binary = isinstance(output, Classes) and len(output.names) == 2
    shown, note = ([1], "") if is_binary else _most_wrong(output, _MOST_CURVES)
    lines = {}
    for column in shown:
        if (ranking := output.ranking(column)) is not None:
            true, score, weight = ranking
            curve = sklearn_metrics().precision_recall_curve(true, score, sample_weight=weight)
            precision, recall = curve[:2]
            area, kept = -np.diff(recall) @ precision[:-1], _spread(len(recall), _MOST_POINTS)
            (line,) = axes.plot(recall[kept], precision[kept], drawstyle="steps-post")
            lines[f"{short(output.names[column])} (AP {area:.2f})"] = line
    axes.set(xlabel="recall", ylabel="precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    finish_axes(axes)
    add_legend(axes, lines, loc="lower left")
    return f"Precision and recall{note}"


def _calibration(output: MultiLabel, axes: Axes) -> str:
    # scikit-learn's calibration_curve takes no weights.
    score, true, weight = output.scores, output.target, output.weight
    words = "probability", "share that is true"
    if isinstance(output, Classes) and len(output.names) == 2:
        score = score[:, 1:]
    elif isinstance(output, Classes):
        score, true = score.max(1, keepdims=True), true == output.prediction
        words = "confidence", "share that is right"
    counts = (weight > 0) & np.isfinite(score)
    score, true, weight = score[counts], true[counts], weight[counts]
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], score)
    total, said, found = (np.bincount(bins, weight * one, 10) for one in (1, score, true))
    said, found, total = (one[total > 0] for one in (said, found, total))
    axes.plot([0, 1], [0, 1], **_GUIDE)
    axes.plot(said / total, found / total, linewidth=1)
    axes.scatter(said / total, found / total, 8 + 250 * total / total.sum(), clip_on=False)
    axes.set(xlabel=f"{words[0]} (larger dots: more rows)", ylabel=words[1])
    finish_axes(axes)
    return "Calibration"


def _predicted(output: ReportedOutput, axes: Axes) -> str:
    _errors(output, axes, "actual_vs_predicted")
    axes.set(xlabel="prediction", ylabel="target")
    return "Targets and predictions"


def _residuals(output: ReportedOutput, axes: Axes) -> str:
    _errors(output, axes, "residual_vs_predicted")
    axes.set(xlabel="prediction", ylabel="target - prediction")
    return "Residuals"


def _errors(output: ReportedOutput, axes: Axes, kind: str) -> None:
    from matplotlib.ticker import MaxNLocator

    counts = (output.weight > 0) & np.isfinite(output.prediction) & np.isfinite(output.target)
    true, said = output.target[counts], output.prediction[counts]
    # An even spread of the rows, and those with the largest errors, which matter most.
    kept = np.union1d(_spread(len(true), _MOST_POINTS), np.argsort(np.abs(true - said))[-20:])
    if len(kept):
        display = sklearn_metrics().PredictionErrorDisplay(y_true=true[kept], y_pred=said[kept])
        dots = {"s": 10, "alpha": 0.5, "linewidths": 0}
        display.plot(axes, kind=kind, scatter_kwargs=dots, line_kwargs=_GUIDE)
        axes.set_aspect("auto")
        for axis in (axes.xaxis, axes.yaxis):  # The display's own ticks are not round numbers.
            axis.set_major_locator(MaxNLocator(5))
    finish_axes(axes)


def _spread(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
