"""CSV and event files, on a disk and at a URL: each row once, at a cost that does not grow."""

import csv
import io
import json
import pickle

import fsspec
import pytest
from sklearn.model_selection import cross_val_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kerastorch import Every
from kerastorch._base.urls import Url
from kerastorch.callbacks import BackupAndRestore, CSVLogger, LambdaCallback, TensorBoard
from kerastorch.exceptions import TrackerWarning
from kerastorch.sklearn import TorchClassifier
from tests.engine.test_steps import by_steps
from tests.support.jobs import AtBatch, X, Y, build


@pytest.fixture(params=["disk", "memory_url"])
def folder(request, tmp_path):
    return f"{tmp_path}/logs" if request.param == "disk" else request.getfixturevalue(request.param)


def text(path):
    with fsspec.open(str(path), "rt", newline="") as file:
        return file.read()


def rows(path):
    return list(csv.DictReader(io.StringIO(text(path), newline="")))


def column(path, name="epoch"):
    return [int(row[name]) for row in rows(path)]


def events(folder, tag, run="train"):
    found = EventAccumulator(f"{folder}/{run}", {"scalars": 0}).Reload().Scalars(tag)
    return [(event.step, event.value) for event in found]


def fit(*callbacks, epochs=4, model=None, **options):
    options = {"validation_data": (X, Y), **options}
    return (model or build()).fit(X, Y, 14, epochs, 0, list(callbacks), **options)


