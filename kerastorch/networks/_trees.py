"""The boosted trees that a tabular estimator blends with its networks, as a module."""

from typing import Any

import torch
from torch import Tensor, nn


class Trees(nn.Module):
    """For each member of an ensemble, a sum of complete binary trees of one depth.

    Args:
        columns: The column that each node looks at. The nodes are listed by depth, then by member,
            tree and place, so within the next depth the children of node `i` are `2 * i` and
            `2 * i + 1`.
        thresholds: A row goes to the second child if its value is above the node's threshold.
        leaves: What each leaf adds to the outputs, of shape (members, trees, leaves, outputs).
    """

    columns: Tensor
    thresholds: Tensor
    leaves: Tensor
    share: Tensor  # Of the prediction. The other kinds of model have the rest.

    def __init__(self, columns: Any, thresholds: Any, leaves: Any) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns, dtype=torch.int64))
        self.register_buffer("thresholds", torch.tensor(thresholds, dtype=torch.float32))
        self.register_buffer("leaves", torch.tensor(leaves, dtype=torch.float32))
        self.register_buffer("share", torch.zeros(()))

    @property
    def values_a_row(self) -> int:
        """About how many values `forward` holds at once, for each row."""
        return 4 * self.leaves[:, :, 0].numel()

    def forward(self, values: Tensor, members: Tensor) -> Tensor:
        """Return the outputs of `members`, (rows, k), for `values`, (rows, k, columns)."""
        everyone, trees, leaves, _ = self.leaves.shape
        node = members[:, :, None] * trees + torch.arange(trees, device=values.device)
        for depth in range(leaves.bit_length() - 1):
            size = everyone * trees << depth
            nodes = slice(size - everyone * trees, 2 * size - everyone * trees)
            columns, limits = self.columns[nodes], self.thresholds[nodes]
            is_above = values.gather(2, _look_up(columns, node)) > _look_up(limits, node)
            node = torch.add(is_above.long(), node, alpha=2)
        return _look_up(self.leaves.flatten(0, 2), node).sum(2)


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view(*places.shape, *table.shape[1:])
