"""Classes go by name from training to evaluation, and an image may have several."""

import pickle
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset

from kerastorch import Model
from kerastorch.vision import image_dataset_from_csv, image_dataset_from_directory

SMALL = {"image_size": (2, 2)}


def folders(root, shades, **options):
    for name, shade in shades.items():
        (root / name).mkdir(parents=True)
        Image.new("L", (2, 2), shade).save(root / name / "1.png")
    return image_dataset_from_directory(root, **SMALL, **options)


class Perfect(nn.Module):
    """Gives the class whose shade of grey is nearest."""

    def __init__(self, shades):
        super().__init__()
        self.shades = nn.Parameter(torch.tensor(shades) / 255)

    def forward(self, x):
        return -(x[:, 0, 0, :1] - self.shades).abs()


def fitted(shades, training, **options):
    model = Model(Perfect(shades))
    model.compile("sgd", "cross_entropy", ["accuracy"], learning_rate=1e-9)
    model.fit(training, verbose=0, **options)
    return model


def accuracy(model, data):
    return model.evaluate(data, verbose=0, return_dict=True)["accuracy"]


@pytest.mark.parametrize("label_mode", ["int", "categorical"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda data: data,
        lambda data: DataLoader(Subset(data, [1, 0]), batch_size=2),
        lambda data: ConcatDataset([data, data]),
    ],
)
def test_validation_images_that_lack_a_class_are_scored_by_name(tmp_path, wrap, label_mode):
    training = folders(tmp_path / "train", {"a": 0, "b": 100, "c": 200}, label_mode=label_mode)
    held_out = folders(tmp_path / "val", {"a": 0, "c": 200}, label_mode=label_mode)
    model = fitted([0, 100, 200], training, validation_data=wrap(held_out))
    assert model.history.history["val_accuracy"] == [1.0]
    assert (held_out.class_names, held_out.targets) == (["a", "c"], [0, 1])


def test_numbered_folders_and_a_csv_file_agree_also_after_saving_and_pickling(tmp_path):
    training = folders(tmp_path / "train", {str(i): 20 * i for i in range(12)})
    lines = "".join(f"train/{i}/1.png,{i}\n" for i in range(12))
    (tmp_path / "a.csv").write_text(f"filename,label\n{lines}")
    listed = image_dataset_from_csv(tmp_path / "a.csv", **SMALL)
    model = fitted([20 * int(name) for name in training.class_names], training)
    model.save(tmp_path / "model.h5")
    for one in (model, Model.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))):
        assert accuracy(one, listed) == 1.0


def test_a_class_that_training_lacks_is_an_error(tmp_path):
    model = fitted([0, 100], folders(tmp_path / "train", {"a": 0, "b": 100}))
    with pytest.raises(ValueError, match=r"classes \['z'\].*trained on \['a', 'b'\]"):
        accuracy(model, folders(tmp_path / "val", {"a": 0, "z": 100}))


def test_a_later_fit_keeps_the_indices_of_known_classes_or_brings_its_own(tmp_path):
    model = fitted([0, 100, 200], folders(tmp_path / "all", {"a": 0, "b": 100, "c": 200}))
    some = folders(tmp_path / "some", {"b": 100, "c": 200})
    assert model.fit(some, verbose=0).history["accuracy"] == [1.0]
    others = folders(tmp_path / "others", {"x": 0, "y": 100})
    model.fit(others, verbose=0)
    assert accuracy(model, others) == 1.0


def test_labels_given_as_indices_stay_indices(tmp_path):
    model = fitted([0, 100], folders(tmp_path, {"a": 0, "b": 100}))
    assert accuracy(model, image_dataset_from_directory(tmp_path, [0, 1], **SMALL)) == 1.0


def table(folder, header, cells, **options):
    for index in range(len(cells)):
        Image.new("L", (2, 2)).save(folder / f"a{index}.png")
    lines = "".join(f"a{index},{cell}\n" for index, cell in enumerate(cells))
    (folder / "a.csv").write_text(f"id,{header}\n{lines}")
    return image_dataset_from_csv(folder / "a.csv", file_column="id", **SMALL, **options)


