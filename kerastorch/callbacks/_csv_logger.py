"""Each epoch's logs, as a row of a CSV file."""

import csv
import os
from typing import Any, Literal, TextIO

from kerastorch._base.every import Every, check_frequency
from kerastorch._base.files import as_path, atomic_write, check_writable
from kerastorch.callbacks._base import Callback, of_this_step, validates_by_clock


class CSVLogger(Callback):
    """Write a row for each epoch, counted from 0. A value that an epoch lacks is "NA".

    The file is whole and closed after every epoch. A new `fit` replaces it, unless `append`.
    A run by steps has a `step` column, and a row for each validation and every `log_freq`, which
    is an `Every` or a number of steps.
    """

    changes_logs_or_data = False
    log_freq: Literal["epoch"] | int | Every = "epoch"
    _last_step: int | None = None

    def __init__(
        self,
        filename: str | os.PathLike[str],
        separator: str = ",",
        append: bool = False,
        *,
        log_freq: Literal["epoch"] | int | Every = "epoch",
    ) -> None:
        check_frequency("log_freq", log_freq, "epoch")
        self.log_freq = log_freq
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"separator must be one character, but got {separator!r}.")
        self.filename, self.separator, self.append = filename, separator, append
        self._rows: list[dict[str, str]] = []
        self._header: list[str] = []  # Of the file, once this run has written it.

    def on_train_begin(self, logs: Any = None) -> None:
        self._rows, self._header, self._last_step = [], [], None
        if (freq := self.log_freq) != "epoch":
            every = freq if isinstance(freq, Every) else Every(steps=int(freq))
            self.fit_state.call_every(every, self._write_step)
        path = as_path(self.filename)
        if self.model.worker_rank > 0:
            return
        check_writable(path)
        if self.append and path.exists():
            with path.open(newline="", encoding="utf-8-sig") as file:
                reader = csv.DictReader(file, delimiter=self.separator)
                self._rows, header = list(reader), reader.fieldnames or ["epoch"]
            if "epoch" not in header or any(None in row for row in self._rows):
                raise ValueError(
                    f"CSVLogger cannot append to {path}: it is not a table with an 'epoch' column "
                    f"and the separator {self.separator!r}. Pass another file or its separator."
                )

    def on_validation_result(self, logs: Any = None) -> None:
        if not self.fit_state.ends_epoch:
            self._write(self.fit_state.epoch, logs)

    def _write_step(self) -> None:
        if not self.fit_state.ends_epoch:
            self._write(self.fit_state.epoch, self.fit_state.read_logs())

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._write(epoch, of_this_step(self.fit_state, logs) if self._is_by_steps() else logs)

    def _is_by_steps(self) -> bool:
        has_limit = self.fit_state.is_fitting and self.fit_state.max_steps is not None
        return has_limit or self.log_freq != "epoch" or validates_by_clock(self)

    def _write(self, epoch: int, logs: Any) -> None:
        if self.model.worker_rank > 0:
            return
        place = {"epoch": epoch, **({"step": self.fit_state.step} if self._is_by_steps() else {})}
        values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in sorted(logs.items())}
        row = {key: str(value) for key, value in {**place, **values}.items()}
        if "step" in place and place["step"] == self._last_step:  # One row a step.
            if row.items() <= self._rows[-1].items():
                return
            row, self._header = self._rows.pop() | row, []
        self._last_step = place.get("step")
        self._rows.append(row)
        if set(row) <= set(self._header):
            with as_path(self.filename).open("a", newline="", encoding="utf-8") as file:
                self._writer(file).writerow(row)
            return
        self._rewrite()

    def on_train_end(self, logs: Any = None) -> None:
        if self._last_step is not None and not self._header and self.model.worker_rank == 0:
            self._rewrite()  # It was resumed, and has had nothing to add.

    def _rewrite(self) -> None:
        self._header = list(dict.fromkeys(key for row in self._rows for key in row))
        with atomic_write(self.filename) as path, path.open("w", newline="", encoding="utf-8") as f:
            writer = self._writer(f)
            writer.writeheader()
            writer.writerows(self._rows)

    def _writer(self, file: TextIO) -> "csv.DictWriter[str]":
        return csv.DictWriter(file, self._header, restval="NA", delimiter=self.separator)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self._rows), "last_step": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The next epoch writes the file anew, without any row from after the backup.
        self._rows, self._header = list(state["rows"]), []
        self._last_step = state.get("last_step")
