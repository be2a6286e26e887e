"""The Gaussian processes of the tabular estimators, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel
from sklearn.metrics import log_loss, r2_score

from kerastorch.sklearn import TabularClassifier, TabularRegressor
from kerastorch.sklearn._tabular_kernels import fit_kernels
from kerastorch.sklearn._tabular_priors import _LEAST_NOISE, Prior, _gradient
from tests.sklearn.test_tabular_trees import problem_of

SMALL = {"members": 4, "width": 8, "epochs": 1, "random_state": 0}


def matern(scales, variance):
    return ConstantKernel(variance) * Matern(3**0.5 / scales, nu=1.5)


def outputs_of(kernels, X):
    numbers, levels = torch.tensor(X, dtype=torch.float32), torch.zeros(len(X), 0).long()
    return kernels(kernels.features(numbers, levels))[..., 0].numpy()


@pytest.mark.cpu_only
def test_the_gradient_is_that_of_scikit_learns_marginal_likelihood():
    X, y = np.split(np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32), [3], 1)
    scales = np.array([0.5, 1, 2], np.float32)
    linear = ConstantKernel(0.09) * DotProduct(0, "fixed") + ConstantKernel(1, "fixed")
    kernel = matern(scales, 0.7) + linear + WhiteKernel(0.2)
    process = GaussianProcessRegressor(kernel, alpha=_LEAST_NOISE, optimizer=None).fit(X, y)
    _, expected = process.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    prior = Prior(scales, np.full(3, 0.3, np.float32), 0.7, 0.2 + _LEAST_NOISE)
    (curved, straight), (variance, noise) = _gradient(X, y, np.ones(40), prior)
    # Its parameters are variances and lengths, and ours standard deviations and their inverses.
    found = [-variance / 2, *curved, -straight.sum() / 2, -noise / 2]
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.cpu_only
def test_the_waves_add_up_to_the_matern_kernel():
    rng, scales = np.random.default_rng(0), np.array([0.5, 2])
    X = rng.normal(size=(10, 2))
    frequencies, sizes = Prior(scales, scales, 3.0, 1.0).draw_waves(50_000, rng)
    waves = np.exp(1j * X @ frequencies) * sizes
    np.testing.assert_allclose((waves @ waves.T.conj()).real, matern(scales, 3)(X), atol=0.06)


@pytest.mark.cpu_only
def test_a_member_learns_nothing_from_the_rows_that_it_holds_out():
    rng, rows = np.random.default_rng(0), np.arange(200)
    X, noise = rng.normal(size=(200, 60)), rng.normal(size=200)
    outputs = outputs_of(fit_kernels(problem_of(X, noise), 4), X)
    assert abs(np.corrcoef(noise, outputs[rows, rows % 4])[0, 1]) < 0.2
    assert np.corrcoef(noise, outputs[rows, (rows + 1) % 4])[0, 1] > 0.5


@pytest.mark.cpu_only
def test_a_multiplicative_target_keeps_its_mean():
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(1500, 2))
    mean = X[:, 0] ** 0.5 / X[:, 1] ** 0.3
    y = mean * rng.lognormal(-0.32, 0.8, 1500)
    kernels = fit_kernels(problem_of(X, y), 4)
    assert (kernels.logs[0] > 0).all()
    assert kernels.output_logs[0] > 0
    assert outputs_of(kernels, X).mean() == pytest.approx(mean.mean(), rel=0.05)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [0, 2, 3])
def test_smooth_interactions_in_a_small_table_are_learned_as_by_an_exact_process(classes):
    X, y = make_friedman1(1150, 7, noise=0.3, random_state=0)
    kernel, old, new = matern(np.ones(7), 1), slice(150), slice(150, None)
    if classes:
        y = np.digitize(y, np.quantile(y, np.arange(1, classes) / classes))
        fitted = TabularClassifier(**SMALL).fit(X[old], y[old])
        reference = GaussianProcessClassifier(matern(np.ones(1), 1)).fit(X[old], y[old])
        errors = [log_loss(y[new], one.predict_proba(X[new])) for one in (fitted, reference)]
    else:
        fitted = TabularRegressor(**SMALL).fit(X[old], y[old])
        reference = GaussianProcessRegressor(kernel + WhiteKernel(), normalize_y=True)
        reference.fit(X[old], y[old])
        errors = [1 - r2_score(y[new], one.predict(X[new])) for one in (fitted, reference)]
    assert errors[0] < errors[1] * (1 if classes else 2)
    assert fitted.feature_importances_[[0, 1, 3]].min() > 2 * fitted.feature_importances_[5:].max()


@pytest.mark.cpu_only
def test_a_fitted_model_does_not_grow_with_its_rows():
    X, y = make_friedman1(900, 5, random_state=0)
    modules = (TabularRegressor(**SMALL).fit(X[:n], y[:n]).model_.module for n in (300, 900))
    few, many = ([one.shape for one in module.kernels.buffers()] for module in modules)
    assert few == many


@pytest.mark.cpu_only
@pytest.mark.parametrize("split", [0.0, 0.2])
def test_a_fit_works_where_float64_is_the_default(split):
    X, y = make_friedman1(300, 5, random_state=0)
    torch.set_default_dtype(torch.float64)
    try:
        fitted = TabularRegressor(validation_split=split, **SMALL).fit(X[:200], y[:200])
    finally:
        torch.set_default_dtype(torch.float32)
    assert fitted.score(X[200:], y[200:]) > 0.95


@pytest.mark.cpu_only
@pytest.mark.parametrize("time_column", [None, "day"])
def test_later_rows_go_by_their_cause_where_the_date_stood_in_for_it(time_column):
    rng, day = np.random.default_rng(0), np.repeat(np.arange(400), 2)
    demand = np.sin(day / 25)
    y = demand + rng.normal(0, 0.1, 800)
    X = pd.DataFrame({"day": day, "bookings": demand + rng.normal(0, 0.35, 800)})
    X = X if time_column else X.assign(day=pd.to_datetime(day, unit="D"))
    fitted = TabularRegressor(time_column=time_column, **SMALL).fit(X[:600], y[:600])
    assert fitted.model_.module.kernels.share > 0.5
    assert fitted.score(X[600:], y[600:]) > 0  # Staying at the last level gives -5.
