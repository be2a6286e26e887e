"""A CSV file that grows by rows, and can go back to where a backup found it."""

import csv
import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any, BinaryIO

from filelock import FileLock

from kerastorch._base.files import (
    Location,
    atomic_write,
    check_writable,
    list_folder,
    remove,
    retrying,
)
from kerastorch.callbacks._file_logger import Spool

Row = dict[str, str]
_MISSING = "NA"


def as_cell(value: Any) -> str:
    """Return a value as text which no spreadsheet runs as a formula."""
    text = str(value.tolist() if hasattr(value, "tolist") else value)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        try:
            float(text)
        except ValueError:
            return f"'{text}"
    return text


def number_in(row: Row, column: str) -> int:
    cell = row.get(column, "")
    return int(cell) if cell.isdecimal() else -1


def _after_first_fit(rows: list[Row]) -> list[Row]:
    """Return the rows from where the epochs and steps start again, which are another fit's."""
    places = [(number_in(row, "epoch"), number_in(row, "step")) for row in rows]
    return next((rows[i:] for i in range(1, len(rows)) if places[i] <= places[i - 1]), [])


def _checksum(rows: Iterable[Row], checksum: int = 0) -> int:
    for row in rows:  # A column that is added later changes no row.
        cells = sorted(cell for cell in row.items() if cell[1] != _MISSING)
        checksum = zlib.crc32(json.dumps(cells).encode(), checksum)
    return checksum


def _mark(index: int, row: Row) -> str:
    return f"{index}:{_checksum([row])}"


