"""Turning a captured graph into compiled code: the whole step, or its gradients only.

A captured result starts with the loss.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule

from kerastorch._devices.transfer import send
from kerastorch._engine.updater import Updater
from kerastorch._fast import torch_private
from kerastorch._fast.compiled import compiler
from kerastorch._fast.compiled.compiler import Captured, Capturer, Refusal, Runner
from kerastorch._fast.compiled.cuda import Replay
from kerastorch._fast.compiled.rules import Decisions
from kerastorch._fast.compiled.updates import UpdatePlan, clip, hyperparameters, plan_for, update

T = TypeVar("T")

# By fingerprint. They hold no weights, so every model of the same shape can share them.
_BUILT: dict[str, Runner] = {}
_MOST_SHARED = 64  # Programs in a library. Dynamo tries their graphs one after another.


class WholeStep:
    """The forward pass, the loss, the metrics, the gradients, clipping and the update.

    Its inputs are the graph's, then the optimizer's state, then one tensor of hyperparameters.
    Its outputs are the graph's, then the gradient's norm if it clips that, then the gradients.
    """

    def __init__(self, captured: Captured, plan: UpdatePlan, batch: list[int]) -> None:
        """`batch` says which of the graph's inputs come from the batch."""
        self.plan, self.batch = plan, batch
        trained = [place for places in plan.places for place in places]
        # As in torch, a parameter without a gradient is left alone: no decay and no momentum.
        self.updated: list[int] = []

        def with_gradients(*inputs: Tensor) -> list[Tensor]:
            outputs = captured.graph(*inputs)
            loss = outputs[captured.result[0].index]
            found = torch.autograd.grad(loss, [inputs[i] for i in trained], allow_unused=True)
            reached = {i: one for i, one in zip(trained, found, strict=True) if one is not None}
            self.updated = list(reached)
            gradients = [_laid_out_as(inputs[i], gradient) for i, gradient in reached.items()]
            return [output.detach() for output in outputs] + gradients

        self._traced = compiler.trace(with_gradients, _examples(captured.inputs))
        if not self.updated:
            raise Refusal("no parameter of the optimizer reaches the loss.")
        self._state_keys = [
            (place, key)
            for places, rule in zip(plan.places, plan.rules, strict=True)
            for place in places
            if place in self.updated
            for key in rule.keys
        ]
        self._fits: Callable[..., bool] = lambda *_: False
        self._values: list[float] = []

    def bind(self, captured: Captured, updater: Updater) -> list[Tensor] | None:
        """Return the inputs for `run`, or None if the optimizer has yet to make its state."""
        inputs, optimizer = list(captured.inputs), updater.optimizers[updater.names[0]]
        states = {place: optimizer.state.get(inputs[place], {}) for place in self.updated}
        inputs += [states[place].get(key) for place, key in self._state_keys]
        if not self._fits(*inputs):
            if not all(isinstance(tensor, Tensor) for tensor in inputs):
                return None
            self._build(inputs)
        return inputs

    def read_numbers(self, updater: Updater) -> None:
        values = hyperparameters(updater, self.plan)
        if values != self._values:
            self._values = values
            if self._array is None:
                new = torch.tensor(values, dtype=self._numbers.dtype)
                self._numbers.copy_(send(new, self._numbers.device))
            else:
                self._array[:] = values

    def norm_in(self, outputs: Sequence[Tensor]) -> Tensor | None:
        return outputs[-len(self.updated) - 1] if self.plan.clips_norm else None

    def run(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """Call it under `no_grad`, or with inputs that are detached."""
        return self._run([*inputs, self._numbers])

    def _build(self, inputs: list[Tensor]) -> None:
        parameter = inputs[self.updated[0]]
        self._numbers = parameter.new_zeros(2 + sum(rule.count for rule in self.plan.rules))
        self._array = self._numbers.numpy() if parameter.is_cpu else None
        self._values = []
        given = [tensor.detach() for tensor in _examples([*inputs, self._numbers])]
        key = fingerprint(self._traced, given, self.plan, self.updated)
        if key not in _BUILT:
            _BUILT[key] = compiler.lower(compiler.trace(self._step, given), given)
        self._run = _BUILT[key]
        on_one_gpu = parameter.is_cuda and all(t.device == parameter.device for t in inputs)
        if on_one_gpu and compiler.suits_cuda_graph(self._traced):
            self._run = Replay(self._run, self.batch)
        self._fits = torch_private.layout_check(inputs)

    def _step(self, *inputs: Tensor) -> list[Tensor]:
        plan, count = self.plan, len(inputs) - len(self._state_keys) - 1
        results = self._traced(*inputs[:count])
        outputs, found = results[: -len(self.updated)], results[-len(self.updated) :]
        found, numbers = [gradient.clone() for gradient in found], inputs[-1].unbind()
        norm = clip(plan, numbers, found)
        gradients = {place: one.clone() for place, one in zip(self.updated, found, strict=True)}
        states: dict[int, dict[str, Tensor]] = {place: {} for place in self.updated}
        for (place, key), tensor in zip(self._state_keys, inputs[count:-1], strict=True):
            states[place][key] = tensor
        groups = [
            [(inputs[i], gradients[i], states[i]) for i in places if i in gradients]
            for places in plan.places
        ]
        update(plan, numbers, groups)
        return [*outputs, *([] if norm is None else [norm]), *found]


class Library:
    """What has been captured and traced. It holds no weights, so the fits of a search share it."""

    current: ClassVar["Library | None"] = None  # The one that a new model gets.

    def __init__(self) -> None:
        self.capturer = Capturer()
        self.programs: dict[tuple[Any, ...], Any] = {}


class Cache:
    """What one model has used since its `compile`."""

    def __init__(self) -> None:
        self.decisions = Decisions()  # Of train_on_batch. Each fit has its own.
        self.warned: set[str] = set()
        self._graphs: set[GraphModule] = set()
        self._programs: dict[tuple[Any, ...], tuple[str, Any]] = {}

    @functools.cached_property
    def _library(self) -> Library:
        if not compiler.sees_side_effects():
            raise Refusal("this release of torch does not tell us what a step changes.")
        # A full one is freed with the last model that has it.
        if Library.current is None or len(Library.current.programs) >= _MOST_SHARED:
            Library.current = Library()
        return Library.current

    def look_up(self, function: Callable[..., Any], arguments: Any) -> Captured | None:
        """Return one of this model's earlier captures, if it still holds.

        Not another model's: captures are counted, and a run must not depend on what ran before it.
        """
        captured = self._library.capturer.look_up(function, arguments)
        return captured if captured is not None and captured.graph in self._graphs else None

    def capture(self, *arguments: Any) -> Captured:
        captured = self._library.capturer.capture(*arguments)
        self._graphs.add(captured.graph)
        return captured

    def whole(
        self, captured: Captured, updater: Updater, batch: list[Tensor], decisions: Decisions
    ) -> WholeStep:
        inputs, plan = captured.inputs, plan_for(updater, captured.inputs)

        def make() -> WholeStep:
            given = set(map(id, batch))
            return WholeStep(captured, plan, [i for i, t in enumerate(inputs) if id(t) in given])

        return self._program(captured, plan, decisions, make)

    def differentiable(self, captured: Captured, decisions: Decisions) -> Runner:
        """Return the compiled graph, whose compiled backward pass autograd calls."""

        def make() -> Runner:
            return compiler.lower(copy.deepcopy(captured.graph), _examples(captured.inputs))

        return self._program(captured, None, decisions, make)

    def _program(
        self,
        captured: Captured,
        plan: UpdatePlan | None,
        decisions: Decisions,
        make: Callable[[], T],
    ) -> T:
        key = (captured.graph, plan)
        if key not in self._programs:
            name = fingerprint(captured.graph, captured.inputs, plan)
            decisions.count_program(name)
            shared = self._library.programs
            if key not in shared or compiler.calls_unread_code(captured.graph):
                shared[key] = make()
            self._programs[key] = name, copy.copy(shared[key])  # Binding changes a `WholeStep`.
        name, program = self._programs[key]
        decisions.count_program(name)
        return program  # type: ignore[no-any-return]


def _laid_out_as(parameter: Tensor, gradient: Tensor) -> Tensor:
    if gradient.layout != torch.strided:
        raise Refusal("the gradients are sparse.")
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


def _examples(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return stand-ins that start where their memory does, so that no offset is baked in."""
    return [
        t.new_empty_strided(t.shape, t.stride(), requires_grad=t.requires_grad)
        if t.storage_offset()
        else t.detach().requires_grad_(t.requires_grad)
        for t in tensors
    ]


def fingerprint(graph: GraphModule, inputs: Sequence[Tensor], *facts: Any) -> str:
    """Digest everything that the code compiled from a traced graph depends on."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs]
    settings = (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
    digest = hashlib.sha256(repr((graph.code, layouts, settings, facts)).encode())
    for node in graph.graph.find_nodes(op="get_attr"):
        constant = getattr(graph, node.target, None)
        if isinstance(constant, Tensor):
            digest.update(repr((constant.dtype, constant.shape, constant.tolist())).encode())
    return digest.hexdigest()
