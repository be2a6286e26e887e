"""Each epoch's logs, as a row of a CSV file."""

import csv
import os
from typing import Any, TextIO

from kerastorch._base.files import as_path, atomic_write, check_writable
from kerastorch.callbacks._base import Callback


class CSVLogger(Callback):
    """Write a row for each epoch, counted from 0. A value that an epoch lacks is "NA".

    The file is whole and closed after every epoch. A new `fit` replaces it, unless `append`.
    """

    changes_logs_or_data = False

    def __init__(
        self, filename: str | os.PathLike[str], separator: str = ",", append: bool = False
    ) -> None:
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"separator must be one character, but got {separator!r}.")
        self.filename, self.separator, self.append = filename, separator, append
        self._rows: list[dict[str, str]] = []
        self._header: list[str] = []  # Of the file, once this run has written it.

    def on_train_begin(self, logs: Any = None) -> None:
        self._rows, self._header = [], []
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

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.worker_rank > 0:
            return
        values = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in sorted(logs.items())}
        row = {key: str(value) for key, value in {"epoch": epoch, **values}.items()}
        self._rows.append(row)
        if set(row) <= set(self._header):
            with as_path(self.filename).open("a", newline="", encoding="utf-8") as file:
                self._writer(file).writerow(row)
            return
        self._header = list(dict.fromkeys(key for row in self._rows for key in row))
        with atomic_write(self.filename) as path, path.open("w", newline="", encoding="utf-8") as f:
            writer = self._writer(f)
            writer.writeheader()
            writer.writerows(self._rows)

    def _writer(self, file: TextIO) -> "csv.DictWriter[str]":
        return csv.DictWriter(file, self._header, restval="NA", delimiter=self.separator)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self._rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The next epoch writes the file anew, without any row from after the backup.
        self._rows, self._header = list(state["rows"]), []
