"""Subclasses with a loss or a step of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import EarlyStopping
from kerastorch.schedules import WarmupCosine
from tests.support.plain import (
    Echo,
    Then,
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    plain_loop,
    table,
    weights,
)


class Penalised(kt.Model):
    def compute_loss(self, x, y, y_pred, sample_weight):
        penalty = self.module[0].weight.square().sum()
        return super().compute_loss(x, y, y_pred, sample_weight) + penalty


@pytest.mark.parametrize("accumulation", [1, 2])
def test_compute_loss_adds_a_penalty_to_the_gradient_and_the_logs(accumulation):
    module, (x, y) = mlp(), table(11)
    reference = copy.deepcopy(module)

    def loss(rows):
        return F.cross_entropy(reference(x[rows]), y[rows]) + reference[0].weight.square().sum()

    plain_loop(reference, torch.optim.SGD(reference.parameters(), lr=0.1), loss, 11, 4)
    options = {"learning_rate": 0.1, "gradient_accumulation_steps": accumulation}
    model = compiled(module, "sgd", "cross_entropy", cls=Penalised, **options)
    model.fit(x, y, 4 // accumulation, verbose=0, shuffle=False)
    assert_same_weights(module, reference)
    assert model.evaluate(x, y, 4, 0) == pytest.approx(loss(slice(None)).item())


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("loss", [["mse", None], ["mse", "mse"]])
def test_a_penalty_added_in_place_counts_too(accumulation, loss):
    class InPlace(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            loss = super().compute_loss(x, y, y_pred, sample_weight)
            loss += 3 * self.module.inner.weight
            return loss

    options = {"learning_rate": 1, "gradient_accumulation_steps": accumulation}
    model = compiled(Then(Echo(), lambda p: (p, p)), "sgd", loss, cls=InPlace, **options)
    history = model.fit([(torch.zeros(2), torch.zeros(2))] * accumulation, verbose=0)
    assert (history.history["loss"], model.module.inner.weight.item()) == ([3], -2)


def test_compute_loss_may_replace_the_loss_and_needs_no_targets():
    class Autoencoder(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return F.mse_loss(y_pred, x)

    module, x = mlp(4), torch.randn(9, 4)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters())
    plain_loop(reference, optimizer, lambda r: F.mse_loss(reference(x[r]), x[r]), 9, 4)
    compiled(module, "adam", cls=Autoencoder).fit(x, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(module, reference)


class ByHand(kt.Model):
    def train_step(self, batch):
        x, y = batch
        y_pred = self.module(x)
        loss = self.compute_loss(x, y, y_pred)
        self.update(loss)
        return {"loss": loss, "rows": len(x), **self.compute_metrics(x, y, y_pred)}


def test_update_and_compute_metrics_give_a_custom_step_all_that_the_default_has():
    module, (x, y), results = mlp(), table(11), []
    y[:3] = -100
    for cls in (kt.Model, ByHand):
        options = {"gradient_accumulation_steps": 2, "global_clipnorm": 0.1}
        arguments = (copy.deepcopy(module), "adam", "cross_entropy", ["f1"])
        model = compiled(*arguments, cls=cls, scheduler=WarmupCosine(2), **options)
        logs = model.fit(x, y, 4, 2, 0, shuffle=False, validation_data=(x, y)).history
        results.append([logs, model.module.state_dict()])
    assert results[1][0].pop("rows") == pytest.approx([(4 * 4 + 4 * 4 + 3 * 3) / 11] * 2)
    torch.testing.assert_close(*results)


def test_a_step_may_change_the_batch_and_hand_it_to_the_default():
    class Doubled(kt.Model):
        def test_step(self, batch):
            x, y = batch
            return {**super().test_step((2 * x, y)), "mean": x.mean()}

        def predict_step(self, batch):
            return super().predict_step(2 * batch)

    model = compiled(Echo(), "sgd", "mae", ["mse"], cls=Doubled)
    logs = model.evaluate([1.0, 1.0, 4.0], [0, 0, 0], 2, 0, return_dict=True)
    assert logs == {"loss": 4, "mse": 24, "mean": 2}
    assert model.predict([1.0, 4.0], verbose=0).tolist() == [2, 8]


class Raw(kt.Model):
    def train_step(self, batch):
        self.optimizer.zero_grad()
        loss = F.cross_entropy(self.module(batch[0]), batch[1])
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}


def test_a_step_may_drive_the_optimizer_itself():
    module, data = mlp(), table()
    default = compiled(copy.deepcopy(module), "adam", "cross_entropy")
    for model in (default, compiled(module, "adam", cls=Raw)):
        model.fit(*data, 6, 2, 0, shuffle=False)
    assert_same_weights(module, default.module)


def realism(logits, real):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))


class GAN(kt.Model):
    def train_step(self, real):
        generator, critic = self.module["generator"], self.module["critic"]
        fake = generator(real.flip(1))
        critic_loss = realism(critic(real), 1) + realism(critic(fake.detach()), 0)
        self.update(critic_loss, self.optimizers["critic"])
        generator_loss = realism(critic(fake), 1)
        self.update(generator_loss, "generator")
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def test_a_gan_gives_the_weights_of_a_plain_loop_and_works_with_callbacks():
    module, x = nn.ModuleDict({"generator": mlp(4), "critic": mlp(1)}), torch.randn(10, 4)
    reference = copy.deepcopy(module)
    generator, critic = reference.values()
    of_generator = torch.optim.Adam(generator.parameters(), lr=0.01)
    of_critic = torch.optim.RMSprop(critic.parameters(), lr=0.02)
    for real in x.split(4) * 2:
        fake = generator(real.flip(1))
        of_critic.zero_grad()
        (realism(critic(real), 1) + realism(critic(fake.detach()), 0)).backward()
        of_critic.step()
        of_generator.zero_grad()
        realism(critic(fake), 1).backward()
        of_generator.step()

    optimizers = {"generator": "adam", "critic": "rmsprop"}
    model = compiled(module, optimizers, cls=GAN, learning_rate={"generator": 0.01, "critic": 0.02})
    stop = EarlyStopping("generator_loss", min_delta=9)
    history = model.fit(x, None, 4, 5, 0, [stop], shuffle=False)
    assert_same_weights(module, reference)
    assert list(history.history) == ["critic_loss", "generator_loss", "learning_rate"]


def test_one_optimizers_loss_never_leaks_into_anothers_accumulated_gradient():
    class Two(kt.Model):
        def train_step(self, x):
            a, b = (part.weight for part in self.module.values())
            self.update(a * 1 + b * 100, "a")
            self.update(a * 100 + b * 2, "b")
            return {}

    module = nn.ModuleDict({"a": Echo(), "b": Echo()})
    options = {"learning_rate": 1, "gradient_accumulation_steps": 2}
    compiled(module, {"a": "sgd", "b": "sgd"}, cls=Two, **options).fit([0.0] * 2, None, 1, 1, 0)
    assert [part.weight.item() for part in module.values()] == [0, -1]


def test_a_step_that_returns_no_dict_is_an_error():
    class Bare(kt.Model):
        def train_step(self, batch):
            return super().train_step(batch)["loss"]

    with pytest.raises(TypeError, match="must return a dict"):
        compiled(mlp(), "sgd", "cross_entropy", cls=Bare).fit(*table(), verbose=0)


def test_the_keys_of_several_optimizers_must_name_submodules():
    module = nn.ModuleDict({"a": Echo(), "b": Echo()})
    with pytest.raises(ValueError, match=r"submodules.*\['a', 'b'\]"):
        compiled(module, {"c": "sgd"})


def test_a_step_that_bypasses_update_is_refused_if_it_would_lose_settings():
    compiled(mlp(), cls=Raw).fit(*table(), verbose=0)
    model = compiled(mlp(), cls=Raw, scheduler=WarmupCosine(), global_clipnorm=1)
    before = weights(model.module)
    with pytest.raises(ValueError, match="self.update.*the schedule, clipping"):
        model.fit(*table(), epochs=2, verbose=0)
    assert_untouched(model.module, before)


@pytest.mark.parametrize("make", [mlp, lambda: nn.ModuleDict({"part": mlp()})])
def test_validation_that_needs_a_test_step_says_so_before_training(make):
    model = compiled(make(), cls=Raw)
    with pytest.raises((TypeError, ValueError), match="validation runs test_step"):
        model.fit(*table(), validation_data=table(), verbose=0)
    assert not model.optimizer.state


class Calibrated(nn.Module):
    """Takes its scale from the first batch that it sees."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.zeros(()))

    def forward(self, y_pred, y_true):
        self.scale += y_true.abs().mean() * (self.scale == 0)
        return (y_pred - y_true).square().mean() / self.scale


@pytest.mark.parametrize("waits", [False, True])
def test_the_rehearsal_of_validation_neither_marks_the_loss_nor_refuses_a_model_that_waits(waits):
    class Annealed(kt.Model):
        def compute_loss(self, x, y, y_pred, sample_weight):
            return super().compute_loss(x, y, y_pred) * (self.beta if waits else 1)

    loss = Calibrated()
    model = compiled(Echo(), "sgd", loss, cls=Annealed)
    begin = kt.callbacks.LambdaCallback(on_epoch_begin=lambda *_: setattr(model, "beta", 1))
    longer = (torch.ones(2, 9), torch.full((2, 9), 100.0))
    model.fit(torch.ones(2, 5), torch.full((2, 5), 2.0), 2, 1, 0, [begin], validation_data=longer)
    assert loss.scale == 2
