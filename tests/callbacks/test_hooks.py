"""The hooks, and the callbacks that only record or follow a function."""

import csv
import inspect
import json
import sys

import pytest
import torch

from kerastorch import callbacks as ours
from kerastorch.callbacks import (
    Callback,
    CSVLogger,
    History,
    LambdaCallback,
    LearningRateScheduler,
    TerminateOnNaN,
)
from kerastorch.metrics import MAE
from kerastorch.schedules import Noam
from tests.support.plain import Echo, compiled, mlp, table

HOOKS = [name for name in vars(Callback) if name.startswith("on_") and "on_batch" not in name]
X, Y = [0.0, 0.0, 0.0], [1.0, 3.0, 8.0]


def still(*metrics):
    return compiled(Echo(), "sgd", "mae", list(metrics), learning_rate=0)


def recorder(calls):
    def hook(name):
        return lambda *arguments: calls.append(" ".join([name[3:], *map(str, arguments[:-1])]))

    return LambdaCallback(**{name: hook(name) for name in HOOKS})


def test_hooks_come_in_keras_order():
    calls, model = [], still()
    model.fit(X, Y, 2, 4, 0, [recorder(calls)], validation_data=(X[:1], Y[:1]), initial_epoch=3)
    testing = ["test_begin", "test_batch_begin 0", "test_batch_end 0", "test_end"]
    batches = [f"train_batch_{edge} {n}" for n in (0, 1) for edge in ("begin", "end")]
    ending = ["validation_result", "epoch_end 3", "train_end"]
    assert calls == ["train_begin", "epoch_begin 3", *batches, *testing, *ending]

    calls.clear()
    model.evaluate(X, Y, verbose=0, callbacks=[recorder(calls)])
    model.predict(X, verbose=0, callbacks=[recorder(calls)])
    assert calls == testing + [call.replace("test", "predict") for call in testing]


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        (
            "EarlyStopping",
            {
                "monitor": "val_loss",
                "min_delta": 0,
                "patience": 0,
                "verbose": 0,
                "mode": "auto",
                "baseline": None,
                "restore_best_weights": False,
                "start_from_epoch": 0,
            },
        ),
        (
            "ReduceLROnPlateau",
            {
                "monitor": "val_loss",
                "factor": 0.1,
                "patience": 10,
                "verbose": 0,
                "mode": "auto",
                "min_delta": 1e-4,
                "cooldown": 0,
                "min_lr": 0,
            },
        ),
    ],
)
def test_constructors_have_keras_arguments_and_defaults(name, defaults):
    parameters = inspect.signature(getattr(ours, name)).parameters
    assert [(key, one.default) for key, one in parameters.items()] == list(defaults.items())


def test_a_callback_sees_the_model_and_the_params_and_may_have_any_attributes():
    class Mine(Callback):
        optimizer, step = None, 0

        def on_batch_end(self, batch, logs=None):
            self.step += 1

    model, callback = still(), Mine()
    model.fit(X, Y, 2, 3, 0, [callback])
    assert (callback.model, callback.step) == (model, 6)
    assert callback.params == {"epochs": 3, "steps": 2, "verbose": 0}


def test_hooks_that_nobody_overrides_are_not_called():
    class EpochsOnly(Callback):
        def on_epoch_end(self, epoch, logs=None):
            pass

    model, called = still(), set()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_name.startswith("on_"):
            called.add((type(frame.f_locals.get("self")), frame.f_code.co_name))

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        model.fit(X, Y, verbose=0, callbacks=[EpochsOnly()], validation_data=(X, Y))
        model.predict(X, verbose=0, callbacks=[EpochsOnly()])
    finally:
        sys.setprofile(before)
    assert {name for cls, name in called if cls is EpochsOnly} == {"on_epoch_end"}


def test_batch_logs_are_running_means_also_when_kept_for_later():
    kept = []
    keep = LambdaCallback(on_train_batch_end=lambda batch, logs: kept.append(logs))
    still("mae").fit(X, Y, 1, 2, 0, [keep], shuffle=False)
    assert kept == [{"loss": mean, "mae": mean} for mean in (1, 2, 4)] * 2


def test_batch_logs_behave_as_a_dict():
    seen = []

    def read(batch, logs):
        logs["extra"] = 1
        seen.append(
            [json.dumps(dict(logs)), {**logs}, logs | {"a": 2}, logs.get("none"), str(logs)]
        )

    still().fit(X, Y, verbose=0, callbacks=[LambdaCallback(on_batch_end=read)])
    logs = {"loss": 4.0, "extra": 1}
    assert seen == [[json.dumps(logs), logs, logs | {"a": 2}, None, str(logs)]]


def test_batch_logs_cost_nothing_unless_they_are_read():
    class Counted(MAE):
        reads = 0

        def result(self):
            self.reads += 1
            return super().result()

    metric, idle = Counted(), LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    still(metric).fit(X, Y, 1, verbose=0, callbacks=[idle, TerminateOnNaN()])
    assert metric.reads == 1


