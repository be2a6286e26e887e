"""A run that diverges leaves its last sound model in every file."""

import math

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import (
    BackupAndRestore,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    TerminateOnNaN,
)
from tests.callbacks.test_backup import BACKUP, assert_same_run

X = torch.linspace(-9, 9, 100).reshape(25, 4).sin()
Y = (torch.arange(25) % 12 == 5).long()  # 8% are positive.


def fit(*callbacks, spoil=None, epochs=6, metrics=("accuracy",), module=None):
    """Have the weights take the value `spoil` in the middle of epoch 4."""
    kt.set_random_seed(0)
    model = kt.Model(module or nn.Linear(4, 2))
    model.compile("sgd", "cross_entropy", list(metrics), learning_rate=1e-3)

    def hook(batch, logs):
        if spoil is not None and (len(model.history.epoch), batch) == (3, 1):
            model.module.weight.data[0], model.module.weight.data[1] = spoil, -spoil

    hooks = [LambdaCallback(on_train_batch_begin=hook), *callbacks]
    model.fit(X, Y, 10, epochs, 0, hooks, validation_data=(X, Y))
    return model


def weights(path):
    return kt.Model.load(path).module.state_dict()


@pytest.mark.parametrize("stopper", [[], [TerminateOnNaN()], [EarlyStopping("loss", 0, 2)]])
@pytest.mark.parametrize("spoil", [math.nan, math.inf, 3e38])
def test_the_epoch_before_survives_in_the_checkpoints_and_the_backup(tmp_path, spoil, stopper):
    def callbacks():
        return [
            ModelCheckpoint(tmp_path / "last.h5"),
            ModelCheckpoint(tmp_path / "kept" / "{epoch}.h5", keep=1),
            BackupAndRestore(tmp_path, double_checkpoint=True),
        ]

    fit(*stopper, *callbacks(), spoil=spoil)
    for name in ("last.h5", "kept/3.h5", BACKUP):
        torch.testing.assert_close(weights(tmp_path / name), fit(epochs=3).module.state_dict())
    assert kt.Model.load(tmp_path / "kerastorch-backup-previous.h5").history.epoch == [0, 1]
    assert_same_run(fit(*callbacks()), fit())
    assert not (tmp_path / BACKUP).exists()


@pytest.mark.parametrize("save_freq", ["epoch", 4])
def test_the_backup_stays_though_the_best_weights_are_put_back(tmp_path, save_freq):
    stopper = EarlyStopping(patience=9, restore_best_weights=True)
    fit(stopper, BackupAndRestore(tmp_path, save_freq), spoil=math.nan)
    assert weights(tmp_path / BACKUP)["weight"].isfinite().all()


@pytest.mark.parametrize("monitor", ["val_accuracy", "rising"])
def test_a_model_of_nan_is_never_the_best(tmp_path, monitor):
    rising = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(rising=epoch))
    stopper = EarlyStopping(monitor, patience=9, mode="max", restore_best_weights=True)
    best = ModelCheckpoint(tmp_path / "best.h5", monitor, save_best_only=True, mode="max")
    model = fit(rising, stopper, best, spoil=math.nan)
    expected = fit(epochs=stopper.best_epoch + 1).module.state_dict()
    assert stopper.best_epoch < 3
    for found in (model.module.state_dict(), weights(tmp_path / "best.h5")):
        torch.testing.assert_close(found, expected)
    assert [path.name for path in tmp_path.iterdir()] == ["best.h5"]


def test_weights_that_are_infinite_on_purpose_are_no_divergence(tmp_path):
    module = nn.Linear(4, 2)
    module.forbidden = nn.Parameter(torch.tensor([-math.inf]))
    module.register_buffer("mask", torch.tensor([-math.inf]))
    fit(ModelCheckpoint(tmp_path / "last.h5"), BackupAndRestore(tmp_path), module=module)
    assert [path.name for path in tmp_path.iterdir()] == ["last.h5"]
    assert len(kt.Model.load(tmp_path / "last.h5").history.epoch) == 6
