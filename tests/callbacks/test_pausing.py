import json
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import kerastorch as kt
from kerastorch import Every
from kerastorch.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    ReduceLROnPlateau,
    TerminateOnNaN,
    TimeLimit,
)
from tests.fast.compiled.compiling import Compilations, Net
from tests.support.jobs import AtBatch, X, Y, build, endless, job, outcome, weights


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return outcome(folder, job(folder)[0])


def test_a_run_with_time_for_one_step_a_job_ends_as_an_unbroken_one(tmp_path, unbroken):
    ends, jobs = [], 0
    watcher = LambdaCallback(on_train_end=ends.append)
    while (result := job(tmp_path, TimeLimit(seconds=1e-6), watcher))[1].paused:
        assert not ends
        jobs += 1
    assert (jobs, len(ends)) == (9, 1)
    assert outcome(tmp_path, result[0]) == unbroken
    assert not list(tmp_path.glob("backup/*"))


def test_a_pause_in_the_middle_of_a_window_waits_for_its_end(tmp_path, unbroken):
    pauser = AtBatch([3], lambda self: self.fit_state.pause())
    model, history = job(tmp_path, pauser)
    assert (history.paused, history.epoch, len(history.validations)) == (True, [], 1)
    assert outcome(tmp_path, job(tmp_path, pauser)[0]) == unbroken
    assert model.history.paused


def test_a_backup_by_batches_from_before_a_due_validation_does_not_lose_it(tmp_path, unbroken):
    with pytest.raises(ZeroDivisionError):
        job(tmp_path, AtBatch([5], lambda self: 1 / 0), save_freq=4)
    assert outcome(tmp_path, job(tmp_path, save_freq=4)[0]) == unbroken


def test_a_paused_run_can_be_given_more_steps_but_not_fewer_than_it_has_done(tmp_path):
    def run(max_steps, *more):
        model = build()
        model.fit(X, Y, 4, 1, 0, [BackupAndRestore(tmp_path), *more], max_steps=max_steps)
        return weights(model)

    expected = run(12)
    run(10, AtBatch([9], lambda self: self.fit_state.pause()))
    with pytest.raises(ValueError, match="past max_steps=8"):
        run(8)
    assert run(12) == expected


@pytest.mark.cpu_only
def test_a_compiled_step_pauses_and_validates_at_the_same_steps(tmp_path, monkeypatch):
    def run(*hooks, **options):
        kt.set_random_seed(0)
        model = kt.Model(Net(), "cpu")
        model.compile("adam", "cross_entropy", jit_compile=True)
        history = model.fit(X, Y, 4, 1, 0, list(hooks), max_steps=12, **options)
        return history.paused, weights(model), [row["step"] for row in history.validations]

    compilations, backup = Compilations(monkeypatch), BackupAndRestore(tmp_path)
    watched = {"validation_data": (X, Y), "validation_freq": Every(steps=5)}
    pauser = LambdaCallback(on_validation_result=lambda logs: pauser.fit_state.pause())
    assert run(backup, pauser, **watched)[::2] == (True, [5])
    assert run(backup, **watched) == (False, run()[1], [5, 10, 12])
    assert compilations.runs > 12


def test_a_time_limit_that_is_not_reached_does_nothing(tmp_path):
    hooks = [TimeLimit(hours=1), BackupAndRestore(tmp_path, Every(minutes=60))]
    history = build().fit(X, Y, 4, 2, 0, hooks)
    assert (history.paused, history.epoch) == (False, [0, 1])


def test_pausing_needs_a_backup():
    with pytest.raises(ValueError, match="BackupAndRestore"):
        build().fit(X, Y, verbose=0, callbacks=[TimeLimit(hours=1)])
    with pytest.raises(RuntimeError, match="BackupAndRestore"):
        build().fit(X, Y, verbose=0, callbacks=[AtBatch([1], lambda self: self.fit_state.pause())])


def test_the_users_sigterm_handler_runs_after_the_backup_and_is_put_back(tmp_path):
    def batches():
        for index in range(9):
            if index == 2:
                signal.raise_signal(signal.SIGTERM)
            given.append(index)
            yield X, Y

    def handler(*_):
        seen.append(len(list(tmp_path.glob("*.h5"))))

    given, seen, before = [], [], signal.signal(signal.SIGTERM, handler)
    try:
        history = build(2).fit(batches(), verbose=0, callbacks=[BackupAndRestore(tmp_path)])
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (history.paused, seen, given) == (True, [1], [0, 1, 2, 3])


@pytest.mark.cpu_only
def test_a_fit_in_another_thread_leaves_signals_alone(tmp_path):
    model = build()
    thread = threading.Thread(target=model.fit, args=(X, Y, 4, 1, 0, [BackupAndRestore(tmp_path)]))
    thread.start()
    thread.join()
    assert model.history.epoch == [0]


