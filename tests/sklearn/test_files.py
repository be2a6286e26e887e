"""`save` and `load`."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import ShuffleSplit
from torch import nn

from kerastorch import LoadError, Model, losses
from kerastorch.callbacks import Callback, EarlyStopping, LambdaCallback
from kerastorch.exceptions import FileWarning
from kerastorch.metrics import F1
from kerastorch.schedules import StepDecay
from kerastorch.sklearn import TorchClassifier, TorchRegressor, TorchTransformer
from tests.saving import fuzz
from tests.sklearn.networks import Net, blobs, weights
from tests.sklearn.parts import Ridge, linear, normed

X, Y = blobs()
FRAME, NAMES = pd.DataFrame(X, columns=list("abcd")), np.array(["cat", "dog", "eel"], object)[Y]
SHORT = {"epochs": 2, "random_state": 0}


def reloaded(estimator, tmp_path, **options):
    estimator.save(tmp_path / "estimator.h5")
    return type(estimator).load(tmp_path / "estimator.h5", **options)


@pytest.mark.parametrize(
    "estimator",
    [
        TorchClassifier(
            Net,
            module__width=3,
            optimizer=partial(torch.optim.SGD, momentum=0.9),
            loss=nn.functional.cross_entropy,
            metrics=[F1(), "accuracy"],
            scheduler=StepDecay(1, 0.5),
            callbacks={"stop": EarlyStopping(patience=5)},
            validation_split=ShuffleSplit(test_size=0.3),
            class_weight={0: 2.0},
            **SHORT,
        ),
        TorchClassifier(
            normed(nn.utils.parametrizations.weight_norm), loss=losses.Focal(), **SHORT
        ),
        TorchRegressor(nn.Linear(4, 1), model_class=Ridge, model_class__alpha=0.5, **SHORT),
        TorchRegressor(
            loss=losses.Huber(0.5),
            scale_target=True,
            metrics=["mae"],
            device=torch.device("cpu"),
            **SHORT,
        ),
    ],
)
def test_a_loaded_estimator_goes_on_and_refits_as_the_original_does(estimator, tmp_path):
    original = clone(estimator).fit(FRAME, Y)
    loaded = reloaded(original, tmp_path)
    assert loaded.history_ == original.history_
    assert_array_equal(loaded.feature_names_in_, original.feature_names_in_, strict=True)
    assert_array_equal(weights(clone(loaded).fit(FRAME, Y)), weights(original))
    loaded = pickle.loads(pickle.dumps(loaded)).partial_fit(FRAME, Y)
    assert_allclose(weights(loaded), weights(original.partial_fit(FRAME, Y)), atol=1e-6)
    assert loaded.history_.keys() == original.history_.keys()


def test_labels_that_are_dates_come_back(tmp_path):
    days = np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "M8[D]")[Y]
    original = TorchClassifier(**SHORT).fit(X, days)
    assert_array_equal(reloaded(original, tmp_path).predict(X), original.predict(X), strict=True)


def test_a_function_that_is_not_passed_is_missed_only_by_a_new_fit(tmp_path):
    original = TorchClassifier(linear, **SHORT).fit(X, Y)
    loaded = reloaded(original, tmp_path).partial_fit(X, Y)
    with pytest.raises(LoadError, match=r"custom_objects=\{'linear': linear\}.*set_params"):
        clone(loaded).fit(X, Y)
    assert loaded.set_params(module=linear).partial_fit(X, Y).n_iter_ == 4
    whole = reloaded(original, tmp_path, custom_objects=[linear])
    assert_array_equal(weights(whole.fit(X, Y)), weights(original))


def test_a_lambda_is_warned_of_and_the_file_still_predicts(tmp_path):
    original = TorchClassifier(lambda: nn.Linear(4, 3), **SHORT).fit(X, Y)
    with pytest.warns(FileWarning, match="module is or holds a lambda"):
        loaded = reloaded(original, tmp_path, device="cpu")
    assert_allclose(loaded.predict_proba(X), original.predict_proba(X), atol=1e-6)
    assert (loaded.device, loaded.model_.device.type) == ("cpu", "cpu")


def test_a_file_of_another_kind_is_refused_with_what_opens_it(tmp_path):
    with pytest.raises(NotFittedError):
        TorchRegressor().save(tmp_path / "a.h5")
    regressor = TorchRegressor(**SHORT).fit(X, Y)
    regressor.save(tmp_path / "a.h5")
    regressor.model_.save(tmp_path / "b.h5")
    with pytest.raises(LoadError, match="Use TorchRegressor.load"):
        TorchClassifier.load(tmp_path / "a.h5")
    with pytest.raises(LoadError, match="Use Model.load"):
        TorchRegressor.load(tmp_path / "b.h5")
    assert Model.load(tmp_path / "a.h5").predict(X, verbose=0).shape == (90, 1)


def test_a_transformer_keeps_its_frozen_estimator_and_its_kind_of_output(tmp_path):
    frozen = FrozenEstimator(TorchClassifier(Net, **SHORT).fit(FRAME, Y))
    original = TorchTransformer(frozen).set_output(transform="pandas").fit(FRAME)
    refitted = clone(reloaded(original, tmp_path)).fit(FRAME)
    pd.testing.assert_frame_equal(refitted.transform(FRAME), original.transform(FRAME))


def test_an_estimator_is_saved_to_a_url_and_loaded_from_it(memory_url):
    original = TorchClassifier(**SHORT).fit(X, Y)
    original.save(f"{memory_url}/net.h5")
    loaded = TorchClassifier.load(f"{memory_url}/net.h5")
    assert_array_equal(loaded.predict_proba(X), original.predict_proba(X))


def test_an_estimator_whose_weights_are_nan_does_not_replace_a_sound_file(tmp_path):
    estimator = TorchRegressor(**SHORT).fit(X, Y)
    expected = reloaded(estimator, tmp_path).predict(X)
    estimator.model_.set_weights([np.nan * one for one in estimator.model_.get_weights()])
    with pytest.raises(ValueError, match="would replace the finite weights"):
        estimator.save(tmp_path / "estimator.h5")
    assert_array_equal(TorchRegressor.load(tmp_path / "estimator.h5").predict(X), expected)


class Restoring(Callback):
    restored = 0

    def __init__(self):
        self.log = linear  # Tensors have a method of this name.

    def __setstate__(self, state):
        Restoring.restored += 1
        vars(self).update(state)


def test_a_users_setstate_runs_only_if_its_class_is_passed(tmp_path):
    callbacks = [Restoring(), LambdaCallback(on_train_end=repr)]
    TorchClassifier(callbacks=callbacks, **SHORT).fit(X, Y).save(tmp_path / "a.h5")
    Restoring.restored = 0
    loaded = TorchClassifier.load(tmp_path / "a.h5", custom_objects=[linear, repr])
    assert Restoring.restored == 0
    with pytest.raises(LoadError, match="custom_objects={'Restoring'"):
        loaded.fit(X, Y)
    whole = TorchClassifier.load(tmp_path / "a.h5", custom_objects=[Restoring, linear, repr])
    assert whole.callbacks[0].log is linear
    assert whole.fit(X, Y).n_iter_ == 2


def holding(**attributes):
    return ["object", "kerastorch.callbacks:Callback", ["dict", list(attributes.items())]]


CONSTRUCTOR = ["name", f"{fuzz.__name__}:Tripwire"]
NOT_DATA = {
    "a method of the estimator": lambda node: node[2][2][1].append(("_loaded", CONSTRUCTOR)),
    "the inner estimator": lambda node: node[2][2][1].append(
        ("estimator_", holding(_loaded=CONSTRUCTOR, _check_loaded=CONSTRUCTOR))
    ),
    "an array": lambda node: node[2][2][1].append(
        ("_tap", ["array", "O", (), holding(astype=CONSTRUCTOR)])
    ),
    "a dict": lambda node: node[2][2].__setitem__(slice(None), holding(keys=CONSTRUCTOR)),
    "a circle": lambda node: node[2][2][1].append(("_tap", node)),
}


@pytest.mark.parametrize("name", NOT_DATA)
def test_a_file_cannot_have_a_class_called_in_the_place_of(name, tmp_path):
    TorchTransformer(TorchClassifier(**SHORT)).fit(X, Y).save(tmp_path / "a.h5")
    model = Model.load(tmp_path / "a.h5")
    NOT_DATA[name](model.kerastorch_estimator["estimator"])
    model.save(tmp_path / "a.h5")
    fuzz.CALLS.clear()
    with pytest.raises(LoadError):
        TorchTransformer.load(tmp_path / "a.h5")
    assert not fuzz.CALLS
