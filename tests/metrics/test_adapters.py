"""scikit-learn's functions, torchmetrics objects, and the user's own metrics."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from kerastorch.metrics import Accuracy, Metric
from tests.support.plain import Echo, compiled, score


@pytest.fixture(scope="module")
def torchmetrics():
    return pytest.importorskip("torchmetrics")


@pytest.mark.parametrize(
    ("function", "wants"),
    [
        (sk.balanced_accuracy_score, "labels"),
        (sk.matthews_corrcoef, "labels"),
        (sk.cohen_kappa_score, "labels"),
        (sk.adjusted_rand_score, "labels"),
        (partial(sk.f1_score, average="macro"), "labels"),
        (sk.log_loss, "scores"),
        (partial(sk.roc_auc_score, multi_class="ovo"), "scores"),
        (sk.top_k_accuracy_score, "scores"),
    ],
)
def test_scikit_learns_functions_get_the_whole_datas_labels_or_scores(function, wants):
    output, y = torch.randn(30, 3), np.arange(30) // 10
    expected = function(y, (output.argmax(1) if wants == "labels" else output.softmax(1)).numpy())
    assert score(output, y, "cross_entropy", [function], 4)[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "read"),
    [
        (sk.f1_score, lambda logit: logit > 0),
        (sk.roc_auc_score, torch.sigmoid),
        (sk.brier_score_loss, torch.sigmoid),
        (sk.log_loss, torch.sigmoid),
    ],
)
def test_scikit_learns_binary_functions_take_one_logit_or_two(function, read):
    logit, y = torch.randn(30, 1), np.arange(30) // 15
    expected = pytest.approx(function(y, read(logit[:, 0]).numpy()), rel=1e-5)
    assert score(logit, y, "bce", [function], 4)[1] == expected
    assert score(torch.cat([0 * logit, logit], 1), y, "cross_entropy", [function], 4)[1] == expected


def test_scikit_learns_functions_take_weights_and_skip_padding():
    output, y, weight = torch.randn(6, 4, 3), torch.randint(3, (6, 4)), torch.rand(6)
    y[::2, 2:] = -100
    real, weights = y >= 0, weight[:, None].expand(6, 4)
    true, guess, counts = (values[real].numpy() for values in (y, output.argmax(2), weights))
    expected = sk.accuracy_score(true, guess, sample_weight=counts)
    found = score(output, y, "cross_entropy", None, 4, weight, weighted_metrics=[sk.accuracy_score])
    assert found[1] == pytest.approx(expected)


def test_scikit_learns_regression_functions_get_values():
    output, y = torch.randn(9, 2), torch.randn(9, 2)
    found = score(output, y, "mse", [sk.median_absolute_error], 4)[1]
    assert found == pytest.approx(sk.median_absolute_error(y.numpy(), output.numpy()))


def test_log_loss_works_on_data_that_lacks_a_class():
    loss, log_loss = score(torch.randn(4, 3), [0, 2, 0, 2], "cross_entropy", [sk.log_loss])
    assert log_loss == pytest.approx(loss)


def test_torchmetrics_objects_cover_each_pass_and_no_other(torchmetrics):
    output, y = torch.randn(30, 3), torch.arange(30) // 10
    metric = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    model = compiled(Echo(), "sgd", "cross_entropy", [metric], learning_rate=0)
    held_out = (output[::3], y[::3])
    logs = model.fit(output, y, 4, 2, 0, validation_data=held_out).history
    for key, (p, true) in {"": (output, y), "val_": held_out}.items():
        expected = sk.f1_score(true.numpy(), p.numpy().argmax(1), average="macro")
        assert logs[f"{key}multiclass_f1_score"] == pytest.approx([expected] * 2)


def test_torchmetrics_never_takes_small_logits_for_probabilities(torchmetrics):
    metric = torchmetrics.Accuracy("binary")
    assert score([[0.2], [0.3], [-1]], [1, 1, 0], "bce", [metric], 1)[1] == 1


def test_a_collection_of_torchmetrics_logs_each_member(torchmetrics):
    members = {"a": torchmetrics.MeanAbsoluteError(), "b": torchmetrics.MeanSquaredError()}
    model = compiled(Echo(), "sgd", "mse", [torchmetrics.MetricCollection(members)])
    logs = model.evaluate([[0.0], [0.0]], [1.0, 3.0], 1, 0, return_dict=True)
    assert logs == {"loss": 5, "a": 2, "b": 5}


def test_torchmetrics_skips_padding(torchmetrics):
    output, y = torch.randn(6, 4, 3), torch.randint(3, (6, 4))
    y[:2], y[3, 1:] = -100, -100
    metric = torchmetrics.Accuracy("multiclass", num_classes=3)
    _, expected, found = score(output, y, "cross_entropy", ["accuracy", metric], 2)
    assert found == pytest.approx(expected)


class LargestError(Metric):
    def reset_state(self):
        self.largest = -np.inf

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.largest = max(self.largest, (y_true - y_pred).max().item())

    def result(self):
        return self.largest


def test_a_metric_subclass_is_reset_for_each_pass_and_may_take_keras_order():
    model = compiled(Echo(), "sgd", "mse", [LargestError()], learning_rate=0)
    logs = model.fit([[0.0], [4.0]], [9, 5], 2, 2, 0, validation_data=([[1.0]], [3])).history
    assert (logs["largest_error"], logs["val_largest_error"]) == ([9, 9], [2, 2])


def test_a_subclass_of_one_of_our_metrics_still_reads_the_output_as_the_loss_does():
    class Counted(Accuracy):
        def update_state(self, y_pred, y_true, sample_weight=None):
            super().update_state(y_true, y_pred, sample_weight)

    assert score([0.2, 0.7], [0, 1], "bce", [Counted()], from_logits=False)[1] == 1


def test_a_function_of_each_sample_is_exact_over_uneven_batches():
    assert score([0.0] * 3, [0, 0, 3], "mse", [lambda pred, y: y - pred], 2)[1] == 1


def test_a_function_may_return_a_python_number():
    assert score([0.0] * 3, [0, 0, 3], "mse", [lambda pred, y: (y - pred).mean().item()], 2)[1] == 1


def test_a_function_that_cannot_be_weighted_is_an_error():
    with pytest.raises(ValueError, match="Move it to metrics"):
        score(
            [0.0] * 2,
            [0, 3],
            "mse",
            None,
            2,
            [1, 2],
            weighted_metrics=[lambda pred, y: pred.mean()],
        )


def test_two_partials_of_one_function_are_told_apart_by_their_names():
    output, y = torch.randn(20, 3), torch.arange(20) % 3
    macro, micro = (partial(sk.f1_score, average=average) for average in ("macro", "micro"))
    with pytest.raises(ValueError, match="__name__"):
        score(output, y, "cross_entropy", [macro, micro])
    micro.__name__ = "micro"
    expected = [function(y, output.argmax(1)) for function in (macro, micro)]
    assert score(output, y, "cross_entropy", [macro, micro])[1:] == pytest.approx(expected)


def test_a_functions_mean_over_real_tokens_is_that_of_the_whole_data():
    def hits(y_true, y_pred):
        return (y_pred.argmax(-1) == y_true)[y_true != -100].float().mean()

    output, y = torch.randn(6, 4, 3), torch.randint(3, (6, 4))
    y[1, 1:], y[2:4], y[5, 3] = -100, -100, -100
    assert score(output, y, "cross_entropy", [hits], 2)[1] == pytest.approx(hits(y, output).item())
