"""`kt.compare`."""

import importlib
import io
import sys

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt

X = torch.linspace(-1, 1, 16)[:, None]


def fit(module, rate=0.1, epochs=4, **options):
    model = kt.Model(module)
    model.compile("sgd", "mse", ["r2"], learning_rate=rate)
    return model.fit(X, 3 * X, 4, epochs, 0, validation_data=(X, X), **options)


def test_each_run_has_the_logs_of_its_best_epoch():
    runs = {"$a$": fit(nn.Linear(1, 1)), "_b": fit(nn.Linear(1, 1), 0.01, 6, validation_freq=2)}
    comparison = kt.compare(runs)

    for name, history in runs.items():
        best = int(history.to_frame()["val_loss"].idxmin())
        expected = {"epochs": len(history.epoch), "best_epoch": best, **history.rows[best]}
        assert comparison.to_frame().loc[name].to_dict() == expected
    assert list(kt.compare(runs, monitor="r2").to_frame()["best_epoch"]) == [3, 5]
    figure = comparison.plot(io.BytesIO(), keys="loss")
    assert [one.get_text() for one in figure.legends[0].get_texts()] == list(runs)
    expected = [[2, 4, 6], runs["_b"].history["val_loss"]]
    np.testing.assert_array_equal(figure.axes[0].lines[-2].get_data(), expected)


def test_runs_by_steps_are_compared_at_each_validation():
    history = fit(nn.Linear(1, 1), epochs=1, validation_freq=kt.Every(steps=1))
    best = min(history.validations, key=lambda row: row["val_loss"])
    row = kt.compare([history]).to_frame().loc[0]
    assert list(row[["steps", "best_step", "val_loss"]]) == [4, best["step"], best["val_loss"]]


def test_files_are_read_without_importing_their_classes(tmp_path, monkeypatch):
    (tmp_path / "their_net.py").write_text("from torch import nn\nclass Net(nn.Linear): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    runs = {name: fit(importlib.import_module("their_net").Net(1, 1)) for name in "ab"}
    for name, history in runs.items():
        history.model.save(tmp_path / f"{name}.h5")
    del sys.modules["their_net"]

    assert kt.compare(sorted(tmp_path.glob("*.h5"))).to_frame().equals(kt.compare(runs).to_frame())
    assert "their_net" not in sys.modules
    history.model.save_weights(tmp_path / "weights.h5")
    with pytest.raises(kt.LoadError, match="holds no history"):
        kt.compare([tmp_path / "weights.h5"])
