"""`Inputs`, mappings, datasets, NaN and raw frames as `X`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.utils import get_tags
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from kerastorch.sklearn import Inputs, TorchClassifier, TorchRegressor
from tests.sklearn.networks import QUICK, Net, blobs, weights
from tests.sklearn.parts import TwoInputs, two_inputs

FAST = {**QUICK, "learning_rate": 0.2}


class Lazy(Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        item = tuple(column[index] for column in self.columns)
        return item if len(item) > 1 else item[0]


class Filling(Net):
    def forward(self, x):
        return super().forward(x.nan_to_num())


def test_scikit_learn_splits_every_kind_of_input_by_the_same_rows():
    rows = np.arange(10)
    X = Inputs(
        frame=pd.DataFrame({"a": rows}, index=rows[::-1]),
        polars=pl.DataFrame({"a": rows}),
        tensor=torch.arange(10),
        sparse=sparse.coo_matrix(rows[:, None]),
        listed=rows.tolist(),
    )
    _, part, _, expected = train_test_split(X, rows, random_state=0)
    for name, value in dict(part).items():
        assert_array_equal(np.ravel(value.toarray() if name == "sparse" else value), expected)
    assert len(X[rows > 6]) == len(X[:3]) == 3


def test_a_mapping_and_a_dataset_of_dicts_train_like_inputs():
    X, y = two_inputs()
    classifier = TorchClassifier(TwoInputs, validation_split=0.2, **FAST).set_params(epochs=3)
    expected = classifier.fit(X, y).predict_proba(X)
    for same in ({"ids": X["ids"].tolist(), "num": torch.tensor(X["num"])}, Lazy(X)):
        assert_allclose(classifier.fit(same, y).predict_proba(same), expected, atol=1e-5)
        assert_allclose(classifier.predict_proba(X), expected, atol=1e-5)


def test_inputs_are_held_to_the_fitted_names_and_columns():
    X, y = two_inputs()
    frame = pd.DataFrame(X["num"], columns=["a", "b"])
    classifier = TorchClassifier(TwoInputs, epochs=0).fit(Inputs(num=frame, ids=X["ids"]), y)
    for wrong, message in [
        ({"num": frame}, r"the inputs \['num'\], but .* \['ids', 'num'\]"),
        (X["num"], "no named inputs"),
        ({"num": frame[["b", "a"]], "ids": X["ids"]}, "in that order"),
        ({"num": frame * np.nan, "ids": X["ids"]}, r"X\['num'\] contains NaN"),
        ({"num": frame, "ids": X["ids"][:5]}, "same number of rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            classifier.predict(wrong)
    with pytest.raises(ValueError, match="default network takes one"):
        TorchClassifier().fit(X, y)


@pytest.mark.parametrize("cls", [TorchClassifier, TorchRegressor])
def test_a_dataset_trains_like_its_arrays(cls):
    X, y = blobs()
    X, weight = X.astype(np.float32), np.linspace(0.1, 2, 90)
    estimator = cls(validation_split=0.2, batch_size=32, shuffle=False, **QUICK).set_params(
        epochs=2
    )
    expected, predicted = weights(estimator.fit(X, y, weight)), estimator.predict(X)
    for given in [(Lazy(X, y, weight),), (Lazy(X), y, weight), (Lazy(X, 0 * y), y, weight)]:
        assert_allclose(weights(estimator.fit(*given)), expected, atol=1e-4)
        assert_allclose(estimator.predict(given[0]), predicted, atol=1e-4)


def test_a_dataset_with_text_labels_validates_and_is_cross_validated():
    X, y = blobs()
    names = np.array(["cat", "dog", "eel"])[y]
    dataset = Lazy(torch.tensor(X), names.tolist())
    classifier = TorchClassifier(Net, **FAST).fit(dataset, X_val=dataset)
    assert classifier.score(dataset, names) == 1
    assert classifier.history_["val_loss"][-1] < 0.1
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    assert cross_val_score(classifier, dataset, y, cv=2, error_score="raise").min() > 0.9
    with pytest.raises(TypeError, match="loader.dataset"):
        classifier.fit(DataLoader(dataset))
    with pytest.raises(ValueError, match="requires y"):
        classifier.fit(Lazy(X))


def test_allow_nan_lets_nan_reach_a_module_that_handles_it():
    X, y = blobs()
    holed = np.where(np.arange(360).reshape(90, 4) % 7, X, np.nan)
    classifier = TorchClassifier(Filling, allow_nan=True, validation_split=0.2, **QUICK)
    expected = classifier.fit(np.nan_to_num(holed), y).predict_proba(np.nan_to_num(holed))
    assert_allclose(classifier.fit(holed, y).predict_proba(holed), expected, atol=1e-6)
    assert get_tags(classifier).input_tags.allow_nan
    with pytest.raises(ValueError, match="infinity"):
        classifier.predict(X + np.inf)
    with pytest.raises(ValueError, match="must replace each NaN"):
        classifier.set_params(module=nn.Linear(4, 3)).fit(X, y).predict(holed)
    with pytest.raises(ValueError, match="default network does not"):
        classifier.set_params(module=None).fit(X, y)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    "column", [["a", "b"], [1.0, None], np.array(["2020-01-01", "2021-01-01"], "M8[ms]")]
)
@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
def test_the_error_for_a_raw_frame_names_the_column_and_the_tabular_estimator(frame, column, kind):
    estimator = TorchClassifier() if kind == "Classifier" else TorchRegressor()
    with pytest.raises((TypeError, ValueError), match=rf"\['raw'\].*Tabular{kind}"):
        estimator.fit(frame({"fine": [0.5, 1.5], "raw": column}), [0, 1])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_dates_are_never_taken_for_numbers(frame):
    days = frame({"day": np.array(["2020-01-01", "2021-01-01"], "M8[ms]")})
    for X in (days, days.to_numpy(), {"x": days}, {"x": days["day"]}):
        with pytest.raises(TypeError, match="A date is no number"):
            TorchRegressor(Net(1, 1)).fit(X, [0, 1])


def test_ids_and_labels_in_columns_that_could_hold_missing_values_stay_whole():
    X, y = two_inputs()
    X = Inputs(num=X["num"], ids=pd.Series(X["ids"], dtype="Int64"))
    classifier = TorchClassifier(TwoInputs, epochs=1)
    assert classifier.fit(X, pd.Series(2**60 + y, dtype="Int64")).classes_.tolist() == [
        2**60 + label for label in range(4)
    ]
    assert classifier.fit(X, pd.Series(y > 0, dtype="boolean")).predict(X).dtype == bool
