"""Data that is in memory, or is sliced as if it were."""

import copy
from collections import UserDict
from types import MappingProxyType

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import kerastorch as kt
from kerastorch._data import arrays, readers
from tests.support.plain import (
    Echo,
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    output_of,
    plain_loop,
    table,
    weights,
)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def shuffled_index(array):
    index = np.random.permutation(len(array)) * 3
    return (pd.DataFrame if array.ndim == 2 else pd.Series)(array, index=index)


CONTAINERS = {
    "tensor": torch.tensor,
    "wide": lambda a: a.astype("float64" if a.dtype.kind == "f" else "int32"),
    "read-only": read_only,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "objects": lambda a: a.astype(object),
    "lists": lambda a: a.tolist(),
    "pandas": shuffled_index,
    "polars": lambda a: pl.DataFrame(a, orient="row") if a.ndim == 2 else pl.Series(a),
    "coo": lambda a: scipy.sparse.coo_matrix(a) if a.ndim == 2 else a,
    "csc": lambda a: scipy.sparse.csc_array(a) if a.ndim == 2 else a,
    "sparse tensor": lambda a: torch.tensor(a).to_sparse(),
}


def outcome(module, x, y):
    """Return all that a model reports and learns, with the shuffling seeded."""
    model = compiled(copy.deepcopy(module), "adam", "cross_entropy", ["accuracy"])
    kt.set_random_seed(1)
    history = model.fit(x, y, 4, 2, 0, validation_split=0.25).history
    reported = [history, model.evaluate(x, y, 3, 0), model.predict(x, 3, 0)]
    return [*reported, model.module.state_dict()]


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_result_of_clean_arrays(container):
    module, (x, y), wrap = mlp(), map(np.asarray, table(13)), CONTAINERS[container]
    torch.testing.assert_close(outcome(module, wrap(x), wrap(y)), outcome(module, x, y))


@given(
    rows=st.integers(1, 30),
    batch_size=st.integers(1, 31),
    container=st.sampled_from([*CONTAINERS, "dataset", "loader", "batches", "dict"]),
)
def test_reported_values_depend_on_neither_batch_size_nor_container(rows, batch_size, container):
    torch.manual_seed(rows)
    module, x, y, weight = mlp(), torch.randn(rows, 4), torch.randint(3, (rows,)), torch.rand(rows)
    loss = (F.cross_entropy(module(x), y, reduction="none") * weight).mean().item()
    model = compiled(module, "sgd", "cross_entropy", ["f1", "auc"], weighted_metrics=["accuracy"])
    expected = model.test_on_batch(x, y, weight)

    samples = torch.utils.data.Subset(TensorDataset(x, y, weight), range(rows))
    if container == "dataset":
        found = model.evaluate(samples, None, batch_size, 0)
    elif container == "dict":
        found = model.evaluate({"a": x, "b": y}, "b", batch_size, 0, weight)
    elif container in ("loader", "batches"):
        loader = DataLoader(samples, batch_size, shuffle=True)
        found = model.evaluate(loader if container == "loader" else iter(list(loader)), verbose=0)
    else:
        x, y, weight = (CONTAINERS[container](part.numpy()) for part in (x, y, weight))
        found = model.evaluate(x, y, batch_size, 0, weight)
    assert found == pytest.approx([loss, *expected[1:]], rel=1e-5, nan_ok=True)


@pytest.mark.float64
def test_a_double_module_stays_double_and_sees_every_digit():
    x = 1 + np.array([1e-12, 2e-12])
    model = compiled(Echo().double(), "sgd", "mae", learning_rate=0)
    loss = model.fit(x, np.ones(2), verbose=0).history["loss"][0]
    assert loss == pytest.approx(1.5e-12, rel=1e-3, abs=0)
    assert model.module.weight.dtype is torch.float64
    assert model.predict(x.astype("float32"), verbose=0).dtype == np.float64


