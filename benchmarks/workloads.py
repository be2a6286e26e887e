"""The networks and the data that every trainer in the benchmark gets."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

CLASSES = 10


def mlp(*widths: int, dropout: float = 0) -> nn.Module:
    layers: list[nn.Module] = []
    for pair in pairwise(widths[:-1]):
        layers += [nn.Linear(*pair), nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(*widths[-2:]))


class MnistNet(nn.Module):
    """The classic MNIST network, `.view` and all."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.hidden, self.head = nn.Linear(320, 50), nn.Linear(50, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(F.max_pool2d(self.first(x), 2))
        x = F.relu(F.max_pool2d(F.dropout2d(self.second(x), training=self.training), 2))
        x = F.relu(self.hidden(x.view(-1, 320)))
        return self.head(F.dropout(x, training=self.training))


def resnet18() -> nn.Module:
    import torchvision

    return torchvision.models.resnet18(num_classes=CLASSES)


@dataclass(frozen=True)
class Workload:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    rows: int
    batch_size: int
    signal: float  # How far apart the classes lie, in units of the noise.

    @property
    def steps(self) -> int:
        return self.rows // self.batch_size

    def module(self) -> nn.Module:
        """Return the network, with the same first weights every time."""
        torch.manual_seed(0)
        return self.make()

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return noisy copies of one pattern a class, and their labels."""
        random = np.random.default_rng(0)
        patterns = random.standard_normal((CLASSES, *self.shape), dtype=np.float32)
        if len(self.shape) == 3:  # Blocks of 4x4 pixels, which pooling does not wipe out.
            patterns = patterns[..., ::4, ::4].repeat(4, -1).repeat(4, -2)
        y = random.integers(CLASSES, size=self.rows)
        noise = random.standard_normal((self.rows, *self.shape), dtype=np.float32)
        return self.signal * patterns[y] + noise, y


SMALL = Workload(lambda: mlp(32, 64, 64, CLASSES), (32,), 16_384, 32, signal=0.4)
WIDE = Workload(lambda: mlp(784, 256, 128, CLASSES), (784,), 16_384, 128, signal=0.1)
MNIST = Workload(MnistNet, (1, 28, 28), 4_096, 64, signal=0.3)
RESNET = Workload(resnet18, (3, 64, 64), 128, 32, signal=0.3)
