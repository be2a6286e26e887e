"""Several runs side by side."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from kerastorch._base.files import LoadError, Location, PathLike, as_path
from kerastorch._base.tree import describe
from kerastorch._saving import container
from kerastorch._saving.plain import PlainDecoder, expect
from kerastorch.callbacks import History, _plots
from kerastorch.metrics._resolve import direction_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curves = dict[str, dict[int, float]]  # For each log key, its value at each epoch or step.


class Comparison:
    """Several training runs side by side, as returned by `compare`.

    It prints as the table that `to_frame` returns.

    Attributes:
        monitor: The log key by which each run's best epoch is chosen.
    """

    def __init__(self, histories: Mapping[Any, History], monitor: str | None, mode: str) -> None:
        runs = histories.values()
        # A run by steps may be all one epoch.
        by_step = all(run.validations for run in runs)
        by_step &= any(len(run.validations) > len(run.rows) for run in runs)
        self._unit = "step" if by_step else "epoch"
        self._runs = {name: _curves(run, by_step) for name, run in histories.items()}
        self._keys = list(dict.fromkeys(key for run in self._runs.values() for key in run))
        is_validated = all("val_loss" in run for run in self._runs.values())
        self.monitor = monitor or ("val_loss" if is_validated else "loss")
        if monitor is not None and monitor not in self._keys:
            raise ValueError(f"monitor is {monitor!r}, but the runs logged {self._keys}. Pick one.")
        direction = direction_of(self.monitor) if mode == "auto" else mode
        if direction not in ("min", "max"):
            raise ValueError(f"Say which is better for {monitor!r}: mode='min' or mode='max'.")
        self._best = {
            name: _plots.best_epoch(run, self.monitor, direction) if self.monitor in run else None
            for name, run in self._runs.items()
        }

    def to_frame(self) -> Any:
        """Return a pandas frame with a row for each run.

        The columns are the run's number of `epochs`, its `best_epoch` counted from 0, and the logs
        of that epoch. Runs that were validated within their epochs are compared by step, and have
        `steps` and `best_step` instead.
        """
        import pandas

        rows = []
        for name, run in self._runs.items():
            best, unit = self._best[name], self._unit
            place = {f"{unit}s": max(map(max, run.values()), default=0)}
            place[f"best_{unit}"] = math.nan if best is None else best - (unit == "epoch")  # type: ignore[assignment]
            rows.append(place | {key: run[key][best] for key in run if best in run[key]})
        return pandas.DataFrame(rows, pandas.Index(self._runs, name="run", tupleize_cols=False))

    def plot(
        self, path: PathLike | None = None, *, keys: str | Sequence[str] | None = None
    ) -> "Figure":
        """Draw a panel for each logged value, with a colour for each run.

        Validation curves are solid, training curves beside them are dashed, and a dot marks each
        run's best value of `monitor`. This needs matplotlib.

        Args:
            path: A file or URL to write. Without it, the figure belongs to pyplot, so a notebook or
                `plt.show()` displays it.
            keys: The log keys to draw, such as `["loss", "accuracy"]`. By default all are drawn.

        Returns:
            The matplotlib figure.
        """
        panels = _plots.panel_keys(self._keys, keys)
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
        lines = math.ceil(len(panels) / columns)
        figure, handles = _plots.new_figure(4 * columns + 2, 3.2 * lines, path), {}
        for place, key in enumerate(panels, start=1):
            axes = figure.add_subplot(lines, columns, place)
            for index, (name, run) in enumerate(self._runs.items()):
                color = f"C{index}"
                for one in filter(run.get, (key, f"val_{key}")):
                    is_faint = one == key and f"val_{key}" in run
                    style: Any = {"linestyle": "--", "alpha": 0.5} if is_faint else {}
                    style["marker"] = "." if len(run[one]) == 1 else None
                    (line,) = axes.plot(*zip(*run[one].items(), strict=True), color, **style)
                    handles[name] = line
                    if one == self.monitor and (best := self._best[name]) is not None:
                        axes.plot(best, run[one][best], "o", color=color)
            axes.set_title(key, parse_math=False)
            axes.set_xlabel(self._unit)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            _plots.finish_axes(axes)
        title = (
            "solid: validation\ndashed: training"
            if any(k[:4] == "val_" for k in self._keys)
            else None
        )
        _plots.add_legend(figure, handles, loc="outside right upper", title=title, title_fontsize=8)
        if path is not None:
            _plots.save_figure(figure, path)
        return figure

    def __repr__(self) -> str:
        return repr(self.to_frame())

    def _repr_html_(self) -> str:
        return str(self.to_frame().to_html())


def compare(
    runs: Mapping[Any, Any] | Iterable[Any], *, monitor: str | None = None, mode: str = "auto"
) -> Comparison:
    """Compare the learning curves and the best epochs of several training runs.

    Args:
        runs: A dict from names to runs, or an iterable of runs such as `Path("runs").glob("*.h5")`.
            A run is a `History`, its `history` dict, a trained model, or the path of a saved one.
            Only plain data is read from a file, so none of its classes is imported.
        monitor: The log key by which to choose each run's best epoch. The default is `"val_loss"`
            if every run has it, and otherwise `"loss"`.
        mode: Whether the `"min"` or the `"max"` of `monitor` is best. `"auto"` infers it from the
            name.

    Returns:
        A `Comparison`, which has `to_frame` and `plot`.

    Example:
        >>> import kerastorch as kt
        >>> runs = {"small": {"loss": [0.9, 0.5, 0.6]}, "large": {"loss": [0.7, 0.4]}}
        >>> kt.compare(runs).to_frame()["loss"].to_dict()
        {'small': 0.5, 'large': 0.4}
    """
    if not isinstance(runs, Mapping):
        listed = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else list(runs)
        paths = {i: as_path(one) for i, one in enumerate(listed) if _is_path(one)}
        is_short = len({path.stem for path in paths.values()}) == len(paths)
        names = {i: path.stem if is_short else str(path) for i, path in paths.items()}
        runs = {names.get(index, index): one for index, one in enumerate(listed)}
    if not runs:
        raise ValueError("compare got no runs. Pass a dict of histories, or a list of paths.")
    return Comparison({name: _history(name, run) for name, run in runs.items()}, monitor, mode)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Location)


def _history(name: Any, run: Any) -> History:
    history = History()
    if _is_path(run):
        decoder = PlainDecoder(path := as_path(run))
        if "history" not in decoder or (state := decoder.get("history")) is None:
            raise LoadError(f"{run} holds no history. Write it with model.save(), after a fit.")
        with container.reading(path):
            history.load_state_dict(expect(state, dict))
    elif isinstance(run, Mapping) and all(isinstance(one, Sequence) for one in run.values()):
        if len(set(map(len, run.values()))) > 1:
            raise ValueError(
                f"The lists of the run {name!r} differ in length, so their epochs are not known. "
                "Pass the History itself."
            )
        for epoch, values in enumerate(zip(*run.values(), strict=True)):
            history.set_row(epoch, dict(zip(run, values, strict=True)))
    else:
        history = run if isinstance(run, History) else getattr(run, "history", None)  # type: ignore[assignment]
    if not (isinstance(history, History) and (history.rows or history.validations)):
        raise ValueError(
            f"The run {name!r} is {describe(run)} with no history. Pass what fit() returned, a "
            "model that has been trained, or the path of a saved one."
        )
    return history


def _curves(history: History, by_step: bool) -> Curves:
    rows = history.validations if by_step else history.rows
    places = [row["step"] for row in rows] if by_step else [epoch + 1 for epoch in history.epoch]
    curves: Curves = {}
    for place, row in zip(places, rows, strict=True):
        for key, value in row.items():
            if isinstance(value, Real) and not (by_step and key in ("step", "epoch")):
                curves.setdefault(key, {})[place] = float(value)
    return curves