@pytest.mark.cpu_only
@pytest.mark.parametrize("as_batches", [False, True])
@pytest.mark.parametrize("given", [np.complex64, np.complex128, np.clongdouble])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_data_takes_the_modules_precision(dtype, given, as_batches):
    module = nn.Linear(2, 1, dtype=dtype)
    x, y = ((np.random.randn(6, n) + 1j * np.random.randn(6, n)).astype(given) for n in (2, 1))
    inputs, targets = (torch.tensor(one.astype(complex), dtype=dtype) for one in (x, y))
    reference = copy.deepcopy(module)
    (reference(inputs) - targets).abs().square().mean().backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()

    model = compiled(module, "sgd", "mse", learning_rate=0.1)
    model.fit(*([[(x, y)]] if as_batches else [x, y]), verbose=0)
    tolerance = {"rtol": 1e-12, "atol": 1e-12} if dtype is torch.complex128 else {}
    assert_same_weights(module, reference, **tolerance)
    torch.testing.assert_close(model.predict(x, verbose=0), reference(inputs).detach().numpy())
    torch.testing.assert_close(model(torch.tensor(x.astype(complex))), reference(inputs))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_of_mixed_columns_is_its_values_by_position(library):
    values = {"f": [0.5, 1.5], "i": [3, 4], "b": [True, False], "n": [7, 8], "m": [False, True]}
    if library == "pandas":
        frame = pd.DataFrame(values, index=[9, 2]).astype({"n": "Int64", "m": "boolean"})
    else:
        frame = pl.DataFrame(values)
    found = kt.Model(Echo()).predict(frame, verbose=0)
    assert found.tolist() == [[0.5, 3, 1, 7, 0], [1.5, 4, 0, 8, 1]]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"age": [1, 2], "city": ["a", "b"]}),
        pd.DataFrame({"age": [1, 2], "city": pd.Categorical(["a", "b"])}),
        pd.DataFrame({"age": [1, 2], "city": pd.to_datetime(["2020", "2021"])}),
        pd.DataFrame({"age": [1, 2], "city": pd.to_datetime(["2020", "2021"], utc=True)}),
        pl.DataFrame({"age": [1, 2], "city": ["a", "b"]}),
    ],
)
def test_a_column_that_is_not_numbers_is_an_error_that_names_it(frame):
    with pytest.raises((TypeError, ValueError), match="'city'"):
        kt.Model(Echo()).predict(frame)


def with_value(value, wrap=np.asarray):
    x = np.ones((20, 4))
    x[17, 1] = value
    return wrap(x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"y": np.zeros(19)}, ValueError, "20 rows.*y has 19.*one entry a sample"),
        ({"sample_weight": np.ones(3)}, ValueError, "sample_weight has 3"),
        ({"x": np.zeros((0, 4)), "y": []}, ValueError, "no rows.*at least one"),
        ({"y": [0] * 19 + [3]}, ValueError, "label 3.*LabelEncoder"),
        ({"y": [0] * 19 + [3], "validation_split": 0.05}, ValueError, r"classes \[3\]"),
        ({"validation_data": (np.ones((1, 4)), [3])}, ValueError, "label 3"),
        ({"validation_data": (np.ones((1, 5)), [0])}, ValueError, r"\(5,\).*\(4,\).*alike"),
        (
            {"validation_data": (np.ones((1, 4)),) * 2 + ([0, 1],)},
            ValueError,
            "sample_weight has 2",
        ),
        ({"validation_data": np.ones((1, 4))}, ValueError, "no targets"),
        ({"validation_data": (with_value(np.nan), [0] * 20)}, ValueError, "NaN"),
        ({"y": ["a", "b"] * 10}, TypeError, "text.*Labels"),
        ({"y": None}, TypeError, "Pass y"),
        ({"y": [0.0] * 19 + [np.nan]}, ValueError, "y holds NaN.*row 19"),
        ({"x": with_value(np.nan)}, ValueError, "x holds NaN.*row 17.*SimpleImputer"),
        ({"x": with_value(np.inf, torch.tensor)}, ValueError, "infinity in row 17"),
        ({"x": with_value(np.nan, scipy.sparse.csr_array)}, ValueError, "row 17"),
        ({"x": with_value(np.nan, pd.DataFrame).astype("Int64")}, ValueError, "row 17"),
        ({"x": with_value(np.nan).astype(complex)}, ValueError, "row 17"),
        ({"x": with_value(1e39)}, ValueError, "row 17"),  # Infinite in float32.
        ({"x": np.ma.masked_equal(with_value(5), 5)}, ValueError, "row 17"),
        ({"x": [[1.0] * 4] * 19 + [[1.0]]}, ValueError, "differ in length"),
        ({"x": list(np.ones((20, 4)))}, TypeError, "numpy.stack"),
        ({"x": "data.csv"}, TypeError, "must be an array"),
        ({"x": np.ones((20, 5))}, RuntimeError, "in_features"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"epochs": 1.5}, ValueError, "epochs"),
        ({"initial_epoch": 2}, ValueError, "initial_epoch"),
        ({"validation_split": 1.0}, ValueError, "validation_split"),
        ({"validation_split": 0.99}, ValueError, "0 for training"),
        ({"validation_split": 0.2, "validation_data": table()}, ValueError, "Keep one"),
        ({"verbose": 3}, ValueError, "verbose"),
        ({"class_weight": {5: 2.0}}, ValueError, "class 5"),
        ({"class_weight": [1, 2, 3]}, ValueError, "dict"),
        ({"loader_options": {"num_workers": 2}}, ValueError, "Dataset"),
        ({"callbacks": [print]}, TypeError, "LambdaCallback"),
    ],
)
def test_bad_input_names_the_cause_and_leaves_the_model_as_it_was(arguments, error, message):
    module, (x, y) = mlp(3, nn.BatchNorm1d(8)).eval(), table()
    model, untried = (compiled(m, "adam", "cross_entropy") for m in (module, copy.deepcopy(module)))
    before = weights(module)
    with pytest.raises(error, match=f"(?s){message}"):
        model.fit(**{"x": x, "y": y, "batch_size": 4, "shuffle": False, "verbose": 0, **arguments})
    assert_untouched(module, before)
    assert not module.training

    for each in (model, untried):
        each.fit(x, y, shuffle=False, verbose=0)
    assert_untouched(module, untried.module)


