"""Finding files and their classes in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class FileKind(NamedTuple):
    noun: str
    extensions: tuple[str, ...]
    # Collections of text, such as IMDB's, keep a README.txt or lists beside their class folders.
    allows_loose_files: bool

    def has(self, name: str) -> bool:
        return name.lower().endswith(self.extensions) and not _is_stray(name)


# HEIC needs a Pillow plug-in. It is listed so that such photos are an error, not left out unseen.
_IMAGE_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
IMAGES = FileKind("images", _IMAGE_EXTENSIONS, allows_loose_files=False)
TEXTS = FileKind("text files", (".txt",), allows_loose_files=True)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def labelled_files(
    kind: FileKind,
    root: Path,
    labels: str | Sequence[float] | None,
    label_mode: str | None,
    class_names: Sequence[str] | None,
    follow_links: bool,
) -> tuple[list[str], list[Any] | None, list[str], bool]:
    """Return the files, their targets, the classes, and whether those have real names."""
    names = as_names(class_names)
    if labels is None or label_mode is None:
        return _files_under(kind, root, follow_links), None, [], True
    if not isinstance(labels, str):
        files = _files_under(kind, root, follow_links)
        return files, *_given_labels(kind, labels, len(files), label_mode, names), names is not None
    if labels != "inferred" or label_mode == "float":
        raise ValueError(
            f"labels is {labels!r} and label_mode is {label_mode!r}. Pass labels='inferred' for "
            "classes named by folders, None for no labels, or a list with a number for each file."
        )
    by_class = _files_by_class(kind, root, names, follow_links)
    targets = [index for index, group in enumerate(by_class.values()) for _ in group]
    return [file for group in by_class.values() for file in group], targets, list(by_class), True


def existing_folder(directory: str | os.PathLike[str]) -> Path:
    # Absolute, so that the files are still found after the program changes its folder.
    folder = Path(directory).expanduser().absolute()
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder '{folder}'. Pass the folder of the files.")
    return folder


def as_names(class_names: Sequence[str] | None) -> list[str] | None:
    if class_names is None:
        return None
    names = [str(name) for name in class_names]
    if isinstance(class_names, str | set) or len(set(names)) < len(names):
        raise ValueError(f"class_names is {class_names!r}. Pass a list that has each class once.")
    return names


def _given_labels(
    kind: FileKind, labels: Sequence[float], files: int, label_mode: str, names: list[str] | None
) -> tuple[list[Any], list[str]]:
    if len(labels) != files:
        raise ValueError(
            f"labels has {len(labels)} entries for {files} {kind.noun}. Pass one for each, "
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


def _files_under(kind: FileKind, folder: Path, follow_links: bool) -> list[str]:
    """Return the files at any depth, in an order that every system agrees on."""
    found: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=follow_links):
        folders[:] = [name for name in folders if not _is_stray(name)]
        found += [os.path.join(parent, name) for name in files if kind.has(name)]
    return sorted(found, key=os.path.split)


def _files_by_class(
    kind: FileKind, directory: Path, class_names: Sequence[str] | None, follow_links: bool
) -> dict[str, list[str]]:
    """Return the files of each class, with the classes in the order of their indices."""
    entries = sorted(os.listdir(directory))
    folders = [name for name in entries if (directory / name).is_dir() and not _is_stray(name)]
    if not folders:
        raise ValueError(
            f"'{directory}' has no subfolders, but the classes come from them, such as cat/ and "
            "dog/. Pass the folder that holds the class folders, or labels=None for unlabelled "
            + kind.noun
            + (", or use image_dataset_from_csv." if kind is IMAGES else ".")
        )
    names = folders if class_names is None else class_names
    # Some of the folders, or more classes than this folder has, can be meant. Both is a typo.
    absent, unlisted = set(names) - set(folders), set(folders) - set(names)
    if absent and unlisted:
        raise ValueError(
            f"class_names has {sorted(absent)}, which are not folders of '{directory}', and "
            f"lacks its folders {sorted(unlisted)}. Spell each class as its folder is spelled."
        )
    found = {
        name: [] if name in absent else _files_under(kind, directory / name, follow_links)
        for name in names
    }
    if class_names is None:
        loose = [name for name in entries if kind.has(name) and name not in folders]
        _check_inferred_classes(kind, directory, found, [] if kind.allows_loose_files else loose)
    return found


def _check_inferred_classes(
    kind: FileKind, directory: Path, found: dict[str, list[str]], loose: list[str]
) -> None:
    if empty := [name for name, files in found.items() if not files]:
        raise ValueError(
            f"The folders {empty} of '{directory}' hold no {kind.noun} "
            f"({', '.join(kind.extensions)}). Remove them, or list the classes in class_names."
        )
    if {name.lower() for name in found} <= _SPLIT_NAMES:
        raise ValueError(
            f"The folders of '{directory}' are {list(found)}, which are parts of a dataset "
            f"rather than classes. Pass one of them, such as '{directory / next(iter(found))}'. "
            "If they are classes, list them in class_names."
        )
    if loose:
        raise ValueError(
            f"{len(loose)} images, such as '{directory / loose[0]}', are in no class folder, so "
            "they have no label. Move them into one. To leave them out, list the classes in "
            "class_names."
        )


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _raise(error: OSError) -> None:
    """Stop at a folder that cannot be listed, which `os.walk` would skip in silence."""
    raise error
