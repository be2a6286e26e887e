"""Paths, and writes that leave either the old file or the new one."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

HDF5_SUFFIXES = (".h5", ".hdf5", ".keras")  # The last lets a Keras 3 script run unchanged.
TORCH_SUFFIXES = (".pt", ".pth")
_UNFINISHED = ".kerastorch-unfinished"
# A file of its own marks a write as under way. On SMB a lock is mandatory, and would refuse the
# write itself, which goes through another descriptor.
_LOCK = ".lock"


class LoadError(ValueError):
    """A file is damaged, is of another kind, or does not fit the model it is loaded into."""

    __module__ = "kerastorch"


def as_path(path: PathLike) -> Path:
    """Return `path` as a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a file path as a str or a Path, but got {type(path).__name__}.")
    return Path(path).expanduser()


def model_path(path: PathLike) -> Path:
    """Return `path` if a whole model may be saved under that name."""
    path = as_path(path)
    if path.suffix.lower() not in HDF5_SUFFIXES:
        raise ValueError(
            f"A whole model is saved as HDF5, but the name is {path.name!r}. End it in .h5. For "
            "the weights alone, as .pt or .safetensors, use save_weights (in ModelCheckpoint, "
            "save_weights_only=True)."
        )
    return path


def weights_path(path: PathLike) -> Path:
    """Return `path` if its extension names a format for weights."""
    path = as_path(path)
    if path.suffix.lower() not in (*HDF5_SUFFIXES, *TORCH_SUFFIXES, ".safetensors"):
        raise ValueError(
            f"Cannot tell a format from the name {path.name!r}. End it in .h5, in .safetensors, "
            "or in .pt or .pth for a plain state_dict."
        )
    return path


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block ends without an error.

    Missing folders are made. After a kill or a power cut, `path` is the old file or the new one.
    """
    target = _target(path)
    with _temporary_beside(target) as temporary:
        yield temporary
        with temporary.open("r+b") as file:
            _sync(file.fileno())
        with suppress(OSError):  # There is no old file, or the file system has no modes.
            shutil.copymode(target, temporary)
        _replace(temporary, target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            _sync(folder)
        finally:
            os.close(folder)


def mirror(source: Path, path: Path) -> None:
    """Make `path` hold what `source` does now. Our writes replace files, so a link will do."""
    old, new = (one.stat() if one.exists() else None for one in (path, source))
    if new is None or (old and (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns)):
        return
    with atomic_write(path) as temporary:
        temporary.unlink()
        try:
            os.link(_target(source), temporary)
        except OSError:  # Another file system, or one with no links.
            shutil.copy2(source, temporary)


def check_writable(path: PathLike) -> None:
    """Raise now the `OSError` that writing to `path` would raise later."""
    with _temporary_beside(_target(path)):
        pass


def remove_unfinished(path: PathLike) -> None:
    """Remove the temporary files of killed writes to `path`, but not of writes under way."""
    target = _target(path)
    for found in target.parent.glob(f"{glob.escape(_prefix(target))}*{_UNFINISHED}*"):
        leftover = str(found).removesuffix(_LOCK)
        with suppress(OSError):
            with suppress(FileNotFoundError), open(leftover + _LOCK, "r+b") as file:
                _lock(file, wait=False)
                if sys.platform == "win32":  # There, removing a file fails while a writer has it.
                    file.close()
                os.remove(file.name)
            os.remove(leftover)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        with suppress(OSError):  # Not every file system can.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _replace(source: Path, target: Path) -> None:
    # Windows refuses while either file is open, as a virus scanner or a reader may have it.
    for pause in (0.05, 0.2, 0.75, 2, 5) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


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
        lock = _create_locked(Path(f"{temporary}{_LOCK}"))
    except OSError as error:
        raise OSError(
            error.errno, f"Cannot write {target}: {error.strerror}. Choose another folder."
        ) from error
    try:
        temporary.touch()
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)
        lock.close()
        with suppress(OSError):  # On Windows, another writer may be looking at it.
            os.remove(lock.name)


def _create_locked(path: Path) -> BinaryIO:
    while True:
        file = path.open("xb")
        with suppress(OSError):  # Some file systems have no locks.
            _lock(file, wait=True)
        if path.exists():  # Until it was locked, another writer could take it for a leftover.
            return file
        file.close()


def _lock(file: BinaryIO, wait: bool) -> None:
    """Mark a file as in use until it is closed or its process dies."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
