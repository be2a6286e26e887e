import argparse
import collections
import dataclasses
import enum
import functools
import random
import types
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler

from kerastorch._saving import LoadError, generators
from kerastorch._saving.decode import Decoder
from kerastorch._saving.encode import Encoder
from kerastorch._saving.tensors import DTYPES


@pytest.fixture
def through_a_file(tmp_path):
    def copy(value, custom_objects=None):
        encoder = Encoder()
        assert encoder.add("value", value) == []
        encoder.write(tmp_path / "value.h5")
        return Decoder(tmp_path / "value.h5", custom_objects).get("value")

    return copy


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    width: int
    colour: Colour


Pair = collections.namedtuple("Pair", "left right")


class PlainConfig:
    def __init__(self, width):
        self.width = width


def double(x):
    return 2 * x


VALUES = [
    *(None, True, 2**80, -0.0, float("inf"), float("nan"), 1 - 2j, "名前\0\ud800", b"\0\xff"),
    *((1, [2, {3}]), frozenset({1}), slice(None, 3), range(1, 9, 2), Path("a/b"), {1: 2, (3,): 4}),
    *(torch.Size([2]), torch.bfloat16, torch.channels_last, torch.device("cpu")),
    *(np.float32(0.1), np.float64("nan"), np.bool_(True), np.str_("a"), np.str_(""), np.array(3)),
    *(np.arange(6).reshape(2, 3).T, np.array(["cat", "é"]), np.zeros((0, 2))),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], maxlen=3),
    *(Colour.RED, Settings(3, Colour.RED), Pair(1, 2)),
    *(argparse.Namespace(a=1), types.SimpleNamespace(a=1)),
    *(nn.BatchNorm2d, F.relu, F.gelu, torch.tanh, functools.partial(nn.LayerNorm, eps=1e-6)),
]


def test_plain_values_come_back_equal_and_of_the_same_type(through_a_file):
    for value, loaded in zip(VALUES, through_a_file(VALUES), strict=True):
        assert (type(loaded), repr(loaded)) == (type(value), repr(value))


def test_every_dtype_comes_back_bit_for_bit(through_a_file):
    bits = torch.randint(0, 2, (3, 16), dtype=torch.uint8)
    halves = [name for name in DTYPES if name in ("complex32", "bcomplex32")]  # Torch warns.
    tensors = {name: bits.clone().view(DTYPES[name]) for name in DTYPES if name not in halves}
    assert "bfloat16" in tensors
    for name, loaded in through_a_file(tensors).items():
        assert loaded.dtype == DTYPES[name]
        assert torch.equal(loaded.view(torch.uint8), bits)


def test_awkward_tensors_keep_their_values(through_a_file):
    tensors = [
        torch.tensor(3.0),
        torch.zeros(0, 4),
        torch.randn(4, 6)[::2, 1::3],
        torch.randn(1, 3).expand(4, 3),
        torch.randn(2, dtype=torch.complex64).conj(),
        torch.eye(3).to_sparse(),
    ]
    torch.testing.assert_close(through_a_file(tensors), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4, 3, 2, 2), (4, 3, 1, 1)])
def test_memory_layout_is_kept(through_a_file, shape):
    tensor = torch.randn(shape).to(memory_format=torch.channels_last)
    torch.testing.assert_close(through_a_file(tensor), tensor, rtol=0, atol=0, check_stride=True)


@pytest.mark.filterwarnings("ignore:Sparse .* beta")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
def test_compressed_sparse_tensors_keep_their_layout(through_a_file, layout):
    tensor = torch.randn(3, 4).relu().to_sparse(layout=layout)
    torch.testing.assert_close(through_a_file(tensor), tensor, rtol=0, atol=0)


def test_parameters_that_share_memory_still_do(through_a_file):
    whole = nn.Parameter(torch.randn(4, 3))
    row, transposed, whole = through_a_file(
        [nn.Parameter(whole.data[2]), nn.Parameter(whole.data.t()), whole]
    )
    whole.data[2, 1] = 7
    assert row[1] == transposed[1, 2] == 7


def test_shared_and_circular_references_are_kept(through_a_file):
    shared = [1]
    shared.append(shared)
    first, second = through_a_file((shared, shared))
    assert first is second is first[1]


def test_a_generator_goes_on_where_it_was(through_a_file):
    generator = torch.Generator().manual_seed(3)
    torch.rand(2, generator=generator)
    loaded = through_a_file(generator)
    assert torch.rand(1, generator=loaded) == torch.rand(1, generator=generator)