def test_check_finite_false_lets_nan_through_to_a_module_that_handles_it():
    class Fill(Echo):
        def forward(self, x):
            return super().forward(x.nan_to_num(2))

    model = compiled(Fill(), "sgd", "mse")
    assert model.evaluate([np.nan], [0], verbose=0, check_finite=False) == 4


@pytest.mark.parametrize("wrap", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize("batch_size", [4, 50])
def test_an_in_place_first_layer_never_writes_to_the_users_data(wrap, batch_size):
    x, y = table()
    given = wrap(x.clone())
    model = compiled(nn.Sequential(nn.ReLU(inplace=True), mlp()), "sgd", "cross_entropy")
    model.fit(given, y, batch_size, shuffle=False, verbose=0)
    model.predict(given, batch_size, 0)
    assert np.array_equal(given, x)


def seen_by(module):
    batches = []
    module.register_forward_pre_hook(
        lambda _, inputs: batches.append(inputs[0].to("cpu", copy=True))
    )
    return batches


def test_each_epoch_visits_every_row_once_in_a_new_order():
    model, x = compiled(Echo(), "sgd", "mse"), torch.arange(70.0)
    batches = seen_by(model.module)
    assert model.fit(x, x, epochs=2, verbose=0).history["loss"] == [0, 0]
    assert [len(batch) for batch in batches] == [32, 32, 6] * 2
    first, second = torch.cat(batches).split(70)
    assert first.sort().values.equal(x)
    assert second.sort().values.equal(x)
    assert not first.equal(second)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_batch_norm_trains_on_all_of_33_rows(as_dataset):
    model, (x, y) = compiled(mlp(3, nn.BatchNorm1d(8)), "sgd", "cross_entropy"), table(33)
    batches = seen_by(model.module)
    data = [torch.utils.data.Subset(TensorDataset(x, y), range(33))] if as_dataset else [x, y]
    model.fit(*data, batch_size=32, shuffle=False, verbose=0)
    assert torch.cat(batches).equal(x)


def test_batch_norm_with_the_users_own_loader_names_drop_last():
    model = compiled(mlp(3, nn.BatchNorm1d(8)), "sgd", "cross_entropy")
    with pytest.raises(ValueError, match="drop_last"):
        model.fit(DataLoader(TensorDataset(*table(33)), 32), verbose=0)


def count_reads(monkeypatch, cls, methods):
    """Return a list that gets the number of rows which each call of these methods fetches."""
    rows = []

    def counting(read):
        def counted(*arguments, **options):
            result = read(*arguments, **options)
            rows.append(len(result))
            return result

        return counted

    for name in methods:
        monkeypatch.setattr(cls, name, counting(getattr(cls, name)))
    return rows


@pytest.mark.parametrize("kind", ["memmap", "h5py", "sparse"])
def test_stored_data_is_read_a_block_at_a_time_and_once_a_pass(kind, tmp_path, monkeypatch):
    for owner in (arrays, readers):
        monkeypatch.setattr(owner, "BLOCK_BYTES", 400)
    module, (x, y) = mlp(), map(np.asarray, table(100))
    expected = outcome(module, x, y)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        if kind == "h5py":
            stored = file.create_dataset("x", data=x)
        elif kind == "memmap":
            np.save(tmp_path / "x.npy", x)
            stored = np.load(tmp_path / "x.npy", mmap_mode="r")
        else:
            stored = scipy.sparse.csr_array(x)
        methods = ["toarray"] if kind == "sparse" else ["__getitem__", "__array__"]
        reads = count_reads(monkeypatch, type(stored), methods)
        found = outcome(module, stored, y)
    torch.testing.assert_close(found, expected)
    assert max(reads) <= 25  # 400 bytes.
    assert sum(reads) == 400  # Two epochs, evaluate and predict.


def test_targets_may_be_stored_too(tmp_path):
    module, (x, y) = mlp(), map(np.asarray, table(13))
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"], file["y"] = x, y
        torch.testing.assert_close(outcome(module, file["x"], file["y"]), outcome(module, x, y))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, a, b):
        return self.layer(a - 2 * b)


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, b),
        lambda a, b: [a.numpy(), b.numpy()],
        lambda a, b: (a.tolist(), pd.DataFrame(b.numpy())),
        lambda a, b: {"b": b, "a": a},
        lambda a, b: UserDict(b=b, a=a),
        lambda a, b: MappingProxyType({"b": b, "a": a}),
    ],
)
def test_several_inputs_reach_forward_by_position_or_by_name(pack):
    module, a, b, y = TwoInputs(), torch.randn(7, 4), torch.randn(7, 4), torch.randn(7, 1)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters())
    plain_loop(reference, optimizer, lambda r: F.mse_loss(reference(a[r], b[r]), y[r]), 7, 3)

    model = compiled(module, "sgd", "mse")
    history = model.fit(pack(a, b), y, 3, 1, 0, validation_data=(pack(a, b), y), shuffle=False)
    assert_same_weights(module, reference)
    expected = output_of(module, a, b)
    assert history.history["val_loss"] == [pytest.approx(F.mse_loss(expected, y).item())]
    torch.testing.assert_close(model.predict(pack(a, b), 3, 0), expected.numpy())


