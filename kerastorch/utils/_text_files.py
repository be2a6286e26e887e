"""A dataset from a folder of text files."""

import codecs
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerastorch._base.messages import check_choice, check_count
from kerastorch._base.stratifying import held_out_first
from kerastorch._data import folders
from kerastorch._data.file_datasets import FileDataset, in_batches, is_split


class TextDataset(FileDataset):
    """Text files that are read on demand, as `(text, label)`, or `text` without labels."""

    _noun = folders.TEXTS.noun


def _read_text(encoding: str | None, max_length: int | None, path: str) -> str:
    data = Path(path).read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = encoding or ("utf-16" if is_wide else "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"'{path}' is not {encoding} text ({error.reason} at byte {error.start}). Save it as "
            "UTF-8, or pass the files' encoding, such as encoding='cp1252'."
        ) from error
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")[:max_length]


def text_dataset_from_directory(
    directory: str | os.PathLike[str],
    labels: str | Sequence[int] | None = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    *,
    encoding: str | None = None,
    verbose: bool = True,
) -> Any:
    """Load labelled texts from a folder that has a subfolder of `.txt` files for each class.

    The files are read on demand, as Python strings. To turn them into ids, give the model a
    `preprocessor` such as `preprocessing.Text`. The model remembers the class names that it was
    trained on, so a test folder may lack some of the classes.

    Args:
        directory: The folder, laid out as `pos/1.txt`, `neg/2.txt` and so on. Hidden files are
            skipped, and so are files outside the class folders.
        labels: `"inferred"` to take the classes from the subfolders, or `None` for unlabelled
            files. It may also be a list with a class index for each file, in the order of the
            `file_paths` that `labels=None` gives.
        label_mode: The form of a label. `"int"` gives the class index, `"categorical"` a one-hot
            vector, `"binary"` `[0.0]` or `[1.0]` for two classes, and `None` no label.
        class_names: The subfolders to use, in the order of their class indices. By default, all of
            them in sorted order, and one that has no text file is an error.
        batch_size: The number of texts in a batch, or `None` to get a `Dataset` of single texts in
            the order of the files.
        max_length: The number of characters to keep from the start of each text. By default, all.
        shuffle: Whether the loader visits the files in a new random order in each pass. The
            validation subset is never shuffled.
        seed: The seed of the split and of the order. A seed holds out the same files as in Keras.
            Without one, the split is still the same on every call.
        validation_split: The fraction of the files to hold out, between 0 and 1. They are chosen at
            random, or with `shuffle=False` they are the last files of each class.
        subset: With `validation_split`, the part to return: `"training"`, `"validation"` or
            `"both"`.
        follow_links: Whether to follow symbolic links to folders inside a class folder.
        encoding: The encoding of the files. UTF-8, and UTF-16 with a byte order mark, need none.
        verbose: Whether to print how many files were found.

    Returns:
        A `DataLoader` of `(texts, labels)`, or with `batch_size=None` a `Dataset`. Either has the
        attributes `class_names` and `file_paths`. With `subset="both"`, a pair of them for training
        and validation.

    Example:
        >>> import pathlib, tempfile
        >>> from kerastorch.utils import text_dataset_from_directory
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for name, text in {"neg": "A dull film.", "pos": "A fine film."}.items():
        ...         pathlib.Path(folder, name).mkdir()
        ...         _ = pathlib.Path(folder, name, "1.txt").write_text(text)
        ...     reviews = text_dataset_from_directory(folder, shuffle=False)
        ...     texts, labels = next(iter(reviews))
        Found 2 files belonging to 2 classes.
        >>> reviews.class_names, list(texts), labels.tolist()
        (['neg', 'pos'], ['A dull film.', 'A fine film.'], [0, 1])
    """
    check_choice("label_mode", label_mode, ["int", "categorical", "binary", None])
    check_count("max_length", max_length, optional=True)
    root = folders.existing_folder(directory)
    files, targets, names, named = folders.labelled_files(
        folders.TEXTS, root, labels, label_mode, class_names, follow_links
    )
    read = partial(_read_text, encoding, max_length)
    dataset = TextDataset(files, targets, names, label_mode, read, _named=named)
    dataset._check_contents(root)
    if verbose:
        classes = f" belonging to {len(dataset.class_names)} classes" if dataset.targets else ""
        print(f"Found {len(dataset)} files{classes}.")
    chosen: Any = dataset
    if is_split(validation_split, subset):
        held_out = _held_out(dataset, validation_split or 0, (seed or 0) if shuffle else None)
        both = dataset._part(~held_out), dataset._part(held_out)
        chosen = both if subset == "both" else both[subset == "validation"]
    return in_batches(chosen, batch_size, shuffle and subset != "validation", seed)


def _held_out(dataset: TextDataset, share: float, seed: int | None) -> NDArray[np.bool_]:
    count, rows = int(share * len(dataset)), np.arange(len(dataset))
    classes = np.array(dataset.targets or [0] * len(dataset))
    if seed is None:  # Keras would hold out the last files, which are of one class.
        chosen = held_out_first(classes, rows[::-1])[0][:count]
    else:
        chosen = np.random.RandomState(seed).permutation(rows)[len(rows) - count :]
    if not count or not np.isin(classes, np.delete(classes, chosen)).all():
        raise ValueError(
            f"validation_split={share} would hold out {count} of {len(rows)} files, but validation "
            "needs at least 1, and each class one for training. Change it or seed, or add files."
        )
    return np.isin(rows, chosen)
