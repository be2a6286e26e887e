import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn

import kerastorch as kt
from kerastorch.losses import Dice, Focal
from tests.support.plain import (
    Echo,
    Then,
    assert_untouched,
    compiled,
    mlp,
    output_of,
    score,
    table,
    weights,
)


def focal(p, y, gamma=2):
    chosen = p.softmax(1)[torch.arange(len(y)), y]
    return (-((1 - chosen) ** gamma) * chosen.log()).mean()


def binary_focal(p, y, gamma=2, alpha=None):
    from torchvision.ops import sigmoid_focal_loss

    return sigmoid_focal_loss(p, y, -1 if alpha is None else alpha, gamma, "mean")


def dice(p, y):
    p = p.sigmoid()
    return (1 - 2 * (p * y).sum(1) / (p + y).sum(1)).mean()


def categorical_hinge(p, y):
    y = F.one_hot(y, 3)
    return (1 + ((1 - y) * p).amax(1) - (y * p).sum(1)).clamp(min=0).mean()


TARGETS = {
    "labels": lambda: torch.arange(7) % 3,
    "soft": lambda: torch.randn(7, 3).softmax(1),
    "flags": lambda: (torch.rand(7, 3) > 0.5).float(),
    "signs": lambda: torch.randn(7, 3).sign(),
    "values": lambda: torch.randn(7, 3) * 3,
    "counts": lambda: torch.randint(1, 9, (7, 3)).float(),
}
FORMULAS = [
    ("cross_entropy", "labels", F.cross_entropy),
    ("sparse_categorical_crossentropy", "labels", F.cross_entropy),
    ("categorical_crossentropy", "soft", F.cross_entropy),
    ("CrossEntropyLoss", "labels", F.cross_entropy),
    ("binary_crossentropy", "flags", F.binary_cross_entropy_with_logits),
    ("BCEWithLogitsLoss", "flags", F.binary_cross_entropy_with_logits),
    ("nll_loss", "labels", F.nll_loss),
    ("focal", "labels", focal),
    ("categorical_focal_crossentropy", "labels", lambda p, y: focal(p, y) / 4),
    ("binary_focal_crossentropy", "flags", binary_focal),
    ("MSE", "values", F.mse_loss),
    ("MeanSquaredError", "values", F.mse_loss),
    ("mae", "values", F.l1_loss),
    ("L1Loss", "values", F.l1_loss),
    ("mape", "values", lambda p, y: 100 * ((p - y) / y).abs().mean()),
    ("msle", "counts", lambda p, y: F.mse_loss(p.clamp(min=0).log1p(), y.log1p())),
    ("huber", "values", F.huber_loss),
    ("smooth_l1", "values", F.smooth_l1_loss),
    ("logcosh", "values", lambda p, y: (p - y).cosh().log().mean()),
    ("poisson", "counts", F.poisson_nll_loss),
    ("kl_divergence", "soft", lambda p, y: F.kl_div(p.log_softmax(1), y, reduction="batchmean")),
    ("hinge", "signs", lambda p, y: (1 - p * y).clamp(min=0).mean()),
    ("hinge", "flags", lambda p, y: (1 - p * (2 * y - 1)).clamp(min=0).mean()),
    ("squared_hinge", "signs", lambda p, y: (1 - p * y).clamp(min=0).square().mean()),
    ("categorical_hinge", "labels", categorical_hinge),
    ("cosine_similarity", "values", lambda p, y: -F.cosine_similarity(p, y).mean()),
    ("dice", "flags", dice),
]
each_formula = pytest.mark.parametrize(("name", "targets", "formula"), FORMULAS)


@each_formula
def test_a_named_loss_has_the_value_and_gradient_of_its_formula(name, targets, formula):
    output, y, factor = torch.randn(7, 3), TARGETS[targets](), torch.ones((), requires_grad=True)
    expected = formula(output * factor, y)
    expected.backward()

    model = compiled(Echo(), "sgd", name, learning_rate=1.0, gradient_accumulation_steps=3)
    history = model.fit(output, y, batch_size=3, verbose=0)  # 3 + 3 + 1

    assert history.history["loss"] == [pytest.approx(expected.item(), rel=1e-5)]
    assert 1 - model.module.weight.item() == pytest.approx(factor.grad.item(), rel=1e-4, abs=1e-6)


