"""Mappings of losses, their weights, and what else reaches the logs."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import r2_score
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.support.plain import Echo, Then, assert_same_weights, compiled, mlp, plain_loop, table


def terms(output):
    return {"square": output.square().mean(), "size": output.abs().mean()}


class GivesTerms(kt.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return terms(y_pred)


class StepGivesTerms(kt.Model):
    def train_step(self, batch):
        self.update(loss := terms(self.module(batch)))
        return {"loss": loss}

    def test_step(self, batch):
        return {"loss": terms(self.module(batch))}


@pytest.mark.parametrize("cls", [kt.Model, GivesTerms, StepGivesTerms])
def test_terms_are_summed_under_their_weights_and_each_is_logged(cls):
    net, x = mlp(), table(10)[0]
    reference = copy.deepcopy(net)

    def loss(rows):
        return reference(x[rows]).square().mean() + 0.3 * reference(x[rows]).abs().mean()

    plain_loop(reference, torch.optim.SGD(reference.parameters(), 0.1), loss, 10, 10)
    options = {"learning_rate": 0.1, "loss_weights": {"size": 0.3}, "cls": cls}
    module = Then(net, terms) if cls is kt.Model else net
    model = compiled(module, "sgd", gradient_accumulation_steps=3, **options)
    history = model.fit(x, batch_size=4, shuffle=False, verbose=0).history
    assert_same_weights(net, reference)
    assert list(history) == ["loss", "square", "size", "learning_rate"]
    expected = {"loss": loss(slice(10)), **terms(reference(x))}
    expected = {key: value.item() for key, value in expected.items()}
    assert model.evaluate(x, None, 3, 0, return_dict=True) == pytest.approx(expected)
    assert model.evaluate(x, None, 3, 0) == pytest.approx(expected["loss"])


def test_beside_a_loss_entry_scalars_are_only_logged_and_a_squeezed_output_is_not():
    def output(p):
        return {"loss": p.sum() / len(p), "peak": 2 * p.mean(), "guess": p.squeeze()}

    model = compiled(Then(Echo(), output), "sgd")
    logs = model.evaluate([1.0, 2.0, 6.0], None, 2, 0, return_dict=True)
    assert logs == pytest.approx({"loss": 3, "peak": 6})


@pytest.mark.parametrize(
    ("output", "weights", "message"),
    [
        (terms, {"sizes": 1}, "Did you mean 'size'"),
        (lambda p: {"loss": p.mean(), **terms(p)}, {"size": 2}, "no 'loss' entry"),
        (lambda p: {"logits": p, "scale": p.mean()}, None, "give the module its labels"),
        (lambda p: {"error": p[:, 0], "kl": p.mean()}, None, "return its mean"),
    ],
)
def test_terms_and_weights_that_would_be_lost_are_refused(output, weights, message):
    with pytest.raises(ValueError, match=message):
        compiled(Then(mlp(), output), "sgd", loss_weights=weights).fit(table()[0], verbose=0)


def test_a_weight_that_a_compute_loss_neither_names_nor_reads_is_refused():
    class Doubled(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            factor = self.loss_weights["factor"] if self.reads else 2
            return super().compute_loss(x, y, y_pred) * factor

    model = compiled(Echo(), "sgd", "mse", loss_weights={"factor": 2}, cls=Doubled)
    model.reads = False
    with pytest.raises(ValueError, match="loss_weights names"):
        model.fit([1.0], [0.0], verbose=0)
    model.reads = True
    model.fit([1.0], [0.0], verbose=0)


def test_an_outputs_weight_changed_in_mid_epoch_acts_from_the_next_batch_and_is_kept():
    module = Then(Echo(), lambda p: {"a": p, "b": 2 * p})
    model = compiled(module, "sgd", {"a": "mse", "b": "mse"}, learning_rate=0)
    assert model.loss_weights == {"a": 1, "b": 1}
    change = LambdaCallback(on_train_batch_end=lambda *_: model.loss_weights.update(b=0.5))
    history = model.fit([1.0, 1.0], [0.0, 0.0], 1, 2, 0, [change]).history
    assert (history["loss"], history["b_loss"]) == ([4, 3], [4, 4])
    assert copy.deepcopy(model).loss_weights == {"a": 1, "b": 0.5}
    assert type(pickle.loads(pickle.dumps(model.loss_weights))) is dict
    model.loss_weights = {"a": 0}
    assert model.test_on_batch([1.0], [0.0]) == [2, 1, 4]
    with pytest.raises(ValueError, match="names the output 'c'"):
        model.loss_weights["c"] = 1


def test_each_part_of_a_sum_of_losses_counts_by_its_own_things():
    x, y = torch.randn(4, 3, 5), torch.randint(3, (4, 5))
    y[0, 1:], y[2, 3:] = -100, -100
    model = compiled(Echo(), "sgd", kt.losses.Sum("cross_entropy", "dice", weights=[1, 2]))
    entropy, dice = (
        F.cross_entropy(x, y).item(),
        compiled(Echo(), "sgd", "dice").test_on_batch(x, y),
    )
    expected = {"loss": entropy + 2 * dice, "cross_entropy_loss": entropy, "dice_loss": dice}
    assert model.evaluate(x, y, 1, 0, return_dict=True) == pytest.approx(expected)
    assert model.evaluate(x, y, 3, 0) == pytest.approx(expected["loss"])


def test_two_calls_of_the_loss_on_the_same_padded_targets_count_by_tokens():
    class Twice(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return (super().compute_loss(x, y, y_pred) + super().compute_loss(x, y, y_pred)) / 2

    x, y = torch.randn(3, 4, 5), torch.randint(4, (3, 5))
    y[0, 1:] = -100
    found = compiled(Echo(), "sgd", "cross_entropy", cls=Twice).evaluate(x, y, 1, 0)
    assert found == pytest.approx(F.cross_entropy(x, y).item())


class Gives(kt.metrics.Metric):
    def __init__(self, value, name="score"):
        super().__init__(name)
        self.value = value

    def reset_state(self):
        pass

    def update_state(self, y_pred, y_true):
        pass

    def result(self):
        return self.value


def test_a_vector_is_logged_by_index_and_a_matrix_only_returned_in_a_dict():
    metrics = [Gives(torch.tensor([1, 2])), Gives(np.eye(2), "grid"), Gives({"ap": [3, 4]}, "all")]
    model = compiled(Echo(), "sgd", "mse", metrics, learning_rate=0)
    keys = ["loss", "score_0", "score_1", "ap_0", "ap_1"]
    assert list(model.fit([1.0], [1.0], verbose=0).history) == [*keys, "learning_rate"]
    assert model.evaluate([1.0], [1.0], verbose=0) == [0, 1, 2, 3, 4]
    assert model.metrics_names == keys
    assert model.test_on_batch([1.0], [1.0], return_dict=True)["grid"].tolist() == [[1, 0], [0, 1]]


def test_log_keys_that_would_clash_are_refused():
    with pytest.raises(ValueError, match="logged as 'val_loss'"):
        compiled(Echo(), "sgd", {"val": "mse", "key": "mse"})
    with pytest.raises(ValueError, match="logged as 'epoch'"):
        compiled(Echo(), "sgd", "mse", [Gives(0, "epoch")])
    with pytest.raises(ValueError, match="logged as 'mae'"):
        compiled(Echo(), "sgd", "mse", ["mae", Gives({"mae": 0})]).test_on_batch([1.0], [1.0])
    torchmetrics = pytest.importorskip("torchmetrics")
    collection = torchmetrics.MetricCollection({"mae": torchmetrics.MeanSquaredError()})
    with pytest.raises(ValueError, match="logged as 'mae'"):
        compiled(Echo(), "sgd", "mse", ["mae", collection])


def test_validation_metrics_are_left_out_of_training():
    model = compiled(Echo(), "sgd", "mse", ["mae"], validation_metrics=["rmse"], learning_rate=0)
    history = model.fit([3.0], [1.0], validation_data=([4.0], [1.0]), verbose=0).history
    assert (history["val_rmse"], "rmse" in history) == ([3], False)
    assert model.metrics_names == ["loss", "mae", "rmse"]
    assert model.evaluate([3.0], [1.0], verbose=0) == [4, 2, 2]


@pytest.mark.float64
@pytest.mark.parametrize("as_stream", [False, True])
def test_float64_targets_reach_a_float64_outputs_loss_and_metrics_unrounded(as_stream):
    x = np.linspace(-4, 4, 9)
    y = 1e9 + x + np.resize([0.5, -0.5], 9)
    model = compiled(
        Then(Echo(), lambda p: p.double() + 1e9), "sgd", "mse", ["r2"], learning_rate=0
    )
    data = ([(x[:5], y[:5]), (x[5:], y[5:])],) if as_stream else (x, y, 4)
    logs = model.fit(*data, verbose=0).history
    assert logs["loss"] + logs["r2"] == pytest.approx([0.25, r2_score(y, x + 1e9)])


@pytest.mark.parametrize("key", ["error", "another_name"])
def test_a_steps_own_listed_metrics_are_reset_and_not_averaged_again(key):
    class Own(kt.Model):
        mean = kt.metrics.Mean(name="error")

        @property
        def metrics(self):
            return [self.mean]

        def test_step(self, batch):
            self.mean.update_state(batch)
            return {"loss": batch.mean(), key: self.mean.result()}

        train_step = test_step

    model, x = compiled(Echo(), "sgd", "mse", cls=Own), np.array([9.0, 1, 1, 1])
    logs = model.fit(x, None, 1, 2, 0, validation_data=(x + 1,), shuffle=False).history
    assert (logs[key], logs[f"val_{key}"], logs["loss"]) == ([3, 3], [4, 4], [3, 3])


def test_compute_loss_is_told_whether_it_trains():
    class Told(kt.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + 10 * training

    model = compiled(Echo(), "sgd", "mse", cls=Told)
    logs = model.fit([1.0], [1.0], validation_data=([1.0], [1.0]), verbose=0).history
    assert (logs["loss"], logs["val_loss"]) == ([10], [0])
    assert model.evaluate([1.0], [1.0], verbose=0) == 0


def test_list_targets_for_named_outputs_are_refused_with_the_dict_to_pass():
    model = compiled(
        Then(nn.Linear(1, 1), lambda p: {"b": p, "a": p}), "sgd", {"b": "mse", "a": "l1"}
    )
    with pytest.raises(ValueError, match=r"y=\{'b': \.\.\., 'a': \.\.\.\}"):
        model.fit(np.ones((2, 1)), [np.ones(2), np.ones(2)], verbose=0)
