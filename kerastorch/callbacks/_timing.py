"""Where a fit's time goes."""

from typing import Any

from kerastorch.callbacks._base import Callback, say

_ADVICE = {
    "data": "The dataset is the bottleneck. Load it in parallel, with loader_options="
    "{'num_workers': 4, 'persistent_workers': True}, or prepare the samples ahead of the run.",
    "step": "The training steps take the most time.",
    "validation": "Validation is the bottleneck. Raise validation_freq, or set validation_steps.",
    "callback": "The callbacks are the bottleneck. Save and log less often.",
}


class Timing(Callback):
    """Measure how a fit's time is divided between data loading, steps, validation and callbacks.

    It adds `data_seconds`, `step_seconds`, `validation_seconds` and `callback_seconds` to the logs
    of each epoch and each validation. They cover the epoch up to that point. The largest share
    tells you what to change:

    - `"data"`: Load in parallel, with `loader_options={"num_workers": 4, "persistent_workers":
      True}`. Decode, resize and tokenize once, before the run. Copy the files to a local disk, or
      pass arrays if the data fits in memory.
    - `"step"`: Nothing is holding the training up. For faster steps, try the `precision` and
      `jit_compile` arguments of `compile`.
    - `"validation"`: Validate less often, or set `validation_steps` or a larger
      `validation_batch_size`.
    - `"callback"`: Save and log less often.

    One-time costs, such as importing a tracker, are included, so judge a short run by its later
    epochs. On an accelerator, it waits for the device at each batch, which slows the run.

    Args:
        verbose: 1 prints the `summary` when the fit ends, and 0 nothing.

    Attributes:
        totals: The seconds of the whole fit, under `"data"`, `"step"`, `"validation"` and
            `"callback"`.

    Example:
        >>> import torch, kerastorch as kt
        >>> from kerastorch.callbacks import Timing
        >>> model = kt.Model(torch.nn.Linear(4, 1))
        >>> model.compile("adam", "mse")
        >>> x, y = torch.randn(64, 4), torch.randn(64, 1)
        >>> timing = Timing(verbose=0)
        >>> history = model.fit(x, y, epochs=2, callbacks=[timing], verbose=0)
        >>> list(timing.totals)
        ['data', 'step', 'validation', 'callback']
    """

    changes_logs_or_data = False
    hook_order = -2  # The others must see its keys.

    def __init__(self, verbose: int = 1) -> None:
        self.verbose = verbose
        self.totals: dict[str, float] = {}

    @property
    def bottleneck(self) -> str | None:
        """The key of the largest value in `totals`, or `None` if nothing has been timed yet."""
        return max(self.totals, key=self.totals.__getitem__, default=None)

    def on_train_begin(self, logs: Any = None) -> None:
        self._read = self.fit_state.start_stopwatch()
        self.totals, self._at_start = {}, self._read()
        self._carried: dict[str, float] = {}  # From before a resume.

    def _update(self) -> None:
        self.totals = {use: now + self._carried.get(use, 0) for use, now in self._read().items()}

    def on_validation_result(self, logs: Any = None) -> None:
        self._log(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._log(logs)
        self._at_start = self.totals

    def _log(self, logs: Any) -> None:
        self._update()
        logs.update({f"{k}_seconds": total - self._at_start[k] for k, total in self.totals.items()})

    def on_train_end(self, logs: Any = None) -> None:
        self._update()
        if self.verbose:
            say(self.model, self.summary())

    def summary(self) -> str:
        """Return a line of text with each part's share of the time, and advice on the largest."""
        if self.bottleneck is None:
            return "Nothing has been timed yet."
        whole = sum(self.totals.values())
        shares = (f"{use} {one:.1f}s ({one / whole:.0%})" for use, one in self.totals.items())
        return f"Time: {', '.join(shares)}. {_ADVICE[self.bottleneck]}"

    def release_resources(self) -> None:
        if "_read" in vars(self) and not self.fit_state.is_fitting:
            self._update()
            del self._read

    def state_dict(self) -> dict[str, Any]:
        self._update()
        return {"totals": self.totals, "at_start": self._at_start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self._at_start = state["totals"], state["at_start"]
        self._carried = {use: self.totals[use] - now for use, now in self._read().items()}
