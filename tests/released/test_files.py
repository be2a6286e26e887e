"""The release's model files, weights, checkpoints and backups still open and train on the same."""

import pytest

import kerastorch as kt
from tests.released import data, models, runs
from tests.released.records import assert_matches, extract, recorded


@pytest.mark.parametrize("name", models.SAVED)
def test_a_released_model_file_behaves_as_it_did(name):
    extract(f"saved/{name}")
    model = kt.load_model("model.h5", "cpu", models.CUSTOM_OBJECTS)
    assert_matches(models.MODELS[name].observe(model), recorded("saved")[name], name)


@pytest.mark.parametrize(
    "name", ["subclass", "gan with schedules", "frozen", "mixed_float16", "scheduler OneCycleLR"]
)
def test_a_released_model_file_loads_into_a_model_that_was_built(name):
    extract(f"saved/{name}")
    case = models.MODELS[name]
    model = case.build().load("model.h5")
    assert_matches(case.observe(model), recorded("saved")[name], name)


@pytest.mark.parametrize("name", runs.CHECKPOINTS)
def test_released_weights_and_checkpoints_behave_as_they_did(name):
    extract("checkpoints")
    assert_matches(runs.CHECKPOINTS[name](), recorded("checkpoints")[name])


@pytest.mark.parametrize("name", runs.KILLED)
def test_a_released_backup_resumes_in_mid_epoch_and_ends_as_the_unbroken_run(name):
    extract(f"backups/{name}")
    assert_matches(runs.with_backup(name), recorded("backups")[name], name)


@pytest.mark.parametrize("name", runs.KILLED)
def test_a_released_backup_opens_as_a_model(name):
    extract(f"backups/{name}")
    model = kt.load_model(runs.BACKUP, "cpu", models.CUSTOM_OBJECTS)
    assert_matches(model.predict(data.X, verbose=0), recorded("opened_backups")[name], name)
