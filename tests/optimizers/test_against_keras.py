"""The same lines, run in Keras and here from the same weights."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.keras_twin import MARKS, RECENT, keras

pytestmark = [*MARKS, RECENT]
PAGE = Path(__file__).parents[2] / "docs" / "coming-from-keras.md"


def histories(line, weighted=False, regularizer=None, scale=1):
    """Evaluate `line` as the optimizer in each library, and return both sets of losses."""
    x = np.random.randn(32, 4).astype("float32")
    y = (scale * (x[:, :2] * x[:, 2:] + x[:, :2])).astype("float32")
    weight = np.random.uniform(0.2, 2, 32).astype("float32") if weighted else None
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    with torch.no_grad():
        for parameter in net[2].parameters():
            parameter *= scale
    theirs, ours = (
        regularizer and eval(regularizer, vars(one.regularizers)) for one in (keras, kt)
    )
    layers = [keras.layers.Dense(8, "tanh", kernel_regularizer=theirs), keras.layers.Dense(2)]
    reference = keras.Sequential([keras.Input((4,)), *layers])
    reference.set_weights([parameter.detach().numpy().T for parameter in net.parameters()])
    found = []
    for library, model in ((keras, reference), (kt, kt.Model(net))):
        names = {**vars(library.optimizers), **vars(library.optimizers.schedules)}
        extra = {"regularizers": {"0.weight": ours}} if library is kt and ours else {}
        model.compile(optimizer=eval(line, names), loss="mse", **extra)
        options = {"sample_weight": weight, "validation_data": (x, y), "shuffle": False}
        # Two fits, since a schedule must go on where it was.
        runs = [model.fit(x, y, 8, 2, verbose=0, **options).history for _ in range(2)]
        found.append(np.array([run[key] for run in runs for key in ("loss", "val_loss")]))
    return found


def assert_alike(theirs, ours):
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)
    # Within that, an optimizer that did nothing would pass at a small rate.
    moves = [losses[-1, -1] - losses[1, 0] for losses in (ours, theirs)]
    assert moves[0] == pytest.approx(moves[1], rel=0.02, abs=1e-6)


OPTIMIZERS = ["SGD", "RMSprop", "Adam", "AdamW", "Adamax", "Nadam", "Adagrad", "Adadelta"]
OPTIMIZERS += ["Adafactor", "Muon"]
SCHEDULES = [
    "ExponentialDecay(0.1, 5, 0.5)",
    "InverseTimeDecay(0.1, 3, 0.5, staircase=True)",
    "PiecewiseConstantDecay([3, 9], [0.1, 0.03, 0.06])",
    "PolynomialDecay(0.1, 5, 0.01, 2.0, cycle=True)",
    "CosineDecay(0.0, 10, 0.1, warmup_target=0.1, warmup_steps=3)",
    "CosineDecayRestarts(0.1, 3, m_mul=0.8, alpha=0.1)",
]


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "line", [*(f"{name}()" for name in OPTIMIZERS), *(f"SGD({one})" for one in SCHEDULES)]
)
def test_each_class_gives_kerass_history(line, weighted):
    assert_alike(*histories(line, weighted))


@pytest.mark.parametrize(
    "line",
    [
        "SGD(0.05, weight_decay=0.5, clipnorm=0.3)",
        "SGD(0.05, 0.9, True, 0.5, global_clipnorm=0.3)",
        "SGD(0.1, clipvalue=0.05, gradient_accumulation_steps=2)",
        "RMSprop(0.01, 0.8, 0.5, centered=True, weight_decay=1.0)",
        "Adam(CosineDecay(0.05, 12), 0.8, 0.9, amsgrad=True, weight_decay=0.5)",
        "AdamW(0.05, 0.5)",
        "Adamax(0.05, weight_decay=0.5)",
        "Nadam(0.05, weight_decay=0.5)",
        "Adagrad(0.1, 0.01, 0.01, weight_decay=0.5)",
        "Adadelta(1.0, 0.9, 1e-4, weight_decay=0.02)",
        "Adafactor(0.05, weight_decay=0.5)",
        "Muon(0.02, adam_weight_decay=0.3, weight_decay=0.5, adam_lr_ratio=0.5)",
    ],
)
def test_other_arguments_mean_what_they_do_in_keras(line):
    assert_alike(*histories(line))


@pytest.mark.parametrize(
    ("line", "scale"),
    [
        ("SGD(PiecewiseConstantDecay([3], [0.1, 0.01]), momentum=0.9)", 1),
        ("RMSprop(1e-4)", 0.003),
        ("Adam(0.01, epsilon=0.01)", 1),
    ],
)
def test_the_differences_that_the_manual_lists_are_real(line, scale):
    theirs, ours = histories(line, scale=scale)
    assert abs(ours / theirs - 1).max() > 5e-3


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("regularizer", ["L1()", "l2(0.05)", "L1L2(0.01, 0.02)"])
def test_a_regularizer_counts_in_the_loss_as_in_keras(regularizer, weighted):
    assert_alike(*histories("SGD(0.1)", weighted, regularizer))


@pytest.mark.parametrize("mode", ["rows", "columns"])
def test_the_orthogonal_regularizer_gives_kerass_value(mode):
    matrix = torch.randn(3, 5)
    theirs, ours = (one.regularizers.OrthogonalRegularizer(0.1, mode) for one in (keras, kt))
    assert float(ours(matrix)) == pytest.approx(float(theirs(matrix)), rel=1e-5)


@pytest.mark.parametrize(
    "line",
    [
        *SCHEDULES,
        "ExponentialDecay(0.1, 5, 0.5, True)",
        "InverseTimeDecay(0.1, 3, 0.5)",
        "PolynomialDecay(0.1, 7)",
        "CosineDecay(0.1, 10)",
        "CosineDecayRestarts(0.1, 4, 1.0, 0.5)",
    ],
)
def test_a_schedule_gives_kerass_rates(line):
    theirs, ours = (eval(line, vars(one.optimizers.schedules)) for one in (keras, kt))
    expected = [float(theirs(step)) for step in range(20)]
    assert [ours(step) for step in range(20)] == pytest.approx(expected, rel=1e-4, abs=1e-8)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_kerass_arguments_is_taken_and_has_its_default(name):
    theirs = inspect.signature(getattr(keras.optimizers, name).__init__).parameters
    defaults = {key: one.default for key, one in theirs.items() if one.default is not one.empty}
    cls = getattr(kt.optimizers, name)
    assert vars(cls(**defaults | {"name": None})) == vars(cls())
    ours = inspect.signature(cls.__init__).parameters.values()
    in_order = [one.name for one in ours if one.kind is one.POSITIONAL_OR_KEYWORD]
    assert in_order == list(theirs)[: len(in_order)]


def test_the_manual_lists_exactly_those_of_kerass_classes_that_are_left_out():
    sentence = PAGE.read_text().partition("\n## Optimizers\n")[2].partition(".")[0]
    listed, absent = set(re.findall(r"`(\w+)`", sentence)), set()
    for path in ("optimizers", "optimizers.schedules", "regularizers"):
        theirs, ours = (eval(path, vars(one)) for one in (keras, kt))
        classes = {k for k, one in vars(theirs).items() if isinstance(one, type) and k[0].isupper()}
        absent |= {name for name in classes if not hasattr(ours, name)}
    assert absent <= listed  # An older Keras has fewer.
    for name in listed:
        with pytest.raises(AttributeError, match="has no '"):
            getattr(kt.optimizers, name)


@pytest.mark.parametrize(
    "labels", [[0, 2, 1], [[0], [3]], [[0, 1], [2, 2]], [1.0, 0.0], np.array(["1", "2"]), 2]
)
def test_to_categorical_gives_kerass_rows(labels):
    for count in (None, 5):
        expected = keras.utils.to_categorical(labels, count)
        np.testing.assert_array_equal(kt.utils.to_categorical(labels, count), expected)
        assert kt.utils.to_categorical(labels, count).shape == expected.shape


def test_kerass_own_objects_are_refused_with_the_name_of_ours():
    model = kt.Model(nn.Linear(2, 1))
    with pytest.raises(TypeError, match="kerastorch.optimizers.*Keras's own Adam"):
        model.compile(keras.optimizers.Adam())
    with pytest.raises((TypeError, ValueError), match="kerastorch.optimizers.schedules"):
        model.compile(kt.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 5)))
