"""The running losses and metrics of one pass over the data."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.tree import describe, map_tensors
from kerastorch._devices.turns import ANY_TIME
from kerastorch._devices.workers import Workers
from kerastorch._engine.attribute_metrics import AttributeMetrics
from kerastorch._engine.objective import Objective, Tracked
from kerastorch._migrations.metrics import tracker_state
from kerastorch.losses._base import Term
from kerastorch.losses._heads import Head
from kerastorch.metrics._base import Metric
from kerastorch.metrics._nans import nan_probes
from kerastorch.metrics._sums import Sums

Logs = dict[str, Any]


class KeyKind(str, Enum):
    """What a running mean is of. Backups hold the values."""

    LOGGED = "logged"  # An output's loss, or something that the step returns.
    TERM = "term"  # An entry of a mapping of losses, or a part of a sum of losses.
    ADJUSTED = "adjusted"  # How often the step's loss was not the sum of its terms.
    PROBE = "probe"  # It is NaN once the output of that name has been.


Key = tuple[KeyKind, str]
_LOSS: Key = (KeyKind.LOGGED, "loss")
_ADJUSTED: Key = (KeyKind.ADJUSTED, "")


def _beside(tensor: Tensor, value: Any) -> Any:
    return value.to(tensor.device) if isinstance(value, Tensor) else float(value)


def named_values(key: str, value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield a metric's result as floats under their log keys, and matrices as they are."""
    if isinstance(value, float):
        yield key, float(value)
        return
    if isinstance(value, Mapping):
        for name, one in value.items():
            # The labels that a detection metric has met are no score.
            if name != "classes" or not torch.is_tensor(one) or one.is_floating_point():
                yield from named_values(f"{prefix}{name}", one, f"{prefix}{name}_")
        return
    try:
        array = np.array(map_tensors(lambda one: one.detach().cpu().tolist(), value), float)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or value is None:
        raise TypeError(
            f"The metric {key!r} gave {describe(value)}, but logs hold numbers. Return a number, "
            "a vector, a matrix, or a dict of them."
        )
    if array.size == 1:
        yield key, array.item()
    elif array.ndim == 1:
        yield from ((f"{key}_{index}", one) for index, one in enumerate(array.tolist()))
    else:
        yield key, array


class Scored(NamedTuple):
    """What a step has passed to the loss or the metrics."""

    y: Any
    y_pred: Any
    weight: Any


