"""How much each column of a table matters to a fitted ensemble."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kerastorch.networks._bounds import within
from kerastorch.networks._tabular import TabularEnsemble
from kerastorch.networks._trees import Trees
from kerastorch.sklearn._tabular_encoding import Encoding, sources

_EXPLAINED = 500  # So many rows tell which columns matter.


def importances(
    network: TabularEnsemble,
    encoding: Encoding,
    x: dict[str, NDArray[Any]],
    gained: NDArray[Any],
    batch_size: int,
) -> NDArray[Any]:
    """Blend the importances that each kind of model gives, by its share of the prediction.

    The trees' are what their splits `gained`. The others' are measured on the encoded rows `x`.
    """
    generator, columns = np.random.default_rng(0), sources(encoding)
    few = generator.permutation(len(x["numbers"]))[:_EXPLAINED]
    # With random signs, the outputs' effects add up as their squares do.
    mix = generator.choice([-1.0, 1.0], (len(few), len(network.gain)))
    mix -= mix.mean(1, keepdims=True) * (network.logits_of == "softmax")
    count, like = len(encoding["kinds"]), network.gain
    numbers, levels = (torch.as_tensor(x[name][few]) for name in ("numbers", "levels"))
    numbers = within(numbers.to(like), network.bounds.usual) if network._added else numbers.to(like)
    parts = numbers, levels.to(like.device), torch.as_tensor(mix).to(like)

    def measured(effects: Callable[..., Tensor]) -> NDArray[Any]:
        batches = zip(*(one.tensor_split(1 + len(few) // batch_size) for one in parts), strict=True)
        by_column = np.zeros((count, len(few)))
        found = torch.cat([effects(*batch) for batch in batches])
        np.add.at(by_column, columns, found.numpy(force=True).T)
        return np.asarray(abs(by_column).sum(1))

    total = np.zeros(count)
    for share, one in zip(network._shares().tolist(), [network, *network._added], strict=True):
        sizes = (
            np.bincount(columns, gained, count) if isinstance(one, Trees) else measured(one.effects)
        )
        total += share * sizes / sizes.sum() if sizes.sum() > 1e-20 else 0
    return np.asarray(total / (total.sum() or 1))
