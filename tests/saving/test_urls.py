import errno
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFile
from torch import nn

import kerastorch as kt
from kerastorch._base import files
from kerastorch._base.files import as_path

pytestmark = pytest.mark.cpu_only


@pytest.fixture(params=["memory_url", "s3_url", "tmp_path"])
def folder(request, tmp_path, monkeypatch):
    (here := tmp_path / "current").mkdir()
    monkeypatch.chdir(here)
    yield as_path(request.getfixturevalue(request.param)) / "new folder"
    assert not list(here.iterdir())


def write(path, data):
    with files.atomic_write(path) as temporary:
        temporary.write_bytes(data)


def contents(folder):
    return {path.name: path.read_bytes() for path in files.list_folder(folder)}


def test_each_operation_touches_only_the_file_that_it_names(folder):
    assert contents(folder) == {}
    files.check_writable(folder / "a")
    for name in ("a1", "a[1]", "a*"):
        write(folder / name, name.encode())
    stamp = files.stamp(folder / "a1")
    files.append(folder / "a[1]", b"+")
    files.append(folder / "log", b"new")
    files.rename(folder / "a[1]", folder / "b[1]")
    files.mirror(folder / "a*", folder / "c")
    files.remove(folder / "a*")
    files.remove(folder / "a*")
    assert contents(folder) == {"a1": b"a1", "b[1]": b"a[1]+", "c": b"a*", "log": b"new"}
    assert files.stamp(folder / "a1") == stamp
    write(folder / "a1", b"other")
    assert files.stamp(folder / "a1") not in (stamp, None)
    assert files.stamp(folder / "a*") is None


@pytest.mark.parametrize("name", ["m.h5", "m.weights.h5", "m.pt", "m.safetensors"])
def test_weights_come_back(folder, name):
    saved, other = kt.Model(nn.Linear(3, 2)), kt.Model(nn.Linear(3, 2))
    saved.save_weights(str(folder / name))
    other.load_weights(str(folder / name))
    torch.testing.assert_close(other.module.state_dict(), saved.module.state_dict())
    assert list(contents(folder)) == [name]


def test_a_model_comes_back_and_errors_name_the_url(folder):
    saved = kt.Model(nn.Linear(3, 2))
    saved.save(str(folder / "m.h5"))
    torch.testing.assert_close(kt.load_model(str(folder / "m.h5")).module.bias, saved.module.bias)
    write(folder / "cut.h5", (folder / "m.h5").read_bytes()[:-9])
    with pytest.raises(kt.LoadError, match=f"{folder}/cut.h5 is"):
        kt.load_model(str(folder / "cut.h5"))
    with pytest.raises(FileNotFoundError, match=f"{folder}/none.h5"):
        kt.load_model(str(folder / "none.h5"))


def test_an_export_runs_from_a_url(memory_url):
    model, x = kt.Model(nn.Linear(3, 2)), torch.randn(4, 3)
    model.export(f"{memory_url}/m.pt2", x)
    with fsspec.open(f"{memory_url}/m.pt2") as file:
        torch.testing.assert_close(torch.export.load(file).module()(x), model.module(x))


def test_what_another_client_does_is_seen_in_spite_of_cached_listings(s3_url):
    folder, other = as_path(s3_url), fsspec.filesystem("s3", skip_instance_cache=True)
    write(folder / "a", b"old")
    assert contents(folder) == {"a": b"old"}
    other.pipe_file(f"{s3_url}/b", b"new")
    assert (folder / "b").exists()
    assert contents(folder) == {"a": b"old", "b": b"new"}
    other.rm_file(f"{s3_url}/a")
    assert not (folder / "a").exists()


def test_an_upload_that_fails_after_its_first_part_leaves_the_earlier_file(s3_url, monkeypatch):
    import s3fs

    call, parts = s3fs.S3FileSystem._call_s3, []

    async def failing(self, method, *arguments, **keywords):
        if method == "upload_part":
            parts.append(keywords["PartNumber"])
            if keywords["PartNumber"] == 2:
                raise OSError("The connection was lost.")
        return await call(self, method, *arguments, **keywords)

    write(f"{s3_url}/a", b"old")
    system = fsspec.filesystem("s3")
    monkeypatch.setattr(system, "put_file", partial(system.put_file, chunksize=5 << 20))
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", failing)
    monkeypatch.setattr(system, "max_concurrency", 1)
    with pytest.raises(OSError, match="connection"):
        write(f"{s3_url}/a", bytes(10 << 20))
    assert parts == [1, 2]
    assert contents(as_path(s3_url)) == {"a": b"old"}


def test_a_failed_write_leaves_the_earlier_file_where_opening_would_empty_it(
    memory_url, monkeypatch
):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left")

    write(f"{memory_url}/a", b"old")
    monkeypatch.setattr(MemoryFile, "write", full, raising=False)
    with pytest.raises(OSError, match="No space"):
        write(f"{memory_url}/a", b"new")
    assert contents(as_path(memory_url)) == {"a": b"old"}


def test_an_outage_does_not_pass_for_a_missing_file(memory_url, monkeypatch):
    def down(*arguments, **keywords):
        raise ConnectionError("down")

    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", down)
    with pytest.raises(ConnectionError):
        as_path(f"{memory_url}/a").exists()


def test_a_missing_bucket_is_named_and_not_made(s3_server):
    with pytest.raises(OSError, match="Cannot write s3://mistyped/a.h5"):
        files.check_writable("s3://mistyped/a.h5")
    assert not fsspec.filesystem("s3").exists("mistyped")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match="gs://bucket/m.h5 needs `pip install gcsfs`"):
        kt.Model(nn.Linear(3, 2)).save("gs://bucket/m.h5")


@pytest.mark.parametrize("text", ["a[1]*.h5", "zip::a.h5", "C://a.h5", "C:\\a.h5", "run:/a.h5"])
def test_a_local_name_is_plain_text(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(text, b"new")
    assert Path(text).read_bytes() == b"new"


def test_a_url_stays_one_inside_a_path_and_a_file_url_is_local(memory_url, tmp_path):
    assert as_path(Path(memory_url) / "a") == as_path(f"{memory_url}/a")
    assert (
        as_path(f"file://{tmp_path}/a") == as_path(Path(f"file://{tmp_path}/a")) == tmp_path / "a"
    )


def test_removing_and_renaming_wait_for_a_process_that_has_the_file_open(tmp_path, monkeypatch):
    pauses = []

    def refused_once(function):
        def call(*arguments, **keywords):
            if not pauses:
                raise PermissionError(errno.EACCES, "Access is denied")
            pauses.clear()
            return function(*arguments, **keywords)

        return call

    write(tmp_path / "a", b"a")
    write(tmp_path / "b", b"b")
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(os, "replace", refused_once(os.replace))
    monkeypatch.setattr(Path, "unlink", refused_once(Path.unlink))
    files.rename(tmp_path / "a", tmp_path / "c")
    files.remove(tmp_path / "b")
    assert contents(tmp_path) == {"c": b"a"}
