"""One object of each class that has a Keras name, and the values on which it is called.

Each table maps a name to a function that makes the object, since most of them hold state.
"""

from functools import partial

import torch

from kerastorch import losses, metrics, optimizers, regularizers
from kerastorch.optimizers import schedules
from tests.released import data, users

SCORES = data.X[:, :3]
# Each is the target and then the prediction.
PAIRS = {
    "flags": ((data.X[:, 1:] > 0).float(), SCORES.sigmoid()),
    "one_hot": (data.ONE_HOT[1], SCORES.softmax(1)),
    "labels": (data.LABELS, SCORES.softmax(1)),
    "label_pairs": (data.LABELS, SCORES.argmax(1)),
    "numbers": (data.VALUES, SCORES + 1.5),
}


def table(module, **classes):
    """`classes` gives, for each pair, plain names and then pairs of a name and its arguments."""
    found = {}
    for pair, (names, *configured) in classes.items():
        for name, options in [*((name, {}) for name in names.split()), *configured]:
            key = " ".join([name, *options])
            found[key] = pair, partial(getattr(module, name), **options)
    return found


LOSSES = table(
    losses,
    flags=[
        "BinaryCrossentropy BinaryFocalCrossentropy Hinge SquaredHinge",
        ("BinaryCrossentropy", {"from_logits": True, "label_smoothing": 0.1}),
        ("Tversky", {"alpha": 0.3, "beta": 0.7}),
    ],
    one_hot=[
        "CategoricalCrossentropy CategoricalFocalCrossentropy CategoricalHinge KLDivergence",
    ],
    labels=[
        "SparseCategoricalCrossentropy SparseCategoricalFocalCrossentropy "
        "CategoricalGeneralizedCrossEntropy Circle",
        ("SparseCategoricalCrossentropy", {"from_logits": True, "ignore_class": 1}),
    ],
    numbers=[
        "CosineSimilarity LogCosh MeanAbsoluteError MeanAbsolutePercentageError "
        "MeanSquaredError MeanSquaredLogarithmicError Poisson",
        ("Huber", {"delta": 0.3, "reduction": "sum"}),
    ],
) | {"subclass": ("numbers", users.CubedError)}

METRICS = table(
    metrics,
    flags=[
        "BinaryAccuracy BinaryCrossentropy Hinge SquaredHinge FalseNegatives FalsePositives "
        "TrueNegatives",
        ("TruePositives", {"thresholds": [0.4, 0.6]}),
        ("Precision", {"thresholds": 0.4}),
        ("Recall", {"thresholds": [0.4, 0.6]}),
        ("AUC", {"num_thresholds": 9}),
        ("AUC", {"num_thresholds": 9, "curve": "PR", "multi_label": True}),
        ("BinaryIoU", {"threshold": 0.4}),
        ("PrecisionAtRecall", {"recall": 0.5, "num_thresholds": 9}),
        ("RecallAtPrecision", {"precision": 0.5, "num_thresholds": 9}),
        ("SensitivityAtSpecificity", {"specificity": 0.5, "num_thresholds": 9}),
        ("SpecificityAtSensitivity", {"sensitivity": 0.5, "num_thresholds": 9}),
    ],
    one_hot=[
        "CategoricalAccuracy CategoricalCrossentropy CategoricalHinge KLDivergence",
        ("TopKCategoricalAccuracy", {"k": 2}),
        ("F1Score", {"average": "macro"}),
        ("FBetaScore", {"beta": 2.0, "average": "micro"}),
        ("OneHotIoU", {"num_classes": 3, "target_class_ids": [0, 2]}),
        ("OneHotMeanIoU", {"num_classes": 3}),
    ],
    labels=[
        "SparseCategoricalAccuracy SparseCategoricalCrossentropy",
        ("SparseTopKCategoricalAccuracy", {"k": 2}),
        ("MeanIoU", {"num_classes": 3, "sparse_y_pred": False}),
    ],
    label_pairs=["", ("IoU", {"num_classes": 3, "target_class_ids": [0, 1]})],
    numbers=[
        "ConcordanceCorrelation CosineSimilarity LogCoshError MeanAbsoluteError "
        "MeanAbsolutePercentageError MeanSquaredError MeanSquaredLogarithmicError "
        "PearsonCorrelation Poisson R2Score RootMeanSquaredError",
        ("MeanMetricWrapper", {"fn": losses.mean_absolute_error}),
    ],
) | {"subclass": ("flags", partial(users.DoubledPrecision, thresholds=0.4))}

