"""What the release pickled still opens, predicts the same and trains on the same."""

import io
import pickle
from functools import partial

import joblib
import pytest
import torch

import kerastorch as kt
from tests.released import estimators, models, objects
from tests.released.records import assert_matches, read, recorded

OBSERVERS = {
    **{f"models/{name}": case.observe for name, case in models.MODELS.items()},
    **{f"estimators/{name}": partial(estimators.observe, name) for name in estimators.ESTIMATORS},
    **{f"objects/{name}": use for name, (_, use) in objects.OBJECTS.items()},
}


def opened(key):
    return pickle.loads(read(f"{key}.pickle"))


def assert_behaves_as_released(key, value):
    group, name = key.split("/")
    assert_matches(OBSERVERS[key](value), recorded(group)[name], name)


@pytest.mark.parametrize("key", OBSERVERS)
def test_a_released_pickle_behaves_as_it_did(key):
    assert_behaves_as_released(key, opened(key))


@pytest.mark.parametrize("key", OBSERVERS)
def test_a_released_pickle_can_be_pickled_again(key):
    assert_behaves_as_released(key, pickle.loads(pickle.dumps(opened(key))))


@pytest.mark.parametrize("key", ["models/fitted", "models/gan", "estimators/early stopping"])
@pytest.mark.parametrize("ending", ["joblib", "pt"])
def test_released_files_of_joblib_and_torch_save_behave_as_they_did(key, ending):
    load = joblib.load if ending == "joblib" else partial(torch.load, weights_only=False)
    assert_behaves_as_released(key, load(io.BytesIO(read(f"{key}.{ending}"))))


@pytest.mark.parametrize(
    "name",
    [
        "subclass",
        "gan with schedules",
        "rates by pattern",
        "frozen",
        "outputs by name",
        "scheduler OneCycleLR",
        "loss with parameters",
    ],
)
def test_a_released_pickle_can_be_saved_as_hdf5(name):
    opened(f"models/{name}").save("model.h5")
    model = kt.load_model("model.h5", "cpu", models.CUSTOM_OBJECTS)
    assert_matches(models.MODELS[name].observe(model), recorded("saved")[name])
