"""pandas and polars frames as matrices, with their columns in the order that training had."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from kerastorch._base.messages import plain_name, suggest
from kerastorch._data.readers import from_series
from kerastorch._data.wrappers import map_datasets

# The names of each frame's columns, under its place in the data, such as "x" or "y['size']".
Columns = dict[str, list[str]]


class FrameReader:
    """Reads the frames of one source. For training, it adds their names to `known`."""

    def __init__(
        self, known: Columns, module: nn.Module, dtype: torch.dtype, training: bool
    ) -> None:
        self._known, self._earlier = known, dict(known)
        self._module, self._dtype, self._training = module, dtype, training
        # Validation's frames are read before a training stream has shown its first.
        self.read_by_position: Columns = {}

    def __call__(self, place: str, frame: Any) -> NDArray[Any]:
        if hasattr(frame, "get_columns"):
            columns = [(series.name, series) for series in frame.get_columns()]
        else:
            columns = list(frame.items())
        if not columns:
            raise ValueError(f"{place} is a frame with no columns. Pass at least one.")
        positions = self._positions(place, [str(key) for key, _ in columns])
        chosen = [(f"Column {columns[i][0]!r} of {place}", columns[i][1]) for i in positions]
        arrays = [from_series(name, series) for name, series in chosen]
        matrix = np.column_stack(arrays)
        if place.startswith("x") and matrix.dtype.kind == "f":
            for (name, series), array in zip(chosen, arrays, strict=True):
                # The series knows best: integers with a gap have become floats by now.
                if array.dtype.kind in "iu" or str(series.dtype).lower().startswith(
                    ("int", "uint")
                ):
                    self._check_whole(name, array)
        return matrix

    def arrange(self, data: Any, reads_targets: bool) -> Any:
        """Return `data` with training's columns, if its datasets were cut from frames."""

        def positions(place: str, names: list[str]) -> list[int]:
            is_read = reads_targets or place == "x"
            return self._positions(place, names) if is_read else list(range(len(names)))

        def arranged(one: Any) -> Any:
            has_names = hasattr(type(one), "_with_frame_columns")
            return one._with_frame_columns(positions) if has_names else one

        return map_datasets(arranged, data)

    def _positions(self, place: str, names: list[str]) -> list[int]:
        """Return where in the frame each of training's columns is."""
        wanted = self._known.get(place) or self._under_another_place(place, names)
        if wanted is None or self._is_another_table(place, names, wanted):
            wanted = names
            if not self._training:
                self.read_by_position[place] = names
        if self._training and not place.startswith("sample_weight"):
            self._check_validation_agrees(place, wanted)
            if not is_numbered(wanted) or is_numbered(self._known.get(place, [])):
                self._known[place] = wanted
        if wanted == names:
            return list(range(len(names)))
        counts, in_training = Counter(names), Counter(wanted)
        if missing := [name for name in wanted if name not in counts]:
            raise ValueError(
                f"{place} lacks the columns {missing}, which the model was trained on."
                f"{suggest(missing[0], set(names) - set(wanted))} Columns go by name: add or "
                "rename them, or pass frame.to_numpy() to go by position."
            )
        if repeated := [name for name in in_training if counts[name] * in_training[name] > 1]:
            raise ValueError(
                f"{place} has other columns than in training, or another order, and {repeated} "
                f"each name several. Give each column its own name, or pass exactly {wanted}."
            )
        if self._training and (extra := [name for name in names if name not in in_training]):
            raise ValueError(
                f"{place} has the columns {extra}, which this model's earlier training had not. "
                "Drop them. To train the module on other columns, put it in a new Model."
            )
        position = {name: index for index, name in enumerate(names)}
        return [position[name] for name in wanted]

    def _under_another_place(self, place: str, names: list[str]) -> list[str] | None:
        """Find these columns where training nested them otherwise, as in a tuple for a dict."""
        side = "x" if place.startswith("x") else "y"  # A frame of weights follows the targets.
        orders = {
            tuple(known)
            for other, known in self._earlier.items()
            if other.startswith(side) and sorted(known) == sorted(names)
        }
        return list(orders.pop()) if len(orders) == 1 else None

    def _is_another_table(self, place: str, names: list[str], wanted: list[str]) -> bool:
        """Say whether the names have nothing to tell, so that the columns go by position."""
        if is_numbered(names) and is_numbered(wanted):
            return True
        if set(wanted) <= set(names):
            return False
        if is_numbered(names) or is_numbered(wanted):
            return True
        if self._training and not set(map(plain_name, names)) & set(map(plain_name, wanted)):
            return True  # Transfer to a new task.
        return place.startswith("y") and len(names) == len(wanted) == 1

    def _check_validation_agrees(self, place: str, names: list[str]) -> None:
        theirs = self.read_by_position.get(place, names)
        if theirs != names and not self._is_another_table(place, theirs, names):
            raise ValueError(
                f"The training batches' {place} has the columns {names}, but validation's has "
                f"{theirs}, and was read before the first batch. Pass it as frame[{names}]."
            )

    def _check_whole(self, name: str, column: NDArray[Any]) -> None:
        """Refuse ids that floats would round. An amount may be rounded, like any measurement."""
        exact_to = 2 / torch.finfo(self._dtype).eps
        if not len(column) or not (np.abs(column) > exact_to).any():
            return
        ids = torch.from_numpy(np.unique(column[~np.isnan(column)]).astype(np.int64))
        if any(isinstance(one, nn.Embedding | nn.EmbeddingBag) for one in self._module.modules()):
            dtype, may_be_ids = self._dtype, True
        else:
            dtype = torch.promote_types(self._dtype, torch.float32)
            may_be_ids = len(ids.to(dtype).unique()) < 0.9 * len(ids)
        rounded = ids[ids.to(dtype).long() != ids]
        if may_be_ids and len(rounded):
            raise ValueError(
                f"{name} holds integers such as {int(rounded[0])}, but a frame with floats too "
                f"becomes one matrix of {dtype}, in which that is {int(rounded[0].to(dtype))}. "
                "Pass ids as an input of their own, x=(ids, numbers), or number them from 0. If "
                "they are amounts that may be rounded, convert the column to floats."
            )


def is_numbered(names: list[str]) -> bool:
    """Say whether these are the names that pandas or polars gives to an array's columns."""
    return all(name in (str(index), f"column_{index}") for index, name in enumerate(names))


@contextmanager
def forgetting_if_untrained(known: Columns, batches_done: Callable[[], int]) -> Iterator[None]:
    """Put `known` back if the block fails before it has trained: the fix may be other columns."""
    before, start = dict(known), batches_done()
    try:
        yield
    except BaseException:
        if batches_done() == start:
            known.clear()
            known.update(before)
        raise
