"""Averaging the weights along a run."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from kerastorch._base.messages import check_choice, check_count, check_number, warn
from kerastorch._devices import shards
from kerastorch._devices.precision import at_least_float32
from kerastorch._migrations.updates import upgrade_averaging
from kerastorch.callbacks._base import Callback
from kerastorch.exceptions import AdviceWarning

_MOST_OVERFLOWS = 32  # In a row, under float16. By then the loss scale is far below 1.


class WeightAveraging(Callback):
    """Keep an average of the weights (EMA or SWA), and end the training with it in place.

    Training continues from the ordinary weights. The average is swapped in for each validation and
    at the end of each epoch, so validation scores, checkpoints and `EarlyStopping` all see it. The
    trainable parameters and the running statistics of BatchNorm are averaged.

    Args:
        mode: `"ema"` for an exponential moving average, updated after each optimizer update. Its
            bias is corrected as in Adam, so the initial weights do not dominate a short run.
            `"swa"` for stochastic weight averaging: the plain mean of the weights at the end of
            each epoch.
        decay: For `"ema"`, the factor by which older weights fade with each update, below 1. The
            average covers roughly the last `1 / (1 - decay)` updates.
        start_epoch: The first epoch to include in the average, counted from 0.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import WeightAveraging
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> last_two_epochs = WeightAveraging("swa", start_epoch=3)
        >>> history = model.fit(x, y, epochs=5, callbacks=[last_two_epochs], verbose=0)
    """

    changes_logs_or_data = False
    hook_order = -1  # The others must see the average.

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
        self._mass = 0.0  # The sum of the exponential weights so far, which tends to 1.
        self._active = False

    def idle_hooks(self) -> list[Any]:
        return [WeightAveraging.on_train_batch_end] if self.mode == "swa" else []

    def on_train_begin(self, logs: Any = None) -> None:
        self._reset()
        if 0 < (epochs := self.params["epochs"]) <= self.start_epoch:
            raise ValueError(
                f"WeightAveraging has start_epoch={self.start_epoch}, counted from 0, but this run "
                f"ends after {epochs} epochs, so nothing would be averaged. Lower start_epoch."
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._active, self._updates_seen = epoch >= self.start_epoch, self.fit_state.total_updates
        if self._count:
            self._track()  # Something may have been unfrozen.
        self._take_average_out()

    def _take_average_out(self) -> None:
        if self._trained:
            self.fit_state.change_weights(lambda: self._put(self._trained))
        self._trained = {}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self.mode == "ema":
            self._add_if_updated()

    def on_test_begin(self, logs: Any = None) -> None:
        if not self._active or self.fit_state.ends_epoch:
            self._end_batches()
        elif self._count and not self._trained:
            self._put_average_in()
            self.fit_state.call_before_next_batch(self._take_average_out)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._end_batches()

    def on_train_end(self, logs: Any = None) -> None:
        self._average, self._trained = {}, {}
        if not self._count:
            warn(
                "WeightAveraging averaged nothing, as the run ended with no update from "
                f"start_epoch={self.start_epoch} on. The model has its trained weights.",
                AdviceWarning,
            )

    def release_resources(self) -> None:
        self._live, self._active = {}, False

    def _end_batches(self) -> None:
        if not self._active:
            return
        if not self.fit_state.total_updates and self.fit_state.step > _MOST_OVERFLOWS:
            raise RuntimeError(
                "WeightAveraging averages after updates, but this run has made none. Call "
                "self.update(loss) in train_step."
            )
        self._take_average_out()
        self._add_if_updated()  # With accumulation, the last update comes after the last batch.
        self._active = False
        self._put_average_in()

    def _put_average_in(self) -> None:
        self._trained = {name: self._live[name].detach().clone() for name in self._average}
        # Each worker has averaged the BatchNorm statistics of its own rows. Worker 0's are kept.
        self.fit_state.change_weights(lambda: self._put(self._average))

    @torch.no_grad()
    def _add_if_updated(self) -> None:
        if not self._active or self.fit_state.total_updates == self._updates_seen:
            return
        self._updates_seen = self.fit_state.total_updates
        self._mass += (1 - self.decay) * (1 - self._mass)
        if self._count:
            decay = max(0.0, 1 - (1 - self.decay) / self._mass)
            add = get_ema_multi_avg_fn(decay) if self.mode == "ema" else get_swa_multi_avg_fn()
            current = [at_least_float32(shards.local(self._live[name])) for name in self._average]
            add(list(map(shards.local, self._average.values())), current, self._count)
        else:
            self._track()
        self._count += 1

    def _track(self) -> None:
        """Start an average for each tensor that training changes and that has none yet."""
        tensors = list(self._tensors())
        names = {id(tensor): name for name, tensor, _ in tensors}
        # Pruning gives a parameter another name.
        now = {name: names.get(id(tensor), name) for name, tensor in self._live.items()}
        self._live = {name: tensor for name, tensor, _ in tensors}
        self._average, self._trained = (
            {now.get(k, k): value for k, value in values.items() if now.get(k, k) in self._live}
            for values in (self._average, self._trained)
        )
        for name, tensor, changes in tensors:
            if changes and name not in self._average:
                # In bfloat16, a step of (1 - decay) would be rounded away.
                self._average[name] = at_least_float32(tensor.detach()).clone()

    def _tensors(self) -> Iterator[tuple[str, Tensor, bool]]:
        for key, module in self.fit_state.modules.items():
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
            "mass": self._mass,
            "updates_seen": self._updates_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        live, device = {name: tensor for name, tensor, _ in self._tensors()}, self.model.device
        self._average, self._trained = (
            {k: shards.like(v, live.get(k)).to(device, copy=True) for k, v in state[part].items()}
            for part in ("average", "trained")
        )
        self._count, self._updates_seen = state["count"], state["updates_seen"]
        self._mass = upgrade_averaging(state)["mass"]
        if self._trained and self._active:  # The backup is from just after a validation.
            self.fit_state.call_before_next_batch(self._take_average_out)
