import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import loguniform, randint
from sklearn import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.ensemble import StackingClassifier
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    RandomizedSearchCV,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Constant, Net, blobs

pytestmark = pytest.mark.sweep


def test_the_default_classifier_is_good_on_wine():
    pipeline = make_pipeline(StandardScaler(), TorchClassifier(random_state=0))
    folds = KFold(5, shuffle=True, random_state=0)
    assert cross_val_score(pipeline, *load_wine(return_X_y=True), cv=folds).mean() > 0.97


def test_a_column_transformer_feeds_mixed_columns():
    colour, size = np.random.choice(["red", "green", "blue"], 120), np.random.rand(120) * 1000
    frame = pd.DataFrame({"colour": colour, "size": size})
    y = size + 1000 * (colour == "red")
    columns = make_column_transformer((OneHotEncoder(), ["colour"]), (StandardScaler(), ["size"]))
    pipeline = make_pipeline(columns, TorchRegressor(**QUICK).set_params(epochs=40))
    assert pipeline.fit(frame[:90], y[:90]).score(frame[90:], y[90:]) > 0.95


def test_the_input_width_follows_a_grid_over_pca():
    def input_width(pipeline, X, y):
        return pipeline[-1].model_.module.hidden.in_features

    pipeline = make_pipeline(PCA(), TorchClassifier(Net, epochs=1))
    search = GridSearchCV(pipeline, {"pca__n_components": [1, 3]}, cv=2, scoring=input_width)
    assert search.fit(*blobs()).cv_results_["mean_test_score"].tolist() == [1, 3]


def test_a_grid_search_finds_the_rate_that_learns():
    grid = {"torchclassifier__learning_rate": [0, 0.03], "torchclassifier__module__width": [16]}
    search = GridSearchCV(
        make_pipeline(StandardScaler(), TorchClassifier(Net, **QUICK)), grid, cv=2
    )
    search.fit(*blobs())
    assert search.best_params_["torchclassifier__learning_rate"] == 0.03
    assert search.best_estimator_[-1].model_.module.hidden.out_features == 16


def test_a_randomized_search_compares_different_models():
    space = {"module__width": randint(2, 50), "optimizer__weight_decay": loguniform(1e-4, 1)}
    search = RandomizedSearchCV(TorchRegressor(**QUICK), space, n_iter=3, cv=2, random_state=0)
    assert len(set(search.fit(*blobs()).cv_results_["mean_test_score"])) == 3


def test_a_grid_over_a_misspelt_name_stops_at_once():
    with pytest.raises(ValueError, match="Did you mean 'width'"):
        GridSearchCV(TorchClassifier(Net), {"module__widht": [2, 4]}).fit(*blobs())


def test_cross_val_predict_matches_folds_fitted_by_hand():
    X, index = blobs()
    y, classifier = np.array(["c", "a", "b"])[index], TorchClassifier(**QUICK)
    proba = cross_val_predict(classifier, X, y, cv=KFold(2), method="predict_proba")
    assert_allclose(proba[:45], clone(classifier).fit(X[45:], y[45:]).predict_proba(X[:45]))


def test_calibration_sharpens_an_undertrained_network():
    X, y = blobs()
    classifier = TorchClassifier(**QUICK).set_params(learning_rate=1e-3)
    calibrated = CalibratedClassifierCV(classifier, cv=2).fit(X, y)
    before, after = (
        one.predict_proba(X)[np.arange(90), y] for one in (classifier.fit(X, y), calibrated)
    )
    assert after.mean() > before.mean() + 0.1


def test_it_stacks_below_and_on_top():
    X, index = blobs()
    y, classifier = np.array(["c", "a", "b"])[index], TorchClassifier(**QUICK)
    stack = StackingClassifier(
        [("net", classifier), ("linear", LogisticRegression())], classifier, cv=2
    )
    assert_array_equal(stack.fit(X, y).predict(X), y)
    assert stack.stack_method_[0] == "predict_proba"


def test_permutation_importance_finds_the_column_that_matters():
    X = np.random.randn(100, 3)
    classifier = TorchClassifier(**QUICK).fit(X, X[:, 1] > 0)
    means = permutation_importance(classifier, X, X[:, 1] > 0, random_state=0).importances_mean
    assert means[1] > 0.3
    assert max(means[0], means[2]) < 0.1


def test_sample_weight_is_routed_to_fit():
    X, y, weight = np.zeros((4, 1)), np.array([0, 10, 0, 10]), np.array([9, 1, 9, 1])
    with sklearn.config_context(enable_metadata_routing=True):
        regressor = TorchRegressor(Constant, optimizer="lbfgs", epochs=2)
        regressor.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        params = {"sample_weight": weight}
        result = cross_validate(regressor, X, y, cv=2, params=params, return_estimator=True)
    assert result["estimator"][0].predict([[0]]) == pytest.approx(1, abs=1e-3)
