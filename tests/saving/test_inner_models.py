"""A `Model` that another holds, such as a teacher."""

import contextlib

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, LambdaCallback
from tests.support.plain import assert_same_weights, compiled, table

EXACTLY = {"rtol": 0, "atol": 0}


class Distiller(kt.Model):
    """Its teacher learns along with it."""

    def __init__(self, module):
        super().__init__(module)
        self.teacher = compiled(nn.Linear(4, 3), "adam", "cross_entropy", learning_rate=0.1)
        self.others = {"again": [self.teacher], "idle": kt.Model(nn.Linear(1, 1))}
        self.teacher.student = self

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        self.teacher.train_on_batch(x, y)
        return (y_pred - self.teacher.module(x).detach()).square().mean()


class SoftLoss(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.teacher = teacher

    def forward(self, y_pred, y_true):
        return (y_pred - self.teacher.module.bias.detach()).square().mean()


def distiller(seed):
    torch.manual_seed(seed)
    return compiled(nn.Linear(4, 3), "adam", "cross_entropy", cls=Distiller, learning_rate=0.1)


def fit(model, rows, **options):
    model.fit(*rows, 5, shuffle=False, verbose=0, **options)
    return model


@pytest.mark.parametrize("into", [False, True])
def test_a_model_and_its_teacher_load_and_train_on_as_the_originals(tmp_path, into):
    rows = table()
    model = fit(distiller(0), rows)
    model.save(tmp_path / "m.h5")
    loaded = (distiller(1) if into else kt.Model).load(tmp_path / "m.h5")
    assert loaded.others["again"][0] is loaded.teacher
    assert loaded.teacher.student is loaded
    assert_same_weights(loaded.others["idle"].module, model.others["idle"].module, **EXACTLY)
    assert_same_weights(fit(loaded, rows).module, fit(model, rows).module, **EXACTLY)
    assert_same_weights(loaded.teacher.module, model.teacher.module, **EXACTLY)


def test_a_teacher_resumes_from_a_backup(tmp_path):
    rows = table()
    crash = LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (epoch - 2))
    with contextlib.suppress(ZeroDivisionError):
        fit(distiller(0), rows, epochs=3, callbacks=[BackupAndRestore(tmp_path), crash])
    resumed = fit(distiller(0), rows, epochs=3, callbacks=[BackupAndRestore(tmp_path)])
    assert_same_weights(resumed.module, fit(distiller(0), rows, epochs=3).module, **EXACTLY)


def test_a_failed_load_leaves_the_teacher_as_it_was(tmp_path):
    distiller(0).save(tmp_path / "m.h5")
    other = distiller(1)
    other.module.bias = None
    with pytest.raises(kt.LoadError, match="bias is not in the model"):
        other.load(tmp_path / "m.h5")
    assert_same_weights(other.teacher.module, distiller(1).teacher.module, **EXACTLY)


@pytest.mark.parametrize("into", [False, True])
def test_a_teacher_in_the_loss_loads(tmp_path, into):
    rows, model = table(), compiled(nn.Linear(4, 3), "sgd", SoftLoss(kt.Model(nn.Linear(4, 3))))
    model.save(tmp_path / "m.h5")
    loaded = (kt.Model(nn.Linear(4, 3)) if into else kt.Model).load(tmp_path / "m.h5")
    assert loaded.evaluate(*rows, verbose=0) == model.evaluate(*rows, verbose=0)


def test_a_module_may_refer_back_to_its_model(tmp_path):
    model = kt.Model(nn.Linear(4, 3))
    model.module.owner = model
    model.save(tmp_path / "m.h5")
    loaded = kt.load_model(tmp_path / "m.h5")
    assert loaded.module.owner is loaded
