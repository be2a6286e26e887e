import re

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
    twins,
)

pytestmark = [*MARKS, RECENT]

COUNTS = """TruePositives() FalsePositives([0.4,0.6]) TrueNegatives(0.3) FalseNegatives()
    PrecisionAtRecall(0.6) RecallAtPrecision(0.6) SensitivityAtSpecificity(0.7,50)
    SpecificityAtSensitivity(0.7) BinaryAccuracy() BinaryAccuracy(threshold=0.4)
    BinaryCrossentropy() Precision(thresholds=[0.3,0.5]) Recall(thresholds=0.4)
    AUC(num_thresholds=200,multi_label=False) AUC(curve='PR',num_thresholds=20,multi_label=False)"""
# A loss, the network's last layer, the kind of target, and the metrics that suit them.
TASKS = {
    "regression": (
        *("MeanSquaredError()", "softplus", "values"),
        """MeanSquaredError() RootMeanSquaredError() MeanAbsoluteError() LogCoshError() Poisson()
        MeanAbsolutePercentageError() MeanSquaredLogarithmicError() CosineSimilarity() R2Score()
        R2Score(None,2) R2Score('variance_weighted_average') PearsonCorrelation()
        ConcordanceCorrelation()
        MeanMetricWrapper(lambda*p:abs(p[1]-torch.as_tensor(p[0]))[:,0])""",
    ),
    "binary": (
        *("BinaryCrossentropy()", "sigmoid", "flag"),
        f"""{COUNTS} F1Score(threshold=0.5) Precision() Recall() MeanSquaredError()
        BinaryIoU([0,1]) BinaryIoU([1],0.4)""",
    ),
    "multi_label": (
        *("BinaryCrossentropy()", "sigmoid", "flags"),
        f"""{COUNTS} Precision(class_id=1) Recall(top_k=2) Precision(top_k=1,class_id=2)
        PrecisionAtRecall(0.5,class_id=0) FBetaScore('weighted',2.0,0.5) F1Score('micro',0.5)
        AUC(num_thresholds=9,multi_label=True,label_weights=[1,2,3])
        AUC(thresholds=[0.4,0.6],summation_method='minoring',multi_label=False)
        AUC(num_thresholds=9,curve='PR',summation_method='majoring',multi_label=False)""",
    ),
    "margins": ("Hinge()", None, "flags", "Hinge() SquaredHinge() BinaryAccuracy(threshold=0.0)"),
    "one_hot": (
        *("CategoricalCrossentropy()", "softmax", "one_hot"),
        """CategoricalAccuracy() TopKCategoricalAccuracy(2) CategoricalCrossentropy() F1Score()
        CategoricalHinge() KLDivergence() F1Score('macro') OneHotMeanIoU(3) OneHotIoU(3,[0,2])
        CategoricalCrossentropy(label_smoothing=0.2) Precision(class_id=1) TruePositives(0.3)
        Recall(thresholds=0.5) AUC(num_thresholds=200,multi_label=False)""",
    ),
    "labels": (
        *("SparseCategoricalCrossentropy(True)", None, "labels"),
        """SparseCategoricalAccuracy() SparseTopKCategoricalAccuracy(2)
        SparseCategoricalCrossentropy(from_logits=True) MeanIoU(3,sparse_y_pred=False)
        IoU(num_classes=3,target_class_ids=[1,2],sparse_y_pred=False,ignore_class=0)""",
    ),
}
NEW = sorted(classes_of(keras.metrics) & classes_of(kt.metrics) - {"Metric", "Accuracy"})


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_each_class_gives_kerass_history(task, weighted):
    loss, last, targets, lines = TASKS[task]
    if weighted:  # Or Keras's IoU cuts the weights to whole numbers.
        lines = re.sub(r"(IoU\(\S+)\)", r"\1,dtype='float32')", lines)
    assert not differing(*histories(loss, lines.split(), last, targets, weighted))


def test_no_class_is_left_out_of_that():
    tried = {line.partition("(")[0] for *_, lines in TASKS.values() for line in lines.split()}
    assert tried == set(NEW) - {"Mean", "Sum"}
    assert len(tried) >= 30


