"""The columns of a frame go by name, and its ids are never rounded."""

import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import kerastorch as kt
from tests.support.plain import Echo, assert_untouched, compiled, output_of

X = pd.DataFrame(np.arange(18.0).reshape(6, 3) ** 2 % 7, columns=[*"abc"])
Y = pd.DataFrame(np.arange(12.0).reshape(6, 2) % 5, columns=[*"pq"])


def trained(x=X, y=Y):
    model = compiled(nn.Linear(3, 2), "sgd", "mse")
    model.fit(x, y, verbose=0)
    return model


def expected(model):
    return output_of(model.module, torch.tensor(X.to_numpy("float32"))).numpy()


def as_polars(frame):
    return pl.DataFrame(frame.to_dict("list"))


REARRANGED = {
    "reordered": X[[*"cab"]],
    "polars": as_polars(X[[*"bca"]]),
    "more columns": X.assign(note="text", p=1.0)[["note", *"cpba"]],
    "an array": X.to_numpy(),
    "no names": pd.DataFrame(X.to_numpy()),
}


@pytest.mark.parametrize("x", REARRANGED.values(), ids=REARRANGED)
def test_every_call_takes_the_columns_by_name(x):
    model, y = trained(), Y[[*"qp"]]
    loss = pytest.approx(np.square(expected(model) - Y.to_numpy()).mean())
    torch.testing.assert_close(model.predict(x, verbose=0), expected(model))
    torch.testing.assert_close(model.predict_on_batch(x), expected(model))
    torch.testing.assert_close(model(x).numpy(force=True), expected(model))
    assert model.evaluate(x, y, verbose=0) == loss
    assert model.test_on_batch(x, y) == loss
    assert model.evaluate(iter([(x, y)]), verbose=0) == loss
    model.learning_rate = 0
    history = model.fit(X, Y, validation_data=(x, y), validation_sets={"s": (x, y)}, verbose=0)
    assert history.history["val_loss"] == history.history["val_s_loss"] == [loss]


def test_a_frame_is_known_in_another_nesting():
    model = trained()
    for x in ((X[[*"cab"]],), {"input": X[[*"cab"]]}):
        torch.testing.assert_close(model.predict(x, verbose=0), expected(model))


@pytest.mark.cpu_only
def test_an_export_takes_its_example_by_name(tmp_path):
    model = trained()
    model.export(tmp_path / "model.pt2", REARRANGED["more columns"])
    found = torch.export.load(tmp_path / "model.pt2").module()(torch.tensor(X.to_numpy("float32")))
    torch.testing.assert_close(found.detach().numpy(), expected(model))


def test_later_training_goes_by_name_and_keeps_the_first_order():
    model, reference = (copy.deepcopy(one) for one in [trained()] * 2)
    for one, x, y in [(model, X[[*"cba"]], Y[[*"qp"]]), (reference, X.to_numpy(), Y.to_numpy())]:
        one.compile("sgd", "mse")
        one.fit(x, y, shuffle=False, verbose=0)
        one.train_on_batch(x, y)
        torch.testing.assert_close(one.predict(X[[*"bac"]], verbose=0), expected(one))
    assert_untouched(model.module, reference.module)


def test_files_and_pickles_keep_the_names(tmp_path):
    model = trained()
    model.save(tmp_path / "model.h5")
    loaded = [kt.Model.load(tmp_path / "model.h5", compile=flag) for flag in (True, False)]
    for one in (*loaded, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(one.predict(X[[*"cab"]], verbose=0), expected(model))


def test_a_frame_of_weights_follows_the_targets():
    model, weights = trained(), pd.DataFrame({"q": [0.0] * 6, "p": [1.0] * 6})
    loss = np.square(expected(model) - Y.to_numpy())[:, 0].mean() / 2
    assert model.evaluate(X, Y[[*"qp"]], None, 0, weights) == pytest.approx(loss)


def test_each_of_several_frames_has_its_own_order():
    class Difference(Echo):
        def forward(self, first, second):
            return super().forward(first - second)

    model, swapped = compiled(Difference(), "sgd", "mse", learning_rate=0), X[[*"cba"]]
    model.fit((X, swapped), X, verbose=0)
    found = model.predict((swapped, X), verbose=0)
    assert found.tolist() == (X.to_numpy() - swapped.to_numpy()).tolist()


def test_numbers_are_names_too():
    numbered = pd.DataFrame(X.to_numpy())
    model = trained(numbered)
    torch.testing.assert_close(model.predict(numbered[[2, 0, 1]], verbose=0), expected(model))
    torch.testing.assert_close(model.predict(X, verbose=0), expected(model))


@pytest.mark.parametrize("call", ["fit", "evaluate"])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[[*"ab"]], Y, r"x lacks the columns \['c'\]"),
        (X.rename(columns=str.upper), Y, "Did you mean 'A'.*to_numpy"),
        (X, Y.rename(columns={"q": "r"}), r"y lacks the columns \['q'\]"),
        (X[[*"abca"]], Y, r"\['a'\] each name several"),
    ],
)
def test_columns_that_cannot_be_matched_are_an_error(call, x, y, message):
    with pytest.raises(ValueError, match=message):
        getattr(trained(), call)(x, y, verbose=0)


