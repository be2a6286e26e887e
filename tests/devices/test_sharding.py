import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch._devices import units
from kerastorch._devices.blocks import blocks_of
from kerastorch._saving.decode import Decoder
from tests.devices import sharded
from tests.devices.scenarios import data
from tests.devices.test_torchrun import assert_same, launch, results_of

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("forked_workers")]

ALIKE = [one.__name__ for one in sharded.ALIKE]
ALIKE_ON_TWO = [one.__name__ for one in sharded.ALIKE_ON_TWO]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharded, "FOLDER", tmp_path_factory.mktemp("sharded"))
        yield sharded.FOLDER


@pytest.fixture(scope="module")
def alone(folder):
    sharded.backed_up(folder / "relay", stop=0)
    return {name: getattr(sharded, name)() for name in [*ALIKE, *ALIKE_ON_TWO, "bfloat16"]}


@pytest.fixture(scope="module")
def runs(folder, alone):
    """Each worker's results, by the number of workers."""
    results = {}
    for count, more in {2: [*ALIKE_ON_TWO, "refusals"], 3: []}.items():
        names = [*ALIKE, "bfloat16", "held", "relay", *more]
        codes, output = launch(folder, count, names, module="sharded")
        assert codes == [0], output
        results[count] = results_of(folder, count)
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "name"), [(2, name) for name in ALIKE + ALIKE_ON_TWO] + [(3, name) for name in ALIKE]
)
def test_every_worker_ends_as_one_process_does(runs, alone, count, name):
    for results in runs[count]:
        assert_same(results[name], alone[name])


