"""The two entry points: they check arguments, list the files and assemble a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerastorch._base.messages import check_choice
from kerastorch.vision import _csv, _folders
from kerastorch.vision._dataset import ImageDataset, Transform, in_batches, select_subset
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
    root, names = _existing_folder(directory), _as_names(class_names)
    targets: list[Any] | None
    named = isinstance(labels, str) or names is not None
    if labels is None or label_mode is None:
        files, targets, names = _folders.images_under(root, follow_links), None, []
    elif not isinstance(labels, str):
        files = _folders.images_under(root, follow_links)
        targets, names = _given_labels(labels, len(files), label_mode, names)
    elif labels == "inferred" and label_mode != "float":
        by_class = _folders.images_by_class(root, names, follow_links)
        files = [file for group in by_class.values() for file in group]
        targets = [index for index, group in enumerate(by_class.values()) for _ in group]
        names = list(by_class)
    else:
        raise ValueError(
            f"labels is {labels!r} and label_mode is {label_mode!r}. Pass labels='inferred' for "
            "classes named by folders, None for no labels, or a list with a number for each image."
        )
    dataset = ImageDataset(files, targets, names, label_mode, read, augmentation, transform, named)
    _check_contents(dataset, root)
    chosen = select_subset(dataset, validation_split, subset, seed)
    return in_batches(chosen, batch_size, shuffle and subset != "validation")


def image_dataset_from_csv(
    csv_file: str | os.PathLike[str],
    directory: str | os.PathLike[str] | None = None,
    *,
    file_column: str = "filename",
    label_column: str | Sequence[str] | None = "label",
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
        label_column: The header of the labels, or `None` for images alone. For
            `label_mode="multi_label"`, also a list of columns that hold 0 or 1.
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
    rows = _csv.read_rows(path, [file_column, *label_columns], encoding)
    files = _csv.image_paths(rows, _existing_folder(directory or path.parent))
    targets: list[Any] | None = None
    names: list[str] = []
    if label_columns and label_mode == "float":
        targets = _csv.numbers(rows)
    elif label_columns and not isinstance(label_column, str):
        targets, names = _csv.flag_indices(rows, label_columns), label_columns
    elif label_columns and label_mode == "multi_label":
        targets, names = _csv.tag_indices(rows, label_separator, _as_names(class_names))
    elif label_columns:
        targets, names = _csv.class_indices(rows, _as_names(class_names))
    dataset = ImageDataset(files, targets, names, label_mode, read, augmentation, transform)
    _check_contents(dataset, path)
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
    if (
        mode != "multi_label"
        or class_names is not None
        or not 0 < len(set(columns)) == len(columns)
    ):
        raise ValueError(
            f"label_column is {columns}. A list names one column of 0 and 1 for each class, in "
            "order and once each. It needs label_mode='multi_label', and no class_names."
        )
    return columns


def _existing_folder(directory: str | os.PathLike[str]) -> Path:
    # Absolute, so that the images are still found after the program changes its folder.
    folder = Path(directory).expanduser().absolute()
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder '{folder}'. Pass the folder of the images.")
    return folder


def _as_names(class_names: Sequence[str] | None) -> list[str] | None:
    if class_names is None:
        return None
    names = [str(name) for name in class_names]
    if isinstance(class_names, str | set) or len(set(names)) < len(names):
        raise ValueError(f"class_names is {class_names!r}. Pass a list that has each class once.")
    return names


def _given_labels(
    labels: Sequence[float], images: int, label_mode: str, names: list[str] | None
) -> tuple[list[Any], list[str]]:
    if len(labels) != images:
        raise ValueError(
            f"labels has {len(labels)} entries for {images} images. Pass one for each image, "
            "in the order of the file_paths that labels=None gives."
        )
    if label_mode == "float":
        return [float(label) for label in labels], []
    for label in labels:
        if isinstance(label, str) or label % 1 or label < 0 or (names and label >= len(names)):
            raise ValueError(
                f"labels has {label!r}, which is not a class index. Number the classes from 0, "
                "in the order of any class_names, or pass label_mode='float' for regression."
            )
    targets = [int(label) for label in labels]
    return targets, names or [str(index) for index in range(max(targets, default=0) + 1)]


def _check_contents(dataset: ImageDataset, source: Path) -> None:
    if not dataset.file_paths:
        raise ValueError(f"Found no images in '{source}'. Check that it is the one you meant.")
    if dataset.label_mode == "binary" and dataset.targets and len(dataset.class_names) != 2:
        raise ValueError(
            f"label_mode='binary' needs 2 classes, but '{source}' has {dataset.class_names}. "
            "Use label_mode='int', or name the two in class_names."
        )
