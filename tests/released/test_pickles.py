"""What each release pickled still opens, predicts the same and trains on the same."""

import io
import pickle
import sys
from functools import partial
from pathlib import Path

import joblib
import pytest
import torch

import kerastorch as kt
from tests.released import estimators, models, objects
from tests.released.records import HERE, RELEASES, assert_as_released, cases, read

pytestmark = pytest.mark.cpu_only

OBSERVERS = {
    **{f"models/{name}": case.observe for name, case in models.MODELS.items()},
    **{f"estimators/{name}": partial(estimators.observe, name) for name in estimators.ESTIMATORS},
    **{f"objects/{name}": use for name, (_, use) in objects.OBJECTS.items()},
}
PICKLES = [
    (release, f"{group}/{name}")
    for group in ("models", "estimators", "objects")
    for release, name in cases(group)
]


def opened(release, key):
    return pickle.loads(read(release, f"{key}.pickle"))


def assert_behaves_as_released(value, release, key):
    assert_as_released(OBSERVERS[key](value), release, *key.split("/"))


@pytest.mark.parametrize(("release", "key"), PICKLES)
def test_a_released_pickle_behaves_as_it_did(release, key):
    assert_behaves_as_released(opened(release, key), release, key)


@pytest.mark.slow
@pytest.mark.parametrize(("release", "key"), PICKLES)
def test_a_released_pickle_can_be_pickled_again(release, key):
    assert_behaves_as_released(pickle.loads(pickle.dumps(opened(release, key))), release, key)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("key", ["models/fitted", "models/gan", "estimators/early stopping"])
@pytest.mark.parametrize("ending", ["joblib", "pt"])
def test_released_files_of_joblib_and_torch_save_behave_as_they_did(release, key, ending):
    load = joblib.load if ending == "joblib" else partial(torch.load, weights_only=False)
    assert_behaves_as_released(load(io.BytesIO(read(release, f"{key}.{ending}"))), release, key)


@pytest.mark.parametrize("release", RELEASES)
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
def test_a_released_pickle_can_be_saved_as_hdf5(release, name):
    opened(release, f"models/{name}").save("model.h5")
    model = kt.load_model("model.h5", "cpu", models.CUSTOM_OBJECTS)
    assert_as_released(models.MODELS[name].observe(model), release, "saved", name)


@pytest.mark.parametrize("release", RELEASES)
def test_every_name_that_a_released_pickle_can_hold_still_resolves(release):
    find, lost = pickle.Unpickler(io.BytesIO()).find_class, []
    for place in (HERE / release / "names.txt").read_text().split():
        try:
            find(*place.split(":"))
        except (ImportError, AttributeError):
            lost.append(place)
    assert lost == [], "Each of these needs an entry in kerastorch/_migrations/__init__.py."


def test_no_stand_in_for_an_old_module_hides_a_real_one():
    root = Path(kt.__file__).parent.parent
    ours = {name: one for name, one in sys.modules.items() if name.startswith("kerastorch.")}
    paths = [root.joinpath(*name.split(".")) for name, one in ours.items() if one.__spec__ is None]
    assert paths
    assert [p for p in paths if p.with_suffix(".py").exists() or any(p.glob("*.py"))] == []
