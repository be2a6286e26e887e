"""`Fitted`: what an estimator remembers of its training, and holds later inputs to."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerastorch.losses import OutputSpec
from kerastorch.sklearn._inputs import shape_of
from kerastorch.sklearn._rows import Rows


@dataclass
class Fitted:
    """What a later call needs to go on from."""

    params: dict[str, Any]  # As they were at the latest call that trained.
    seed: int
    input_shape: Any  # Of a sample. For several inputs, a dict or list of shapes.
    default_network: bool
    width: int = 0  # Of the module's output.
    meaning: OutputSpec = field(default_factory=OutputSpec)
    device: Any = None  # The value of `device` that the model was last moved for.
    parked: bool = False  # On the CPU only because it was pickled or loaded.
    calls: int = 0
    weight_sum: float = 0.0
    weight_count: int = 0
    name: str = ""  # What `{fit}` stands for.
    columns: dict[str, list[str]] = field(default_factory=dict)  # Of the frames among `Inputs`.

    def in_order(self, x: Any, columns: dict[str, list[str]], estimator: str) -> Any:
        """Check that `x` has the fitted inputs and `columns`, and return them in that order."""
        names, expected = (
            set(shape) if isinstance(shape, dict) else None
            for shape in (shape_of(x), self.input_shape)
        )
        if names != expected:
            got, wanted = (
                f"the inputs {sorted(n)}" if n else "no named inputs" for n in (names, expected)
            )
            raise ValueError(f"X has {got}, but {estimator} was fitted on {wanted}.")
        for name, found in columns.items():
            if found != self.columns.get(name, found):
                raise ValueError(
                    f"X[{name!r}] has the columns {found}, but was fitted with "
                    f"{self.columns[name]}. Pass the same ones, in that order."
                )
        return {name: x[name] for name in self.input_shape} if isinstance(x, dict) else x

    def check_for_default_network(self, shape: Any, gets_nan: bool, estimator: str) -> None:
        if not isinstance(shape, tuple):
            raise ValueError(
                "X has several inputs, but the default network takes one. Pass a module whose "
                "forward takes them all."
            )
        if gets_nan:
            raise ValueError(
                "allow_nan=True is for a module that handles NaN, which the default network does "
                "not. Pass such a module, or use TabularClassifier or TabularRegressor."
            )
        if shape != self.input_shape:  # A module of the user's may take any image size.
            raise ValueError(
                f"X has samples of shape {shape}, but {estimator} was fitted on samples of shape "
                f"{self.input_shape}."
            )

    def relative_weights(self, rows: Rows, partial: bool) -> NDArray[Any] | None:
        """Return the rows' weights, scaled to a mean of 1."""
        # Over all calls of partial_fit, so that a heavy chunk counts for more than a light one.
        if not partial:
            self.weight_sum, self.weight_count = 0.0, 0
        self.weight_sum += len(rows.y) * (1.0 if rows.weight is None else rows.weight.mean())
        self.weight_count += len(rows.y)
        mean = self.weight_sum / self.weight_count
        weight = np.ones(len(rows.y)) if rows.weight is None and mean != 1 else rows.weight
        return None if weight is None else weight / mean
