"""Torch's errors gain the layer and the fix, and following the fix works."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import compiled

CALLS = {
    "fit": lambda model, x: model.fit(x, torch.zeros(len(x), 1), 2, verbose=0, shuffle=False),
    "predict": lambda model, x: model.predict(x, verbose=0),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def with_head(*layers):
    return compiled(nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(1)), "adam", "mse")


@each_call
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d, (4, 7, 3)),
        (nn.Conv2d, (4, 5, 5, 3)),
        (nn.Conv3d, (4, 2, 2, 2, 3)),
        (lambda _, *sizes: nn.Conv1d(1, *sizes), (4, 7)),
        (lambda _, *sizes: nn.Conv2d(1, *sizes), (4, 5, 5)),
    ],
)
def test_the_advice_for_channels_works(call, layer, shape):
    model, x = with_head(layer(3, 2, 1)), np.ones(shape, "float32")
    with pytest.raises(RuntimeError, match=r"The layer '0' \(Conv") as caught:
        call(model, x)
    fix = re.search(r"pass (x\.transpose\(.*?\)|x\[.*?\])", str(caught.value))[1]
    call(model, eval(fix))


@each_call
def test_a_recurrent_layers_tuple_is_explained(call):
    model = compiled(nn.Sequential(nn.LSTM(3, 2), nn.Linear(2, 1)), "adam", "mse")
    with pytest.raises(TypeError, match=r"The layer '1' \(Linear\) is given a tuple"):
        call(model, torch.ones(4, 5, 3))


@each_call
@pytest.mark.parametrize("bad", [7, -1])
def test_an_id_outside_an_embedding_is_named_in_any_batch(call, bad):
    with pytest.raises(IndexError, match=rf"'0' \(Embedding\).* 0 to 4, but is given the id {bad}"):
        call(with_head(nn.Embedding(5, 2)), torch.tensor([[0], [1], [2], [bad]]))


class Slope(nn.Linear):
    enables = False

    def forward(self, x):
        with torch.set_grad_enabled(self.enables or torch.is_grad_enabled()):
            x = x.detach().requires_grad_()
            return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]


def test_a_gradient_in_forward_during_validation_is_explained():
    model, x = compiled(nn.Sequential(Slope(2, 1)), "adam", "mse"), torch.randn(4, 2)
    with pytest.raises(RuntimeError, match=r"'0' \(Slope\) takes a gradient.*enable_grad"):
        model.fit(x, x, verbose=0, validation_data=(x, x))
    model.module[0].enables = True
    assert "val_loss" in model.fit(x, x, verbose=0, validation_data=(x, x)).history


def test_predict_proba_pads_as_its_error_says():
    model, batches = kt.Model(nn.Embedding(5, 3)), [torch.ones(2, n).long() for n in (2, 4)]
    model.compile("adam", "cross_entropy", class_axis=-1)
    with pytest.raises(ValueError, match="pad_value="):
        model.predict_proba(iter(batches), verbose=0)
    found = model.predict_proba(iter(batches), verbose=0, pad_value=0)
    np.testing.assert_allclose(found.sum(2), [[1, 1, 0, 0]] * 2 + [[1] * 4] * 2, atol=1e-6)


@each_call
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"mode": "sum"}, {"mode": "max"}])
def test_an_id_outside_an_embedding_bag_is_named(call, options):
    with pytest.raises(RuntimeError, match=r"0 to 4, but is given the id 7.*max_tokens"):
        call(with_head(nn.EmbeddingBag(5, 2, **options)), torch.tensor([[0], [1], [2], [7]]))


def test_a_window_without_its_batch_axis_is_explained():
    class LastStep(nn.Module):
        def forward(self, x):
            return x[:, -1, :]

    model, x = kt.Model(LastStep()), np.ones((5, 3))
    with pytest.raises(IndexError, match=r"np\.asarray\(x\)\[None\]"):
        model.predict(x, verbose=0)
    assert model.predict(np.asarray(x)[None], verbose=0).shape == (1, 3)
