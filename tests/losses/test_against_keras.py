import numpy as np
import pytest
import torch

import kerastorch as kt
from tests.support.keras_twin import (
    MARKS,
    RECENT,
    TARGETS,
    classes_of,
    defaults,
    differing,
    histories,
    keras,
)

pytestmark = [*MARKS, RECENT]

# Each class, with the network's last layer and the kind of target.
CLASSES = {
    "MeanSquaredError": (None, "values"),
    "MeanAbsoluteError": (None, "values"),
    "MeanAbsolutePercentageError": (None, "values"),
    "MeanSquaredLogarithmicError": ("softplus", "values"),
    "LogCosh": (None, "values"),
    "Huber": (None, "values"),
    "Poisson": ("softplus", "values"),
    "CosineSimilarity": (None, "values"),
    "Hinge": (None, "flags"),
    "SquaredHinge": (None, "flags"),
    "CategoricalHinge": (None, "one_hot"),
    "KLDivergence": ("softmax", "one_hot"),
    "BinaryCrossentropy": ("sigmoid", "flags"),
    "BinaryFocalCrossentropy": ("sigmoid", "flags"),
    "CategoricalCrossentropy": ("softmax", "one_hot"),
    "CategoricalFocalCrossentropy": ("softmax", "one_hot"),
    "SparseCategoricalCrossentropy": ("softmax", "labels"),
    "SparseCategoricalFocalCrossentropy": ("softmax", "labels"),
    "CategoricalGeneralizedCrossEntropy": ("softmax", "labels"),
    "Tversky": ("sigmoid", "flags"),
    "Circle": ("unit", "labels"),
    "CTC": (None, "texts"),
}


def assert_alike(theirs, ours):
    assert not differing(theirs, ours)
    # Within 0.5%, a loss with no gradient would pass.
    moves = [one["loss"][-1] - one["loss"][0] for one in (ours, theirs)]
    assert moves[0] == pytest.approx(moves[1], rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CLASSES)
def test_each_class_gives_kerass_history(name, weighted):
    steps = (5,) if name == "CTC" else ()
    assert_alike(*histories(f"{name}()", [], *CLASSES[name], weighted, steps))


def test_no_class_is_left_out_of_that():
    both = classes_of(keras.losses) & classes_of(kt.losses)
    assert both - {"Loss", "Dice"} == CLASSES.keys()
    assert len(CLASSES) >= 20


@pytest.mark.parametrize(
    ("line", "last", "targets", "steps"),
    [
        ("Huber(0.3, reduction='mean_with_sample_weight')", None, "values", ()),
        ("BinaryCrossentropy(True, 0.2)", None, "flag", ()),
        ("BinaryFocalCrossentropy(True, 0.4, 1.5, True, 0.1)", None, "flags", ()),
        ("CategoricalCrossentropy(True, 0.2)", None, "one_hot", (5,)),
        ("CategoricalFocalCrossentropy([0.2, 1.0, 2.0], 1.0, True, 0.1)", None, "one_hot", ()),
        ("SparseCategoricalCrossentropy(True)", None, "labels", (3,)),
        ("Tversky(0.3, 0.7, axis=-1)", "sigmoid", "flags", ()),
        ("Circle(8.0, 0.25, False)", "unit", "labels", ()),
        ("mean_absolute_error", None, "values", ()),
    ],
)
def test_other_arguments_mean_what_they_do_in_keras(line, last, targets, steps):
    assert_alike(*histories(line, [], last, targets, True, steps))


@pytest.mark.parametrize("name", CLASSES)
def test_a_direct_call_gives_kerass_values_under_each_reduction(name):
    last, targets = CLASSES[name]
    x = np.random.randn(48, *[5] * (name == "CTC"), 4).astype("float32")
    y, weight = TARGETS[targets](x), np.random.rand(48).astype("float32")
    output = getattr(keras.activations, last or "linear", keras.ops.normalize)(x[..., 1:])
    for reduction in ("sum_over_batch_size", "sum", "mean_with_sample_weight", "none"):
        theirs, ours = (getattr(one.losses, name)(reduction=reduction) for one in (keras, kt))
        for weights in (None, weight):
            expected = theirs(y, output, weights)
            torch.testing.assert_close(ours(y, output, weights), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CLASSES)
def test_the_arguments_have_kerass_order_and_defaults(name):
    theirs, ours = (getattr(one.losses, name) for one in (keras, kt))
    expected = {**defaults(theirs), "name": None}
    if "from_logits" in defaults(ours):  # Some of Keras's classes lack it.
        expected.setdefault("from_logits", False)
    assert list((defaults(ours) | {"name": None}).items()) == list(expected.items())
    assert ours().name == theirs().name


def test_a_loss_of_keras_itself_is_refused_with_the_name_of_ours():
    model = kt.Model(torch.nn.Linear(2, 1))
    with pytest.raises(TypeError, match="Use kerastorch.losses.Huber"):
        model.compile("adam", keras.losses.Huber())
    with pytest.raises(TypeError, match="Use kerastorch.metrics.BinaryAccuracy"):
        model.compile("adam", "bce", [keras.metrics.BinaryAccuracy()])
