"""Metrics with several values, names that clash, and numbers that float32 would spoil."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

import kerastorch as kt
from kerastorch.metrics._resolve import direction_of
from tests.support.plain import Echo, compiled, score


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


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("name", "reference"),
    [("F1", sk.f1_score), ("IoU", sk.jaccard_score), ("Recall", sk.recall_score)],
)
def test_an_average_of_none_gives_a_value_for_each_class(name, reference, classes):
    output, y = torch.randn(30, classes), torch.arange(30) % classes
    found = score(output, y, "cross_entropy", [getattr(kt.metrics, name)(average=None)], 8)
    assert found[1:] == pytest.approx(reference(y, output.argmax(1), average=None))


def test_the_auc_of_each_label():
    output, y = torch.randn(30, 3), torch.eye(3)[torch.arange(30) % 3]
    found = score(output, y, "bce", [kt.metrics.AUC(None)], 8)
    assert found[1:] == pytest.approx(sk.roc_auc_score(y, output, average=None))


@pytest.mark.parametrize("lead", [22, 900])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [("auc", sk.roc_auc_score), ("average_precision", sk.average_precision_score)],
)
def test_scores_of_several_classes_do_not_tie_where_one_is_far_ahead(metric, reference, lead):
    output, y = torch.randn(60, 3), torch.arange(60) % 3
    output = output + torch.eye(3)[y] + torch.tensor([lead, 0, 0])
    exact = output.double()
    odds = [exact[:, k] - exact[:, torch.arange(3) != k].logsumexp(1) for k in range(3)]
    expected = np.mean([reference(y == k, one) for k, one in enumerate(odds)])
    assert score(output, y, "cross_entropy", [metric], 8)[1] == pytest.approx(expected, abs=1e-3)


def test_the_auc_of_two_probabilities_tells_tiny_ones_apart():
    assert kt.metrics.AUC()([0, 1], torch.tensor([[1, 1e-10], [1, 2e-10]])) == 1


@pytest.mark.parametrize("function", [sk.average_precision_score, sk.brier_score_loss])
def test_a_positive_label_of_0_gets_the_scores_of_class_0(function):
    logit, y = torch.randn(30, 1), np.arange(30) % 3 // 2
    expected = pytest.approx(function(y, (-logit[:, 0]).sigmoid().numpy(), pos_label=0), rel=1e-5)
    metrics = [partial(function, pos_label=0)]
    assert score(logit, y, "bce", metrics, 8)[1] == expected
    assert score(torch.cat([0 * logit, logit], 1), y, "cross_entropy", metrics, 8)[1] == expected


def test_beside_several_quantiles_the_metrics_score_the_median():
    output, y = torch.randn(20, 3), torch.randn(20)
    loss, median = kt.losses.Quantile([0.1, 0.5, 0.9]), output[:, 1]
    error = sk.mean_absolute_error(y, median)
    pairs = [
        *((one, error) for one in ("mae", kt.metrics.MeanAbsoluteError(name="a"), F.l1_loss)),
        ("r2", sk.r2_score(y.numpy(), median.numpy())),
        ("huber", F.huber_loss(median, y).item()),
        (sk.median_absolute_error, sk.median_absolute_error(y, median)),
        (
            partial(sk.mean_pinball_loss, alpha=0.9),
            sk.mean_pinball_loss(y, output[:, 2], alpha=0.9),
        ),
    ]
    metrics, expected = zip(*pairs, strict=True)
    found = score(output, y, loss, [*metrics, kt.losses.Quantile([0.1, 0.5, 0.9])], 8)
    assert found[1:] == pytest.approx([*expected, found[0]], rel=1e-5)
    with pytest.raises(ValueError, match="Add 0.5 to them"):
        score(output[:, :2], y, kt.losses.Quantile([0.1, 0.9]), ["mae"])
