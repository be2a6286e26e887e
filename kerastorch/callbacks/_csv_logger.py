"""Each epoch's logs, as a row of a CSV file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kerastorch._base.files import PathLike, as_path, remove
from kerastorch._migrations.loggers import csv_logger_state
from kerastorch.callbacks._base import validates_by_clock
from kerastorch.callbacks._csv_file import CsvFile, Row, as_cell, number_in
from kerastorch.callbacks._file_logger import FileLogger
from kerastorch.callbacks._history import with_place
from kerastorch.callbacks._logger import LogFrequency, Status


class CSVLogger(FileLogger):
    """Write the logs to a CSV file, with one row for each epoch.

    The first column is `epoch`, counted from 0, and the log keys follow. A value that a row lacks
    is written as `NA`. With `fit(max_steps=...)`, `validation_freq=Every(...)` or `log_freq`, there
    is also a `step` column, and a row for each step at which something was logged.

    A local file is complete after every row, and a failed write raises an error. When
    `BackupAndRestore` resumes a run, the rows written after the backup are removed, so each row
    appears once. If the file was lost, the epochs and validations are written again from the
    history, but the rows of `log_freq` are not.

    A logged value named `epoch` or `step` is renamed `logged_epoch` or `logged_step` if that column
    is taken. Text that a spreadsheet would run as a formula, such as `=1+1`, gets a leading
    apostrophe.

    Args:
        filename: A path or an fsspec URL. For a URL, the file is uploaded at each backup, at the
            end of the run, and in between at most every ten seconds. Until the end, the latest
            rows may be in `<filename>.parts`. A failed upload gives a `TrackerWarning`, and the
            next one makes up for it.
        separator: The character between cells.
        append: Whether to keep all the rows that the file already has. By default, a fit keeps
            only those from before its `initial_epoch`. With `True`, a resume also keeps the rows
            that other runs have added since. If the backup is at a URL, it recognizes them only
            where their epochs start again.
        log_freq: `"epoch"`, or how often to also write the running means: a number of steps or an
            `Every`.

    Example:
        >>> import pathlib, tempfile, torch, kerastorch as kt
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("sgd", "mse", learning_rate=0.1)
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     _ = model.fit(x, y, epochs=2, callbacks=[kt.callbacks.CSVLogger(path)], verbose=0)
        ...     print(path.read_text().splitlines()[0])
        epoch,learning_rate,loss
    """

    changes_logs_or_data = False
    _files: CsvFile | None = None
    _writes_on_opening = False
    _is_shared = False  # With the other folds of a search.

    def __init__(
        self,
        filename: PathLike,
        separator: str = ",",
        append: bool = False,
        *,
        log_freq: LogFrequency = "epoch",
    ) -> None:
        super().__init__(log_freq=log_freq)
        if not isinstance(separator, str) or len(separator) != 1:
            raise ValueError(f"separator must be one character, but got {separator!r}.")
        self.filename, self.separator, self.append = filename, separator, append

    def _share_between_clones(self) -> None:
        """Hear that an estimator was cloned with this copy, so that no fold replaces another's."""
        self._is_shared = "{fit}" not in str(self.filename)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        self._place: dict[str, Any] | None = None  # In the file, as a backup has it.
        self._earlier_steps = 0

    def open(self, run_id: str | None) -> None:
        path, first = as_path(self.filename), self.fit_state.arguments["initial_epoch"]
        if self._is_shared and not isinstance(path, Path):
            raise ValueError(
                f"The folds of a search would overwrite each other's rows in {path}. Put {{fit}} "
                "in the path, which gives each a file, as in 'runs/{fit}/log.csv'."
            )
        self._files = file = CsvFile(path, self.separator, self._is_shared, self._journal())
        place, self._place = self._place, None
        # What follows the rows of a finished run is another fit's.
        if place and file.resume(place, self._status == "finished", self.append):
            return
        keeps_all = self.append or self._is_shared
        rows = file.read() if keeps_all or first else []
        kept = [row for row in rows if keeps_all or number_in(row, "epoch") < first]
        kept = file.before_fit(kept, place) if place and not self._is_shared else kept
        file.start(kept, is_all=keeps_all and len(kept) == len(rows))
        if kept and number_in(kept[-1], "epoch") < first and not self._is_shared:
            self._earlier_steps = max(number_in(kept[-1], "step"), 0)
        if place:  # The file has been lost or replaced since the backup.
            file.add(self._rows_of_history())
            self._sent = (-1, [])

    def log_values(self, values: dict[str, Any], step: int) -> None:
        assert self._files is not None
        self._note_start()
        self._files.add([values], updates_last=self._is_by_steps() and step == self._sent[0])

    def close(self, status: Status) -> None:
        vars(self).pop("_files").close()

    def state_dict(self) -> dict[str, Any]:
        place = self._files.place() if self._files else None
        return {**super().state_dict(), "place": place}

    def _take_up(self, state: dict[str, Any]) -> None:
        state = csv_logger_state(state)
        super()._take_up(state)
        self._place = state["place"]

    def _schedule_logging(self) -> None:
        self._log_step_every(self.log_freq)

    def _rewinds(self) -> str | None:
        return str(self.filename) if self.append and not self._is_shared else None

    def _journal(self) -> Path | None:
        """It is kept beside the backup, unless that is at a URL, where nothing can be appended."""
        start = self._start_file()
        return start.with_suffix(".rows") if isinstance(start, Path) else None

    def _after_last_epoch(self) -> None:
        super()._after_last_epoch()
        if (journal := self._journal()) is not None:
            remove(journal)

    def _steps_in_run(self) -> int:
        return self._earlier_steps

    def _is_by_steps(self) -> bool:
        has_limit = self.fit_state.max_steps is not None
        return has_limit or self.log_freq != "epoch" or validates_by_clock(self)

    def _read_step_logs(self) -> Mapping[str, Any]:
        return {} if self.fit_state.ends_epoch else super()._read_step_logs()

    def _values_to_log(self, logs: Mapping[str, Any], epoch: int | None, sent: list[str]) -> Row:
        state = self.fit_state
        return self._row(logs, state.epoch if epoch is None else epoch, state.step)

    def _row(self, logs: Mapping[str, Any], epoch: int, step: int | None) -> Row:
        place = {"step": step and self._steps_before_fit + step} if self._is_by_steps() else {}
        row = with_place(dict(sorted(logs.items())), epoch=epoch, **place)
        return {as_cell(key): as_cell(value) for key, value in row.items()}

    def _rows_of_history(self) -> list[Row]:
        history, rows = self.model.history, []
        for logs in map(dict, history.validations if validates_by_clock(self) else ()):
            epoch, step = logs.pop("epoch"), logs.pop("step")
            rows.append(self._row(logs, epoch, step))
        validated = {number_in(row, "epoch") for row in rows}
        for epoch, logs in zip(history.epoch, history.rows, strict=True):
            if epoch not in validated:
                rows.append(self._row(logs, epoch, None))
        return sorted(rows, key=lambda row: number_in(row, "epoch"))
