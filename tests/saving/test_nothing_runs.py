"""Opening a file calls nothing that the file names, and stops where it declares too much."""

import dataclasses
import functools
import zipfile

import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch import _saving
from kerastorch._saving import inert, objects
from tests.saving import fuzz
from tests.saving.test_refusals import append, edited, entry
from tests.support.plain import compiled, table

TRIPWIRE = f"{fuzz.__name__}:Tripwire"
WAYS = {
    "load_model": kt.load_model,
    "load": lambda path: kt.Model(network()).load(path),
    "load_weights": lambda path: kt.Model(network()).load_weights(path),
}


def network():
    return nn.Sequential(nn.Linear(4, 3), nn.ReLU())


@pytest.fixture
def path(tmp_path):
    model = compiled(network(), "adam", "cross_entropy")
    model.fit(*table(), verbose=0)
    model.save(tmp_path / "m.h5")
    fuzz.CALLS.clear()
    yield tmp_path / "m.h5"
    assert not fuzz.CALLS


def impostor(manifest):
    parts = [{"class": TRIPWIRE}, {"tuple": []}, append(manifest, {"dict": []})]
    methods = dict.fromkeys(("items", "keys", "get"), append(manifest, {"partial": parts}))
    return append(manifest, {"object": "types:SimpleNamespace", "attributes": methods})


def value_of(manifest, node, *keys):
    """Return the pair of key and value that the keys lead to, in nested dicts."""
    for key in keys:
        pairs = next(iter(manifest["objects"][node["ref"]].values()))
        pair = next(pair for pair in pairs if pair[0] == key)
        node = pair[1]
    return pair


@pytest.mark.parametrize(
    ("section", "way"),
    [
        ("weights", "load_weights"),
        ("weights", "load"),
        ("attributes", "load_model"),
        *((section, "load") for section in ("training", "compile", "variables", "signature")),
    ],
)
def test_an_object_cannot_pass_for_a_section(path, section, way):
    with edited(path) as manifest:
        manifest["sections"][section] = impostor(manifest)
    with pytest.raises(kt.LoadError):
        WAYS[way](path)


def test_an_object_cannot_pass_for_a_dict_that_is_deep_inside(path):
    with edited(path) as manifest:
        keys = ("updater", "optimizers", "optimizer", "state")
        value_of(manifest, manifest["sections"]["training"], *keys)[1] = impostor(manifest)
    with pytest.raises(kt.LoadError, match="would call its SimpleNamespace.items"):
        kt.load_model(path)


def test_a_score_is_read_as_plain_data(path):
    with edited(path) as manifest:
        manifest["sections"]["note"] = impostor(manifest)
    assert _saving.read_note(path) is None


@pytest.mark.parametrize("where", ["state", "param_groups"])
def test_torch_does_not_run_a_class_as_it_copies_an_optimizers_state(path, where):
    with edited(path) as manifest:
        keys = ("updater", "optimizers", "optimizer", where)
        held = manifest["objects"][
            value_of(manifest, manifest["sections"]["training"], *keys)[1]["ref"]
        ]
        first = held["dict"][0][1] if where == "state" else held["list"][0]
        tripwire = append(manifest, {"object": TRIPWIRE, "attributes": {}})
        manifest["objects"][first["ref"]]["dict"].append(["extra", tripwire])
    if where == "state":
        with pytest.raises(kt.LoadError, match="Tripwire in an optimizer's state"):
            kt.load_model(path)
    else:
        assert type(kt.load_model(path).optimizer.param_groups[0]["extra"]) is fuzz.Tripwire


def test_an_optimizer_gets_no_hook_from_a_file(path):
    with edited(path) as manifest:
        hooks = append(manifest, {"dict": [[0, {"class": TRIPWIRE}]]})
        entry(manifest, "Adam")["attributes"]["_optimizer_load_state_dict_pre_hooks"] = hooks
    with pytest.raises(kt.LoadError, match="replaces Adam._optimizer_load"):
        kt.load_model(path)


@dataclasses.dataclass(slots=True)
class Options:
    norm: type


