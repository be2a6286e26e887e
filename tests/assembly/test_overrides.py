"""Overriding one method of `Model` changes that alone, and a subclass may use any name."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import kerastorch as kt
from tests.support.plain import (
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    plain_loop,
    table,
    weights,
)


class OwnLoss(kt.Model):
    def adjust(self, loss):
        return loss + 0

    def compute_loss(self, x, y, y_pred, sample_weight=None):
        return self.adjust(super().compute_loss(x, y, y_pred, sample_weight))


class OwnMetrics(kt.Model):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight)


class OwnTrainStep(kt.Model):
    def train_step(self, batch):
        return super().train_step(batch)


class OwnTestStep(kt.Model):
    def test_step(self, batch):
        return super().test_step(batch)


class OwnEverything(OwnLoss, OwnMetrics, OwnTrainStep, OwnTestStep):
    pass


class WrittenOut(OwnLoss):
    def train_step(self, batch):
        x, y = batch
        loss = self.compute_loss(x, y, self.module(x))
        self.update(loss)
        return {"loss": loss}


ONLY_CALL_SUPER = [OwnLoss, OwnMetrics, OwnTrainStep, OwnTestStep, OwnEverything]
ADJUSTMENTS = {
    "plus zero": lambda loss, module: loss + 0,
    "halved": lambda loss, module: loss / 2,
    "penalty": lambda loss, module: loss + 0.1 * module[1].weight.square().sum(),
}


def padded_tokens():
    """Return six sequences, whose pairs hold 3, 12 and 5 real tokens."""
    tokens, lengths = torch.randint(7, (6, 6)), torch.tensor([1, 2, 6, 6, 4, 1])
    return tokens, torch.where(torch.arange(6) < lengths[:, None], tokens % 3, -100)


def tagger(cls, adjustment, **options):
    """Return a model, a copy of its module, and that copy's loss over real tokens."""
    net = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 3))
    reference = copy.deepcopy(net)
    model = compiled(net, "sgd", "cross_entropy", cls=cls, learning_rate=0.5, **options)
    model.adjust = lambda loss: adjustment(loss, net)
    return model, reference, lambda x, y: adjustment(F.cross_entropy(reference(x).mT, y), reference)


@pytest.mark.parametrize("adjustment", ADJUSTMENTS.values(), ids=ADJUSTMENTS)
def test_an_adjusted_loss_is_still_evaluated_over_real_tokens(adjustment):
    (model, _, plain_loss), (x, y) = tagger(OwnLoss, adjustment), padded_tokens()
    assert model.evaluate(x, y, 2, 0) == pytest.approx(plain_loss(x, y).item(), rel=1e-5)


@pytest.mark.parametrize("cls", [OwnLoss, OwnEverything, WrittenOut])
@pytest.mark.parametrize("adjustment", ADJUSTMENTS.values(), ids=ADJUSTMENTS)
def test_an_adjusted_loss_still_accumulates_as_one_batch_of_real_tokens(adjustment, cls):
    model, reference, plain_loss = tagger(cls, adjustment, gradient_accumulation_steps=3)
    x, y = padded_tokens()
    expected = plain_loss(x, y).item()
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    plain_loop(reference, optimizer, lambda rows: plain_loss(x[rows], y[rows]), 6, 6)

    history = model.fit(x, y, 2, shuffle=False, verbose=0).history

    assert_same_weights(model.module, reference)
    assert history["loss"] == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("cls", ONLY_CALL_SUPER)
def test_an_override_that_only_calls_super_changes_no_log_and_no_weight(cls):
    (x, y), results = padded_tokens(), []
    for kind in (cls, kt.Model):
        torch.manual_seed(1)
        options = {"metrics": ["accuracy"], "gradient_accumulation_steps": 2}
        model, *_ = tagger(kind, ADJUSTMENTS["plus zero"], **options)
        history = model.fit(x, y, 2, 2, 0, validation_data=(x, y), shuffle=False).history
        results.append([history, weights(model.module)])
    torch.testing.assert_close(*results)
    assert list(results[0][0]) == list(results[1][0])