def test_a_later_fit_does_not_drop_a_new_column_in_silence():
    with pytest.raises(ValueError, match=r"\['d'\].*new Model"):
        trained().fit(X.assign(d=1.0), Y, verbose=0)


def test_repeated_names_are_fine_in_the_same_order():
    twice = X.set_axis([*"aab"], axis=1)
    model = trained(twice)
    torch.testing.assert_close(model.predict(twice, verbose=0), expected(model))


def test_a_fit_on_a_wholly_new_table_learns_its_names():
    model, other = trained(), X.set_axis([*"uvw"], axis=1)
    model.fit(other, Y.set_axis([*"rs"], axis=1), verbose=0)
    torch.testing.assert_close(model.predict(other[[*"wuv"]], verbose=0), expected(model))


@pytest.mark.parametrize("call", ["fit", "train_on_batch", "find_learning_rate"])
def test_a_call_that_trained_nothing_leaves_no_names(call):
    model = compiled(nn.Linear(3, 2), "sgd", "mse")
    with pytest.raises(RuntimeError):
        getattr(model, call)(X.assign(id=1.0), Y)
    model.fit(X, Y, verbose=0)
    torch.testing.assert_close(model.predict(X[[*"cab"]], verbose=0), expected(model))


def test_a_stream_of_frames_goes_by_the_names_of_its_first():
    model = compiled(nn.Linear(3, 2), "sgd", "mse", learning_rate=0)
    batches = [(X[:3], Y[:3]), (X[3:][[*"cba"]], Y[3:][[*"qp"]])]
    with pytest.raises(ValueError, match=r"validation's has \['b', 'a', 'c'\]"):
        model.fit(batches, validation_data=(X[[*"bac"]], Y), verbose=0)
    history = model.fit(batches, validation_data=(X, Y), verbose=0).history
    assert history["loss"] == pytest.approx(history["val_loss"])


class Shops(nn.Module):
    def __init__(self):
        super().__init__()
        self.shops = nn.Embedding(7, 1)

    def forward(self, x):
        return self.shops(x[:, 0].long() % 7)


@pytest.mark.parametrize(
    "wrap", [pd.DataFrame, pl.DataFrame, lambda c: pd.DataFrame(c).convert_dtypes()]
)
@pytest.mark.parametrize(
    ("module", "ids"),
    [
        (Echo(), [*range(20_000_001, 20_000_009)]),
        (Shops(), [20_000_001]),
        (Shops(), [-(2**60) - 1]),
        (Shops().bfloat16(), [257]),
    ],
)
def test_ids_that_a_float_column_would_round_are_an_error(module, ids, wrap):
    with pytest.raises(ValueError, match=rf"'id' of x .*{ids[0]}.*x=\(ids, numbers\)"):
        kt.Model(module).predict(wrap({"id": ids, "price": [0.5] * len(ids)}))


def test_ids_arrive_whole_without_floats_and_large_amounts_may_be_rounded():
    model, ids = kt.Model(Shops()), np.arange(20_000_001, 20_000_009)
    for frame in ({"id": ids, "n": ids}, {"id": ids - 4_000_000, "price": 0.5}):
        rows = output_of(model.module, torch.tensor(frame["id"])[:, None]).numpy()
        torch.testing.assert_close(model.predict(pd.DataFrame(frame), verbose=0), rows)
    amounts = pd.DataFrame({"income": np.random.randint(10**9, size=1000), "rate": 0.5})
    assert np.array_equal(kt.Model(Echo()).predict(amounts, verbose=0), amounts.to_numpy("float32"))


@pytest.mark.parametrize("name", ["a.weights.h5", "a.pt", "a.safetensors", "whole.h5"])
def test_weights_bring_their_columns_to_a_new_model(tmp_path, name):
    model, other = trained(), kt.Model(nn.Linear(3, 2))
    (model.save if name == "whole.h5" else model.save_weights)(tmp_path / name)
    other.load_weights(tmp_path / name)
    torch.testing.assert_close(other.predict(X[[*"cab"]], verbose=0), expected(model))