@pytest.mark.slow
def test_the_run_that_is_compared_stops_early_and_goes_back(alone):
    assert 0 < alone["everything"]["best"] < alone["everything"]["stopped"]
    assert alone["everything"]["stopped"] > 2  # After the last worker of the relay.
    assert min(alone["everything"]["history"]["norm"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_clipped_workers_reach_the_weights_of_a_plain_loop(runs, count):
    (x, y, _), net = data(13), sharded.Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for rows, labels in zip(x.split(6), y.split(6), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(net(rows), labels).backward()
        assert nn.utils.clip_grad_norm_(net.parameters(), 0.05) > 0.05
        optimizer.step()
    expected = [tensor.numpy() for tensor in net.state_dict().values()]
    assert_same(runs[count][-1]["clipping"][-1]["weights"], expected)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_bfloat16_moves_the_weights_as_in_one_process(runs, alone, count):
    def flat(weights):
        return np.concatenate([np.ravel(one) for one in weights])

    start, expected = flat(sharded.Net().state_dict().values()), flat(alone["bfloat16"]["weights"])
    error = np.linalg.norm(flat(runs[count][-1]["bfloat16"]["weights"]) - expected)
    assert 0 < error < 2**-6 * np.linalg.norm(expected - start)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_each_worker_holds_its_part_of_worker_0s_weights_and_of_adams_state(runs, count):
    for results in runs[count]:
        assert results["held"]["numbers"] == 3 * (5 * 6 + 7 * 6) // count
        assert_same(results["held"]["start"], runs[count][0]["held"]["drawn"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2/last.h5", "3/last.h5", "3/best.h5", "by_hand.2.h5"])
def test_their_file_is_that_of_an_unsharded_model(runs, folder, name):
    paths = folder / name, folder / name.replace("2", "1").replace("3", "1")
    theirs, ours = (kt.Model.load(path, "cpu") for path in paths)
    for part, expected in zip(theirs.module.modules(), ours.module.modules(), strict=True):
        assert (type(part), vars(part).keys()) == (type(expected), vars(expected).keys())
    assert theirs.module.layers[6].weight is theirs.module.layers[4].weight
    assert Decoder(paths[0]).get("signature") == Decoder(paths[1]).get("signature")
    for model in (theirs, ours):
        model.fit(*data()[:2], batch_size=6, verbose=0, shuffle=False)
    assert_same(theirs.get_weights(), ours.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["h5", "pt", "safetensors"])
def test_their_weights_load_in_one_process(runs, alone, folder, suffix):
    model = kt.Model(sharded.Net(), "cpu")
    model.load_weights(folder / "3" / f"weights.{suffix}")
    assert_same(model.get_weights(), alone["files"]["loaded"])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", ["cpu", "cpu"]], ids=["alone", "a list of devices"])
def test_a_backup_that_went_from_one_to_two_to_three_workers_ends_unchanged(
    runs, alone, folder, tmp_path, device
):
    backup = shutil.copytree(folder / "relay", tmp_path / "backup")
    place = Decoder(backup / "kerastorch-backup.h5").get("run")
    assert (place["epoch"], place["batches_done"], len(place["workers"])) == (2, 2, 3)
    assert_same(sharded.backed_up(backup, device=device), alone["everything"])


@pytest.mark.slow
def test_after_an_error_the_caller_gets_the_workers_slices_joined():
    results = []
    for device in ("cpu", ["cpu"] * 3):
        model = kt.Model(sharded.Net(), device, shard=True)
        model.compile("adam", "cross_entropy", regularizers={"head": "l2"})
        model.train_on_batch(*data()[:2])  # The workers get an optimizer that has state.
        stopping = kt.callbacks.EarlyStopping("loss", restore_best_weights=True)
        with pytest.raises(InterruptedError):
            model.fit(*data()[:2], 5, 3, 0, [stopping, sharded.Stops(1)])
        best = stopping.state_dict()["_best_weights"]
        results.append([model.module.state_dict(), model.optimizer.state_dict()["state"], best])
    assert_same(*results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "fix"),
    [
        ("float16", "precision='mixed_bfloat16'"),
        ("LBFGS", "another optimizer"),
        ("Muon", "another optimizer"),
        ("jit_compile", "Leave that out"),
        ("lazy", "Call the module on one sample"),
        ("meta", "Apply fully_shard yourself"),
        ("sparse", "sparse=False"),
        ("max_norm", "max_norm=None"),
        ("twice", "Leave shard= out"),
        ("export", "Model.load"),
        ("copy", "model.save(path)"),
        ("not on all workers", "Make the call on every worker"),
        ("fewer blocks", "Name classes that always run"),
        ("other blocks, late", "Name classes that always run"),
        ("outside its block", "Call the block itself"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_the_fix(runs, case, fix):
    for results in runs[2]:
        assert fix in results["refusals"][case]


def test_a_list_of_devices_refuses_before_it_starts_any_worker(monkeypatch):
    monkeypatch.delattr("kerastorch._devices.launch.run_workers")
    model = kt.Model(sharded.Net(), ["cpu", "cpu"], shard=True)
    model.compile("lbfgs", "cross_entropy")
    with pytest.raises(ValueError, match="sharded model cannot train with LBFGS"):
        model.fit(*data()[:2])


def test_a_wrong_argument_is_an_error_in_one_process_too():
    with pytest.raises(TypeError, match="classes of the module's blocks"):
        kt.Model(sharded.Net(), shard=["Block"])
    with pytest.raises(ValueError, match="names Conv2d.*some of: Block, Linear"):
        kt.Model(sharded.Net(), shard=[nn.Conv2d])


def test_the_blocks_are_the_items_of_lists_unless_tied_or_stacks_themselves():
    def names(module):
        known = {part: name for name, part in module.named_modules()}
        return sorted(known[block] for block in blocks_of(module, True))

    assert names(sharded.Net()) == ["", "layers.0", "layers.2", "layers.3"]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2)
    assert names(nn.Sequential(nn.Embedding(5, 4), encoder)) == [
        "",
        "0",
        "1.layers.0",
        "1.layers.1",
    ]


def test_an_output_keeps_its_classes_when_its_views_are_copied():
    class Outputs(OrderedDict):
        pass

    view = (torch.ones(4, requires_grad=True) * 2).view(2, 2)
    copied = units._without_views(None, (), given := Outputs(logits=view, states=(view, None)))
    assert type(copied) is Outputs
    assert given["logits"] is view
    assert copied["logits"]._base is copied["states"][0]._base is copied["states"][1] is None
    torch.testing.assert_close(copied, given)