class Tracker:
    scored: Scored | None = None  # Of the latest batch, if the step was told to keep it.
    turn = ANY_TIME  # For reading the totals between two steps.

    def __init__(
        self, objective: Objective, workers: Workers, copies: bool = False, training: bool = False
    ) -> None:
        """`copies` leaves the metric objects to a pass that is still under way."""
        self._objective, self.workers = objective, workers
        self._loss_keys = objective.loss_keys()
        self.metrics = [
            replace(tracked, metric=copy.deepcopy(tracked.metric)) if copies else tracked
            for tracked in objective.metrics
            if tracked.in_training or not training
        ]
        self._terms: set[str] = set()  # As of the latest results. So are the matrices.
        self._matrices: Logs = {}
        self.attributes = AttributeMetrics()
        pairs = zip(objective.losses, self._loss_keys, strict=True)
        self._part_keys = [  # For each output, the key among the means of each of its terms.
            [(KeyKind.TERM, f"{key.removesuffix('loss')}{name}_loss") for name in head.parts]
            or [(KeyKind.LOGGED, key)]
            for head, key in pairs
        ]
        self.reset()

    def reset(self) -> None:
        self._means: dict[Key, Sums] = {}
        self.latest: dict[str, tuple[Any, Any]] = {}  # The last batch's means and counts.
        self._first_weights: dict[str, float] | None = None
        self.measured = False  # A custom step need not call compute_metrics.
        self._earlier: dict[str, Any] | None = None  # The totals of the intervals before this one.
        self._whole: list[Tracked] = []  # Copies of the metrics that cannot be joined to those.
        for tracked in self.metrics:
            tracked.metric.reset_state()
        self.attributes.reset()

    def start_interval(self) -> None:
        """Start the means and metrics again, in mid-pass. Every worker must call it."""
        if self._earlier is None:
            self._copy_unmergeable()
        self._earlier = self._joined([*filter(None, [self._earlier]), *self._gathered()])
        self._means, self._first_weights = {}, None
        with self.attributes.lock:
            held = [metric for metric in self.attributes.metrics.values() if metric._mergeable]
            for metric in (*(tracked.metric for tracked in self.metrics), *held):
                metric.reset_state()

    def join_intervals(self) -> None:
        """Go back to the totals of the whole pass. Every worker must call it."""
        if self._earlier is not None:
            state = self._joined([self._earlier, *self._gathered()])
            state["metrics"] |= {one.key: one.metric.state_dict() for one in self._whole}
            self.load_state_dict(state, None)

    def _copy_unmergeable(self) -> None:
        found = (one for one in self.metrics if not one.metric._mergeable)
        self._whole = [replace(one, metric=copy.deepcopy(one.metric)) for one in found]

    def add(self, key: Key, mean: Any, count: Any) -> None:
        sums = self._means.get(key)
        if sums is None:
            sums = self._means[key] = Sums(means=True)
            self._first_weights = self._first_weights or self._objective.weights()
        sums.add(row := (mean, count))
        if key[0] is KeyKind.LOGGED:
            self.latest[key[1]] = row

    def add_term(self, name: str, term: Term, kind: KeyKind = KeyKind.LOGGED) -> None:
        """The term's value may be anything that a step returns: a number, an array, a tensor."""
        value: Any = term.value
        if isinstance(value, Tensor):
            value = value.detach()
            value = value if not value.ndim and value.is_floating_point() else value.float().mean()
        else:
            value = float(np.mean(value) if isinstance(value, np.ndarray) else value)
        self.add((kind, name), value / term.count if term.summed else value, term.count)

    def add_terms(self, terms: list[Term], total: Tensor, loss: Any) -> None:
        """Take each output's term. `loss` is what the step has made of their `total`, or None."""
        keys = [key for keys in self._part_keys for key in keys]
        for (kind, name), term in zip(keys, terms, strict=True):
            self.add_term(name, term, kind)
        if loss is not None:
            self.add_term("", Term(total != _beside(total, loss), 1), KeyKind.ADJUSTED)

    def add_entries(self, entries: Mapping[str, Tensor], count: Any, size: int) -> None:
        """Take the scalars of a mapping of losses."""
        # What is a scalar only in a batch of one row is an output that was squeezed.
        takes_new = size > 1 or not self._means
        for key, value in entries.items():
            if takes_new or (KeyKind.TERM, key) in self._means:
                self.add_term(key, Term(value, count), KeyKind.TERM)

    def has_entries(self, keys: Iterable[str]) -> bool:
        return all((KeyKind.TERM, key) in self._means for key in keys)

    def keep(self, scored: Scored) -> None:
        self.scored = scored

    def measure(self, y_pred: Any, y: Any, weight: Any, size: int, is_filler: bool) -> None:
        self.measured, head = True, None
        for tracked in self.metrics + self._whole:
            metric = tracked.metric
            if head is not tracked.head:
                head, spec = tracked.head, tracked.head.metric_spec()
                output, target, weights = head.pick(y_pred, y, weight, size)
                is_tensor = type(output) is Tensor
                output = output.detach() if is_tensor else map_tensors(Tensor.detach, output)
                if not is_filler:
                    self._probe(head, output, target)
            rows = (output, target, weights if tracked.weighted else None)
            if self.workers.count > 1 and not metric._mergeable:
                self._measure_everyones(tracked, None if is_filler else rows, output)
            elif not is_filler:
                (metric._update_known if spec.skips_nan else metric._update)(*rows, spec)

    def _probe(self, head: Head, output: Any, target: Any) -> None:
        for probe in nan_probes(output, target, head.spec):
            self.add((KeyKind.PROBE, head.name or ""), probe, 1)

    def _has_been_nan(self, head: Head) -> bool:
        probes = self._means.get((KeyKind.PROBE, head.name or ""))
        return probes is not None and math.isnan(probes.mean())

    def _measure_everyones(self, tracked: Tracked, rows: Any, output: Any) -> None:
        """Give each worker's metric all rows, since we cannot know how to join its state."""
        device = output.device if isinstance(output, Tensor) else torch.device("cpu")
        head, metric = tracked.head, tracked.metric
        own = map_tensors(Tensor.cpu, rows), head.has_weightless_nan
        for part, has_nan in self.workers.gather(own):
            head.has_weightless_nan |= has_nan
            if part is not None:
                moved, spec = map_tensors(lambda one: one.to(device), part), head.metric_spec()
                update = metric._update_known if spec.skips_nan else metric._update
                update(moved[0], moved[1], moved[2], spec)

    def means(self) -> Logs:
        """Return this worker's losses and custom values, which are cheap to read."""
        with self.turn:
            means = {key: sums.mean() for key, sums in self._means.items()}
        logs = {name: mean for (kind, name), mean in means.items() if kind is KeyKind.LOGGED}
        # Each term is exact over its own count, so their sum is the best figure if it is the loss.
        is_their_sum = not means.get(_ADJUSTED, _LOSS in means)
        if _LOSS in means and self._first_weights not in (None, self._objective.weights()):
            is_their_sum = False  # They were weighed otherwise earlier in the pass.
        if self._part_keys[0][0] in means:
            heads, totals = self._objective.losses, {}
            for head, name, parts in zip(heads, self._loss_keys, self._part_keys, strict=True):
                factors = zip(head.parts.values() or [1], parts, strict=True)
                totals[name] = sum(factor * means[part] for factor, part in factors)
            logs = totals | logs
            if is_their_sum:
                logs["loss"] = sum(
                    h.weight * t for h, t in zip(heads, totals.values(), strict=True)
                )
        for held, result in self.attributes.results().items():
            found = {
                name: one for name, one in named_values(held, result, "") if isinstance(one, float)
            }
            logs = {k: one for k, one in logs.items() if k != held or held in found} | found
        terms = {name: mean for (kind, name), mean in means.items() if kind is KeyKind.TERM}
        self._terms = terms.keys() - logs.keys()
        logs |= {name: mean for name, mean in terms.items() if name in self._terms}
        return {"loss": logs.pop("loss"), **logs} if "loss" in logs else logs

    def local_results(self) -> Logs:
        """Return the values of this worker's rows. It waits for no other worker."""
        logs, self._matrices, taken = self.means(), {}, {"loss", *self._loss_keys}
        for tracked in self.metrics if self.measured else ():
            prefix = tracked.key.removesuffix(tracked.metric.name)
            with self.turn:
                factor = math.nan if self._has_been_nan(tracked.head) else 1.0
                values = list(named_values(tracked.key, tracked.metric.result(), prefix))
            for key, value in values:
                if key in taken:
                    raise ValueError(
                        f"Two values would be logged as {key!r}, one of them from the metric "
                        f"{tracked.key!r}. Give each metric, and each key of a dict, its own name."
                    )
                taken.add(key)
                if key in self._terms:  # The metric takes its place, also in evaluate's list.
                    self._terms.remove(key)
                    del logs[key]
                (logs if isinstance(value, float) else self._matrices)[key] = value * factor
        return logs

    def scores(self, logs: Logs, return_dict: bool) -> Any:
        """Return the latest results as `evaluate` gives them."""
        names = self._objective.listed = [key for key in logs if key not in self._terms]
        if return_dict:
            return logs | self._matrices
        return logs[names[0]] if len(names) == 1 else [logs[key] for key in names]

    def results(self) -> Logs:
        """Return the values of all workers' rows."""
        if self.workers.count == 1:
            return self.local_results()
        local = self._local_state()
        self._load(self.state_dict())
        try:
            return self.local_results()
        finally:
            self._load(local)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all workers as one, so that any number can take it up."""
        state = self._joined(self._gathered())
        # Any other metric has seen every worker's rows, and its tensors stay where they are.
        with self.attributes.lock:
            others = {
                k: one.state_dict() for k, one in self._stateful().items() if not one._mergeable
            }
        return state | {"metrics": state["metrics"] | others, "earlier": self._earlier}

    def _gathered(self) -> list[dict[str, Any]]:
        """Return every worker's means, and its states of the metrics that can be joined."""
        return self.workers.gather(self._local_state())

    def _joined(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        shares: dict[tuple[str, str], list[list[Tensor]]] = {}
        for state in states:
            for kind, name, totals in state["means"]:
                shares.setdefault((kind, name), []).append(totals)
        merged = {
            key: metric._merged([state["metrics"][key] for state in states])
            for key, metric in self._stateful().items()
            if metric._mergeable
        }
        return {
            "means": [[*key, Sums.merged(totals)] for key, totals in shares.items()],
            "weights": states[0]["weights"],
            "sources": states[0]["sources"],
            "measured": any(state["measured"] for state in states),
            "metrics": merged,
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None) -> None:
        """With a `device`, the tensors of the user's metrics go there."""
        self._earlier, self._whole = state.get("earlier"), []
        if self._earlier is not None:
            self._copy_unmergeable()
        self._load(tracker_state(state))
        for key, metric in self._stateful().items():
            if not metric._mergeable and key in state["metrics"]:
                saved = map_tensors(lambda t: t.to(device or t.device), state["metrics"][key])
                metric.load_state_dict(saved)
        if self.workers.rank > 0:  # Worker 0 carries everyone's totals from here on.
            self._means = {}
            for metric in self._stateful().values():
                if metric._mergeable:
                    metric.reset_state()

    def _stateful(self) -> dict[str, Metric]:
        whole = {f"whole {tracked.key}": tracked.metric for tracked in self._whole}
        return (
            {tracked.key: tracked.metric for tracked in self.metrics}
            | self.attributes.metrics
            | whole
        )

    def _local_state(self) -> dict[str, Any]:
        with self.attributes.lock:
            metrics = {k: one.state_dict() for k, one in self._stateful().items() if one._mergeable}
        return {
            "means": [
                [kind.value, name, sums.state_dict()] for (kind, name), sums in self._means.items()
            ],
            "measured": self.measured,
            "weights": self._first_weights,
            "metrics": metrics,
            "sources": self.attributes.sources,
        }

    def _load(self, state: dict[str, Any]) -> None:
        """Take up the means, and the metrics whose states can be joined."""
        self._means = {}
        for kind, name, totals in state["means"]:
            sums = self._means[KeyKind(kind), name] = Sums(means=True)
            sums.load_state_dict(totals)
        self._first_weights, self.measured = state["weights"], state["measured"]
        self.attributes.sources = dict(state["sources"])
        for key, metric in self._stateful().items():
            if metric._mergeable and key in state["metrics"]:
                metric.load_state_dict(state["metrics"][key])
