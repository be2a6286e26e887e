"""Torch's losses, and the user's own."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kerastorch.losses import Loss
from tests.support.plain import (
    Echo,
    Then,
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    output_of,
    plain_loop,
    score,
    table,
    weights,
)

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
LABELS = torch.tensor([0, 0, 0, 2, 1, 2, 1])
PADDED = torch.tensor([0, -100, -100, -100, 1, 2, 1])
FLAGS = F.one_hot(LABELS).float()
SOFT = (FLAGS + 1) / 4


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(), PADDED),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), LABELS),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), PADDED),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS), SOFT),
        (nn.CrossEntropyLoss(ignore_index=0), LABELS),
        (partial(F.cross_entropy, weight=CLASS_WEIGHTS, ignore_index=1), LABELS),
        (nn.NLLLoss(CLASS_WEIGHTS), PADDED),
        (F.nll_loss, PADDED),
        (nn.KLDivLoss(reduction="batchmean"), SOFT),
        (nn.KLDivLoss(reduction="batchmean", log_target=True), SOFT.log()),
        (nn.MultiMarginLoss(weight=CLASS_WEIGHTS), LABELS),
        (nn.BCEWithLogitsLoss(pos_weight=CLASS_WEIGHTS), FLAGS),
        (nn.MultiLabelSoftMarginLoss(), FLAGS),
        (nn.SoftMarginLoss(), 2 * FLAGS - 1),
        (nn.HingeEmbeddingLoss(), 2 * FLAGS - 1),
        (nn.MultiLabelMarginLoss(), torch.tensor([[2, -1, 0]] * 7)),
        (nn.MSELoss(), SOFT),
        (F.l1_loss, SOFT),
        (nn.HuberLoss(delta=0.3), SOFT),
        (nn.SmoothL1Loss(beta=0.3), SOFT),
        (nn.PoissonNLLLoss(full=True), FLAGS * 4),
    ],
    ids=lambda value: "" if torch.is_tensor(value) else type(value).__name__,
)
def test_torchs_losses_give_the_value_and_gradient_of_the_whole_data(loss, y):
    output, factor = torch.randn(7, 3), torch.ones((), requires_grad=True)
    expected = loss(output * factor, y)
    expected.backward()

    assert score(output, y, loss, None, 2, torch.ones(7)) == pytest.approx(expected.item(), 1e-5)
    model = compiled(Echo(), "sgd", loss, learning_rate=1, gradient_accumulation_steps=4)
    history = model.fit(output, y, batch_size=2, shuffle=False, verbose=0)
    assert history.history["loss"] == [pytest.approx(expected.item(), 1e-5)]
    assert 1 - model.module.weight.item() == pytest.approx(factor.grad.item(), abs=1e-5)


def test_a_subclass_that_only_sets_options_is_understood_as_its_parent():
    class Weighted(nn.CrossEntropyLoss):
        def __init__(self):
            super().__init__(CLASS_WEIGHTS)

    output = torch.randn(7, 3)
    expected = Weighted()(output, PADDED).item()
    assert score(output, PADDED.int(), Weighted(), None, 2) == pytest.approx(expected)


def test_losses_of_several_outputs_take_them_as_a_tuple():
    output, y = torch.rand(7, 3) + 0.5, torch.randn(7)
    split = Then(Echo(), lambda p: (p[:, :1], p[:, 1:2]))
    found = compiled(split, "sgd", nn.GaussianNLLLoss()).evaluate(output, y, 2, 0)
    assert found == pytest.approx(F.gaussian_nll_loss(output[:, 0], y, output[:, 1]).item())

    triple = Then(Echo(), lambda p: (p, p.flip(1), 2 * p))
    found = compiled(triple, "sgd", F.triplet_margin_loss).evaluate(output, None, 2, 0)
    assert found == pytest.approx(F.triplet_margin_loss(*triple.cpu()(output)).item())


def test_reduction_sum_gives_summed_gradients_and_logs_the_total_over_n():
    module, (x, y) = mlp(), table(7)
    reference, loss = copy.deepcopy(module), nn.CrossEntropyLoss(reduction="sum")
    total = loss(reference(x), y).item()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    plain_loop(reference, optimizer, lambda rows: loss(reference(x[rows]), y[rows]), 7, 4)

    model = compiled(module, "sgd", loss, learning_rate=0.1, gradient_accumulation_steps=2)
    assert model.evaluate(x, y, 3, 0) == pytest.approx(total / 7)
    model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
    assert_same_weights(module, reference)


@pytest.mark.parametrize(
    "loss",
    [
        "mse",
        nn.MSELoss(),
        F.mse_loss,
        lambda p, y: (p - y).square(),
        lambda p, y: (p - y).square().mean(),
        lambda p, y: F.mse_loss(p, y),
        lambda p, y: (p.flatten() - y.flatten()).square(),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_column_against_a_vector_is_aligned(loss, batch_size, mirror):
    output, y = [[1.0], [2.0], [3.0]], [1.0, 2.0, 3.0]
    output, y = (y, output) if mirror else (output, y)
    metrics = ["mae", "rmse", lambda p, y: (p - y).abs().mean()]
    assert score(output, y, loss, metrics, batch_size) == [0, 0, 0, 0]


def test_a_function_that_squeezes_for_itself_is_not_made_to_broadcast():
    def loss(p, y):
        return (p.squeeze(1) - y).square().mean()

    assert score([[1.0], [2.0], [3.0]], [1.0, 2.0, 3.0], loss) == 0


@pytest.mark.parametrize("loss", ["mse", lambda p, y: (p - y).square().mean()])
def test_a_map_with_one_channel_against_a_plain_map_is_aligned(loss):
    y = torch.randn(3, 4, 5)
    assert score(y[:, None], y, loss) == 0


def test_a_scalar_is_averaged_by_batch_size():
    assert score([0.0] * 3, [1.0, 2.0, 8.0], lambda pred, y: (y - pred).max(), None, 2) == 4


@pytest.mark.parametrize("batch_size", [1, 2])
def test_weights_with_a_loss_that_returns_only_a_scalar_are_an_error(batch_size):
    with pytest.raises(ValueError, match="one value a sample"):
        score(
            [1.0, 2.0], [0.0, 0.0], lambda pred, y: (pred - y).mean(), None, batch_size, [1.0, 2.0]
        )


def test_a_loss_that_leaves_torch_is_an_error():
    model = compiled(mlp(1), "sgd", lambda pred, y: (pred - y).mean().item())
    with pytest.raises(TypeError, match=r"\.item\(\)"):
        model.fit(*table(), verbose=0)
    model.compile("sgd", lambda pred, y: (pred - y).mean().detach())
    with pytest.raises(ValueError, match="no gradient"):
        model.fit(*table(), verbose=0)


def test_a_loss_with_parameters_of_its_own_is_trained():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_variance = nn.Parameter(torch.zeros(()))

        def forward(self, p, y):
            return (p - y).square() / self.log_variance.exp() + self.log_variance

    both, x, y = nn.ModuleList([mlp(1), Scaled()]), torch.randn(10, 4), 5 * torch.randn(10, 1)
    reference = copy.deepcopy(both)
    net, loss = reference
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.1)
    plain_loop(reference, optimizer, lambda rows: loss(net(x[rows]), y[rows]).mean(), 10, 4)

    model = compiled(both[0], "adam", both[1], learning_rate=0.1)
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert_same_weights(both, reference)


@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize(
    ("loss", "last", "y", "message"),
    [
        (nn.CrossEntropyLoss(), nn.Softmax(1), LABELS, "softmax"),
        (partial(F.cross_entropy, label_smoothing=0.1), nn.Sigmoid(), LABELS, "sigmoid"),
        (nn.NLLLoss(), nn.Softmax(1), LABELS, "softmax"),
        (nn.KLDivLoss(reduction="batchmean"), nn.Identity(), SOFT, "linear layer"),
        (nn.BCEWithLogitsLoss(), nn.Sigmoid(), FLAGS, "sigmoid"),
        (nn.MultiLabelSoftMarginLoss(), nn.Sigmoid(), FLAGS, "sigmoid"),
        (nn.PoissonNLLLoss(), nn.Softplus(), FLAGS, "softplus"),
    ],
)
def test_torchs_loss_after_the_activation_that_it_applies_is_an_error(loss, last, y, message, call):
    model, x = compiled(nn.Sequential(mlp(), last), "sgd", loss), torch.randn(7, 4)
    before = weights(model.module)
    with pytest.raises(ValueError, match=message):
        getattr(model, call)(x, y, verbose=0)
    assert_untouched(model.module, before)

    model.compile("sgd", loss, from_logits=True)  # The user says that it is meant.
    expected = loss(output_of(model.module, x), y).item()
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("loss", "last", "y"),
    [
        (nn.CrossEntropyLoss(), lambda z: z.log_softmax(1), LABELS),
        (nn.CrossEntropyLoss(), lambda z: 10 * z.sigmoid(), LABELS),
        (nn.CrossEntropyLoss(), lambda z: z * z.sigmoid(), LABELS),
        (nn.CrossEntropyLoss(), F.relu, LABELS),
        (nn.NLLLoss(), lambda z: z.softmax(1).clamp(min=1e-9).log(), LABELS),
        (nn.NLLLoss(), lambda z: z.sub_(z.detach().logsumexp(1, keepdim=True)), LABELS),
        (nn.BCELoss(), torch.sigmoid, FLAGS),
        (nn.MSELoss(), lambda z: z.softmax(1), SOFT),
        (nn.PoissonNLLLoss(log_input=False), F.softplus, FLAGS),
    ],
)
def test_an_output_that_suits_torchs_loss_is_not_refused(loss, last, y):
    module, x = Then(mlp(), last), torch.randn(7, 4)
    expected = pytest.approx(loss(output_of(module, x), y).item(), 1e-5)
    assert compiled(module, "sgd", loss).evaluate(x, y, verbose=0) == expected
    assert compiled(module, "sgd", loss).fit(x, y, verbose=0).history["loss"] == [expected]


def by_row(pred, y):
    return F.cross_entropy(pred.mT, y, reduction="none").sum(1).div((y >= 0).sum(1)).mean()


@pytest.mark.parametrize(
    ("loss", "pad"),
    [
        (lambda pred, y: F.cross_entropy(pred.mT, y), -100),
        (lambda a, b: F.cross_entropy(b.flatten(0, 1), a.flatten(), ignore_index=0), 0),
        (lambda pred, y: F.cross_entropy(pred.mT, y, ignore_index=3), 3),
        (lambda pred, y: F.cross_entropy(pred[:, :-1].mT, y[:, 1:]), -100),
        (
            lambda pred, y: F.cross_entropy(pred.mT, y.clamp(min=0), reduction="none")[
                y > 0
            ].mean(),
            0,
        ),
        (lambda pred, y: F.cross_entropy(pred.mT, y), 0),  # It skips none of these.
        (by_row, -100),
    ],
)
@pytest.mark.parametrize("as_class", [False, True])
def test_a_functions_one_number_counts_by_what_it_is_the_mean_over(loss, pad, as_class):
    output, y, factor = torch.randn(5, 6, 4), torch.randint(1, 3, (5, 6)), torch.ones(())
    y[0, 2:] = y[1, 3:] = y[4, 5:] = pad
    swapped = loss.__code__.co_varnames[0] == "a"
    by_name = loss if swapped else lambda y_true, y_pred: loss(y_pred, y_true)
    expected = by_name(y, output * factor.requires_grad_())
    expected.backward()

    class Own(Loss):
        def call(self, y_true, y_pred):
            return by_name(y_true, y_pred)

    given = Own() if as_class else loss
    model = compiled(Echo(), "sgd", given, learning_rate=1, gradient_accumulation_steps=3)
    history = model.fit(output, y, batch_size=2, shuffle=False, verbose=0)
    assert history.history["loss"] == [pytest.approx(expected.item(), 1e-5)]
    assert 1 - model.module.weight.item() == pytest.approx(factor.grad.item(), abs=1e-5)


def test_a_functions_batch_with_nothing_but_padding_adds_nothing():
    output = torch.randn(7, 3)
    found = score(output, PADDED, lambda pred, y: F.cross_entropy(pred, y), None, 2)
    assert found == pytest.approx(F.cross_entropy(output, PADDED).item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"from_logits": False}, "contradicts"),
        ({"ignore_index": 0}, "would not reach"),
        ({"class_axis": -1}, "axis 1"),
    ],
)
def test_an_option_that_cannot_reach_torchs_loss_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compiled(mlp(), "sgd", nn.CrossEntropyLoss(), **options)