@pytest.fixture(scope="module")
def submitted(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("forks, to import torch only once")
    folder, root = tmp_path_factory.mktemp("signals"), Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.callbacks.signalled", str(folder)]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("way", "codes"),
    [
        ("sigterm", [[-15], [-15], [0]]),
        ("sigkill", [[-9], [-9], [0]]),
        ("group", [[-15], [-15], [0]]),
        ("one of two workers", [[0, -15], [0, -15], [0, 0]]),
    ],
)
def test_a_signalled_run_ends_as_an_unbroken_one(submitted, way, codes):
    report = submitted[way]
    assert report["codes"] == codes
    assert report["outcome"] == report["unbroken"]
    assert report["fewest files"] >= 2
    assert (report["batches taken again"] > 0) == (way == "sigkill")


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("case", ["by steps", "by minutes, on a stream"])
def test_on_two_workers_validating_and_saving_change_no_weight(submitted, case):
    (watched, validated), (plain, _) = submitted["two workers"][case]
    assert validated[0] < validated[-1] == 9
    assert watched == plain


@pytest.mark.slow
@pytest.mark.cpu_only
def test_only_worker_0_logs(submitted):
    assert submitted["logged"] == [f"0 {step}" for step in (2, 3, 4, 6, 8, 9)]


@pytest.mark.cpu_only
def test_the_example_is_submitted_until_it_is_done_and_then_trains_no_more(
    tmp_path, monkeypatch, capsys
):
    def submit(seconds):
        monkeypatch.setattr(sys, "argv", ["long_run.py", "--quick", "--seconds", str(seconds)])
        result = runpy.run_path(str(Path(__file__).parents[2] / "examples/long_run.py"))
        return result["history"].paused, weights(result["model"]), sorted(Path("run").glob("*.h5"))

    monkeypatch.chdir(tmp_path)
    expected = submit(999)
    shutil.rmtree("run")
    assert [submit(1e-6)[0] for _ in range(3)] == [True] * 3
    assert submit(999) == expected
    capsys.readouterr()
    assert submit(1e-6) == expected
    assert "loss: " not in capsys.readouterr().out


@pytest.mark.parametrize("freq", [1, Every(steps=2)])
def test_a_resumed_run_validates_on_the_next_batches_of_a_generator(tmp_path, freq):
    def run(*hooks):
        held_out = ((X[row : row + 2], Y[row : row + 2]) for row in range(27))
        options = {"validation_data": held_out, "validation_steps": 2, "validation_freq": freq}
        return build().fit(X, Y, 14, 3, 0, list(hooks), **options)

    while (history := run(BackupAndRestore(tmp_path), TimeLimit(seconds=1e-6))).paused:
        pass
    assert history.validations == run().validations


def test_a_run_that_is_all_one_epoch_is_backed_up_by_default(tmp_path, monkeypatch):
    def run(*hooks):
        model = build()
        model.fit(endless(), max_steps=6, verbose=0, callbacks=[BackupAndRestore(tmp_path), *hooks])
        return weights(model)

    monkeypatch.setattr("kerastorch.callbacks._backup._IN_LONG_EPOCHS", Every(minutes=1e-12))
    with pytest.raises(ZeroDivisionError):
        run(AtBatch([5], lambda self: 1 / 0))
    assert run(AtBatch([1, 4], lambda self: 1 / 0)) == run()


def test_a_second_stage_does_not_begin_from_a_paused_first(tmp_path):
    def script(folder, *hooks, goes_on=False):
        model = build()
        for stage in "ab":
            backup = BackupAndRestore(tmp_path / folder / stage, delete_checkpoint=False)
            model.fit(X, Y, 14, 1, 0, [backup, *hooks])
            model.history.paused &= not goes_on
        return weights(model)

    with pytest.raises(RuntimeError, match="last fit was paused"):
        script("cut", TimeLimit(seconds=1e-6))
    assert script("cut") == script("unbroken")
    script("on purpose", TimeLimit(seconds=1e-6), goes_on=True)
    assert list(tmp_path.glob("on purpose/b/*.h5"))


@pytest.mark.parametrize("kind", [EarlyStopping, ReduceLROnPlateau, ModelCheckpoint])
def test_a_best_score_is_resumed_only_for_its_own_key(tmp_path, kind):
    def resumed(folder, before, now):
        scores = {"a_loss": [1, 5], "b_loss": [2, 6], "c_loss": [8, 7]}
        scorer = LambdaCallback(
            on_epoch_end=lambda epoch, logs: logs.update({k: v[epoch] for k, v in scores.items()})
        )
        for epochs, keys in enumerate((before, now), 1):
            hooks = [
                kind(tmp_path / folder / f"{key}{{step}}.h5", f"{key}_loss", save_best_only=True)
                if kind is ModelCheckpoint
                else kind(f"{key}_loss")
                for key in keys
            ]
            backup = BackupAndRestore(tmp_path / folder, delete_checkpoint=False)
            build().fit(X, Y, 28, epochs, 0, [scorer, *hooks, backup])
        return [one.best for one in hooks]

    assert resumed("replaced", "a", "c") == [7]
    assert resumed("moved", "ab", "cb") == [7, 2]
    assert resumed("swapped", "ab", "ba") == [2, 1]


def test_raising_at_nan_leaves_the_backup_from_before_it(tmp_path):
    good = build()
    good.fit([(X, Y)] * 2, verbose=0)
    hooks = [BackupAndRestore(tmp_path, Every(steps=1)), TerminateOnNaN(raise_error=True)]
    model = build()
    with pytest.raises(RuntimeError, match="NaN"):
        model.fit(
            [(X, Y), (X, Y), (X * 1e38 * 1e38, Y)], verbose=0, callbacks=hooks, check_finite=False
        )
    assert weights(kt.Model.load(tmp_path / "kerastorch-backup.h5")) == weights(good)
