"""A backup from the middle of an epoch, with every built-in object that a file can hold.

Never write `version_1_backup.h5` again: it stands for the files that users already have.
"""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch import callbacks, losses, metrics, schedules

FILE = Path(__file__).with_name("version_1_backup.h5")
X, Y = torch.linspace(-2, 2, 48).reshape(12, 4).sin(), torch.arange(12) % 3
TARGETS = (Y, Y, X[:, :3] + 2)
SCHEDULES = {
    "0": schedules.WarmupCosine(2),
    "1": schedules.WarmupLinear(2),
    "2": schedules.OneCycle(),
    "3": schedules.StepDecay(4, 0.5),
    "4": schedules.ExponentialDecay(),
    "5": schedules.Noam(2),
}
# Of the unbroken run: the logs of the epoch that the backup is from, and each epoch's loss.
EXPECTED = {
    "loss": 5.091,
    "output_1_loss": 0.559737,
    "output_2_loss": 0.839055,
    "output_3_loss": 3.69221,
    "output_1_accuracy": 0.25,
    "output_1_precision": 0.1,
    "output_1_recall": 0.25,
    "output_1_f1": 0.142857,
    "output_1_iou": 0.0909091,
    "output_1_auc": 0.375,
    "output_1_average_precision": 0.355943,
    "output_2_top_2_accuracy": 0.583333,
    "output_3_mse": 3.69221,
    "output_3_rmse": 1.92151,
    "output_3_mae": 1.76745,
    "output_3_mape": 88.5276,
    "output_3_r2": -5.16896,
    "val_loss": 4.75084,
    "learning_rate": 0.0158779,
}
LOSSES = [5.80034, 5.091, 4.54743, 4.2233]


class ThreeOutputs(nn.Sequential):
    def forward(self, x):
        return (super().forward(x),) * 3


def build():
    net = ThreeOutputs(nn.Linear(4, 3), nn.BatchNorm1d(3), *(nn.Linear(3, 3) for _ in range(4)))
    model = kt.Model(net)
    of_classes = ["Accuracy", "Precision", "Recall", "F1", "IoU", "AUC", "AveragePrecision"]
    model.compile(
        dict.fromkeys(SCHEDULES, "sgd"),
        [losses.Focal(), losses.Dice(), "mse"],
        [
            [getattr(metrics, name)() for name in of_classes],
            [metrics.TopKAccuracy(2)],
            [getattr(metrics, name)() for name in ("MSE", "RMSE", "MAE", "MAPE", "R2")],
        ],
        learning_rate=0.02,
        optimizer_options={"momentum": 0.5},
        scheduler=SCHEDULES,
    )
    return model


def fit(model, *more):
    listed = [
        callbacks.WeightAveraging(decay=0.5),
        callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=9),
        callbacks.ModelCheckpoint("best.h5", save_best_only=True),
        callbacks.CSVLogger("log.csv"),
        callbacks.BackupAndRestore(".", save_freq=1),
    ]
    return model.fit(X, TARGETS, 4, 4, 0, [*listed, *more], 0, (X, TARGETS), shuffle=False)


@pytest.mark.parametrize("make", [build, lambda: kt.load_model(FILE)])
def test_the_version_1_backup_still_resumes_and_opens(make, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FILE, "kerastorch-backup.h5")
    history = fit(make())
    assert history.history["loss"] == pytest.approx(LOSSES, rel=1e-4)
    assert {key: history.rows[1][key] for key in EXPECTED} == pytest.approx(EXPECTED, rel=1e-4)
    with open("log.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2", "3"]
