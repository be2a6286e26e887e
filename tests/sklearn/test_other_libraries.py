"""The estimators in the hands of skops and MLflow, and of people who come from boosting."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import skops.io
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from kerastorch.sklearn import TabularClassifier, TabularRegressor, TorchRegressor, TorchTransformer

pytestmark = pytest.mark.cpu_only
X = pd.DataFrame({"size": np.arange(24.0), "town": ["Ayr", "Bath"] * 12})
Y = np.arange(24) % 3


class Net(nn.Linear):
    pass


class Forgetful(TorchRegressor):
    def __getstate__(self):
        state = super().__getstate__()
        del state["history_"]
        return state


@pytest.mark.parametrize(
    ("estimator", "x", "method"),
    [
        (TabularClassifier(epochs=1, members=2), X, "predict_proba"),
        (
            make_pipeline(StandardScaler(), TorchRegressor(Net(1, 1), epochs=1)),
            Y[:, None],
            "predict",
        ),
        (TorchTransformer(TorchRegressor(epochs=1)), X[["size"]], "transform"),
    ],
)
def test_skops_holds_an_estimator_and_needs_trust_only_in_its_class(estimator, x, method):
    data = skops.io.dumps(estimator.fit(x, Y))
    (ours,) = skops.io.get_untrusted_types(data=data)
    assert ours.startswith("kerastorch.sklearn.")
    loaded = skops.io.loads(data, trusted=[ours])
    np.testing.assert_array_equal(getattr(loaded, method)(x), getattr(estimator, method)(x))
    loaded.fit(x, Y)


@pytest.mark.filterwarnings("ignore")
def test_mlflow_saves_an_estimator_in_its_default_format(tmp_path):
    import mlflow.sklearn

    fitted = TabularRegressor(epochs=1, members=2).fit(X, Y)
    trusted = skops.io.get_untrusted_types(data=skops.io.dumps(fitted))
    path = str(tmp_path / "model")
    mlflow.sklearn.save_model(fitted, path, pip_requirements=[], skops_trusted_types=trusted)
    np.testing.assert_array_equal(mlflow.sklearn.load_model(path).predict(X), fitted.predict(X))


def test_a_subclass_still_chooses_what_pickle_and_copy_hold():
    fitted = Forgetful(epochs=1).fit(X[["size"]], Y)
    for twin in (pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted), copy.copy(fitted)):
        assert hasattr(twin, "model_")
        assert not hasattr(twin, "history_")


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: TabularRegressor().fit(X, Y, eval_set=[(X, Y)]), "X_val=..., y_val="),
        (lambda: TorchRegressor().fit(X, Y, validation_data=(X, Y)), "X_val="),
        (lambda: TabularRegressor().fit(X, Y, cat_features=[1]), "'column_types'.*constructor"),
        (lambda: TabularRegressor().fit(X, Y, epochs=3), "constructor"),
        (lambda: TabularRegressor().fit(X, Y, x_val=X), "Did you mean 'X_val'"),
        (lambda: TabularRegressor(early_stopping_rounds=3), "'patience'"),
        (lambda: TabularRegressor(warm_start=True), "has no warm start[^?]*$"),
        (lambda: TabularRegressor().set_params(warm_start=True), "has no warm start[^?]*$"),
    ],
)
def test_another_librarys_keyword_is_answered_with_ours(call, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        call()


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        list,
        pd.Series,
        lambda v: pd.Series(v, dtype="Int64"),
        pd.Categorical,
        pd.to_datetime,
    ],
)
def test_a_gap_among_numeric_groups_is_an_error_that_names_its_row(convert):
    groups = convert([np.nan if row == 5 else row // 2 for row in range(24)])
    with pytest.raises(ValueError, match=r"^groups contains NaN.*row 5"):
        TabularRegressor().fit(X, Y, groups=groups)
