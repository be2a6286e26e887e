"""Metrics that a custom step updates itself, and other habits of Keras's steps."""

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

import kerastorch as kt
from tests.support.plain import Echo, compiled


class Holds(kt.Model):
    def __init__(self, module, device="auto"):
        super().__init__(module, device)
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


def test_metrics_names_gives_the_place_of_a_steps_extra_value():
    class Extra(kt.Model):
        def test_step(self, batch):
            return {**super().test_step(batch), "extra": 7.0}

    model = compiled(Echo(), "sgd", "mse", ["mae"], cls=Extra)
    assert model.evaluate(X, Y, verbose=0) == pytest.approx([6.8, 7, 2])
    assert model.metrics_names == ["loss", "extra", "mae"]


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


class Largest(kt.metrics.Metric):
    def reset_state(self):
        self.largest = 0.0

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.largest = max(self.largest, y_true.max().item())

    def result(self):
        return self.largest


class MeanAndLargest(kt.metrics.Mean):
    def reset_state(self):
        super().reset_state()
        self.largest = 0.0


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("cls", [Largest, MeanAndLargest])
@pytest.mark.usefixtures("forked_workers")
def test_a_state_that_workers_cannot_join_is_refused_before_training(cls):
    model = Holds(Echo(), ["cpu", "cpu"])
    model.compile("sgd", learning_rate=0.1)
    model.largest = cls()
    with pytest.raises(Exception, match=f"holds a {cls.__name__} .* only its share"):
        model.fit(X + 1, Y, 2, verbose=0)
    assert model.module.weight.item() == 1
