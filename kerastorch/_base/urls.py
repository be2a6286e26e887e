"""Files that fsspec reaches, such as `s3://bucket/run/best.h5`."""

from __future__ import annotations

import posixpath
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
from fsspec.registry import known_implementations

UNFINISHED = ".kerastorch-unfinished"


@dataclass(frozen=True, order=True)
class Url:
    """Answers the questions that a `Path` does, under the same names.

    It is no `os.PathLike`, so code that cannot handle one fails and makes no local folder `s3:`.
    Only fsspec's methods for one file are called: the others take `*` and `[` for patterns.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return Url(posixpath.join(self.text, name))

    @property
    def name(self) -> str:
        return self.text.rstrip("/").rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    @property
    def parent(self) -> Url:
        folder = self.text.rstrip("/").rpartition("/")[0]
        return Url(f"{folder}/" if folder.endswith(":/") else folder)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() not in (None, "directory")

    def _kind(self) -> str | None:
        # fsspec's `exists` says False on any error, and an outage would pass for "no backup".
        system, path = self._resolve()
        try:
            return str(system.info(path)["type"])
        except FileNotFoundError:
            return None

    def iterdir(self) -> Iterator[Url]:
        system, path = self._resolve()
        entries = {entry.rstrip("/") for entry in system.ls(path, detail=False)}
        # A bucket may list a folder's own marker.
        return (self / posixpath.basename(entry) for entry in entries - {path.rstrip("/")})

    def read_bytes(self) -> bytes:
        system, path = self._resolve()
        return bytes(system.cat_file(path))

    def read_text(self, encoding: str = "utf-8") -> str:
        return self.read_bytes().decode(encoding)

    def unlink(self) -> None:
        system, path = self._resolve()
        system.rm_file(path)

    def rmdir(self) -> None:
        system, path = self._resolve()
        if not _is_bucket(system):  # There, no folder is empty, and `rmdir` removes the bucket.
            system.rmdir(path)

    def stamp(self) -> str:
        """Return a text that changes when the file is written again."""
        system, path = self._resolve()
        return str(system.ukey(path))

    def download(self, local: Path) -> None:
        system, path = self._resolve()
        try:
            system.get_file(path, str(local))
        except FileNotFoundError as error:  # s3fs does not say which.
            raise FileNotFoundError(f"There is no file {self}.") from error

    def upload(self, local: Path) -> None:
        """Replace the file by `local`. If that fails, the earlier file is whole."""
        system, path = self._resolve()
        if _is_bucket(system):  # An object appears only once all of it has arrived.
            system.put_file(str(local), path)
            return
        # Elsewhere, opening a file for writing empties it.
        temporary = self.temporary()
        _, beside = temporary._resolve()
        try:
            system.put_file(str(local), beside)
            if type(system).mv is fsspec.AbstractFileSystem.mv:  # It has no renaming of its own.
                system.cp_file(beside, path)
            else:
                system.mv(beside, path)
        finally:
            with suppress(OSError):
                temporary.unlink()

    def copy_within_bucket(self, target: Url) -> bool:
        """Have the server copy the file, and say whether it could."""
        (system, path), (other, target_path) = self._resolve(), target._resolve()
        if can := system is other and _is_bucket(system):
            system.cp_file(path, target_path)
        return can

    def temporary(self) -> Url:
        """Return an unused name beside this one."""
        return self.with_name(f".{self.name[:48]}.{secrets.token_hex(4)}{UNFINISHED}")

    def _resolve(self) -> tuple[Any, str]:
        """Return the file system and the path within it."""
        try:
            system, path = fsspec.core.url_to_fs(self.text)
        except ImportError as error:
            protocol = self.text.partition("://")[0].rpartition("::")[2]
            package = known_implementations.get(protocol, {}).get("class", "").partition(".")[0]
            if package in ("", "fsspec"):  # Its own classes name what they lack.
                raise ImportError(f"Cannot reach {self}. {error}.") from error
            raise ImportError(f"Reaching {self} needs `pip install {package}`.") from error
        # s3fs answers from listings that it keeps for ever, and another run may have written since.
        system.invalidate_cache(path)
        system.invalidate_cache(posixpath.dirname(path))
        return system, path


def _is_bucket(system: Any) -> bool:
    """Tell the object stores, such as S3, GCS and Azure, which are fsspec's asynchronous ones."""
    return bool(system.async_impl)
