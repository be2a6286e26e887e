"""What the tests of the compiled step share."""

import copy
import logging
import warnings

import torch
from torch import nn
from torch.nn import functional as F

from kerastorch import Model
from kerastorch._fast.compiled import compiler, program


class Compilations:
    """Counts what is compiled, and how often that runs.

    Without `inductor`, a graph is traced as usual but then interpreted, which is much quicker.
    """

    def __init__(self, monkeypatch, inductor=False):
        self.built = self.runs = 0
        real = compiler.lower

        def lower(graph, inputs):
            run = real(graph, inputs) if inductor else lambda tensors: graph(*tensors)
            self.built += 1

            def counted(tensors):
                self.runs += 1
                return run(tensors)

            return counted

        monkeypatch.setattr(compiler, "lower", lower)
        monkeypatch.setattr(program, "_BUILT", {})
        monkeypatch.setattr(program.Library, "current", None)
        # Pytest listens to this logger, and torch then writes out every graph for it.
        monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)
        self.middle = nn.Tanh() if middle is None else middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def data(rows=32):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)


def plain_loop(module, optimizer, x, y, epochs=2, before=lambda module, optimizer, step: None):
    """Train on batches of 8 in order, and return each epoch's mean loss."""
    losses, step = [], 0
    for _ in range(epochs):
        total = 0
        for inputs, labels in zip(x.split(8), y.split(8), strict=True):
            before(module, optimizer, step)
            optimizer.zero_grad()
            loss = F.cross_entropy(module(inputs), labels)
            loss.backward()
            optimizer.step()
            total, step = total + loss.item() * len(inputs), step + 1
        losses.append(total / len(x))
    return losses


def assert_agrees_with_eager(module, x, y, fit=None, kind=Model, tolerance=1e-5, **settings):
    """Train with and without `jit_compile`, compare everything, and return the warnings."""
    settings = {"optimizer": "adam", "loss": "cross_entropy", "learning_rate": 0.01, **settings}
    fit = {"batch_size": 8, "epochs": 2, "verbose": 0, **(fit or {})}
    results = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for jit_compile in (False, True):
            model = kind(copy.deepcopy(module), device="cpu")
            model.compile(**copy.deepcopy(settings), jit_compile=jit_compile)
            torch.manual_seed(1)
            history = model.fit(x, y, **fit).history
            states = [one.state_dict()["state"] for one in model.optimizers.values()]
            results.append((history, model.module.state_dict(), states))
    torch.testing.assert_close(*results, rtol=10 * tolerance, atol=tolerance)
    return [str(one.message) for one in caught if "jit_compile" in str(one.message)]
