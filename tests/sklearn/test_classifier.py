import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn

from kerastorch.losses import Focal
from kerastorch.sklearn import TorchClassifier
from tests.sklearn.networks import QUICK, Constant, Net, blobs, weights

CONVERGED = {"module": Constant, "optimizer": "lbfgs", "epochs": 3, "random_state": 0}


def multi_label():
    X = np.random.default_rng(0).normal(size=(80, 3))
    return X + 0.5 * np.sign(X), (X > 0).astype(np.int8)


@pytest.mark.parametrize("labels", [["z", "a", "m"], [3, 1, 2], [1, -1], [True, False], [7.0, 2.0]])
@pytest.mark.sweep
def test_labels_come_back_as_they_went_in(labels):
    X, index = blobs(len(labels))
    y = np.array(labels)[index]
    classifier = TorchClassifier(**QUICK).fit(X, y)

    assert classifier.classes_.tolist() == sorted(labels)
    assert_array_equal(classifier.predict(X), y, strict=True)
    assert_array_equal(classifier.classes_[classifier.predict_proba(X).argmax(1)], y)


def test_training_matches_a_plain_torch_loop():
    X, y = blobs()
    net = Net(4, 3)
    reference = copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    inputs, targets = torch.tensor(X).float(), torch.tensor(y)
    for _ in range(3):
        for x, target in zip(inputs.split(32), targets.split(32), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(reference(x), target).backward()
            optimizer.step()

    classifier = TorchClassifier(net, optimizer="sgd", learning_rate=0.1, optimizer__momentum=0.9)
    classifier.set_params(epochs=3, batch_size=32, shuffle=False).fit(X, y)

    assert_allclose(classifier.predict_proba(X), reference(inputs).softmax(1).detach(), atol=1e-5)


def test_a_module_class_gets_two_outputs_for_two_classes():
    assert TorchClassifier(Net, epochs=1).fit(*blobs(2)).model_.module.last.out_features == 2


@pytest.mark.parametrize(
    ("classes", "make"),
    [
        (2, lambda: {"module": nn.Linear(4, 1)}),
        (2, lambda: {"module": nn.Sequential(nn.Linear(4, 1), nn.Flatten(0))}),
        (2, lambda: {"module": nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), "loss": nn.BCELoss}),
        (2, lambda: {"loss": "bce"}),
        (3, lambda: {"loss": "bce"}),
        (3, lambda: {"loss": Focal()}),
        (3, lambda: {"module": nn.Sequential(nn.Linear(4, 3), nn.LogSoftmax(1)), "loss": "nll"}),
        (
            3,
            lambda: {"module": nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), "from_logits": False},
        ),
        (3, lambda: {"loss": lambda out, y: F.cross_entropy(out, y), "from_logits": True}),
    ],
)
def test_every_kind_of_output_gives_probabilities_by_class(classes, make):
    X, y = blobs(classes)
    classifier = TorchClassifier(**make(), **QUICK).set_params(learning_rate=0.1).fit(X, y)
    proba = classifier.predict_proba(X)

    assert proba.shape == (90, classes)
    assert_allclose(proba.sum(1), 1, atol=1e-6)
    assert proba[np.arange(90), y].mean() > 0.8
    assert_array_equal(classifier.predict(X), proba.argmax(1))
    assert_allclose(np.exp(classifier.predict_log_proba(X)), proba, atol=1e-6)


def test_log_probabilities_stay_finite_where_probabilities_underflow():
    net = Constant(2)
    net.value.data = torch.tensor([0.0, 500.0])
    classifier = TorchClassifier(net, epochs=0).fit(*blobs(2))
    assert_allclose(classifier.predict_log_proba(np.zeros((1, 4))), [[-500, 0]])


def test_a_final_softmax_is_an_error_with_the_fix():
    with pytest.raises(ValueError, match="from_logits"):
        TorchClassifier(nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))).fit(*blobs())


