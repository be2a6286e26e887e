"""Metrics that a custom step updates itself, and other habits of Keras's steps."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import kerastorch as kt
from tests.plain import Echo, compiled


class Holds(kt.Model):
    def __init__(self, module):
        super().__init__(module)
        self.tracker, self.error = kt.metrics.Mean(name="loss"), kt.metrics.MeanAbsoluteError()

    def test_step(self, batch):
        x, y = batch
        y_pred = self(x)
        self.tracker.update_state(losses := (y_pred - y).square())
        self.error.update_state(y, y_pred)
        if torch.is_grad_enabled():
            self.update(losses.mean())
        return {"loss": self.tracker.result(), "mae": self.error.result()}

    train_step = test_step


class Lists(Holds):
    @property
    def metrics(self):
        return [self.tracker, self.error]


X, Y = np.zeros((5, 1)), np.array([[4.0], [4], [1], [1], [0]])


@pytest.mark.parametrize("cls", [Holds, Lists])
def test_running_results_are_reset_for_each_pass_and_not_averaged_again(cls):
    model = compiled(Echo(), "sgd", learning_rate=0, cls=cls)
    logs = model.fit(X, Y, 2, 2, 0, validation_data=(X[2:], Y[2:]), shuffle=False).history
    expected = {"loss": 6.8, "mae": 2, "val_loss": 2 / 3, "val_mae": 2 / 3, "learning_rate": 0}
    assert logs == {key: pytest.approx([value] * 2) for key, value in expected.items()}
    assert model.evaluate(X, Y, 2, 0) == pytest.approx([6.8, 2])
    assert model.train_on_batch(X[:2], Y[:2]) == [16, 4]


class Scores(kt.Model):
    def test_step(self, batch):
        (metric,) = self.held.values() if isinstance(self.held, dict) else [self.held]
        metric.update_state(y_true=batch[1], y_pred=batch[0])
        return {"error": metric.result()}


@pytest.mark.parametrize("listed", [None, []])
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_a_metric_in_an_attribute_is_always_reset_before_each_pass(in_a_dict, listed):
    model = compiled(Echo(), "sgd", "mse", cls=Scores)
    model.unused = [kt.metrics.AUC(), kt.metrics.F1()]
    model.held = {"error": kt.metrics.MAE()} if in_a_dict else kt.metrics.MAE()
    if listed is not None:
        model.metrics = listed
    assert [model.evaluate(X, y, 2, 0) for y in (Y, 2 * Y)] == pytest.approx([2, 4])


def test_a_compiled_metric_that_is_an_attribute_too_keeps_its_place_in_the_list():
    class Overrides(kt.Model):
        def test_step(self, batch):
            return super().test_step(batch)

    error = kt.metrics.MAE()
    model = compiled(Echo(), "sgd", "mse", ["mse", error], cls=Overrides)
    model.error = error
    assert model.evaluate(X, Y, 2, 0) == pytest.approx([6.8, 6.8, 2])


def test_an_evaluation_in_mid_epoch_leaves_the_running_results_alone():
    model = compiled(Echo(), "sgd", learning_rate=0, cls=Holds)
    peek = kt.callbacks.LambdaCallback(on_train_batch_end=lambda *_: model.test_on_batch(X, X))
    assert model.fit(X, Y, 2, 1, 0, [peek], shuffle=False).history["mae"] == [2]


def test_a_model_with_its_own_metrics_is_saved_and_loaded(tmp_path):
    model = compiled(Echo(), "sgd", learning_rate=0, cls=Holds)
    model.fit(X, Y, 2, 1, 0)
    model.save(tmp_path / "model.h5")
    assert Holds.load(tmp_path / "model.h5").evaluate(X, Y, 2, 0) == pytest.approx([6.8, 2])


def test_a_metric_that_compute_loss_updates_is_logged_and_a_vector_has_a_key_a_value():
    class Tracks(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            self.each.update_state(y, y_pred)
            return super().compute_loss(x, y, y_pred, sample_weight)

    model = compiled(Echo(), "sgd", "mse", cls=Tracks)
    model.each, model.unused = kt.metrics.R2Score(None), kt.metrics.Mean()
    x, y = np.random.rand(2, 9, 2)
    first, second = sk.r2_score(y, x, multioutput="raw_values")
    expected = {"loss": np.square(x - y).mean(), "r2_score_0": first, "r2_score_1": second}
    assert model.evaluate(x, y, 4, 0, return_dict=True) == pytest.approx(expected, rel=1e-5)


def test_a_step_may_return_the_vector_of_its_own_metric():
    class Returns(kt.Model):
        def test_step(self, batch):
            return {"hits": self.counts(batch[1], batch[0])}

    model = compiled(Echo(), "sgd", "mse", cls=Returns)
    model.counts = kt.metrics.TruePositives([0.3, 0.6])
    found = model.evaluate([0.4, 0.7, 0.5], [1, 1, 1], 2, 0, return_dict=True)
    assert found == {"hits_0": 3, "hits_1": 1}


def test_compute_loss_is_told_whether_it_is_training():
    class Told(kt.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + training

    model = compiled(Echo(), "sgd", "mse", learning_rate=0, cls=Told)
    logs = model.fit(X, X, verbose=0, validation_data=(X, X)).history
    assert (logs["loss"], logs["val_loss"], model.evaluate(X, X, verbose=0)) == ([1], [0], 0)


def test_metrics_names_gives_the_place_of_a_steps_extra_value():
    class Extra(kt.Model):
        def test_step(self, batch):
            return {**super().test_step(batch), "extra": 7.0}

    model = compiled(Echo(), "sgd", "mse", ["mae"], cls=Extra)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx([6.8, 7, 2])
    assert model.metrics_names == ["loss", "extra", "mae"]


def test_names_that_sound_like_kerass_order_get_a_warning():
    y_true, y_pred = torch.rand(2, 5)
    with pytest.warns(UserWarning, match="target first, as in Keras"):
        kt.metrics.R2().update_state(y_true, y_pred)
    kt.metrics.R2().update_state(y_pred, y_true)
    assert kt.metrics.R2Score()(y_true, y_pred) == pytest.approx(sk.r2_score(y_true, y_pred))


@pytest.mark.parametrize("name", ["AUC", "Precision", "Recall", "Accuracy", "IoU"])
def test_labels_before_scores_get_a_warning(name):
    with pytest.warns(UserWarning, match="target first, as in Keras"):
        getattr(kt.metrics, name)().update_state([0.0, 0, 1, 1], [0, 0.5, 0.3, 0.9])
    getattr(kt.metrics, name)().update_state([-1, 0.5, 0.3, 0.9], [0.0, 0, 1, 1])


@pytest.mark.parametrize("name", ["Precision", "Recall", "Accuracy", "IoU", "F1"])
def test_probabilities_in_place_of_logits_get_a_warning(name):
    narrow = torch.tensor([0.1, 0.2], requires_grad=True)
    for scores in ([0.1, 0.9], narrow.sigmoid()):
        with pytest.warns(UserWarning, match="given probabilities. Pass logits, or use"):
            getattr(kt.metrics, name)().update_state(y_true=[0, 1], y_pred=scores)
    getattr(kt.metrics, name)().update_state(y_true=[0, 1], y_pred=narrow)


def test_probabilities_get_no_warning_where_they_give_the_right_number():
    kt.metrics.Precision(thresholds=0.5).update_state([0.1, 0.9], [0, 1])
    kt.metrics.AUC().update_state([0.1, 0.9], [0, 1])
    rows = [[0.1, 0.8, 0.1], [0.7, 0.2, 0.1]]
    kt.metrics.Accuracy().update_state(rows, [1, 0])
    kt.metrics.AUC(from_logits=False).update_state(rows, [1, 0])
    with pytest.warns(UserWarning, match=r"AUC\(from_logits=False\)"):
        kt.metrics.AUC().update_state(rows, [1, 0])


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
    class FromLogits(getattr(kt.metrics, name)):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, y_pred.sigmoid(), sample_weight)

    class ByKeyword(getattr(kt.metrics, name)):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true=y_true.clone(), y_pred=y_pred.sigmoid())

    class SecondColumn(getattr(kt.metrics, name)):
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
    class OfScores(kt.metrics.MeanIoU):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, y_pred.argmax(-1), sample_weight)

    model = compiled(Echo(), "sgd", loss, [OfScores(2)])
    expected = sk.jaccard_score(LABELS, LOGITS > 0, average="macro")
    assert model.evaluate(np.c_[-LOGITS, LOGITS], LABELS, 3, 0)[1] == pytest.approx(expected)


def test_a_subclass_under_a_named_loss_passes_on_logits_in_either_order():
    class AsInKeras(kt.metrics.Precision):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true[1:], y_pred[1:])

    class AsHere(kt.metrics.Precision):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_pred[1:], y_true[1:])

    model = compiled(Echo(), "sgd", "bce", [AsInKeras(), AsHere()])
    assert model.evaluate(LOGITS, LABELS, verbose=0)[1:] == pytest.approx([0.4, 0.4])


@pytest.mark.parametrize("loss", ["mse", kt.losses.MeanSquaredError()])
def test_a_subclass_of_kerass_metrics_gets_the_target_first_unless_it_names_it_second(loss):
    class Named(kt.metrics.MeanAbsolutePercentageError):
        def update_state(self, a, b, sample_weight=None):
            super().update_state(a, b)

    class Starred(kt.metrics.MeanAbsolutePercentageError):
        def update_state(self, *arguments):
            super().update_state(*arguments)

    class Shortfall(kt.metrics.Mean):
        def update_state(self, labels, predictions, sample_weight=None):
            super().update_state(labels - predictions)

    class AsHere(kt.metrics.Mean):
        def update_state(self, y_pred, y_true, sample_weight=None):
            super().update_state(y_true - y_pred)

    model = compiled(Echo(), "sgd", loss, [Named(), Starred(), Shortfall(), AsHere()])
    assert model.evaluate([1.0], [4.0], verbose=0)[1:] == pytest.approx([75, 75, 3, 3])


def test_a_metric_class_whose_names_sound_like_kerass_order_gets_a_warning():
    class Mine(kt.metrics.MAE):
        def update_state(self, labels, predictions, sample_weight=None):
            super().update_state(labels, predictions)

    with pytest.warns(UserWarning, match="Mine.update_state takes .* rename labels to y_true"):
        compiled(Echo(), "sgd", "mse", [Mine()])


def test_kerass_variables_in_a_metric_are_told_what_to_use():
    with pytest.raises(AttributeError, match="plain attributes in reset_state"):
        kt.metrics.Metric().add_weight(name="total", initializer="zeros")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("self.zero_grad()", r"self.update\(loss\)"),
        ("self.optimizer.apply([], [])", r"self.update\(loss\)"),
        ("self.trainable_weights[0].value", r"self.update\(loss\)"),
        ("kt.optimizers.Adam().apply_gradients([])", r"self.update\(loss, 'submodule'\)"),
        ("self.optimizer.iterations", "total_updates"),
        ("self.optimizer.learning_rate.assign(1)", "learning_rate = value"),
        ("self.metrics", "compute_metrics"),
        ("self.losses", "regularizers"),
    ],
)
def test_a_line_of_kerass_own_step_is_told_what_to_use(line, fix):
    class Ported(kt.Model):
        def train_step(self, batch):
            eval(line)

    with pytest.raises(AttributeError, match=fix):
        compiled(Echo(), "adam", "mse", cls=Ported).fit(X, Y, verbose=0)
