"""`class_weight`, turned into a weight for each target."""

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.messages import check_number
from kerastorch._base.tree import describe, with_batch_axis
from kerastorch._devices.device import CPU
from kerastorch._devices.transfer import send
from kerastorch.losses._heads import Head
from kerastorch.losses._spec import OutputSpec, spread


def _one_array(y: Any) -> Tensor:
    if not isinstance(y, Tensor):
        raise ValueError(
            f"class_weight needs one array of labels, but the target is {describe(y)}. "
            "For several outputs, give compile() a loss for each, or pass sample_weight."
        )
    return y


def guess_labels(y: Tensor, spec: OutputSpec) -> Tensor:
    """Return the labels that count, judging by the targets alone whether they are one-hot."""
    axis = spec.class_axis or spec.found_axis or -1
    if y.ndim > 1 and y.shape[axis] > 1 and spec.kind != "binary":
        sums = y.sum(axis).nan_to_num()
        if not (y < 0).any() and (sums <= 1.01).all():
            return torch.where(sums > 0, y.float().argmax(axis), spec.ignore_index)
    return y.nan_to_num(spec.ignore_index).round().long() if y.is_floating_point() else y.long()


def count_labels(targets: Iterable[Any], spec: OutputSpec) -> Counter[int]:
    counts: Counter[int] = Counter()
    for y in targets:
        labels, times = guess_labels(_one_array(y), spec).unique(return_counts=True)
        counts.update(dict(zip(labels.tolist(), times.tolist(), strict=True)))
    if spec.kind != "binary" or spec.ignore_index not in (0, 1):
        counts.pop(spec.ignore_index, None)
    return counts


class ClassWeights:
    """`asked` is the weights of one output, or a dict of them by the outputs' names."""

    def __init__(self, asked: Any, targets: Callable[[], Iterable[Any]], heads: list[Head]) -> None:
        self._heads, named = heads, {h.name: h for h in heads if h.name and h.loss is not None}
        self._is_named = isinstance(asked, Mapping) and any(isinstance(key, str) for key in asked)
        if self._is_named and named:
            if unknown := [name for name in asked if name not in named]:
                raise ValueError(
                    f"class_weight names the output {unknown[0]!r}, but those with a loss are "
                    f"{list(named)}. Use the same keys."
                )
            chosen = [(named[name], one) for name, one in asked.items()]
        else:
            losses = [head for head in heads if head.loss is not None]
            chosen = [(h, asked) for h in losses if h.spec.kind != "regression"] or [
                (losses[0], asked)
            ]
        self._tables = {
            head.name: _WeightTable(one, map(head.target, targets()), head) for head, one in chosen
        }

    def apply(self, y: Any, y_pred: Any, weight: Any, size: int) -> Any:
        """Multiply `weight` in. `y_pred` shows the class axis, and is None before `forward`."""
        first, *others = self._tables.values()
        # One array of labels serves every output, and so do its weights.
        is_shared = isinstance(y, Tensor) and isinstance(weight, Tensor | None)
        if first.head.name is None or (is_shared and not self._is_named):
            return first.apply(y, y_pred, weight, size)
        if others and not (self._is_named or isinstance(y, Tensor)):
            raise ValueError(
                f"class_weight could be for any of the outputs {list(self._tables)}. Name those "
                f"that it is for, as in class_weight={{{first.head.name!r}: {{1: 5.0}}}}."
            )
        weights = dict(weight) if isinstance(weight, Mapping) else {}
        for head in self._heads:
            given = head.target(weight, "sample_weight")
            if head.name in self._tables:
                given = self._tables[head.name].apply(head.target(y), y_pred, given, size)
            weights[head.name] = given
        return {name: one for name, one in weights.items() if one is not None}


class _WeightTable:
    def __init__(self, asked: Any, targets: Iterable[Any], head: Head) -> None:
        spec = head.spec
        if spec.kind == "regression":
            which = "the loss" if head.name is None else f"the loss of {head.name!r}"
            raise ValueError(
                f"class_weight needs class labels, but {which} is one for regression. "
                "Pass sample_weight instead."
            )
        if isinstance(asked, str) and asked == "balanced":
            counts = count_labels(targets, spec)
            asked = {max(k, 0): counts.total() / (len(counts) * n) for k, n in counts.items()}
        labelled = isinstance(asked, Mapping) and all(
            isinstance(label, numbers.Real) and float(label).is_integer() and not label < 0
            for label in asked
        )
        if not labelled:
            raise ValueError(
                "class_weight must be 'balanced' or a dict from class index to weight, such as "
                f"{{0: 1.0, 1: 5.0}}, but got {asked!r}."
            )
        for label, weight in asked.items():
            check_number(f"class_weight[{label}]", weight)
        self.head, self._highest = head, int(max(asked, default=0))
        # The extra last entry serves every label that the dict leaves out.
        self._weights = [float(asked.get(label, 1)) for label in range(self._highest + 2)]
        self._table: Tensor | None = None

    def apply(self, y: Any, y_pred: Any, weight: Tensor | None, size: int) -> Tensor:
        y, spec = _one_array(y), self.head.spec
        output = None if y_pred is None else self.head.output(y_pred)
        if not isinstance(output, Tensor):
            labels = guess_labels(y, spec)
        else:
            output = with_batch_axis(output, size)
            if spec.kind_for(output, y, "class_weight") == "binary":
                labels, classes = (y.reshape(output.shape) > 0.5).long(), 2
            else:
                scores, labels, _ = spec.labels(output, y)
                classes = scores.shape[1]
            if self._highest >= classes:
                raise ValueError(
                    f"class_weight has the class {self._highest}, but the module's output has "
                    f"only the classes 0 to {classes - 1}. Number the classes from 0. To weigh the "
                    "labels of a multi-label output, use nn.BCEWithLogitsLoss(pos_weight=...)."
                )
        if self._table is None:
            wide = isinstance(output, Tensor) and output.dtype is torch.float64
            dtype = torch.float64 if wide else torch.float32
            self._table = torch.tensor(self._weights, dtype=dtype, device=CPU)
            self._table = send(self._table, y.device)
        weights = self._table[labels.clamp(0, self._highest + 1)]
        return weights if weight is None else weights * spread(weight, weights)