class CsvFile:
    """Rows are appended. Only a new column has the file written anew.

    At a URL, the whole file is uploaded now and then. What a backup counts on in between goes to
    small files beside it, so that neither the uploads nor the backups grow with the run.
    """

    def __init__(
        self, path: Location, separator: str, is_shared: bool, journal: Path | None
    ) -> None:
        """`is_shared` says that other fits may add to the file at the same time.

        The `journal` lists the rows that this run writes, so that a resume takes back no others.
        """
        check_writable(path)
        self._path, self._separator, self._journal = path, separator, journal
        self._own = set(journal.read_text().split()) if journal and journal.exists() else None
        if journal is not None:
            journal.touch()
        self._parts = path.with_name(f"{path.name}.parts")
        self._lock: AbstractContextManager[Any] = nullcontext()
        if is_shared:
            name = hashlib.sha256(os.fsencode(os.path.realpath(str(path)))).hexdigest()[:16]
            self._lock = FileLock(Path(gettempdir(), f"kerastorch-{name}.lock"))
        self._spool: Spool | None = None
        self._count = self._checksum = 0  # Of the rows that a kill cannot take.
        self._earlier = [0, 0]  # The same, of the rows that were there before this fit.
        self._tail: list[Row] = []  # Those after them. The last may yet be replaced.
        self._kept: list[Row] | None = None  # What the file is cut to when it gets a row.

    def read(self) -> list[Row]:
        with self._lock:
            return self._read(self._path)

    def start(self, kept: list[Row], is_all: bool) -> None:
        """Go on from the file's first rows. Until there is a new one, the others stay too."""
        self._count, self._checksum = self._earlier = [len(kept), _checksum(kept)]
        self._kept = None if is_all and isinstance(self._path, Path) else kept

    def resume(self, place: dict[str, Any], keeps_later_rows: bool, appends: bool) -> bool:
        """Go back to what `place` returned, and say whether the file still had those rows."""
        found = self.read() if place["count"] or keeps_later_rows or appends else []
        rows = list(found)
        for part in () if isinstance(self._path, Path) else list_folder(self._parts):
            if part.name.isdigit():
                first, more = int(part.name), json.loads(part.read_text())
                rows[first : first + len(more)] = more
        kept, tail = rows[: place["count"]], place["tail"]
        if _checksum(kept) != place["checksum"]:
            return False
        is_whole = _checksum(found[: len(kept) + len(tail)]) == _checksum(tail, place["checksum"])
        if keeps_later_rows and is_whole:
            self.start(found, is_all=True)
        else:
            # Other runs' rows go before the tail, whose last row may yet be replaced.
            self.start(kept + (self._of_others(rows, len(kept)) if appends else []), is_all=False)
            self.add(tail)
        self._earlier = place["earlier"]
        return True

    def before_fit(self, rows: list[Row], place: dict[str, Any]) -> list[Row]:
        """Return `rows` without what is left of the fit at `place`, if that can be told."""
        count, checksum = place["earlier"]
        is_known = _checksum(rows[:count]) == checksum
        return rows[:count] + self._of_others(rows, count) if is_known else rows

    def _of_others(self, rows: list[Row], first: int) -> list[Row]:
        if self._own is None:
            return _after_first_fit(rows[first:])
        return [
            row for at, row in enumerate(rows[first:], first) if _mark(at, row) not in self._own
        ]

    def add(self, rows: Sequence[Row], updates_last: bool = False) -> None:
        """Append rows. With `updates_last`, the one row joins the last that was added."""
        replaced = self._tail.pop() if updates_last and self._tail else None
        rows = rows if replaced is None else [replaced | rows[0]]
        if self._journal is not None:  # First, or a kill could leave a row that it lacks.
            places = enumerate(rows, self._count + len(self._tail))
            with self._journal.open("a") as file:
                file.writelines(f"{_mark(*one)}\n" for one in places)
        self._tail += rows
        if not (rows or self._kept):
            return
        if isinstance(self._path, Path):
            self._write(self._path, rows, replaced)
            self._settle()
        else:
            self._spool = self._spool or Spool(self._path)
            self._write(self._spool.folder / self._path.name, rows, replaced)
            self._spool.upload_if_due(self._upload)

    def place(self) -> dict[str, Any]:
        """Return what a backup needs to find these rows again."""
        if self._spool is not None and len(self._tail) > 1:
            self._spool.upload(self._upload_part)
        return {
            "count": self._count,
            "checksum": self._checksum,
            "earlier": self._earlier,
            "tail": list(self._tail),
        }

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close(self._upload)

    def _settle(self) -> None:
        rows, self._tail = self._tail[:-1], self._tail[-1:]
        self._count, self._checksum = self._count + len(rows), _checksum(rows, self._checksum)

    def _upload(self) -> None:
        assert self._spool is not None
        with atomic_write(self._path) as temporary:
            temporary.write_bytes((self._spool.folder / self._path.name).read_bytes())
        self._settle()
        for part in list_folder(self._parts):
            if part.name.isdigit():
                remove(part)
        with suppress(OSError):
            self._parts.rmdir()

    def _upload_part(self) -> None:
        with atomic_write(self._parts / f"{self._count:012}") as temporary:
            temporary.write_text(json.dumps(self._tail[:-1]))
        self._settle()

    def _write(self, local: Path, rows: Sequence[Row], replaced: Row | None) -> None:
        with self._lock:
            kept = self._kept
            if kept is None:
                with retrying(lambda: local.open("a+b")) as file:
                    if self._append(file, rows, replaced):
                        return
                kept = self._read(local)
                if replaced is not None and _checksum(kept[-1:]) == _checksum([replaced]):
                    kept.pop()
            rows = [*kept, *rows]
            header = list(dict.fromkeys(key for row in rows for key in row))
            with atomic_write(local) as temporary:
                temporary.write_bytes(self._lines(header, [{key: key for key in header}, *rows]))
            self._kept = None

    def _append(self, file: BinaryIO, rows: Sequence[Row], replaced: Row | None) -> bool:
        """Say whether the file had the columns, and so has the rows now."""
        file.seek(0)
        header = next(
            csv.reader((line.decode("utf-8-sig") for line in file), delimiter=self._separator), []
        )
        if not {key for row in rows for key in row} <= set(header):
            return False
        last = b"\n" if replaced is None else self._lines(header, [replaced])
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - len(last)))
        end = file.read()
        if not end.endswith(b"\n"):  # An editor, or a power cut, has left the last line open.
            return False
        if replaced is not None and end == last:
            file.truncate(start)
        file.write(self._lines(header, rows))
        return True

    def _lines(self, header: list[str], rows: Iterable[Row]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, header, _MISSING, delimiter=self._separator).writerows(rows)
        return text.getvalue().encode()

    def _read(self, path: Location) -> list[Row]:
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        # A logged matrix may be longer than the module's limit on a cell.
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        lines = io.StringIO(text, newline="")
        reader = csv.DictReader(lines, restval=_MISSING, delimiter=self._separator)
        rows = list(reader)
        if "epoch" not in (reader.fieldnames or ["epoch"]) or any(None in row for row in rows):
            raise ValueError(
                f"CSVLogger cannot append to {self._path}: it is not a table with an 'epoch' "
                f"column and the separator {self._separator!r}. Pass another file or its separator."
            )
        return rows
