"""Networks and other parts that a new process, or a worker of a search, has to import."""

import numpy as np
import torch
from torch import nn

from kerastorch import Model
from kerastorch.sklearn import Inputs


class TwoInputs(nn.Module):
    def __init__(self, n_features, n_outputs, width=4):
        super().__init__()
        self.embedding = nn.Embedding(4, width)
        self.last = nn.Linear(n_features["num"] + width, n_outputs)

    def forward(self, ids, num):
        return self.last(torch.cat([num, self.embedding(ids)], 1))


def two_inputs(rows=80):
    """Each input holds one bit of the label, so neither is enough."""
    generator = np.random.default_rng(0)
    y = generator.integers(4, size=rows)
    num = generator.normal(size=(rows, 2)) / 4 + (2 * (y % 2) - 1)[:, None]
    return Inputs(num=num, ids=y // 2), y


class Autoencoder(nn.Module):
    def __init__(self, n_features, size=2):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(n_features, size), nn.Linear(size, n_features)

    def forward(self, x):
        return self.decoder(self.encoder(x).relu_())


class Ridge(Model):
    def __init__(self, module, device="auto", alpha=0.0):
        super().__init__(module, device)
        self.alpha = alpha

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        penalty = self.module.weight.square().sum()
        return super().compute_loss(x, y, y_pred, sample_weight) + self.alpha * penalty


def linear(n_features, n_outputs):
    return nn.Linear(n_features, n_outputs)


def pinball(y_pred, y_true):
    quantiles, error = y_pred.new_tensor([0.1, 0.5, 0.9]), y_true - y_pred
    return torch.maximum(quantiles * error, (quantiles - 1) * error).mean(1)


def normed(kind):
    return nn.Sequential(kind(nn.Linear(4, 5)), nn.ReLU(), nn.Linear(5, 3))
