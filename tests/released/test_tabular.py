"""A tabular fit that format 2 began finishes as it would have, and its weights still load."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from kerastorch.networks import TabularModel
from tests.released import tabular

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def released(_in_an_empty_folder):
    found = {}
    for path in (tabular.ARCHIVE, tabular.GAP_ARCHIVE):
        with zipfile.ZipFile(path) as archive:
            archive.extractall()
        with np.load("results.npz") as results:
            found |= results
    return found


@pytest.mark.parametrize("killed_again", [False, True])
@pytest.mark.parametrize("name", [*tabular.FITS, "gap"])
def test_a_released_backup_finishes_as_that_release_would_have(released, name, killed_again):
    if killed_again:
        with pytest.raises(KeyboardInterrupt):
            tabular.predictions(name, killed_at=5)
    predictions, estimator = tabular.predictions(name, killed_at=0)  # Epoch 0 is not run again.
    np.testing.assert_allclose(predictions, released[name], rtol=1e-4)
    assert not list(Path(name).glob("*"))
    estimator.set_params(callbacks=None).save("finished.h5")
    loaded = type(estimator).load("finished.h5", custom_objects=[tabular.Kill])
    new = tabular.with_gap(tabular.NEW_X)
    np.testing.assert_array_equal(loaded.predict(new), estimator.predict(new))


@pytest.mark.parametrize("path", ["network.weights.h5", "network.pt"])
@pytest.mark.parametrize("is_used", [False, True])
def test_released_weights_load_into_a_new_network(released, path, is_used):
    network = tabular.network(activation="silu" if is_used else "relu").eval()
    if is_used:
        network.relevance.fill_(2)
        network.bounds.seen.clamp_(-1, 1)
    TabularModel(network, "cpu").load_weights(path)
    outputs = network(tabular.NUMBERS, tabular.LEVELS).detach()
    np.testing.assert_allclose(outputs, released["network"], rtol=1e-5, atol=1e-5)