OPTIMIZERS = {
    "SGD": partial(optimizers.SGD, 0.1, 0.5, nesterov=True, weight_decay=0.1, clipnorm=0.3),
    "RMSprop": partial(optimizers.RMSprop, 0.01, momentum=0.5, centered=True),
    "Adam": partial(optimizers.Adam, 0.02, amsgrad=True, gradient_accumulation_steps=2),
    "AdamW": partial(optimizers.AdamW, {"0.*": 0.01, "*": 0.03}, {"*.bias": 0, "*": 0.1}),
    "Adamax": partial(optimizers.Adamax, 0.02, global_clipnorm=0.3),
    "Nadam": partial(optimizers.Nadam, 0.02, weight_decay=0.1),
    "Adagrad": partial(optimizers.Adagrad, 0.1, clipvalue=0.1),
    "Adadelta": partial(optimizers.Adadelta, 1.0),
    "Adafactor": partial(optimizers.Adafactor, 0.02),
    "Muon in bfloat16": partial(optimizers.Muon, 0.002),
}

SCHEDULES = {
    "ExponentialDecay": partial(schedules.ExponentialDecay, 0.1, 3, 0.5, staircase=True),
    "InverseTimeDecay": partial(schedules.InverseTimeDecay, 0.1, 3, 0.5),
    "PiecewiseConstantDecay": partial(schedules.PiecewiseConstantDecay, [3, 9], [0.1, 0.05, 0.01]),
    "PolynomialDecay": partial(schedules.PolynomialDecay, 0.1, 10, 0.01, 2.0, cycle=True),
    "CosineDecay": partial(schedules.CosineDecay, 0.01, 20, warmup_target=0.1, warmup_steps=3),
    "CosineDecayRestarts": partial(schedules.CosineDecayRestarts, 0.1, 5),
    "subclass": users.HalvingRate,
}

REGULARIZERS = {
    "L1": partial(regularizers.L1, 0.02),
    "L2": partial(regularizers.L2, 0.03),
    "L1L2": partial(regularizers.L1L2, 0.02, 0.03),
    "OrthogonalRegularizer": partial(regularizers.OrthogonalRegularizer, 0.1, "columns"),
    "subclass": users.RootPenalty,
}


def made(makers):
    return {name: make() for name, make in makers.items()}


def all_losses():
    return {name: make() for name, (_, make) in LOSSES.items()} | {"CTC": losses.CTC()}


def use_losses(found):
    seen = {name: found[name](*PAIRS[pair]) for name, (pair, _) in LOSSES.items()}
    return seen | {"CTC": found["CTC"](torch.tensor([[1, 2], [2, 1]]), data.wave(2, 5, 3))}


def metrics_of(pair):
    """Return new metrics for one kind of pair, each named as in the table."""
    listed = [(name, make) for name, (one, make) in METRICS.items() if one == pair]
    return [make(name=name.lower().replace(" ", "_")) for name, make in listed]


def half_fed_metrics():
    found = {name: make() for name, (_, make) in METRICS.items()}
    return feed(found | {"Mean": metrics.Mean(), "Sum": metrics.Sum()}, slice(8))


def feed(found, rows):
    weights = data.WEIGHTS[rows]
    for name, (pair, _) in METRICS.items():
        y_true, y_pred = (one[rows] for one in PAIRS[pair])
        found[name].update_state(y_true=y_true, y_pred=y_pred, sample_weight=weights)
    for name in ("Mean", "Sum"):
        found[name].update_state(data.X[rows, 0], weights)
    return found


def use_half_fed_metrics(found):
    before = {name: metric.result() for name, metric in found.items()}
    return [before, {name: one.result() for name, one in feed(found, slice(8, None)).items()}]


def use_schedules(found):
    return {name: [schedule(step) for step in range(12)] for name, schedule in found.items()}


def use_regularizers(found):
    return {name: regularizer(data.X) for name, regularizer in found.items()}
