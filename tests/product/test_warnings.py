"""Every warning of the package, with the reason that it may stay: none hides a wrong result."""

import ast
import warnings
from pathlib import Path

import pytest
from torch import nn

import kerastorch as kt

pytestmark = pytest.mark.cpu_only
PACKAGE = Path(kt.__file__).parent

# By class, a part of each call's source, and why the user's result is right all the same.
ALLOWED = {
    "PerformanceWarning": {
        "uses the module inside this": "It trains the same weights, on one device.",
        "is compressed in chunks": "The rows are the same, but slow to read.",
        "is emulated on": "The arithmetic is that of bfloat16, but slow.",
        "jit_compile=True, but": "The eager step is the reference.",
        "some fits trained alone": "A fit by itself is the reference.",
    },
    "AdviceWarning": {
        "counts epochs": "The training is the same, and its end is validated.",
        "uint8 input goes": "The module gets the values as they were given.",
        "No learning_rate is given": "A name means torch's class with torch's defaults.",
        "no more than its noise": "The curve is true, and the model is unchanged.",
        "still falling": "The curve is true, and the model is unchanged.",
        "averaged nothing": "The run ended before start_epoch, with its trained weights.",
        "stays in worker 0": "A file or a lock is of no use in another process.",
        "now compiled as the saved one was": "That is what load does.",
    },
    "FileWarning": {
        "warn(missing,": "The model predicts, and fit and evaluate raise.",
        "warn(learner.missing,": "The model predicts, and fit and evaluate raise.",
        "warn(content.remark,": "The file holds more than the weights that were asked for.",
        "Loaded the weights under": "The file holds more than the weights that were asked for.",
        "The model has no history": "A logged value needs a class, and training does not read it.",
        "warn(message,": "The file is whole, and loading it needs the user's classes.",
        "extra state is an object": "The file is whole, and needs model.load.",
        "The estimator is saved, but": "It predicts, and a new fit needs the user's classes.",
        "Resuming from the backup before it": "The earlier backup resumes to the same bits.",
        "this backup will not fit": "The backup is whole, and needs Model.load.",
    },
    "TrackerWarning": {
        "what cannot be sent is lost": "The tracker is down, and the history has every value.",
        "The logs did not reach": "The bucket is down, and the rows are kept and sent again.",
        "warn(message,": "TensorBoard could not trace the module, and lacks only its picture.",
    },
}


def calls():
    """Yield the class and the source of each call of `warn`."""
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text() if path.name != "messages.py" else ""
        for node in ast.walk(ast.parse(text)) if "warn(" in text else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "warn":
                yield ast.unparse(node.args[-1]), ast.unparse(node)


def test_each_warning_has_a_class_and_a_reason():
    found = list(calls())
    listed = [(name, part) for name, parts in ALLOWED.items() for part in parts]
    assert [one for one in found if not any(n == one[0] and p in one[1] for n, p in listed)] == []
    assert [(n, p) for n, p in listed if not any(n == c and p in s for c, s in found)] == []
    assert {*ALLOWED, "KerastorchWarning"} == set(kt.exceptions.__all__)


def test_a_class_can_be_filtered_and_the_warning_points_at_the_users_line():
    model = kt.Model(nn.Linear(1, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.compile("sgd", "mse")
        warnings.simplefilter("ignore", kt.exceptions.AdviceWarning)
        model.compile("sgd", "mse")
    assert [(one.category, one.filename) for one in caught] == [
        (kt.exceptions.AdviceWarning, __file__)
    ]
