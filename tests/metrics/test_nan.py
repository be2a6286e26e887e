"""Every metric of NaN outputs is NaN."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk

import kerastorch as kt
from tests.support.plain import Echo, compiled

torchmetrics = pytest.importorskip("torchmetrics")


def hits(y_true, y_pred):
    return (y_pred.argmax(1) == y_true).float()


class Rows(kt.metrics.Metric):
    def reset_state(self):
        self.rows = 0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.rows += len(y_true)

    def result(self):
        return {"rows": self.rows}


def of_classes():
    return [
        *["accuracy", "top_2_accuracy", "f1", "auc", "perplexity", hits, Rows()],
        *[kt.metrics.F1Score(), kt.metrics.MeanIoU(3), kt.metrics.PrecisionAtRecall(0.5)],
        *[sk.accuracy_score, sk.log_loss, sk.confusion_matrix, sk.silhouette_score],
        partial(sk.roc_auc_score, multi_class="ovr"),
        torchmetrics.Accuracy("multiclass", num_classes=3),
    ]


def of_flags():
    ours = ["accuracy", "recall", "auc", kt.metrics.BinaryAccuracy(), kt.metrics.TrueNegatives()]
    return [*ours, sk.f1_score, sk.roc_auc_score, sk.brier_score_loss, torchmetrics.AUROC("binary")]


def of_numbers():
    others = [sk.median_absolute_error, stats.spearmanr, torchmetrics.MeanAbsoluteError()]
    return ["mae", "r2", kt.metrics.Rescaled("rmse", 2), *others]


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize(
    ("loss", "width", "metrics"),
    [("cross_entropy", 3, of_classes), ("bce", 1, of_flags), ("mse", 1, of_numbers)],
)
def test_one_nan_output_makes_every_metric_nan_for_that_pass_alone(loss, width, metrics, row):
    x, y = torch.randn(12, width), torch.arange(12) % max(width, 2)
    model = compiled(Echo(), "sgd", loss, metrics())
    model.module.forward = lambda x: x.where(x != 9, torch.nan)
    spoiled = x.clone()
    spoiled[row, 0] = 9
    found, sound = (model.evaluate(one, y, 4, 0, return_dict=True) for one in (spoiled, x))
    assert list(found) == list(sound)
    assert [key for key, value in found.items() if not np.isnan(value).all()] == []
    assert [key for key, value in sound.items() if np.isnan(value).any()] == []


def test_nan_at_padded_positions_changes_no_metric():
    x, y = torch.randn(6, 4, 3), torch.arange(24).reshape(6, 4) % 3
    x[:2, 2:], y[:2, 2:] = 9, -100
    model = compiled(Echo(), "sgd", "cross_entropy", ["accuracy", "f1", "auc", sk.log_loss])
    expected = model.evaluate(x, y, 4, 0)
    model.module.forward = lambda x: x.where(x != 9, torch.nan)
    assert model.evaluate(x, y, 4, 0) == pytest.approx(expected)


def test_infinite_logits_are_no_nan():
    model = compiled(Echo(), "sgd", "bce", ["accuracy", "auc", sk.roc_auc_score])
    model.module.forward = lambda x: x * torch.inf
    assert model.evaluate([1.0, -1.0], [1, 0], verbose=0)[1:] == [1, 1, 1]


def test_nan_in_one_output_leaves_the_metrics_of_another():
    model = compiled(Echo(), "sgd", ["bce", "bce"], ["accuracy", "accuracy"])
    model.module.forward = lambda x: (x, x * torch.nan)
    found = model.evaluate([1.0, -1.0], [1, 0], verbose=0)[-2:]
    assert found == pytest.approx([1, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    "name", ["Accuracy", "AUC", "F1", "F1Score", "Precision", "TrueNegatives", "MAE", "BinaryIoU"]
)
def test_nan_in_a_direct_call_lasts_through_a_copy_until_the_reset(name):
    metric = getattr(kt.metrics, name)()
    metric.update_state([0, 1], [np.nan, 1.0])
    twin = getattr(kt.metrics, name)()
    twin.load_state_dict(metric.state_dict())
    for one in (twin, pickle.loads(pickle.dumps(metric))):
        assert np.isnan(one([0, 1], [0.0, 1.0]))
        one.reset_state()
        assert np.isfinite(one([0, 1], [0.0, 1.0]))
