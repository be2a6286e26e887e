"""One live run to a backup's folder."""

import secrets
from contextlib import suppress
from pathlib import Path

from kerastorch._base.files import Location, atomic_write, check_writable, remove

_NAME = "kerastorch-backup.lock"
_FIX = "Give each fit a backup_dir of its own."


class DiskLock:
    """The system's lock, which ends with its process. filelock keeps it from forked children."""

    def __init__(self, folder: Path) -> None:
        import filelock

        self._path = folder / _NAME
        # A soft lock is only a file, which a run that died on another machine would leave behind.
        self._lock = filelock.FileLock(self._path, thread_local=False, fallback_to_soft=False)
        try:
            self._lock.acquire(timeout=1)  # A run that was just killed takes a moment to go.
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run is using the backup in {folder}. Stop it, or wait for it to end. "
                f"{_FIX}"
            ) from None

    def check(self) -> None:
        """Nobody can take it away."""

    def release(self, was_used: bool) -> None:
        with suppress(OSError):  # Windows refuses, and there filelock removes the file.
            self._path.unlink()
        self._lock.release()


class TokenLock:
    """Where nothing tells a live run from a dead one, the newest writes its token and wins."""

    def __init__(self, folder: Location) -> None:
        self._path, self._token = folder / _NAME, secrets.token_hex(16).encode()
        self._earlier = self._read()
        self._write(self._token)

    def check(self) -> None:
        """Raise unless this run still holds the folder."""
        if self._read() != self._token:
            raise RuntimeError(
                f"A newer run has taken over the backup in {self._path.parent}, so this one "
                f"stops. {_FIX}"
            )

    def release(self, was_used: bool) -> None:
        """A run that was refused hands the folder back to the one before it."""
        with suppress(OSError, RuntimeError):
            self.check()
            if self._earlier and not was_used:
                self._write(self._earlier)
            else:
                remove(self._path)

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None

    def _write(self, token: bytes) -> None:
        with atomic_write(self._path) as temporary:
            temporary.write_bytes(token)


def lock_folder(folder: Location) -> DiskLock | TokenLock:
    """Make a backup's folder if need be, and hold it until `release`."""
    check_writable(folder / _NAME)
    if isinstance(folder, Path):
        with suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
            return DiskLock(folder)
    return TokenLock(folder)
