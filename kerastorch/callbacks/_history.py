"""The record of a run."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from kerastorch._base.files import PathLike
from kerastorch.callbacks._base import Callback, ModelLike
from kerastorch.callbacks._plots import plot_history
from kerastorch.metrics._resolve import direction_of


def with_place(logs: Mapping[str, Any], **place: int | None) -> dict[str, Any]:
    """Return `logs` after their step or epoch. A logged value of such a name gets a prefix."""
    row: dict[str, Any] = {name: number for name, number in place.items() if number is not None}
    for key, value in logs.items():
        name = key
        while name in place or (name != key and name in logs):
            name = f"logged_{name}"
        row[name] = value
    return row


class History(Callback):
    """The logs of a training run, as returned by `Model.fit`.

    `fit` adds this callback by itself, and keeps it as `model.history`. It includes any values that
    other callbacks add to the logs.

    Attributes:
        history: A dict from each log key to the list of its values, one for each epoch. A `val_`
            list is shorter if `validation_freq` skips epochs. If an epoch has several validations,
            the list holds the latest.
        epoch: The numbers of the epochs, counted from 0.
        rows: The logs of each of those epochs, as a list of dicts.
        paused: Whether the run stopped at a backup, for example because of a `TimeLimit`, and will
            continue when the script runs again.

    Example:
        >>> import torch
        >>> import kerastorch as kt
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(20, 4), torch.randn(20)
        >>> history = model.fit(x, y, epochs=3, validation_split=0.2, verbose=0)
        >>> history.epoch, len(history.history["val_loss"])
        ([0, 1, 2], 3)
        >>> history.to_frame().columns.tolist()
        ['loss', 'val_loss', 'learning_rate']
    """

    __slots__ = ("_shown", "model")  # See `without_model`.
    _shown: "weakref.ref[History]"
    changes_logs_or_data = False
    paused = False

    def __init__(self) -> None:
        self.history: dict[str, list[Any]] = {}
        self.epoch: list[int] = []
        self.rows: list[dict[str, Any]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.history, self.epoch, self.rows = {}, [], []
        if vars(self).get("validations") is self._own_validations():
            del self.validations
        vars(self).update(_validations=[], paused=False)

    @cached_property
    def validations(self) -> list[dict[str, Any]]:
        """The logs of each validation, as a list of dicts that also hold its `step` and `epoch`."""
        return self._own_validations()

    def _own_validations(self) -> list[dict[str, Any]]:
        """Kept apart from `validations`, which a subclass may have for itself."""
        rows: list[dict[str, Any]] = vars(self).setdefault("_validations", [])
        return rows

    def set_validation(self, step: int, epoch: int, logs: Any, again: bool = False) -> None:
        """Record the logs of one validation. `fit` calls this.

        Args:
            step: The number of steps that had been trained.
            epoch: The epoch, counted from 0.
            logs: The values by log key.
            again: Whether to replace the last record rather than add one.
        """
        rows = self._own_validations()
        rows[len(rows) - again :] = [with_place(logs, step=step, epoch=epoch)]

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.set_row(epoch, logs)  # With what other callbacks have added.

    def set_row(self, epoch: int, logs: Any) -> None:
        """Record the logs of one epoch, replacing the last row if it is of the same epoch.

        Args:
            epoch: The epoch, counted from 0.
            logs: The values by log key.
        """
        if self.epoch and self.epoch[-1] == epoch:
            self.epoch.pop()
            for key in self.rows.pop():
                self.history[key].pop()
        self.epoch.append(epoch)
        self.rows.append(dict(logs or {}))
        for key, value in self.rows[-1].items():
            self.history.setdefault(key, []).append(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": list(self.epoch),
            "rows": list(self.rows),
            "validations": list(self._own_validations()),
            "paused": self.paused,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        History.on_train_begin(self)
        for epoch, row in zip(state["epoch"], state["rows"], strict=True):
            self.set_row(epoch, row)
        self._own_validations().extend(map(dict, state.get("validations", ())))
        self.paused = state.get("paused", False)

    def to_frame(self) -> Any:
        """Return the logs as a pandas frame with a row for each epoch.

        The index counts epochs from 0. A value that was not logged in an epoch is NaN.
        """
        import pandas

        return pandas.DataFrame(self.rows, index=pandas.Index(self.epoch, name="epoch"))

    def plot(
        self,
        path: PathLike | None = None,
        *,
        keys: str | Sequence[str] | None = None,
        monitor: str | None = None,
        mode: str = "auto",
    ) -> Any:
        """Draw a panel for each logged value, with its training and validation curves.

        A dotted line marks the best epoch. The axis counts epochs from 1, as the progress lines do.
        This needs matplotlib.

        Args:
            path: A file or URL to write. Without it, the figure belongs to pyplot, so a notebook or
                `plt.show()` displays it.
            keys: The log keys to draw, such as `["loss", "accuracy"]`. By default all are drawn.
            monitor: The log key by which to choose the best epoch. The default is `"val_loss"`, or
                `"loss"` without validation.
            mode: Whether the `"min"` or the `"max"` of `monitor` is best. `"auto"` infers it from
                the name.

        Returns:
            The matplotlib figure.
        """
        direction = direction_of(monitor or "loss") if mode == "auto" else mode
        if direction not in ("min", "max"):
            raise ValueError(f"Say which is better for {monitor!r}: mode='min' or mode='max'.")
        return plot_history(self.rows, self.epoch, path, keys=keys, monitor=monitor, mode=direction)


def without_model(history: History) -> History:
    """Return the same history with no `model`, for the model to keep.

    If each held the other, only the garbage collector could free the module.
    """
    kept = object.__new__(type(history))
    kept.__dict__, kept._shown = history.__dict__, weakref.ref(history)
    return kept


def with_model(kept: History, model: ModelLike) -> History:
    """Return the history that `kept` was made from, or its like if nobody holds that any more."""
    history = kept._shown() if hasattr(kept, "_shown") else None
    if history is None:
        history = object.__new__(type(kept))
        history.__dict__, history.model, kept._shown = kept.__dict__, model, weakref.ref(history)
    return history
