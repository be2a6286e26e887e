"""Pictures of a run, and how any figure is made and saved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import IO, TYPE_CHECKING, Any, cast

from kerastorch._base.files import PathLike, as_path, atomic_write

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARK: dict[str, Any] = {"color": "0.4", "linestyle": ":", "linewidth": 1.2}


def plot_history(
    rows: Sequence[Mapping[str, Any]],
    epochs: Sequence[int],
    path: PathLike | None = None,
    *,
    keys: str | Sequence[str] | None = None,
    monitor: str | None = None,
    mode: str = "min",
) -> Figure:
    """Draw a panel for each logged value. The axis counts epochs from 1, as `fit` prints them."""
    curves: dict[str, dict[int, float]] = {}
    for epoch, row in zip(epochs, rows, strict=True):
        for key, value in row.items():
            if isinstance(value, Real):
                curves.setdefault(key, {})[epoch + 1] = float(value)
    if not curves:
        raise ValueError("There is nothing to plot, since no epoch has ended. Call fit() first.")
    panels = panel_keys(list(curves), keys)
    best = best_epoch(curves, monitor, mode)

    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    lines = math.ceil(len(panels) / columns)
    figure = new_figure(4 * columns, 3.2 * lines, path)
    for index, key in enumerate(panels, start=1):
        axes = figure.add_subplot(lines, columns, index)
        _draw_panel(axes, key, curves, best)
        axes.set_xlim(min(epochs) + 0.5, max(epochs) + 1.5)
    if path is not None:
        save_figure(figure, path)
    return figure


def plot_rate_sweep(
    rates: Sequence[float],
    losses: Sequence[float],
    suggestion: float,
    path: PathLike | None = None,
) -> Figure:
    """Draw the loss against the learning rate, and mark the suggested rate."""
    figure = new_figure(5.5, 3.6, path)
    axes = figure.add_subplot()
    axes.semilogx(rates, losses)
    axes.axvline(suggestion, label=f"suggestion ({suggestion:.2g})", **_MARK)
    # The loss explodes at the end, and at full scale would flatten the part that matters.
    low = min(losses)
    fall = max(losses[: list(losses).index(low) + 1]) - low
    if fall > 0:
        axes.set_ylim(low - 0.1 * fall, low + 1.5 * fall)
    axes.set(xlabel="learning rate", ylabel="loss")
    finish_axes(axes)
    if path is not None:
        save_figure(figure, path)
    return figure


def panel_keys(logged: list[str], keys: str | Sequence[str] | None) -> list[str]:
    if keys is None:
        chosen = sorted(logged, key=lambda key: (key != "loss", key == "learning_rate"))
    else:
        chosen = [keys] if isinstance(keys, str) else list(keys)
        if not chosen or any(key not in logged and f"val_{key}" not in logged for key in chosen):
            raise ValueError(f"keys is {keys!r}, but this run logged {logged}. Pick from those.")
    return list(dict.fromkeys(key.removeprefix("val_") for key in chosen))


def best_epoch(curves: dict[str, dict[int, float]], monitor: str | None, mode: str) -> int | None:
    if monitor is not None and monitor not in curves:
        raise ValueError(f"monitor is {monitor!r}, but this run logged {list(curves)}. Pick one.")
    values = curves.get(monitor or ("val_loss" if "val_loss" in curves else "loss"), {})
    candidates = [epoch for epoch, value in values.items() if not math.isnan(value)]
    pick = min if mode == "min" else max
    return pick(candidates, key=values.__getitem__) if candidates else None


def _draw_panel(
    axes: Axes, key: str, curves: dict[str, dict[int, float]], best: int | None
) -> None:
    is_rate = key == "learning_rate"
    for name, label, color in ((key, "training", "C0"), (f"val_{key}", "validation", "C1")):
        if curve := curves.get(name):
            axes.plot(
                list(curve),
                list(curve.values()),
                label=None if is_rate else label,
                color="C2" if is_rate else color,
                marker="o" if len(curve) <= 40 else None,
                markersize=3,
            )
    values = [v for name in (key, f"val_{key}") for v in curves.get(name, {}).values()]
    finite = [value for value in values if math.isfinite(value)]
    if (is_rate or key.endswith("loss")) and finite and max(finite) > 50 * min(finite) > 0:
        axes.set_yscale("log")
    if best is not None:
        axes.axvline(best, label=f"best epoch ({best})", **_MARK)
    axes.set_title(key, parse_math=False)  # Or what stands between two $ would be a formula.
    axes.set_xlabel("epoch")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    finish_axes(axes)


def finish_axes(axes: Axes) -> None:
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")


def new_figure(width: float, height: float, path: object) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run: pip install matplotlib") from error
    if path is not None:
        # pyplot would keep the figure for ever, and could ask for a display.
        return Figure((width, height), layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Figure, path: PathLike) -> None:
    from matplotlib import rcParams

    if hasattr(path, "write"):  # An open file.
        return figure.savefig(cast(IO[bytes], path))
    target = as_path(path)
    if not target.suffix:
        target = target.with_name(f"{target.name}.{rcParams['savefig.format']}")
    with atomic_write(target) as temporary:
        figure.savefig(temporary, format=target.suffix[1:].lower())


def add_legend(holder: Axes | Figure, handles: Mapping[Any, Any], **options: Any) -> None:
    """Name the lines. As labels, a leading `_` would hide a name and `$` would make a formula."""
    names = ["-"] * len(handles)
    legend = holder.legend(list(handles.values()), names, fontsize="small", **options)
    for text, name in zip(legend.get_texts(), handles, strict=True):
        text.set(text=str(name), parse_math=False)
