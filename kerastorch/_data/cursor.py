"""Cutting passes over the data into epochs, and finding the place again after a restart."""

from collections.abc import Iterator
from typing import Any

import torch

from kerastorch._base.random import get_random_state, keeping_random_state, set_random_state
from kerastorch._data.batch import Batch, Source
from kerastorch._data.wrappers import generators_in, get_states, set_states


class Cursor:
    """With `steps`, an epoch is that many batches and the next one carries on from there."""

    def __init__(
        self, source: Source, steps: int | None, device: torch.device, passes_done: int
    ) -> None:
        self.source, self._limit, self._device = source, steps, device
        self.steps = steps or source.steps
        self._passes_done = passes_done
        self._position = 0  # Batches taken from the open pass.
        self._fingerprint: torch.Tensor | None = None
        self._open: Iterator[Batch] | None = None
        self._at_start: dict[str, Any] | None = None  # The random states that the pass began with.
        self._private: list[Any] = []  # The data's own generators, if there are backups to write.
        self._resumed: list[Any] = []  # Their states at the backup.

    def epoch(self, done: int = 0) -> Iterator[Batch]:
        """Yield the rest of an epoch of which `done` batches are over."""
        while self._limit is None or done < self._limit:
            if self._open is None:
                self._open = self._start()
            batch = next(self._open, None)
            if batch is not None:
                self._position += 1
                done += 1
                yield batch
                continue
            was_empty = self._position == 0
            self._open, self._at_start, self._position = None, None, 0
            self._passes_done += 1
            if was_empty and done == 0:
                raise ValueError(
                    "The training data gave no batches for this epoch. A generator can be read "
                    "only once: pass a Dataset, a DataLoader or a list, or make it endless and "
                    "set steps_per_epoch. With drop_last, there must be at least one full batch."
                )
            if was_empty:
                raise ValueError(
                    f"The training data ran out after {done} of this epoch's steps_per_epoch="
                    f"{self._limit} batches. A generator can be read only once: make it endless, "
                    "pass a Dataset, a DataLoader or a list, or lower steps_per_epoch or epochs."
                )
            if self._limit is None:
                return

    def _start(self) -> Iterator[Batch]:
        if self._at_start is None:
            self._at_start = self._random_states()
            return self.source.batches(self._passes_done)
        with keeping_random_state(self._device):
            set_random_state(self._at_start["global"], self._device)
            set_states(self._private, self._at_start.get("private", []))
            batches = self.source.batches(self._passes_done, self._position)
            set_states(self._private, self._resumed)  # Skipping need not read the samples.
            return batches

    def _random_states(self) -> dict[str, Any]:
        own = [generator.get_state() for generator in self.source.generators]
        private = get_states(self._private)
        return {"global": get_random_state(self._device), "own": own, "private": private}

    def take_fingerprint(self) -> None:
        """Call it before training, in which a callback may rewrite the data."""
        self._fingerprint = self.source.fingerprint()
        found = generators_in(getattr(self.source, "data", None))
        self._private = [one for one in found if one not in self.source.generators]

    def has_data_of(self, state: dict[str, Any]) -> bool:
        """Say whether `state` may be from this data."""
        saved, own = state["mark"], self._fingerprint
        if saved is None or own is None:
            return True
        return saved.shape == own.shape and torch.allclose(saved, own, rtol=1e-3, atol=1e-6)

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes_done": self._passes_done,
            "position": self._position,
            "plain_tail": self.source.plain_tail,
            "mark": self._fingerprint,
            "random": self._at_start or self._random_states(),
            "private": get_states(self._private),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes_done, self._position = state["passes_done"], state["position"]
        self._open, self._at_start = None, state["random"] if self._position else None
        self._resumed = state.get("private", [])
        set_states(self._private, self._resumed)
        for generator, saved in zip(self.source.generators, state["random"]["own"], strict=False):
            generator.set_state(saved.clone())
