"""Each kind of `X`, with its check: arrays, `Inputs` and datasets."""

import re
from collections.abc import KeysView, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing, check_array, indexable
from sklearn.utils.validation import validate_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from kerastorch._base.isolation import seeded
from kerastorch._base.tree import describe

# How NumPy, pandas, Arrow and polars begin the names of such dtypes.
_DATES = re.compile("date|time|duration|period", re.IGNORECASE)
_CPU = torch.device("cpu")


class DatasetRows(Dataset[Any]):
    """Some rows of a dataset. It gives each one's inputs, and then its entry in each of `extra`."""

    def __init__(self, dataset: Any, rows: Any = None, extra: tuple[Any, ...] = ()) -> None:
        self._dataset, self._extra = dataset, extra
        self._rows = np.arange(len(dataset)) if rows is None else rows
        self.shape = (len(self._rows),)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return self._parts(index)[0], *(column[index] for column in self._extra)

    def _parts(self, index: int) -> tuple[Any, ...]:
        item = self._dataset[int(self._rows[index])]
        parts = tuple(item) if isinstance(item, tuple | list) else (item,)
        if not 1 <= len(parts) <= 3:
            raise ValueError(
                "A dataset's sample must be x, (x, y) or (x, y, sample_weight), but got "
                f"{describe(item)}. Put several inputs in a dict or a tuple of their own."
            )
        return parts

    def take(self, index: NDArray[Any]) -> "DatasetRows":
        return DatasetRows(self._dataset, self._rows[index])

    def joined(self, *extra: Any) -> "DatasetRows":
        return DatasetRows(
            self._dataset, self._rows, tuple(one for one in extra if one is not None)
        )

    def inputs(self, count: int) -> list[Any]:
        """Return the inputs of the first samples."""
        with seeded(0, _CPU):  # Reading may draw random augmentations.
            return [self._parts(row)[0] for row in range(min(count, len(self)))]

    def stacked(self, count: int) -> Any:
        """Return the first inputs as one batch."""
        batch = default_collate(self.inputs(count))
        return tuple(batch) if isinstance(batch, list) else batch

    def targets(self, y: Any, weight: Any) -> tuple[Any, Any]:
        """Return `y` and `weight`, or in place of `None` the samples' own, if they have them."""
        given = [y, weight]
        with seeded(0, _CPU):
            width = len(self._parts(0))
            if wanted := [place for place in range(width - 1) if given[place] is None]:
                tails = [self._parts(row)[1:] for row in range(len(self))]
        for place in wanted:
            values = (tail[place] for tail in tails)
            given[place] = np.array([v.tolist() if torch.is_tensor(v) else v for v in values])
        if width == 3 and weight is None and given[1].dtype.kind != "f":
            raise ValueError(
                "A sample's third entry is its sample_weight, but here it is no float. If it is "
                "the label, nest the inputs: ((a, b), label)."
            )
        return given[0], given[1]


def wrap_dataset(X: Any) -> Any:
    """Return a dataset as `DatasetRows`, and anything else as it is."""
    if isinstance(X, DataLoader | IterableDataset):
        raise TypeError(
            f"X is {describe(X)}, but an estimator needs rows that it can count and pick. Pass "
            "arrays or a map-style Dataset, such as loader.dataset, or use kerastorch.Model."
        )
    if isinstance(X, DatasetRows) or not (isinstance(X, Dataset) or _is_list_of_samples(X)):
        return X
    samples = DatasetRows(X)
    if not len(samples):
        raise ValueError("The dataset has no rows. Pass at least one sample.")
    return samples


def _is_list_of_samples(X: Any) -> bool:
    """scikit-learn's splits hand a dataset's rows on as a list."""
    if not isinstance(X, list) or not X or not isinstance(X[0], tuple | Mapping):
        return False
    if isinstance(X[0], Mapping):
        return True
    first, *rest = X[0] or [()]
    if isinstance(first, np.ndarray):  # Unless they are the rows of an array with three axes.
        return any(np.shape(part) != first.shape for part in rest)
    return isinstance(first, Mapping) or any(map(torch.is_tensor, _flat(first)))