def with_a_stray_label():
    x, y = table()
    y[-1] = 3
    return x, y


def fit(model, x, y, **options):
    return model.fit(x, y, 5, shuffle=False, verbose=0, **options)


MISTAKES = {
    "a stray label": (mlp, lambda model: fit(model, *with_a_stray_label())),
    "a stray validation label": (
        mlp,
        lambda model: fit(model, *table(), validation_data=with_a_stray_label()),
    ),
    "a stray label in evaluate": (mlp, lambda model: model.evaluate(*with_a_stray_label(), 5, 0)),
    "a stray label in one batch": (mlp, lambda model: model.train_on_batch(*with_a_stray_label())),
    "a softmax before the loss": (
        lambda: mlp().append(nn.Softmax(1)),
        lambda model: fit(model, *table()),
    ),
}


@pytest.mark.parametrize("cls", ONLY_CALL_SUPER)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_override_keeps_the_usual_error_before_any_update(mistake, cls):
    network, call = MISTAKES[mistake]
    with pytest.raises(ValueError, match="label|softmax") as usual:
        call(compiled(network(), "adam", "cross_entropy"))

    model = compiled(network(), "adam", "cross_entropy", cls=cls)
    before = weights(model.module)
    with pytest.raises(usual.type) as own:
        call(model)
    assert str(own.value) == str(usual.value)
    # Only when a test_step runs does it show whether it maps its labels.
    if "validation" not in mistake or cls.test_step is kt.Model.test_step:
        assert_untouched(model.module, before)


def test_a_step_that_maps_its_labels_is_not_refused_for_the_raw_ones():
    class CountsFromOne(kt.Model):
        def train_step(self, batch):
            x, y = batch
            return super().train_step((x, y - 1))

    net, (x, y) = mlp(), table()
    plain = compiled(copy.deepcopy(net), "adam", "cross_entropy")
    fit(plain, x, y)
    fit(compiled(net, "adam", "cross_entropy", cls=CountsFromOne), x, y + 1)
    assert_same_weights(net, plain.module)


def test_model_takes_no_private_name_that_a_subclass_might_want():
    model = compiled(mlp(), "adam", "cross_entropy")
    fit(model, *table())
    model.predict(table()[0], verbose=0)
    private = [name for name in dir(model) if name.startswith("_") and not name.endswith("__")]
    assert [name for name in private if not name.startswith("_Model__")] == []


class WithAttribute(kt.Model):
    def __init__(self, module, device, name):
        super().__init__(module, device)
        setattr(self, name, 0)


NAMES = "_step _state _store _devices _overrides _set_frozen _predict_here _learner _run _module"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_subclass_may_keep_an_attribute_under_any_private_name(name, tmp_path):
    net, (x, y) = mlp(), table()
    plain, model = kt.Model(copy.deepcopy(net), "cpu"), WithAttribute(net, "cpu", name)
    for one in (plain, model):
        one.to("cpu").compile("adam", "cross_entropy", ["accuracy"])
        one.freeze("0")
        fit(one, x, y, validation_data=(x, y), callbacks=[kt.callbacks.BackupAndRestore(tmp_path)])
        one.train_on_batch(x, y)
        one.summary(x, print_fn=len)
    model.save(tmp_path / "model.h5")

    loaded = kt.load_model(tmp_path / "model.h5", "cpu")
    for one in (model, loaded, pickle.loads(pickle.dumps(model))):
        assert getattr(one, name) == 0
        assert one.compute_loss(x, y, net(x)).item() == pytest.approx(
            plain.evaluate(x, y, 20, 0)[0]
        )
        torch.testing.assert_close(one.predict(x, verbose=0), plain.predict(x, verbose=0))


def test_a_subclass_may_count_its_steps_in_self_step():
    class Counting(kt.Model):
        _step = 0

        def train_step(self, batch):
            self._step += 1
            return super().train_step(batch)

    model = compiled(mlp(), "adam", "cross_entropy", cls=Counting)
    fit(model, *table(), epochs=2)
    assert model._step == 8
