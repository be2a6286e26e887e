"""Targets that a preprocessor must not misread, and answers that must not depend on the file."""

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch.preprocessing import Labels, Lookup, Preprocessor, Standardize
from kerastorch.sklearn import TorchClassifier

X = np.random.default_rng(0).normal(size=(48, 3))
PRICES = 50_000 + 8000 * X[:, :1]
CLASSES = np.digitize(X[:, 0], [-0.5, 0.5])
COUNTS = np.arange(48) % 4 > 0


class Outputs(nn.Module):
    def __init__(self, keys=None):
        super().__init__()
        self.first, self.second, self.keys = nn.Linear(3, 1), nn.Linear(3, 1), keys

    def forward(self, x):
        pair = self.first(x), self.second(x).exp()
        return dict(zip(self.keys, pair, strict=True)) if self.keys else pair


class Thousands(Preprocessor):
    def transform(self, rows):
        return rows.div_(1000)

    def inverse(self, values):
        return values.mul_(1000)


class Least(Thousands):
    least = np.inf

    def update_state(self, rows):
        self.least = min(self.least, rows.min().item())


def build(net, target, loss="mse", cls=kt.Model, **arguments):
    model = cls(net, target_preprocessor=target)
    model.compile("adam", loss, learning_rate=0.1, **arguments)
    return model


def fit(model, *data, **arguments):
    model.fit(*data, verbose=0, **arguments)
    return model


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 1)])
def test_a_datasets_targets_with_a_weight_of_zero_are_left_out_of_the_statistics(wrap):
    arrays = X, np.where(COUNTS[:, None], PRICES, -1e6), COUNTS * 0.5
    data = wrap(TensorDataset(*map(torch.tensor, arrays)))
    scaler = fit(build(nn.Linear(3, 1), Standardize()), data).target_preprocessor
    expected = StandardScaler().fit(PRICES[COUNTS])
    np.testing.assert_allclose([scaler.mean, scaler.scale], [expected.mean_, expected.scale_])
    own = fit(build(nn.Linear(3, 1), Least()), data).target_preprocessor
    assert own.least == PRICES[COUNTS].min()


def test_each_outputs_own_weights_decide_which_of_its_targets_count():
    model = build(Outputs("ab"), {"a": Standardize()}, {"a": "mse", "b": "mse"})
    y = {"a": np.where(COUNTS[:, None], PRICES, -1e6), "b": X[:, :1]}
    fit(model, X, y, sample_weight={"a": COUNTS * 1.0, "b": np.ones(48)})
    np.testing.assert_allclose(model.target_preprocessor["a"].mean, PRICES[COUNTS].mean())


def test_padded_steps_are_left_out_of_the_statistics():
    y, weights = (PRICES * COUNTS[:, None]).reshape(12, 4, 1), COUNTS.reshape(12, 4) * 1.0
    model = fit(
        build(nn.Linear(3, 1), Standardize()), X.reshape(12, 4, 3), y, sample_weight=weights
    )
    np.testing.assert_allclose(model.target_preprocessor.mean, PRICES[COUNTS].mean())


@pytest.mark.parametrize("loss", ["mse", "mape"])
@pytest.mark.parametrize("last", [nn.Softplus, nn.ReLU, nn.Sigmoid, nn.Tanh])
def test_an_output_that_cannot_reach_standardised_targets_is_refused(last, loss):
    net = nn.Sequential(nn.Linear(3, 1), last(), nn.Flatten(0))
    before = net[0].weight.detach().clone()
    with pytest.raises(ValueError, match="cannot reach standardised targets"):
        fit(build(net, Standardize(), loss), X, PRICES)
    assert torch.equal(net[0].weight.cpu(), before)
    fit(build(net, Standardize(mean=0, variance=1e10), loss), X, PRICES)


@pytest.mark.parametrize(
    ("make", "loss", "y"),
    [
        (Outputs, nn.GaussianNLLLoss(), PRICES),
        (Outputs, ["mse", None], PRICES),
        (
            lambda: nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2))),
            kt.losses.Quantile([0.1, 0.9]),
            np.c_[PRICES, X[:, 1]],
        ),
    ],
)
def test_a_model_that_is_loaded_without_its_loss_gives_the_same_answer(make, loss, y, tmp_path):
    model = fit(build(make(), Standardize(), loss), X, y)
    model.save(tmp_path / "model.h5")
    model.save_weights(tmp_path / "weights.pt")
    bare = kt.Model(make(), target_preprocessor=Standardize())
    bare.load_weights(tmp_path / "weights.pt")
    for other in (bare, kt.load_model(tmp_path / "model.h5", compile=False)):
        np.testing.assert_allclose(other.predict(X, verbose=0), model.predict(X, verbose=0), 1e-5)


