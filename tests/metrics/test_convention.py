"""The order of arguments and the scale of outputs: in direct calls, subclasses and `compile`."""

import copy
import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import kerastorch as kt
from kerastorch import metrics as ours
from tests.support.plain import Echo, compiled, score

LOGITS = np.array([-2, -1, 0.2, 0.3, 1, 2, -0.5, 3], np.float32)
LABELS = np.array([0, 1, 0, 1, 0, 1, 0, 0])
CHANCES = 1 / (1 + np.exp(-LOGITS))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Precision", sk.precision_score(LABELS, LOGITS > 0)),
        ("Recall", sk.recall_score(LABELS, LOGITS > 0)),
        ("AUC", sk.roc_auc_score(LABELS, LOGITS)),
        ("BinaryAccuracy", sk.accuracy_score(LABELS, LOGITS > 0)),
        ("BinaryCrossentropy", sk.log_loss(LABELS, CHANCES)),
    ],
)
def test_a_subclass_passes_on_what_it_made_of_the_output_as_in_keras(name, expected):
    class FromLogits(getattr(ours, name)):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, y_pred.sigmoid(), sample_weight)

    class ByKeyword(getattr(ours, name)):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true=y_true.clone(), y_pred=y_pred.sigmoid())

    class SecondColumn(getattr(ours, name)):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true.float(), y_pred[:, 1], sample_weight)

    binary = kt.losses.BinaryCrossentropy(from_logits=True)
    for cls, output, loss in [
        (FromLogits, LOGITS[:, None], binary),
        (ByKeyword, LOGITS, binary),
        (SecondColumn, np.c_[1 - CHANCES, CHANCES], kt.losses.SparseCategoricalCrossentropy()),
    ]:
        model = compiled(Echo(), "sgd", loss, [cls()])
        assert model.evaluate(output, LABELS, 3, 0)[1] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("loss", ["cross_entropy", kt.losses.SparseCategoricalCrossentropy(True)])
def test_a_subclass_of_mean_iou_may_pass_on_labels(loss):
    class OfScores(ours.MeanIoU):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, y_pred.argmax(-1), sample_weight)

    model = compiled(Echo(), "sgd", loss, [OfScores(2)])
    expected = sk.jaccard_score(LABELS, LOGITS > 0, average="macro")
    assert model.evaluate(np.c_[-LOGITS, LOGITS], LABELS, 3, 0)[1] == pytest.approx(expected)


@pytest.mark.parametrize("loss", ["mse", kt.losses.MeanSquaredError()])
def test_a_subclass_of_kerass_metrics_gets_the_target_first_unless_it_names_it_second(loss):
    class Named(ours.MeanAbsolutePercentageError):
        def update_state(self, a, b, sample_weight=None):
            super().update_state(a, b)

    class Starred(ours.MeanAbsolutePercentageError):
        def update_state(self, *arguments):
            super().update_state(*arguments)

    class Shortfall(ours.Mean):
        def update_state(self, labels, predictions, sample_weight=None):
            super().update_state(labels - predictions)

    class AsHere(ours.Mean):
        def update_state(self, y_pred, y_true, sample_weight=None):
            super().update_state(y_true - y_pred)

    model = compiled(Echo(), "sgd", loss, [Named(), Starred(), Shortfall(), AsHere()])
    assert model.evaluate([1.0], [4.0], verbose=0)[1:] == pytest.approx([75, 75, 3, 3])


def test_a_subclass_may_pass_on_a_slice_of_the_logits_but_not_in_the_old_order():
    class Sliced(ours.Precision):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true[1:], y_pred[1:])

    class Masked(ours.Precision):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true[y_pred > -2], y_pred[y_pred > -2])

    class Swapped(ours.Precision):
        def update_state(self, y_pred, y_true, sample_weight=None):
            super().update_state(y_pred[1:], y_true[1:])

    found = score(LOGITS, LABELS, "bce", [Sliced(), Masked(from_logits=True)])
    assert found[1:] == pytest.approx([0.4, 0.4])
    with pytest.raises(ValueError, match="from_logits=True"):
        score(LOGITS, LABELS, "bce", [Masked()])
    with pytest.raises(ValueError, match="Swap the two"):
        score(LOGITS, LABELS, "bce", [Swapped()])


TRUE, SAID = [1, 1, 1, 1, 0], [1, 0, 0, 0, 0]


@pytest.mark.parametrize(("name", "expected"), [("Precision", 1), ("Recall", 0.25), ("AUC", 0.625)])
def test_two_arrays_of_labels_have_the_target_first_in_a_subclass_too(name, expected):
    class Passes(getattr(ours, name)):
        def update_state(self, a, b, sample_weight=None):
            super().update_state(a, b)

    assert getattr(ours, name)()(TRUE, SAID) == Passes()(TRUE, SAID) == expected
    assert score(SAID, TRUE, "mse", [Passes()])[1] == expected


