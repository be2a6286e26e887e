"""Several losses of one output, added up."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from kerastorch.losses._base import LossAdapter, Term
from kerastorch.losses._spec import OutputSpec


def _agreed(parts: Sequence[LossAdapter], read: Callable[[LossAdapter], Any], what: str) -> Any:
    found = {read(part): part for part in parts if read(part) is not None}
    if len(found) > 1:
        (one, first), (other, second), *_ = found.items()
        raise ValueError(
            f"The parts of a Sum read one output, but they differ in its {what}: {first.label} "
            f"has {one!r} and {second.label} has {other!r}. Choose parts that agree."
        )
    return next(iter(found), None)


class SumLoss(LossAdapter):
    label = "The Sum of losses"

    def __init__(self, module: Any, parts: dict[str, LossAdapter]) -> None:
        self.module, self.parts = module, parts
        self.weights = dict(zip(parts, module.weights, strict=True))
        every = list(parts.values())
        scaled = [part for part in every if part.scale is not None]
        # A name that takes logits also takes probabilities, or their logs.
        firm = [p for p in scaled if p.scale != "logits" or p.fixed_scale or not p.named]
        if any(part.scale in ("margins", "log_rates") for part in firm):
            firm = scaled
        self.scale = _agreed(firm or scaled, lambda part: part.scale, "scale")
        self.kind = _agreed(scaled or every, lambda part: part.kind, "kind")
        self.class_axis = _agreed(every, lambda part: part.class_axis, "class axis")
        self.ignore_index = _agreed(every, lambda part: part.ignore_index, "ignored label")
        self.quantiles = _agreed(every, lambda part: part.quantiles or None, "quantiles") or ()
        self.named = all(part.named for part in scaled or every)
        self.fixed_scale = any(part.fixed_scale for part in scaled or every)
        self.keras = all(part.keras for part in every)
        self.per_sample = all(part.per_sample for part in every)
        self.symmetric = all(part.symmetric for part in every)
        self.takes_scaled_targets = all(part.takes_scaled_targets for part in every)
        self.takes_trees = all(part.takes_trees for part in every)

    def smooth(self, amount: float) -> bool:
        return sum(part.smooth(amount) for part in self.parts.values()) > 0

    def terms(
        self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int
    ) -> dict[str, Term]:
        """Return each part's term, before its weight. Each has a count of its own."""
        terms = {}
        # Those with a scale go first, since they may have yet to find the output's kind.
        for key, part in sorted(self.parts.items(), key=lambda item: item[1].scale is None):
            if part.kind == "regression" and part.scale is None and self.scale is not None:
                terms[key] = self._distance(part, y_pred, y_true, weight, spec, size)
            else:
                terms[key] = part.term(y_pred, y_true, weight, spec, size)
        return {key: terms[key] for key in self.parts}

    def term(self, y_pred: Any, y_true: Any, weight: Any, spec: OutputSpec, size: int) -> Term:
        terms = self.terms(y_pred, y_true, weight, spec, size)
        first, *rest = (self.weights[key] * term.value for key, term in terms.items())
        return next(iter(terms.values()))._replace(value=sum(rest, first))

    def _distance(
        self,
        part: LossAdapter,
        y_pred: Tensor,
        y_true: Tensor,
        weight: Any,
        spec: OutputSpec,
        size: int,
    ) -> Term:
        """Compare probabilities or rates with the targets, as the metric of that name does."""
        values, as_values = spec.values(y_pred), replace(spec, kind="regression")
        if spec.kind == "binary" and values.numel() == y_true.numel():
            y_true = y_true.reshape(values.shape)
            if (kept := spec.kept_flags(y_true)) is not None:  # Padding adds no error.
                term = part.term(values * kept, y_true.where(kept, 0), weight, as_values, size)
                share = kept.sum() / kept.numel()
                if term.summed:
                    return term
                return Term(term.value / share.clamp(min=1e-30), term.count * share)
        return part.term(values, y_true, weight, as_values, size)
