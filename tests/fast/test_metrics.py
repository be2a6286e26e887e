"""Metric classes inside a compiled step, and inside a stack of fits."""

import numpy as np
import pytest
import torch
from joblib import Parallel, delayed
from sklearn.base import clone

import kerastorch as kt
from kerastorch import metrics as ours
from kerastorch.sklearn import TorchRegressor
from tests.fast.compiled.compiling import Compilations
from tests.support.plain import compiled, mlp
from tests.support.stacking import always_together


def of_classes():
    listed = [ours.SparseCategoricalAccuracy(), ours.SparseTopKCategoricalAccuracy(2)]
    listed += [ours.F1Score("macro"), ours.MeanIoU(3), ours.SparseCategoricalCrossentropy()]
    return "cross_entropy", listed, torch.arange(32) % 3


def of_flags():
    listed = [ours.BinaryAccuracy(), ours.TruePositives(), ours.PrecisionAtRecall(0.5)]
    listed += [ours.BinaryIoU(), ours.BinaryCrossentropy(from_logits=True), ours.Hinge()]
    return kt.losses.BinaryCrossentropy(True), listed, torch.eye(3)[torch.arange(32) % 3]


def of_numbers():
    listed = [ours.MeanAbsoluteError(), ours.CosineSimilarity(), ours.PearsonCorrelation()]
    return "mse", [*listed, ours.R2Score(), ours.LogCoshError()], torch.rand(32, 3)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("task", [of_classes, of_flags, of_numbers])
def test_a_compiled_step_logs_what_the_eager_one_does_and_nan_once_it_diverges(task, monkeypatch):
    compilations, found = Compilations(monkeypatch), []

    def diverge(epoch, logs):
        model.module[-1].bias.data[0] = torch.nan

    for jit in (False, True):
        kt.set_random_seed(0)
        loss, metrics, y = task()
        model = compiled(mlp(), "sgd", loss, metrics, learning_rate=0.1, jit_compile=jit)
        spoiler = kt.callbacks.LambdaCallback(on_epoch_end=diverge)
        found.append(model.fit(torch.randn(32, 4), y, 8, 2, 0, [spoiler]).history)
    assert compilations.runs
    for metric in metrics:
        assert found[1][metric.name][0] == pytest.approx(found[0][metric.name][0], rel=1e-4)
        assert np.isnan(found[1][metric.name][1])


@pytest.mark.cpu_only
def test_r2_in_a_stack_of_fits_is_that_of_each_fit_by_itself():
    x = np.random.randn(64, 3)
    listed = ["r2", ours.R2Score(), ours.MeanAbsoluteError()]
    fits = [
        TorchRegressor(
            epochs=3, batch_size=8, random_state=seed, metrics=listed, scale_target=False
        )
        for seed in (0, 1)
    ]
    with always_together():
        together = Parallel()(delayed(clone(one).fit)(x, x[:, 0] + 3) for one in fits)
    for one, stacked in zip(fits, together, strict=True):
        expected = one.fit(x, x[:, 0] + 3).history_
        for key in ("r2", "r2_score", "mean_absolute_error"):
            assert stacked.history_[key] == pytest.approx(expected[key], rel=1e-3)