class Shortfall(ours.Metric):
    def reset_state(self):
        self.total = 0.0

    def add(self, first, second):
        self.total += (first - second).sum().item()

    def result(self):
        return self.total


def test_the_names_of_update_state_give_its_order_and_unclear_ones_must_not_matter():
    class TargetFirst(Shortfall):
        def update_state(self, labels, guess):
            self.add(labels, guess)

    class OutputFirst(Shortfall):
        def update_state(self, y_hat, y):
            self.add(y, y_hat)

    class Symmetric(Shortfall):
        def update_state(self, a, b):
            self.add((a - b).abs(), 0)

    class Unclear(Shortfall):
        def update_state(self, a, b):
            self.add(a, b)

    assert (
        score([1, 1], [4, 2], "mse", [TargetFirst(), OutputFirst(), Symmetric()], 1)[1:] == [4] * 3
    )
    with pytest.raises(TypeError, match="y_true and y_pred"):
        score([1, 1], [4, 2], "mse", [Unclear()])


def relative(target, output):
    return (target - output).abs() / target


@pytest.mark.parametrize(
    "metric",
    [
        lambda y, y_hat: relative(y, y_hat),
        lambda yTrue, yPred: relative(yTrue, yPred),
        lambda labels, logits: relative(labels, logits),
        lambda output, y: relative(y, output),
    ],
)
def test_one_clear_name_gives_a_functions_order(metric):
    assert score([2, 4], [1, 1], "mse", [metric])[1] == 2


def test_a_function_whose_order_matters_and_is_not_named_is_refused():
    with pytest.raises(TypeError, match="y_true and y_pred"):
        score([2, 4], [1, 1], "mse", [lambda a, b: relative(a, b)])


ON_PROBABILITIES = {
    "Accuracy": ours.Accuracy,
    "AUC": ours.AUC,
    "grid": partial(ours.AUC, num_thresholds=9),
    "BinaryAccuracy": ours.BinaryAccuracy,
    "BinaryCrossentropy": ours.BinaryCrossentropy,
    "BinaryIoU": ours.BinaryIoU,
    "F1Score": ours.F1Score,
    "FBetaScore": partial(ours.FBetaScore, beta=2, threshold=0.56),
    "IoU": ours.IoU,
    "MeanIoU": partial(ours.MeanIoU, 2),
    "Precision": ours.Precision,
    "PrecisionAtRecall": partial(ours.PrecisionAtRecall, 0.5),
    "Recall": partial(ours.Recall, thresholds=[0, 0.56, 1]),
    "TrueNegatives": ours.TrueNegatives,
}


@pytest.mark.parametrize("make", ON_PROBABILITIES.values(), ids=ON_PROBABILITIES)
def test_a_class_with_kerass_name_gives_one_number_however_it_learns_the_scale(make):
    expected = pytest.approx(np.ravel(make()(LABELS, CHANCES)), rel=1e-5)
    assert np.ravel(make(from_logits=True)(LABELS, LOGITS)) == expected
    for loss, output in [
        ("bce", LOGITS),
        (kt.losses.BinaryCrossentropy(from_logits=True), LOGITS),
        (kt.losses.BinaryCrossentropy(), CHANCES),
    ]:
        assert score(output, LABELS, loss, [make()], 3)[1:] == expected
    unknown = lambda y_true, y_pred: y_pred - y_true  # noqa: E731
    assert score(LOGITS, LABELS, unknown, [make(from_logits=True)], 3)[1:] == expected


@pytest.mark.parametrize("make", ON_PROBABILITIES.values(), ids=ON_PROBABILITIES)
def test_logits_for_probabilities_and_the_old_order_are_refused_and_leave_no_trace(make):
    metric = make()
    with pytest.raises(ValueError, match="from_logits=True"):
        metric.update_state(LABELS, LOGITS)
    for output in (LOGITS, CHANCES, torch.tensor(CHANCES).round().requires_grad_()):
        with pytest.raises(ValueError, match="Swap the two"):
            metric.update_state(output, LABELS)
    np.testing.assert_array_equal(metric(LABELS, CHANCES), make()(LABELS, CHANCES))


def test_logits_under_a_loss_that_does_not_say_so_are_not_cut_at_one_half():
    with pytest.raises(ValueError, match="from_logits=True"):
        score(LOGITS, LABELS, lambda y_true, y_pred: y_pred - y_true, [ours.BinaryAccuracy()])


