"""Layers that are told to stay as they are, in Keras's words or in torch's."""

import copy

import numpy as np
import pytest
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.support.plain import compiled, table, weights


def network():
    base = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 8))
    return nn.Sequential(base, nn.Linear(8, 3))


def model_of(net):
    return compiled(net, "sgd", "cross_entropy", learning_rate=0.1)


def changed(model, *callbacks):
    """Return the layers whose weights or statistics a fit moves."""
    before = weights(model.module)
    model.fit(*table(), 5, 2, 0, list(callbacks), validation_data=table())
    after = weights(model.module)
    return {key.rpartition(".")[0] for key in before if not before[key].equal(after[key])}


@pytest.mark.parametrize("when", ["before the model", "before compile", "after compile", "in fit"])
def test_a_layers_trainable_freezes_it(when):
    net, callbacks = network(), []

    def freeze(*_):
        net[0].trainable = False

    when == "before the model" and freeze()
    model = kt.Model(net)
    when == "before compile" and freeze()
    model.compile("sgd", "cross_entropy", learning_rate=0.1)
    when == "after compile" and freeze()
    if when == "in fit":
        callbacks.append(LambdaCallback(on_epoch_begin=freeze))
    assert changed(model, *callbacks) == {"1"}


def test_the_stages_of_fine_tuning_each_mean_what_they_do_in_keras(tmp_path):
    model = model_of(net := network())
    net[0].trainable, net[0][3].trainable = False, True
    assert changed(model) == {"0.3", "1"}
    model.save(tmp_path / "model.h5")
    for other in (kt.load_model(tmp_path / "model.h5"), copy.deepcopy(model)):
        assert changed(other) == {"0.3", "1"}
    net[0].trainable = False
    assert changed(model) == {"1"}
    net[0].trainable, net[0][0].trainable = True, False
    assert changed(model) == {"0.1", "0.3", "1"}
    net[0].trainable = True
    assert changed(model) == {"0.0", "0.1", "0.3", "1"}
    net[0].trainable = False
    model.unfreeze("0.0")
    assert changed(model) == {"0.0", "1"}


@pytest.mark.parametrize("kind", [int, np.bool_, np.int64])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_flag_may_be_a_number_or_a_numpy_boolean(kind, is_early):
    net = network()
    model = None if is_early else model_of(net)
    net[0].trainable = kind(0)
    assert changed(model := model or model_of(net)) == {"1"}
    net[0].trainable = kind(1)
    assert changed(model) == {"0.0", "0.1", "0.3", "1"}


def test_a_count_that_is_named_trainable_is_left_as_it_is():
    net = network()
    net.trainable, net[0].trainable = 2, 1
    model = model_of(net)
    model.freeze("0")
    assert changed(model) == {"1"}
    assert (net.trainable, net[0].trainable) == (2, 1)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_parameters_trainable_freezes_it_until_something_unfreezes_it(is_early):
    def moves():
        before = net[1].weight.detach().clone()
        assert "1" in changed(model)  # The bias trains throughout.
        return not net[1].weight.equal(before)

    net = network()
    model = None if is_early else model_of(net)
    net[1].weight.trainable = False
    model = model or model_of(net)
    assert not moves()
    model.unfreeze()
    assert moves()
    net[1].weight.trainable = False
    assert not moves()
    net[1].weight.trainable = True
    assert moves()


def test_a_layers_own_trainable_unfreezes_nothing():
    net = network()
    net[0].trainable = True
    net[0][0].requires_grad_(False)
    assert changed(model_of(net)) == {"0.1", "0.3", "1"}


@pytest.mark.parametrize(
    ("hold", "expected"),
    [
        (lambda net: net[0][1].requires_grad_(False).eval(), {"0.0", "0.3", "1"}),
        (lambda net: net[0].requires_grad_(False).eval(), {"1"}),
        (lambda net: net.eval()[0].requires_grad_(False), {"1"}),
        (lambda net: net.eval(), {"0.0", "0.1", "0.3", "1"}),
        (lambda net: net[0].requires_grad_(False), {"0.1", "1"}),
    ],
    ids=["the layer", "the backbone", "all in eval mode", "nothing frozen", "not in eval mode"],
)
def test_a_batch_norm_that_is_frozen_and_in_eval_mode_stays(hold, expected):
    hold(net := network())
    model = model_of(net)
    wake = LambdaCallback(on_epoch_end=lambda *_: net.train())
    assert changed(model, wake) == expected


def test_a_resting_backbone_has_no_dropout_until_it_is_unfrozen():
    net, modes = network(), []
    net[0].requires_grad_(False).eval()
    net[0][2].register_forward_hook(lambda layer, *_: modes.append(layer.training))
    model = model_of(net)
    model.train_on_batch(*table())
    model.unfreeze()
    model.train_on_batch(*table())
    assert modes == [False, True]


def test_a_batch_norm_alone_in_eval_mode_keeps_its_statistics_and_trains_its_weights():
    net = network()
    net[0][1].eval()
    assert "0.1" in changed(model_of(net))
    assert not net[0][1].running_mean.any()


def test_a_part_in_eval_mode_whose_weights_train_is_refused():
    net = network()
    net[0].eval()
    model = model_of(net)
    with pytest.raises(ValueError, match=r"model.module.train\(\).*model.freeze\('0.1'\)"):
        changed(model)
    net.train()
    assert changed(model) == {"0.0", "0.1", "0.3", "1"}
