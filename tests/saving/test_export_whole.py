"""An export holds the whole function, and is checked against the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from kerastorch import Model
from kerastorch.preprocessing import Labels, Lookup, Standardize, Text

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 3)) * [1, 50, 1000] + [0, 1e9, 0]
PRICES = 50_000 + 3 * X[:, 2]


def run(path, *inputs):
    if path.suffix == ".pt2":
        with path.open("rb") as file, torch.no_grad():
            return torch.export.load(file).module()(*map(torch.as_tensor, inputs)).numpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    names = [one.name for one in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))[0]


def trained(module, loss, x, y, **preprocessors):
    model = Model(module, **preprocessors)
    model.compile("adam", loss)
    model.fit(x, y, verbose=0)
    return model


def regressor():
    frame = pd.DataFrame(X, columns=[*"abc"])
    both = {"preprocessor": Standardize(), "target_preprocessor": Standardize()}
    return trained(nn.Linear(3, 1), "mse", frame, PRICES, **both), frame


@pytest.mark.parametrize("name", ["m.pt2", pytest.param("m.onnx", marks=pytest.mark.cpu_only)])
def test_a_regressor_goes_from_raw_numbers_to_the_targets_units(tmp_path, name):
    model, frame = regressor()
    model.export(tmp_path / name, frame[[*"cab"]][:3])
    weight, bias = model.get_weights()
    expected = ((X - X.mean(0)) / X.std(0) @ weight.T + bias) * PRICES.std() + PRICES.mean()
    for rows in (1, 24):
        assert_allclose(run(tmp_path / name, X[:rows]), expected[:rows], rtol=1e-5)


@pytest.mark.cpu_only
def test_the_bare_module_has_no_preprocessor(tmp_path):
    model, frame = regressor()
    model.export(tmp_path / "m.pt2", frame[:1], output="module")
    x = torch.randn(5, 3)
    assert_allclose(run(tmp_path / "m.pt2", x), model.module(x).detach())


class Shop(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.shops, self.words = nn.Embedding(5, outputs), nn.Embedding(9, outputs)

    def forward(self, shop, review):
        return self.shops(shop) + self.words(review).sum(1)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("outputs", "loss", "name"),
    [(2, "cross_entropy", "m.onnx"), (1, "binary_cross_entropy", "m.pt2")],
)
def test_a_classifier_looks_up_integers_and_takes_the_ids_of_text(tmp_path, outputs, loss, name):
    x = np.array([7, 2**40, -3, 7]), ["a dull film", "fun", "dull", "a film"]
    options = {"preprocessor": (Lookup(), Text()), "target_preprocessor": Labels()}
    model = trained(Shop(outputs), loss, x, ["no", "yes"] * 2, **options)
    model.export(tmp_path / name, x, output="probabilities")
    shops, reviews = np.array([2**40, 8, -3]), ["dull fun", "new", "a film"]
    found = run(tmp_path / name, shops, model.preprocessor[1](reviews))
    assert_allclose(found, model.predict_proba((shops, reviews), verbose=0), atol=1e-6)


class Distilled(Model):
    def predict_step(self, x):
        return 1000 * (self(x) + self.teacher(x))


@pytest.mark.cpu_only
def test_an_overridden_predict_step_is_in_it_with_the_layers_that_it_calls(tmp_path):
    model, x = Distilled(torch.compile(nn.Linear(3, 2), backend="eager")), torch.randn(5, 3)
    model.teacher = nn.Linear(3, 2)
    model.export(tmp_path / "m.pt2", x[:2])
    expected = 1000 * (model.module(x) + model.teacher(x)).detach()
    assert_allclose(run(tmp_path / "m.pt2", x), expected, atol=1e-3)


class GAN(Model):
    def predict_step(self, x):
        return self.module["generator"](x + torch.randn_like(x))


def players():
    return nn.ModuleDict({"generator": nn.Linear(3, 8), "critic": nn.Linear(8, 1)})


def test_a_model_that_samples_goes_on_sampling_and_the_export_draws_nothing(tmp_path):
    model, x = GAN(players()), torch.zeros(5, 3)
    before = torch.get_rng_state()
    model.export(tmp_path / "m.pt2", x[:2])
    assert torch.equal(before, torch.get_rng_state())
    assert run(tmp_path / "m.pt2", x).std(0).min() > 0


@pytest.mark.cpu_only
def test_a_part_takes_its_own_input(tmp_path):
    model, x = GAN(players(), preprocessor=Standardize().adapt(X)), torch.randn(5, 8)
    model.export(tmp_path / "m.pt2", x[:2], part="critic")
    assert_allclose(run(tmp_path / "m.pt2", x), model.module["critic"](x).detach())


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (Model, {}, r"no forward.*\['generator', 'critic'\] with part="),
        (GAN, {"output": "module"}, "with part="),
        (GAN, {"part": "generater"}, "Did you mean 'generator'"),
        (GAN, {"output": "proba"}, "probabilities"),
        (GAN, {"output": "probabilities", "part": "critic"}, "Leave out"),
    ],
)
def test_what_cannot_be_meant_is_refused_with_the_fix(tmp_path, cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls(players()).export(tmp_path / "m.pt2", torch.zeros(2, 3), **options)


@pytest.mark.cpu_only
def test_an_example_that_predict_step_cannot_take_is_pointed_to_part(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)shapes.*what predict takes.*part="):
        GAN(players()).export(tmp_path / "m.pt2", torch.zeros(2, 8))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def flattened(x):
    return x.view(len(x), -1)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (flattened, r"flattened \(test_export_whole.py:\d+\) calls len\(x\).*x.shape\[0\]"),
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's values"),
        (lambda x: torch.from_numpy(x.numpy()), "calls NumPy"),
        (lambda x: x + RANDOM.normal(), "program gives .* where the model gives"),
    ],
)
def test_a_program_that_would_differ_replaces_no_file(tmp_path, function, message):
    (path := tmp_path / "m.pt2").write_text("earlier")
    with pytest.raises(RuntimeError, match=message):
        Model(Calls(function)).export(path, torch.ones(3, 2, 2))
    assert [one.read_text() for one in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "function",
    [lambda x: x.mul_(2), lambda x: x.sum(1).squeeze(), lambda x: x.argmax(1), lambda x: x.log()],
)
def test_the_check_passes_a_forward_that_is_merely_unusual(tmp_path, function):
    Model(Calls(function)).export(tmp_path / "m.pt2", -torch.ones(1, 3))
    x = torch.randn(4, 3)
    assert_allclose(run(tmp_path / "m.pt2", x.clone()), function(x))
