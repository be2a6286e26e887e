"""The two entry points: they check arguments, list the files and assemble a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerastorch._base.messages import check_choice
from kerastorch._data import folders
from kerastorch._data.file_datasets import in_batches
from kerastorch.vision import _csv
from kerastorch.vision._dataset import ImageDataset, Transform, select_subset
from kerastorch.vision._decode import ImageReader

_LABEL_MODES = ("int", "categorical", "binary", "float", None)


def image_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: str | Sequence[float] | None = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    *,
    image_size: tuple[int, int] | None = (256, 256),
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    augmentation: Transform | None = None,
    transform: Transform | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
) -> Any:
    """Return an `ImageDataset` of the images in `directory`, which has one folder a class.

    An image is a float32 tensor of `(channels, height, width)` from 0 to 1, turned upright, then
    resized, then given to `augmentation`, then to `transform`.

    Args:
        directory: Holds `cat/1.jpg`, `dog/2.png` and so on. Hidden files are skipped.
        labels: `"inferred"` from the folders; `None`; or one number for each image, in the order
            of the `file_paths` that `labels=None` gives.
        label_mode: `"int"` for a class index, `"categorical"` for a one-hot vector, `"binary"`
            for `[0.]` or `[1.]`, `"float"` for `[number]`, or `None` for images alone.
        class_names: The classes to use, in the order of their indices. By default, all, sorted.
        color_mode: `"rgb"`, `"grayscale"` or `"rgba"`. Without alpha, clear pixels turn white.
        image_size: `(height, width)`, or `None` to keep each image's size.
        seed: Chooses the split. Calls with the same seed, or with none, split alike.
        validation_split: The share to hold out, in proportion from each class.
        subset: `"training"`, `"validation"`, or `"both"` for a pair of datasets.
        interpolation: `"bilinear"`, `"bicubic"` or `"nearest"`.
        follow_links: Whether to enter links to folders inside a class folder.
        crop_to_aspect_ratio: Crop the middle rather than stretch.
        pad_to_aspect_ratio: Pad with zeros rather than stretch.
        augmentation: Random changes, which the validation subset does not get.
        transform: What every subset gets, such as `v2.Normalize`.
        batch_size: Gives a `DataLoader` of such batches, as Keras does, in place of the dataset.
        shuffle: Whether that loader shuffles. The validation subset's never does.

    Example:
        >>> from PIL import Image
        >>> folder = getfixture("tmp_path")
        >>> for name in ("cat", "dog"):
        ...     (folder / name).mkdir()
        ...     Image.new("L", (40, 30)).save(folder / name / "1.png")
        >>> pets = image_dataset_from_directory(folder, image_size=(16, 16))
        >>> image, label = pets[1]
        >>> image.shape, pets.class_names[label]
        (torch.Size([3, 16, 16]), 'dog')
    """
    read = ImageReader(
        color_mode, image_size, interpolation, crop_to_aspect_ratio, pad_to_aspect_ratio
    )
    check_choice("label_mode", label_mode, _LABEL_MODES)
    root = folders.existing_folder(directory)
    files, targets, names, named = folders.labelled_files(
        folders.IMAGES, root, labels, label_mode, class_names, follow_links
    )
    dataset = ImageDataset(
        files, targets, names, label_mode, read, augmentation, transform, _named=named
    )
    dataset._check_contents(root)
    chosen = select_subset(dataset, validation_split, subset, seed)
    return in_batches(chosen, batch_size, shuffle and subset != "validation")


def image_dataset_from_csv(
    csv_file: str | os.PathLike[str],
    directory: str | os.PathLike[str] | None = None,
    *,
    file_column: str = "filename",
    label_column: str | Sequence[str] | None = "label",
    group_column: str | None = None,
    label_separator: str | None = None,
    encoding: str | None = None,
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    image_size: tuple[int, int] | None = (256, 256),
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    augmentation: Transform | None = None,
    transform: Transform | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
) -> Any:
    """Return an `ImageDataset` of the images that a CSV file lists, in the file's order.

    Arguments not listed here are those of `image_dataset_from_directory`.

    Args:
        csv_file: Separated by commas, semicolons, tabs or bars. Lines above the header are skipped.
        directory: Where the file names start from. By default, the CSV file's folder.
        file_column: The header of the file names. Case, spaces and underscores do not matter.
        label_column: The header of the labels, or `None` for images alone. It may also be a
            list with a column of 0 and 1 for each class: one-hot, or any for `"multi_label"`.
        group_column: The header of a patient's id, or its like. A split, here or in `fit`, keeps
            the images of one group on one side.
        label_separator: What parts the tags in a cell, for `"multi_label"`. By default, spaces.
        label_mode: Also `"multi_label"`, for a vector with a 1 for each of the image's classes.
        encoding: Needed only for a file that is neither UTF-8 nor UTF-16.
        class_names: All the classes, in the order of their indices. By default the labels are
            sorted, by value if all are numbers.

    Example:
        >>> from PIL import Image
        >>> folder = getfixture("tmp_path")
        >>> for name in ("1.png", "2.png"):
        ...     Image.new("L", (40, 30)).save(folder / name)
        >>> _ = (folder / "pets.csv").write_text("File name;Label\\n1.png;dog\\n2.png;cat\\n")
        >>> pets = image_dataset_from_csv(folder / "pets.csv")
        >>> pets.class_names, pets.targets
        (['cat', 'dog'], [1, 0])
    """
    read = ImageReader(
        color_mode, image_size, interpolation, crop_to_aspect_ratio, pad_to_aspect_ratio
    )
    check_choice("label_mode", label_mode, (*_LABEL_MODES, "multi_label"))
    path = Path(csv_file).expanduser()
    label_columns = _label_columns(label_column, label_mode, label_separator, class_names)
    grouped = [] if group_column is None else [group_column]
    rows = _csv.read_rows(path, [file_column, *label_columns, *grouped], encoding)
    groups = _csv.group_indices(rows) if grouped else None
    rows = [row._replace(cells=row.cells[: len(label_columns)]) for row in rows]
    files = _csv.image_paths(rows, folders.existing_folder(directory or path.parent))
    targets: list[Any] | None = None
    names: list[str] = []
    if label_columns and label_mode == "float":
        targets = _csv.numbers(rows)
    elif label_columns and not isinstance(label_column, str):
        read_flags = _csv.flag_indices if label_mode == "multi_label" else _csv.one_hot_indices
        targets, names = read_flags(rows, label_columns), label_columns
    elif label_columns and label_mode == "multi_label":
        targets, names = _csv.tag_indices(rows, label_separator, folders.as_names(class_names))
    elif label_columns:
        targets, names = _csv.class_indices(rows, folders.as_names(class_names))
    dataset = ImageDataset(
        files, targets, names, label_mode, read, augmentation, transform, groups=groups
    )
    dataset._check_contents(path)
    chosen = select_subset(dataset, validation_split, subset, seed)
    return in_batches(chosen, batch_size, shuffle and subset != "validation")


def _label_columns(
    column: str | Sequence[str] | None, mode: str | None, separator: str | None, class_names: Any
) -> list[str]:
    if separator is not None and not (
        separator and mode == "multi_label" and isinstance(column, str)
    ):
        raise ValueError(
            f"label_separator is {separator!r}. It is the text between the tags in one "
            "label_column, such as ';', and needs label_mode='multi_label'."
        )
    if column is None or mode is None:
        return []
    if isinstance(column, str):
        return [column]
    columns = [str(name) for name in column]
    if mode == "float" or class_names is not None or not 0 < len(set(columns)) == len(columns):
        raise ValueError(
            f"label_column is {columns}. A list names one column of 0 and 1 for each class, in "
            "order and once each. It goes with neither class_names nor label_mode='float'."
        )
    return columns
