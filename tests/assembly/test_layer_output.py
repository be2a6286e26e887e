"""`predict(layer=...)`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch import preprocessing as prep


def test_a_layers_output_is_from_before_an_in_place_activation_and_in_the_modules_units():
    encoder = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(inplace=True), nn.Flatten())
    x = torch.randn(9, 2, 4, 4)
    expected = encoder[0](x).detach()
    scaler = prep.Standardize().adapt(100 + torch.randn(9, 1))
    model = kt.Model(nn.Sequential(encoder, nn.Linear(12, 1)), target_preprocessor=scaler)

    np.testing.assert_allclose(model.predict(x, 4, 0, layer="0.0"), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(x, verbose=0, layer="0.0"), expected, atol=1e-6)
    np.testing.assert_allclose(next(model.iter_predict(x, layer="0.0")), expected, atol=1e-6)
    assert not encoder[0]._forward_hooks


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder, self.gru = nn.TransformerEncoder(block, 1), nn.GRU(4, 5)
        self.relu, self.spare = nn.ReLU(), nn.Identity()

    def forward(self, x):
        x = self.encoder(x, src_key_padding_mask=x[..., 0] == 0)
        return self.relu(self.relu(self.gru(x.transpose(0, 1))[0][-1]))


def test_sequence_layers_give_one_row_a_sample_though_there_are_as_many_steps():
    module, x = Tagger().eval(), torch.randn(3, 3, 4)
    x[:, 2] = 0
    encoded = module.encoder(x, src_key_padding_mask=x[..., 0] == 0)
    sequence, state = (one.detach().transpose(0, 1) for one in module.gru(encoded.transpose(0, 1)))
    model = kt.Model(copy.deepcopy(module))

    found = model.predict(x, verbose=0, layer="encoder.layers.0")
    np.testing.assert_allclose(found, encoded.detach(), atol=1e-5)
    found = model.predict(x, verbose=0, layer="gru")
    torch.testing.assert_close(tuple(map(torch.tensor, found)), (sequence, state))


@pytest.mark.parametrize(
    ("layer", "words"), [("relu", "ran 2 times"), ("spare", "ran 0 times"), ("gur", "no layer")]
)
def test_a_layer_with_no_one_output_is_refused(layer, words):
    with pytest.raises(ValueError, match=words):
        kt.Model(Tagger()).predict(torch.randn(2, 3, 4), verbose=0, layer=layer)


class Turned(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows_first, self.steps_first = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.steps_first(self.rows_first(x).transpose(0, 1)).mean(0)


@pytest.mark.parametrize(("rows", "batch_size"), [(8, 4), (7, 4), (7, 3), (2, 1)])
def test_any_layer_that_has_its_steps_first_gives_one_row_a_sample(rows, batch_size):
    module, x = Turned(), torch.randn(rows, 4, 2)
    first = module.rows_first(x).detach()
    expected = {"rows_first": first, "steps_first": module.steps_first(first).detach()}
    for layer, values in expected.items():
        found = kt.Model(module).predict(x, batch_size, verbose=0, layer=layer)
        np.testing.assert_allclose(found, values, atol=1e-6)
