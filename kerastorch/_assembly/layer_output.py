"""`predict(layer=...)`: a `predict_step` that gives one submodule's output."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from kerastorch._base.tree import leaves, map_tensors, with_leaves
from kerastorch._base.undo import dry_run

_TRANSFORMERS = (
    *(nn.MultiheadAttention, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder),
    *(nn.TransformerEncoderLayer, nn.TransformerDecoderLayer),
)


class _OrdinaryTensors(TorchFunctionMode):
    """Under any mode, torch's encoders leave their fast path, which has nested tensors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def output_of_layer(
    predict_step: Callable[[Any], Any], module: nn.Module, name: str, layer: nn.Module
) -> Callable[[Any], Any]:
    has_encoder = any(isinstance(part, nn.TransformerEncoder) for part in module.modules())

    def run(batch: Any) -> tuple[Any, Any]:
        """Return the layer's output, and the module's."""
        outputs, thread = [], threading.get_ident()

        def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:  # Others may be predicting with the same module.
                # A copy, since the next layer may work in place.
                outputs.append(map_tensors(Tensor.clone, output))

        with (
            layer.register_forward_hook(keep),
            _OrdinaryTensors() if has_encoder else nullcontext(),
        ):
            last = predict_step(batch)
        if len(outputs) != 1:
            fix = "the layer before it" if outputs else "a layer that forward calls"
            raise ValueError(
                f"The layer {name!r} ran {len(outputs)} times for one batch, so it has no one "
                f"output. Name {fix}, or pass the value through an nn.Identity() and name that."
            )
        return _batch_first(layer, outputs[0]), last

    turns: list[bool] = []  # For each tensor of the output, whether its samples are on axis 1.

    def step(batch: Any) -> Any:
        parts = leaves(output := run(batch)[0])
        if not turns:
            turns.extend([False] * len(parts))
            # The steps may be as many as the samples, so only a longer batch tells them apart.
            with suppress(Exception):
                count = len(leaves(batch)[0])
                if any(_shape(one)[1:2] == (count,) for one in parts):
                    with dry_run(module):
                        longer, last = run(map_tensors(lambda x: torch.cat([x, x[:1]]), batch))
                    if len(leaves(last)[0]) == count + 1:  # Else the inputs have their steps first.
                        turns[:] = [
                            _shape(new)[:2] == (*_shape(old)[:1], count + 1) != _shape(old)[:2]
                            for old, new in zip(parts, leaves(longer), strict=True)
                        ]
        if not any(turns):
            return output
        pairs = zip(parts, turns, strict=True)
        return with_leaves(output, [one.transpose(0, 1) if turn else one for one, turn in pairs])

    return step


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _batch_first(layer: nn.Module, output: Any) -> Any:
    """Put the samples on the first axis, for those of torch's layers that have them second."""
    if isinstance(layer, nn.RNNBase):
        sequence, state = output
        if not (layer.batch_first or isinstance(sequence, PackedSequence)):
            sequence = sequence.transpose(0, 1)
        return sequence, map_tensors(lambda one: one.transpose(0, 1), state)
    parts = layer.modules() if isinstance(layer, _TRANSFORMERS) else ()
    if all(part.batch_first for part in parts if isinstance(part, nn.MultiheadAttention)):
        return output
    if isinstance(output, Tensor):
        return output.transpose(0, 1)
    return output[0].transpose(0, 1), *output[1:]
