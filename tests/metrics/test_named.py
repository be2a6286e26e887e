import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from kerastorch import metrics as ours
from tests.support.plain import Echo, compiled, mlp, score, table

ROWS = 41


def measure(output, y, loss, metric, weight, **options):
    if weight is None:
        return score(output, y, loss, [metric], 8, **options)[1]
    return score(output, y, loss, None, 8, weight, weighted_metrics=[metric], **options)[1]


@pytest.fixture(params=["plain", "weighted"])
def weight(request):
    return np.random.rand(ROWS) if request.param == "weighted" else None


def averaged(average):
    pairs = [
        (ours.Precision, sk.precision_score),
        (ours.Recall, sk.recall_score),
        (ours.F1, sk.f1_score),
        (ours.IoU, sk.jaccard_score),
    ]
    return [(cls(average), partial(f, average=average, zero_division=0)) for cls, f in pairs]


AVERAGED = [*averaged("macro"), *averaged("micro"), *averaged("weighted")]
BINARY = [
    ("accuracy", sk.accuracy_score),
    ("precision", sk.precision_score),
    ("recall", sk.recall_score),
    ("f1", sk.f1_score),
    ("iou", sk.jaccard_score),
    *averaged("macro"),
]


@pytest.mark.parametrize(("metric", "reference"), BINARY)
def test_binary_metrics_are_scikit_learns_with_one_logit_or_two(metric, reference, weight):
    logit, y = torch.randn(ROWS, 1), np.random.randint(2, size=ROWS)
    expected = pytest.approx(reference(y, logit[:, 0].numpy() > 0, sample_weight=weight), abs=1e-6)
    two = torch.cat([-logit, logit], 1)
    assert measure(logit, y, "bce", metric, weight) == expected
    assert measure(logit.sigmoid(), y, torch.nn.BCELoss(), metric, weight) == expected
    assert measure(logit, 2 * y - 1, "hinge", metric, weight) == expected
    assert measure(two, y, "cross_entropy", metric, weight) == expected


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("accuracy", sk.accuracy_score),
        ("sparse_categorical_accuracy", sk.accuracy_score),
        ("f1_score", partial(sk.f1_score, average="macro")),
        ("mean_iou", partial(sk.jaccard_score, average="macro")),
        *AVERAGED,
    ],
)
def test_class_metrics_are_scikit_learns(metric, reference, weight):
    output, y = torch.randn(ROWS, 6), np.random.randint(4, size=ROWS)
    output[:, [0, 5]] = -9  # Class 0 is never predicted, 4 is never true, and 5 is neither.
    expected = reference(y, output.numpy().argmax(1), sample_weight=weight)
    assert measure(output, y, "cross_entropy", metric, weight) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("metric", "reference"), AVERAGED)
def test_multi_label_metrics_are_scikit_learns(metric, reference, weight):
    output, y = torch.randn(ROWS, 3), np.random.randint(2, size=(ROWS, 3))
    expected = reference(y, output.numpy() > 0, sample_weight=weight)
    assert measure(output, y, "bce", metric, weight) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
@pytest.mark.parametrize(
    ("cls", "reference"),
    [(ours.AUC, sk.roc_auc_score), (ours.AveragePrecision, sk.average_precision_score)],
)
def test_ranking_metrics_are_scikit_learns(cls, reference, average, weight):
    output, y = torch.randn(ROWS, 3), np.arange(ROWS) % 4 % 3
    flags = np.eye(3)[y]
    reference = partial(reference, average=average, sample_weight=weight)
    for loss, scores, target, expected in [
        ("cross_entropy", output, y, reference(flags, output.softmax(1))),
        ("cross_entropy", output[:, :2], y % 2, reference(y % 2, output[:, :2].softmax(1)[:, 1])),
        ("bce", output, flags, reference(flags, output)),
        ("bce", output[:, :1], y % 2, reference(y % 2, output[:, 0])),
    ]:
        assert measure(scores, target, loss, cls(average), weight) == pytest.approx(expected)


def test_auc_tells_apart_logits_whose_probabilities_round_to_1():
    assert score([30.0, 40.0], [0, 1], "bce", ["auc"])[1] == 1


def test_auc_of_one_class_is_nan():
    assert np.isnan(score([1.0, 2.0], [1, 1], "bce", ["auc"])[1])


