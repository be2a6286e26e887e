"""A `training` parameter of `forward` follows the module's mode."""

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import compiled


class AddsMode(nn.Linear):
    def forward(self, x, training=True):
        return 0 * super().forward(x) + float(training)


class NeedsMode(nn.Linear):
    def forward(self, x, *, training):
        return 0 * super().forward(x) + float(training)


class CallsTheModule(kt.Model):
    def train_step(self, batch):
        self.update(loss := self.compute_loss(*batch, self.module(batch[0])))
        return {"loss": loss}

    def predict_step(self, batch):
        return self.module(batch)


@pytest.mark.parametrize("cls", [kt.Model, CallsTheModule])
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential], ids=["root", "inside"])
@pytest.mark.parametrize("layer", [AddsMode, NeedsMode])
def test_it_is_true_in_training_alone(layer, wrap, cls):
    model = compiled(wrap(layer(2, 1)), "adam", "mse", cls=cls)
    x, y = torch.randn(4, 2), torch.zeros(4, 1)
    history = model.fit(x, y, verbose=0, validation_data=(x, y)).history
    assert (history["loss"], history["val_loss"]) == ([1], [0])
    assert not model.predict(x, verbose=0).any()
    assert (model(x).sum(), model(x, training=True).sum()) == (0, 4)
    assert not any(part._forward_pre_hooks for part in model.module.modules())


def test_a_caller_that_passes_it_has_the_last_word():
    class Sampling(nn.Sequential):
        def forward(self, x):
            return self[0](x, True) + self[0](x, training=True)

    model = kt.Model(Sampling(AddsMode(2, 1)))
    np.testing.assert_equal(model.predict(torch.randn(4, 2), verbose=0), 2)


@pytest.mark.cpu_only
def test_an_export_has_it_false(tmp_path):
    x = torch.randn(4, 2)
    kt.Model(nn.Sequential(AddsMode(2, 1))).export(tmp_path / "a.pt2", x)
    assert not torch.export.load(tmp_path / "a.pt2").module()(x).any()
