"""When a step can be compiled, how much of it, and what to tell the user if not."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim.lr_scheduler import OneCycleLR

from kerastorch import schedules
from kerastorch._base.tree import leaves
from kerastorch._engine.step import Step
from kerastorch._engine.updater import Updater
from kerastorch._fast import torch_private
from kerastorch._fast.compiled import compiler
from kerastorch._fast.compiled.compiler import IN_PIECES, Captured, Output, Refusal
from kerastorch._fast.compiled.updates import rule_for
from kerastorch.optimizers import schedules as keras_schedules

MOST_GRAPHS = 8
VARYING_SHAPES = (
    "most steps run eagerly: only batches with the first one's shape are compiled. "
    "Pad all batches to one shape."
)
_KEEPS_CHANGING = (
    "a Python value that the module reads keeps changing, and each change compiles again. "
    "Keep such a value in a tensor (register_buffer) and change it in place."
)


@dataclass
class Decisions:
    """All that decides a batch's path besides the model. A backup keeps it, for an exact resume."""

    shapes: str | None = None  # Of the first batch.
    usual: int = 0  # Batches with those shapes, and batches with others.
    unusual: int = 0
    programs: list[str] = field(default_factory=list)  # The fingerprint of each one used.
    period: int = 0
    captures: int = 0  # In that period.
    struck: bool = False  # The last capture met a side effect.
    resumed: bool = False  # There has been no capture since the backup was loaded.
    stopped: str | None = None  # Why every further batch runs eagerly.

    def has_usual_shape(self, tensors: list[Tensor]) -> bool:
        shapes = repr([tuple(tensor.shape) for tensor in tensors])
        self.shapes = self.shapes or shapes
        self.usual += shapes == self.shapes
        self.unusual += shapes != self.shapes
        return shapes == self.shapes

    def varies(self) -> bool:
        return self.unusual > 2 * self.usual + 8

    def count_capture(self, period: int) -> None:
        """Refuse to capture batch after batch, even if the graph comes out the same each time."""
        self.captures = (self.captures if period == self.period else 0) + (not self.resumed)
        self.period = period
        if self.captures > MOST_GRAPHS:
            raise Refusal(_KEEPS_CHANGING)

    def count_program(self, fingerprint: str) -> None:
        if fingerprint not in self.programs:
            if len(self.programs) == MOST_GRAPHS:
                raise Refusal(_KEEPS_CHANGING)
            self.programs.append(fingerprint)


def why_not_compiled(step: Step, is_custom: bool) -> str | None:
    """Return what rules out any graph for now."""
    if is_custom:
        return f"train_step is overridden. {IN_PIECES}"
    if step.learner.family.why_eager:
        return step.learner.family.why_eager
    is_weighed = step.updater.accumulation_steps > 1 or step.strategy.workers.count > 1
    if is_weighed and len(step.objective.losses) > 1 and not step.options.is_default:
        return "a compute_loss of your own over several outputs is split up by autograd."
    if step.updater.needs_closure:
        return f"LBFGS computes the loss many times a step. {IN_PIECES}"
    if step.casts is not None and step.casts.layers:
        return "a layer that needs floats is given integers. Pass them as floats."
    if reason := torch_private.why_global_hooks():
        return reason
    if torch.is_anomaly_enabled():
        return "anomaly detection is on."
    if torch.is_autocast_enabled(step.strategy.device.type):
        return "the call is inside torch.autocast. Use compile(precision=...) instead."
    return None


def check_graph(captured: Captured) -> None:
    if not all(isinstance(leaf, Output | int | float | str) for leaf in leaves(captured.result)):
        raise Refusal("a metric reads an output that is not made of tensors, tuples and dicts.")
    # Checkpointing, above all, would be traced away along with the memory that it saves.
    if nested := compiler.nested_operators(captured.graph) - {"autograd_function_apply"}:
        raise Refusal(f"the module uses {nested.pop()}. {IN_PIECES}")
    if any(tensor.grad_fn is not None for tensor in captured.inputs):
        raise Refusal("the module or the batch holds a tensor with gradients still to pass on.")


def why_not_whole(step: Step, tensors: Sequence[Tensor]) -> str | None:
    """Return what keeps the update of these tensors from being one of our formulas for now."""
    updater = step.updater
    if updater.accumulation_steps > 1:
        return "gradients accumulate over several batches."
    if step.strategy.workers.count > 1:
        return "several workers share their gradients."
    if any(updater.scalers.values()):
        return "float16 needs loss scaling."
    if reason := updater.why_not_plain():
        return reason
    if len(updater.names) > 1:
        return "there are several optimizers."
    optimizer = updater.optimizers[updater.names[0]]
    if any(rule_for(optimizer, group) is None for group in optimizer.param_groups):
        name = type(optimizer).__name__
        return f"we have the formulas of torch's SGD, Adam, AdamW and RMSprop only, not {name}."
    if not torch_private.step_is_plain(optimizer):
        return "the optimizer's step has hooks."
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    if any(map(torch_private.has_gradient_hooks, trained)):
        return "a parameter has hooks."
    if {tensor.dtype for tensor in trained} not in ({torch.float32}, {torch.float64}):
        return "the parameters are not all float32 or all float64."
    addresses = [tensor.untyped_storage().data_ptr() for tensor in trained if tensor.numel()]
    if len(set(addresses)) < len(addresses):
        return "separate parameters share their memory."
    return None


def has_known_schedules(updater: Updater) -> bool:
    """Say whether no schedule of the user's runs between two batches."""
    stepping = (one.scheduler for one in updater.drivers.values() if one.per_update)
    ours = [OneCycleLR, *vars(schedules).values(), *vars(keras_schedules).values()]
    return all(type(one) in ours for one in stepping)


def explain(error: Exception) -> str:
    """Put what the compiler raised in a sentence or two."""
    if isinstance(error, Refusal):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Dynamo ends with the user's stack, as pairs of a place and its code.
    places = [i for i, line in enumerate(lines[:-1]) if line.startswith('File "')]
    where = f" at `{lines[places[-1] + 1]}`" if places else ""
    cause = lines[0].rstrip(".")[:200] if lines else type(error).__name__
    return f"torch cannot compile the step as one graph ({cause}){where}. {IN_PIECES}"
