import json
import random

import pytest
from torch.utils.data import Dataset

from kerastorch import Every
from kerastorch.callbacks import (
    BackupAndRestore,
    LambdaCallback,
    Logger,
    MLflow,
    TensorBoard,
    Timing,
    WandB,
    _stopwatch,
)
from tests.long_runs.jobs import AtBatch, X, Y, build, weights
from tests.long_runs.test_steps import by_steps


class Recorder(Logger):
    def __init__(self, fails=(), **options):
        super().__init__(**options)
        self.fails, self.calls, self.values = fails, [], {}

    def open(self, run_id):
        self.calls.append(run_id)
        return "first"

    def log_settings(self, settings):
        self.calls.append(settings["loss"])

    def log_values(self, values, step):
        random.random()
        if step in self.fails:
            raise ConnectionError("gone")
        assert not self.values.get(step, {}).keys() & values.keys()
        self.values.setdefault(step, {}).update(values)

    def close(self, status):
        self.calls.append(status)


def pause_at(batch):
    return AtBatch([batch], lambda self: self.fit_state.pause())


def test_a_logger_gets_settings_once_and_each_value_at_its_step(tmp_path):
    first, second = Recorder(log_freq=5), Recorder(log_freq=5)
    by_steps(build(), first, BackupAndRestore(tmp_path), pause_at(5), every=4)
    history = by_steps(build(), second, BackupAndRestore(tmp_path), every=4)
    assert first.calls + second.calls == [None, "cross_entropy", "paused", "first", "finished"]
    values = first.values | second.values
    assert list(values) == [4, 5, 7, 8, 10, 12]
    validated = {step: one["val_loss"] for step, one in values.items() if "val_loss" in one}
    assert validated == {row["step"]: row["val_loss"] for row in history.validations}
    assert values[7]["loss"] == history.history["loss"][0]
    assert min(values[10]["batch_loss"], values[10]["gradient_norm"]) > 0


def test_a_tracker_that_fails_costs_one_warning_and_draws_nothing():
    plain = build()
    by_steps(plain)
    drawn, logger, model = random.random(), Recorder(fails=(2, 4)), build()
    with pytest.warns(UserWarning, match="ConnectionError: gone") as caught:
        by_steps(model, logger)
    assert (len(caught), min(logger.values)) == (1, 6)
    assert (weights(model), random.random()) == (weights(plain), drawn)


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_DISABLE_TELEMETRY", "DO_NOT_TRACK", "MLFLOW_ALLOW_FILE_STORE"):
            patch.setenv(name, "true")
        patch.setenv(
            "MLFLOW_TRACKING_URI", tmp_path_factory.mktemp("mlflow").joinpath("runs").as_uri()
        )
        yield pytest.importorskip("mlflow")


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
class TestMLflow:
    def test_a_paused_and_a_crashed_run_go_on_in_one_run(self, mlflow, tmp_path):
        def run(*more):
            logger = MLflow("resumed", run_name="a", log_freq=1, settings={"mAP@0.5": 1})
            return by_steps(build(), logger, BackupAndRestore(tmp_path), *more, every=4)

        def status():
            (found,) = client.search_runs([client.get_experiment_by_name("resumed").experiment_id])
            return found, found.info.status

        client = mlflow.MlflowClient()
        run(pause_at(3))
        assert status()[1] == "SCHEDULED"
        with pytest.raises(ZeroDivisionError):
            run(AtBatch([6], lambda self: 1 / 0))
        assert status()[1] == "FAILED"
        history, (found, last) = run(), status()
        assert (last, found.info.run_name) == ("FINISHED", "a")
        assert {
            "optimizer": "Adam",
            "max_steps": "12",
            "mAP_0.5": "1",
        }.items() <= found.data.params.items()
        loss, val = (client.get_metric_history(found.info.run_id, k) for k in ("loss", "val_loss"))
        assert sorted(one.step for one in loss) == list(range(1, 13))
        assert {m.step: m.value for m in val} == {
            r["step"]: r["val_loss"] for r in history.validations
        }

    def test_the_active_run_is_joined_and_left_open(self, mlflow):
        with mlflow.start_run() as active:
            mlflow.log_param("loss", "mine")
            history = build().fit(X, Y, verbose=0, callbacks=[MLflow()])
            found = mlflow.get_run(active.info.run_id)
        assert (found.info.status, found.data.params["loss"]) == ("RUNNING", "mine")
        assert found.data.metrics["loss"] == history.history["loss"][0]

    def test_a_run_that_is_deleted_under_it_costs_one_warning(self, mlflow):
        logger, model = MLflow(log_freq=1), build()
        delete = AtBatch([3], lambda self: mlflow.MlflowClient().delete_run(logger.run_id))
        with pytest.warns(UserWarning, match="MLflow failed with MlflowException") as caught:
            by_steps(model, logger, delete)
        by_steps(plain := build())
        assert sum("MLflow failed" in str(one.message) for one in caught) == 1
        assert weights(model) == weights(plain)

    def test_a_run_of_its_own_is_in_the_chosen_experiment(self, mlflow):
        chosen, logger = mlflow.set_experiment("chosen"), MLflow()
        build().fit(X, Y, verbose=0, callbacks=[logger])
        assert mlflow.get_run(logger.run_id).info.experiment_id == chosen.experiment_id


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_wandb_holds_the_settings_and_the_values_of_a_resumed_run(tmp_path, monkeypatch, capfd):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb, leet = pytest.importorskip("wandb"), pytest.importorskip("wandb.cli.leet")

    def ask(*command):
        """Read a file with W&B's own local viewer, which sends nothing in offline mode."""
        capfd.readouterr()
        with pytest.raises(SystemExit, match="0"):
            leet.leet(list(map(str, command)))
        return json.loads(capfd.readouterr().out)

    try:
        for name, more in (("first", [pause_at(5)]), ("second", [])):
            quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True)
            logger = WandB("tests", dir=str(tmp_path / name))
            wandb.setup(quiet)
            history = by_steps(
                build(), logger, BackupAndRestore(tmp_path / "backup"), *more, every=4
            )
        files = sorted(tmp_path.glob("*/wandb/offline-run-*/*.wandb"))
        first, second = (ask("summary", path) for path in files)
        found = [ask("history", path, "--keys", "val_loss") for path in files]
    finally:
        wandb.teardown()
    assert (first["run_id"], first["config"]["max_steps"]) == (second["run_id"], 12)
    assert [one["axes"] for one in found] == [{"val_loss": "fit/step"}] * 2
    logged = {row["fit/step"]: row["val_loss"] for one in found for row in one["rows"]}
    assert logged == {row["step"]: row["val_loss"] for row in history.validations}


