"""What a write would replace, and the moment that it takes."""

import copy
import math
import pickle
import threading
import zipfile
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import kerastorch as kt
from kerastorch import _saving
from kerastorch._base import files
from kerastorch._model import _learner
from kerastorch._saving import tensors
from tests.engine.test_threads import COURTESY, DEADLOCK, fresh_model, modes, overlap, start
from tests.support.plain import assert_same_weights, compiled, table

NAMES = ["m.h5", "m.weights.h5", "m.pt", "m.safetensors"]


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


def save(model, path):
    (model.save if path.name == "m.h5" else model.save_weights)(path)


def spoil(model, key="0.weight", value=math.nan):
    model.module.state_dict()[key].view(-1)[0] = value
    return model


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("key", "value"), [("0.weight", math.nan), ("3.bias", -math.inf), ("1.running_var", math.inf)]
)
def test_finite_weights_are_not_replaced_by_others(tmp_path, name, key, value):
    model, path = kt.Model(network()), tmp_path / name
    save(model, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"{key} holds NaN or infinity.*another name"):
        save(spoil(model, key, value), path)
    assert [one.read_bytes() for one in tmp_path.iterdir()] == [before]
    assert not _saving.discard(path, model.module)
    assert _saving.non_finite(model.module) == {key}
    assert _saving.discard(path, network())
    assert not path.exists()


def test_a_diverged_model_may_be_kept_where_nothing_is_lost(tmp_path):
    model, path = spoil(kt.Model(network())), tmp_path / "m.h5"
    path.touch()
    model.save(path)
    spoil(model, "3.weight").save(path)
    assert kt.load_model(path).module[3].weight.isnan().any()


def test_an_export_is_guarded_too(tmp_path):
    model, x = kt.Model(nn.Sequential(nn.Linear(4, 3))), table()[0]
    model.export(tmp_path / "m.pt2", x)
    with pytest.raises(ValueError, match="holds NaN"):
        spoil(model).export(tmp_path / "m.pt2", x)


def test_another_networks_file_is_guarded_too(tmp_path):
    kt.Model(nn.Linear(1, 1)).save(tmp_path / "m.h5")
    with pytest.raises(ValueError, match="holds NaN"):
        spoil(kt.Model(network())).save(tmp_path / "m.h5")


@pytest.mark.parametrize("name", NAMES)
def test_masks_and_large_values_are_no_divergence(tmp_path, name):
    path, net = tmp_path / name, network()
    net.register_buffer("mask", torch.zeros(2, 2))
    save(kt.Model(net), path)
    net.mask[0, 1] = -math.inf
    net.transitions = nn.Parameter(torch.tensor([0, -math.inf]))  # As a CRF forbids some.
    net.register_buffer("unset", torch.tensor(math.nan))
    net.large = nn.Parameter(torch.full((9,), 6e4, dtype=torch.float16))  # Their sum overflows.
    model = kt.Model(net)
    save(model, path)
    save(model, path)
    with pytest.raises(ValueError, match="0.weight holds"):
        save(spoil(model), path)


@pytest.mark.parametrize("name", NAMES[1:])
def test_every_format_records_a_note(tmp_path, name):
    model, note = kt.Model(network()), {"best": -math.inf, "owner": ["a", None], "step": 3}
    path = tmp_path / name
    assert _saving.read_note(path) is None
    _saving.save_weights(_learner(model), path, note)
    assert _saving.read_note(path) == note
    assert model.load_weights(path) == []
    if name == "m.pt":
        network().load_state_dict(torch.load(path))
    path.write_bytes(path.read_bytes()[:-30])
    assert _saving.read_note(path) is None


def test_a_file_that_was_set_aside_gives_way_only_to_a_better_one(memory_url):
    learner, folder = _learner(kt.Model(network())), files.as_path(memory_url)
    for loss in (3, 2, 5, 4):
        _saving.save_weights(learner, folder / "best.weights.h5", loss)
        _saving.set_aside(folder / "best.weights.h5", lambda new, old: new < old)
    assert {path.name: _saving.read_note(path) for path in files.list_folder(folder)} == {
        "best.weights.h5": 4,
        "best.previous.weights.h5": 2,
        "best.previous.2.weights.h5": 5,
        "best.previous.3.weights.h5": 4,
    }