@each_formula
def test_weights_give_the_weighted_sum_over_the_number_of_rows(name, targets, formula):
    output, y, weight = torch.randn(7, 3), TARGETS[targets](), torch.rand(7) * 3
    rows = torch.stack([formula(output[i : i + 1], y[i : i + 1]) for i in range(7)])
    found = score(output, y, name, batch_size=3, sample_weight=weight)
    assert found == pytest.approx((rows * weight).mean().item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "targets", "activation"),
    [
        ("cross_entropy", "labels", lambda p: p.softmax(1)),
        ("kl_divergence", "soft", lambda p: p.softmax(1)),
        ("focal", "labels", lambda p: p.softmax(1)),
        ("binary_cross_entropy", "flags", torch.sigmoid),
        ("binary_focal_crossentropy", "flags", torch.sigmoid),
        ("dice", "flags", torch.sigmoid),
        ("poisson", "counts", torch.exp),
    ],
)
def test_from_logits_false_takes_the_activated_output(name, targets, activation):
    output, y = torch.randn(7, 3), TARGETS[targets]()
    model = compiled(Then(Echo(), activation), "sgd", name, from_logits=False)
    assert model.evaluate(output, y, verbose=0) == pytest.approx(score(output, y, name), rel=1e-4)


def test_focal_takes_gamma_and_alpha():
    output, y = torch.randn(7, 3), TARGETS["flags"]()
    expected = binary_focal(output, y, 0.5, 0.25).item()
    assert score(output, y, Focal(0.5, 0.25, "binary")) == pytest.approx(expected, rel=1e-5)


def test_dice_of_class_indices_averages_the_classes_and_skips_ignored_pixels():
    output, y = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    y[:, 0] = 255
    p, true = output.softmax(1)[:, :, 1:], F.one_hot(y[:, 1:], 3).movedim(-1, 1)
    expected = 1 - ((2 * (p * true).sum((2, 3)) + 1) / ((p + true).sum((2, 3)) + 1)).mean()
    found = score(output, y.to(torch.uint8), Dice(smooth=1), ignore_index=255)
    assert found == pytest.approx(expected.item(), rel=1e-5)


def test_msle_is_scikit_learns():
    output, y = torch.rand(7, 3) * 5, TARGETS["counts"]()
    assert score(output, y, "msle") == pytest.approx(metrics.mean_squared_log_error(y, output))


def test_log_cosh_survives_errors_at_which_cosh_overflows():
    assert score([[500.0], [-500.0]], [0, 0], "log_cosh") == pytest.approx(500 - math.log(2))


@pytest.mark.parametrize("name", ["cross_entropy", "categorical_focal_crossentropy", "kld"])
@pytest.mark.parametrize("y", [[0, 1], [[1, 0, 0], [0, 1, 0]]])
def test_a_class_masked_to_minus_infinity_gives_no_nan(name, y):
    module = Then(nn.Linear(2, 3), lambda p: p + p.new_tensor([0, 0, -math.inf]))
    history = compiled(module, "sgd", name).fit(torch.randn(2, 2), y, epochs=2, verbose=0)
    assert np.isfinite(history.history["loss"]).all()


@pytest.mark.parametrize(
    "dtype", ["int32", "uint8", "float64", "one-hot", "bool one-hot", "column"]
)
@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(), F.nll_loss, "focal"])
def test_class_labels_of_any_dtype_or_encoding_give_one_result(dtype, loss):
    output, y = torch.randn(7, 3), np.arange(7) % 3
    encoded = {"one-hot": np.eye(3)[y], "bool one-hot": np.eye(3, dtype=bool)[y]}
    given = {**encoded, "column": y[:, None]}.get(dtype)
    given = y.astype(dtype) if given is None else given
    if loss == "focal" and dtype in encoded:
        loss = Focal(task="categorical")
    assert score(output, given, loss, ["acc"]) == pytest.approx(score(output, y, loss, ["acc"]))


@pytest.mark.parametrize("dtype", [bool, "int64", "float64"])
@pytest.mark.parametrize("loss", ["binary_cross_entropy", nn.BCEWithLogitsLoss()])
def test_binary_labels_may_be_bools_or_integers(dtype, loss):
    output, y = torch.randn(4), np.array([1, 0, 0, 1])
    expected = F.binary_cross_entropy_with_logits(output, torch.tensor(y).float()).item()
    assert score(output[:, None], y.astype(dtype), loss) == pytest.approx(expected)


