"""Keras's three data helpers. Its own run here on Grain, as they do without TensorFlow."""

import pickle
from itertools import product

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.utils import (
    pad_sequences,
    text_dataset_from_directory,
    timeseries_dataset_from_array,
)
from tests.support.keras_twin import MARKS, RECENT, keras

pytestmark = MARKS

SERIES = np.arange(46.0).reshape(23, 2)
TEXTS = {
    "neg/10.txt": "dull",
    "neg/9.TXT": "",
    "neg/deep/er/1.txt": "très\r\nlong",
    "neg/deep-er/1.txt": "bad",
    "pos/1.txt": "好看的电影 👍",
    "Mixed/a b.txt": "so so",
    **{f"{name}/more{n}.txt": f"{name} {n}" for name in ("pos", "Mixed") for n in range(4)},
    "pos/notes.md": "no text file",
    "README.txt": "in no class",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


def batches(data):
    pairs = (one if isinstance(one, tuple | list) else [one] for one in data)
    return [[np.asarray(part).tolist() for part in pair] for pair in pairs]


@RECENT
def test_windows_are_those_of_keras():
    choices = [(None, SERIES[:, 0], SERIES[7:]), (1, 4), (1, 3), (1, 2), (None, 2), (None, 15)]
    for targets, length, stride, rate, start, end in product(*choices):
        if targets is not None and len(targets) < len(SERIES) and start and not end:
            continue  # Keras indexes past the last target.
        arguments = (SERIES, targets, length, stride, rate, 5, False, None, start, end)
        expected = keras.utils.timeseries_dataset_from_array(*arguments, format="grain")
        assert batches(timeseries_dataset_from_array(*arguments)) == batches(expected)


def test_windows_stop_at_the_last_target_and_count_steps_by_position(tmp_path):
    frame = pd.DataFrame({"a": SERIES[:, 0], "b": SERIES[:, 1].astype(object)}, range(23, 0, -1))
    with h5py.File(tmp_path / "series.h5", "w") as file:
        for data in (frame, torch.tensor(SERIES), file.create_dataset("x", data=SERIES)):
            windows = timeseries_dataset_from_array(data, frame["a"][7:], 2, start_index=14)
            x = [SERIES[14:16].tolist(), SERIES[15:17].tolist()]
            assert batches(windows) == [[x, [42, 44]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sequence_length": 24}, "No window fits"),
        ({"start_index": 22}, "No window fits"),
        ({"end_index": 24}, "data has 23 steps"),
        ({"sampling_rate": 0}, "sampling_rate"),
        ({"data": pd.DataFrame({"day": ["Monday"] * 9, "a": 1.0})}, "numbers only"),
    ],
)
def test_a_series_that_gives_no_windows_is_an_error(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        timeseries_dataset_from_array(
            **{"data": SERIES, "targets": None, "sequence_length": 2} | options
        )


@pytest.mark.parametrize("seed", [None, 3])
def test_a_fit_on_shuffled_windows_resumes_to_the_same_bits(seed, tmp_path):
    def fit(*more):
        kt.set_random_seed(0)
        model = kt.Model(nn.Sequential(nn.Flatten(), nn.Linear(6, 2)))
        model.compile("adam", "mse")
        data = timeseries_dataset_from_array(SERIES, SERIES[3:], 3, 1, 1, 4, True, seed)
        backup = kt.callbacks.BackupAndRestore(tmp_path, save_freq=2)
        model.fit(data, epochs=3, verbose=0, callbacks=[backup, *more])
        return model.predict(data, verbose=0)

    def fail(epoch, logs):
        assert epoch < 1

    expected = fit()
    with pytest.raises(AssertionError):
        fit(kt.callbacks.LambdaCallback(on_epoch_end=fail))
    np.testing.assert_array_equal(fit(), expected)


def samples(data):
    found = (one if isinstance(one, tuple) else (one, None) for one in data)
    return [(text, np.asarray(label).tolist()) for text, label in found]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_mode": "categorical", "max_length": 3},
        {"label_mode": "binary", "class_names": ["pos", "neg"]},
        {"labels": None},
        {"labels": [0, 1, 2] * 5},
    ],
    ids=str,
)
def test_texts_and_labels_are_those_of_keras(folder, options, capsys):
    options = options | {"batch_size": None, "shuffle": False}
    expected = keras.utils.text_dataset_from_directory(folder, **options, format="grain")
    said = capsys.readouterr().out
    found = pickle.loads(pickle.dumps(text_dataset_from_directory(folder, **options)))
    assert samples(found) == samples(expected)
    assert (found.class_names or None, capsys.readouterr().out) == (expected.class_names, said)


