"""Metrics with several values, names that clash, and numbers that float32 would spoil."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

import kerastorch as kt
from kerastorch.metrics._resolve import direction_of
from tests.plain import Echo, compiled, score


def test_a_vector_has_a_key_a_value_and_a_matrix_is_only_in_the_dict():
    output, y = torch.randn(20, 3), torch.arange(20) % 3
    metrics = [partial(sk.recall_score, average=None), sk.confusion_matrix]
    model = compiled(Echo(), "sgd", "cross_entropy", metrics, learning_rate=0)
    recalls, keys = (
        sk.recall_score(y, output.argmax(1), average=None),
        model.fit(output, y, 8, 1, 0),
    )
    assert list(keys.history) == ["loss", *(f"recall_score_{k}" for k in range(3)), "learning_rate"]
    assert model.evaluate(output, y, 8, 0)[1:] == pytest.approx(recalls)
    matrix = model.evaluate(output, y, 8, 0, return_dict=True)["confusion_matrix"]
    np.testing.assert_array_equal(matrix, sk.confusion_matrix(y, output.argmax(1)))


@pytest.mark.parametrize(
    ("metric", "key"),
    [
        (kt.metrics.F1Score(), "f1_score_1"),
        (kt.metrics.Recall(thresholds=[0.2, 0.4]), "recall_1"),
        (partial(sk.recall_score, average=None), "recall_score_1"),
    ],
)
def test_one_value_of_a_vector_can_be_monitored(metric, key):
    model = compiled(Echo(), "sgd", "cross_entropy", [metric], learning_rate=0)
    stopping = kt.callbacks.EarlyStopping(key, patience=1)
    history = model.fit(torch.randn(9, 3), torch.arange(9) % 3, 9, 5, 0, [stopping])
    assert (len(history.epoch), stopping.best) == (2, history.history[key][0])


def test_a_detectors_keys_tell_that_more_is_better():
    keys = ["val_map", "val_map_50", "map_small", "val_mar_100", "val_mape", "val_colormap"]
    assert list(map(direction_of, keys)) == ["max"] * 4 + ["min", None]


@pytest.mark.parametrize(
    ("loss", "metrics"),
    [
        ("mse", [kt.metrics.MAE(name="epoch")]),
        ("mse", ["mae", kt.metrics.MSE(name="val_mae")]),
        ({"val": "mse", "size": "mse"}, None),
    ],
)
def test_names_that_would_share_a_log_key_are_refused_in_compile(loss, metrics):
    with pytest.raises(ValueError, match="Two values would be logged as"):
        compiled(Echo(), "sgd", loss, metrics)


@pytest.mark.float64
def test_r2_of_large_float64_targets_is_scikit_learns():
    y = 1e9 + np.random.uniform(-4, 4, 20)
    output = y + np.random.randn(20) / 2
    model = compiled(Echo().double(), "sgd", "mse", ["r2", kt.metrics.R2Score(name="class")])
    assert model.evaluate(output, y, 8, 0)[1:] == pytest.approx([sk.r2_score(y, output)] * 2)


@pytest.mark.cpu_only
def test_the_squared_error_of_complex_values_is_of_their_moduli():
    output, y = torch.randn(2, 7, 2, dtype=torch.complex64)
    found = compiled(Echo(), "sgd", "mse", ["mse"]).evaluate(output, y, 4, 0)
    assert found == pytest.approx([(output - y).abs().square().mean().item()] * 2)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_perplexity_is_of_all_real_tokens_at_any_batch_size(batch_size):
    output, y = torch.randn(6, 5, 3), torch.randint(3, (6, 5))
    y[::2, 1:] = -100
    expected = F.cross_entropy(output.mT, y).exp().item()
    found = score(output, y, "cross_entropy", ["perplexity"], batch_size, label_smoothing=0.2)
    assert found[1] == pytest.approx(expected)
