"""A regression with a layer, an autograd function, a loss and a metric of one's own."""

import argparse

import torch
from torch import nn

import kerastorch as kt


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


class SwishBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + self.gain * Swish.apply(self.linear(x))


# Both take (y_pred, y_true), as torch's losses do. Returning a value for each sample, not their
# mean, lets sample weights apply and makes the result the same at any batch size.
def pseudo_huber(y_pred, y_true):
    return (1 + (y_pred - y_true).square()).sqrt() - 1


def within_a_quarter(y_pred, y_true):
    return ((y_pred - y_true).abs() < 0.25).float()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="train for a few epochs only")
args = parser.parse_args()

kt.set_random_seed(0)
x = torch.rand(2500, 2) * 4 - 2
y = (2 * x[:, :1]).sin() + x[:, :1] * x[:, 1:] + 0.1 * torch.randn(2500, 1)

model = kt.Model(nn.Sequential(nn.Linear(2, 32), SwishBlock(32), SwishBlock(32), nn.Linear(32, 1)))
model.compile("adam", pseudo_huber, [within_a_quarter, "r2"], learning_rate=0.01)
model.fit(x[:2000], y[:2000], epochs=5 if args.quick else 20, validation_split=0.1)

scores = model.evaluate(x[2000:], y[2000:], return_dict=True)
print(f"R2 {scores['r2']:.3f}; {scores['within_a_quarter']:.0%} of predictions are within 0.25")
