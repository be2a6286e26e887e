from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from torch import nn

from kerastorch.callbacks import Callback, EarlyStopping
from kerastorch.schedules import StepDecay
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Net, blobs, weights


@pytest.mark.parametrize("optimizer", ["adamw", torch.optim.AdamW, partial(torch.optim.AdamW)])
def test_options_survive_cloning_and_reach_their_parts(optimizer):
    stopping = EarlyStopping("loss", patience=1)
    classifier = TorchClassifier(Net, optimizer=optimizer, callbacks=[stopping], module__width=5)
    classifier.set_params(epochs=1, optimizer__weight_decay=0.25, callbacks__0__patience=7)
    fitted = clone(classifier).fit(*blobs())

    assert fitted.model_.module.hidden.out_features == 5
    assert fitted.model_.optimizer.param_groups[0]["weight_decay"] == 0.25
    assert (fitted.callbacks_[0].patience, stopping.patience) == (7, 1)


def test_the_default_network_has_options():
    options = {"module__width": 5, "module__depth": 2, "module__activation": "tanh"}
    module = TorchRegressor(epochs=1, module__dropout=0.5, **options).fit(*blobs()).model_.module
    assert [type(layer) for layer in module] == [nn.Linear, nn.Tanh, nn.Dropout] * 2 + [nn.Linear]
    assert (module[3].in_features, module[2].p) == (5, 0.5)


@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss, nn.CrossEntropyLoss(), nn.functional.cross_entropy]
)
def test_options_reach_the_loss(loss):
    X, y = blobs()
    fitted = TorchClassifier(loss=loss, loss__label_smoothing=0.3, **QUICK).fit(X, y)
    reference = TorchClassifier(loss=nn.CrossEntropyLoss(label_smoothing=0.3), **QUICK).fit(X, y)
    assert_allclose(weights(fitted), weights(reference), atol=1e-9)


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [
        (torch.optim.lr_scheduler.StepLR, {"scheduler__step_size": 1, "scheduler__gamma": 0.5}),
        (StepDecay, {"scheduler__decay_steps": 1, "scheduler__decay_rate": 0.5}),
        (StepDecay(5, 0.5), {"scheduler__decay_steps": 1}),
    ],
)
def test_options_reach_the_scheduler(scheduler, options):
    classifier = TorchClassifier(scheduler=scheduler, **options)
    classifier.set_params(epochs=3, learning_rate=0.1).fit(*blobs())
    assert classifier.history_["learning_rate"] == pytest.approx([0.1, 0.05, 0.025])


def test_a_callback_works_out_its_attributes_from_the_new_option():
    class StopAfter(Callback):
        def __init__(self, epochs):
            self.epochs, self.last = epochs, epochs - 1

        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = epoch == self.last

    assert (
        TorchClassifier(callbacks=StopAfter(9), callbacks__0__epochs=2).fit(*blobs()).n_iter_ == 2
    )


def test_deep_parameters_list_the_options_and_can_be_set_back():
    classifier = TorchClassifier(Net, callbacks=[EarlyStopping("loss", patience=4)], **QUICK)
    params = classifier.get_params()
    assert (params["module__width"], params["callbacks__0__patience"]) == (8, 4)
    assert params["optimizer__weight_decay"] == 0
    again = clone(classifier).set_params(**params)
    assert_array_equal(weights(again.fit(*blobs())), weights(classifier.fit(*blobs())))


def test_an_estimator_shows_its_options():
    classifier = TorchClassifier(epochs=1, module__width=3).fit(*blobs())
    assert repr(classifier) == "TorchClassifier(epochs=1, module__width=3)"
    assert "module__width" in estimator_html_repr(classifier)


