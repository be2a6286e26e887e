"""Each release's model files, weights, checkpoints and backups open and train on the same."""

import pytest

import kerastorch as kt
from tests.released import data, estimators, models, runs
from tests.released.records import RELEASES, assert_as_released, cases, extract

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("release", "name"), cases("saved"))
def test_a_released_model_file_behaves_as_it_did(release, name):
    extract(release, f"saved/{name}")
    model = kt.load_model("model.h5", "cpu", models.CUSTOM_OBJECTS)
    assert_as_released(models.MODELS[name].observe(model), release, "saved", name)


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    "name", ["subclass", "gan with schedules", "frozen", "mixed_float16", "scheduler OneCycleLR"]
)
def test_a_released_model_file_loads_into_a_model_that_was_built(release, name):
    extract(release, f"saved/{name}")
    case = models.MODELS[name]
    model = case.build().load("model.h5")
    assert_as_released(case.observe(model), release, "saved", name)


@pytest.mark.parametrize(("release", "name"), cases("saved_estimators"))
def test_a_released_estimator_file_behaves_as_it_did(release, name):
    extract(release, f"saved_estimators/{name}")
    cls = type(estimators.ESTIMATORS[name][1]())
    loaded = cls.load("estimator.h5", custom_objects=models.CUSTOM_OBJECTS)
    assert_as_released(estimators.observe(name, loaded), release, "saved_estimators", name)


@pytest.mark.parametrize(("release", "name"), cases("checkpoints"))
def test_released_weights_and_checkpoints_behave_as_they_did(release, name):
    extract(release, "checkpoints")
    assert_as_released(runs.CHECKPOINTS[name](), release, "checkpoints", name)


@pytest.mark.parametrize(("release", "name"), cases("backups"))
def test_a_released_backup_resumes_in_mid_epoch_and_ends_as_the_unbroken_run(release, name):
    extract(release, f"backups/{name}")
    assert_as_released(runs.with_backup(name), release, "backups", name)


@pytest.mark.parametrize(("release", "name"), cases("opened_backups"))
def test_a_released_backup_opens_as_a_model(release, name):
    extract(release, f"backups/{name}")
    model = kt.load_model(runs.BACKUP, "cpu", models.CUSTOM_OBJECTS)
    assert_as_released(model.predict(data.X, verbose=0), release, "opened_backups", name)
