"""The tabular estimators' side of `preprocessing.Table`: what was read, and what is used of it."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import validate_data

from kerastorch._base.files import as_path, atomic_write
from kerastorch._migrations.tables import upgrade_table
from kerastorch.preprocessing import Table
from kerastorch.preprocessing._table_records import Column, ColumnInfos, describe_columns
from kerastorch.sklearn._estimator import TorchEstimator
from kerastorch.sklearn._inputs import DatasetRows, Inputs
from kerastorch.sklearn._rows import Rows, check_some_weight
from kerastorch.sklearn._tabular_encoding import Encoding, used_columns
from kerastorch.typing import PathLike


@dataclass
class RawTable:
    columns: list[Column]

    def __len__(self) -> int:
        return len(self.columns[0].values)

    def take(self, index: NDArray[Any]) -> "RawTable":
        return RawTable([replace(one, values=one.values[index]) for one in self.columns])


class TableEstimator(TorchEstimator):
    """An estimator whose `X` a `Table` reads. Its rows reach the later steps as a `RawTable`."""

    _table: Table
    _encoding: Encoding

    @property
    def columns_(self) -> ColumnInfos:
        """How each column was read and whether it is used, by the column's name.

        It prints as a table. See `kerastorch.preprocessing.Table.columns_` for the fields.
        """
        self._check_fitted()
        return describe_columns(self._table.rules)

    def export(self, path: PathLike) -> None:
        """Export the estimator to an ONNX file that goes from the columns to the prediction.

        The file runs in onnxruntime without torch, and matches `predict` to about six digits. It
        has an input of shape `(rows,)` for each column that is used, under the column's name, or
        "x0", "x1" and so on for an array:

        - A number is a float64, with NaN for a missing value.
        - A date is a float64 of seconds since 1970, with NaN for a missing value. It is in UTC if
          the training dates had a time zone, and otherwise in local time.
        - A category is a string, spelled as in training, with "" for a missing value. Up to 5,000
          levels are also recognized in upper, lower and title case, and with a space at either end.

        A regressor's output is "prediction", and a classifier's are "label" and "probabilities". If
        a column has one of those names, the output gets the prefix `output_`.

        Args:
            path: A file path or a URL that ends in ".onnx".

        Raises:
            ValueError: If the estimator uses a column of free text, which cannot be exported.
        """
        used = {name: one.kind for name, one in self.columns_.items() if one.used}
        if (path := as_path(path)).suffix.lower() != ".onnx":
            raise ValueError(
                f"A tabular estimator exports to .onnx, but the name is {path.name!r}. For a file "
                "that kerastorch loads, use save('model.h5')."
            )
        if texts := {name: "ignore" for name, kind in used.items() if kind == "text"}:
            raise ValueError(
                f"The columns {list(texts)} are free text, which ONNX cannot split into words as "
                f"predict does. Fit with column_types={texts}, or use save('model.h5')."
            )
        if not used:
            raise ValueError(f"No column is used, so a file would have no input:\n{self.columns_}")
        if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
            raise ImportError("Exporting to .onnx needs `pip install onnx onnxscript onnxruntime`.")
        from kerastorch.sklearn._tabular_export import write_onnx

        with atomic_write(path) as temporary:
            write_onnx(self, temporary)

    def __getstate__(self) -> dict[str, Any]:
        return _with_plain_table(super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        upgrade_table(self.__dict__)
        if isinstance(vars(self).get("_table"), dict):
            stored, self._table = vars(self)["_table"], Table()
            self._table.column_types, self._table.rules = stored["column_types"], stored["rules"]

    def _stored_state(self) -> dict[str, Any]:
        return _with_plain_table(super()._stored_state())

    def _train(self, *args: Any, **kwargs: Any) -> None:
        super()._train(*args, **kwargs)
        used = used_columns(self._encoding)
        for place, rule in enumerate(self._table.rules):
            if rule["used"] and place not in used:
                rule |= {"used": False, "reason": "its values hardly repeat, or hardly vary"}

    def _check_x(self, X: Any, reset: bool) -> Any:
        if isinstance(X, RawTable):
            return X
        if isinstance(X, DatasetRows) and isinstance(X._parts(0)[0], dict):
            X = [X._parts(row)[0] for row in range(len(X))]  # A list of records, not of samples.
        frame = self._new_table()._read(dict(X) if isinstance(X, Inputs) else X)
        if not reset:
            return RawTable(self._table._columns(frame))
        # scikit-learn keeps names only if all are text, and refuses a mix.
        is_text = all(isinstance(name, str) for name in frame.columns)
        unnamed = np.empty((0, frame.shape[1]))
        validate_data(self, frame if is_text else unnamed, skip_check_array=True)
        return frame

    def _new_table(self) -> Table:
        return Table(self._settings()["column_types"])

    def _rows(self, x: Any, y: Any, weight: Any, suffix: str) -> Rows:
        rows = super()._rows(x, y, weight, suffix)
        if isinstance(x, RawTable):
            return rows
        check_some_weight("training", rows.weight)
        counted = slice(None) if rows.weight is None else rows.weight > 0
        self._table = self._new_table()
        self._table._decide(x.iloc[counted], rows.y[counted])
        return replace(rows, x=RawTable(self._table._columns(x)))


def _with_plain_table(state: dict[str, Any]) -> dict[str, Any]:
    return state | {"_table": state["_table"].state_dict()} if "_table" in state else state
