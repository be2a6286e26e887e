"""Keras's names for the arguments of saving and loading."""

from kerastorch._base.files import PathLike


def one_path(path: PathLike | None, filepath: PathLike | None) -> PathLike:
    if path is not None and filepath is not None:
        raise TypeError(f"Got path={path!r} and its other name, filepath={filepath!r}. Keep one.")
    if (given := filepath if path is None else path) is None:
        raise TypeError("The path of the file is missing. Pass one, such as 'model.h5'.")
    return given
