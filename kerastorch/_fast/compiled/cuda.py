"""Replaying a compiled step as one CUDA graph, which saves launching each kernel from Python."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kerastorch._fast.compiled.compiler import Runner


class Replay:
    """Does what `run` does. The inputs at `moving` may lie at another address on each call."""

    def __init__(self, run: Runner, moving: Collection[int]) -> None:
        self._run, self._moving = run, moving
        self._addresses: list[int] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._recordable = True

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        addresses = [t.data_ptr() for index, t in enumerate(inputs) if index not in self._moving]
        if addresses != self._addresses:
            # An ordinary run first: loading and tuning kernels cannot be recorded.
            self._addresses, self._graph = addresses, None
        elif self._graph is None and self._recordable:
            try:
                self._record(inputs)
            except RuntimeError:  # Recording runs nothing, so the step is still to do.
                self._recordable = False
        if self._graph is None:
            return self._run(inputs)
        for index, slot in self._slots.items():
            slot.copy_(inputs[index])
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # The next replay overwrites them.

    def _record(self, inputs: list[Tensor]) -> None:
        self._slots = {
            index: tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
            for index, tensor in enumerate(inputs)
            if index in self._moving
        }
        fixed = [self._slots.get(index, tensor) for index, tensor in enumerate(inputs)]
        graph, device = torch.cuda.CUDAGraph(), inputs[0].device
        with (
            torch.cuda.device(device),
            torch.cuda.stream(torch.cuda.current_stream()),  # A failed recording leaves it changed.
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            self._outputs = self._run(fixed)
        self._graph = graph
