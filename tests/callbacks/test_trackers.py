import json
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from torch.utils.data import DataLoader, Dataset, TensorDataset

import kerastorch as kt
from kerastorch import Every
from kerastorch.callbacks import (
    BackupAndRestore,
    CSVLogger,
    EarlyStopping,
    LambdaCallback,
    Logger,
    MLflow,
    TensorBoard,
    Timing,
    WandB,
    _stopwatch,
)
from kerastorch.exceptions import TrackerWarning
from kerastorch.optimizers.schedules import CosineDecay
from kerastorch.sklearn import TorchClassifier
from tests.engine.test_steps import by_steps, scores
from tests.support.jobs import AtBatch, X, Y, build, weights
from tests.support.stacking import always_together


class Recorder(Logger):
    def __init__(self, fails=(), **options):
        super().__init__(**options)
        self.fails, self.calls, self.values = fails, [], {}

    def open(self, run_id):
        self.calls.append(run_id)
        return "first"

    def log_settings(self, settings):
        self.calls.append(settings.get("loss", settings))
        self.logged = settings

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


def test_the_settings_are_the_values_in_force():
    def logged(data, optimizer, **options):
        model, logger = kt.Model(torch.nn.Linear(4, 3)), Recorder()
        model.compile(optimizer, "cross_entropy", **options)
        model.fit(*data, epochs=np.int64(2), verbose=0, callbacks=[logger])
        return logger.logged

    decaying = kt.optimizers.Adam(CosineDecay(0.05, 100))
    found = logged((X, Y, 7), decaying, gradient_accumulation_steps=np.int64(2))
    expected = {"learning_rate": 0.05, "batch_size": 7, "gradient_accumulation_steps": 2}
    assert (expected | {"epochs": 2}).items() <= found.items()
    assert found["scheduler_options"]["decay_steps"] == 100
    warming = {"scheduler": kt.schedules.WarmupCosine(5), "learning_rate": 0.2}
    found = logged([TensorDataset(X, Y)], "adamw", weight_decay=0.03, **warming)
    assert {"learning_rate": 0.2, "weight_decay": 0.03, "batch_size": 32}.items() <= found.items()
    assert found["optimizer_options"]["betas"] == [0.9, 0.999]
    assert logged([DataLoader(TensorDataset(X, Y), 5)], "adam")["batch_size"] == 5


def test_a_resume_logs_the_settings_that_have_changed(tmp_path):
    by_steps(build(), Recorder(), BackupAndRestore(tmp_path), pause_at(5))
    by_steps(build(), logger := Recorder(), BackupAndRestore(tmp_path), max_steps=13)
    assert logger.logged == {"max_steps": 13}


def test_steps_go_on_when_a_second_fit_is_in_the_same_run():
    logger, model = Recorder(), build()
    for _ in range(2):
        model.fit(X, Y, 4, 2, 0, [logger])
    assert list(logger.values) == [7, 14, 21, 28]