def _flat(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]


class Inputs:
    """Several named inputs as one `X`, which scikit-learn can split by rows.

    Each input goes to the parameter of the module's `forward` that has its name. The module's class
    or function then gets `n_features` and `input_shape` as dicts with the same names.

    Searches, calibration, voting and stacking accept an `Inputs`. Scalers and
    `permutation_importance` do not, because it has no columns, so transform each input first.

    Args:
        **inputs: Arrays, tensors, frames or sparse matrices, all with the same number of rows.

    Example:
        >>> import numpy as np
        >>> from kerastorch.sklearn import Inputs
        >>> X = Inputs(numbers=np.zeros((5, 3)), ids=np.arange(5))
        >>> len(X), X[:2]["ids"].tolist()
        (5, [0, 1])
    """

    def __init__(self, /, **inputs: Any) -> None:
        self._inputs = {}
        for name, value in inputs.items():
            value = np.asarray(value) if isinstance(value, list | tuple | range) else value
            if not len(getattr(value, "shape", ())):
                raise TypeError(
                    f"The input {name!r} must be an array, tensor, frame or list with one entry a "
                    f"sample, but got {describe(value)}."
                )
            self._inputs[name] = indexable(value)[0]
        counts = {name: value.shape[0] for name, value in self._inputs.items()}
        if len(set(counts.values())) != 1:
            raise ValueError(
                f"Inputs needs one or more named arrays with the same number of rows, but got "
                f"{counts or 'none'}."
            )

    @property
    def shape(self) -> tuple[int]:
        """A tuple that holds only the number of rows."""
        return (len(self),)

    def keys(self) -> KeysView[str]:
        """Return the names of the inputs, so that `dict(inputs)` gives the arrays by name."""
        return self._inputs.keys()

    def __len__(self) -> int:
        return int(next(iter(self._inputs.values())).shape[0])

    def __getitem__(self, key: Any) -> Any:
        """Return the input of that name, or those rows of all inputs. One row is a dict."""
        if isinstance(key, str):
            return self._inputs[key]
        if isinstance(key, tuple):
            if len(key) != 2 or key[1] is not Ellipsis:
                raise IndexError("Inputs has rows and names, but no columns. Index X['name'].")
            key = key[0]
        rows = np.arange(len(self))[key]
        taken = {name: take_rows(value, rows) for name, value in self._inputs.items()}
        return Inputs(**taken) if rows.ndim else taken

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot become one array. Transform each input before you put it in Inputs, "
            "and pass that straight to a kerastorch estimator, or to a search over one."
        )

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(value.shape)}" for name, value in self._inputs.items())
        return f"Inputs({', '.join(shapes)})"


def take_rows(x: Any, index: NDArray[Any]) -> Any:
    if isinstance(x, DatasetRows):
        return x.take(index)
    if isinstance(x, Mapping):
        return {name: take_rows(value, index) for name, value in x.items()}
    return _safe_indexing(x, index if index.ndim else int(index))


def count_rows(x: Any) -> int:
    if isinstance(x, Mapping):
        return count_rows(next(iter(x.values())))
    return int(x.shape[0]) if hasattr(x, "shape") else len(x)


def shape_of(x: Any) -> Any:
    """Return a sample's shape, or for several inputs a dict or list of their shapes."""
    if isinstance(x, DatasetRows):
        return shape_of(x.stacked(1))
    if isinstance(x, Mapping):
        return {name: shape_of(value) for name, value in x.items()}
    if isinstance(x, list | tuple):
        return [shape_of(value) for value in x]
    return tuple(getattr(x, "shape", ()))[1:]


def columns_of(X: Any) -> dict[str, list[str]]:
    """Return the column names of those among several inputs that are frames."""
    named = dict(X) if isinstance(X, Inputs | Mapping) else {}
    return {k: list(map(str, one.columns)) for k, one in named.items() if hasattr(one, "columns")}


