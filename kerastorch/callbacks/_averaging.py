"""Averaging the weights along a run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import swa_utils

from kerastorch._messages import check_choice, check_count, check_number, warn
from kerastorch._precision import at_least_float32
from kerastorch.callbacks._base import Callback


class WeightAveraging(Callback):
    """Keep an average of the weights, and use it wherever the model is judged or saved.

    `"ema"` is an exponential moving average, taken after each optimizer update. `"swa"` is the
    plain mean of the weights at the end of each epoch. Both begin at `start_epoch`, counted from
    0, and average BatchNorm's statistics too.

    The module holds the average from the end of an epoch's batches until the next epoch begins.
    So validation, checkpoints and `EarlyStopping` all see it, and `fit` ends with it in place.

    Example:
        >>> last_five_of_twenty = WeightAveraging("swa", start_epoch=15)
    """

    _runs_first = True

    def __init__(self, mode: str = "ema", decay: float = 0.99, start_epoch: int = 0) -> None:
        self.mode, self.decay, self.start_epoch = mode, decay, start_epoch
        self._reset()

    def _reset(self) -> None:
        check_choice("mode", self.mode, ["ema", "swa"])
        check_number("decay", self.decay, below=1)
        check_count("start_epoch", self.start_epoch, 0)
        self._average: dict[str, Tensor] = {}
        self._trained: dict[str, Tensor] = {}  # Set aside while the module holds the average.
        self._live: dict[str, Tensor] = {}  # The module's own tensors.
        self._count = self._updates_seen = 0
        self._active = False

    def _is_idle(self, hook: str) -> bool:
        return hook == "on_train_batch_end" and self.mode == "swa"

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._active, self._updates_seen = epoch >= self.start_epoch, self._updates_done()
        if self._count:
            self._track()  # Something may have been unfrozen.
        self._put(self._trained)
        self._trained = {}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.mode == "ema":
            self._add_if_updated()

    def on_test_begin(self, logs: Any = None) -> None:
        self._end_batches()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_batches()

    def on_train_end(self, logs: Any = None) -> None:
        self._average, self._trained = {}, {}
        if not self._count:
            warn(
                "WeightAveraging averaged nothing, as there was no update from "
                f"start_epoch={self.start_epoch} on. Lower it, and in a train_step of your own "
                "call self.update(loss)."
            )
        elif self.mode == "ema" and (share := self.decay ** (self._count - 1)) > 0.1:
            warn(
                f"After {self._count} updates at decay={self.decay}, the first weights still make "
                f"up {share:.0%} of the average. Lower decay, or train for longer."
            )

    def _release(self) -> None:
        self._live, self._active = {}, False

    def _end_batches(self) -> None:
        if not self._active:
            return
        self._add_if_updated()  # With accumulation, the last update comes after the last batch.
        self._active = False
        self._trained = {name: self._live[name].detach().clone() for name in self._average}
        self._put(self._average)
        # Each worker has averaged the BatchNorm statistics of its own rows.
        state = self.model._state
        state.copy_from_chief(state.workers, parameters=False)

    @torch.no_grad()
    def _add_if_updated(self) -> None:
        if not self._active or self._updates_done() == self._updates_seen:
            return
        self._updates_seen = self._updates_done()
        if self._count:
            ema = self.mode == "ema"
            add = (
                swa_utils.get_ema_multi_avg_fn(self.decay)
                if ema
                else swa_utils.get_swa_multi_avg_fn()
            )
            current = [at_least_float32(self._live[name]) for name in self._average]
            add(list(self._average.values()), current, self._count)
        else:
            self._track()
        self._count += 1

    def _updates_done(self) -> int:
        return self.model._state.compiled().updater.progress.updates_done

    def _track(self) -> None:
        """Start an average for each tensor that training changes and that has none yet."""
        self._live = {}
        for name, tensor, changes in self._tensors():
            self._live[name] = tensor
            if changes and name not in self._average:
                # In bfloat16, a step of (1 - decay) would be rounded away.
                self._average[name] = at_least_float32(tensor.detach()).clone()

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        for key, module in self.model._state.modules().items():
            for name, parameter in module.named_parameters(prefix=key):
                yield name, parameter, parameter.requires_grad
            # Other buffers are no weights, and averaging a mask of -inf would make it NaN.
            for name, buffer in module.named_buffers(prefix=key):
                yield name, buffer, name.endswith(("running_mean", "running_var"))

    def _put(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._live[name].detach().copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {
            "average": dict(self._average),
            "trained": dict(self._trained),
            "count": self._count,
            "updates_seen": self._updates_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self._trained = (
            {name: value.to(self.model.device, copy=True) for name, value in state[part].items()}
            for part in ("average", "trained")
        )
        self._count, self._updates_seen = state["count"], state["updates_seen"]