def test_an_unknown_loss_predicts_labels_but_does_not_guess_probabilities():
    X, y = blobs()
    classifier = TorchClassifier(loss=lambda out, y: F.cross_entropy(out, y), **QUICK).fit(X, y)
    assert classifier.score(X, y) == 1
    with pytest.raises(ValueError, match="from_logits=True"):
        classifier.predict_proba(X)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_a_hinge_loss_has_margins_in_place_of_probabilities(n_outputs):
    X, y = blobs(2)
    classifier = TorchClassifier(loss="hinge", module__n_outputs=n_outputs, **QUICK)
    assert not hasattr(classifier, "predict_proba")
    assert_array_equal(classifier.fit(X, y).decision_function(X) > 0, y == 1)
    assert_array_equal(classifier.predict(X), y)


def test_a_module_with_the_wrong_number_of_outputs_is_refused():
    with pytest.raises(ValueError, match="gives 5 outputs a sample, but y has 3 classes"):
        TorchClassifier(Net(4, 5)).fit(*blobs())


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_multi_label_targets_get_one_probability_a_label(container):
    X, y = multi_label()
    classifier = TorchClassifier(metrics=["accuracy"], **QUICK).fit(X, container(y))
    assert_array_equal(classifier.predict(X), y, strict=True)
    assert_array_equal(classifier.predict_proba(X) > 0.5, y)
    assert classifier.history_["accuracy"][-1] == 1


def test_several_multi_class_targets_point_to_the_wrapper():
    X, y = blobs()
    with pytest.raises(ValueError, match="MultiOutputClassifier"):
        TorchClassifier().fit(X, np.column_stack([y, y]))


def test_class_weight_goes_by_label_and_multiplies_sample_weight():
    X, y = np.zeros((3, 1)), ["b", "a", "a"]
    classifier = TorchClassifier(class_weight={"b": 3}, **CONVERGED)
    classifier.fit(X, y, sample_weight=[2, 1, 3])
    assert_allclose(classifier.predict_proba(X[:1]), [[0.4, 0.6]], atol=1e-3)


def test_balanced_class_weight_is_scikit_learns():
    X, y = (part[:70] for part in blobs())
    balanced = TorchClassifier(class_weight="balanced", **QUICK).fit(X, y)
    by_hand = TorchClassifier(**QUICK).fit(X, y, compute_sample_weight("balanced", y))
    assert_allclose(weights(balanced), weights(by_hand), atol=1e-9)


@pytest.mark.parametrize(
    ("class_weight", "expected"), [("balanced", [0.5, 0.5]), ([{1: 9}, {}], [0.75, 0.75])]
)
def test_multi_label_class_weight_acts_on_each_label(class_weight, expected):
    X, y = np.zeros((4, 1)), [[1, 1], [0, 1], [0, 1], [0, 0]]
    classifier = TorchClassifier(class_weight=class_weight, **CONVERGED).fit(X, y)
    assert_allclose(classifier.predict_proba(X[:1]), [expected], atol=1e-3)


def test_the_scale_of_sample_weight_does_not_change_the_step():
    X, y = blobs()
    classifier = TorchClassifier(optimizer="sgd", **QUICK)
    plain = weights(classifier.fit(X, y))
    assert_allclose(weights(classifier.fit(X, y, np.full(90, 1e4))), plain, atol=1e-9)


def test_scores_that_are_nan_are_an_error_and_not_the_first_class():
    module = Constant(3)
    module.register_forward_hook(lambda _, inputs, output: output + inputs[0][:, :1].sqrt())
    X, y = blobs()
    classifier = TorchClassifier(module, epochs=0).fit(abs(X), y)
    with pytest.raises(ValueError, match="gives NaN for some rows"):
        classifier.predict(X)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, F.cross_entropy])
def test_float32_class_weights_in_a_loss_suit_the_default_network(loss):
    X, y = blobs()
    weight = torch.tensor([1.0, 2, 5])
    classifier = TorchClassifier(loss=loss, loss__weight=weight, epochs=1, random_state=0)
    expected = TorchClassifier(class_weight={1: 2, 2: 5}, epochs=1, random_state=0).fit(X, y)
    assert classifier.fit(X, y).history_["loss"] == pytest.approx(expected.history_["loss"], 1e-5)
    assert weight.dtype == torch.float32