def test_a_seed_splits_the_files_as_in_keras(folder):
    options = {"batch_size": None, "seed": 5, "validation_split": 0.3, "subset": "both"}
    expected = keras.utils.text_dataset_from_directory(folder, **options, format="grain")
    for ours, theirs in zip(text_dataset_from_directory(folder, **options), expected, strict=True):
        assert sorted(samples(ours)) == sorted(samples(theirs))


def test_without_shuffling_the_last_files_of_each_class_are_held_out(folder):
    options = {"shuffle": False, "validation_split": 0.25, "subset": "validation"}
    [(texts, labels)] = text_dataset_from_directory(folder, **options)
    assert (texts, labels.tolist()) == (("Mixed 3", "très\nlong", "pos 3"), [0, 1, 2])


def test_marked_encodings_are_recognised_and_others_are_asked_for(tmp_path):
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.txt").write_text("café", encoding)
    (tmp_path / "._utf-16.txt").write_bytes(b"\0\5\x16\7\xff")
    assert list(text_dataset_from_directory(tmp_path, None)) == [["café", "café"]]
    (tmp_path / "windows.txt").write_text("café", "cp1252")
    with pytest.raises(ValueError, match=r"windows.txt' is not utf-8 text.*encoding="):
        list(text_dataset_from_directory(tmp_path, None))
    assert text_dataset_from_directory(tmp_path, None, encoding="cp1252").dataset[2] == "café"


@pytest.mark.parametrize(
    ("sequences", "options"),
    [
        ([[], [1], (2, 3, 4), np.array([5.0, 6.0]), range(4), torch.tensor([7])], {}),
        ([[], []], {"value": -1}),
        ([[0.5, -1.5], [2.5]], {"dtype": "int32"}),
        ([[0.5, np.nan], [2.5]], {"dtype": "float32", "value": np.nan}),
        ([[], np.ones((3, 2)), [[2, 3]]], {"dtype": np.float64, "value": [8, 9]}),
        ([["a", "long"], ["c"]], {"dtype": object, "value": "<pad>"}),
    ],
)
def test_padding_is_that_of_keras(sequences, options):
    theirs = [one.tolist() if torch.is_tensor(one) else one for one in sequences]
    for maxlen, *ends in product([None, 1, 2, 6], ["pre", "post"], ["pre", "post"]):
        more = dict(zip(["padding", "truncating"], ends, strict=True)) | options
        expected = keras.utils.pad_sequences(theirs, maxlen, **more)
        np.testing.assert_array_equal(
            pad_sequences(sequences, maxlen, **more), expected, strict=True
        )


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([[0.5]], "dtype='float32'"),
        ([[2**40]], "int32, cannot hold"),
        ([1, 2], "a list or an array for each sample"),
        (["a sentence"], "preprocessing.Text"),
        ([[[1, 2]], [[1]]], "Only the length may differ"),
    ],
)
def test_padding_refuses_what_it_would_change(sequences, message):
    with pytest.raises(ValueError, match=message):
        pad_sequences(sequences)


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("scales", [False, True])
def test_the_windows_of_a_frame_are_read_by_column_name(batch_size, scales, tmp_path):
    def windows(rows):
        return timeseries_dataset_from_array(rows, rows[3:], 3, batch_size=batch_size)

    table = pd.DataFrame(SERIES * [1, -0.1], columns=["load", "heat"])
    swapped = windows(table[["heat", "load"]])
    names = ["preprocessor", "target_preprocessor"] * scales
    scalers = {name: kt.preprocessing.Standardize() for name in names}
    model = kt.Model(nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), **scalers)
    model.compile("adam", "mse")
    history = model.fit(windows(table), validation_data=swapped, verbose=0)
    model.save(tmp_path / "model.h5")
    model, plain = kt.load_model(tmp_path / "model.h5"), windows(table.to_numpy())

    assert history.history["val_loss"] == pytest.approx([model.evaluate(plain, verbose=0)])
    for data in (swapped, windows(table.assign(wind=1.0)[["wind", "heat", "load"]])):
        np.testing.assert_allclose(model.predict(data, verbose=0), model.predict(plain, verbose=0))
    assert getattr(swapped, "dataset", swapped)[0][0][0].tolist() == [-0.1, 0]
    with pytest.raises(ValueError, match=r"lacks the columns \['heat'\]"):
        model.predict(windows(table.rename(columns={"heat": "wind"})), verbose=0)
