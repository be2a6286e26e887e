import numpy as np
import pytest
import torch
from torch.nn import functional

import kerastorch as kt
from kerastorch.networks import TabularEnsemble, TabularModel

NUMBERS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
LEVELS = torch.arange(12)[:, None] % 5
EVERY = torch.arange(4).expand(12, 4)


def shaken(**options):
    network = TabularEnsemble(3, 2, n_levels=4, n_frequent=2, members=4, width=8, **options)
    network.adapt(NUMBERS)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter)
    return network


def test_a_new_network_is_its_linear_path():
    network = TabularEnsemble(3, 2, n_levels=4, members=4)
    slopes, effects, bias = torch.randn(3, 4, 2), torch.randn(4, 4, 2), torch.randn(4, 2)
    network.set_linear(slopes, effects, bias)
    effects = torch.cat([torch.zeros(1, 4, 2), effects])[LEVELS[:, 0]]
    expected = torch.einsum("rn,nmo->rmo", NUMBERS, slopes) + effects + bias
    torch.testing.assert_close(network(NUMBERS, LEVELS, EVERY), expected)


@pytest.mark.parametrize("logits_of", ["softmax", "sigmoid"])
def test_it_is_probabilities_that_are_averaged_and_smoothed(logits_of):
    network = shaken(logits_of=logits_of, smoothing=0.1)
    squash = torch.sigmoid if logits_of == "sigmoid" else torch.nn.Softmax(-1)
    expected = 0.9 * squash(network(NUMBERS, LEVELS, EVERY)).mean(1) + 0.05
    torch.testing.assert_close(squash(network(NUMBERS, LEVELS)), expected)


def test_a_row_trains_only_the_members_that_it_lists():
    model = TabularModel(shaken())
    model.compile("sgd", "mse", learning_rate=0.01)
    x = {"numbers": NUMBERS, "levels": LEVELS, "members": EVERY}
    before = model.predict(x, verbose=0)
    model.fit({**x, "members": EVERY[:, [0, 2]]}, torch.randn(12, 2), verbose=0)
    changed = (model.predict(x, verbose=0) != before).any((0, 2))
    assert changed.tolist() == [True, False, True, False]


def test_the_loss_weighs_each_members_row_and_has_the_penalty_only_in_training():
    network, y, weight = shaken(sparsity=0.5), torch.arange(12) % 2, torch.rand(12)
    outputs = network(NUMBERS, LEVELS, EVERY).transpose(1, 2)
    losses = functional.cross_entropy(outputs, y[:, None].expand(12, 4), reduction="none")
    expected, penalty = (losses.mean(1) * weight).mean().item(), network.penalty().item()
    model = TabularModel(network)
    model.compile("sgd", "cross_entropy")
    x = {"numbers": NUMBERS, "levels": LEVELS, "members": EVERY}
    assert model.test_on_batch(x, y, weight) == pytest.approx(expected, rel=1e-4)
    assert model.train_on_batch(x, y, weight) == pytest.approx(expected + penalty, rel=1e-4)


def test_a_plain_model_trains_it_on_numbers_alone():
    x = torch.rand(200, 1) * 4 - 2
    network = TabularEnsemble(1, 1, members=2, width=16)
    network.adapt(x)
    model = kt.Model(network)
    model.compile("adam", "mse", learning_rate=0.03)
    model.fit(x, x.abs(), batch_size=50, epochs=15, verbose=0)
    np.testing.assert_allclose(model.predict(x, verbose=0), x.abs(), atol=0.2)


@pytest.mark.parametrize("numbers", [torch.zeros(5, 2), torch.full((5, 3), torch.nan)])
def test_adapt_refuses_what_forward_could_not_take(numbers):
    with pytest.raises(ValueError, match="rows of 3 finite numbers"):
        TabularEnsemble(3, 1).adapt(numbers)
