"""Classes by name: `predict_labels`, and the keys of `class_weight`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.tree import describe, with_batch_axis
from kerastorch._engine.learner import Learner
from kerastorch._engine.target_units import preprocessor_of
from kerastorch.losses._heads import Head, Probabilities
from kerastorch.losses._own import ModuleLoss
from kerastorch.losses._spec import OutputSpec
from kerastorch.preprocessing import Labels, Preprocessor

_THRESHOLDS = {"logits": 0.0, "margins": 0.0, "probabilities": 0.5}


class ClassIds(Probabilities):
    """From the raw outputs to the id of each row's class, and from those to the labels."""

    def __init__(self, learner: Learner) -> None:
        self._learner, nested = learner, learner.target_preprocessor
        heads = learner.setup.objective.losses if learner.setup else [_bare(None)]
        if heads[0].name is None and isinstance(nested, Mapping):
            heads = list(map(_bare, nested))
        elif heads[0].name is None and isinstance(nested, tuple):
            heads = [_bare(f"output_{place + 1}") for place in range(len(nested))]
        self._heads = list(filter(self._classifies, heads))
        self.guessed = [head for head in self._heads if head.guessing and head.loss is not None]
        self._multi_label: set[str | None] = set()
        self._one_hot: set[str | None] = set()
        if not self._heads:
            raise ValueError(
                "predict_labels is for classifiers, but this model is a regressor. Use predict."
            )

    def _classifies(self, head: Head) -> bool:
        if (one := preprocessor_of(head, self._learner.target_preprocessor)) is not None:
            return bool(getattr(one, "gives_ids", False))
        return "regression" not in (head.spec.kind, self._config(head, "problem_type"))

    def _config(self, head: Head, name: str) -> Any:
        """Read the configuration of a Hugging Face model."""
        config = getattr(self._learner.module, "config", None)
        return getattr(config, name, None) if head.name is None else None

    def _of(self, head: Head, output: Any, size: int) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"predict_labels needs one tensor of scores, but the module returned "
                f"{describe(output)}. Compile with one loss an output, or override predict_step."
            )
        return self._ids(head, with_batch_axis(output, size))

    def _ids(self, head: Head, output: Tensor) -> Tensor:
        spec = head.spec
        is_single = output.ndim == 1 or output.shape[1:] == (1,)
        tags = self._config(head, "problem_type") == "multi_label_classification"
        if not output.is_floating_point():  # A predict_step has chosen the classes.
            return output.long()
        labels = preprocessor_of(head, self._learner.target_preprocessor)
        is_binary = spec.kind == "binary" and getattr(labels, "_floats", None) != "one_hot"
        width = getattr(labels, "width", None)
        if is_single and spec.kind == "regression" and (width or 0) > 2:  # Ordered classes.
            return output.flatten().round().clamp(0, (width or 0) - 1).long()
        if is_single or tags or is_binary:
            scale = "logits" if tags and spec.scale is None else spec.scale
            if scale not in _THRESHOLDS:
                raise spec.scale_unknown("To choose between no and yes, predict_labels")
            self._multi_label |= set() if is_single else {head.name}
            return ((output.flatten() if is_single else output) > _THRESHOLDS[scale]).long()
        is_tokens = spec.class_axis is None and isinstance(head.loss, ModuleLoss)
        axis = -1 if is_tokens and output.ndim == 3 else spec.known_axis(output)
        if output.shape[1:] == getattr(labels, "_row_shape", None):
            self._one_hot.add(head.name)  # `Labels` has seen only their 0 and 1.
            return output.argmax(axis)
        # A network may have more outputs than the training rows had classes.
        count = min(width or output.shape[axis], output.shape[axis])
        return output.narrow(axis, 0, count).argmax(axis)

    def named(self, ids: Any) -> Any:
        """Return the labels for what `predict` has joined."""
        if isinstance(ids, np.ndarray):
            return self._named(self._heads[0], ids)
        parts = ids.values() if isinstance(ids, Mapping) else ids
        labels = {h.name: self._named(h, one) for h, one in zip(self._heads, parts, strict=True)}
        return labels if isinstance(ids, Mapping) else tuple(labels.values())

    def _named(self, head: Head, ids: Any) -> Any:
        names = self._learner.class_names
        if (one := preprocessor_of(head, self._learner.target_preprocessor)) is not None:
            ids = ids if head.name in self._one_hot else one.inverse(torch.from_numpy(ids))
        else:
            names = known_names(self._learner, head)
        is_named = names and head.name not in self._multi_label and ids.dtype.kind == "i"
        return np.array(names)[ids] if is_named and ids.max(initial=0) < len(names) else ids


def known_names(learner: Learner, head: Head) -> list[str]:
    """Return the classes of the training images, or of a Hugging Face model's configuration."""
    given = getattr(getattr(learner.module, "config", None), "id2label", None)
    if learner.class_names or not given or head.name is not None:
        return learner.class_names
    names = [given[key] for key in sorted(given)]
    return [] if names == [f"LABEL_{index}" for index in range(len(names))] else names


def _bare(name: str | None) -> Head:
    return Head(name, None, OutputSpec())


def by_class_id(learner: Learner, weights: Any) -> Any:
    """Return `class_weight` with ids for keys, where the model knows its classes by name."""
    heads, nested = learner.compiled().objective.losses, learner.target_preprocessor
    named = {head.name: head for head in heads if head.name is not None}
    if not isinstance(weights, Mapping) or not weights:
        return weights
    if named.keys() >= weights.keys():
        each = {name: preprocessor_of(named[name], nested) for name in weights}
        return {name: _by_id(each[name], one) for name, one in weights.items()}
    found = [preprocessor_of(head, nested) for head in heads if head.spec.kind != "regression"]
    if len(found) == 1 and found[0] is None and learner.class_names:
        found = [Labels(classes=learner.class_names)]
    return _by_id(found[0], weights) if len(set(map(id, found))) == 1 else weights


def _by_id(labels: Any, weights: Any) -> Any:
    if not (isinstance(labels, Preprocessor) and labels.gives_ids and isinstance(weights, Mapping)):
        return weights
    has_numbers = not isinstance(labels, Labels) or labels.classes.dtype.kind in "biuf"
    if not has_numbers and all(isinstance(key, Integral) for key in weights):
        return weights  # They cannot be labels, so they are ids.
    try:
        return dict(zip(labels(list(weights)).tolist(), weights.values(), strict=True))
    except ValueError as error:
        raise ValueError(f"class_weight goes by label. {error}") from None
