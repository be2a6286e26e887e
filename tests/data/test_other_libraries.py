"""Datasets, loaders and frames as other libraries make them."""

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate

import kerastorch as kt
from tests.support.plain import Echo, compiled, mlp, table


class Told:
    def __init__(self):
        self.epochs = []

    def set_epoch(self, epoch):
        self.epochs.append(epoch)


class ToldRows(Told, Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return 1.0, 1.0


class ToldStream(Told, IterableDataset):
    def __iter__(self):
        return iter([(1.0, 1.0)])


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (ToldRows, lambda data: data),
        (ToldStream, lambda data: data),
        (ToldRows, lambda data: DataLoader(Subset(data, [0, 1]) + Subset(ToldRows(), [2]), 2)),
    ],
)
def test_a_dataset_is_told_each_epoch_of_training(kind, wrap):
    data = kind()
    compiled(Echo(), "sgd", "mse").fit(wrap(data), epochs=3, validation_data=data, verbose=0)
    assert data.epochs == [0, 1, 2]


class WithText(Dataset):
    column_names = ["x", "text", "label"]  # noqa: RUF012

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"x": [float(index)], "text": "a" * index, "label": [0.0]}


def tensors_only(samples):
    return {key: torch.tensor([one[key] for one in samples]) for key in samples[0]}


def test_text_columns_that_a_collator_cannot_take_are_dropped_or_named():
    model = compiled(Echo(), "sgd", "mse")
    options = {"verbose": 0, "loader_options": {"collate_fn": tensors_only}}
    assert model.evaluate(WithText(), "label", **options) == 0.5
    with pytest.raises(TypeError, match=r"remove_columns\(\['text'\]\)"):
        model.evaluate(DataLoader(WithText(), 2, collate_fn=tensors_only), "label", verbose=0)

    def reads_text(samples):
        return default_collate([(2.0 * len(one["text"]), 0.0) for one in samples])

    assert model.evaluate(WithText(), verbose=0, loader_options={"collate_fn": reads_text}) == 2


def test_a_list_of_samples_with_a_collator_is_a_dataset_in_validation_too():
    model, rows = compiled(Echo(), "sgd", "mse", learning_rate=0), [WithText()[i] for i in range(3)]
    options = {"verbose": 0, "batch_size": 2, "loader_options": {"collate_fn": tensors_only}}
    history = model.fit(rows, "label", validation_data=rows[:2], **options).history
    assert history["loss"] + history["val_loss"] == pytest.approx([5 / 3, 0.5])
    assert model.fit(rows, "label", validation_split=0.3, **options).history["val_loss"] == [4]
    assert model.predict(rows, **options).tolist() == [[0], [1], [2]]


def test_soft_and_integer_labels_may_follow_each_other():
    x, y = table()
    soft = F.one_hot(y) * 0.7 + 0.1
    model = compiled(mlp(), "sgd", "cross_entropy", ["accuracy"])
    model.fit([(x, soft), (x, soft)], epochs=2, validation_data=(x, y), verbose=0)
    model.fit([(x, y), (x, soft)], epochs=2, validation_data=[(x, soft)], verbose=0)
    model.fit(x, soft, validation_data=(x, y), verbose=0)
    with pytest.raises(ValueError, match="the label 3"):
        model.fit([(x, y), (x, y + 1)], verbose=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_small_integer_codes_reach_an_embedding(dtype):
    codes, model = np.arange(5).astype(dtype), compiled(nn.Embedding(5, 1), "sgd", "mse")
    model.fit(codes, np.ones(5), 2, verbose=0)
    expected = model.module.weight.numpy(force=True)
    torch.testing.assert_close(model.predict(codes, 2, 0), expected)


def test_shuffling_compressed_chunks_that_outgrow_the_cache_gets_a_warning(tmp_path):
    model = compiled(nn.Linear(64, 1), "sgd", "mse")
    with h5py.File(tmp_path / "data.h5", "w", rdcc_nbytes=1024) as file:
        x = file.create_dataset("x", data=np.zeros((40, 64)), chunks=(20, 64), compression="gzip")
        with pytest.warns(kt.exceptions.PerformanceWarning, match="one row a chunk"):
            model.fit(x, np.zeros(40), verbose=0)
        model.fit(x, np.zeros(40), shuffle=False, verbose=0)
