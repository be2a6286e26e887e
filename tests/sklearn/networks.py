import numpy as np
import torch
from sklearn.datasets import make_blobs
from sklearn.preprocessing import scale
from torch import nn


class Net(nn.Module):
    def __init__(self, n_features, n_outputs, width=8, dropout=0.0):
        super().__init__()
        self.hidden, self.last = nn.Linear(n_features, width), nn.Linear(width, n_outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.last(self.dropout(self.hidden(x).relu()))


class Constant(nn.Module):
    """Its best output is a weighted mean of the targets, which a test can work out."""

    def __init__(self, n_outputs):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(n_outputs))

    def forward(self, x):
        return self.value.expand(len(x), -1)


QUICK = {"epochs": 15, "learning_rate": 0.03, "random_state": 0}


def blobs(classes=3, rows=90):
    centers = 6 * np.eye(4)[:classes]
    X, y = make_blobs(rows, centers=centers, random_state=0)
    return scale(X), y


def weights(estimator):
    return np.concatenate([values.ravel() for values in estimator.model_.get_weights()])