@pytest.mark.parametrize("freq", [1, Every(steps=7)], ids=repr)
@pytest.mark.parametrize(
    ("values", "steps"), [((2, 1, 3), [7, 14, 21, 22]), ((3, 2, 1), [7, 14, 21])]
)
def test_a_run_ends_on_the_scores_of_the_restored_weights(freq, values, steps):
    logger, model = Recorder(), build()
    stopping = EarlyStopping("val_score", patience=9, mode="min", restore_best_weights=True)
    options = {"validation_data": (X, Y), "validation_freq": freq}
    model.fit(X, Y, 4, 3, 0, [logger, scores(*values), stopping], **options)
    assert list(logger.values) == steps
    expected = model.evaluate(X, Y, verbose=0)[0]
    assert logger.values[steps[-1]]["val_loss"] == pytest.approx(expected)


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
            settings = {"mAP@0.5": 1, "own": types.SimpleNamespace(width=3)}
            logger = MLflow("resumed", run_name="a", log_freq=1, settings=settings)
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
            "own": "namespace(width=3)",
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

    def test_a_second_fit_goes_on_in_the_active_run_with_its_own_settings(self, mlflow):
        model = build()
        with mlflow.start_run() as active:
            for rate in (0.1, 0.01, 0.01):
                model.compile("sgd", "cross_entropy", learning_rate=rate)
                history = model.fit(X, Y, 4, 2, 0, [MLflow()])
        run = mlflow.get_run(active.info.run_id)
        losses = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
        assert [one.step for one in losses] == [7, 14, 21, 28, 35, 42]
        assert run.data.metrics["loss"] == history.history["loss"][-1]
        rates = {k: v for k, v in run.data.params.items() if k.startswith("learning_rate")}
        assert rates == {"learning_rate": "0.1", "learning_rate.from_step_14": "0.01"}

    def test_the_run_of_the_environment_is_used(self, mlflow, monkeypatch):
        run_id = mlflow.MlflowClient().create_run("0").info.run_id
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        history = build().fit(X, Y, verbose=0, callbacks=[MLflow()])
        assert mlflow.get_run(run_id).data.metrics["loss"] == history.history["loss"][0]

    @pytest.mark.slow
    def test_workers_log_to_the_run_that_is_active_in_the_caller(self, mlflow):
        with mlflow.start_run() as active:
            history = build(device=["cpu", "cpu"]).fit(X, Y, verbose=0, callbacks=[MLflow()])
            run = mlflow.get_run(active.info.run_id)
        assert (run.data.metrics["loss"], run.info.status) == (history.rows[0]["loss"], "RUNNING")

    def test_a_name_that_mlflow_refuses_is_mended_and_no_value_is_lost(self, mlflow):
        names = ["a@b", "a#b", "a_b", "../up", "/a//b/", "", "x" * 300, "é" * 200, "loss/part"]
        extra = {name: 1000.0 + index for index, name in enumerate(names)}
        add = LambdaCallback(on_epoch_end=lambda _, logs: logs.update(extra))
        logger = MLflow(settings=extra)
        build().fit(X, Y, 4, 2, 0, [add, logger])
        data, client = mlflow.get_run(logger.run_id).data, mlflow.MlflowClient()
        assert set(extra.values()) <= set(data.metrics.values())
        assert set(map(str, extra.values())) <= set(data.params.values())
        assert (data.metrics["a_b"], data.metrics["epoch"]) == (extra["a_b"], 1)
        for name in ("loss", "accuracy", *data.metrics):
            assert [one.step for one in client.get_metric_history(logger.run_id, name)] == [7, 14]

    def test_the_loser_of_a_race_to_create_an_experiment_joins_it(self, mlflow, monkeypatch):
        def outrun(client, name, real=mlflow.MlflowClient.create_experiment):
            real(client, name)
            return real(client, name)

        monkeypatch.setattr(mlflow.MlflowClient, "create_experiment", outrun)
        build().fit(X, Y, verbose=0, callbacks=[logger := MLflow("raced")])
        experiment = mlflow.get_experiment(mlflow.get_run(logger.run_id).info.experiment_id)
        assert experiment.name == "raced"

    def test_a_run_of_its_own_is_in_the_chosen_experiment(self, mlflow):
        chosen, logger = mlflow.set_experiment("chosen"), MLflow()
        build().fit(X, Y, verbose=0, callbacks=[logger])
        assert mlflow.get_run(logger.run_id).info.experiment_id == chosen.experiment_id


