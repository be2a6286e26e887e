import copy
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

from kerastorch import LoadError, Model

FORMATS = ["w.h5", "w.safetensors", "w.pt", "w.pth"]


def save_weights(module, path):
    Model(module, "cpu").save_weights(path)


def load_weights(module, path, strict=True):
    return Model(module, "cpu").load_weights(path, strict)


def network(classes=2):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, classes))
    net(torch.randn(4, 3))
    return net


def tied():
    net = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    net[1].weight = net[0].weight
    return net


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [network, tied, lambda: network().bfloat16()])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_round_trips_and_is_known_by_its_content(tmp_path, name, make):
    saved, fresh = make(), make()
    save_weights(saved, tmp_path / name)
    assert load_weights(fresh, (tmp_path / name).rename(tmp_path / "renamed.bin")) == []
    assert_same(fresh, saved)


def test_the_files_open_with_their_own_libraries(tmp_path):
    net = tied()
    for name, read in [("w.pt", torch.load), ("w.safetensors", safetensors.torch.load_file)]:
        save_weights(net, tmp_path / name)
        torch.testing.assert_close(dict(read(tmp_path / name)), dict(net.state_dict()))


def test_an_unknown_extension_lists_the_formats(tmp_path):
    with pytest.raises(ValueError, match=r"\.h5.*\.safetensors.*\.pt"):
        save_weights(network(), tmp_path / "weights")


def test_safetensors_missing_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        save_weights(network(), tmp_path / "w.safetensors")


@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_a_checkpoint_gives_its_weights_and_says_what_was_left(tmp_path, key):
    saved, fresh = network(), network()
    optimizer = torch.optim.Adam(saved.parameters()).state_dict()
    torch.save({"epoch": 3, key: saved.state_dict(), "optimizer": optimizer}, tmp_path / "c.pt")
    with pytest.warns(UserWarning, match="left epoch, optimizer"):
        load_weights(fresh, tmp_path / "c.pt")
    assert_same(fresh, saved)


class HasOwnModule(nn.Module):
    """With a wrapper's prefix, this class's `weight` has the name of its child's."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = nn.Linear(2, 2)


def compiled(module):
    return torch.compile(module, backend="eager")


def with_child_wrapped(wrap):
    def change(net):
        net.module = wrap(net.module)
        return net

    return change


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        compiled,
        nn.DataParallel,
        lambda net: compiled(nn.DataParallel(net)),
        with_child_wrapped(compiled),
        with_child_wrapped(nn.DataParallel),
    ],
)
@pytest.mark.filterwarnings("ignore:Model uses the module inside")
def test_weights_pass_between_wrapped_and_plain_modules(tmp_path, wrap):
    saved = HasOwnModule()
    wrapped = wrap(copy.deepcopy(saved)).cpu()
    torch.save(wrapped.state_dict(), tmp_path / "theirs.pt")
    save_weights(wrapped, tmp_path / "ours.pt")
    assert list(torch.load(tmp_path / "ours.pt")) == list(saved.state_dict())
    for name in ("theirs.pt", "ours.pt"):
        for target in (HasOwnModule(), wrap(HasOwnModule()).cpu()):
            load_weights(target, tmp_path / name)
            torch.testing.assert_close(list(target.parameters()), list(saved.parameters()))


def test_strict_false_warm_starts_a_new_head(tmp_path):
    saved, fresh = network(2), network(5).append(nn.Linear(5, 1, bias=False))
    head = fresh[2].weight.clone()
    save_weights(saved, tmp_path / "w.h5")
    skipped = load_weights(fresh, tmp_path / "w.h5", strict=False)
    assert sorted(skipped) == ["2.bias", "2.weight", "3.weight"]
    assert_same(fresh[:2], saved[:2])
    assert torch.equal(fresh[2].weight, head)


def test_a_load_that_fails_leaves_the_module_as_it_was(tmp_path):
    save_weights(network(2), tmp_path / "w.h5")
    fresh = network(5)
    before = copy.deepcopy(fresh)
    with pytest.raises(LoadError, match=r"2.weight is \(2, 3\) in the file but \(5, 3\).*strict="):
        load_weights(fresh, tmp_path / "w.h5")
    assert_same(fresh, before)


def test_a_file_of_which_nothing_fits_is_an_error_even_when_not_strict(tmp_path):
    save_weights(nn.ModuleDict({"other": network()}), tmp_path / "w.h5")
    with pytest.raises(LoadError, match="Not one entry fits"):
        load_weights(network(), tmp_path / "w.h5", strict=False)


def test_a_tied_weight_may_be_stored_once_but_not_with_two_values(tmp_path):
    saved, fresh = tied(), tied()
    safetensors.torch.save_model(saved, tmp_path / "once.safetensors")
    load_weights(fresh, tmp_path / "once.safetensors")
    assert_same(fresh, saved)
    save_weights(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)), tmp_path / "two.h5")
    with pytest.raises(LoadError, match="1.weight is tied to 0.weight"):
        load_weights(fresh, tmp_path / "two.h5")


def test_a_lazy_layer_takes_its_shape_from_the_file_and_cannot_be_saved_before(tmp_path):
    saved, lazy = nn.Linear(3, 2), nn.LazyLinear(2)
    with pytest.raises(ValueError, match="lazy"):
        save_weights(lazy, tmp_path / "w.h5")
    save_weights(saved, tmp_path / "w.h5")
    load_weights(lazy, tmp_path / "w.h5")
    assert_same(lazy, saved)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_is_kept(tmp_path):
    saved, fresh = Counting(1, 1), Counting(1, 1)
    saved.calls = 4
    save_weights(saved, tmp_path / "w.h5")
    load_weights(fresh, tmp_path / "w.h5")
    assert fresh.calls == 4


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_is_never_run(tmp_path):
    torch.save({"state_dict": TouchesAFile(tmp_path / "ran")}, tmp_path / "w.pt")
    with pytest.raises(LoadError, match="pickled objects.*weights_only=False"):
        load_weights(network(), tmp_path / "w.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", FORMATS)
def test_a_truncated_file_of_any_format_is_a_load_error(tmp_path, name):
    path = tmp_path / name
    save_weights(network(), path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(LoadError, match="truncated|damaged"):
        load_weights(network(), path)