@pytest.mark.parametrize("loss", ["mse", "mape"])
def test_one_target_is_for_the_output_that_has_the_loss(loss):
    model = fit(build(Outputs("ab"), Standardize(), {"a": loss}), X, PRICES)
    found, bare = model.predict(X, verbose=0), kt.Model(model.module).predict(X, verbose=0)
    np.testing.assert_allclose(found["a"], bare["a"] * PRICES.std() + PRICES.mean(), 1e-5)
    np.testing.assert_array_equal(found["b"], bare["b"])


def test_a_large_mean_does_not_blur_the_answer(tmp_path):
    y = 1.7e9 + X[:, :1]
    model = fit(build(nn.Linear(3, 1), Standardize()), X, y)
    expected = kt.Model(model.module).predict(X, verbose=0).astype(float) * y.std() + y.mean()
    np.testing.assert_allclose(model.predict(X, verbose=0), expected, 0, 1e-4)
    model.export(tmp_path / "model.pt2", X[:2])
    with (tmp_path / "model.pt2").open("rb") as file:
        exported = torch.export.load(file).module()(torch.tensor(X).float())
    np.testing.assert_allclose(exported.detach(), expected, 0, 1e-4)


class Ending(nn.Linear):
    def __init__(self, last):
        super().__init__(3, 1)
        self.last = last

    def forward(self, x):
        return self.last(super().forward(x))


@pytest.mark.parametrize(
    ("last", "bounds"),
    [
        (lambda x: x.clamp(min=0), "0 and inf"),
        (lambda x: x.clamp(20_000, 90_000)[:, 0], "20000 and 90000"),
        (lambda x: x.clamp_max(0), "-inf and 0"),
        (lambda x: nn.functional.softplus(x) + 1e-6, "0 and inf"),
        (lambda x: nn.functional.elu(x) + 1, "0 and inf"),
        (lambda x: 2 + 8 * x.sigmoid().flatten(), "2 and 10"),
        (lambda x: -x.exp(), "-inf and 0"),
        (nn.ReLU6(), "0 and 6"),
    ],
)
def test_an_output_that_stays_on_one_side_of_zero_is_refused(last, bounds):
    with pytest.raises(ValueError, match=f"between {bounds}, so it cannot"):
        fit(build(Ending(last), Standardize()), X, PRICES)


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(
    "last",
    [
        lambda x: (x + 3).clamp(-5, 5),
        lambda x: 10 * (x + 3).sigmoid() - 5,
        lambda x: x + nn.functional.softplus(x),
        lambda x: nn.functional.softplus(x).log(),
    ],
)
def test_an_output_with_room_on_both_sides_of_zero_is_not_refused(last, batch_size):
    model = fit(build(Ending(last), Standardize()), X, PRICES, batch_size=batch_size, epochs=2)
    assert model.history.history["loss"][1] < model.history.history["loss"][0]


class Sampling(kt.Model):
    calls = 0

    def predict_step(self, batch):
        self.calls += 1
        noisy = (self(batch + torch.randn_like(batch)) for _ in range(5))
        return self.summarize(torch.stack(list(noisy), 1))


def sampling(summarize):
    torch.manual_seed(0)
    model = fit(build(nn.Linear(3, 1), Standardize(), cls=Sampling), X, PRICES)
    model.summarize = summarize
    return model


@pytest.mark.parametrize("rows", [1, 48])
@pytest.mark.parametrize(
    "summarize",
    [
        lambda samples: samples.std(1),
        lambda samples: samples.var(1),
        lambda samples: samples[:, 0] - samples[:, 1],
        lambda samples: torch.stack([samples.mean(1), samples.std(1)], 1),
    ],
)
def test_a_spread_from_a_predict_step_is_refused(summarize, rows):
    model = sampling(summarize)
    for _ in range(2):
        with pytest.raises(ValueError, match="returns a spread"):
            model.predict(X[:rows], verbose=0)