@pytest.mark.parametrize(
    ("given", "name", "message"),
    [
        ({}, "module__typo", "options are: .*width"),
        ({"module": Net}, "module__widht", "Did you mean 'width'"),
        ({"module": Net(4, 3)}, "module__width", "already built"),
        ({}, "optimizer__momentum", "options are: .*betas"),
        ({}, "optimizer__params", "no option 'params'"),
        ({"loss": "cross_entropy"}, "loss__label_smoothing", "Pass a class"),
        ({}, "scheduler__gamma", "scheduler is None"),
        ({"callbacks": [EarlyStopping()]}, "callbacks__0__wait", "options are: .*patience"),
        ({"callbacks": [EarlyStopping()]}, "callbacks__1__patience", "callbacks__0__"),
        ({}, "epochs__first", "must start with"),
    ],
)
def test_a_name_that_cannot_take_effect_is_an_error(given, name, message):
    with pytest.raises(ValueError, match=f"{name} would have no effect.*{message}"):
        TorchClassifier(**given).set_params(**{name: 1})
    classifier = TorchClassifier(**given, **{name: 1})
    with pytest.raises(ValueError, match=f"{name} would have no effect"):
        classifier.fit(*blobs())


def test_a_misspelt_parameter_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'epochs'"):
        TorchClassifier(epoch=3)
    with pytest.raises(ValueError, match="Did you mean 'epochs'"):
        TorchClassifier().set_params(epoch=3)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("module", "mlp", "torch.nn.Module"),
        ("module", nn.Linear, "module__in_features"),
        ("module", lambda: 3, "torch.nn.Module"),
        ("module__width", 0, "whole number"),
        ("module__activation", "rellu", "relu"),
        ("optimizer", "adan", "adam"),
        ("optimizer", None, "a class"),
        ("optimizer", torch.optim.SGD(Net(4, 3).parameters()), "a class"),
        ("learning_rate", -1, "0 or more"),
        ("loss", "entropy", "cross_entropy"),
        ("loss", ["mse", "mae"], "one name"),
        ("metrics", 3, "name"),
        ("epochs", 2.5, "whole number"),
        ("batch_size", "big", "auto"),
        ("shuffle", "yes", "True"),
        ("validation_split", 1.0, "below 1"),
        ("callbacks", [print], "Callback"),
        ("class_weight", "even", "balanced"),
        ("class_weight", {"0": 2}, "labels"),
        ("class_weight", {0: -2}, "0 or more"),
        ("scale_target", "yes", "auto"),
        ("scheduler", "cosine", "kerastorch.schedules"),
        ("from_logits", "yes", "True"),
        ("global_clipnorm", 0, "above 0"),
        ("device", "gpu", "cuda"),
        ("precision", "half", "mixed"),
        ("jit_compile", "yes", "True"),
        ("warm_start", "yes", "True"),
        ("random_state", -1, "RandomState"),
        ("verbose", "loud", "auto"),
    ],
)
def test_a_bad_value_fails_in_fit_with_its_name_and_what_it_may_be(name, value, allowed):
    estimator = (TorchRegressor if name == "scale_target" else TorchClassifier)(**{name: value})
    X, y = blobs()
    with pytest.raises((TypeError, ValueError), match=name.removesuffix("s")) as caught:
        estimator.fit(X, y)
    assert allowed in str(caught.value)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


def test_numpy_numbers_from_a_search_are_accepted():
    numbers = {"epochs": np.int64(2), "batch_size": np.int64(16), "module__width": np.int64(4)}
    classifier = TorchClassifier(learning_rate=np.float32(0.5), shuffle=np.True_, **numbers)
    assert classifier.fit(*blobs()).history_["learning_rate"] == [0.5, 0.5]


def test_a_failed_fit_leaves_the_earlier_one_whole():
    X, y = blobs()
    classifier = TorchClassifier(**QUICK).fit(X, y)
    with pytest.raises(ValueError, match="val_loss"):
        classifier.set_params(callbacks=[EarlyStopping()]).fit(X[:, :2], y + 10)
    assert_array_equal(classifier.predict(X), y)
