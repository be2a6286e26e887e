"""The data that the fixtures were trained on. None of it comes from a random generator."""

import torch
from torch.utils.data import TensorDataset

ROWS = 14  # In batches of 4, the last is short.


def wave(*shape):
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64)
    return (steps.square() * 0.37 + 0.5).sin().reshape(shape).float()


X = wave(ROWS, 4)
LABELS = torch.arange(ROWS) % 3
VALUES = X[:, :3].flip(1) + 1.5
SIZES = X.sum(1, keepdim=True)
WEIGHTS = torch.linspace(0.5, 2, ROWS)
TOKENS = torch.arange(ROWS * 5).reshape(ROWS, 5) * 3 % 7
TAGS = torch.where(torch.arange(5) <= torch.arange(ROWS)[:, None] % 5, TOKENS % 3, -100)

CLASSES = (X, LABELS)
SORTED = (X, LABELS.sort().values)
ONE_HOT = (X, torch.eye(3)[LABELS])
NUMBERS = (X, VALUES)
FLAGS = (X, (X[:, :3] > 0).float())
PADDED = (TOKENS, TAGS)
IMAGES = (wave(ROWS, 3, 6, 6), LABELS)
BY_NAME = (X, {"kind": LABELS, "size": SIZES})
BY_POSITION = (X, (LABELS, SIZES))
UNLABELLED = (X, None)
DATASET = TensorDataset(X, LABELS)


def batches(passes=100):
    """Yield batches in an order that repeats only after 7 of them."""
    for index in range(4 * passes):
        rows = (torch.arange(4) + 4 * index) % ROWS
        yield X[rows], LABELS[rows]
