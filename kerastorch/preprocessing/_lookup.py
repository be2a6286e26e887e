"""`Lookup`: categories to dense ids."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch._base.messages import check_count
from kerastorch._data.raw import as_raw
from kerastorch.preprocessing._base import Preprocessor, is_missing


def plain_values(rows: NDArray[Any], user: str) -> list[Any]:
    """Return all entries as Python's own values, which a file can hold."""
    if rows.dtype.kind == "M":
        rows = np.where(np.isnat(rows), np.array(None), np.datetime_as_string(rows, "auto"))
    values: list[Any] = (np.char.decode(rows) if rows.dtype.kind == "S" else rows).ravel().tolist()
    kinds = set(map(type, values)) if rows.dtype.kind == "O" else set()
    if nested := [kind.__name__ for kind in kinds if kind.__hash__ is None]:
        raise TypeError(
            f"{user} takes single values, or rows of one length, but got a {nested[0]} as a value. "
            "Pad the rows: utils.pad_sequences(rows, dtype=object, value=None)."
        )
    if bytes in kinds:
        return [
            one.decode(errors="backslashreplace") if isinstance(one, bytes) else one
            for one in values
        ]
    return values


def count_values(rows: NDArray[Any], user: str) -> dict[Any, int]:
    """Count the entries that are not missing."""
    counts = Counter(plain_values(rows, user))
    known = {
        value.item() if isinstance(value, np.generic) else value: count
        for value, count in counts.items()
        if not is_missing(value)
    }
    if odd := [value for value in known if isinstance(value, float) and not value.is_integer()]:
        raise ValueError(
            f"{user} is for categories, but got the number {odd[0]}. Standardize is for "
            "measurements. If these are categories, pass them as strings."
        )
    return known


def in_order(values: Iterable[Any]) -> list[Any]:
    """Sort values, so that their ids do not depend on the order of the rows."""
    values = list(values)
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=lambda value: (type(value).__name__, str(value)))


def distinct(name: str, given: Any) -> list[Any]:
    """Return the values that the argument `name` lists, in their order."""
    values = [] if isinstance(given, str) else list(count_values(np.asarray(as_raw(given)), name))
    if not values or len(values) != len(given):
        raise ValueError(f"{name} must be a list with each value once, but got {given!r}.")
    return values


def as_array(values: Sequence[Any]) -> NDArray[Any]:
    """Return values as an array of their own type, or of objects if they have several."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and kinds <= {str, int, float, bool}:
        return np.array(values) if str in kinds else np.asarray(as_raw(values))
    return np.fromiter(values, object, len(values))


class Lookup(Preprocessor):
    """Turn strings, or integers of any size, into consecutive ids for an `nn.Embedding`.

    The known values are numbered from 1 in sorted order. Id 0 stands for an unknown or missing
    value, so the embedding needs `width` rows. The result has the shape of the data. All columns
    share the ids, so give each column its own `Lookup` to keep them apart.

    Args:
        max_tokens: The maximum number of ids, including id 0. The most frequent values are kept.
        vocabulary: The known values, in the order of their ids. If given, no adapting is needed.

    Attributes:
        vocabulary: The known values, as a list. The first has id 1.

    Example:
        >>> from kerastorch.preprocessing import Lookup
        >>> lookup = Lookup().adapt(["Oslo", "Lima", "Oslo"])
        >>> lookup(["Oslo", "Rome"]), lookup.width
        (tensor([2, 0]), 3)
    """

    gives_ids = True
    _holds_int64 = False

    def __init__(
        self, max_tokens: int | None = None, *, vocabulary: Sequence[Any] | None = None
    ) -> None:
        check_count("max_tokens", max_tokens, 2, optional=True)
        self.max_tokens = max_tokens
        if vocabulary is not None:
            self._set(distinct("vocabulary", vocabulary))
            self._adapted = True

    @property
    def takes(self) -> Literal["tensors", "arrays"]:  # type: ignore[override]
        """It takes "tensors", and can be exported, if all its values are 64-bit integers."""
        return "tensors" if self._holds_int64 else "arrays"

    def reset_state(self) -> None:
        self._counts: Counter[Any] = Counter()
        self._holds_int64 = False

    def update_state(self, rows: NDArray[Any]) -> None:
        self._counts.update(count_values(rows, "Lookup"))

    def finish(self) -> None:
        if not (counts := vars(self).pop("_counts")):
            raise ValueError("Lookup's vocabulary would be empty, since every value is missing.")
        values = in_order(counts)
        if self.max_tokens is not None:
            values = in_order(sorted(values, key=counts.get, reverse=True)[: self.max_tokens - 1])
        self._set(values)

    def _set(self, values: list[Any]) -> None:
        # A column of integers turns into floats where it has a gap.
        self.vocabulary = [int(one) if isinstance(one, float) else one for one in values]
        self._holds_int64 = all(type(one) is int and abs(one) < 2**63 for one in self.vocabulary)
        self.width = len(values) + 1

    @cached_property
    def _ids(self) -> dict[Any, int]:
        return {value: index for index, value in enumerate(self.vocabulary, 1)}

    @cached_property
    def _kinds(self) -> set[bool]:
        return {isinstance(value, Real) for value in self.vocabulary}

    @cached_property
    def _sorted(self) -> NDArray[np.int64]:
        """The known integers in rising order, above their ids."""
        return np.array(sorted(self._ids.items()), np.int64).T.copy()

    def _as_tensor(self, rows: Any) -> Any:
        return rows  # A tensor could hold neither a gap nor an unknown integer of any size.

    def transform(self, rows: Any) -> Tensor:
        if isinstance(rows, Tensor):
            return self._search(rows)
        values = plain_values(rows, "Lookup")
        ids = np.fromiter(map(self._ids.get, values, repeat(0)), np.int64, len(values))
        for value in (values[index] for index in np.flatnonzero(ids == 0).tolist()):
            if isinstance(value, Real) not in self._kinds and not is_missing(value):
                raise TypeError(
                    f"Lookup was adapted to values such as {self.vocabulary[0]!r}, but got "
                    f"{value!r}. Pass the raw values, of the same type as in training."
                )
        return torch.from_numpy(ids.reshape(rows.shape))

    def _search(self, rows: Tensor) -> Tensor:
        known, ids = torch.as_tensor(self._sorted, device=rows.device)
        values, last = rows.long().contiguous(), len(self.vocabulary) - 1
        if torch.compiler.is_compiling():  # ONNX has no searchsorted, so halve the range by hand.
            places = torch.zeros_like(values)
            for power in reversed(range(last.bit_length())):
                further = (places + 2**power).clamp(max=last)
                places = torch.where(known[further] <= values, further, places)
        else:
            places = torch.searchsorted(known, values).clamp(max=last)
        return torch.where((known[places] == values) & (values == rows), ids[places], 0)

    def inverse(self, values: Any) -> NDArray[Any]:
        """Return the value of each id, as a NumPy array, with `None` for id 0.

        Args:
            values: Ids, of any shape.
        """
        self._check_adapted()
        return np.take(
            as_array([None, *self.vocabulary]), torch.as_tensor(values).numpy(force=True)
        )