CHANGES = {
    "fit": lambda model: model.fit(*table(), verbose=0),
    "train_on_batch": lambda model: model.train_on_batch(*table()),
    "set_weights": lambda model: model.set_weights([one + 1 for one in model.get_weights()]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_save_that_a_change_overtakes_holds_the_model_from_before(tmp_path, monkeypatch, change):
    model, to_bytes, changes = fresh_model(), tensors.to_bytes, []
    change(model)  # So that no import holds the thread up.
    before, done = copy.deepcopy(model.module), threading.Event()

    def overtaken(tensor):
        if not changes:
            changes.append(start(lambda: (change(model), done.set())))
            done.wait(COURTESY)
        return to_bytes(tensor)

    monkeypatch.setattr(tensors, "to_bytes", overtaken)
    model.save(tmp_path / "m.h5")
    changes[0].result(DEADLOCK)
    assert_same_weights(kt.load_model(tmp_path / "m.h5").module, before, rtol=0, atol=0)


def test_a_save_while_a_thread_predicts_records_the_users_modes(tmp_path):
    model, path = fresh_model(), tmp_path / "m.h5"
    model.module[2].eval()
    model.save(path)
    overlap(partial(model.predict, table()[0], verbose=0), partial(model.save, path))
    assert modes(kt.load_model(path).module) == modes(model.module)
    assert model.module.training


@pytest.mark.parametrize("hook", ["on_predict_batch_end", "on_predict_end", "on_test_batch_begin"])
def test_a_callback_may_wait_for_another_threads_save(tmp_path, hook):
    model, path, (x, y), seen = fresh_model(), tmp_path / "m.h5", table(), []
    model.module[2].eval()

    def wait(*_):
        start(partial(model.save, path)).result(DEADLOCK)
        seen.extend(part.training for part in model.module.modules())

    call = partial(model.evaluate, x, y) if "test" in hook else partial(model.predict, x)
    call(callbacks=[kt.callbacks.LambdaCallback(**{hook: wait})], verbose=0)
    assert set(seen) == {False}
    loaded = kt.load_model(path).module
    assert modes(loaded) == modes(model.module)
    assert_same_weights(loaded, model.module, rtol=0, atol=0)


def through_a_file(model, base, folder):
    model.save(folder / "m.h5")
    return kt.load_model(folder / "m.h5")


def into_a_model(model, base, folder):
    model.save(folder / "m.h5")
    return kt.Model(copy.deepcopy(base)).load(folder / "m.h5")


def as_a_part(model, base, folder):
    model.save_weights(folder / "a.pt", trainable_only=True)
    other = compiled(copy.deepcopy(base), "sgd", "cross_entropy", learning_rate=0.1)
    other.load_weights(folder / "a.pt")
    return other


def pickled(model, *_):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "carry", [lambda m, *_: m, through_a_file, into_a_model, as_a_part, pickled]
)
def test_trainable_only_holds_what_an_earlier_stage_trained(tmp_path, carry):
    base = network().append(nn.Linear(3, 3))
    model = compiled(copy.deepcopy(base), "sgd", "cross_entropy", learning_rate=0.1)
    model.freeze("0", "4")
    model.fit(*table(), verbose=0)
    model = carry(model, base, tmp_path)
    model.freeze()
    model.unfreeze("4")
    model.train_on_batch(*table())
    model.save_weights(tmp_path / "part.pt", trainable_only=True)

    assert {key[0] for key in torch.load(tmp_path / "part.pt")} == {"1", "3", "4"}
    kt.Model(base).load_weights(tmp_path / "part.pt")
    assert_same_weights(base, model.module, rtol=0, atol=0)


def test_trainable_only_holds_a_layer_that_a_callback_thawed_for_one_epoch(tmp_path):
    net = network()
    model = compiled(net, "sgd", "cross_entropy", learning_rate=0.1)
    net[0].requires_grad_(False)
    thaw = kt.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: net[0].requires_grad_(n == 1))
    model.fit(*table(), epochs=3, verbose=0, callbacks=[thaw])
    model.save_weights(tmp_path / "part.pt", trainable_only=True)
    assert "0.weight" in torch.load(tmp_path / "part.pt")


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_a_flipped_bit_never_loads_as_other_weights(tmp_path, name):
    saved, other, path = kt.Model(nn.Linear(3, 2)), kt.Model(nn.Linear(3, 2)), tmp_path / name
    saved.save_weights(path)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        try:
            other.load_weights(path)
        except kt.LoadError:
            refused += 1
        else:
            assert_same_weights(other.module, saved.module, rtol=0, atol=0)
    assert refused > 32


def test_files_that_other_tools_rewrote_or_gave_no_checksums_load(tmp_path):
    model = kt.Model(network())
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(model.module.state_dict(), tmp_path / "bare.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(model.module.state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    model.save_weights(tmp_path / "m.pt")
    with (
        zipfile.ZipFile(tmp_path / "m.pt") as stored,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    model.save_weights(tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        halves = {key: file.get_tensor(key).half() for key in file.keys()}  # noqa: SIM118
        safetensors.torch.save_file(halves, tmp_path / "half.safetensors", file.metadata())
    for name in ("bare.pt", "old.pt", "packed.pt", "half.safetensors"):
        assert model.load_weights(tmp_path / name) == []
