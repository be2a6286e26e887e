"""The running losses and metrics of one pass over the data."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kerastorch._base.tree import describe, map_tensors
from kerastorch._devices.workers import Workers
from kerastorch._engine.objective import Objective, Tracked
from kerastorch.losses._base import Term
from kerastorch.metrics._sums import Sums

Logs = dict[str, Any]
_ADJUSTED = ""  # Among the means: how often the step's loss was not the sum of its terms.


def _beside(tensor: Tensor, value: Any) -> Any:
    return value.to(tensor.device) if isinstance(value, Tensor) else float(value)


def _as_number(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"The metric {key!r} gave {describe(value)}, but logs hold single numbers. "
            "Average it (average='macro'), or return a dict of numbers."
        ) from None


class Tracker:
    def __init__(self, objective: Objective, workers: Workers, copies: bool = False) -> None:
        """`copies` leaves the metric objects to a pass that is still under way."""
        self._objective, self.workers = objective, workers
        self._loss_keys = objective.loss_keys()
        self.metrics = [
            replace(tracked, metric=copy.deepcopy(tracked.metric)) if copies else tracked
            for tracked in objective.metrics
        ]
        self.reset()

    def reset(self) -> None:
        self._means: dict[str, Sums] = {}
        self.measured = False  # A custom step need not call compute_metrics.
        for tracked in self.metrics:
            tracked.metric.reset_state()

    def add(self, key: str, mean: Any, count: Any) -> None:
        sums = self._means.get(key)
        if sums is None:
            sums = self._means[key] = Sums(means=True)
        sums.add((mean, count))

    def add_term(self, key: str, term: Term) -> None:
        """The term's value may be anything that a step returns: a number, an array, a tensor."""
        value: Any = term.value
        if isinstance(value, Tensor):
            value = value.detach()
            value = value if not value.ndim and value.is_floating_point() else value.float().mean()
        else:
            value = float(value)
        self.add(key, value / term.count if term.summed else value, term.count)

    def add_terms(self, terms: list[Term], total: Tensor, loss: Any) -> None:
        """Take each output's term. `loss` is what the step has made of their `total`, or None."""
        for key, term in zip(self._loss_keys, terms, strict=True):
            self.add_term(key, term)
        if loss is not None:
            self.add_term(_ADJUSTED, Term(total != _beside(total, loss), 1))

    def measure(self, y_pred: Any, y: Any, weight: Any, size: int, is_filler: bool) -> None:
        self.measured = True
        for tracked in self.metrics:
            head, metric = tracked.head, tracked.metric
            output, target, weights = head.pick(y_pred, y, weight, size)
            output = map_tensors(Tensor.detach, output)
            rows = (output, target, weights if tracked.weighted else None)
            if self.workers.count > 1 and not metric._mergeable:
                self._measure_everyones(tracked, None if is_filler else rows, output)
            elif not is_filler:
                metric._update(*rows, head.spec)

    def _measure_everyones(self, tracked: Tracked, rows: Any, output: Any) -> None:
        """Give each worker's metric all rows, since we cannot know how to join its state."""
        device = output.device if isinstance(output, Tensor) else torch.device("cpu")
        for part in self.workers.gather(map_tensors(Tensor.cpu, rows)):
            if part is not None:
                moved = map_tensors(lambda tensor: tensor.to(device), part)
                tracked.metric._update(moved[0], moved[1], moved[2], tracked.head.spec)

    def means(self) -> Logs:
        """Return this worker's losses and custom values, which are cheap to read."""
        logs = {}
        for key, sums in self._means.items():
            total, count = sums.totals()
            logs[key] = float(total / count) if count else 0.0
        # Each term is exact over its own count, so their sum is the best figure if it is the loss.
        is_their_sum = not logs.pop(_ADJUSTED, "loss" in logs)
        if is_their_sum and self._loss_keys[0] in logs:
            pairs = zip(self._objective.losses, self._loss_keys, strict=True)
            logs["loss"] = sum(head.weight * logs[key] for head, key in pairs)
        return {"loss": logs.pop("loss"), **logs} if "loss" in logs else logs

    def own_results(self) -> Logs:
        """Return the values of this worker's rows. It waits for no other worker."""
        logs = self.means()
        for tracked in self.metrics if self.measured else ():
            value = tracked.metric.result()
            prefix = tracked.key.removesuffix(tracked.metric.name)
            if isinstance(value, Mapping):
                logs.update({prefix + k: _as_number(k, one) for k, one in value.items()})
            else:
                logs[tracked.key] = _as_number(tracked.key, value)
        return logs

    def results(self) -> Logs:
        """Return the values of all workers' rows."""
        if self.workers.count == 1:
            return self.own_results()
        own = self._own_state()
        self._load(self.state_dict())
        try:
            return self.own_results()
        finally:
            self._load(own)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all workers as one, so that any number can take it up."""
        own = self._own_state()
        sent = {tracked.key for tracked in self.metrics if tracked.metric._mergeable}
        # Any other metric has seen every worker's rows, and its tensors stay where they are.
        states = self.workers.gather(own | {"metrics": {key: own["metrics"][key] for key in sent}})
        means = {key: Sums() for state in states for key in state["means"]}
        for key, sums in means.items():
            sums.load_state_dict(*(state["means"].get(key, []) for state in states))
        merged = {
            tracked.key: tracked.metric._merged([state["metrics"][tracked.key] for state in states])
            for tracked in self.metrics
            if tracked.key in sent
        }
        return {
            "means": {key: sums.state_dict() for key, sums in means.items()},
            "measured": any(state["measured"] for state in states),
            "metrics": own["metrics"] | merged,
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device | None) -> None:
        """With a `device`, the tensors of the user's own metrics go there."""
        self._load(state)
        for tracked in self.metrics:
            if not tracked.metric._mergeable:
                saved = map_tensors(
                    lambda t: t.to(device or t.device), state["metrics"][tracked.key]
                )
                tracked.metric.load_state_dict(saved)
        if self.workers.rank > 0:  # Worker 0 carries everyone's totals from here on.
            self._means = {}
            for tracked in self.metrics:
                if tracked.metric._mergeable:
                    tracked.metric.reset_state()

    def _own_state(self) -> dict[str, Any]:
        return {
            "means": {key: sums.state_dict() for key, sums in self._means.items()},
            "measured": self.measured,
            "metrics": {tracked.key: tracked.metric.state_dict() for tracked in self.metrics},
        }

    def _load(self, state: dict[str, Any]) -> None:
        """Take up the means, and the metrics whose states can be joined."""
        self._means = {key: Sums(means=True) for key in state["means"]}
        self.measured = state["measured"]
        for key, sums in self._means.items():
            sums.load_state_dict(state["means"][key])
        for tracked in self.metrics:
            if tracked.metric._mergeable:
                tracked.metric.load_state_dict(state["metrics"][tracked.key])
