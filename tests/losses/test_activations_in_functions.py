"""A second softmax or sigmoid, inside a loss function of the user's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.plain import compiled

X, Y = torch.arange(24.0).reshape(6, 4) / 24, torch.eye(3).repeat(2, 1)


@pytest.mark.parametrize(
    ("end", "loss"),
    [(nn.Softmax(1), F.cross_entropy), (nn.Sigmoid(), F.binary_cross_entropy_with_logits)],
)
def test_it_is_refused_unless_it_is_meant_or_undone(end, loss):
    def fit(prepare, **options):
        net = nn.Sequential(nn.Linear(4, 3), end)
        model = compiled(net, "adam", lambda output, y: loss(prepare(output), y), **options)
        model.fit(X, Y, verbose=0)

    with pytest.raises(ValueError, match="Remove the final"):
        fit(lambda output: output.view(-1, 3))
    fit(lambda output: output, from_logits=True)
    fit(torch.log)
