"""Graph networks, whose batch is one object with keys, as in torch_geometric."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import leaves, map_tensors
from kerastorch._data.graphs import by_kind, is_graph, seed_rows, target_of
from kerastorch._families.plain import Arguments, Family, Pass


class GraphNetwork(Family):
    def _signature(self) -> inspect.Signature:
        # The `forward` of torch_geometric's Sequential may not show its inputs.
        names = getattr(vars(self.module).get("signature"), "param_dict", None)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        if not names:
            return super()._signature()
        return inspect.Signature([inspect.Parameter(name, kind) for name in names])

    def bind(self, x: Any, labels: Any = None) -> Arguments:
        extra = {} if labels is None else {"labels": labels}
        if not self._fits(x, **extra) and self._fits(**(named := self._entries(x) | extra)):
            return (), named
        return super().bind(x, labels)

    def _entries(self, batch: Any) -> dict[str, Any]:
        """Return the batch's entries that the parameters name.

        A required parameter may also name an attribute that is no key, such as `x_dict`.
        """
        keys, found = set(batch.keys()), {}
        for name, one in self.signature.parameters.items():
            is_named = one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
            if name in keys:
                found[name] = by_kind(batch, name) or batch[name]
            elif is_named and one.default is one.empty and hasattr(batch, name):
                found[name] = getattr(batch, name)
        if found.get("batch", 0) is None and is_graph(batch):  # Every node is in graph 0.
            device = getattr(next(filter(torch.is_tensor, found.values()), None), "device", None)
            found["batch"] = torch.zeros(batch.num_nodes, dtype=torch.long, device=device)
        return found

    def read(self, x: Any, y: Any, y_pred: Any, purpose: Pass) -> tuple[Any, Any]:
        return y, y_pred if y is None else seed_rows(x, y_pred)

    def predicted(self, x: Any, output: Any, size: int) -> tuple[Any, int]:
        output = seed_rows(x, output)
        return output, next((len(one) for one in leaves(output) if getattr(one, "ndim", 0)), size)

    def scored(self, x: Any, y: Any, y_pred: Any, weight: Any, purpose: Pass) -> tuple[Any, ...]:
        """Train only where `train_mask` says, unless the user has left labels out already."""
        if not purpose.training or y is None or "train_mask" not in set(x.keys()):
            return y, y_pred, weight
        if _weights_choose_nodes(y, weight):
            return y, y_pred, weight
        masks = by_kind(x, "train_mask") or {None: x["train_mask"]}
        masks = {kind: seed_rows(x, {kind: mask})[kind] for kind, mask in masks.items()}
        # A step of the user's that has picked its rows gives fewer, and they stay as they are.
        rows = {len(one) for one in leaves(y) if one.ndim}
        if any((one == label).any() for one in leaves(y) for label in purpose.ignored):
            _refuse_unlabelled_nodes(x, y, masks, purpose.ignored)
            return y, y_pred, weight
        for mask in masks.values():
            if _is_index(mask) and len(mask) not in rows and max(rows, default=0) > mask.max():
                _checked(mask)
        masks = {k: _checked(m) for k, m in masks.items() if len(m) in rows and not _is_index(m)}
        if purpose.module_loss and masks:
            raise ValueError(
                "The graph has a train_mask, which cannot be applied to the module's own loss. "
                "Pass a loss to compile(). If the module applies the mask itself, leave y out."
            )
        return tuple(_picked(part, masks) for part in (y, y_pred, weight))


def _weights_choose_nodes(y: Any, weight: Any) -> bool:
    """Say whether some weight is 0, other than that of a whole class, as from `class_weight`."""
    is_paired = isinstance(y, Tensor) and isinstance(weight, Tensor) and y.numel() == weight.numel()
    if is_paired and not y.is_floating_point():
        labels, is_out = y.flatten(), weight.flatten() == 0
        return bool(is_out.all() or torch.isin(labels[is_out], labels[~is_out]).any())
    return any((one == 0).any() for one in leaves(weight))


def _refuse_unlabelled_nodes(
    graph: Any, y: Any, masks: Mapping[Any, Tensor], ignored: tuple[int, ...]
) -> None:
    """A graph's own labels may have gaps without being anyone's choice of the training nodes."""
    for labels in leaves(y):
        mask = next((one for one in masks.values() if one.shape == labels.shape[:1]), None)
        if mask is None or not (outside := labels[mask == 0]).numel():
            continue
        if torch.stack([outside == label for label in ignored]).any(0).all():
            continue
        for key in graph.keys():  # noqa: SIM118
            for own in leaves(target_of(graph, key)):
                if torch.is_tensor(own) and own.shape == labels.shape and (own == labels).all():
                    raise ValueError(
                        f"The graph's {key!r} marks some nodes as unlabelled, but has labels "
                        "outside its train_mask, so it is unclear where to train. Mask those too: "
                        f"graph.{key}.where(graph.train_mask, {ignored[0]}). To train on every "
                        "label, delete graph.train_mask."
                    )


def _is_index(mask: Tensor) -> bool:
    return mask.ndim == 1 and not mask.is_floating_point() and bool((mask > 1).any())


def _checked(mask: Tensor) -> Tensor:
    if mask.ndim > 1 or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"The graph's train_mask has the shape {tuple(mask.shape)} and the type {mask.dtype}, "
            "but must hold one True or False for each target. Convert indices with torch_geometric."
            "utils.index_to_mask. Of several splits, choose one: graph.train_mask[:, 0]."
        )
    return mask.bool()


def _picked(values: Any, masks: Mapping[Any, Tensor]) -> Any:
    """Return the rows of each tensor that the mask of its kind, or else of its length, keeps."""
    if isinstance(values, Mapping) and not masks.keys().isdisjoint(values):
        return {
            kind: _picked(one, {kind: masks[kind]}) if kind in masks else one
            for kind, one in values.items()
        }
    by_length = {mask.shape: mask for mask in masks.values()}
    return map_tensors(
        lambda one: one[by_length[one.shape[:1]]] if one.shape[:1] in by_length else one, values
    )
