import os

import pytest
from torchvision.datasets import ImageFolder

from kerastorch.vision import image_dataset_from_directory


def test_files_and_classes_match_torchvision(write):
    folder = write("dog/b.png", "dog/a.PNG", "dog/puppies/c.png", "10/x.jpeg", "2/y.png", "C/z.png")
    dataset, reference = image_dataset_from_directory(folder), ImageFolder(folder)
    assert dataset.class_names == reference.classes
    assert list(zip(dataset.file_paths, dataset.targets, strict=True)) == reference.samples


def test_stray_files_and_folders_are_skipped(write):
    folder = write("cat/1.png", "cat/._1.png", "cat/.ipynb_checkpoints/1.png", "__MACOSX/cat/1.png")
    write(".thumbnails/1.png", ".DS_Store", "cat/.DS_Store", "cat/Thumbs.db", "README.txt")
    dataset = image_dataset_from_directory(folder)
    assert (dataset.class_names, dataset.file_paths) == (["cat"], [str(folder / "cat/1.png")])


def test_images_outside_the_class_folders_are_left_out_only_on_request(write):
    folder = write("cat/1.png", "lost.png")
    with pytest.raises(ValueError, match="1 images, such as .*lost.png.*class_names"):
        image_dataset_from_directory(folder)
    assert len(image_dataset_from_directory(folder, class_names=["cat"])) == 1


def test_class_names_set_the_order_and_may_be_fewer_or_more_than_the_folders(write):
    folder = write("cat/1.png", "dog/1.png", "dog/2.png")
    assert image_dataset_from_directory(folder, class_names=["dog", "cat"]).targets == [0, 0, 1]
    assert image_dataset_from_directory(folder, class_names=["dog"]).targets == [0, 0]
    more = image_dataset_from_directory(folder, class_names=["ant", "cat", "dog"])
    assert more.targets == [1, 2, 2]


def test_labels_can_be_given_or_left_out(write):
    folder = write("b.png", "a.png", "sub/a.png")
    unlabelled = image_dataset_from_directory(folder, labels=None, image_size=(2, 3))
    assert unlabelled.file_paths == [str(folder / name) for name in ("a.png", "b.png", "sub/a.png")]
    assert unlabelled[0].shape == (3, 2, 3)
    given = image_dataset_from_directory(folder, [2, 0, 1])
    assert (given[0][1], given.class_names) == (2, ["0", "1", "2"])
    assert image_dataset_from_directory(folder, [2.5, 0, 1], "float")[0][1].tolist() == [2.5]


def test_links_inside_a_class_are_followed_on_request(write):
    folder = write("pets/cat/1.png", "elsewhere/2.png")
    (folder / "pets/cat/more").symlink_to(folder / "elsewhere")
    assert len(image_dataset_from_directory(folder / "pets")) == 1
    assert len(image_dataset_from_directory(folder / "pets", follow_links=True)) == 2


def test_a_relative_folder_is_still_read_after_a_change_of_folder(write, monkeypatch):
    monkeypatch.chdir(write("pets/cat/1.png"))
    dataset = image_dataset_from_directory("pets")
    os.chdir("pets")
    assert dataset[0][0].shape == (3, 256, 256)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["1.png"], {}, "no subfolders.*labels=None"),
        (["notes.txt"], {"labels": None}, "no images"),
        (["cat/1.png", "dog/notes.txt"], {}, r"\['dog'\].*hold no images"),
        (["train/cat/1.png", "val/cat/1.png"], {}, "rather than classes.*train"),
        (["cat/1.png", "dog/1.png"], {"class_names": ["Cat", "dog"]}, "'Cat'.*'cat'"),
        (["cat/1.png"], {"class_names": ["cat", "cat"]}, "each class once"),
        (["cat/1.png"], {"label_mode": "binary"}, "needs 2 classes"),
        (["cat/1.png"], {"label_mode": "sparse"}, "label_mode must be"),
        (["cat/1.png"], {"label_mode": "float"}, "a number for each file"),
        (["cat/1.png"], {"labels": [0, 1]}, "2 entries for 1 images"),
        (["cat/1.png"], {"labels": [0.5]}, "not a class index"),
        (["cat/1.png"], {"labels": ["cat"]}, "not a class index"),
        (["cat/1.png"], {"color_mode": "grey"}, "grayscale"),
        (["cat/1.png"], {"image_size": (8, 8, 3)}, r"\(height, width\)"),
        (["cat/1.png"], {"crop_to_aspect_ratio": True, "pad_to_aspect_ratio": True}, "Pick one"),
        (["cat/1.png"], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_a_wrong_folder_or_argument_is_an_error_with_the_fix(write, files, options, message):
    with pytest.raises(ValueError, match=message):
        image_dataset_from_directory(write(*files), **options)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder .*nowhere"):
        image_dataset_from_directory(tmp_path / "nowhere")
