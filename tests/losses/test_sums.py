"""`Sum`, the quantile loss, and `compile(label_smoothing=)`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_pinball_loss
from torch import nn

import kerastorch as kt
from kerastorch.losses import Quantile, Sum
from tests.support.plain import assert_same_weights, compiled, score


def test_a_sum_accumulated_over_uneven_padded_batches_is_one_step_on_the_whole_data():
    x, y = torch.randn(5, 2, 6), torch.randint(3, (5, 6))
    y[:2, 1:] = -100
    module = nn.Conv1d(2, 3, 1)
    reference = copy.deepcopy(module)
    output, real = reference(x), (y >= 0)[:, None]
    p, hot = output.softmax(1) * real, F.one_hot(y.clamp(min=0), 3).mT * real
    dice = 1 - ((2 * (p * hot).sum(2) + 1e-7) / ((p + hot).sum(2) + 1e-7)).mean()
    entropy = F.cross_entropy(output, y)
    (entropy + 3 * dice).backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    loss = Sum("cross_entropy", "dice", weights=[1, 3])
    model = compiled(module, "sgd", loss, learning_rate=0.1, gradient_accumulation_steps=3)
    logs = model.fit(x, y, 2, verbose=0, shuffle=False).history
    assert_same_weights(module, reference)
    found = [logs[key][0] for key in ("loss", "cross_entropy_loss", "dice_loss")]
    assert found == pytest.approx([one.item() for one in (entropy + 3 * dice, entropy, dice)])


def test_a_sum_whose_parts_read_the_output_differently_is_refused():
    with pytest.raises(ValueError, match="Choose parts that agree"):
        Sum("cross_entropy", "hinge")


@pytest.mark.parametrize("batch_size", [3, 7])
def test_the_quantile_loss_is_scikit_learns_pinball_loss(batch_size):
    output, y, levels = torch.randn(7, 3), torch.randn(7), [0.1, 0.5, 0.9]
    each = [mean_pinball_loss(y, p, alpha=q) for p, q in zip(output.T, levels, strict=True)]
    assert score(output, y, Quantile(levels), None, batch_size) == pytest.approx(sum(each) / 3)
    assert score(output[:, 1], y, "quantile", None, batch_size) == pytest.approx(each[1])
    with pytest.raises(ValueError, match="one output for each quantile"):
        score(output, y, "quantile")


@pytest.mark.parametrize("weight", [None, torch.ones(6)])
def test_label_smoothing_is_torchs_and_skips_padding(weight):
    output, y = torch.randn(6, 3), torch.tensor([0, -100, -100, 1, 2, 2])
    expected = F.cross_entropy(output, y, label_smoothing=0.2).item()
    found = score(output, y, "cross_entropy", None, 4, weight, label_smoothing=0.2)
    assert found == pytest.approx(expected)
    flags = (output > 0).float()
    expected = F.binary_cross_entropy_with_logits(output, 0.1 + 0.8 * flags).item()
    assert score(output, flags, "bce", None, 4, weight, label_smoothing=0.2) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("loss", ["mse", nn.CrossEntropyLoss(), kt.losses.BinaryCrossentropy()])
def test_label_smoothing_that_would_do_nothing_is_refused(loss):
    with pytest.raises(ValueError, match="would have no effect"):
        compiled(nn.Linear(1, 1), "adam", loss, label_smoothing=0.1)
