"""Objects that hold a whole batch under keys, as torch_geometric's graphs do."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from kerastorch._base.tree import map_tensors


def is_batch_object(value: Any) -> bool:
    """Say whether `value` has keys and moves itself to a device, as a batch of graphs does."""
    return not isinstance(value, Mapping) and hasattr(value, "keys") and hasattr(value, "to")


def library() -> Any:
    """Return `torch_geometric.data` if it has been imported. Else there can be no graphs."""
    return sys.modules.get("torch_geometric.data")


def is_graph(value: Any) -> bool:
    """Say whether `value` is one graph, rather than a batch of them."""
    data = library()
    is_data = data is not None and isinstance(value, (data.Data, data.HeteroData))
    return is_data and not isinstance(value, data.Batch)


def collate_graphs(samples: list[Any]) -> Any:
    """Join graphs as their own loader does, and anything else as torch's does."""
    if is_graph(samples[0]):
        return library().Batch.from_data_list(samples)
    if isinstance(samples[0], tuple | list) and any(map(is_graph, samples[0])):
        return [collate_graphs(list(part)) for part in zip(*samples, strict=True)]
    return default_collate(samples)


def by_kind(batch: Any, key: str) -> dict[Any, Any]:
    """Return a heterogeneous graph's `key` by kind of node or edge. Indexing would add a kind."""
    items = [*batch.node_items(), *batch.edge_items()] if hasattr(batch, "node_items") else []
    return {kind: store[key] for kind, store in items if key in store}


def _seeded(batch: Any) -> tuple[Any, Any]:
    """Return the kind and the store of the nodes that a sampler of neighbours started from."""
    if hasattr(batch, "node_items"):
        stores = batch.node_items()
    else:
        stores = [(None, store) for store in getattr(batch, "node_stores", ())]
    return next((one for one in stores if "n_id" in one[1] and "batch_size" in one[1]), (None,) * 2)


def seed_rows(batch: Any, values: Any) -> Any:
    """Leave out the rows of sampled neighbours, which are only there to pass their messages."""
    kind, store = _seeded(batch)
    if store is None:
        return values
    if isinstance(values, Mapping) and kind in values:
        return {kind: seed_rows(batch, values[kind])}
    nodes, seeds = store["n_id"].shape, store["batch_size"]
    return map_tensors(lambda one: one[:seeds] if one.shape[:1] == nodes else one, values)


def target_of(batch: Any, key: str) -> Any:
    """Return the entry `key`: by kind, if several kinds of node or edge have one."""
    found = seed_rows(batch, by_kind(batch, key) or {None: batch[key]})
    return next(iter(found.values())) if len(found) == 1 else found


def placed(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Return the batch on `device`, with a graph's floats in `dtype`."""

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.is_floating_point() else value

    if (data := library()) is not None and isinstance(batch, (data.Data, data.HeteroData)):
        batch = copy.copy(batch).apply(cast)  # A copy, since `apply` and `to` work in place.
    return batch.to(device)