def test_stop_training_in_a_batch_hook_ends_the_run_after_that_batch_and_only_that_run():
    model = still()
    stop = LambdaCallback(on_batch_end=lambda n, logs: setattr(model, "stop_training", n == 1))
    assert model.fit(X, Y, 1, 3, 0, [stop], shuffle=False).history["loss"] == [2]
    assert model.fit(X, Y, 1, 2, 0).history["loss"] == [4, 4]


def test_evaluating_inside_a_callback_leaves_the_epochs_own_values_alone():
    model = still("mae")
    inner = []
    peek = LambdaCallback(on_batch_end=lambda *_: inner.append(model.evaluate([0], [9], verbose=0)))
    logs = model.fit(X, Y, 1, verbose=0, callbacks=[peek]).history
    assert (logs["loss"], logs["mae"], inner) == ([4], [4], [[9, 9]] * 3)


def test_history_holds_what_callbacks_add_and_counts_from_initial_epoch():
    model, own = still(), History()
    add = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(twice=2 * epoch))
    history = model.fit(X, Y, epochs=3, initial_epoch=1, verbose=0, callbacks=[own, add])
    assert history is model.history is own
    assert history.epoch == [1, 2]
    assert history.history == {"loss": [4, 4], "learning_rate": [0, 0], "twice": [2, 4]}
    assert history.to_frame()["twice"].to_dict() == {1: 2, 2: 4}


def test_a_second_fit_leaves_the_first_history_as_it_was():
    model = still()
    first = model.fit(X, Y, epochs=2, verbose=0)
    assert (model.fit(X, Y, verbose=0).epoch, first.epoch) == ([0], [0, 1])


def test_lambda_callback_refuses_a_hook_that_does_not_exist():
    with pytest.raises(TypeError, match="Did you mean 'on_epoch_end'"):
        LambdaCallback(on_epochs_end=print)


@pytest.mark.parametrize(
    "schedule", [lambda epoch, rate: rate / 2, lambda epoch: 0.5 ** (epoch + 1)]
)
def test_learning_rate_scheduler_sets_the_rate_before_each_epoch(schedule):
    model = compiled(Echo(), "sgd", "mae", learning_rate=1)
    history = model.fit(
        [1.0], [-9], epochs=2, verbose=0, callbacks=[LearningRateScheduler(schedule)]
    )
    assert history.history["learning_rate"] == [0.5, 0.25]
    assert model.module.weight == 0.25


def test_learning_rate_scheduler_refuses_a_bad_rate_and_a_second_schedule():
    with pytest.raises(ValueError, match="returns for epoch 0"):
        still().fit(X, Y, callbacks=[LearningRateScheduler(lambda epoch: None)])
    model = compiled(Echo(), "sgd", "mae", scheduler=Noam())
    with pytest.raises(ValueError, match="Keep one"):
        model.fit(X, Y, callbacks=[LearningRateScheduler(lambda epoch: 1)])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_terminate_on_nan_stops_at_the_first_bad_batch(bad):
    calls, model = [], compiled(Echo(), "sgd", lambda pred, y: pred + torch.where(y == 3, bad, 0))
    model.fit(X, Y, 1, 5, 0, [TerminateOnNaN(), recorder(calls)], shuffle=False)
    assert calls[-3:] == ["train_batch_end 1", "epoch_end 0", "train_end"]


def read(path, separator=","):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter=separator))


def test_csv_logger_writes_the_history_with_na_where_validation_was_skipped(tmp_path):
    path, model = tmp_path / "log.csv", compiled(mlp(), "sgd", "cross_entropy")
    options = {
        "validation_data": table(),
        "validation_freq": 2,
        "callbacks": [CSVLogger(path, ";")],
    }
    logs = model.fit(*table(), epochs=3, verbose=0, **options).history
    rows = read(path, ";")
    assert [(int(row["epoch"]), float(row["loss"])) for row in rows] == [*enumerate(logs["loss"])]
    assert [row["val_loss"] for row in rows] == ["NA", *map(str, logs["val_loss"])]


@pytest.mark.parametrize(("append", "expected"), [(False, "012"), (True, "01012")])
def test_a_second_fit_replaces_the_csv_unless_it_appends(tmp_path, append, expected):
    logger = CSVLogger(tmp_path / "log.csv", append=append)
    still().fit(X, Y, epochs=2, verbose=0, callbacks=[logger])
    still("mae").fit(X, Y, epochs=3, verbose=0, callbacks=[logger])
    rows = read(tmp_path / "log.csv")
    assert [row["epoch"] for row in rows] == list(expected)
    assert rows[-1] == {"epoch": "2", "loss": "4.0", "mae": "4.0", "learning_rate": "0.0"}


def test_csv_logger_does_not_append_to_a_file_of_another_kind(tmp_path):
    path = tmp_path / "notes.csv"
    path.write_text("name,age\n")
    with pytest.raises(ValueError, match="cannot append"):
        still().fit(X, Y, verbose=0, callbacks=[CSVLogger(path, append=True)])
    assert path.read_text() == "name,age\n"


def test_a_csv_that_cannot_be_written_is_an_error_before_training(tmp_path):
    (tmp_path / "file").touch()
    model = still()
    with pytest.raises(OSError, match="file"):
        model.fit(X, Y, verbose=0, callbacks=[CSVLogger(tmp_path / "file" / "log.csv")])
    assert model.history.epoch == []
