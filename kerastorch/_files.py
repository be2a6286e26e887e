"""Paths, and writes that leave either the old file or the new one."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_UNFINISHED = ".kerastorch-unfinished"


def as_path(path: PathLike) -> Path:
    """Return `path` as a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a file path as a str or a Path, but got {type(path).__name__}.")
    return Path(path).expanduser()


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an error.

    Missing folders are made. After a kill or a power cut, `path` is the old file or the new one.
    """
    target = _target(path)
    with _temporary_beside(target) as temporary:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # There is no old file, or the file system has no modes.
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def check_writable(path: PathLike) -> None:
    """Raise now the `OSError` that writing to `path` would raise later."""
    with _temporary_beside(_target(path)):
        pass


def remove_unfinished(path: PathLike) -> None:
    """Remove the temporary files of killed writes to `path`, but not of writes under way."""
    target = _target(path)
    for leftover in target.parent.glob(f"{glob.escape(_prefix(target))}*{_UNFINISHED}"):
        with suppress(OSError), leftover.open("r+b") as file:
            _lock(file)
            file.close()
            leftover.unlink()


def _target(path: PathLike) -> Path:
    # Renaming onto a symbolic link would replace the link and leave its file stale.
    return Path(os.path.realpath(as_path(path)))


def _prefix(target: Path) -> str:
    return f".{target.name[:48]}."  # Cut, since a name is at most 255 bytes.


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file to write.")
    temporary = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}{_UNFINISHED}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_unfinished(target)
        file = temporary.open("xb")
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write {target}: {error.strerror}. Choose another folder."
        ) from error
    try:
        with suppress(OSError):
            _lock(file)
        if sys.platform == "win32":  # Windows cannot rename a file that is open.
            file.close()
        yield temporary
    finally:
        file.close()
        temporary.unlink(missing_ok=True)


def _lock(file: BinaryIO) -> None:
    """Mark a file as in use until it is closed or its process dies; raise if it already is."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