@pytest.mark.parametrize(
    "activation", [lambda p: F.softmax(p, 1), lambda p: p.t().softmax(0).t().view(-1, 3)]
)
@pytest.mark.parametrize("call", ["fit", "evaluate", "train_on_batch"])
def test_a_final_softmax_is_an_error_with_the_fix(activation, call):
    model = compiled(Then(mlp(3, nn.BatchNorm1d(8)), activation), "adam", "cross_entropy")
    before = weights(model.module)
    with pytest.raises(ValueError, match="softmax.*from_logits=False"):
        getattr(model, call)(*table())
    assert_untouched(model.module, before)


def test_a_final_sigmoid_is_an_error_with_the_fix():
    model = compiled(nn.Sequential(mlp(1), nn.Sigmoid()), "adam", "binary_crossentropy")
    with pytest.raises(ValueError, match="sigmoid.*from_logits=False"):
        model.fit(*table(classes=2), verbose=0)


@pytest.mark.parametrize("activation", [torch.exp, F.softplus])
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_poisson_refuses_an_output_that_is_a_rate_already(activation, call):
    model = compiled(Then(mlp(1), activation), "adam", "poisson")
    with pytest.raises(ValueError, match="log-rates.*from_logits=False"):
        getattr(model, call)(*table(), verbose=0)


@pytest.mark.parametrize("bias", [True, False])
def test_nll_refuses_logits(bias):
    with pytest.raises(ValueError, match="log-probabilities.*cross_entropy"):
        compiled(nn.Linear(4, 3, bias), "adam", "nll").fit(*table(), verbose=0)


def test_a_softmax_inside_the_network_is_no_error():
    model, (x, y) = compiled(mlp(3, nn.Softmax(1)), "adam", "cross_entropy"), table()
    expected = F.cross_entropy(output_of(model.module, x), y).item()
    assert model.evaluate(x, y, verbose=0) == pytest.approx(expected)


def test_logits_that_look_like_probabilities_are_still_logits():
    output, y = torch.rand(7, 3).softmax(1), TARGETS["labels"]()
    assert score(output, y, "cross_entropy") == pytest.approx(F.cross_entropy(output, y).item())


def test_from_logits_false_refuses_what_cannot_be_probabilities():
    with pytest.raises(ValueError, match="probabilities.*leave from_logits out"):
        score([[2.0, -1.0]], [0], "cross_entropy", from_logits=False)
    with pytest.raises(ValueError, match="logits, give it from_logits=True"):
        score([[2.0, -1.0]], [0], kt.losses.SparseCategoricalCrossentropy())
    # Independent sigmoids would reach a loss of 0 by saying yes to every class.
    with pytest.raises(ValueError, match="sum to 1"):
        score([[0.9, 0.8]], [0], "cross_entropy", from_logits=False)


@pytest.mark.parametrize(
    ("output", "y", "loss", "message"),
    [
        ((4, 3), [1, 2, 3, 1], "cross_entropy", "label 3.*0 to 2"),
        ((4, 3), [0, -1, 1, 1], nn.CrossEntropyLoss(), "label -1.*ignore_index=-1"),
        ((4, 3), [0, 0.5, 1, 1], "cross_entropy", "fractions"),
        ((4, 1), [0, 0, 1, 1], "cross_entropy", "binary_cross_entropy"),
        ((2, 3), [[1, 1, 0], [0, 0, 1]], "cross_entropy", "binary_cross_entropy"),
        ((4, 1), [1, 2, 1, 2], "binary_cross_entropy", "hold 2.*0 and 1"),
        ((4, 1), [1, -1, 1, 1], nn.BCEWithLogitsLoss(), "hold -1"),
        ((4, 1), [1, -100, 1, 1], nn.BCEWithLogitsLoss(), "-100.*by name"),
        ((4, 2), [1, 0, 1, 1], "binary_cross_entropy", r"\(4, 2\).*\(4,\)"),
        ((4, 4), [1, 0, 1, 1], "mse", r"\(4, 4\).*\(4,\)"),
        ((4, 3), [[1], [0], [1], [1]], nn.MSELoss(), r"\(4, 3\).*\(4, 1\)"),
        ((4, 1), [1, -2, 1, 1], "poisson", "hold -2"),
        ((4, 1), [1, 2, 1, 1], "cosine", "vectors"),
    ],
)
def test_targets_that_a_loss_would_misread_are_an_error(output, y, loss, message):
    with pytest.raises(ValueError, match=message):
        score(torch.randn(output), y, loss)


def test_an_unknown_loss_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'cross_entropy'"):
        kt.Model(mlp()).compile("adam", "cros_entropy")
