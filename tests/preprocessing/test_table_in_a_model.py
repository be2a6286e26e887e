import numpy as np
import pytest
import torch

import kerastorch as kt
from kerastorch.preprocessing import Standardize, Table
from tests.preprocessing.test_table import frame, houses


class Embedded(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.linear, self.levels = (
            torch.nn.Linear(table.width, 1),
            torch.nn.Embedding(table.n_ids, 1),
        )

    def forward(self, numbers, ids):
        return self.linear(numbers) + self.levels(ids).mean(1)


@pytest.mark.parametrize("categories", ["one_hot", "ids"])
def test_a_model_goes_from_a_raw_table_to_its_answer_also_from_its_file(categories, tmp_path):
    X, table = houses(96), Table(categories=categories)
    y = X.area.fillna(0).round() + 50 * (X.town == "Bath")
    X["area"] = [f"{one:.0f} m²" if one == one else "?" for one in X.area]
    net = Embedded(table.adapt(X)) if categories == "ids" else torch.nn.LazyLinear(1)
    model = kt.Model(net, preprocessor=table, target_preprocessor=Standardize())
    model.compile("adam", "mse", learning_rate=0.1)
    model.fit(X.to_dict("records"), y, epochs=60, verbose=0)
    model.save(tmp_path / "m.h5")
    loaded = kt.load_model(tmp_path / "m.h5")
    for rows in (X, X.to_dict("records"), X.to_dict("list")):
        np.testing.assert_allclose(loaded.predict(rows, verbose=0)[:, 0], y, atol=2)


@pytest.mark.parametrize("as_target", [np.array, torch.tensor, list])
def test_fit_adapts_on_the_training_rows_and_their_targets(as_target):
    X = frame(["Bath", "BATH", "Ayr", "AYR"] * 30 + ["Cork"] * 30)
    model = kt.Model(torch.nn.LazyLinear(1), preprocessor=Table())
    model.compile("sgd", "mse", learning_rate=0.1)
    model.fit(X, as_target([1.0 * (x == "BATH") for x in X.x]), validation_split=0.2, verbose=0)
    assert model.preprocessor.columns_["x"].levels == ["AYR", "BATH", "Bath"]