@pytest.mark.parametrize(
    "summarize",
    [
        lambda samples: samples,
        lambda samples: samples.mean(1) + 2 * samples.std(1),
        lambda samples: samples.mean(1).clamp(min=5),
        lambda samples: torch.cat([torch.zeros_like(samples), samples], 1),
    ],
)
def test_values_from_a_predict_step_are_turned_back_as_if_it_had_not_been_tried(summarize):
    model, plain = sampling(summarize), Sampling(sampling(None).module)
    plain.summarize, found = summarize, []
    for one in (model, plain):
        torch.manual_seed(1)
        found.append(one.predict(X, 48, verbose=0))
    np.testing.assert_allclose(found[0], found[1] * PRICES.std() + PRICES.mean(), rtol=1e-4)
    assert model.calls == 1


def test_flags_from_a_predict_step_stay_flags():
    class AboveAverage(kt.Model):
        def predict_step(self, batch):
            return self(batch) > 0

    model = fit(build(nn.Linear(3, 1), Standardize(), cls=AboveAverage), X, PRICES)
    expected = kt.Model(model.module).predict(X, verbose=0) > 0
    np.testing.assert_array_equal(model.predict(X, verbose=0), expected)


@pytest.mark.parametrize("loss", ["mse", "mape"])
def test_a_users_preprocessor_may_work_in_place(loss):
    model = build(nn.Linear(3, 1), Thousands(), loss, metrics=["mae"])
    errors = kt.Model(model.module).predict(X, verbose=0) * 1000 - PRICES
    expected = np.square(errors / 1000) if loss == "mse" else 100 * np.abs(errors / PRICES)
    found = model.evaluate(X, PRICES, verbose=0)
    np.testing.assert_allclose(found, [expected.mean(), np.abs(errors).mean()], 1e-5)


def test_a_users_transform_may_return_a_numpy_array():
    class Lengths(Preprocessor):
        takes = "arrays"

        def transform(self, rows):
            return np.array([[len(one)] for one in rows], float)

    model = kt.Model(nn.Identity(), preprocessor=Lengths())
    assert model.predict(["a", "abc"], verbose=0).tolist() == [[1], [3]]


def test_one_hot_rows_under_labels_can_give_every_class(tmp_path):
    fit(build(nn.Linear(3, 3), Labels(), "cross_entropy"), X, np.eye(3)[CLASSES], epochs=9).save(
        tmp_path / "model.h5"
    )
    model = kt.load_model(tmp_path / "model.h5")
    expected = model.predict(X, verbose=0).argmax(1)
    assert 2 in expected
    np.testing.assert_array_equal(model.predict_labels(X, verbose=0), expected)


def test_one_output_that_is_regressed_on_ids_gives_the_nearest_class():
    model = build(nn.PReLU(init=1.0), Labels(classes=["low", "middle", "high"]))
    found = model.predict_labels(np.array([[-3], [0.7], [1.6], [9]]), verbose=0)
    assert found.tolist() == ["low", "middle", "high", "high"]


def test_an_ignore_index_that_would_drop_another_label_is_refused():
    with pytest.raises(ValueError, match="label 1, which would never be trained on"):
        fit(build(nn.Linear(3, 3), Labels(), "cross_entropy", ignore_index=0), X, CLASSES + 1)
    fit(build(nn.Linear(3, 3), Labels(), "cross_entropy", ignore_index=255), X, CLASSES + 1)


@pytest.mark.parametrize("target", [None, Standardize()])
def test_a_number_as_a_regressions_ignore_index_is_refused(target):
    with pytest.raises(ValueError, match="would be trained on targets of -1"):
        fit(build(nn.Linear(3, 1), target, ignore_index=-1), X, PRICES)
    losses = {"a": "binary_cross_entropy", "b": "mse"}
    fit(build(Outputs("ab"), None, losses, ignore_index=-1), X, {"a": COUNTS, "b": X[:, 0]})


def test_bytes_are_the_strings_that_they_spell():
    assert Lookup().adapt(["a", "é"])([b"a", "é".encode(), None]).tolist() == [1, 2, 0]


def test_errors_about_raw_values_name_the_cause():
    with pytest.raises(TypeError, match="Pad the rows"):
        Lookup().adapt([1, 2])([[1, 2], [1]])
    with pytest.raises(ValueError, match="Its type differs"):
        Labels(classes=[1, 2])(["1"])
    with pytest.raises(TypeError, match=r"preprocessing\.Text"):
        fit(build(nn.Linear(3, 1), None), DataLoader([("a film", 1.0)] * 4, 2))
    with pytest.raises(ValueError, match=r"preprocessing\.Text"):
        TorchClassifier().fit(["a film", "a book"] * 4, [0, 1] * 4)