class Attention(nn.Module):
    """Its attributes have the names of methods, and its LSTM computes a weight."""

    def __init__(self):
        super().__init__()
        self.keys, self.values, self.relu = nn.Linear(4, 4), nn.Linear(4, 4), torch.relu
        self.norm, self.options = functools.partial(nn.LayerNorm, eps=0.1), Options(nn.LayerNorm)
        self.cell = nn.utils.parametrizations.weight_norm(nn.LSTM(4, 3), "weight_hh_l0")

    def forward(self, x):
        return self.cell(self.relu(self.keys(x) * self.values(x)))[0]


def test_a_sound_models_callables_are_themselves_again_once_it_is_open(tmp_path):
    model, x = kt.Model(Attention()), table()[0]
    model.save(tmp_path / "m.h5")
    loaded = kt.load_model(tmp_path / "m.h5")
    torch.testing.assert_close(loaded.predict(x, verbose=0), model.predict(x, verbose=0))
    module = loaded.module
    assert (module.relu, module.norm.func, module.options.norm) == (torch.relu, *[nn.LayerNorm] * 2)


class Configured(nn.Linear):
    options = None

    def get_extra_state(self):
        return self.options

    def set_extra_state(self, state):
        self.options = state


def test_extra_state_that_is_an_object_is_left_to_load(tmp_path):
    saved, other = Configured(1, 1), kt.Model(Configured(1, 1))
    saved.options = Options(nn.LayerNorm)
    with pytest.warns(kt.exceptions.FileWarning, match=r"model.load\(path\)"):
        kt.Model(saved).save_weights(tmp_path / "w.h5")
    with pytest.raises(kt.LoadError, match=r"not plain data.*model.load\(path\)"):
        other.load_weights(tmp_path / "w.h5")
    assert other.load(tmp_path / "w.h5").module.options == saved.options


def doubling(manifest):
    node = 0
    for _ in range(60):
        node = append(manifest, {"list": [node, node]})
    return node


def expanded(manifest):
    base = value_of(manifest, manifest["sections"]["weights"], "0.bias")[1]
    return append(manifest, {"view": [base, {"Size": [2**40]}, {"tuple": [0]}, 0]})


@pytest.mark.parametrize("way", ["load", "load_weights"])
@pytest.mark.parametrize("make", [doubling, expanded, lambda _: {"range": [0, 2**70, 1]}])
def test_a_small_file_cannot_declare_a_huge_value(path, make, way):
    with edited(path) as manifest:
        value_of(manifest, manifest["sections"]["weights"], "0.weight")[1] = make(manifest)
    with pytest.raises(kt.LoadError, match="more than 10000000 values"):
        WAYS[way](path)


def test_a_large_value_may_be_shared_by_many_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("kerastorch._saving.limits.VALUES", 100_000)
    net, labels = nn.Sequential(*(nn.ReLU() for _ in range(300))), set(range(500))
    for layer in net:
        layer.labels = labels
    kt.Model(net).save(tmp_path / "m.h5")
    loaded = kt.load_model(tmp_path / "m.h5").module
    assert loaded[0].labels is loaded[-1].labels


def test_a_torch_file_that_unpacks_to_far_more_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "w.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w/data.pkl", bytes(10**6))
    with pytest.raises(kt.LoadError, match="declares 1000000 bytes"):
        WAYS["load_weights"](tmp_path / "w.pt")


@pytest.mark.slow
@pytest.mark.sweep
def test_each_fuzzed_file_loads_or_is_refused(tmp_path):
    outcomes = dict(fuzz.run(tmp_path, range(200)))
    assert {k: one for k, one in outcomes.items() if one not in ("loaded", "refused")} == {}
    assert set(outcomes.values()) == {"loaded", "refused"}


def test_a_weight_that_is_a_list_holding_itself_is_refused(tmp_path):
    loop = []
    loop.append(loop)
    torch.save({"weight": loop, "bias": torch.zeros(1)}, tmp_path / "weights.pt")
    with pytest.raises(kt.LoadError):
        kt.Model(torch.nn.Linear(1, 1)).load_weights(tmp_path / "weights.pt")


@pytest.mark.sweep
def test_the_fuzzer_notices_when_nothing_is_held_back(tmp_path, monkeypatch):
    monkeypatch.setattr(inert, "fill", objects.put_together)
    assert any("tripwire was called" in outcome for _, outcome in fuzz.run(tmp_path, range(2000)))
