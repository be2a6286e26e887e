"""`class_weight` with several outputs."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.utils.class_weight import compute_sample_weight

import kerastorch as kt
from tests.support.plain import Echo, Then, compiled

X, ROWS = torch.randn(6, 5), torch.rand(6)
Y = {"size": torch.randn(6), "kind": torch.tensor([0, 0, 0, 0, 1, 2]), "flag": X[:, 0] > 0}
LOSSES = {"size": "mse", "kind": "cross_entropy", "flag": "bce"}
SIZES = (X[:, 0] - Y["size"]).square()
KINDS = F.cross_entropy(X[:, 1:4], Y["kind"], reduction="none")
FLAGS = F.binary_cross_entropy_with_logits(X[:, 4], Y["flag"].float(), reduction="none")
OF_KINDS = torch.tensor([1.0, 1, 1, 1, 5, 1])


class OwnStep(kt.Model):
    def train_step(self, batch):
        return super().train_step(batch)


def logs(class_weight, names=tuple(LOSSES), cls=kt.Model, **options):
    module = Then(Echo(), lambda z: {"size": z[:, 0], "kind": z[:, 1:4], "flag": z[:, 4]})
    model = compiled(module, "sgd", {name: LOSSES[name] for name in names}, cls=cls)
    y = {name: Y[name] for name in names}
    history = model.fit(X, y, class_weight=class_weight, verbose=0, **options).history
    return [history[f"{name}_loss"][0] for name in names]


def means(*values):
    return pytest.approx([one.mean().item() for one in values], 1e-5)


@pytest.mark.parametrize("cls", [kt.Model, OwnStep])
def test_the_weights_apply_to_the_output_that_they_name(cls):
    assert logs({"kind": {1: 5}}, cls=cls) == means(SIZES, KINDS * OF_KINDS, FLAGS)


def test_each_output_has_its_own_and_sample_weight_multiplies_them():
    balanced = torch.tensor(compute_sample_weight("balanced", Y["kind"]))
    found = logs({"kind": "balanced", "flag": {1: 3}}, sample_weight=ROWS)
    assert found == means(SIZES * ROWS, KINDS * balanced * ROWS, FLAGS * (1 + 2 * Y["flag"]) * ROWS)
    found = logs({"kind": {1: 5}}, sample_weight={"size": ROWS})
    assert found == means(SIZES * ROWS, KINDS * OF_KINDS, FLAGS)


def test_weights_with_no_name_are_for_the_one_output_with_classes():
    assert logs({1: 5}, ["size", "kind"]) == means(SIZES, KINDS * OF_KINDS)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ({1: 5}, r"any of the outputs \['kind', 'flag'\]"),
        ({"size": {1: 5}}, "'size' is one for regression"),
        ({"knid": {1: 5}}, "names the output 'knid'"),
    ],
)
def test_weights_that_fit_no_single_output_are_an_error(class_weight, message):
    with pytest.raises(ValueError, match=message):
        logs(class_weight)
