"""Files that are damaged, foreign, or written to make the loader misbehave."""

import contextlib
import json
import pickle
import struct
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from kerastorch import LoadError, Model

X, Y = torch.linspace(-1, 1, 24).reshape(8, 3), torch.arange(8) % 2


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A fitted model, and the bytes of its file."""
    layers = [nn.Linear(3, 24), nn.BatchNorm1d(24), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 2)]
    model = Model(nn.Sequential(*layers))
    model.compile("adam", nn.CrossEntropyLoss(), ["accuracy"])
    model.fit(X, Y, verbose=0)
    path = tmp_path_factory.mktemp("original") / "model.h5"
    model.save(path)
    return model, path.read_bytes()


@pytest.fixture
def path(original, tmp_path):
    (tmp_path / "model.h5").write_bytes(original[1])
    return tmp_path / "model.h5"


def replace_manifest(path, text):
    with h5py.File(path, "r+") as file:
        del file["manifest"]
        file["manifest"] = np.bytes_(text)
        file["checksums"][0] = zlib.crc32(text)


@contextlib.contextmanager
def edited(path):
    """Yield the manifest, and write it back with a valid checksum."""
    with h5py.File(path) as file:
        manifest = json.loads(file["manifest"][()])
    yield manifest
    replace_manifest(path, json.dumps(manifest).encode())


def entry(manifest, class_name):
    return next(node for node in manifest["objects"] if node.get("object", "").endswith(class_name))


def append(manifest, node):
    manifest["objects"].append(node)
    return {"ref": len(manifest["objects"]) - 1}


def test_an_edit_with_a_valid_checksum_loads_so_the_refusals_below_are_of_the_content(path):
    with edited(path) as manifest:
        entry(manifest, "ReLU")["attributes"]["note"] = {"function": "torch:tanh"}
    assert Model.load(path).module[3].note is torch.tanh


def keras_h5(path):
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"] = "3.0.0"
        file.create_group("model_weights")


def keras_archive(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", "")


def newer(path):
    with h5py.File(path, "r+") as file:
        file.attrs["kerastorch_format"] = 4


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "is empty.*earlier file"),
        (lambda path: path.write_bytes(path.read_bytes()[:5]), "is truncated.*again"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated.*again"),
        (lambda path: path.write_bytes(path.read_bytes()[:3000]), "is truncated.*again"),
        (lambda path: path.write_text("<html>Not found</html>"), "not a kerastorch file"),
        (lambda path: path.write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda path: h5py.File(path, "w").close(), "not a kerastorch file"),
        (keras_h5, "saved by Keras.*keras.models.load_model"),
        (keras_archive, "saved by Keras.*keras.models.load_model"),
        (lambda path: torch.save(nn.Linear(1, 1), path), "pickle.*load_weights.*weights_only"),
        (lambda path: path.write_bytes(pickle.dumps(nn.Linear(1, 1))), "is a pickle"),
        (lambda path: Model(nn.Linear(1, 1)).save_weights(path), "only weights.*load_weights"),
        (newer, "format version 4.*Upgrade kerastorch"),
    ],
)
def test_a_file_of_the_wrong_kind_is_named_with_the_way_forward(path, write, message):
    write(path)
    with pytest.raises(LoadError, match=message):
        Model.load(path)


RAN = []


def user_function(*args):
    RAN.append(args)


class NotAModule:
    def __new__(cls, *args):
        RAN.append(cls)


class Watched(nn.ReLU):
    def __new__(cls):
        RAN.append("__new__")

    def __init__(self):
        RAN.append("__init__")

    def __setstate__(self, state):
        RAN.append("__setstate__")


@pytest.mark.parametrize(
    "node",
    [
        {"function": "os:system"},
        {"function": "posix:system"},
        {"function": "builtins:eval"},
        {"function": "torch:load"},
        {"function": "torch.nn.functional:torch.load"},
        {"function": "torch.nn:Module.load_state_dict"},
        {"function": f"{__name__}:user_function"},
        {"class": "os:system"},
        {"class": "subprocess:Popen"},
        {"class": "torch.fx.graph_module:GraphModule"},
        {"class": "torch.jit._script:RecursiveScriptModule"},
        {"partial": [{"function": "os:system"}, {"tuple": ["true"]}, None]},
        {"object": "subprocess:Popen", "attributes": {}},
        {"object": f"{__name__}:NotAModule", "attributes": {}},
        {"enum": f"{__name__}:NotAModule", "member": "a"},
        {"named_tuple": f"{__name__}:NotAModule", "items": []},
        {"defaultdict": [], "factory": "eval"},
        {"torch": "load"},
        {"scalar": "O", "value": "00" * 8},
    ],
    ids=str,
)
def test_a_callable_outside_the_allowed_set_is_refused(path, node):
    with edited(path) as manifest:
        entry(manifest, "ReLU")["attributes"]["extra"] = append(manifest, node)
    with pytest.raises(LoadError):
        Model.load(path)
    assert RAN == []


def test_os_system_as_the_loss_is_refused_and_not_taken_for_a_missing_loss(path):
    with edited(path) as manifest:
        loss = entry(manifest, "CrossEntropyLoss")
        loss.clear()
        loss["function"] = "os:system"
    with pytest.raises(LoadError, match="os.system, which is outside the set"):
        Model.load(path)


@pytest.mark.parametrize("argument", ["optimizer", "scheduler"])
def test_a_file_cannot_have_compile_call_a_class(path, argument):
    with edited(path) as manifest:
        parts = [{"class": f"{__name__}:Watched"}, {"tuple": []}, append(manifest, {"dict": []})]
        manifest["sections"][argument] = append(manifest, {"partial": parts})
    with pytest.raises(LoadError, match=f"as its {argument}, which is none"):
        Model.load(path)
    assert RAN == []


def test_no_constructor_of_a_named_class_runs(path):
    with edited(path) as manifest:
        entry(manifest, "ReLU")["object"] = f"{__name__}:Watched"
    assert type(Model.load(path).module[3]) is Watched
    assert RAN == []


@pytest.mark.parametrize(
    "name", ["forward", "train", "__class__", "_compiled_call_impl", "_forward_pre_hooks"]
)
def test_a_file_cannot_replace_a_method_or_add_a_hook(path, name):
    with edited(path) as manifest:
        hooks = append(manifest, {"list": [{"function": "torch:tanh"}]})
        entry(manifest, "ReLU")["attributes"][name] = hooks
    with pytest.raises(LoadError, match="replaces|hook"):
        Model.load(path)


@pytest.mark.parametrize("module", ["planted", "torch.utils.model_dump.__main__"])
def test_a_file_cannot_cause_an_import_outside_the_list(path, monkeypatch, module):
    (path.parent / "planted.py").write_text("from torch.nn import ReLU")
    monkeypatch.syspath_prepend(path.parent)
    with edited(path) as manifest:
        entry(manifest, "ReLU")["object"] = f"{module}:ReLU"
    before = set(sys.modules)
    with pytest.raises(LoadError, match="not imported"):
        Model.load(path)
    assert set(sys.modules) == before


@pytest.mark.parametrize("name", ["weights/0.bias", "weights", "manifest"])
def test_an_external_link_is_not_followed(path, name):
    other = path.with_name("other.h5")
    other.write_bytes(path.read_bytes())
    with h5py.File(path, "r+") as file:
        del file[name]
        file[name] = h5py.ExternalLink(other, name)
    with pytest.raises(LoadError, match="external or soft link"):
        Model.load(path)


@pytest.mark.parametrize("kind", ["external", "virtual", "compressed"])
def test_storage_outside_the_file_or_behind_a_filter_is_not_read(path, kind):
    name, other = "weights/0.bias", path.with_name("other")
    with h5py.File(path, "r+") as file:
        values = file.pop(name)[()]
        if kind == "virtual":
            layout = h5py.VirtualLayout(values.shape, values.dtype)
            layout[:] = h5py.VirtualSource(other, name, values.shape)
            file.create_virtual_dataset(name, layout)
        else:
            options = {"external": other} if kind == "external" else {"compression": "gzip"}
            file.create_dataset(name, data=values, **options)
    with pytest.raises(LoadError, match="external, virtual or compressed storage"):
        Model.load(path)


def test_a_tensor_far_larger_than_the_file_is_refused_before_it_is_allocated(path):
    with h5py.File(path, "r+") as file:
        del file["weights/0.bias"]
        file.create_dataset("weights/0.bias", (2**45,), "f4")
    with edited(path) as manifest:
        manifest["tensors"]["weights/0.bias"]["shape"] = [2**45]
    with pytest.raises(LoadError, match=r"declares \d{15} bytes"):
        Model.load(path)


@pytest.mark.parametrize(
    "layout", [{"strides": [2**40]}, {"strides": [1], "view_of": "weights/4.bias", "offset": 0}]
)
def test_strides_that_reach_outside_a_tensor_are_refused(path, layout):
    with edited(path) as manifest:
        manifest["tensors"]["weights/0.bias"].update(layout)
    with pytest.raises(LoadError, match="damaged"):
        Model.load(path)


def test_nesting_past_the_limit_is_refused(path):
    with edited(path) as manifest:
        node = None
        for _ in range(5000):
            node = append(manifest, {"list": [node]})
        entry(manifest, "ReLU")["attributes"]["extra"] = node
    with pytest.raises(LoadError, match="more than 128 deep"):
        Model.load(path)
    replace_manifest(path, b"[" * 1_000_000)
    with pytest.raises(LoadError, match="too deeply"):
        Model.load(path)


def test_modules_shared_so_often_that_no_walk_would_end_are_refused(path):
    with edited(path) as manifest:
        node = None
        for _ in range(50):
            children = append(manifest, {"dict": [["a", node], ["b", node]]})
            module = {"object": "torch.nn:Sequential", "attributes": {"_modules": children}}
            node = append(manifest, module)
        manifest["sections"]["module"] = node
    with pytest.raises(LoadError, match="more than 1000000 modules"):
        Model.load(path)


def test_a_variable_length_version_is_refused_unread(path):
    with h5py.File(path, "r+") as file:
        file.attrs["kerastorch_format"] = "1"
    with pytest.raises(LoadError, match="version is not a number"):
        Model.load(path)


def test_one_changed_bit_of_a_weight_is_caught(path, original):
    weight = struct.pack("<f", original[0].module[2].weight[5, 5].item())
    path.write_bytes(original[1].replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    with pytest.raises(LoadError, match="checksum of weights/2.weight"):
        Model.load(path)


@pytest.mark.sweep
@settings(max_examples=300)
@given(random=st.randoms(use_true_random=True), length=st.sampled_from([1, 1, 4, 64]))
def test_a_corrupted_file_loads_identically_or_raises(original, tmp_path_factory, random, length):
    model, data = original[0], bytearray(original[1])
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(data) - length)
        data[start : start + length] = random.choice([random.randbytes(length), bytes(length)])
    path = tmp_path_factory.getbasetemp() / "corrupted.h5"
    path.write_bytes(data)
    try:
        loaded = Model.load(path)
    except LoadError:
        return
    same = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(loaded.module.state_dict(), model.module.state_dict(), **same)
    states = [each.optimizer.state_dict()["state"] for each in (loaded, model)]
    torch.testing.assert_close(*states, **same)
    assert loaded.evaluate(X, Y, verbose=0) == model.evaluate(X, Y, verbose=0)
    assert loaded.history.history == model.history.history
