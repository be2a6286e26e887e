import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kerastorch.sklearn import TorchRegressor
from tests.sklearn.networks import QUICK, Constant, Net, blobs


@pytest.mark.sweep
def test_the_default_regressor_is_good_on_diabetes():
    pipeline = make_pipeline(StandardScaler(), TorchRegressor(random_state=0))
    folds = KFold(5, shuffle=True, random_state=0)
    assert cross_val_score(pipeline, *load_diabetes(return_X_y=True), cv=folds).mean() >= 0.42


@pytest.mark.parametrize("shape", [(90,), (90, 1), (90, 3)])
def test_predictions_have_the_shape_of_y(shape):
    X, _ = blobs()
    assert TorchRegressor(epochs=1).fit(X, np.random.rand(*shape)).predict(X).shape == shape


def test_the_default_network_does_not_care_about_the_units_of_y():
    X, _ = blobs()
    y, scale, shift = X[:, :2], np.array([1e6, 1e-6]), np.array([1e9, 1.0])
    plain = TorchRegressor(**QUICK).fit(X, y).predict(X)
    moved = TorchRegressor(**QUICK).fit(X, y * scale + shift).predict(X)
    assert_allclose((moved - shift) / scale, plain, atol=1e-6)


@pytest.mark.parametrize(("scale_target", "first_loss"), [(False, 10_001), (True, 1)])
def test_a_users_module_sees_y_as_scale_target_asks(scale_target, first_loss):
    regressor = TorchRegressor(Constant, epochs=1, scale_target=scale_target)
    assert regressor.fit([[0], [0]], [99, 101]).history_["loss"] == [pytest.approx(first_loss)]


def test_a_constant_target_is_predicted():
    X, _ = blobs()
    regressor = TorchRegressor(**QUICK).set_params(epochs=60).fit(X, np.full(90, 1e4 / 3))
    assert regressor.target_scale_ == 1
    assert_allclose(regressor.predict(X), 1e4 / 3, atol=0.5)


def test_sample_weight_gives_the_weighted_mean():
    regressor = TorchRegressor(Constant, optimizer="lbfgs", epochs=2)
    assert_allclose(regressor.fit([[0], [0]], [0, 10], [9, 1]).predict([[0]]), [1], atol=1e-3)


@pytest.mark.sweep
def test_a_poisson_loss_predicts_counts_rather_than_their_logarithm():
    regressor = TorchRegressor(loss="poisson", module__depth=0, **QUICK)
    regressor.set_params(learning_rate=0.1, epochs=150).fit(np.zeros((3, 1)), [1, 2, 9])
    assert_allclose(regressor.predict([[0]]), [4], rtol=0.01)


def test_a_loss_of_logarithms_gets_no_scaling():
    X, y = blobs()
    assert TorchRegressor(loss="poisson", epochs=1).fit(X, y + 500).target_mean_ == 0
    with pytest.raises(ValueError, match="scale_target=False"):
        TorchRegressor(loss="poisson", scale_target=True).fit(X, y + 5)


def test_a_module_with_the_wrong_number_of_outputs_is_refused():
    with pytest.raises(ValueError, match="gives 2 outputs a sample, but y has 1"):
        TorchRegressor(Net(4, 2)).fit(*blobs())


def test_divergence_is_an_error_rather_than_nan_predictions():
    X, y = blobs()
    with pytest.raises(ValueError, match="diverged.*learning_rate"):
        TorchRegressor(optimizer="sgd", learning_rate=1e6, epochs=30).fit(X, y)
