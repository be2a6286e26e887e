"""The cause and the fix, added to errors of torch's that tell neither."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from kerastorch._base.layers import CONVOLUTIONS
from kerastorch._base.undo import dry_run
from kerastorch._engine.learner import Learner

_HINTS = {
    ("out of memory", "can't allocate memory"): (
        "The batch does not fit in memory. Halve batch_size and double "
        "compile(gradient_accumulation_steps=...), which keeps the same updates, or use "
        "compile(precision='mixed')."
    ),
    ("more than 1 value per channel",): (
        "BatchNorm cannot train on a batch of one row. Give your loader drop_last=True, "
        "or use a larger batch_size."
    ),
    ("shapes cannot be multiplied",): (
        "A Linear layer gets another width than it was built for. Correct its in_features, add "
        "nn.Flatten() before it, or use nn.LazyLinear. A single feature needs the shape (N, 1), "
        "and a single sample its first axis: x[:1] rather than x[0]."
    ),
    ("Dimension out of range", "too many indices for tensor"): (
        "A tensor has fewer axes than the code expects. If x is a single sample, such as one "
        "image or one window of a series, give it a batch axis: np.asarray(x)[None]."
    ),
    ("stack expects each tensor to be equal size",): (
        "The dataset's samples differ in shape. Resize or pad them, or pass "
        "loader_options={'collate_fn': ...}."
    ),
    ("either decoder_input_ids", "one of decoder_input_ids", "both decoder_input_ids"): (
        "An encoder-decoder model gives logits only for given labels: keep 'labels' among the "
        "inputs, and leave y out. For new text, override predict_step to call module.generate."
    ),
    ("mixed torch.Tensor and DTensor",): (
        "A sharded weight is whole only while the forward of its block runs. Call the block "
        "itself, or name a class that holds both the weight and its use: shard=[Block]. For a "
        "penalty on weights, use compile(regularizers=...)."
    ),
    ("argument #1 'indices'",): (
        "An Embedding takes integer ids, but the input is floating. Pass x.astype('int64')."
    ),
}
# For these, the advice depends on the layer that failed and on what it was given.
_OF_A_LAYER = (
    *("channels, but got", "input to conv", "index out of range in self", "valid range"),
    *("idx < num_embeddings", "tuple", "does not require grad"),
)


def add_hint(error: BaseException) -> None:
    text = str(error) if isinstance(error, RuntimeError | ValueError | IndexError) else ""
    for signs, hint in _HINTS.items():
        if any(sign in text for sign in signs):
            _append(error, hint)


def explain_failure(learner: Learner, error: BaseException, run: Callable[[], object]) -> None:
    """Add what is wrong. To find the layer, `run` repeats the forward pass that has failed."""
    add_hint(error)
    # Other workers would not join the repeat.
    if learner.strategy.workers.count == 1 and any(sign in str(error) for sign in _OF_A_LAYER):
        with learner.strategy.precision.autocast():
            found = learner.lock.exclusive(_failing_layer, learner.module, run, type(error))
        if found and (hint := _advice(*found, str(error))):
            _append(error, hint)


def _append(error: BaseException, hint: str) -> None:
    """The error keeps its class and its traceback."""
    if hint not in str(error):
        error.args = (f"{error}\n{hint}",)


def _failing_layer(
    module: nn.Module, run: Callable[[], object], kind: type[BaseException]
) -> tuple[str, nn.Module, Any] | None:
    """Return the innermost layer that was running when `run` failed, with its name and input."""
    names = {part: name for name, part in module.named_modules()}
    running: list[tuple[str, nn.Module, Any]] = []

    def enter(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        running.append((names[layer], layer, next(iter(inputs), None)))

    def leave(*call: Any) -> None:
        running.pop()

    # Whatever else goes wrong here, the user's own error is the one to show.
    with suppress(Exception), dry_run(module), ExitStack() as undo:
        for part in names:
            undo.enter_context(part.register_forward_pre_hook(enter))
            undo.enter_context(part.register_forward_hook(leave))
        try:
            run()
        except kind:
            return running[-1]
    return None


def _advice(name: str, layer: nn.Module, x: Any, text: str) -> str | None:
    where = f"The layer {name!r}" if name else "The module"
    where += f" ({type(layer).__name__})"
    if "does not require grad" in text and not torch.is_grad_enabled():
        return (
            f"{where} takes a gradient in its forward, but validation, evaluate and predict run "
            "without gradients. Put those lines, from requires_grad_() on, in a block of "
            "`with torch.enable_grad():`."
        )
    if isinstance(x, tuple) and "tuple" in text:
        return (
            f"{where} is given a tuple, but takes one tensor. A recurrent or attention layer "
            "returns its outputs together with its state, so nn.Sequential cannot pass them on. "
            "Write a module whose forward takes them apart: `outputs, _ = self.lstm(x)`, and then "
            "`self.head(outputs[:, -1])` for the last step."
        )
    if not isinstance(x, Tensor):
        return None
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and x.numel():
        low, high, size = int(x.min()), int(x.max()), layer.num_embeddings
        if low < 0 or high >= size:
            fix = "Build it with a row for every id (with Text, as many as its max_tokens)"
            return (
                f"{where} has rows for the ids 0 to {size - 1}, but is given the id "
                f"{low if low < 0 else high}. {'Pad with an id such as 0' if low < 0 else fix}, "
                "or number the ids from 0."
            )
    return _channels(where, layer, x) if isinstance(layer, CONVOLUTIONS) else None


def _channels(where: str, layer: Any, x: Tensor) -> str:
    axes, channels = len(layer.kernel_size), layer.in_channels
    layout = ["(N, C, T)", "(N, C, H, W)", "(N, C, D, H, W)"][axes - 1]
    if x.ndim == axes + 2 and x.shape[-1] == channels:
        order = (0, axes + 1, *range(1, axes + 1))
        fix = f"Its channels are last: pass x.transpose{order}, or x.permute{order} for a tensor."
    elif x.ndim == axes + 1 and channels == 1:
        fix = "It has no channel axis: pass x[:, None]."
    elif x.ndim == axes + 2:
        fix = f"Build the layer with in_channels={x.shape[1]}, or move the channels to axis 1."
    else:
        fix = "Reshape the input, or use the convolution for its number of axes."
    return f"{where} takes {layout} with C={channels}, but is given {tuple(x.shape)}. {fix}"
