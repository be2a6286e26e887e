"""The backups of a tabular fit, which may train twice, or have been begun by an earlier release."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from kerastorch._base.files import LoadError, as_path, list_folder, remove
from kerastorch._saving import inert
from kerastorch._saving.backups import backup_files
from kerastorch._saving.decode import Decoder
from kerastorch.callbacks import BackupAndRestore, Callback, TimeLimit

_SECOND = "all-rows"


@inert.opening()
def resumes_format_2(callbacks: list[Callback]) -> bool:
    """Say whether the backup that is to be resumed holds a network of format 2."""
    for one in _backups(callbacks):
        for path in backup_files(one.backup_dir):
            with suppress(LoadError, FileNotFoundError, NotADirectoryError):
                return "relevance" not in Decoder(path).get("weights")
    return False


@contextmanager
def for_two_trainings(
    callbacks: list[Callback], is_paused: Callable[[], bool]
) -> Iterator[list[Callback]]:
    """Yield the second training's callbacks, and keep the first's backups until both have ended.

    A rerun then skips the first training, and resumes the second.
    """
    second: list[Callback] = [copy(one) for one in callbacks if isinstance(one, TimeLimit)]
    for one in map(copy, _backups(callbacks)):
        one.backup_dir = as_path(one.backup_dir) / _SECOND
        second.append(one)
    kept = [one for one in _backups(callbacks) if one.delete_checkpoint]
    for one in kept:
        one.delete_checkpoint = False
    try:
        yield second
    finally:
        for one in kept:
            one.delete_checkpoint = True
    for folder in () if is_paused() else (as_path(one.backup_dir) for one in kept):
        for path in list_folder(folder):
            if path in backup_files(folder) or path.name.startswith("kerastorch-best-"):
                remove(path)
        with suppress(OSError):  # It is gone, or holds a run that diverged.
            (folder / _SECOND).rmdir()


def _backups(callbacks: list[Any]) -> list[BackupAndRestore]:
    return [one for one in callbacks if isinstance(one, BackupAndRestore)]