@pytest.mark.parametrize("loss", [kt.losses.BinaryCrossentropy(True), kt.losses.Hinge()])
def test_a_perfect_model_on_logits_scores_1(loss):
    listed = [ours.BinaryAccuracy(), ours.BinaryAccuracy("at_0", threshold=0.0), ours.F1Score()]
    assert score([[0.2], [0.4], [-0.3], [3]], [1, 1, 0, 1], loss, listed)[1:] == [1, 1, 1]
    assert ours.BinaryAccuracy(threshold=0.0)([1, 0], [0.2, -3]) == 1


def test_a_distance_beside_kerass_loss_on_logits_is_of_probabilities():
    found = score(LOGITS, LABELS, kt.losses.BinaryCrossentropy(True), [ours.MeanSquaredError()])
    assert found[1] == pytest.approx(sk.brier_score_loss(LABELS, CHANCES))


def test_what_only_ranks_the_classes_takes_logits_too():
    scores, y = torch.randn(9, 3), torch.arange(9) % 3
    expected = sk.accuracy_score(y, scores.argmax(1))
    listed = [ours.Accuracy(), ours.SparseCategoricalAccuracy(), ours.F1Score("micro")]
    listed += [ours.TopKAccuracy(1), ours.Recall(top_k=1), ours.F1("micro")]
    assert [one(y, scores) for one in listed] == pytest.approx([expected] * 6)
    assert ours.F1("micro")(y, scores.softmax(1)) == pytest.approx(expected)
    assert ours.Accuracy()(y, scores.argmax(1)) == pytest.approx(expected)


def test_a_direct_call_takes_several_labels_a_sample():
    y, chances = np.eye(3)[[0, 1, 2, 0]] + np.eye(3)[[1, 2, 0, 2]], np.random.rand(4, 3)
    assert ours.AUC()(y, chances) == pytest.approx(sk.roc_auc_score(y, chances))
    expected = sk.recall_score(y, chances > 0.5, average="macro")
    assert ours.Recall()(y, chances) == pytest.approx(expected)


def test_a_preset_takes_logits_and_asks_when_they_look_like_probabilities():
    expected = sk.f1_score(LABELS, LOGITS > 0)
    assert ours.F1()(LABELS, LOGITS) == ours.F1(from_logits=False)(LABELS, CHANCES) == expected
    with pytest.raises(ValueError, match="from_logits=False"):
        ours.F1()(LABELS, CHANCES)
    assert ours.F1(from_logits=True)([1, 1], [0.1, 0.9]) == ours.F1()([1, 1], [0.1, 0.2]) == 1
    assert ours.F1()(TRUE, SAID) == 0.4


@pytest.mark.parametrize(
    ("make", "expected"),
    [(ours.R2, -4), (ours.MAPE, 200 / 3), (partial(ours.Rescaled, "r2", 2), -4)],
)
def test_where_values_cannot_show_the_order_the_call_takes_keywords(make, expected):
    with pytest.raises(TypeError, match="by keyword"):
        make().update_state([1.0, 2, 3], [2.0, 2, 6])
    assert make()(y_true=[1.0, 2, 3], y_pred=[2.0, 2, 6]) == pytest.approx(expected)


def test_a_symmetric_metric_takes_either_order():
    output = torch.tensor([1.0, 2], requires_grad=True)
    assert ours.MAE()(output, [2, 4]) == ours.Rescaled("mae")([2, 4], output) == 1.5


NEEDED = {"num_classes": 2, "target_class_ids": [0], "fn": np.subtract, "metric": "r2"}
CLASSES = sorted(set(ours.__all__) - {"Metric"})


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_has_one_order_and_can_be_copied_and_pickled_when_fresh(name):
    cls = getattr(ours, name)
    if name not in ("Mean", "Sum"):
        parameters = list(inspect.signature(cls.update_state).parameters)
        assert parameters == ["self", "y_true", "y_pred", "sample_weight"]
    parameters = inspect.signature(cls).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
    metric = cls(**{one: NEEDED.get(one, 0.5) for one in needed})
    for twin in (copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        twin.load_state_dict(metric.state_dict())
        np.testing.assert_equal(twin.result(), metric.result())


def test_r2_with_validation_in_mid_epoch():
    model = compiled(Echo(), "sgd", "mse", ["r2"], learning_rate=0)
    x, y = np.random.rand(2, 12)
    every = kt.Every(steps=2)
    logs = model.fit(x, y, 2, 1, 0, validation_data=(x[:5], y[:5]), validation_freq=every).history
    expected = [sk.r2_score(y, x), sk.r2_score(y[:5], x[:5])]
    assert [logs["r2"][0], logs["val_r2"][0]] == pytest.approx(expected, rel=1e-4)
