"""The two entry points: they check arguments, list the files and assemble a dataset."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerastorch._base.docstrings import SharedArgs
from kerastorch._base.messages import check_choice
from kerastorch._data import folders
from kerastorch._data.file_datasets import in_batches
from kerastorch.vision import _csv
from kerastorch.vision._dataset import ImageDataset, Transform, select_subset
from kerastorch.vision._decode import ImageReader

_LABEL_MODES = ("int", "categorical", "binary", "float", None)
_image_args = SharedArgs("""
    color_mode: `"rgb"`, `"grayscale"` or `"rgba"`, for 3, 1 or 4 channels.
    image_size: The `(height, width)` to resize to. `None` keeps each image's size, for example
        when `augmentation` has a `RandomResizedCrop`.
    seed: The seed of the split. The same files with the same seed, or with none, always split in
        the same way.
    validation_split: The fraction of the images to hold out, between 0 and 1. The split is
        stratified by class, and leaves each class at least one training image.
    subset: With `validation_split`, the part to return: `"training"`, `"validation"` or `"both"`.
    interpolation: The method of resizing: `"bilinear"`, `"bicubic"` or `"nearest"`.
    crop_to_aspect_ratio: Whether to crop the center of an image instead of stretching it.
    pad_to_aspect_ratio: Whether to pad an image with zeros instead of stretching it.
    augmentation: A function that changes a training image at random, such as torchvision's
        `v2.RandomHorizontalFlip()`. It gets the resized float tensor, so leave out `ToTensor`.
        Validation images skip it.
    transform: A function that every image goes through after `augmentation`, such as
        `v2.Normalize(mean, std)`. If labelled images are split, a transform that is random is an
        error, since it would distort the validation images.
    batch_size: Pass it to get a `DataLoader` with batches of this size. By default you get a
        dataset of single images, which `fit` batches itself.
    shuffle: With `batch_size`, whether the loader visits the images in a new random order in each
        pass. The validation subset is never shuffled.
""")


@_image_args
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
    """Load labelled images from a folder that has a subfolder for each class.

    Each image is a float32 tensor of shape `(channels, height, width)` with values from 0 to 1, so
    the network needs no rescaling layer. Keras's function differs here: it gives batches, with the
    channels last and values from 0 to 255. `ImageDataset` describes how the files are read.

    Args:
        directory: The folder, laid out as `cat/1.jpg`, `dog/2.png` and so on. Class folders are
            searched at any depth. Hidden files, `__MACOSX` and files without an image's extension
            are skipped.
        labels: `"inferred"` to take the classes from the subfolders, or `None` for unlabelled
            images. It may also be a list with a class index or a number for each image, in the
            order of the `file_paths` that `labels=None` gives.
        label_mode: The form of a label. `"int"` gives the class index, `"categorical"` a one-hot
            vector, `"binary"` `[0.0]` or `[1.0]` for two classes, and `None` no label. `"float"`
            gives `[number]` for regression, from a list of `labels`.
        class_names: The subfolders to use, in the order of their class indices. By default, all of
            them in sorted order. An empty subfolder, or an image outside the subfolders, is then an
            error.
        follow_links: Whether to follow symbolic links to folders inside a class folder.

    Returns:
        An `ImageDataset`, or with `batch_size` a `DataLoader`. Either has the attributes
        `class_names` and `file_paths`. With `subset="both"`, a pair of them for training and
        validation.

    Example:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> from torchvision.transforms import v2
        >>> from kerastorch.vision import image_dataset_from_directory
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name in ("cat", "dog"):
        ...         pathlib.Path(folder, name).mkdir()
        ...         for index in range(5):
        ...             Image.new("RGB", (60, 40)).save(f"{folder}/{name}/{index}.jpg")
        ...     training, validation = image_dataset_from_directory(
        ...         folder,
        ...         image_size=(32, 32),
        ...         validation_split=0.2,
        ...         subset="both",
        ...         augmentation=v2.RandomHorizontalFlip(),
        ...     )
        ...     image, label = training[0]
        >>> len(training), len(validation), image.shape, training.class_names[label]
        (8, 2, torch.Size([3, 32, 32]), 'cat')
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


@_image_args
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
    """Load the images that a CSV file lists, with their labels, in the order of the file.

    Each image is a float32 tensor of shape `(channels, height, width)` with values from 0 to 1.
    `ImageDataset` describes how the files are read.

    The CSV file is checked first, and an error names the line at fault. It is an error if an image
    is missing or listed twice, if a row has too many cells or an open quote, or if a label is
    missing or is a spreadsheet error such as `#DIV/0!`. So are labels that look like mistakes:
    spellings that differ only as `Dog` and `dog` do, lists of tags, or a single word among numbers.
    If those really are classes, list all the classes in `class_names`.

    Args:
        csv_file: The path of a file whose cells are separated by commas, semicolons, tabs or
            vertical bars. Blank rows, and title lines above the header, are skipped.
        directory: The folder that the file names are relative to. By default, the CSV file's
            folder.
        file_column: The header of the column of file names. Case, spaces, hyphens and underscores
            do not matter in any header. A file name may use backslashes, and may omit its extension
            if only one image has that name.
        label_column: The header of the column of labels, or `None` for unlabelled images. It may
            also be a list of headers, one for each class, whose columns hold 0 or 1. Each row must
            then have exactly one 1, unless `label_mode="multi_label"`.
        group_column: The header of a column of ids, such as a patient's. Any validation split, here
            or in `fit`, then keeps all the images of a group on the same side, and comes as close
            to its fraction as whole groups allow. A group is stratified by its rarest class. Ids
            such as `P7` and `p7`, or `7` and `007`, are the same group, and a missing id is an
            error.
        label_separator: With `label_mode="multi_label"`, the text between the tags in a cell. By
            default, tags are split at whitespace. An empty cell has no tags.
        encoding: The encoding of the CSV file. UTF-8, and UTF-16 with a byte order mark, need none.
        label_mode: The form of a label. `"int"` gives the class index, `"categorical"` a one-hot
            vector, `"binary"` `[0.0]` or `[1.0]` for two classes, `"float"` `[number]` for
            regression, and `None` no label. `"multi_label"` gives a vector with a 1 for each of the
            image's tags, for the loss `"bce"`. Its split is stratified by each image's rarest tag.
        class_names: All the classes, in the order of their indices. By default, the labels in
            sorted order, by value if all of them are numbers.

    Returns:
        An `ImageDataset`, or with `batch_size` a `DataLoader`. Either has the attributes
        `class_names` and `file_paths`. With `subset="both"`, a pair of them for training and
        validation.

    Example:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> from kerastorch.vision import image_dataset_from_csv
        >>> rows = ["filename,species,tags", "1.png,dog,indoor asleep", "2.png,cat,asleep"]
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name in ("1.png", "2.png"):
        ...         Image.new("RGB", (60, 40)).save(f"{folder}/{name}")
        ...     path = pathlib.Path(folder, "pets.csv")
        ...     with path.open("w") as file:
        ...         for row in rows:
        ...             print(row, file=file)
        ...     pets = image_dataset_from_csv(path, label_column="species")
        ...     tagged = image_dataset_from_csv(path, label_column="tags", label_mode="multi_label")
        ...     image, tags = tagged[1]
        >>> pets.class_names, pets.targets
        (['cat', 'dog'], [1, 0])
        >>> tagged.class_names, tags.tolist()
        (['asleep', 'indoor'], [1.0, 0.0])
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
