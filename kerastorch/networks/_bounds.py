"""What `TabularEnsemble` does with numbers beyond those of its training rows."""

from typing import Any

import torch
from torch import Tensor, nn

_NONE = 1e30  # In place of infinity, which times 0 is NaN.


class Bounds(nn.Module):
    """Splits each number into the part within the training range, and the excess over it.

    The network sees only the first part, so it stays level beyond the range. The excess adds a
    straight trend. It counts only as far as the number's partner, the column that moves most
    closely with it, makes it plausible: a real change shows in both, and a slip in one.

    All bounds are open until they are set. Those of two rows hold the lower and the upper one.
    """

    seen: Tensor  # The training range.
    usual: Tensor  # The same without codes such as -999, which would spoil the linear path.
    partner: Tensor
    partner_slope: Tensor
    surprise: Tensor  # How far a number may be from what its partner suggests.
    trend: Tensor
    # Columns that move together, as a date and its year do, may have large slopes that cancel.
    # That part stays in the linear path, or it would cease to cancel where they reach their ends.
    cancelling: Tensor
    near: Tensor  # For the outputs, before the trend is added.
    far: Tensor  # And after.

    def __init__(self, n_numbers: int, n_outputs: int) -> None:
        super().__init__()
        sizes = dict.fromkeys(("seen", "usual", "surprise"), n_numbers)
        for name, size in (sizes | {"near": n_outputs, "far": n_outputs}).items():
            self.register_buffer(name, torch.tensor([[-_NONE], [_NONE]]).repeat(1, size))
        self.register_buffer("partner", torch.arange(n_numbers))
        self.register_buffer("partner_slope", torch.zeros(n_numbers))
        for name in ("trend", "cancelling"):
            self.register_buffer(name, torch.zeros(n_numbers, n_outputs))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Only an estimator sets these, from its scaling, which the weights are useless without.
        pair = [
            one.cpu().float() for one in (self.usual, state_dict.get(prefix + "usual", self.usual))
        ]
        are_set = all((one.abs() < _NONE / 2).all() for one in pair)
        if are_set and pair[0].shape == pair[1].shape and not pair[0].allclose(pair[1], 1e-4):
            raise RuntimeError(
                "they were trained on other rows, whose columns are scaled differently. That "
                "includes the checkpoints of a fit with time_column, which are of its first "
                "training. To keep a whole estimator, use its save method."
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def excess(self, numbers: Tensor) -> Tensor:
        """Return how far beyond the training range each number is believed to be."""
        suggested = numbers.index_select(1, self.partner) * self.partner_slope
        low = torch.minimum(self.seen[0], suggested + self.surprise[0])
        high = torch.maximum(self.seen[1], suggested + self.surprise[1])
        return numbers.clamp(low, high) - within(numbers, self.seen)

    def forward(self, outputs: Tensor, excess: Tensor) -> Tensor:
        """Add the trend to `outputs`, of shape (rows, members, outputs)."""
        return within(within(outputs, self.near) + (excess @ self.trend)[:, None], self.far)


def within(values: Tensor, bounds: Tensor) -> Tensor:
    if torch.compiler.is_exporting():  # onnxscript gives two clips of one column the same names.
        return bounds[0].where(values < bounds[0], bounds[1].where(values > bounds[1], values))
    return values.clamp(bounds[0], bounds[1])
