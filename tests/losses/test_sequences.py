"""Padding, and the class axis of outputs with more than two."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.plain import Echo, assert_same_weights, compiled, score

LOSSES = ["cross_entropy", nn.CrossEntropyLoss(), F.cross_entropy]


def one_hot(y, classes):
    return F.one_hot(y.clamp(min=0), classes) * (y >= 0)[..., None]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_padded_sequences_are_averaged_over_their_real_tokens(loss, batch_size):
    log_p = torch.tensor([-4.0, torch.tensor(-4.0).exp().neg().log1p()])
    output = torch.stack([log_p, torch.tensor([50.0, 0.0])])[..., None].expand(2, 2, 3)
    y = [[0, -100, -100], [0, 0, 0]]
    assert score(output, y, loss, ["accuracy"], batch_size) == pytest.approx([1.0, 0.75])


@pytest.mark.parametrize("loss", LOSSES)
def test_accumulated_padded_batches_give_the_gradient_of_one_big_batch(loss):
    module, x, y = nn.Conv1d(2, 3, 1), torch.randn(4, 2, 5), torch.randint(3, (4, 5))
    y[0], y[1, 1:], y[2, 4:] = -100, -100, -100
    reference = copy.deepcopy(module)
    expected = F.cross_entropy(reference(x), y)
    expected.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()

    model = compiled(module, "sgd", loss, learning_rate=1, gradient_accumulation_steps=4)
    history = model.fit(x, y, batch_size=1, shuffle=False, verbose=0)

    assert_same_weights(module, reference)
    assert history.history["loss"] == [pytest.approx(expected.item())]


@pytest.mark.parametrize("loss", [*LOSSES, "focal", "dice"])
def test_an_all_ignored_batch_adds_nothing(loss):
    model = compiled(Echo(), "sgd", loss)
    assert model.train_on_batch(torch.randn(2, 3), [-100, -100]) == 0
    assert model.module.weight == 1


@pytest.mark.parametrize("encode", [lambda y, _: y, one_hot])
@pytest.mark.parametrize("classes_last", [True, False])
def test_perfect_padded_logits_score_perfectly_on_either_axis(encode, classes_last):
    y = torch.randint(3, (4, 5))
    output = 50.0 * F.one_hot(y, 3)
    y[0, 2:], y[3] = -100, -100
    y = encode(y, 3)
    if not classes_last:
        output, y = output.transpose(1, 2), y.transpose(1, -1)
    found = score(output, y, "cross_entropy", ["accuracy", "f1"], batch_size=3)
    assert found == pytest.approx([0, 1, 1], abs=1e-6)


@pytest.mark.parametrize("encode", [lambda y, _: y, one_hot])
def test_as_many_steps_as_classes_asks_for_class_axis(encode):
    y = torch.randint(3, (4, 3))
    output, y = 50.0 * F.one_hot(y, 3), encode(y, 3)
    with pytest.raises(ValueError, match="class_axis"):
        score(output, y, "cross_entropy")
    assert score(output, y, "cross_entropy", ["acc"], class_axis=-1) == pytest.approx([0, 1])


def test_a_later_batch_as_long_as_the_classes_keeps_the_axis_found():
    labels = [torch.randint(3, (2, length)) for length in (5, 3)]
    batches = [(50.0 * F.one_hot(y, 3), y) for y in labels]
    model = compiled(Echo(), "sgd", "cross_entropy", ["accuracy"])
    assert model.evaluate(batches, verbose=0) == pytest.approx([0, 1])


def test_torchs_loss_objects_keep_classes_on_axis_1():
    output, y = torch.randn(4, 3, 3), torch.randint(3, (4, 3))
    expected = [F.cross_entropy(output, y).item(), (output.argmax(1) == y).float().mean().item()]
    assert score(output, y, nn.CrossEntropyLoss(), ["acc"]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="axis 1.*'cross_entropy'"):
        score(torch.randn(4, 5, 3), torch.randint(3, (4, 5)), nn.CrossEntropyLoss())


@pytest.mark.parametrize("encode", [lambda y, _: y, one_hot])
def test_ignore_index_may_be_one_of_the_classes(encode):
    output, y = torch.randn(4, 5, 3), torch.randint(3, (4, 5))
    expected = [
        F.cross_entropy(output.transpose(1, 2), y, ignore_index=0).item(),
        (output.argmax(2) == y)[y != 0].float().mean().item(),
    ]
    found = score(output, encode(y, 3), "cross_entropy", ["acc"], 3, ignore_index=0)
    assert found == pytest.approx(expected)


def test_padding_with_0_does_not_hide_the_negatives_of_a_binary_output():
    output, y = torch.randn(6), torch.tensor([0.0, 1, 0, 0, 1, 0])
    expected = score(output, y, "bce", ["accuracy"])
    assert score(output, y, "bce", ["accuracy"], ignore_index=0) == expected


def test_padded_one_hot_rows_are_ignored_by_torchs_nll_too():
    output, y = torch.randn(4, 3).log_softmax(1), torch.tensor([2, -100, 1, 0])
    assert score(output, one_hot(y, 3), nn.NLLLoss()) == pytest.approx(F.nll_loss(output, y).item())


def test_binary_targets_may_be_padded():
    output, y = torch.randn(3, 4), torch.tensor([[1.0, 0, -100, -100]] * 2 + [[0, 0, 1, 1]])
    real = y >= 0
    expected = [
        F.binary_cross_entropy_with_logits(output[real], y[real]).item(),
        ((output > 0) == y)[real].float().mean().item(),
    ]
    assert score(output, y, "bce", ["accuracy"], 2) == pytest.approx(expected)


def test_weights_may_be_given_for_each_step():
    output, y, weight = torch.randn(4, 5, 3), torch.randint(3, (4, 5)), torch.rand(4, 5)
    values = F.cross_entropy(output.transpose(1, 2), y, reduction="none")
    found = score(output, y, "cross_entropy", None, 3, weight)
    assert found == pytest.approx((values * weight).mean().item())
    with pytest.raises(ValueError, match=r"sample_weight has shape \(4, 2\)"):
        score(output, y, "cross_entropy", None, None, weight[:, :2])
