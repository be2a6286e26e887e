import os
import stat
import subprocess
import sys

import pytest

from kerastorch._base.files import atomic_write, check_writable

pytestmark = pytest.mark.cpu_only


def write(path, text):
    with atomic_write(path) as temporary:
        temporary.write_text(text)


def test_a_write_that_fails_halfway_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with atomic_write(tmp_path / "a") as temporary:
            temporary.write_text("ne")
            raise KeyboardInterrupt

    write(tmp_path / "a", "old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_the_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    seen = []

    def record(descriptor):
        seen.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), (tmp_path / "a").exists()))

    monkeypatch.setattr(os, "fsync", record)
    write(tmp_path / "a", "new")
    assert seen == [(False, False), (True, True)]


def test_home_spaces_other_scripts_and_missing_folders_work(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "новая папка/[1]/" + "模" * 80 + ".h5"
    write(f"~/{name}", "new")
    assert (tmp_path / name).read_text() == "new"


def test_a_link_is_written_through_and_the_files_mode_is_kept(tmp_path):
    write(tmp_path / "real", "old")
    (tmp_path / "real").chmod(0o640)
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", "new")
    assert (tmp_path / "real").read_text() == "new"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o640


def test_the_leftover_of_a_killed_write_is_removed_but_not_a_write_under_way(tmp_path):
    with atomic_write(tmp_path / "a") as under_way:
        leftover = under_way.with_name(under_way.name.replace(".a.", ".a.0"))
        subprocess.run([sys.executable, "-c", f"open({str(leftover)!r}, 'w')"], check=True)
        write(tmp_path / "a", "first")
        assert not leftover.exists()
        under_way.write_text("second")
    assert (tmp_path / "a").read_text() == "second"


def test_a_place_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write .*file/a.h5"):
        check_writable(tmp_path / "file" / "a.h5")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        check_writable(tmp_path)