@pytest.mark.parametrize("name", ["Mean", "Sum"])
def test_means_and_sums_of_values_are_kerass(name):
    theirs, ours = (getattr(one.metrics, name)() for one in (keras, kt))
    rows, weight = np.random.rand(4, 3).astype("float32"), np.random.rand(4).astype("float32")
    for arguments in [(2.0,), (rows[:, 0],), (rows,), (rows, weight), (3.0, 2.0)]:
        assert ours(*arguments) == pytest.approx(float(theirs(*arguments)), rel=1e-5)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_mean_and_a_sum_that_the_model_updates_give_kerass_history(weighted):
    def tracking(base):
        class Tracks(base):
            def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
                for one in (self.size, self.mass):
                    one.update_state(y_pred.abs().sum(1), sample_weight)
                return super().compute_loss(x, y, y_pred, sample_weight, training)

        return Tracks

    x, found = np.random.randn(48, 4).astype("float32"), []
    models = twins(None, classes=[tracking(keras.Sequential), tracking(kt.Model)])
    for library, model in zip((keras, kt), models, strict=True):
        model.size, model.mass = library.metrics.Mean("size"), library.metrics.Sum("mass")
        model.compile(library.optimizers.SGD(0.1), "mse")
        weight = abs(x[:, 0]) if weighted else None
        run = model.fit(x, x[:, 1:], 24, 2, 0, shuffle=False, sample_weight=weight)
        found.append({key: run.history[key] for key in ("loss", "size", "mass")})
    assert not differing(*found)


@pytest.mark.parametrize("task", TASKS)
def test_called_directly_each_class_takes_kerass_order_and_gives_its_value(task):
    _, last, targets, lines = TASKS[task]
    x = np.random.randn(48, 4).astype("float32")
    y = TARGETS[targets](x)
    output = keras.activations.get(last)(x[:, : 1 if targets == "flag" else 3])
    for line in lines.split():
        theirs, ours = (eval(line, {**vars(one.metrics), "torch": torch}) for one in (keras, kt))
        theirs.update_state(y, output)
        ours.update_state(y, output)
        assert ours.result() == pytest.approx(np.squeeze(theirs.result().numpy()), rel=1e-4), line


@pytest.mark.parametrize("name", NEW)
def test_the_arguments_have_kerass_order_and_defaults(name):
    theirs, ours = (defaults(getattr(one.metrics, name)) for one in (keras, kt))
    assert ours.keys() >= theirs.keys()
    if "from_logits" not in theirs:  # It comes last, and by keyword.
        ours.pop("from_logits", None)
    if name not in ("AUC", "IoU", "Precision", "Recall"):  # These keep their released ones.
        assert list(ours) == list(theirs)
        assert ours | {"name": None} == theirs | {"name": None}
        needed = {"num_classes": 2, "target_class_ids": [0], "fn": abs}
        given = {k: needed.get(k, 0.5) for k, v in ours.items() if isinstance(v, type)}
        given = {k: v for k, v in given.items() if k not in ("self", "kwargs")}
        theirs, ours = (getattr(one.metrics, name)(**given).name for one in (keras, kt))
        assert ours == re.sub(r"_\d+$", "", theirs)


BINARY, ONE_HOT = "BinaryCrossentropy()", "CategoricalCrossentropy()"


@pytest.mark.parametrize(
    ("loss", "lines", "rest"),
    [
        (BINARY, "AUC() Precision() Recall() 'accuracy' Accuracy()", ("sigmoid", "flags")),
        (BINARY, "BinaryAccuracy() TruePositives()", ("sigmoid", "soft")),
        (BINARY, "MeanIoU(2) BinaryIoU()", ("sigmoid", "flag", True)),
        (BINARY, "TruePositives()", ("sigmoid", "flag", False, (), True)),
        ("BinaryCrossentropy(True)", "PrecisionAtRecall(0.5) BinaryCrossentropy()", (None, "flag")),
        (ONE_HOT, "loss CategoricalAccuracy()", ("softmax", "padded")),
        (
            f"Sparse{ONE_HOT[:-1]}ignore_class=0)",
            "SparseCategoricalAccuracy()",
            ("softmax", "labels"),
        ),
        ("MeanSquaredError('sum')", "loss", (None, "values")),
        ("Dice()", "loss", (None, "flags")),
    ],
)
@pytest.mark.filterwarnings("ignore:You are passing weight as `float`")
def test_the_differences_that_the_manual_lists_are_real(loss, lines, rest):
    found = differing(*histories(loss, lines.removeprefix("loss").split(), *rest))
    assert found.keys() >= set(lines.replace("'", "").split())


def test_the_exact_auc_tells_apart_scores_that_kerass_grid_does_not():
    y, scores = np.array([0, 0, 1, 1]), np.array([0.001, 0.002, 0.003, 0.004], "float32")
    (ours := kt.metrics.AUC()).update_state(y_pred=scores, y_true=y)
    assert (float(keras.metrics.AUC()(y, scores)), ours.result()) == (0.5, 1)


@pytest.mark.parametrize("path", ["losses", "metrics"])
def test_each_of_kerass_classes_is_here(path):
    theirs, ours = (classes_of(getattr(one, path)) for one in (keras, kt))
    assert theirs - ours == set()
