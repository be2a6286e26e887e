"""A mistake for each error message that docs/troubleshooting.md quotes."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import TensorDataset

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, EarlyStopping
from kerastorch.preprocessing import Standardize, Table

X, Y = torch.linspace(-1, 1, 256).reshape(64, 4), torch.arange(64) % 3
SEQUENCES = torch.linspace(-1, 1, 1280).reshape(64, 5, 4)
FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"))


class StepsFirst(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


class PlainList(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.layers = [nn.Linear(4, 4)]

    def forward(self, x):
        return super().forward(self.layers[0](x))


class TakesLength(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def compiled(*layers, loss="cross_entropy", **options):
    model = kt.Model(nn.Sequential(*layers or [nn.Linear(4, 3)]))
    model.compile("adam", loss, **options)
    return model


def nan_in(row):
    return X.index_fill(0, torch.tensor(row), torch.nan)


def replace_a_layer():
    model = compiled()
    model.module[0] = nn.Linear(4, 3)
    model.fit(X, Y)


def load_an_unknown_class():
    class Local(nn.Linear):
        pass

    compiled(Local(4, 3)).save("local.h5")
    kt.load_model("local.h5")


def load_other_weights():
    compiled().save_weights("weights.h5")
    compiled(nn.Linear(4, 2)).load_weights("weights.h5")


def save_nan():
    model = compiled()
    model.save("sound.h5")
    nn.init.constant_(model.module[0].weight, torch.nan)
    model.save("sound.h5")


def resume_on_other_data():
    for x in (X, X + 1):
        compiled().fit(x, Y, callbacks=[BackupAndRestore("backup", delete_checkpoint=False)])


ALL = [
    lambda: compiled().fit(nan_in(3), Y),
    lambda: compiled(nn.Linear(4, 4), loss="mse").fit(X, nan_in(2)),
    lambda: compiled(nn.Linear(4, 3), nn.Softmax(1)).fit(X, Y),
    lambda: compiled(nn.Linear(5, 3)).fit(X, Y),
    lambda: compiled(nn.Conv2d(3, 3, 8), nn.Flatten()).fit(np.ones((64, 8, 8, 3)), Y),
    lambda: compiled(nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 3)).fit(SEQUENCES, Y),
    lambda: compiled(StepsFirst(4, 3)).fit(SEQUENCES, Y),
    lambda: compiled(PlainList()).fit(X, Y),
    lambda: compiled(nn.EmbeddingBag(5, 3)).fit(torch.full((64, 4), 8), Y),
    replace_a_layer,
    lambda: compiled().fit(["a film"] * 64, Y),
    lambda: compiled().fit(X, Y + 1),
    lambda: compiled(loss="mse").fit(X, X),
    lambda: compiled().predict(X[0]),
    lambda: compiled().fit(TensorDataset(X, Y, torch.arange(64))),
    lambda: compiled().fit(iter([(X, Y)]), epochs=2),
    lambda: compiled().fit(FRAME, Y, validation_data=(FRAME[["a", "b", "c"]], Y)),
    lambda: Table().adapt(pd.DataFrame({"day": ["03/04/2024", "05/06/2024"]})),
    lambda: kt.Model(nn.Linear(4, 3), preprocessor=Standardize()).predict(X),
    lambda: compiled().fit(X, Y, callbacks=[EarlyStopping()]),
    lambda: compiled(loss=lambda a, b: (a - 2 * b).abs().mean()).fit(X, X[:, :3]),
    lambda: compiled(loss=lambda y_true, y_pred: y_pred.mean()).predict_proba(X),
    lambda: compiled(scheduler=lambda one: LambdaLR(one, lambda step: step / 10)).fit(X, Y),
    load_an_unknown_class,
    load_other_weights,
    save_nan,
    resume_on_other_data,
    lambda: compiled(TakesLength(4, 3)).export("model.pt2", X[:2]),
]


def message_of(mistake):
    with pytest.raises((ValueError, TypeError, RuntimeError, kt.LoadError)) as caught:
        mistake()
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
