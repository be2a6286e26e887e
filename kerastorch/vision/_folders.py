"""Finding image files and their classes in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path

# HEIC needs a Pillow plug-in. It is listed so that such photos are an error, not left out unseen.
_EXTENSIONS = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def images_under(folder: Path, follow_links: bool) -> list[str]:
    """Return the image files at any depth, in an order that every system agrees on."""
    found: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=follow_links):
        folders[:] = [name for name in folders if not _is_stray(name)]
        found += [os.path.join(parent, name) for name in files if is_image(name)]
    return sorted(found, key=os.path.split)


def images_by_class(
    directory: Path, class_names: Sequence[str] | None, follow_links: bool
) -> dict[str, list[str]]:
    """Return the image files of each class, with the classes in the order of their indices."""
    entries = sorted(os.listdir(directory))
    folders = [name for name in entries if (directory / name).is_dir() and not _is_stray(name)]
    if not folders:
        raise ValueError(
            f"'{directory}' has no subfolders, but the classes come from them: cat/1.jpg, "
            "dog/2.jpg. Pass the folder that holds the class folders, or labels=None for "
            "unlabelled images, or use image_dataset_from_csv."
        )
    names = folders if class_names is None else class_names
    # Some of the folders, or more classes than this folder has, can be meant. Both is a typo.
    absent, unlisted = set(names) - set(folders), set(folders) - set(names)
    if absent and unlisted:
        raise ValueError(
            f"class_names has {sorted(absent)}, which are not folders of '{directory}', and "
            f"lacks its folders {sorted(unlisted)}. Spell each class as its folder is spelled."
        )
    images = {
        name: [] if name in absent else images_under(directory / name, follow_links)
        for name in names
    }
    if class_names is None:
        loose = [name for name in entries if is_image(name) and name not in folders]
        _check_inferred_classes(directory, images, loose)
    return images


def _check_inferred_classes(
    directory: Path, images: dict[str, list[str]], loose: list[str]
) -> None:
    if empty := [name for name, files in images.items() if not files]:
        raise ValueError(
            f"The folders {empty} of '{directory}' hold no images ({', '.join(_EXTENSIONS)}). "
            "Remove them, or list the classes you want in class_names."
        )
    if {name.lower() for name in images} <= _SPLIT_NAMES:
        raise ValueError(
            f"The folders of '{directory}' are {list(images)}, which are parts of a dataset "
            f"rather than classes. Pass one of them, such as '{directory / next(iter(images))}'. "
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


def is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS) and not _is_stray(name)


def _raise(error: OSError) -> None:
    """Stop at a folder that cannot be listed, which `os.walk` would skip in silence."""
    raise error
