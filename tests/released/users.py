"""The classes and functions that the fixtures name. Renaming or changing one breaks them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

import kerastorch as kt


def mlp(n_outputs=3, *ending, n_features=4):
    return nn.Sequential(nn.Linear(n_features, 3), nn.Tanh(), nn.Linear(3, n_outputs), *ending)


def normed():
    # A bias before BatchNorm has only rounding for a gradient, and Adam would magnify that.
    first = [nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Dropout(0.25)]
    return nn.Sequential(*first, nn.Linear(3, 3))


def conv_net():
    first = [nn.Conv2d(3, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Dropout(0.25), nn.Flatten(), nn.Linear(8, 3))


def tagger():
    return nn.Sequential(nn.Embedding(7, 2), nn.Linear(2, 3))


def gan_parts():
    return nn.ModuleDict({"generator": mlp(4), "critic": mlp(1)})


class Net(nn.Module):
    def __init__(self, n_features, n_outputs, width=2):
        super().__init__()
        self.first, self.last = nn.Linear(n_features, width), nn.Linear(width, n_outputs)

    def forward(self, x):
        return self.last(self.first(x).tanh())


class Pair(NamedTuple):
    kind: torch.Tensor
    size: torch.Tensor


class TwoHeads(nn.Module):
    def __init__(self, form="dict"):
        super().__init__()
        self.kind, self.size, self.form = nn.Linear(4, 3), nn.Linear(4, 1), form

    def forward(self, x):
        pair = Pair(self.kind(x), self.size(x))
        return {"dict": pair._asdict(), "tuple": tuple(pair), "named": pair}[self.form]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, left, right):
        return self.layer(left - right / 2)


class WithOwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, labels=None):
        logits = self.layer(x)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return {**loss, "logits": logits}


class Distiller(kt.Model):
    def __init__(self, module, device="cpu"):
        super().__init__(module, device)
        self.teacher = nn.Linear(4, 3).requires_grad_(False)
        self.temperature, self.offset = 2.0, torch.tensor([0.1, 0.2, 0.3])
        self._calls = 0

    def train_step(self, batch):
        x, y = batch
        self._calls += 1
        y_pred = self.module(x + 0.1 * torch.rand_like(x))
        gap = F.mse_loss(y_pred, self.teacher(x) / self.temperature)
        loss = self.compute_loss(x, y, y_pred) + gap / self._calls
        self.compute_metrics(x, y, y_pred)
        self.update(loss)
        return {"loss": loss, "gap": gap}

    def predict_step(self, batch):
        return super().predict_step(batch) + self.offset


class Penalised(kt.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        penalty = sum(parameter.square().sum() for parameter in self.module.parameters())
        return super().compute_loss(x, y, y_pred, sample_weight) + 0.01 * penalty

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, y, y_pred, sample_weight), "size": y_pred.abs().mean()}


class GAN(kt.Model):
    def train_step(self, real):
        generator, critic = self.module["generator"], self.module["critic"]
        fake = generator(torch.rand_like(real))
        critic_loss = F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()
        self.update(critic_loss, "critic")
        generator_loss = F.softplus(-critic(fake)).mean()
        self.update(generator_loss, self.optimizers["generator"])
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    def test_step(self, real):
        return {"critic_loss": F.softplus(-self.module["critic"](real)).mean()}

    def predict_step(self, batch):
        return self.module["generator"](batch)


class LearnedScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, y_pred, y_true):
        return F.mse_loss(y_pred, y_true) / self.log_scale.exp() + self.log_scale


class SharperFocal(kt.losses.Focal):
    def forward(self, y_pred, y_true):
        return super().forward(y_true=y_true, y_pred=2 * y_pred)


def error_per_sample(y_pred, y_true, power=2):
    return (y_pred - y_true).abs().pow(power).mean(1)


def lopsided_error(y_true, y_pred):
    return (y_pred - 2 * y_true).square().mean()


def label_logit(y_pred, y_true):
    return y_pred.gather(1, y_true[:, None])[:, 0]


class LargestOutput(kt.metrics.Metric):
    direction = "min"

    def reset_state(self):
        self.largest = 0.0

    def update_state(self, y_pred, y_true, sample_weight=None):
        self.largest = max(self.largest, y_pred.abs().max().item())

    def result(self):
        return self.largest


@dataclass
class Harmonic(kt.schedules.Schedule):
    offset: float = 3.0

    def factor(self, step, total):
        return self.offset / (self.offset + step)


def halving(epoch):
    return 0.1 * 0.5**epoch


def shrinking(epoch):
    return 0.9**epoch


def add_twice_the_loss(epoch, logs):
    logs["twice"] = 2 * logs["loss"]


def quick_adam(parameters):
    return torch.optim.Adam(parameters, lr=0.02, betas=(0.5, 0.9))


class Counter(kt.callbacks.Callback):
    """Logs how many batches it has seen, over all fits."""

    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1

    def on_epoch_end(self, epoch, logs=None):
        logs["batches"] = self.batches

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Keeper(kt.callbacks.Callback):
    """Keeps what its hooks are given, and the model under a name of its own."""

    def on_train_batch_end(self, batch, logs=None):
        self.owner, self.batch_logs = self.model, logs
        self.loss = logs["loss"]

    def on_epoch_end(self, epoch, logs=None):
        self.epoch_logs = logs


class Recorder(kt.callbacks.Logger):
    """A tracker that keeps its rows in a list."""

    def __init__(self, **options):
        super().__init__(**options)
        self.rows = []

    def open(self, run_id):
        return run_id or "first run"

    def log_values(self, values, step):
        self.rows.append([step, values.get("loss")])


class Tracking(kt.Model):
    """Holds its metrics in attributes, and updates them in its steps, as in Keras."""

    def __init__(self, module, device="cpu"):
        super().__init__(module, device)
        self.loss_tracker = kt.metrics.Mean(name="loss")
        self.hits = kt.metrics.SparseCategoricalAccuracy(name="hits")

    def train_step(self, batch):
        loss, logs = self._score(*batch)
        self.update(loss)
        return logs

    def test_step(self, batch):
        return self._score(*batch)[1]

    def _score(self, x, y):
        y_pred = self.module(x)
        loss = self.compute_loss(x, y, y_pred)
        self.loss_tracker.update_state(loss)
        self.hits.update_state(y, y_pred.softmax(-1))
        return loss, {"loss": self.loss_tracker.result(), "hits": self.hits.result()}


class Holder(kt.Model):
    """Is given its attributes from outside."""


class CubedError(kt.losses.Loss):
    def call(self, y_true, y_pred):
        return (y_true - y_pred).abs().pow(3).mean(-1)


class DoubledPrecision(kt.metrics.Precision):
    def result(self):
        return 2 * super().result()


class RootPenalty(kt.regularizers.Regularizer):
    def __call__(self, weights):
        return 0.01 * (weights.square() + 1).sqrt().sum()


class HalvingRate(kt.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 * 0.5 ** (step // 5)