def test_h5py_shows_tensors_under_their_state_dict_names(tmp_path):
    net = nn.ModuleDict({"a/b": nn.Linear(2, 3), "tied": nn.Linear(2, 3)})
    net.tied.weight = net["a/b"].weight
    net.tied.bias.data = net.tied.bias.data.bfloat16()
    encoder = Encoder()
    encoder.add_weights(net.state_dict(keep_vars=True))
    encoder.write(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5") as file:
        assert set(file["weights"]) == {"a%2Fb.weight", "a%2Fb.bias", "tied.weight", "tied.bias"}
        assert file["weights/tied.weight"][()].tolist() == net.tied.weight.tolist()
        assert file["weights/tied.bias"].astype("f4")[()].tolist() == net.tied.bias.tolist()


def old_weight_norm(layer):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(layer)


def pruned_twice(layer):
    return prune.l1_unstructured(prune.random_unstructured(layer, "weight", 2), "weight", 2)


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.spectral_norm,
        old_weight_norm,
        pruned_twice,
        lambda layer: parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0"),
    ],
)
def test_reparametrized_layers_train_on_as_the_original(through_a_file, change):
    original = change(nn.Linear(4, 4))
    loaded = through_a_file(original)
    x = torch.randn(5, 4)
    for layer in (original, loaded):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(x)[0].square().sum().backward()
            optimizer.step()
    assert parametrize.is_parametrized(loaded) == parametrize.is_parametrized(original)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


SCHEDULERS = [
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range", gamma=0.9),
    lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [3]
    ),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.05),
]


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("make_scheduler", SCHEDULERS)
def test_an_optimizer_and_scheduler_go_on_as_the_originals(
    through_a_file, make_scheduler, steps_before
):
    def train(net, optimizer, scheduler, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            net(torch.ones(2)).square().sum().backward()
            optimizer.step()
            scheduler.step()
        return net.state_dict()

    net = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
    parts = net, optimizer, make_scheduler(optimizer)
    train(*parts, steps_before)
    loaded = through_a_file(parts)
    torch.testing.assert_close(train(*loaded, 4), train(*parts, 4), rtol=0, atol=0)


def test_a_torchmetrics_object_still_computes(through_a_file):
    metric = through_a_file(torchmetrics.Accuracy("multiclass", num_classes=3))
    metric.update(torch.tensor([0, 1, 2, 2]), torch.tensor([0, 1, 2, 0]))
    assert metric.compute() == 0.75


@pytest.mark.parametrize("value", [double, PlainConfig(3)])
def test_functions_and_plain_classes_need_custom_objects(through_a_file, value):
    with pytest.raises(LoadError, match="custom_objects={'(double|PlainConfig)'"):
        through_a_file(value)
    assert vars(through_a_file(value, [double, PlainConfig])) == vars(value)


def test_a_users_class_does_not_stand_in_for_torchs_of_the_same_name(through_a_file):
    class Linear(nn.Module):
        pass

    loaded = through_a_file([Linear(), nn.Linear(1, 1)], {"Linear": Linear})
    assert [type(layer) for layer in loaded] == [Linear, nn.Linear]


def hooked(register):
    layer = nn.Linear(1, 1)
    register(layer)
    return layer


def closure(factor):
    def scale(x):
        return factor * x

    return scale


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: lambda x: x, "a lambda"),
        (lambda: hooked(lambda layer: layer.register_forward_hook(double)), "a hook"),
        (lambda: hooked(lambda layer: layer.register_forward_pre_hook(double)), "a hook"),
        (lambda: hooked(lambda layer: layer.weight.register_hook(double)), "a hook on a parameter"),
        (lambda: hooked(lambda layer: setattr(layer, "forward", F.relu)), "replaces a method"),
        (lambda: nn.Linear(1, 1).forward, "a bound method"),
        (lambda: torch.fx.symbolic_trace(nn.Linear(1, 1)), "torch.fx"),
        (lambda: [closure(1), closure(2)], "several different things"),
        (lambda: iter([]), "list_iterator"),
        (lambda: functools.reduce(lambda inner, _: [inner], range(500), []), "more than 128 deep"),
    ],
)
def test_what_is_not_data_is_reported_on_saving_and_refused_on_loading(tmp_path, make, problem):
    encoder = Encoder()
    (reported,) = encoder.add("value", make())
    assert problem in reported
    encoder.write(tmp_path / "value.h5")
    with pytest.raises(LoadError, match=problem):
        Decoder(tmp_path / "value.h5", {"scale": double}).get("value")


def test_numpys_and_pythons_generators_go_on_where_they_were(through_a_file):
    twister = np.random.Generator(np.random.MT19937(1))
    drawn = [np.random.default_rng(1), twister, np.random.RandomState(1), random.Random(1)]
    for generator in drawn:
        generator.random()
    assert [one.random() for one in through_a_file(drawn)] == [one.random() for one in drawn]


@pytest.mark.parametrize("change", [{"bit_generator": "seed"}, {"state": {"pos": 10**6}}])
def test_a_generator_in_an_impossible_state_is_refused(through_a_file, monkeypatch, change):
    state = np.random.RandomState(1).get_state(legacy=False) | change
    monkeypatch.setattr(generators, "state_of", lambda _: state)
    with pytest.raises(LoadError, match="impossible state"):
        through_a_file(np.random.RandomState(1))
