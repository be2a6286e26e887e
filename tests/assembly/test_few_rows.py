"""The short cut for predicting a few rows gives what the whole loop does."""

import numpy as np
import pytest
import torch
from torch import nn

from kerastorch import Model


class Several(nn.Linear):
    def forward(self, x):
        return {"rows": super().forward(x), "none": None, "weight": self.bias.expand(len(x), 2)}


class Squeezing(nn.Linear):
    def forward(self, x):
        return super().forward(x).squeeze()


MODULES = {
    "in place": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(), nn.BatchNorm1d(3)),
    "several": lambda: Several(3, 2),
    "squeezing": lambda: Squeezing(3, 1),
    "float64": lambda: nn.Linear(3, 2).double(),
}
INPUTS = {
    "float64": lambda x: x,
    "reversed": lambda x: x.astype("float32")[::-1, ::-1],
    "tensor": lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
}


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.float64] * (name == "float64")) for name in MODULES],
)
def test_a_few_rows_come_out_as_with_a_batch_size_and_nothing_changes(name, kind, rows):
    values = np.random.randn(rows, 3)
    x, model = INPUTS[kind](values.copy()), Model(MODULES[name]())
    expected = model.predict(x, batch_size=32, verbose=0)
    np.testing.assert_equal(model.predict(x, verbose=0), expected)
    np.testing.assert_equal(model.predict_on_batch(x), expected)
    assert (x == INPUTS[kind](values)).all()
    assert all(part.training for part in model.module.modules())


def test_a_prediction_shares_no_memory_with_the_module():
    model = Model(nn.Linear(3, 2))
    model.module.forward = lambda x: model.module.bias[None]
    model.predict(np.zeros((1, 3)), verbose=0)[:] = 7
    assert (model.module.bias != 7).all()


def test_a_modules_own_train_method_is_called():
    calls = []

    class Watching(nn.Linear):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(mode)

    Model(nn.Sequential(Watching(3, 2))).predict(np.zeros((1, 3)), verbose=0)
    assert calls == [False, True]