def check_x(estimator: Any, X: Any, reset: bool, allow_nan: bool) -> Any:
    """Return `X` as an array, a sparse matrix, a dict of these, or `DatasetRows`."""
    if not isinstance(X, DatasetRows | Inputs | Mapping) or hasattr(X, "tocsr"):  # A dok is a dict.
        check = partial(validate_data, estimator, reset=reset)
        return _as_numbers(estimator, X, "X", check, allow_nan)
    for name in ("n_features_in_", "feature_names_in_") if reset else ():
        vars(estimator).pop(name, None)
    if isinstance(X, DatasetRows):
        return X
    if not all(isinstance(name, str) for name in X.keys()):  # noqa: SIM118
        raise TypeError(f"X is {describe(X)}, but its keys must name the parameters of forward.")
    checked = {}
    for name, value in dict(Inputs(**X)).items():
        check = partial(check_array, ensure_2d=False, input_name=f"X[{name!r}]")
        checked[name] = _as_numbers(estimator, value, f"X[{name!r}]", check, allow_nan)
    return checked


def as_plain(value: Any) -> Any:
    """Return a tensor or a pandas column as scikit-learn's checks take it unharmed."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return value.float() if value.dtype == torch.bfloat16 else value  # NumPy has none.
    # They would make floats of the ids or labels in a column that may hold missing values.
    dtype = getattr(getattr(value, "dtype", None), "numpy_dtype", None)
    is_whole = dtype is not None and dtype.kind in "biu" and not value.isna().any()
    return value.astype(dtype) if is_whole else value


def _as_numbers(estimator: Any, X: Any, name: str, check: Any, allow_nan: bool) -> Any:
    finite = "allow-nan" if allow_nan else True
    rules = {"accept_sparse": "csr", "allow_nd": True, "ensure_all_finite": finite}
    try:
        x = check(as_plain(X), **rules)
        # scikit-learn lets dates by, as counts of days or milliseconds, and also polars's text.
        dtypes = X.dtypes if hasattr(X, "columns") else [getattr(X, "dtype", None)]
        if any(_DATES.match(str(dtype)) for dtype in {x.dtype, *dtypes}):
            raise TypeError("A date is no number")
        return check_array(x, ensure_2d=False, **rules) if x.dtype.kind == "O" else x
    except (TypeError, ValueError) as error:
        is_column = isinstance(X, list | tuple) or getattr(X, "ndim", 0) == 1
        if is_column and isinstance(next(iter(X), None), str):
            raise ValueError(
                f"{name} holds text, but {type(estimator).__name__} needs numbers. For sentences, "
                "put a vectorizer before it, or use Model(net, preprocessor=preprocessing.Text())."
            ) from error
        if "feature names" in str(error).lower() or not (raw := _raw_parts(X, name, allow_nan)):
            raise
        kind = "Classifier" if is_classifier(estimator) else "Regressor"
        raise (TypeError if isinstance(error, TypeError) else ValueError)(
            f"{str(error).splitlines()[0].rstrip('.')}. {type(estimator).__name__} needs "
            f"numbers, but {raw} text, dates or missing values. kerastorch.sklearn."
            f"Tabular{kind} takes such a table as it is. Or encode and impute it first, or "
            "pass allow_nan=True for a module that handles NaN."
        ) from error


def _raw_parts(X: Any, name: str, allow_nan: bool) -> str | None:
    """Name what, in a table, is not numbers."""

    def is_raw(values: Any) -> bool:
        values = np.asarray(values)
        if values.dtype.kind not in "fO":
            return values.dtype.kind in "mMSU"
        try:
            return bool(np.isnan(values.astype(np.float64)).any()) and not allow_nan
        except (TypeError, ValueError):
            return True

    if hasattr(X, "columns"):
        columns = X.items() if hasattr(X, "items") else ((key, X[key]) for key in X.columns)
        raw = [key for key, values in columns if is_raw(values)]
        return f"the columns {raw[:8]} of {name} hold" if raw else None
    return f"{name} holds" if isinstance(X, np.ndarray) and X.ndim == 2 and is_raw(X) else None
