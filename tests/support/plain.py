"""Small modules whose outputs a test can dictate, and the plain loop that `fit` is held to."""

import copy

import torch
from torch import nn

import kerastorch as kt


class Echo(nn.Module):
    """Returns its input, so that a test chooses the output. Its weight starts as a factor of 1."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.weight


class Then(nn.Module):
    """A module, and a function of its output."""

    def __init__(self, module, function):
        super().__init__()
        self.inner, self.function = module, function

    def forward(self, x):
        return self.function(self.inner(x))


def mlp(outputs=3, *middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def table(rows=20, classes=3):
    return torch.randn(rows, 4), torch.arange(rows) % classes


def compiled(module, *arguments, cls=kt.Model, **options):
    model = cls(module)
    model.compile(*arguments, **options)
    return model


def score(output, y, loss, metrics=None, batch_size=None, sample_weight=None, **options):
    """Return what `evaluate` reports for a module that gives `output`."""
    model = compiled(Echo(), "sgd", loss, metrics, **options)
    x = torch.as_tensor(output, dtype=torch.float32)
    return model.evaluate(x, y, batch_size, 0, sample_weight)


def output_of(module, *inputs):
    """Call a module wherever it lives, on inputs from the CPU, and bring its output back."""
    device = next(module.parameters()).device
    return module(*(part.to(device) for part in inputs)).detach().cpu()


def weights(module):
    return copy.deepcopy(module.state_dict())


def assert_same_weights(module, other, **tolerances):
    expected = other.state_dict() if isinstance(other, nn.Module) else other
    torch.testing.assert_close(module.state_dict(), expected, check_device=False, **tolerances)


def assert_untouched(module, before):
    assert_same_weights(module, before, rtol=0, atol=0)


def plain_loop(module, optimizer, loss_of_rows, rows, batch_size, epochs=1, clip=None, after=None):
    """Train on rows in order. `clip()` comes before each step, and `after()` follows it."""
    module.train()
    for _ in range(epochs):
        for start in range(0, rows, batch_size):
            optimizer.zero_grad()
            loss_of_rows(slice(start, start + batch_size)).backward()
            if clip:
                clip()
            optimizer.step()
            if after:
                after()
