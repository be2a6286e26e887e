"""The one rule for "improved", which every callback that watches a value shares."""

import math
from collections.abc import Mapping
from typing import Any

from kerastorch._base.docstrings import SharedArgs
from kerastorch._base.messages import check_choice, check_number, suggest
from kerastorch.callbacks._base import validates_by_clock
from kerastorch.metrics._resolve import direction_of

monitor_args = SharedArgs("""
    monitor: The log key to watch, such as `"val_loss"` or `"val_accuracy"`. A key that the run
        does not log is an error, which lists the available keys. It is raised before training,
        unless a custom step, a metric or another callback might still add the key.
    min_delta: The absolute amount by which a value must beat the best so far to count as an
        improvement. NaN is never an improvement.
    mode: `"min"` if lower values of `monitor` are better, or `"max"` if higher ones are. `"auto"`
        finds out from the metric or from the end of the key, such as `loss` or `accuracy`, and
        raises an error if neither tells.
""")


class Monitor:
    """Made anew in `on_train_begin`, from the callback's `monitor` and `mode`."""

    def __init__(self, callback: Any, min_delta: float = 0.0) -> None:
        key, mode, state = callback.monitor, callback.mode, getattr(callback, "fit_state", None)
        self.owner, self.key, self.min_delta = type(callback).__name__, key, min_delta
        check_monitor(key, mode, min_delta)
        self._validates, self._by_clock, directions = False, validates_by_clock(callback), {}
        if state is not None and state.is_fitting:
            self._validates, directions = state.has_validation, state.log_keys
            if key in state.absent_keys:
                raise ValueError(
                    f"{self.owner} monitors {key!r}, but this module gives no loss in eval mode. "
                    "Monitor a metric, as with monitor='val_map', mode='max'."
                )
            if key not in directions and state.sees_only_log_keys(callback):
                self._refuse(list(directions))
            ahead = range(state.epoch, callback.params["epochs"])
            needs_validation = self._validates and key.startswith("val_")
            if needs_validation and ahead and not any(map(state.validates, ahead)):
                raise ValueError(
                    f"{self.owner} monitors {key!r}, but with this validation_freq no epoch up to "
                    f"{ahead.stop} is validated. Lower it, or monitor 'loss'."
                )
        direction = (directions.get(key) or direction_of(key)) if mode == "auto" else mode
        if direction is None:
            raise ValueError(
                f"{self.owner} monitors {key!r}, but cannot tell whether higher or lower is "
                "better. Pass mode='max' or mode='min'."
            )
        self.direction: str = direction
        self._sign = 1 if direction == "max" else -1

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()  # The next fit makes its own, and a pickle names no private class.

    def read(self, logs: Mapping[str, Any] | None) -> float | None:
        """Return the watched value, or `None` in an epoch with no validation."""
        logs = logs or {}
        if self.key in logs:
            return float(logs[self.key])
        validated = any(key.startswith("val_") for key in logs)
        if not (self.key.startswith("val_") and self._validates and not validated):
            self._refuse(list(logs))
        return None

    def beats(self, value: float, other: float | None) -> bool:
        """Say whether `value` is better than `other`, if there is one, by more than `min_delta`."""
        if math.isnan(value):
            return False
        return other is None or self._sign * (value - other) > self.min_delta

    def describe(self, value: float, best: float | None) -> str:
        """Say how `value` compares with the best before it."""
        before = -self._sign * math.inf if best is None else best
        if self.beats(value, best):
            return f"{self.key} improved from {before:.5g} to {value:.5g}"
        return f"{self.key} did not improve from {before:.5g}"

    def _refuse(self, keys: list[str]) -> None:
        fix = suggest(self.key, keys) or " Monitor one of these."
        if self._by_clock and not suggest(self.key, keys):
            fix += " Under Every, a callback must add its own keys in on_validation_result."
        if self.key.startswith("val_") and not self._validates:
            fix = " Pass validation_data or validation_split to fit(), or monitor 'loss'."
        raise ValueError(f"{self.owner} monitors {self.key!r}, but this run logs only {keys}.{fix}")


def ranks_alike(callback: Any, state: Mapping[str, Any]) -> bool:
    """Say whether the scores in a saved state are of a callback's key and direction."""
    key, modes = callback.monitor, (callback.mode, state.get("mode"))
    directions = {direction_of(key) if mode == "auto" else mode for mode in modes} - {None}
    return state.get("monitor", key) == key and len(directions) < 2


def check_monitor(key: str, mode: str, min_delta: float = 0.0) -> None:
    if not isinstance(key, str):
        raise TypeError(f"monitor must be a log key such as 'val_loss', but got {key!r}.")
    check_choice("mode", mode, ["auto", "min", "max"])
    check_number("min_delta", min_delta)
