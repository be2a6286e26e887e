"""What the tabular estimators make of missing numbers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from kerastorch.sklearn import TabularClassifier, TabularRegressor
from kerastorch.sklearn._tabular_gaps import learn_guesses

SMALL = {"members": 3, "width": 8, "epochs": 2, "random_state": 0}


def orders(count=500):
    rng = np.random.default_rng(0)
    net, postage, noise = rng.normal(size=(3, count))
    X = pd.DataFrame({"net": net, "postage": postage, "noise": noise})
    X["total"] = net + postage + rng.normal(0, 0.05, count)
    return X, 10 * X.total + rng.normal(0, 0.1, count)


@pytest.mark.cpu_only
def test_a_guess_is_the_ridge_regression_on_the_columns_that_explain_it():
    X = orders()[0].to_numpy()
    X = (X - X.mean(0)) / X.std(0)
    guesses = learn_guesses(X, [False, True, True, True])
    assert [set(one) for one in guesses["partners"]] == [{0}, {0, 3}, {2}, {0, 1}]
    reference = Ridge(0.01 * len(X)).fit(X[:, guesses["partners"][3, :2]], X[:, 3])
    assert guesses["slopes"][3] == pytest.approx([*reference.coef_, 0, 0])


@pytest.mark.cpu_only
def test_a_stray_cell_in_a_new_row_is_filled_from_the_rest_of_that_row():
    X, y = orders()
    fitted = TabularRegressor(**SMALL).fit(X, y)
    assert fitted.score(X.assign(total=np.nan), y) > 0.98
    rows = X[:20].assign(total=np.nan).mask(np.arange(80).reshape(20, 4) % 7 == 0)
    alone = [fitted.predict(rows[place : place + 1])[0] for place in range(20)]
    np.testing.assert_allclose(fitted.predict(rows), alone, rtol=1e-10)


def test_a_few_gaps_are_marked_only_if_the_target_tells_them_apart():
    X, _ = orders(1000)
    is_fraud = np.arange(1000) < 8
    dirty = X.assign(net=X.net.mask(is_fraud), noise=X.noise.mask(np.arange(1000) > 991))
    fitted = TabularClassifier(**SMALL).fit(dirty, is_fraud)
    assert [one["part"] for one in fitted._encoding["categories"]] == [0]
    assert fitted.predict(X[500:].assign(net=np.nan)).all()


@pytest.mark.parametrize(
    "unknown", [[], ["area"], ["town"], ["net"], ["area", "town", "net", "gross"]]
)
def test_intervals_allow_for_cells_that_were_never_unknown_in_training(unknown):
    rng = np.random.default_rng(0)
    area, net, noise = rng.normal(size=(3, 1500))
    X = pd.DataFrame({"area": area, "town": rng.choice(list("abcd"), 1500), "net": net})
    X["gross"] = net + rng.normal(0, 0.2, 1500)
    y = 5 * area + 5 * net + 6 * X.town.map({"a": 0, "b": 1, "c": 1.2, "d": 2}) + noise
    fitted = TabularRegressor(**SMALL).fit(X[:500], y[:500])
    new = X[500:].assign(**{name: "Ely" if name == "town" else np.nan for name in unknown})
    low, high = (ends := fitted.predict_interval(new)).T
    assert 0.85 < y[500:].between(low, high).mean() < (1.01 if unknown == ["town"] else 0.97)
    np.testing.assert_allclose(fitted.predict_interval(new[7:8]), ends[7:8], atol=1e-3)


def test_a_few_stray_cells_in_training_do_not_spoil_a_precise_regression():
    X = np.random.default_rng(0).normal(size=(700, 3))
    y = 10 * X[:, 0] + 5 * np.sin(2 * X[:, 1]) + 0.3 * X[:, 2] * X[:, 0]
    y += np.random.default_rng(1).normal(0, 0.3, 700)
    dirty = X[:400].copy()
    dirty[dirty[:, 0].argmax(), 0] = np.nan
    errors = [
        (TabularRegressor(**SMALL).fit(one, y[:400]).predict(X[400:]) - y[400:]).std()
        for one in (X[:400], dirty)
    ]
    assert errors[1] < 1.15 * errors[0]
