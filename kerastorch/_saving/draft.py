"""A file that lives in memory, and takes room only where it has been written."""

import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, BinaryIO

_PAGE = 4096


class Draft(io.RawIOBase):
    """HDF5 lays its directory out in one of these, since no write to it can fail.

    After a write that does fail, as on a full disk, HDF5 1.14 cannot close the file, and crashes
    the process when it exits. A `BytesIO` would fill the gaps that are left for the tensors.
    """

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))
        self._position = self._size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, data: Any) -> int:
        for stored, given in self._pieces(data):
            stored[:] = given
        self._size = max(self._size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        for stored, given in self._pieces(buffer):
            given[:] = stored
        return len(buffer)

    def _pieces(self, buffer: Any) -> Iterator[tuple[memoryview, memoryview]]:
        """Move past `buffer`, and pair each of its parts with its place in a page."""
        rest = memoryview(buffer).cast("B")
        while rest:
            number, start = divmod(self._position, _PAGE)
            stored = memoryview(self._pages[number])[start : start + len(rest)]
            yield stored, rest[: len(stored)]
            self._position, rest = self._position + len(stored), rest[len(stored) :]

    def copy_to(self, file: BinaryIO) -> None:
        for number, page in self._pages.items():
            file.seek(number * _PAGE)
            file.write(page)
        file.truncate(self._size)
