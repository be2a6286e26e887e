"""`sample_weight` and `class_weight`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.support.plain import Echo, compiled, mlp, table

LABELS = torch.tensor([0, 0, 0, 0, 1, 2, 2])


def logged_loss(loss, *data, **options):
    model = compiled(Echo(), "sgd", loss, learning_rate=0)
    return model.fit(*data, verbose=0, **options).history["loss"][0]


def test_weights_act_also_on_batches_of_one_row():
    model = compiled(Echo(), "sgd", "mse", learning_rate=0.002)
    nn.init.constant_(model.module.weight, 5)
    model.fit([1.0, 1.0], [0, 10], 1, 150, 0, sample_weight=[9, 1])
    assert model.module.weight.item() == pytest.approx(1, abs=0.1)


def test_a_batch_whose_weights_are_all_0_gives_no_nan():
    model = compiled(Echo(), "sgd", "mse", weighted_metrics=["mae"], learning_rate=0)
    logs = model.fit([0.0, 0.0], [7, 2], 1, verbose=0, sample_weight=[0, 1]).history
    assert (logs["loss"], logs["mae"], model.module.weight.item()) == ([2], [2], 1)


@pytest.mark.parametrize("form", ["labels", "one-hot", "column", "dataset", "loader"])
@pytest.mark.parametrize("class_weight", [{0: 0.5, 2: 3}, "balanced"])
@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss()])
def test_class_weight_gives_the_weighted_sum_over_n(form, class_weight, loss):
    output = torch.randn(7, 3)
    asked = class_weight if class_weight == "balanced" else {1: 1, **class_weight}
    weight = torch.tensor(compute_sample_weight(asked, LABELS))
    expected = (F.cross_entropy(output, LABELS, reduction="none") * weight).mean().item()
    dataset = Subset(TensorDataset(output, LABELS), range(7))
    data = {
        "labels": (output, LABELS),
        "one-hot": (output, F.one_hot(LABELS)),
        "column": (output, LABELS[:, None]),
        "dataset": (dataset,),
        "loader": (DataLoader(dataset, 3),),
    }[form]
    found = logged_loss(loss, *data, batch_size=3, class_weight=class_weight)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [bool, float])
def test_class_weight_suits_a_single_logit_and_multiplies_sample_weight(dtype):
    output, y, weight = torch.randn(7, 1), (LABELS > 1).numpy(), np.random.rand(7)
    values = F.binary_cross_entropy_with_logits(output[:, 0], (LABELS > 1) * 1.0, reduction="none")
    expected = (values.numpy() * weight * compute_sample_weight("balanced", y)).mean()
    options = {"class_weight": "balanced", "sample_weight": weight, "batch_size": 3}
    assert logged_loss("bce", output, y.astype(dtype), **options) == pytest.approx(expected)


def test_class_weight_counts_and_weighs_real_tokens_only():
    output, y = torch.randn(2, 4, 3), torch.tensor([[0, 0, 0, 1], [2, 1, -100, -100]])
    values = F.cross_entropy(output[y >= 0], y[y >= 0], reduction="none").numpy()
    expected = (values * compute_sample_weight("balanced", y[y >= 0])).mean()
    found = logged_loss("cross_entropy", output, y, batch_size=1, class_weight="balanced")
    assert found == pytest.approx(expected)


def test_class_weight_is_for_training_only():
    model, data = compiled(mlp(), "sgd", "cross_entropy"), table()
    logs = model.fit(*data, validation_data=data, class_weight={0: 50}, verbose=0).history
    assert logs["val_loss"] == [pytest.approx(model.evaluate(*data, verbose=0))]


def test_balanced_counts_only_the_rows_that_are_trained_on():
    output, y = torch.randn(8, 2), torch.tensor([0, 0, 0, 1, 1, 1, 1, 0])
    expected = logged_loss("cross_entropy", output[:4], y[:4], class_weight="balanced")
    options = {"class_weight": "balanced", "validation_split": 0.5}
    assert logged_loss("cross_entropy", output, y, **options) == pytest.approx(expected)


def test_train_on_batch_takes_class_weight():
    model = compiled(Echo(), "sgd", "cross_entropy")
    found = model.train_on_batch(torch.zeros(2, 2), [0, 1], class_weight={1: 3})
    assert found == pytest.approx(2 * np.log(2))


def test_balanced_does_not_use_up_a_generator():
    with pytest.raises(ValueError, match="dict"):
        logged_loss("cross_entropy", iter([table()]), class_weight="balanced")


def test_class_weight_is_refused_for_regression():
    with pytest.raises(ValueError, match="sample_weight"):
        logged_loss("mse", [1.0], [1], class_weight={1: 2})
