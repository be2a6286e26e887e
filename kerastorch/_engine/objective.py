"""The losses and metrics that `compile` was given, arranged by output."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kerastorch._base.messages import check_choice, check_number
from kerastorch._base.tree import describe, map_tensors
from kerastorch._engine.settings import Settings
from kerastorch._families import Family
from kerastorch.losses._base import LossAdapter, Term
from kerastorch.losses._heads import Head
from kerastorch.losses._own import ModuleLoss
from kerastorch.losses._resolve import resolve_loss, smooth_labels, spec_for
from kerastorch.metrics._base import Metric
from kerastorch.metrics._resolve import resolve_metric


@dataclass
class Tracked:
    key: str
    metric: Metric
    head: Head
    weighted: bool
    in_training: bool = True


def _by_output(argument: str, given: Any, names: list[str | None]) -> dict[str | None, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    if not isinstance(given, list | tuple) or len(given) != len(names):
        raise ValueError(
            f"{argument} must be a dict, or a list with one entry for each of the {len(names)} "
            f"outputs, but got {describe(given)}."
        )
    return dict(zip(names, given, strict=True))


def _head(name: str | None, loss: LossAdapter | None, settings: Settings) -> Head:
    from_logits, axis, ignored = settings.spec_arguments(name)
    shift = settings.shift_labels
    shift = shift.get(name, False) if isinstance(shift, Mapping) else shift
    check_choice("shift_labels", shift, [None, True, False])
    spec = spec_for(loss, from_logits, axis, ignored)
    return Head(name, loss, spec, guessing=from_logits is None, next_token=shift)


class Objective:
    """The losses and metrics of all outputs."""

    def __init__(self, settings: Settings, family: Family) -> None:
        self.term_weights: dict[str, float] = {}  # Of the entries of a mapping of losses.
        self.weights_read = False  # By a user's own loss, which may apply them itself.
        given = settings.loss
        self._listed = len(given) if isinstance(given, list | tuple) else 0
        if isinstance(given, list | tuple):
            given = {f"output_{index + 1}": loss for index, loss in enumerate(given)}
            given = given["output_1"] if len(given) == 1 else given
        if isinstance(given, Mapping):
            losses = {k: None if loss is None else resolve_loss(loss) for k, loss in given.items()}
        elif given is None:
            losses = {None: ModuleLoss(self.term_weights)}
        else:
            losses = {None: resolve_loss(given)}
        smooth_labels(losses, settings.label_smoothing)
        self._heads = {name: _head(name, loss, settings) for name, loss in losses.items()}
        self.losses = [head for head in self._heads.values() if head.loss is not None]
        if not self.losses:
            raise ValueError(f"loss={settings.loss!r} holds no loss. Give at least one output one.")
        self.several = None not in losses
        self.has_parts = self.several or bool(self.losses[0].parts)
        self.module_loss = isinstance(self.losses[0].loss, ModuleLoss)
        if self.module_loss:
            family.describe_loss(self.losses[0])
            if settings.shift_labels is None:
                self.losses[0].next_token = family.predicts_next_token()
        if settings.loss_weights is not None:
            for pair in _by_output("loss_weights", settings.loss_weights, list(losses)).items():
                self.set_weight(*pair)
        self.metrics: list[Tracked] = []
        for argument in ("metrics", "weighted_metrics", "validation_metrics"):
            self._track(argument, settings, list(losses))
        self.heads = list(self._heads.values())
        for head in self.heads:
            head.outputs = [name for name, loss in losses.items() if name and loss]
        self.listed: list[str] | None = None  # The keys of the latest list of scores.
        for argument, named in settings.by_output().items():
            self.check_names(argument, named)
        if isinstance(settings.shift_labels, Mapping):
            self.check_names("shift_labels", settings.shift_labels)

    def terms(self, y_pred: Any, y: Any, weight: Any, size: int) -> list[Term]:
        if self.several or self._listed:
            self._check_outputs(y_pred, y, weight)
        return [term for head in self.losses for term in head.terms(y_pred, y, weight, size)]

    def _check_outputs(self, y_pred: Any, y: Any, weight: Any) -> None:
        """Refuse outputs, targets and weights that no loss would ever look at."""
        listed = self._listed
        if listed and isinstance(y_pred, tuple | list) and len(y_pred) != listed:
            raise ValueError(
                f"The module returns {len(y_pred)} outputs, but loss has {listed} entries. "
                "Give one for each, with None for an output that has no loss."
            )
        if listed > 1 and isinstance(y, tuple | list) and len(y) > listed:
            raise ValueError(f"y holds {len(y)} targets, but loss has {listed}. Give one for each.")
        for name in weight if self.several and isinstance(weight, Mapping) else ():
            if name not in self._heads:
                raise ValueError(
                    f"sample_weight names the output {name!r}, but the outputs are "
                    f"{list(self._heads)}. Use the same keys."
                )

    def weighted(self, terms: list[Term]) -> list[Term]:
        weights = [h.weight * part for h in self.losses for part in [*h.parts.values()] or [1]]
        return [
            term if weight == 1 else term._replace(value=term.value * weight)
            for weight, term in zip(weights, terms, strict=True)
        ]

    def total(self, terms: list[Term]) -> Tensor:
        if not self.has_parts and self.losses[0].weight == 1:
            return terms[0].value
        first, *rest = (term.value for term in self.weighted(terms))
        return sum(rest, first)

    def ignored(self) -> tuple[int, ...]:
        return tuple({head.spec.ignore_index for head in self.losses})

    def without_missing(self, y: Any, weight: Any) -> Any:
        """Return the targets with 0 for each NaN that no loss and no metric will count."""
        masks: dict[int, Tensor | bool] = {}
        for head in self.heads:
            with suppress(ValueError):  # They are not arranged by output, which the loss explains.
                mask, key = head.excused(y, weight), id(head.target(y))
                masks[key] = masks.get(key, True) & (False if mask is None else mask)

        def filled(target: Tensor) -> Tensor:
            mask = masks.get(id(target))
            return target.masked_fill(mask, 0) if isinstance(mask, Tensor) else target

        return map_tensors(filled, y)

    def loss_keys(self) -> list[str]:
        return [f"{head.name}_loss" if self.several else "loss" for head in self.losses]

    def modules(self) -> dict[str, nn.Module]:
        """Return the losses that are modules, which may have parameters and buffers."""
        found = zip(self.loss_keys(), self.losses, strict=True)
        named = {key: getattr(head.loss, "module", None) for key, head in found}
        return {key: module for key, module in named.items() if isinstance(module, nn.Module)}

    def parameters_besides(self, module: nn.Module) -> dict[str, nn.Parameter]:
        """Return the losses' parameters that are not the module's, each once."""
        named = (one for key, loss in self.modules().items() for one in loss.named_parameters(key))
        seen = set(map(id, module.parameters()))
        return {name: p for name, p in named if id(p) not in seen and not seen.add(id(p))}  # type: ignore[func-returns-value]

    def losses_are_per_sample(self) -> bool:
        return all(head.loss is not None and head.loss.per_sample for head in self.losses)

    def per_sample(self) -> bool:
        """Say whether no reported value can depend on the batch size."""
        return self.losses_are_per_sample() and all(one.metric._per_sample for one in self.metrics)

    def check_names(self, argument: str, names: Iterable[str | None]) -> None:
        for name in names:
            if name not in self._heads:
                raise ValueError(
                    f"{argument} names the output {name!r}, but loss has "
                    f"{list(self._heads) if self.several else 'a single one'}. Use the same keys."
                )

    def weights(self) -> dict[str, float]:
        """Return the weight of each output, and of each term that has been given one."""
        heads = (head for head in self.losses if self.several or head.weight != 1)
        return {head.name or "loss": head.weight for head in heads} | self.term_weights

    def set_weight(self, name: str | None, weight: Any) -> None:
        check_number("Each of loss_weights", weight)
        name = None if name == "loss" and not self.several else name
        if name is None or (self.several and name in self._heads):
            self._heads[name].weight = float(weight)
        else:
            self.term_weights[name] = float(weight)

    def _track(self, argument: str, settings: Settings, names: list[str | None]) -> None:
        given = getattr(settings, argument)
        if given is None:
            return
        if type(given) is not dict:
            given = list(given) if isinstance(given, list | tuple) else [given]
            nested = any(isinstance(entry, list | tuple | None) for entry in given)
            if not nested and (len(names) == 1 or len(given) != len(names)):
                given = {head.name: given for head in self.losses}
        for name, entries in _by_output(argument, given, names).items():
            if name not in self._heads:
                self._heads[name] = _head(name, None, settings)
            for entry in entries if isinstance(entries, list | tuple) else [entries]:
                if entry is not None:
                    metric = resolve_metric(entry)
                    self._add(metric, self._heads[name], argument)

    def _add(self, metric: Metric, head: Head, argument: str) -> None:
        weighted = argument == "weighted_metrics"

        def core(metric: Metric) -> Any:
            return getattr(metric, "metric", metric)

        if any(core(tracked.metric) is core(metric) for tracked in self.metrics):
            metric = copy.deepcopy(metric)  # One object would add up both its uses.
        prefix = "" if head.name is None else f"{head.name}_"
        taken = [tracked.key for tracked in self.metrics] + ["loss", *self.loss_keys()]
        key = prefix + metric.name
        if weighted and key in taken:
            key = f"{prefix}weighted_{metric.name}"
        if key in taken:
            raise ValueError(
                f"Two values would be logged as {key!r}. Give each metric its own name: "
                "name= for one of ours, and for a function or a torchmetrics object set its "
                "attribute: metric.__name__ = 'top_2'."
            )
        self.metrics.append(Tracked(key, metric, head, weighted, argument != "validation_metrics"))

    def state_dict(self) -> list[dict[str, Any]]:
        """Return what the data has shown about each output."""
        return [
            {
                "kind": head.spec.kind,
                "found_axis": head.spec.found_axis,
                "checked": head.checked,
                "bounds": head.bounds,
                "bounds_for": head.bounds_for,
                "weights": self.weights(),
                "scale": head.spec.scale,
                "next_token": head.next_token,
            }
            for head in self.heads
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for head, saved in zip(self.heads, state, strict=False):
            head.spec.kind, head.spec.found_axis = saved["kind"], saved["found_axis"]
            head.checked, head.bounds = saved["checked"], saved["bounds"]
            head.bounds_for = saved.get("bounds_for")
            for pair in saved.get("weights", {}).items():
                self.set_weight(*pair)
            if isinstance(head.loss, ModuleLoss):
                head.spec.scale = head.spec.scale or saved.get("scale")
            if head.next_token is None:
                head.next_token = saved.get("next_token")
