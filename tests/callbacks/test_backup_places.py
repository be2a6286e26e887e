"""Backups at URLs, and two runs that want one folder."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import filelock
import pytest

import kerastorch as kt
from kerastorch._base.files import as_path, list_folder
from kerastorch._base.urls import Url
from kerastorch.callbacks import BackupAndRestore, CSVLogger, LambdaCallback, ModelCheckpoint
from tests.callbacks.test_backup import BACKUP, Crash, X, assert_same_run, build, crash, fit


def saving(folder):
    best = ModelCheckpoint(f"{folder}/best.h5", save_best_only=True)
    return best, BackupAndRestore(f"{folder}/backup", 2, double_checkpoint=True)


def assert_resumes(folder, tmp_path, batches_left):
    counter = Crash()
    assert_same_run(fit(build(), counter, *saving(folder)), fit(build(), *saving(tmp_path)))
    assert counter.batches == batches_left
    assert_same_run(kt.load_model(f"{folder}/best.h5"), kt.load_model(tmp_path / "best.h5"))
    assert list_folder(as_path(f"{folder}/backup")) == []


def at_batch(count, function):
    batches = []

    def hook(batch, logs):
        batches.append(batch)
        if len(batches) == count:
            function()

    return LambdaCallback(on_train_batch_begin=hook)


def killed(folder, with_children):
    """The program of a process that dies at batch 8, with no chance to tidy up."""

    def die():
        if with_children and not os.fork():  # As a loader's processes are made.
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    fit(build(), at_batch(8, die), *saving(folder))


def start(folder, with_children=False):
    program = f"import {__name__} as tests; tests.killed({str(folder)!r}, {with_children})"
    command, root = [sys.executable, "-c", program], Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE)


def test_a_run_resumes_from_memory_after_an_exception(memory_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crash(build(), 7, *saving(memory_url))
    assert list(tmp_path.iterdir()) == []
    assert_resumes(memory_url, tmp_path, 3)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_a_run_resumes_from_a_bucket_after_sigkill(s3_url, tmp_path):
    with start(s3_url) as process:
        assert process.wait() == -signal.SIGKILL
    assert_resumes(s3_url, tmp_path, 3)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_killed_runs_lock_is_not_in_the_way_while_its_children_live(tmp_path):
    with start(tmp_path / "run", with_children=True) as process:
        assert process.wait() == -signal.SIGKILL
        assert_resumes(tmp_path / "run", tmp_path, 3)


def test_a_failed_upload_leaves_the_earlier_backup_whole(memory_url, tmp_path, monkeypatch):
    def cut_short(system, local, remote, **options):
        system.pipe_file(remote, Path(local).read_bytes()[:100])
        raise ConnectionResetError("The connection was lost.")

    kind = type(Url(memory_url)._resolve()[0])
    outage = at_batch(8, lambda: patch.setattr(kind, "put_file", cut_short))
    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        fit(build(), outage, *saving(memory_url))
    assert_resumes(memory_url, tmp_path, 3)


def test_a_second_live_run_is_refused_before_it_touches_any_file(tmp_path):
    def callbacks():
        return CSVLogger(tmp_path / "log.csv"), BackupAndRestore(tmp_path)

    def second():
        files = {path: path.read_bytes() for path in tmp_path.glob("*.[ch]*")}
        with pytest.raises(RuntimeError, match="Another run is using the backup"):
            fit(other, *callbacks())
        assert {path: path.read_bytes() for path in files} == files
        assert len(files) == 2

    other = build()
    with pytest.raises(KeyboardInterrupt):
        fit(build(), at_batch(5, second), Crash(7), *callbacks())
    assert_same_run(fit(build(), *callbacks()), fit(build()))


@pytest.mark.parametrize("newer_batches", [2, None])
@pytest.mark.parametrize("place", ["url", "a disk with no locks"])
def test_the_newest_run_takes_over_where_nothing_can_be_locked(
    memory_url, tmp_path, monkeypatch, place, newer_batches
):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def newer():
        with suppress(KeyboardInterrupt):
            fit(build(), Crash(newer_batches), BackupAndRestore(folder, 1))
        left.extend(path.read_bytes() for path in list_folder(folder))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    folder, left = as_path(memory_url if place == "url" else tmp_path), []
    with pytest.raises(RuntimeError, match="newer run has taken over"):
        fit(build(), at_batch(5, newer), BackupAndRestore(folder, 1))
    assert [path.read_bytes() for path in list_folder(folder)] == left
    assert len(left) == (newer_batches is not None)


def test_a_run_that_is_refused_at_a_url_does_not_stop_the_live_one(memory_url):
    def other():
        with pytest.raises(ValueError, match="other data"):
            fit(build(), BackupAndRestore(memory_url), x=-X)

    assert len(fit(build(), at_batch(5, other), BackupAndRestore(memory_url)).history.epoch) == 3


def test_a_backup_that_another_process_holds_for_a_moment_is_waited_for(tmp_path, monkeypatch):
    def busy_once(change):
        def changed(*paths, **options):
            call = (change.__name__, Path(paths[-1]).name)
            if call[1].startswith("kerastorch-backup") and call[1][-3:] == ".h5":
                calls.append(call)
                if calls.count(call) == 1:
                    raise PermissionError(errno.EACCES, "The file is in use")
            return change(*paths, **options)

        return changed

    calls = []
    for owner, name in ((os, "replace"), (Path, "unlink")):
        monkeypatch.setattr(owner, name, busy_once(getattr(owner, name)))
    fit(build(), BackupAndRestore(tmp_path, double_checkpoint=True))
    assert len(set(calls)) == 4
    assert not (tmp_path / BACKUP).exists()
