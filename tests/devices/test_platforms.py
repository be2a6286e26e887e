"""Other accelerators and systems, with stand-ins for the answers that only they can give."""

import errno
import fcntl
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from kerastorch._base import files
from kerastorch._devices.device import Capabilities

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(
    ("kind", "built", "expected"),
    [
        ("cuda", True, "cpu:gloo,cuda:nccl"),
        ("cuda", False, "gloo"),
        ("xpu", True, "cpu:gloo,xpu:xccl"),
        ("xpu", False, None),
        ("mps", True, None),
        ("cpu", False, "gloo"),
    ],
)
def test_workers_get_a_backend_that_is_built_and_takes_cpu_tensors(
    monkeypatch, kind, built, expected
):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: built)
    monkeypatch.setattr(dist, "is_xccl_available", lambda: built)
    backend = Capabilities(torch.device(kind)).worker_backend
    assert backend == expected
    if backend is not None:
        assert {"cpu", kind} <= set(dist.BackendConfig(backend).get_device_backend_map())


@pytest.mark.parametrize(
    ("native", "float64", "expected"),
    [(True, False, torch.bfloat16), (False, True, torch.float16), (False, False, None)],
)
def test_mixed_precision_on_an_xpu_is_never_emulated(monkeypatch, native, float64, expected):
    properties = SimpleNamespace(has_bfloat16_conversions=native)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda: properties)
    monkeypatch.setattr(Capabilities, "float64", float64)
    assert Capabilities(torch.device("xpu")).mixed_dtype == expected


def test_a_device_that_will_not_tell_its_free_memory_keeps_no_data(monkeypatch):
    def refuse(device):
        raise RuntimeError("The device doesn't support querying the available free memory.")

    monkeypatch.setattr(torch.xpu, "mem_get_info", refuse)
    assert not Capabilities(torch.device("xpu")).has_room_for(1)


def write(path, text):
    with files.atomic_write(path) as temporary:
        temporary.write_text(text)


def test_the_file_being_written_is_not_locked_since_smb_would_refuse_the_write(tmp_path):
    def is_locked(path):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    with files.atomic_write(tmp_path / "a") as temporary:
        assert not is_locked(temporary)
        assert any(map(is_locked, tmp_path.iterdir()))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.parametrize(("refusals", "expected"), [(2, "new"), (99, "old")])
def test_on_windows_a_save_waits_a_while_for_a_reader(tmp_path, monkeypatch, refusals, expected):
    write(tmp_path / "a", "old")
    replace, pauses = os.replace, []

    def while_open(source, target):
        if len(pauses) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=pauses.append))
    monkeypatch.setattr(os, "replace", while_open)
    if expected == "new":
        write(tmp_path / "a", "new")
    else:
        with pytest.raises(PermissionError):
            write(tmp_path / "a", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == [expected]


def test_on_macos_the_drives_cache_is_flushed_before_the_rename_and_after(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(
        fcntl, "fcntl", lambda _, ask: seen.append((ask, (tmp_path / "a").exists()))
    )
    write(tmp_path / "a", "new")
    assert seen == [(51, False), (51, True)]
