"""Long histories are stored as arrays."""

from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn

from kerastorch import LoadError, Model
from kerastorch.callbacks import LambdaCallback
from tests.saving.test_refusals import append, edited, entry


def saved(path, epochs, extra=lambda epoch: {}):
    model = Model(nn.Sequential(nn.Linear(1, 1), nn.ReLU()))
    model.compile("adam", "mse")
    add = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(extra(epoch)))
    model.fit(torch.ones(2, 1), torch.ones(2, 1), epochs=epochs, callbacks=[add], verbose=0)
    model.save(path)
    with h5py.File(path) as file:
        return model, b'"rows": [{"tuple"' in file["manifest"][()], file["manifest"].dtype.itemsize


@pytest.mark.parametrize(
    ("value", "packed"),
    [
        *((v, True) for v in (float("nan"), 7, True, np.float32(0.1))),
        (2**53 + 1, False),
        ("a", False),
    ],
)
def test_a_long_history_comes_back_with_its_gaps_and_types(tmp_path, value, packed):
    model, found, _ = saved(
        tmp_path / "m.h5", 33, lambda epoch: {"odd": value} if epoch % 2 else {}
    )
    loaded = Model.load(tmp_path / "m.h5").history
    assert repr((loaded.epoch, loaded.rows)) == repr((model.history.epoch, model.history.rows))
    assert found == packed


def test_the_file_that_first_had_version_2_still_opens():
    history = Model.load(Path(__file__).with_name("version_2.h5")).history
    assert history.epoch == list(range(33))
    assert history.history["square"] == [epoch**2 for epoch in range(1, 33, 2)]


def test_a_row_that_changes_between_two_saves_is_stored_anew(tmp_path):
    model, *_ = saved(path := tmp_path / "m.h5", 33)
    model.history.rows[3]["loss"] = -1.0
    model.history.set_row(33, {"late": 2})
    model.save(path)
    assert Model.load(path).history.rows == model.history.rows


def test_the_manifest_gains_little_more_than_a_number_for_each_epoch(tmp_path):
    short, long, longer = (saved(tmp_path / "m.h5", epochs) for epochs in (3, 40, 80))
    assert (short[1], long[1]) == (False, True)
    assert longer[2] - long[2] < 40 * 6


@pytest.mark.parametrize(
    "node",
    [
        {"method": "load_state_dict", "of": "the module"},
        {"method": "prepare_inputs_for_generation", "of": None},
        {"function": "torchvision.ops.boxes:_log_api_usage_once"},
        {"function": "torchvision.ops.boxes:torch.load"},
        {"function": "torchvision.models.resnet:resnet18"},
        {"object": "torchvision.models._api:partial", "attributes": {}},
    ],
    ids=str,
)
def test_other_methods_and_what_a_library_only_imports_are_refused(tmp_path, node):
    saved(path := tmp_path / "m.h5", 1)
    with edited(path) as manifest:
        owner = {"of": manifest["sections"]["module"]} if node.get("of") else {}
        entry(manifest, "ReLU")["attributes"]["extra"] = append(manifest, node | owner)
    with pytest.raises(LoadError, match="may not do|may name"):
        Model.load(path)