def test_auc_of_many_classes_does_not_guess_what_an_unknown_loss_takes():
    output, y = torch.randn(ROWS, 3).softmax(1), np.arange(ROWS) % 3

    def loss(p, y):
        return -p.gather(1, y[:, None]).log()

    with pytest.raises(ValueError, match="from_logits"):
        score(output, y, loss, ["auc"])
    expected = sk.roc_auc_score(y, output, multi_class="ovr")
    assert score(output, y, loss, ["auc"], from_logits=False)[1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("metric", "k"), [("top_k_accuracy", 5), ("top_2_accuracy", 2), (ours.TopKAccuracy(3), 3)]
)
def test_top_k_accuracy_is_scikit_learns(metric, k, weight):
    output, y = torch.randn(ROWS, 7), np.arange(ROWS) % 7
    expected = sk.top_k_accuracy_score(y, output, k=k, sample_weight=weight)
    assert measure(output, y, "cross_entropy", metric, weight) == pytest.approx(expected)


@pytest.mark.parametrize("columns", [1, 3])
@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("mse", sk.mean_squared_error),
        ("rmse", lambda *a, **k: sk.mean_squared_error(*a, **k) ** 0.5),
        ("MeanAbsoluteError", sk.mean_absolute_error),
        ("mape", lambda *a, **k: 100 * sk.mean_absolute_percentage_error(*a, **k)),
        ("r2", sk.r2_score),
    ],
)
def test_regression_metrics_are_scikit_learns(metric, reference, columns, weight):
    y = np.random.randn(ROWS, columns) * np.arange(1, columns + 1)
    output = y + np.random.randn(ROWS, columns)
    expected = reference(y, output, sample_weight=weight)
    assert measure(output, y.squeeze(), "mse", metric, weight) == pytest.approx(expected, rel=1e-4)


def test_r2_keeps_its_digits_for_targets_far_from_0():
    y = 1e5 + torch.randn(ROWS)
    output = y + 0.5 * torch.randn(ROWS)
    expected = sk.r2_score(y.double().numpy(), output.double().numpy())
    assert measure(output, y, "mse", "r2", None) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("output", [[2.0, 2.0], [2.0, 3.0]])
def test_r2_of_a_constant_target_is_scikit_learns(output):
    assert score(output, [2, 2], "mse", ["r2"])[1] == sk.r2_score([2, 2], output)


@pytest.mark.parametrize(("loss", "from_logits"), [("bce", False), ("mse", None)])
def test_metrics_are_those_of_the_whole_data_and_not_means_of_batches(loss, from_logits):
    y, output = [1, 0, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0]
    names = ["recall", "precision", "f1", "auc", "rmse", "r2"]
    references = [sk.precision_score, sk.f1_score, sk.roc_auc_score, sk.root_mean_squared_error]
    expected = [0.2, *(reference(y, output) for reference in [*references, sk.r2_score])]
    assert score(output, y, loss, names, 2, from_logits=from_logits)[1:] == pytest.approx(expected)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_binary_accuracy_cuts_logits_at_0(batch_size):
    assert score([0.2, 0.3, -1], [1, 1, 0], "bce", ["accuracy"], batch_size)[1] == 1


def test_multi_label_accuracy_is_element_wise():
    assert score([[1, 1], [1, -1]], [[1, 1], [0, 0]], "bce", ["accuracy"])[1] == 0.75


def test_a_threshold_is_a_probability():
    logit, y = torch.randn(ROWS, 1), np.random.randint(2, size=ROWS)
    expected = pytest.approx(sk.recall_score(y, logit.sigmoid().numpy() > 0.3))
    assert measure(logit, y, "bce", ours.Recall(threshold=0.3), None) == expected
    two = torch.cat([0 * logit, logit], 1)
    assert measure(two, y, "cross_entropy", ours.Recall(threshold=0.3), None) == expected


def test_iou_of_masks_counts_pixels():
    output, y = torch.randn(5, 1, 4, 4), torch.randint(2, (5, 4, 4))
    expected = sk.jaccard_score(y.numpy().ravel(), output.numpy().ravel() > 0)
    assert score(output, y, "dice", ["iou"], 2)[1] == pytest.approx(expected)


def test_metrics_of_distance_compare_on_the_targets_scale():
    assert score([np.log(3)], [3], "poisson", ["mae"])[1] == pytest.approx(0, abs=1e-6)
    assert score([np.log(3)], [1], "bce", ["mae"])[1] == pytest.approx(0.25)


def test_only_weighted_metrics_take_the_weights():
    model = compiled(Echo(), "sgd", "mae", ["mae"], weighted_metrics=["mae"])
    logs = model.evaluate([0.0, 0.0], [1, 4], 1, 0, [2, 1], return_dict=True)
    assert logs == {"loss": 3, "mae": 2.5, "weighted_mae": 2}


@pytest.mark.parametrize("metric", ["accuracy", "f1", "auc", sk.accuracy_score])
@pytest.mark.parametrize("from_logits", [None, False])
def test_a_metric_of_classes_refuses_a_regression_target(metric, from_logits):
    with pytest.raises(ValueError, match="0 and 1.*'mae'"):
        score([3.0, 2.0], [7.5, 1.2], "mse", [metric], from_logits=from_logits)