@pytest.fixture(scope="class")
def wandb(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    settings |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), folder)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"WANDB_{name}", value)
        wandb = pytest.importorskip("wandb")
        wandb.setup(wandb.Settings(x_disable_stats=True, x_disable_meta=True, disable_git=True))
        yield wandb
        wandb.teardown()


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
class TestWandB:
    @pytest.fixture
    def ask(self, wandb, capfd):
        def ask(*command):
            """Read a file with W&B's own local viewer, which sends nothing in offline mode."""
            capfd.readouterr()
            with pytest.raises(SystemExit, match="0"):
                pytest.importorskip("wandb.cli.leet").leet(list(map(str, command)))
            return json.loads(capfd.readouterr().out)

        return ask

    def test_a_paused_and_a_crashed_run_hold_the_settings_and_each_value_once(self, ask, tmp_path):
        def run(*more):
            backup = BackupAndRestore(tmp_path / "backup", Every(steps=5))
            return by_steps(build(), WandB("tests", dir=str(tmp_path)), backup, *more)

        run(pause_at(5))
        with pytest.raises(ZeroDivisionError):
            run(AtBatch([9], lambda self: 1 / 0))
        history, files = run(), sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
        summaries = [ask("summary", path) for path in files]
        assert [one["run_id"] for one in summaries] == [summaries[0]["run_id"]] * 3
        assert summaries[0]["config"]["max_steps"] == 12
        found = [ask("history", path, "--keys", "val_loss") for path in files]
        assert [one["axes"] for one in found] == [{"val_loss": "fit/step"}] * 3
        logged = sorted((row["fit/step"], row["val_loss"]) for one in found for row in one["rows"])
        assert logged == [(row["step"], row["val_loss"]) for row in history.validations]

    @pytest.mark.slow
    def test_later_fits_go_on_in_the_active_run_also_from_workers(self, wandb, ask, tmp_path):
        with wandb.init(dir=str(tmp_path)) as run:
            for device, epochs in (("cpu", 1), ("cpu", 2), (["cpu", "cpu"], 1)):
                build(device=device).fit(X, Y, 4, epochs, 0, [WandB()])
            assert (run.config["epochs"], run.config["epochs.from_step_7"]) == (1, 2)
        (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
        rows = ask("history", path, "--keys", "loss")["rows"]
        assert [row["fit/step"] for row in rows] == [7, 14, 21, 28]

    def test_fits_that_train_together_get_a_run_each_and_lose_no_row(self, ask, tmp_path):
        loggers = [WandB(dir=str(tmp_path)), CSVLogger(tmp_path / "log.csv")]
        with always_together():
            estimator = TorchClassifier(callbacks=loggers, epochs=2)
            cross_val_score(estimator, X.numpy(), Y.numpy(), cv=2, error_score="raise")
        files = tmp_path.glob("wandb/offline-run-*/*.wandb")
        assert [len(ask("history", path, "--keys", "loss")["rows"]) for path in files] == [2, 2]
        lines = (tmp_path / "log.csv").read_text().splitlines()
        assert sorted(line[0] for line in lines[1:]) == ["0", "0", "1", "1"]

    def test_fits_that_overlap_get_a_run_each(self, ask, tmp_path):
        inner = AtBatch([2], lambda _: build().fit(X, Y, 4, 1, 0, [WandB(dir=str(tmp_path))]))
        build().fit(X, Y, 4, 2, 0, [WandB(dir=str(tmp_path)), inner])
        files = tmp_path.glob("wandb/offline-run-*/*.wandb")
        counts = [len(ask("history", path, "--keys", "loss")["rows"]) for path in files]
        assert sorted(counts) == [1, 2]


def test_training_ends_while_wandb_hangs(monkeypatch):
    released = threading.Event()
    run = types.SimpleNamespace(id="a", summary={}, config={}, log=lambda _: released.wait())
    run.define_metric = lambda *_, **__: None
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(run=run))
    run.project, logger = None, WandB(log_freq=1)
    shorten = AtBatch([1], lambda _: setattr(logger, "timeout", 0.05))
    try:
        with pytest.warns(TrackerWarning, match="still lacks"):
            assert by_steps(build(), logger, shorten).epoch == [0, 1]
    finally:
        released.set()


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
