"""The loss classes, called as `loss(y_true, y_pred, sample_weight=None)`."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import mean_pinball_loss
from torch import nn
from torch.overrides import TorchFunctionMode

from kerastorch import losses
from kerastorch.losses import Dice, Focal, Quantile, Sum
from tests.support.plain import Echo, Then, compiled, score

CLASSES = [
    cls
    for cls in map(vars(losses).get, losses.__all__)
    if isinstance(cls, type) and issubclass(cls, nn.Module)
]
LOGITS = torch.tensor([[2.0, -1.0, 0.5], [-0.5, 1.5, 3.0]])
MASK, LABELS = torch.tensor([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]]), torch.tensor([0, 1])
OF_MASKS = [Dice, losses.Tversky, losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy]
OF_LABELS = [
    Dice,
    losses.KLDivergence,
    losses.CategoricalCrossentropy,
    losses.SparseCategoricalCrossentropy,
    losses.CategoricalFocalCrossentropy,
    losses.CategoricalGeneralizedCrossEntropy,
]
OF_PROBABILITIES = [(cls, MASK, torch.sigmoid) for cls in OF_MASKS]
OF_PROBABILITIES += [(cls, LABELS, lambda z: z.softmax(1)) for cls in OF_LABELS]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_class_takes_the_target_first(cls):
    assert [*inspect.signature(cls.forward).parameters][1:] == ["y_true", "y_pred", "sample_weight"]


@pytest.mark.parametrize("mask", [MASK, MASK.bool(), MASK.long().numpy(), MASK[0], 0 * MASK])
def test_the_dice_loss_of_a_mask_with_itself_is_0(mask):
    assert Dice()(mask, mask).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("cls", "y", "activation"), OF_PROBABILITIES)
def test_a_class_with_a_keras_name_takes_probabilities_unless_from_logits(cls, y, activation):
    expected = pytest.approx(cls()(y, activation(LOGITS)).item(), 1e-5)
    assert cls(from_logits=True)(y, LOGITS).item() == expected
    assert score(LOGITS, y, cls(from_logits=True)) == expected
    assert score(activation(LOGITS), y, cls(from_logits=False)) == expected
    with pytest.raises(ValueError, match="from -1 to 3.*from_logits=True"):
        cls()(y, LOGITS)


def test_poisson_with_from_logits_is_torchs():
    expected = F.poisson_nll_loss(LOGITS, MASK).item()
    assert losses.Poisson(from_logits=True)(MASK, LOGITS).item() == pytest.approx(expected)


def test_in_compile_dice_follows_compile_unless_it_has_its_own_from_logits():
    expected = pytest.approx(Dice()(MASK, LOGITS.sigmoid()).item())
    assert score(LOGITS, MASK, Dice()) == expected
    assert score(LOGITS.sigmoid(), MASK, Dice(), from_logits=False) == expected
    with pytest.raises(ValueError, match="contradicts"):
        score(LOGITS, MASK, Dice(from_logits=True), from_logits=False)


def test_a_subclass_of_dice_may_write_call():
    class Twice(Dice):
        def call(self, y_true, y_pred):
            return 2 * super().call(y_true, y_pred)

    model = compiled(Then(Echo(), torch.sigmoid), "sgd", Twice())
    expected = 2 * Dice()(MASK, LOGITS.sigmoid()).item()
    assert model.evaluate(LOGITS, MASK, verbose=0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "output", "y"),
    [
        (Dice(), LOGITS, MASK),
        (Dice(), LOGITS, LABELS),
        (Dice(from_logits=True), LOGITS.round(), MASK),
        (Dice(from_logits=True), LOGITS.abs() / 4, MASK),  # Logits that could be a soft mask.
        (Focal(), LOGITS, LABELS),
        (Focal(), LOGITS.softmax(1), LABELS),
        (Focal(task="binary"), LOGITS.numpy(), MASK.numpy()),
        (Sum("bce", "dice"), LOGITS, MASK),
        (losses.BinaryCrossentropy(), LOGITS.sigmoid(), MASK),
        (losses.Hinge(), LOGITS, MASK),
        (losses.MeanAbsolutePercentageError(), LOGITS.clone().requires_grad_(), MASK),
        (Quantile([0.1, 0.5, 0.9]), LOGITS.clone().requires_grad_(), LABELS),
    ],
)
def test_a_call_with_the_prediction_first_is_an_error(loss, output, y):
    with pytest.raises(ValueError, match=r"takes \(y_true, y_pred\).*Swap"):
        loss(output, y)


def test_soft_noisy_padded_and_learnt_targets_are_not_taken_for_predictions():
    loss, live = losses.BinaryCrossentropy(from_logits=True), LOGITS.clone().requires_grad_()
    for y, output in [(MASK * 0.8 + 0.1, LOGITS), (MASK + 0.05, live), (live.sigmoid(), live)]:
        torch.testing.assert_close(loss(y, output), F.binary_cross_entropy_with_logits(output, y))
    padded = Focal(gamma=0)([0, -100], LOGITS)
    torch.testing.assert_close(padded, F.cross_entropy(LOGITS[:1], LABELS[:1]))
    by_keyword = losses.MeanSquaredError()(y_true=live, y_pred=MASK)
    torch.testing.assert_close(by_keyword, F.mse_loss(live, MASK))


def test_where_values_cannot_show_the_order_a_call_takes_keywords():
    y, output = torch.tensor([1.0, 2.0]), torch.tensor([2.0, 8.0])
    pinball = mean_pinball_loss(y, output, alpha=0.9)
    for loss, expected in [(Quantile(0.9), pinball), (Sum("mae", "mape"), 203.5)]:
        with pytest.raises(TypeError, match="by keyword"):
            loss(y, output)
        assert loss(y_true=y, y_pred=output).item() == pytest.approx(expected)
    assert Quantile()(y, output) == 1.75
    assert Sum("mae", nn.MSELoss())(y, output) == 22


@pytest.mark.parametrize("loss", [Focal(task="binary"), Dice(from_logits=True), Sum("bce", "dice")])
def test_a_direct_call_weighs_each_sample(loss):
    rows = torch.stack([loss(MASK[i : i + 1], LOGITS[i : i + 1]) for i in range(2)])
    torch.testing.assert_close(loss(MASK, LOGITS, [3.0, 0.5]), (3 * rows[0] + rows[1] / 2) / 2)


class Operators(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "loss", "y"),
    [
        ("cross_entropy", losses.SparseCategoricalCrossentropy(from_logits=True), LABELS),
        ("cross_entropy", losses.CategoricalCrossentropy(from_logits=True), F.one_hot(LABELS, 3)),
        ("bce", losses.BinaryCrossentropy(from_logits=True), MASK),
        ("mse", losses.MeanSquaredError(), MASK),
        ("mae", losses.MeanAbsoluteError(), MASK),
        ("huber", losses.Huber(), MASK),
    ],
)
def test_a_class_runs_the_very_operators_of_its_string(name, loss, y):
    def operators(loss):
        model = compiled(Echo(), "sgd", loss)
        model.evaluate(LOGITS, y, verbose=0)
        with Operators() as seen:
            model.compute_loss(None, y.to(model.device), LOGITS.to(model.device))
        return seen.names

    assert operators(loss) == operators(name) != []