def test_accuracy_does_not_guess_what_an_unknown_loss_takes():
    with pytest.raises(ValueError, match="from_logits"):
        score([0.2, 0.7], [0, 1], lambda pred, y: pred - y, ["accuracy"])


def test_log_keys_are_the_names_as_typed():
    model = compiled(mlp(), "sgd", "cross_entropy", ["Accuracy", "acc", ours.F1(name="f")])
    history = model.fit(*table(), validation_data=table(), verbose=0)
    names = ["loss", "Accuracy", "acc", "f"]
    assert list(history.history) == [*names, *(f"val_{name}" for name in names), "learning_rate"]


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        (["acuracy"], ValueError, "Did you mean 'accuracy'"),
        (["f1", ours.F1("micro")], ValueError, "own name"),
        ([ours.AUC], TypeError, r"AUC\(\)"),
        ([3], TypeError, "name, a Metric or a function"),
        ([sk.make_scorer(sk.f1_score)], TypeError, "scorer"),
    ],
)
def test_bad_metrics_are_refused_by_compile(metrics, error, message):
    with pytest.raises(error, match=message):
        compiled(mlp(), "sgd", "cross_entropy", metrics)


def test_a_summed_metric_keeps_nothing_that_grows_with_the_rows():
    metric, sizes = ours.F1(), []
    for _ in range(2):
        for _ in range(300):
            metric.update_state(torch.randint(3, (8,)), torch.randn(8, 3))
        metric.result()
        sizes.append(len(pickle.dumps(metric)))
    assert sizes[0] == sizes[1]


def test_weights_of_a_small_integer_dtype_do_not_wrap_round():
    output, y, weight = torch.randn(ROWS, 3), np.arange(ROWS) % 3, np.full(ROWS, 200, "uint8")
    expected = sk.f1_score(y, output.numpy().argmax(1), average="macro")
    assert measure(output, y, "cross_entropy", "f1", weight) == pytest.approx(expected)


@pytest.mark.parametrize(
    "loss", ["categorical_crossentropy", "focal", torch.nn.CrossEntropyLoss(torch.arange(3.0))]
)
def test_a_loss_among_the_metrics_has_its_value_on_the_whole_data(loss):
    output, y = torch.randn(ROWS, 3), np.arange(ROWS) % 4
    y[y == 3] = -100
    expected = score(output, y, loss, None, ROWS)
    assert measure(output, y, "cross_entropy", loss, None) == pytest.approx(expected)


def test_a_named_loss_among_the_metrics_reads_the_output_as_the_trained_loss_does():
    assert score([0.25], [1], torch.nn.BCELoss(), ["bce"]) == pytest.approx([np.log(4)] * 2)
    assert score([np.log(3)], [6], "poisson", ["huber"])[1] == pytest.approx(2.5)
    with pytest.raises(ValueError, match="from_logits"):
        score([0.25], [1], lambda pred, y: pred - y, ["bce"])


def test_dice_and_cosine_similarity_are_scores_as_metrics_and_not_the_losses_of_those_names():
    output, y = torch.randn(9, 1, 3, 3), torch.randint(2, (9, 1, 3, 3))
    loss, dice, as_loss = score(output, y, "dice", ["dice", "dice_loss"], 4)
    assert dice == pytest.approx(sk.f1_score(y.numpy().ravel(), output.numpy().ravel() > 0))
    assert as_loss == pytest.approx(loss)
    output, y = torch.randn(9, 3), torch.randn(9, 3)
    expected = sk.pairwise.cosine_similarity(output, y).diagonal().mean()
    assert score(output, y, "cosine", ["cosine_similarity"], 4) == pytest.approx(
        [-expected, expected], abs=1e-6
    )


@pytest.mark.parametrize("average", ["macro", "micro", "weighted"])
def test_an_average_over_the_labels_of_a_sequence_asks_which_axis_holds_them(average):
    output, y = torch.randn(9, 5, 4), torch.randint(2, (9, 5, 4))
    with pytest.raises(ValueError, match="class_axis"):
        score(output, y, "bce", [ours.F1(average)])
    expected = sk.f1_score(y.flatten(0, 1), output.flatten(0, 1) > 0, average=average)
    assert score(output, y, "bce", [ours.F1(average)], class_axis=-1)[1] == pytest.approx(expected)


def test_a_void_label_that_only_the_users_loss_skips_is_not_counted_as_wrong():
    loss = lambda p, y: torch.nn.functional.cross_entropy(p, y, ignore_index=255)  # noqa: E731
    output, y = torch.eye(3), [0, 1, 255]
    with pytest.raises(ValueError, match="ignore_index=255"):
        score(output, y, loss, ["accuracy"])
    assert score(output, y, loss, ["accuracy"], ignore_index=255)[1] == 1
