import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from kerastorch.sklearn import TabularClassifier, TabularRegressor

pytestmark = pytest.mark.cpu_only
SMALL = {"members": 2, "width": 8, "epochs": 2, "random_state": 0}
SERVER = """
import pickle, sys
sys.modules["torch"] = sys.modules["kerastorch"] = sys.modules["pandas"] = None
import onnxruntime
inputs = pickle.load(sys.stdin.buffer)
pickle.dump(onnxruntime.InferenceSession(sys.argv[1]).run(None, inputs), sys.stdout.buffer)
"""


def shops(count, seed, years=3):
    rng = np.random.default_rng(seed)
    minutes = pd.to_timedelta(rng.integers(0, years * 525_600, count), "min")
    X = pd.DataFrame(
        {
            "big number": 1e12 + rng.normal(size=count),
            "town": rng.choice(["Ayr", "Bath", "Köln", "07"], count),
            "shop": rng.integers(0, 40, count).astype(float),
            "open": rng.random(count) < 0.5,
            "sold": (pd.Timestamp("2020", tz="UTC") + minutes).tz_convert("Australia/Adelaide"),
            "id": [f"sale{i}" for i in range(count)],
        }
    )
    y = X["big number"] - 1e12 + (X.town == "Bath") + 5 * (X.shop % 2) + X.open
    y += X.sold.dt.hour / 8 + (X.sold.dt.day_of_week == 6) + np.sin(X.sold.dt.month / 2)
    gaps = {name: X[name].mask(rng.random(count) < 0.05) for name in X if name not in "open id"}
    return X.assign(**gaps), y.to_numpy()


def as_inputs(X, names):
    inputs = {}
    for name in names:
        if X[name].dtype.kind == "M":
            column = (X[name] - pd.Timestamp(0, tz=X[name].dt.tz and "UTC")).dt.total_seconds()
        else:
            column = X[name].fillna("") if X[name].dtype.kind == "O" else X[name].astype(float)
        inputs[name] = np.array(column.tolist())
    return inputs


def run(path, X):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, as_inputs(X, [one.name for one in session.get_inputs()]))
    return dict(zip([one.name for one in session.get_outputs()], outputs, strict=True))


def test_a_regressors_file_matches_predict_in_a_process_without_torch(tmp_path):
    (X, y), (new, _), path = shops(500, 0), shops(400, 1, years=9), tmp_path / "m.onnx"
    fitted = TabularRegressor(**SMALL).fit(X, 1e9 + y)
    new.loc[:5, "town"] = ["Derry", " BATH ", "köln", "7", "N/A", "ayr"]
    new.loc[:3, "shop"] = [2.5, 99, -np.inf, 1e300]
    fitted.export(path)
    inputs = pickle.dumps(as_inputs(new, X.columns.drop("id")))
    (served,) = pickle.loads(
        subprocess.check_output([sys.executable, "-c", SERVER, path], input=inputs)
    )
    np.testing.assert_allclose(served - 1e9, fitted.predict(new) - 1e9, atol=1e-4)
    np.testing.assert_allclose(run(path, new[:1])["prediction"], served[:1], rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "target"),
    [
        (["town"], lambda y: np.array(["low", "mid", "høj"])[np.digitize(y, [3, 6])]),
        (["open"], lambda y: y > 4),
        (["sold", "shop"], lambda y: np.c_[y > 2, y > 6].astype(int)),
    ],
    ids=["only categories", "only numbers", "multi-label"],
)
def test_a_classifiers_file_gives_its_labels_and_probabilities(columns, target, tmp_path):
    X, y = shops(200, 0)
    X = X.assign(sold=X.sold.dt.tz_localize(None) - pd.Timedelta(days=52 * 365))[columns]
    fitted = TabularClassifier(**SMALL).fit(X, target(y))
    fitted.export(tmp_path / "m.onnx")
    served = run(tmp_path / "m.onnx", X)
    np.testing.assert_array_equal(served["label"], fitted.predict(X))
    np.testing.assert_allclose(served["probabilities"], fitted.predict_proba(X), atol=1e-5)


@pytest.mark.slow
def test_an_arrays_columns_are_numbered_and_several_targets_stay_apart(tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 3)) * [1, 0, 1]
    fitted = TabularRegressor(**SMALL).fit(X, X[:, ::2] * [1, 1000])
    fitted.export(tmp_path / "m.onnx")
    served = run(tmp_path / "m.onnx", pd.DataFrame({"x0": X[:, 0], "x2": X[:, 2]}))
    np.testing.assert_allclose(served["prediction"], fitted.predict(X), rtol=1e-4, atol=1e-3)


def test_the_file_guesses_missing_numbers_as_predict_does(tmp_path):
    rng = np.random.default_rng(0)
    X = np.exp(rng.normal(size=(200, 1)) + rng.normal(size=(200, 4)) * [0.1, 0.2, 0.3, 9] / 3)
    X = pd.DataFrame(X).add_prefix("x")
    fitted = TabularRegressor(**SMALL).fit(X, X.x0 * X.x1)
    new = (3 * X).mask(rng.random(X.shape) < 0.3)
    new.loc[:5, "x1"] = np.inf
    fitted.export(path := tmp_path / "m.onnx")
    np.testing.assert_allclose(run(path, new)["prediction"], fitted.predict(new), atol=1e-3)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    X = pd.DataFrame({"review": [f"stay {i} was {'good' if i % 2 else 'bad'}" for i in range(30)]})
    fitted = TabularRegressor(**SMALL).fit(X, np.arange(30) % 2)
    with pytest.raises(ValueError, match="'review'.*free text.*column_types={'review': 'ignore'}"):
        fitted.export(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match="'m.pt2'"):
        fitted.export(tmp_path / "m.pt2")
    assert not list(tmp_path.glob("m.*"))


@pytest.mark.slow
def test_exporting_every_kind_of_model_logs_no_warning(tmp_path, caplog):
    X, y = shops(150, 0)
    fitted = TabularRegressor(loss="poisson", **SMALL).fit(X, y.clip(0).round())
    for one in (fitted.model_.module.kernels, fitted.model_.module.trees):
        one.share.fill_(0.5)
    fitted.export(path := tmp_path / "m.onnx")
    np.testing.assert_allclose(run(path, X)["prediction"], fitted.predict(X), rtol=1e-4)
    assert not [one.message for one in caplog.records if one.name.startswith("onnxscript")]
