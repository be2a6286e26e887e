"""The names of its parameters give the order of a function that a class wraps, too."""

import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import compiled


def relative(y_pred, y_true):
    return ((y_true - y_pred) / y_true).abs().mean(-1)


class Relative(kt.losses.Loss):
    def call(self, y_pred, y_true):
        return relative(y_pred, y_true)


def in_other_words(actual_output, desired_output):
    return relative(actual_output, desired_output)


def test_a_call_or_a_wrapped_function_may_take_the_output_first():
    output, target = torch.full((4, 1), 3.0), torch.ones(4, 1)
    metrics = [kt.metrics.MeanMetricWrapper(relative, name="wrapped"), in_other_words]
    model = compiled(nn.Identity(), "sgd", Relative(), metrics)
    assert model.evaluate(output, target, verbose=0) == pytest.approx([2, 2, 2])
    assert Relative()(target, output) == 2
