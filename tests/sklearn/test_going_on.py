"""`partial_fit` and `warm_start`."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from kerastorch.callbacks import LambdaCallback, LearningRateScheduler
from kerastorch.schedules import WarmupLinear
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Constant, Net, blobs, weights

IN_ORDER = {**QUICK, "shuffle": False, "batch_size": 30, "epochs": 4}


def steps(estimator):
    return {int(state["step"]) for state in estimator.model_.optimizer.state.values()}


def test_partial_fit_on_chunks_and_warm_starts_equal_one_fit():
    X, y = blobs()
    whole = TorchClassifier(**IN_ORDER).fit(X, y)
    chunked = TorchClassifier(**IN_ORDER)
    for rows in np.split(np.arange(90), 3) * 4:
        chunked.partial_fit(X[rows], y[rows], classes=[2, 1, 0])
    warm = TorchClassifier(warm_start=True, **IN_ORDER).set_params(epochs=2).fit(X, y).fit(X, y)

    assert_allclose(weights(chunked), weights(whole), atol=1e-12)
    assert_allclose(weights(warm), weights(whole), atol=1e-12)
    assert warm.history_["loss"] == pytest.approx(whole.history_["loss"])
    assert (chunked.n_iter_, warm.n_iter_) == (12, 4)


def test_a_rate_of_zero_keeps_the_weights_and_the_moments():
    X, y = blobs()
    classifier = TorchClassifier(Net, **QUICK).fit(X, y)
    before = weights(classifier)
    classifier.set_params(learning_rate=0).partial_fit(X, y)
    assert_array_equal(weights(classifier), before)
    assert steps(classifier) == {16}


def test_new_settings_act_as_they_would_on_a_plain_optimizer():
    X, y = np.zeros((1, 1)), [3.0]
    regressor = TorchRegressor(Constant, learning_rate=0.1).partial_fit(X, y)
    regressor.set_params(learning_rate=0.5, optimizer__weight_decay=2.0, loss="mae").partial_fit(
        X, y
    )

    value = torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.Adam([value], 0.1)
    (value - 3).square().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0].update(lr=0.5, weight_decay=2.0)
    (value - 3).abs().backward()
    optimizer.step()
    assert_allclose(regressor.predict(X), value.detach(), rtol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        ("adam", {"optimizer": "rmsprop"}),
        ("adam", {"optimizer__amsgrad": True}),
        ("rmsprop", {"optimizer__momentum": 0.9}),
    ],
)
def test_an_optimizer_that_needs_other_tensors_starts_afresh(optimizer, change):
    regressor = TorchRegressor(optimizer=optimizer, epochs=3).fit(*blobs())
    assert steps(regressor.set_params(**change).partial_fit(*blobs())) == {1}


def test_a_new_module_option_cannot_be_warm_started():
    classifier = TorchClassifier(warm_start=True, epochs=1).fit(*blobs())
    with pytest.raises(ValueError, match="module__width has changed.*warm_start=False"):
        classifier.set_params(module__width=4).fit(*blobs())


def test_partial_fit_checks_the_classes():
    X, y = blobs()
    with pytest.raises(ValueError, match="classes must be passed"):
        TorchClassifier().partial_fit(X, y)
    with pytest.raises(ValueError, match="balanced"):
        TorchClassifier(class_weight="balanced").partial_fit(X, y, [0, 1, 2])
    classifier = TorchClassifier().partial_fit(X[:1], y[:1], classes=[0, 1, 2, 5])
    assert classifier.predict_proba(X).shape == (90, 4)
    with pytest.raises(ValueError, match="differs from the fitted classes"):
        classifier.partial_fit(X, y, classes=[0, 1, 2])
    with pytest.raises(ValueError, match=r"labels \[3\]"):
        classifier.partial_fit(X, y + 1)


@pytest.mark.sweep
def test_a_heavy_chunk_counts_for_more_than_a_light_one():
    regressor = TorchRegressor(Constant, optimizer="sgd", learning_rate=0.03)
    for _ in range(50):
        regressor.partial_fit([[0]], [10], [1]).partial_fit([[0]], [0], [9])
    assert regressor.predict([[0]]) == pytest.approx(1, abs=0.15)


def test_the_first_chunk_fixes_the_scaling_of_the_target():
    regressor = TorchRegressor().partial_fit([[0], [1]], [10, 30]).partial_fit([[2]], [50])
    assert (regressor.target_mean_, regressor.target_scale_) == (20, 10)


def test_each_call_draws_new_dropout_and_a_pickle_goes_on_alike():
    X, y = blobs()
    classifier = TorchClassifier(module__dropout=0.5, learning_rate=0, random_state=0)
    classifier.partial_fit(X, y, [0, 1, 2])
    restored = pickle.loads(pickle.dumps(classifier))
    first, second = classifier.partial_fit(X, y).history_["loss"]
    assert first != pytest.approx(second)
    assert restored.partial_fit(X, y).history_["loss"] == [first, second]


def test_schedules_move_on_from_call_to_call():
    by_epoch = TorchRegressor(callbacks=[LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1))])
    linear = TorchRegressor(learning_rate=0.1, scheduler=WarmupLinear(0, total_steps=4))
    for _ in range(2):
        by_epoch.partial_fit(*blobs())
        linear.partial_fit(*blobs())
    assert by_epoch.history_["learning_rate"] == pytest.approx([0.1, 0.05])
    assert linear.history_["learning_rate"] == pytest.approx([0.1, 0.075])
    with pytest.raises(ValueError, match="scheduler__total_steps"):
        TorchRegressor(scheduler=WarmupLinear()).partial_fit(*blobs())


def test_ctrl_c_keeps_what_has_been_trained():
    def interrupt(epoch, logs):
        if epoch == 15:
            raise KeyboardInterrupt

    X, y = blobs()
    classifier = TorchClassifier(callbacks=[LambdaCallback(interrupt)], **QUICK)
    with pytest.raises(KeyboardInterrupt):
        classifier.set_params(epochs=50).fit(X, y)
    assert (classifier.n_iter_, classifier.score(X, y)) == (15, 1)