def crash(run, logger, backup, batch, killed):
    """A killed process does not get to close its logs."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        if killed:
            patch.setattr("kerastorch.callbacks._file_logger.Spool.close", _drop_spool)
        run(logger, backup, AtBatch([batch], lambda _: 1 / 0))


def _drop_spool(spool, upload):
    fsspec.filesystem("file").rm(str(spool.folder), recursive=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("crashes", [[3], [9], [6, 7, 11]])
def test_a_csv_that_was_cut_equals_the_unbroken_one(folder, tmp_path, crashes, killed):
    def run(*callbacks):
        by_steps(build(), *callbacks, every=3)

    for name, cuts in (("whole", []), ("cut", crashes)):
        path, backup = f"{folder}/{name}.csv", BackupAndRestore(tmp_path / name, Every(steps=4))
        fit(CSVLogger(path), epochs=1)
        for batch in cuts:
            crash(run, CSVLogger(path, append=True, log_freq=1), backup, batch, killed)
        run(CSVLogger(path, append=True, log_freq=1), backup)
    assert text(f"{folder}/cut.csv") == text(f"{folder}/whole.csv")
    assert [row["step"] for row in rows(f"{folder}/cut.csv")] == ["NA", *map(str, range(1, 13))]
    system, root = fsspec.url_to_fs(folder)
    assert len(system.find(root)) == 2
    assert not list(tmp_path.glob("cut/*"))


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("crashes", [[3], [10], [6, 8, 15]])
def test_events_that_were_cut_equal_the_unbroken_ones(folder, tmp_path, crashes, killed):
    def run(*callbacks):
        fit(*callbacks, epochs=8, validation_freq=Every(steps=3))

    def board(name):
        return TensorBoard(f"{folder}/{name}", update_freq=Every(steps=1))

    backup = BackupAndRestore(tmp_path / "backup", Every(steps=5))
    for batch in crashes:
        crash(run, board("cut"), backup, batch, killed)
    run(board("cut"), backup)
    run(board("whole"))
    for found in (("epoch_loss",), ("step_loss",), ("step_loss", "validation")):
        assert events(f"{folder}/cut", *found) == events(f"{folder}/whole", *found)
    assert [step for step, _ in events(f"{folder}/cut", "epoch_loss")] == list(range(8))


@pytest.mark.cpu_only
def test_logs_resume_on_an_s3_server(s3_url, tmp_path):
    def loggers():
        return CSVLogger(f"{s3_url}/log.csv", log_freq=1), TensorBoard(s3_url, update_freq=1)

    backup = BackupAndRestore(tmp_path / "backup", Every(steps=3))
    crash(lambda both, *more: fit(*both, *more), loggers(), backup, 8, killed=True)
    fit(*loggers(), backup).plot(f"{s3_url}/history.png")
    fsspec.filesystem("s3").invalidate_cache()
    fsspec.filesystem("s3").get(s3_url, str(tmp_path / "got"), recursive=True)
    assert column(tmp_path / "got/log.csv", "step") == list(range(1, 9))
    assert [step for step, _ in events(tmp_path / "got", "batch_loss")] == list(range(1, 9))
    assert (tmp_path / "got/history.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.parametrize("lines", [0, 2])
def test_a_csv_that_has_lost_rows_gets_its_epochs_back_from_the_backup(tmp_path, lines):
    path, backup = tmp_path / "log.csv", BackupAndRestore(tmp_path / "backup")
    crash(fit, CSVLogger(path, append=True), backup, 7, killed=False)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    fit(CSVLogger(path, append=True), backup)
    fit(CSVLogger(tmp_path / "whole.csv"))
    assert text(path) == text(tmp_path / "whole.csv")


def test_a_subclass_that_keeps_the_end_to_itself_loses_no_finished_run(tmp_path):
    class Quiet(CSVLogger):
        def on_epoch_begin(self, epoch, logs=None):
            pass

        def on_train_end(self, logs=None):
            pass

    for _ in range(2):
        fit(Quiet(tmp_path / "log.csv", append=True), BackupAndRestore(tmp_path), epochs=2)
    assert column(tmp_path / "log.csv") == [0, 1, 0, 1]


def test_a_finished_stage_that_is_run_again_leaves_the_next_stages_rows(folder, tmp_path):
    path = f"{folder}/log.csv"
    for _ in range(2):
        first, second = (BackupAndRestore(tmp_path / n, delete_checkpoint=False) for n in "ab")
        fit(CSVLogger(path, log_freq=1), first, epochs=2, model=(model := build()))
        fit(CSVLogger(path, log_freq=1), second, model=model, initial_epoch=2)
        assert column(path, "step") == list(range(1, 9))


def test_a_later_fit_keeps_the_epochs_before_its_own_and_its_steps_go_on(folder):
    model, path = build(), f"{folder}/log.csv"
    fit(CSVLogger(path, log_freq=1), model=model)
    fit(CSVLogger(path, log_freq=1), model=model, epochs=5, initial_epoch=3)
    assert column(path) == [epoch for epoch in range(5) for _ in range(2)]
    assert column(path, "step") == list(range(1, 11))
    fit(CSVLogger(path), epochs=1)
    assert column(path) == [0]


def test_tensorboards_steps_go_on_in_a_second_fit(folder):
    model = build()
    for first in (0, 2):
        board = TensorBoard(folder, update_freq=Every(steps=1))
        fit(board, model=model, epochs=first + 2, initial_epoch=first)
    assert sorted(step for step, _ in events(folder, "step_loss")) == list(range(1, 9))


@pytest.mark.cpu_only
def test_the_folds_of_a_search_lose_no_rows(tmp_path, memory_url):
    def search(path):
        estimator = TorchClassifier(callbacks=[CSVLogger(path)], epochs=2)
        cross_val_score(estimator, X.numpy(), Y.numpy(), cv=3, error_score="raise")
        return estimator

    estimator = search(tmp_path / "log.csv")
    assert column(tmp_path / "log.csv") == [0, 1] * 3
    estimator.fit(X.numpy(), Y.numpy())
    assert column(tmp_path / "log.csv") == [0, 1]
    search(f"{memory_url}/{{fit}}.csv")
    with pytest.raises(ValueError, match=r"\{fit\}"):
        search(f"{memory_url}/log.csv")


def test_the_csv_is_not_written_anew_and_its_state_does_not_grow(tmp_path):
    logger, seen = CSVLogger(tmp_path / "log.csv", log_freq=1), []

    def look(_):
        seen.append((logger.filename.stat().st_ino, len(json.dumps(logger.state_dict()))))

    by_steps(build(), logger, AtBatch(range(10, 99), look), every=4, max_steps=70)
    assert len({inode for inode, _ in seen}) == 1
    assert max(size for _, size in seen) < 600


def test_the_bytes_sent_to_a_url_grow_with_the_steps_and_no_faster(
    memory_url, tmp_path, monkeypatch
):
    def upload(url, local, real=Url.upload):
        sent[-1] += local.stat().st_size
        real(url, local)

    monkeypatch.setattr(Url, "upload", upload)
    monkeypatch.setattr("kerastorch.callbacks._file_logger._LEAST_SECONDS", 1e9)
    sent = []
    for steps in (10, 100):
        sent.append(0)
        path, backup = f"{memory_url}/{steps}", BackupAndRestore(tmp_path, Every(steps=5))
        loggers = CSVLogger(f"{path}.csv", log_freq=1), TensorBoard(path, update_freq=1)
        build().fit(X, Y, 4, 1, 0, [*loggers, backup], max_steps=steps)
    assert sent[1] < 12 * sent[0]


def test_a_bucket_that_is_down_for_a_while_costs_a_warning_and_no_row(memory_url, monkeypatch):
    def refuse(*_):
        raise ConnectionError("down")

    down = LambdaCallback(
        on_train_batch_end=lambda *_: monkeypatch.setattr(Url, "upload", refuse),
        on_train_end=lambda _: monkeypatch.undo(),
    )
    with pytest.warns(TrackerWarning, match="did not reach"):
        fit(CSVLogger(f"{memory_url}/log.csv"), TensorBoard(memory_url), down)
    assert column(f"{memory_url}/log.csv") == [0, 1, 2, 3]
    assert len(events(memory_url, "epoch_loss")) == 4


def test_a_local_write_that_fails_in_mid_run_raises(tmp_path):
    def block(_):
        (tmp_path / "log.csv").unlink()
        (tmp_path / "log.csv").mkdir()

    with pytest.raises(OSError, match="log.csv"):
        fit(CSVLogger(tmp_path / "log.csv"), AtBatch([3], block))


def test_a_profile_reaches_a_url(memory_url):
    fit(TensorBoard(memory_url, profile_batch=2), epochs=1)
    (trace,) = fsspec.filesystem("memory").glob(f"{memory_url}/train/*.pt.trace.json")
    assert json.loads(text(f"memory://{trace}"))["traceEvents"]


def test_awkward_names_and_texts_stay_what_they_are(tmp_path):
    extra = {"step": 0.5, "epoch": 7.0, "=1+1": -1.5, "gain_$_per_$": 2.0, "note": "@SUM(A1)"}
    add = LambdaCallback(on_validation_result=lambda logs: logs.update(extra))
    for append in (False, True):
        history = by_steps(build(), add, CSVLogger(tmp_path / "log.csv", append=append), every=6)
    found = [row for row in rows(tmp_path / "log.csv") if row["val_loss"] != "NA"]
    assert [(row["epoch"], row["step"]) for row in found] == [("0", "6"), ("1", "12")] * 2
    cells = {"logged_step": "0.5", "logged_epoch": "7.0", "'=1+1": "-1.5", "note": "'@SUM(A1)"}
    assert all(cells.items() <= row.items() for row in found)
    assert [(row["step"], row["logged_step"]) for row in history.validations] == [
        (6, 0.5),
        (12, 0.5),
    ]
    titles = [axes.get_title() for axes in history.plot(tmp_path / "plot.png").axes]
    assert "gain_$_per_$" in titles


def test_a_logger_that_is_pickled_during_a_fit_serves_another(folder):
    loggers, copies = [CSVLogger(f"{folder}/log.csv"), TensorBoard(folder)], []
    fit(*loggers, AtBatch([3], lambda _: copies.extend(pickle.loads(pickle.dumps(loggers)))))
    fit(*copies, epochs=2)
    assert column(f"{folder}/log.csv") == [0, 1]


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_a_resume_keeps_the_rows_that_another_run_has_appended(folder, tmp_path, batch):
    path = f"{folder}/log.csv"
    script = [CSVLogger(path, append=True), BackupAndRestore(tmp_path / "b", Every(epochs=2))]
    crash(fit, *script, batch, killed=False)
    fit(CSVLogger(path, append=True), epochs=3, validation_data=None)
    fit(*script)
    epochs = [(row["val_loss"] != "NA", int(row["epoch"])) for row in rows(path)]
    assert [epoch for is_ours, epoch in epochs if is_ours] == [0, 1, 2, 3]
    assert [epoch for is_ours, epoch in epochs if not is_ours] == [0, 1, 2]


@pytest.mark.parametrize("crashes", [[2], [7], [7, 7], [4, 7]])
@pytest.mark.parametrize("first_epoch", [0, 10])
def test_another_runs_rows_stay_whatever_their_epochs(folder, tmp_path, crashes, first_epoch):
    """At batch 2 there is a backup but no row yet, and from epoch 10 nothing starts again."""
    path = f"{folder}/log.csv"
    script = [CSVLogger(path, append=True), BackupAndRestore(tmp_path / "b", save_freq=1)]
    for batch in crashes:
        crash(fit, *script, batch, killed=False)
        other = {"initial_epoch": first_epoch, "epochs": first_epoch + 2, "validation_data": None}
        fit(CSVLogger(path, append=True), **other)
    fit(*script)
    epochs = [(row["val_loss"] != "NA", int(row["epoch"])) for row in rows(path)]
    assert [epoch for is_ours, epoch in epochs if is_ours] == [0, 1, 2, 3]
    others = [first_epoch, first_epoch + 1] * len(crashes)
    assert [epoch for is_ours, epoch in epochs if not is_ours] == others
    assert not list((tmp_path / "b").glob("*"))
