import os
import shutil
from pathlib import Path

import pytest
import torch

from kerastorch import Every
from kerastorch.callbacks import LambdaCallback, ModelCheckpoint
from tests.engine.test_steps import by_steps, scores
from tests.support.jobs import AtBatch, X, Y, build, job, outcome


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def best(path, **options):
    return ModelCheckpoint(path, "val_score", 0, True, True, "min", **options)


def test_whatever_ranks_in_the_best_n_is_kept(tmp_path):
    saver = best(tmp_path / "{step}.pt", keep=3)
    by_steps(build(), scores(5, 1, 9, float("nan"), 3, 7), saver)
    assert names(tmp_path) == ["10.pt", "2.pt", "4.pt"]
    assert [path.stem for path in saver.kept_paths] == ["4", "10", "2"]
    assert (saver.best, saver.best_path) == (1, tmp_path / "4.pt")


def test_a_runner_up_does_not_replace_a_better_file_of_its_name(tmp_path):
    saver = ModelCheckpoint(tmp_path / "{epoch}.h5", "val_score", 0, True, True, "min", keep=2)
    notes = []
    reader = AtBatch([6], lambda self: notes.append(self.fit_state.read_note(tmp_path / "1.h5")))
    by_steps(build(), scores(1, 2, 3), saver, reader, max_steps=6)
    assert notes[0]["best"] == 1


def test_only_its_own_files_are_deleted(tmp_path):
    (tmp_path / "0.pt").write_text("from another run")
    replace = AtBatch([3], lambda self: (tmp_path / "2.pt").write_text("mine"))
    saver = ModelCheckpoint(
        tmp_path / "{step}.pt", "", 0, False, True, "auto", Every(steps=2), keep=1
    )
    build().fit(X, Y, 4, 1, 0, [saver, replace], max_steps=8)
    assert names(tmp_path) == ["0.pt", "2.pt", "8.pt"]


def test_a_write_that_fails_deletes_nothing(tmp_path):
    (tmp_path / "3.pt").mkdir()
    saver = ModelCheckpoint(tmp_path / "{epoch}.pt", save_weights_only=True, keep=2)
    with pytest.raises(IsADirectoryError):
        build().fit(X, Y, 28, 3, 0, [saver])
    assert names(tmp_path) == ["1.pt", "2.pt", "3.pt"]


@pytest.mark.cpu_only
def test_death_at_any_change_to_the_disk_leaves_the_promised_files(tmp_path, monkeypatch):
    def noting(change):
        def changed(path, *rest, **options):
            change(path, *rest, **options)
            if not Path(rest[0] if rest else path).name.startswith("."):  # Not a temporary file.
                moments.append(shutil.copytree(first, tmp_path / str(len(moments))))

        return changed

    moments, first, here = [], tmp_path / "first", Path()
    first.mkdir()
    monkeypatch.chdir(first)
    with monkeypatch.context() as patch:
        for owner, name in ((os, "replace"), (Path, "unlink")):
            patch.setattr(owner, name, noting(getattr(owner, name)))
        model, _ = job(here)
    unbroken = outcome(here, model)
    for kind in ("best", "last"):
        counts = [len([torch.load(f) for f in one.glob(f"{kind}/[0-9]*.pt")]) for one in moments]
        assert (min(counts[counts.index(2) :]), max(counts), counts[-1]) == (2, 3, 2)
    assert len(moments) > 25
    # Here the copy of the best file is newer than the backup.
    torn = [one for one in moments if len(list(one.glob("backup/*best*"))) > 1]
    assert torn
    for moment in dict.fromkeys([*torn[:2], *moments[5::10]]):
        monkeypatch.chdir(moment)
        assert outcome(here, job(here)[0]) == unbroken, moment.name


def test_keep_needs_a_field():
    with pytest.raises(ValueError, match="has no field"):
        ModelCheckpoint("model.h5", keep=2)


def test_save_freq_counts_the_callbacks_own_batches(tmp_path):
    model = build()
    model.fit(X, Y, 4, 1, 0)
    model.fit(
        X, Y, 4, 1, 0, [ModelCheckpoint(tmp_path / "{batch}.pt", "", 0, False, True, "auto", 4)]
    )
    assert names(tmp_path) == ["4.pt"]


def test_a_key_with_a_dot_can_name_a_file(tmp_path):
    adder = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update({"mAP@0.5": 0.25}))
    saver = ModelCheckpoint(tmp_path / "{mAP@0.5:.2f}.pt", save_weights_only=True)
    build().fit(X, Y, 28, 1, 0, [adder, saver])
    assert names(tmp_path) == ["0.25.pt"]


def test_trainable_only_leaves_frozen_weights_out(tmp_path):
    model = build()
    model.freeze("0", "1")
    model.fit(X, Y, 28, 1, 0, [ModelCheckpoint(tmp_path / "head.pt", trainable_only=True)])
    assert {"3.weight", "0.weight"} & set(torch.load(tmp_path / "head.pt")) == {"3.weight"}