def test_a_forward_with_one_parameter_gets_the_whole_mapping():
    class Whole(Echo):
        def forward(self, batch):
            return super().forward(batch["a"] - batch["b"])

    found = kt.Model(Whole()).predict({"a": [5.0, 7.0], "b": [1.0, 2.0]}, verbose=0)
    assert found.tolist() == [4, 5]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([np.ones((2, 4))] * 3, r"3 inputs.*\(a, b\).*numpy.stack"),
        (np.ones((2, 4)), r"x=\(a, b\)"),
        ({"a": np.ones((2, 4)), "c": np.ones((2, 4))}, "Rename the keys"),
    ],
)
def test_inputs_that_do_not_fit_forward_name_the_alternatives(x, message):
    with pytest.raises(TypeError, match=message):
        kt.Model(TwoInputs()).predict(x)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint16", "bool"])
def test_integers_become_floats_for_a_linear_layer_and_stay_ids_for_an_embedding(dtype):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.linear = nn.Embedding(3, 1), nn.Linear(4, 1)

        def forward(self, ids, counts):
            return self.embedding(ids) + self.linear(counts)

    module, ids, counts = Both(), torch.arange(6) % 3, torch.randint(2, (6, 4))
    model, x = compiled(module, "sgd", "mse"), (ids.int(), counts.numpy().astype(dtype))
    model.fit(x, torch.ones(6), 4, verbose=0)
    expected = output_of(module, ids, counts.float()).numpy()
    torch.testing.assert_close(model.predict(x, 4, 0), expected)
    assert not module.linear._forward_pre_hooks


def test_uint8_images_are_not_rescaled_but_get_a_warning():
    module, x = nn.Conv2d(1, 1, 2), torch.randint(256, (3, 1, 2, 2), dtype=torch.uint8)
    with pytest.warns(UserWarning, match="/ 255"):
        found = kt.Model(module).predict(x, verbose=0)
    torch.testing.assert_close(found, output_of(module, x.float()).numpy())


def test_channels_last_images_are_not_transposed_but_explained():
    with pytest.raises(RuntimeError, match=r"channels are last: pass x.transpose\(0, 3, 1, 2\)"):
        kt.Model(nn.Conv2d(3, 1, 2)).predict(np.ones((2, 8, 8, 3)))


def test_a_sampler_and_drop_last_work_for_arrays():
    model, x = compiled(Echo(), "sgd", "mse"), torch.arange(9.0)
    batches = seen_by(model.module)
    model.fit(x, x, 2, verbose=0, loader_options={"sampler": [8, 8, 1, 0, 3], "drop_last": True})
    assert [batch.tolist() for batch in batches] == [[8, 8], [1, 0]]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_tensor_is_made_dense_batch_by_batch():
    x = torch.eye(5)
    assert np.array_equal(kt.Model(Echo()).predict(x.to_sparse_csr(), 2, 0), x)


@pytest.mark.parametrize("norm", [nn.BatchNorm3d(2), nn.LazyBatchNorm3d()])
def test_integers_become_floats_for_every_kind_of_batch_norm(norm):
    x = torch.randint(9, (3, 2, 1, 1, 1))
    found = kt.Model(norm).predict(x, verbose=0)
    torch.testing.assert_close(found, output_of(norm.eval(), x.float()).numpy())
