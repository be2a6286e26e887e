"""`Standardize`, `Lookup` and `Labels` by themselves, against scikit-learn."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import sparse
from sklearn.preprocessing import LabelEncoder, OrdinalEncoder, StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from kerastorch.preprocessing import Labels, Lookup, Standardize

pytestmark = pytest.mark.cpu_only
RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.normal(size=(500, 3))
AWKWARD = {
    "a large mean and a small spread": NORMAL * [1e-3, 1, 1e6] + [1e9, -1e12, 0],
    "tiny values": NORMAL * 1e-30,
    "constant columns": np.tile([0.1, 0.0, 1e9 / 3], (500, 1)),
    "gaps": np.where(NORMAL > 1, np.nan, NORMAL),
    "a gap in all the first rows": np.where(np.arange(500)[:, None] < 300, np.nan, NORMAL),
    "one row": NORMAL[:1],
    "timestamps": 1_700_000_000 + RANDOM.integers(0, 50, (500, 3)),
    "bytes": RANDOM.integers(0, 256, (500, 3)).astype(np.uint8),
    "flags": NORMAL > 0,
    "halves": (NORMAL * 1e4).astype(np.float16),
    "float32 near its resolution": (NORMAL + 1e6).astype(np.float32),
    "reversed": NORMAL[::-1, ::-1],
}


@pytest.mark.parametrize("batch", [500, 7])
@pytest.mark.parametrize("name", AWKWARD)
def test_standardize_agrees_with_the_standard_scaler(name, batch):
    x = AWKWARD[name]
    reference = StandardScaler().fit(x.astype(np.float64))
    ours = Standardize().adapt(x[start : start + batch] for start in range(0, len(x), batch))

    assert ours.width == 3
    np.testing.assert_allclose(ours.scale, reference.scale_, rtol=1e-4)
    expected = reference.transform(x.astype(np.float64))
    np.testing.assert_allclose(ours(x), expected, atol=2e-3 if "large" in name else 1e-6)
    np.testing.assert_allclose(ours.inverse(ours(x)), x.astype(float), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("axis", "reduced"), [(-1, (0, 1, 2)), (1, (0, 2, 3)), ((2, 1), (0, 3)), (None, (0, 1, 2, 3))]
)
def test_standardize_keeps_the_named_axes_apart(axis, reduced):
    x = RANDOM.normal(5, 3, (6, 2, 3, 4))
    expected = (x - x.mean(reduced, keepdims=True)) / x.std(reduced, keepdims=True)
    np.testing.assert_allclose(Standardize(axis).adapt(x)(x), expected)


def test_a_series_is_adapted_once_and_applied_to_its_windows():
    windows = NORMAL[:12].reshape(3, 4, 3)
    expected = (windows - NORMAL.mean(0)) / NORMAL.std(0)
    np.testing.assert_allclose(Standardize().adapt(NORMAL)(windows), expected)
    known = Standardize(mean=NORMAL.mean(0), variance=NORMAL.var(0))
    np.testing.assert_allclose(known(windows), expected)


def test_adapt_reads_every_kind_of_data_and_draws_no_random_number(tmp_path):
    tensor, state = torch.tensor(NORMAL), torch.get_rng_state()
    with h5py.File(tmp_path / "x.h5", "w") as file:
        kinds = [
            NORMAL.tolist(),
            tensor,
            pd.DataFrame(NORMAL).astype({0: "Float64"}),
            pl.DataFrame(NORMAL),
            sparse.csr_matrix(NORMAL),
            file.create_dataset("x", data=NORMAL),
            TensorDataset(tensor, tensor + 1),
            DataLoader(TensorDataset(tensor, tensor + 1), 64, shuffle=True),
            [(NORMAL[:9], None), (NORMAL[9:], None)],
        ]
        for data in kinds:
            np.testing.assert_allclose(Standardize().adapt(data).mean, NORMAL.mean(0))
    assert torch.equal(torch.get_rng_state(), state)


def test_adapting_to_a_memory_map_keeps_only_a_block_in_memory(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**18, 32))
    tracemalloc.start()
    Standardize().adapt(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3


CATEGORIES = {
    "strings": ["b", "", "a", "É", "東京", "🙂", "a ", "b", "10", "9"],
    "sparse integers": [7, -3, 10**15, 7, 2**62 + 1, 2**62],
    "beyond int64": [2**70, 2**70 + 1, -1, 2**63],
    "between int64 and uint64": [2**63 + 1, 2**63 + 2, -1],
    "flags": [True, False, True],
}


@pytest.mark.parametrize("name", CATEGORIES)
def test_lookup_and_labels_agree_with_scikit_learns_encoders(name):
    values = CATEGORIES[name]
    column = np.array(values, object)[:, None]
    reference = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(column[1:])
    lookup = pickle.loads(pickle.dumps(Lookup().adapt(values[1:])))
    assert lookup(values).tolist() == (reference.transform(column)[:, 0] + 1).tolist()
    assert lookup.width == len(reference.categories_[0]) + 1

    labels = Labels().adapt(values)
    assert labels(values).tolist() == LabelEncoder().fit_transform(column[:, 0]).tolist()
    assert labels.inverse(labels(values)).tolist() == values


@pytest.mark.parametrize("series", [lambda v: pd.Series(v, dtype="Int64"), pl.Series, list])
def test_a_gap_among_large_integers_rounds_none_of_them(series):
    values = series([2**60 + 1, None, 2**60])
    lookup = Lookup().adapt(values)
    assert lookup(values).tolist() == [2, 0, 1]
    assert lookup.inverse([2, 0]).tolist() == [2**60 + 1, None]


def test_lookup_keeps_the_most_frequent_values_whatever_the_order_of_the_rows():
    values = list("ccczzbbad") + [None, float("nan")] * 5
    for rows in (values, values[::-1], pd.Series(values, dtype="category")):
        assert Lookup(max_tokens=3).adapt(rows).vocabulary == ["b", "c"]


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_a_lookup_of_integers_is_the_same_on_tensors_and_when_exported(count):
    lookup = Lookup(vocabulary=[9, -4, 30, 2, 11, 0, 17, 25][:count])

    class Program(torch.nn.Module):
        def forward(self, x):
            return lookup.transform(x)

    x = torch.arange(-6, 34).reshape(-1, 2)
    expected = lookup(x.tolist())
    assert torch.equal(lookup(x), expected)
    assert torch.equal(torch.export.export(Program(), (x,)).module()(x), expected)


def test_labels_may_be_dates_or_of_mixed_types_and_leave_padding_alone():
    days = np.array(["2020-03-01", "2020-01-01"], "M8[ns]")
    assert (Labels().adapt(days).inverse([1, 0]) == days).all()
    mixed = Labels().adapt([1, "1", "b"])
    assert mixed.inverse(mixed(["1", 1])).tolist() == ["1", 1]
    tags = Labels().adapt([[5, 3, -100]])
    assert (tags.width, tags([[5, -100]]).tolist()) == (2, [[1, -100]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Lookup().adapt(["a", "b"])([1, 2]), "adapted to values such as 'a', but got 1"),
        (lambda: Lookup().adapt([1, 2])(["1"]), "adapted to values such as 1, but got '1'"),
        (lambda: Lookup().adapt([None, np.nan]), "vocabulary would be empty"),
        (lambda: Lookup().adapt([]), "no rows"),
        (lambda: Lookup().adapt([["a"], ["a", "b"]]), "rows of one length"),
        (lambda: Lookup().adapt(["a"])("a"), "Put a single sample in a list"),
        (lambda: Lookup().width, "not been adapted"),
        (lambda: Labels(classes=["a", "a"]), "each value once"),
        (lambda: Standardize(axis=0), "axis 0 has the rows"),
        (lambda: Standardize(mean=1.0), "Pass both"),
        (lambda: Standardize().adapt(NORMAL)(NORMAL[0]), "adapted to 3 features"),
        (lambda: Standardize().adapt(pd.DataFrame({"a": [1.0], "b": ["x"]})), "takes numbers"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()
