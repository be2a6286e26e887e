"""What the engine needs from the layers above it, which it does not import."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from kerastorch._data.batch import Batch
from kerastorch._engine.tracker import Logs, Tracker


class Methods(Protocol):
    """The `Model`. Its steps call back into the `Step` that is under way."""

    stop_training: bool

    def train_step(self, batch: Any) -> Mapping[str, Any]: ...
    def test_step(self, batch: Any) -> Mapping[str, Any]: ...
    def predict_step(self, batch: Any) -> Any: ...


class Trainer(Protocol):
    """A `Step`, or something faster that does the same."""

    def run(self, batches: Iterator[Batch], count: int) -> int: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Hooks(Protocol):
    """The callbacks of one call."""

    def listens(self, hook: str) -> bool: ...
    def call(self, hook: str, *arguments: Any) -> None: ...
    def call_on_batch(
        self, hook: str, index: int, logs: Any, batch: Batch, outputs: Any
    ) -> None: ...
    def end_batch(self, hook: str, index: int, tracker: Tracker, batch: Batch) -> None: ...
    def stops(self, flag: str) -> bool: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any) -> None: ...


class Progress(Protocol):
    """The bar, and the line that ends a pass."""

    def begin(self, title: str, steps: int | None) -> None: ...
    def tick(self, done: int, read: Callable[[], Logs]) -> None: ...
    def note(self, title: str, logs: Logs) -> None: ...
    def end(self, done: int, logs: Logs) -> None: ...


class HistoryRecord(Protocol):
    """The `History`."""

    epoch: list[int]
    paused: bool

    def set_row(self, epoch: int, logs: Logs) -> None: ...
    def set_validation(self, step: int, epoch: int, logs: Logs, again: bool = False) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checks:
    """What a `Step` shows to diagnostics. These do nothing; `_checks/` has the real ones."""

    def first_batch(self, batch: Batch) -> AbstractContextManager[None]:
        return nullcontext()

    def fits_earlier_bounds(self) -> bool:
        return True

    def each_batch(self, batch: Batch, is_compiled: bool = False) -> None:
        pass

    def loss_arguments(self, y_pred: Any, y: Any, size: int) -> None:
        pass

    def before_update(self, loss: Any) -> None:
        pass

    def explain(self, error: Exception, batch: Batch) -> None:
        pass

    def end_epoch(self, has_updated: bool) -> None:
        pass