@pytest.mark.parametrize("slow", ["data", "step", "validation", "callback"])
def test_timing_names_what_took_the_time(monkeypatch, capsys, slow):
    class Clock:
        now = 0

        def perf_counter(self):
            return self.now

        def spend(self, use):
            self.now += 100 if use == slow else 0

    class Rows(Dataset):
        def __init__(self, use):
            self.use = use

        def __len__(self):
            return 8

        def __getitem__(self, index):
            clock.spend(self.use)
            return X[index], Y[index]

    clock, model, timing = Clock(), build(), Timing()
    monkeypatch.setattr(_stopwatch, "time", clock)
    model.module.register_forward_hook(lambda net, *_: clock.spend(net.training and "step"))
    hook = LambdaCallback(on_train_batch_end=lambda *_: clock.spend("callback"))
    history = model.fit(
        Rows("data"), None, 4, 2, 0, [hook, timing], validation_data=Rows("validation")
    )
    each = 800 if slow in ("data", "validation") else 200
    for use in timing.totals:
        assert history.history[f"{use}_seconds"] == [each * (use == slow)] * 2
    assert timing.bottleneck == slow
    assert ("num_workers" in capsys.readouterr().out) == (slow == "data")


@pytest.mark.cpu_only
def test_tensorboard_follows_the_steps(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = TensorBoard(tmp_path, Every(steps=6), update_freq=Every(steps=4))
    history = by_steps(build(), board, every=6)
    train, val = (
        EventAccumulator(str(tmp_path / run), {"histograms": 0}).Reload()
        for run in ("train", "validation")
    )
    assert [one.step for one in train.Scalars("step_loss")] == [4, 6, 8, 12]
    assert [one.step for one in train.Histograms(train.Tags()["histograms"][0])] == [6, 12]
    expected = {row["step"]: row["val_loss"] for row in history.validations}
    assert {one.step: one.value for one in val.Scalars("step_loss")} == pytest.approx(expected)


@pytest.mark.cpu_only
def test_tensorboard_hands_a_url_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build().fit(X, Y, verbose=0, callbacks=[TensorBoard("memory://bucket/run")])
    assert pytest.importorskip("fsspec").filesystem("memory").ls("/bucket/run/train")
    assert not list(tmp_path.iterdir())
