"""The running losses and metrics of one pass over the data."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kerastorch._steps.objective import Objective, Tracked
from kerastorch._tree import describe, map_tensors
from kerastorch._workers import Workers
from kerastorch.losses._base import Term
from kerastorch.metrics._sums import Sums

Logs = dict[str, Any]


def _as_number(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"The metric {key!r} gave {describe(value)}, but logs hold single numbers. "
            "Average it (average='macro'), or return a dict of numbers."
        ) from None


class Scoreboard:
    def __init__(self, objective: Objective, workers: Workers, copies: bool = False) -> None:
        """`copies` leaves the metric objects to a pass that is still under way."""
        self._objective, self._workers = objective, workers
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

    def add(self, key: str, mean: Any, extent: Any) -> None:
        sums = self._means.get(key)
        if sums is None:
            sums = self._means[key] = Sums(means=True)
        sums.add((mean, extent))

    def add_terms(self, terms: list[Term]) -> None:
        for key, (value, extent, summed) in zip(self._loss_keys, terms, strict=True):
            self.add(key, value.detach() / extent if summed else value.detach(), extent)

    def measure(self, y_pred: Any, y: Any, weight: Any, size: int, stand_in: bool) -> None:
        self.measured = True
        for tracked in self.metrics:
            head, metric = tracked.head, tracked.metric
            output, target, weights = head.pick(y_pred, y, weight, size)
            output = map_tensors(Tensor.detach, output)
            rows = (output, target, weights if tracked.weighted else None)
            if self._workers.count > 1 and not metric._mergeable:
                self._measure_everyones(tracked, None if stand_in else rows, output)
            elif not stand_in:
                metric._update(*rows, head.reading)

    def _measure_everyones(self, tracked: Tracked, rows: Any, output: Any) -> None:
        """Give each worker's metric all rows, since we cannot know how to join its state."""
        device = output.device if isinstance(output, Tensor) else torch.device("cpu")
        for part in self._workers.gather(map_tensors(Tensor.cpu, rows)):
            if part is not None:
                moved = map_tensors(lambda tensor: tensor.to(device), part)
                tracked.metric._update(moved[0], moved[1], moved[2], tracked.head.reading)

    def means(self) -> Logs:
        """Return this worker's losses and custom values, which are cheap to read."""
        logs = {}
        for key, sums in self._means.items():
            total, extent = sums.totals()
            logs[key] = float(total / extent) if extent else 0.0
        if "loss" not in logs and self._loss_keys[0] in logs:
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
        if self._workers.count == 1:
            return self.own_results()
        own = self._own_state()
        self._load(self.state_dict())
        try:
            return self.own_results()
        finally:
            self._load(own)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all workers as one, so that any number can take it up."""
        states = self._workers.gather(map_tensors(Tensor.cpu, self._own_state()))
        means = {key: Sums() for state in states for key in state["means"]}
        for key, sums in means.items():
            sums.load_state_dict(*(state["means"].get(key, []) for state in states))
        return {
            "means": {key: sums.state_dict() for key, sums in means.items()},
            "measured": any(state["measured"] for state in states),
            "metrics": {
                t.key: t.metric._merged([state["metrics"][t.key] for state in states])
                for t in self.metrics
            },
        }

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self._load(state, device)
        if self._workers.rank > 0:  # Worker 0 carries everyone's totals from here on.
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

    def _load(self, state: dict[str, Any], device: torch.device | None = None) -> None:
        """Take a state up. Without `device`, metrics that see every row are left as they are."""
        self._means, self.measured = (
            {key: Sums(means=True) for key in state["means"]},
            state["measured"],
        )
        for key, sums in self._means.items():
            sums.load_state_dict(state["means"][key])
        for tracked in self.metrics:
            saved = state["metrics"][tracked.key]
            if tracked.metric._mergeable:
                tracked.metric.load_state_dict(saved)
            elif device is not None:
                tracked.metric.load_state_dict(map_tensors(lambda t: t.to(device), saved))
