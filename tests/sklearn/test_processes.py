"""Files and searches in other processes. One script does it all, as each takes seconds to start."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from kerastorch.sklearn import (
    TabularClassifier,
    TabularRegressor,
    TorchClassifier,
    TorchRegressor,
    TorchTransformer,
)
from tests.sklearn.networks import blobs
from tests.sklearn.parts import Autoencoder, TwoInputs, linear, two_inputs

pytestmark = [pytest.mark.cpu_only, pytest.mark.slow]

SCRIPT = """
import pickle, random, sys, warnings
import numpy as np, torch
from scipy.stats import loguniform
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
import kerastorch.sklearn
from kerastorch.sklearn import TorchClassifier
from tests.sklearn.parts import TwoInputs, two_inputs

found = {"loaded": {}}
with warnings.catch_warnings():
    warnings.simplefilter("error")
    for name, (cls, path, method, X) in pickle.loads(sys.stdin.buffer.read()).items():
        found["loaded"][name] = getattr(getattr(kerastorch.sklearn, cls).load(path), method)(X)

class Net(torch.nn.Sequential):
    def __init__(self, n_features, n_outputs, width=4):
        nn = torch.nn
        super().__init__(nn.Linear(n_features, width), nn.Dropout(), nn.Linear(width, n_outputs))

def state():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

X, y = make_classification(random_state=0)
classifier = TorchClassifier(Net, epochs=3, batch_size=16, random_state=0)
common = {"cv": 2, "scoring": "neg_log_loss", "error_score": "raise"}
searches = [
    GridSearchCV(classifier, {"module__width": [2, 8]}, **common),
    RandomizedSearchCV(
        classifier, {"learning_rate": loguniform(1e-3, 1e-1)}, n_iter=2, random_state=0, **common
    ),
]
before = state()
for jobs in (1, 2):
    results = [search.set_params(n_jobs=jobs).fit(X, y).cv_results_ for search in searches]
    found[jobs] = [score for result in results for score in result["mean_test_score"]]
found["untouched"] = state() == before

classifier = TorchClassifier(TwoInputs, epochs=15, random_state=0)
search = GridSearchCV(classifier, {"learning_rate": [1e-5, 0.2]}, cv=2, n_jobs=2)
found["two inputs"] = search.fit(*two_inputs()).cv_results_["mean_test_score"]
sys.stdout.buffer.write(pickle.dumps(found))
"""


def fitted_estimators():
    (X, y), (inputs, labels), short = blobs(), two_inputs(), {"epochs": 2, "random_state": 0}
    frame, names = pd.DataFrame(X, columns=list("abcd")), np.array(["cat", "dog", "eel"], object)[y]
    raw, tiny = frame.assign(a=names, b=frame.b.where(y > 0)), {"members": 2, "width": 4, **short}
    scaled = TorchRegressor(metrics=["mae", "huber"], **short)
    return {
        "labels": (TorchClassifier(**short).fit(frame, names), "predict", frame),
        "multi-label": (TorchClassifier(linear, **short).fit(X, X > 0), "predict", X),
        "inputs": (
            TorchClassifier(TwoInputs, **short).fit(inputs, labels),
            "predict_proba",
            inputs,
        ),
        "scaled": (scaled.fit(X, 9 * X + 150), "predict", X),
        "counts": (TorchRegressor(loss="poisson", **short).fit(X, y), "predict", X),
        "code": (TorchTransformer(TorchRegressor(Autoencoder, **short)).fit(X), "transform", X),
        "table of labels": (TabularClassifier(**tiny).fit(raw, names), "predict_proba", raw),
        "table of numbers": (TabularRegressor(**tiny).fit(raw, 9 * X[:, 2] + 150), "predict", raw),
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, calls, expected = tmp_path_factory.mktemp("estimators"), {}, {}
    for name, (estimator, method, X) in fitted_estimators().items():
        estimator.save(folder / f"{name}.h5")
        calls[name] = type(estimator).__name__, folder / f"{name}.h5", method, X
        expected[name] = getattr(estimator, method)(X)
    command, root = [sys.executable, "-c", SCRIPT], Path(__file__).parents[2]
    output = subprocess.check_output(command, input=pickle.dumps(calls), cwd=root)
    return {**pickle.loads(output), "expected": expected, "folder": folder}


def test_each_estimator_predicts_the_same_from_its_file_in_a_new_process(found):
    for name, expected in found["expected"].items():
        assert_array_equal(found["loaded"][name], expected, name, strict=True)
        assert b"kerastorch.sklearn._" not in (found["folder"] / f"{name}.h5").read_bytes()


def test_searches_in_two_processes_with_the_class_in_main_give_the_same_scores(found):
    assert found["untouched"]
    assert found[1] == found[2]
    assert len(set(found[1])) == 4


def test_a_network_with_two_inputs_is_searched_in_two_processes(found):
    untrained, trained = found["two inputs"]
    assert untrained < 0.6 < 0.95 < trained
