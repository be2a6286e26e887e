"""Paths and URLs, and writes that leave either the old file or the new one."""

from __future__ import annotations

import errno
import glob
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO, TypeVar

import fsspec

from kerastorch._base.urls import UNFINISHED, Url

T = TypeVar("T")
PathLike = str | os.PathLike[str] | Url
Location = Path | Url

HDF5_SUFFIXES = (".h5", ".hdf5", ".keras")  # The last lets a Keras 3 script run unchanged.
TORCH_SUFFIXES = (".pt", ".pth")
# Two letters at least, since `C://data` is on a Windows drive. Caches may be chained in front.
_URL = re.compile(r"(?:\w+::)*([a-zA-Z][\w+.-]+):(//?)")
# A file of its own marks a write as under way. On SMB a lock is mandatory, and would refuse the
# write itself, which goes through another descriptor.
_LOCK = ".lock"


class LoadError(ValueError):
    """A file is damaged, is of another kind, or does not fit the model that loads it.

    `Model.load` and `Model.load_weights` raise it, and leave an existing model unchanged. A file
    that cannot be read at all, for example because it is missing, raises an `OSError` instead.
    """

    __module__ = "kerastorch"


def as_path(path: PathLike) -> Location:
    """Return `path` as a `Url`, or else as a `Path` with `~` expanded."""
    if isinstance(path, Url):
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Expected a file path as a str or a Path, but got {type(path).__name__}.")
    text = str(path) if _URL.match(str(path)) else os.fspath(path)  # cloudpathlib's would download.
    if found := _URL.match(text):
        protocol, slashes = found.groups()
        if protocol in ("file", "local"):
            return Path(fsspec.core.strip_protocol(text))
        # `Path("s3://bucket")` has made one slash of the two.
        if slashes == "//" or protocol in fsspec.available_protocols():
            return Url(f"{text[: found.start(2)]}//{text[found.end() :]}")
    local = Path(text).expanduser()
    return local.absolute() if _URL.match(str(local)) else local  # As for "./s3:/folder".


def model_path(path: PathLike) -> Location:
    """Return `path` if a whole model may be saved under that name."""
    path = as_path(path)
    if path.suffix.lower() not in HDF5_SUFFIXES:
        raise ValueError(
            f"A whole model is saved as HDF5, but the name is {path.name!r}. End it in .h5. For "
            "the weights alone, as .pt or .safetensors, use save_weights (in ModelCheckpoint, "
            "save_weights_only=True)."
        )
    return path


def weights_path(path: PathLike) -> Location:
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
    """Yield a temporary local path, which replaces `path` if the block ends without an error.

    Missing folders are made. After a kill or a power cut, `path` is the old file or the new one.
    """
    path = as_path(path)
    if isinstance(path, Url):
        with _scratch_file() as temporary:
            temporary.touch()
            yield temporary
            path.upload(temporary)
        return
    target = _target(path)
    with _temporary_beside(target) as temporary:
        yield temporary
        with retrying(lambda: temporary.open("r+b")) as file:
            _sync(file.fileno())
        with suppress(OSError):  # There is no old file, or the file system has no modes.
            shutil.copymode(target, temporary)
        retrying(os.replace, temporary, target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            _sync(folder)
        finally:
            os.close(folder)


@contextmanager
def local_copy(path: PathLike) -> Iterator[Path]:
    """Yield a local file to read: `path` itself, or a download that lasts as long as the block."""
    path = as_path(path)
    if isinstance(path, Path):
        yield path
        return
    with _scratch_file() as temporary:
        path.download(temporary)
        yield temporary


def append(path: PathLike, data: bytes) -> None:
    """Add to a file, or make it. At a URL that moves the whole file, so gather what you add."""
    path = as_path(path)
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with retrying(lambda: path.open("ab")) as file:
            file.write(data)
        return
    # Not fsspec's mode "ab", which some buckets take for "wb".
    with atomic_write(path) as temporary:
        with suppress(FileNotFoundError):
            path.download(temporary)
        append(temporary, data)


def mirror(source: Location, path: Location) -> None:
    """Make `path` hold what `source` does now. Our writes replace files, so a link will do."""
    if (new := stamp(source)) is None or new == stamp(path):
        return
    if isinstance(source, Url) and isinstance(path, Url) and source.copy_within_bucket(path):
        return
    with local_copy(source) as local, atomic_write(path) as temporary:
        temporary.unlink()
        try:
            os.link(_target(local), temporary)
        except OSError:  # Another file system, or one with no links.
            shutil.copy2(local, temporary)


def rename(source: Location, target: Location) -> None:
    """Move a file over `target`. A bucket copies and then removes, so a kill may leave both."""
    if isinstance(source, Path) and isinstance(target, Path):
        retrying(os.replace, source, target)
    elif not source.exists():
        raise FileNotFoundError(f"There is no file {source}.")
    elif source != target:
        mirror(source, target)
        remove(source)


def remove(path: Location) -> None:
    """Remove a file, if it is there."""
    with suppress(FileNotFoundError):
        retrying(path.unlink)


def list_folder(folder: Location) -> list[Location]:
    """Return what is in a folder, by name. One that is not there is empty."""
    try:
        return sorted(folder.iterdir(), key=str)
    except (FileNotFoundError, NotADirectoryError):
        return []


def stamp(path: Location) -> list[int | str] | None:
    """Return plain data that changes when a file is written again, or None if there is none."""
    try:
        if isinstance(path, Url):
            return [path.stamp()]
        found = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_size, found.st_mtime_ns]


def retrying(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, and wait up to eight seconds while another process has its file open.

    Windows and its shares refuse meanwhile, and a virus scanner or a reader may do it at any time.
    """
    for pause in (0.05, 0.2, 0.75, 2, 5):
        try:
            return function(*arguments)
        except OSError as error:
            if not isinstance(error, PermissionError) and error.errno != errno.EBUSY:
                raise
        time.sleep(pause)
    return function(*arguments)


def check_writable(path: PathLike) -> None:
    """Raise now the `OSError` that writing to `path` would raise later."""
    path = as_path(path)
    if isinstance(path, Path):
        with _temporary_beside(_target(path)):
            return
    probe = path.temporary()
    try:
        with atomic_write(probe):
            pass
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error}. Choose another folder.") from error
    with suppress(OSError):  # The right to write may come without the right to remove.
        probe.unlink()


def remove_unfinished(path: PathLike) -> None:
    """Remove the temporary files of killed writes to `path`, but not of writes under way."""
    path = as_path(path)
    if isinstance(path, Url):  # No lock tells the two apart there. A bucket has neither.
        return
    target = _target(path)
    for found in target.parent.glob(f"{glob.escape(_prefix(target))}*{UNFINISHED}*"):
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


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with TemporaryDirectory(prefix="kerastorch-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, "file")


def _target(path: Path) -> Path:
    # Renaming onto a symbolic link would replace the link and leave its file stale.
    return Path(os.path.realpath(path))


def _prefix(target: Path) -> str:
    return f".{target.name[:48]}."  # Cut, since a name is at most 255 bytes.


@contextmanager
def _temporary_beside(target: Path) -> Iterator[Path]:
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file to write.")
    temporary = target.with_name(f"{_prefix(target)}{secrets.token_hex(4)}{UNFINISHED}")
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
        remove(temporary)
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