def test_an_id_means_the_one_image_with_that_stem(tmp_path):
    (tmp_path / "a0.json").touch()
    assert table(tmp_path, "label", ["x"]).file_paths == [str(tmp_path / "a0.png")]
    Image.new("L", (2, 2)).save(tmp_path / "a0.jpg")
    with pytest.raises(ValueError, match=r"Line 2 .*\['a0.jpg', 'a0.png'\]"):
        table(tmp_path, "label", ["x"])


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("label", ["wood  mist", "wood", ""], {}),
        ("label", ["wood | mist|", "wood|wood", ""], {"label_separator": "|"}),
        ("Wood,mist", ["1,TRUE", "1E+00,0", "0,0"], {"label_column": ["mist", "wood"]}),
    ],
)
def test_tags_and_columns_give_a_vector_with_a_one_for_each_class(tmp_path, header, cells, options):
    data = table(tmp_path, header, cells, label_mode="multi_label", **options)
    assert data.class_names == ["mist", "wood"]
    assert [data[index][1].tolist() for index in range(3)] == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_a_split_leaves_a_rare_tag_in_training(tmp_path, seed):
    options = {"validation_split": 0.7, "subset": "training", "seed": seed}
    data = table(tmp_path, "label", ["a"] * 9 + ["a rare"], label_mode="multi_label", **options)
    assert (0, 1) in data.targets


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["mist wood", "wood mist"], "Line 3 .*multi_label"),
        (["mist", "wood", "mist;wood"], "Line 4 .*multi_label"),
        (["1", "2", "tbd", "1"], "Line 4 .*others are numbers"),
    ],
)
def test_labels_that_are_probably_no_classes_are_an_error(tmp_path, cells, message):
    with pytest.raises(ValueError, match=message):
        table(tmp_path, "label", cells)
    assert len(table(tmp_path, "label", ["red fox", "red deer", "fox"]).class_names) == 3
    assert table(tmp_path, "label", cells, class_names=sorted(set(cells))).targets
    many = ["baseball bat", "baseball", "bat", *(f"class{index}" for index in range(20))]
    assert len(table(tmp_path, "label", many).class_names) == 23


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1", "#DIV/0!", "2"], {}, "Line 3 .*#DIV/0!"),
        (["a;b"], {"label_mode": "multi_label"}, "Line 2 .*label_separator=';'"),
        (["a b", "A"], {"label_mode": "multi_label"}, "Line 3 .*Spell them alike"),
        (["1", "-1"], {"label_mode": "multi_label", "label_column": ["label"]}, "Line 3 .*0 or 1"),
        (["1", "0"], {"label_column": ["label"]}, "Line 3 .*a 1 in 0 of the columns"),
        (["a"], {"label_separator": ";"}, "needs label_mode='multi_label'"),
    ],
)
def test_bad_labels_are_refused_with_the_line_or_the_fix(tmp_path, cells, options, message):
    with pytest.raises(ValueError, match=message):
        table(tmp_path, "label", cells, **options)


def test_a_jpeg_with_a_mistyped_exif_tag_is_read_upright(tmp_path):
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text
    Image.new("RGB", (8, 4)).save(tmp_path / "1.jpg", exif=exif + bytes(4))
    assert image_dataset_from_directory(tmp_path, None, image_size=None)[0].shape == (3, 8, 4)


def test_a_16_bit_image_stays_between_0_and_1_under_bicubic(tmp_path):
    Image.fromarray(np.tile(np.uint16([0, 0, 65535, 65535]), (4, 2))).save(tmp_path / "1.png")
    options = {"image_size": (9, 21), "interpolation": "bicubic"}
    image = image_dataset_from_directory(tmp_path, None, **options)[0]
    assert (image.min(), image.max()) == (0, 1)
