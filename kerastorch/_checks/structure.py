"""Mistakes in a module's structure, which `fit` refuses and `check` reports.

The real first batch is only watched. Where it raises a suspicion, a dry run has to confirm it.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import default_collate

from kerastorch._base.layers import LAZY_IMAGE_CONVOLUTIONS, layers_apart, parts_of
from kerastorch._base.tree import leaves, map_tensors
from kerastorch._base.undo import dry_run
from kerastorch._checks.findings import Finding, Findings, label
from kerastorch._data.batch import Batch, Source
from kerastorch._data.graphs import collate_graphs
from kerastorch._devices.shards import is_sharded
from kerastorch._engine.casts import IntegerCasts
from kerastorch._engine.learner import Learner
from kerastorch._families import Pass

Shapes = dict[nn.Module, list[tuple[int, ...]]]  # Of each call's input, sequence axis first.


def take_rows(values: Any, rows: Sequence[int]) -> Any:
    return map_tensors(lambda one: torch.stack([one[row] for row in rows]), values)


def weights_behind(loss: Any, stops: tuple[str, ...] = ()) -> list[Tensor]:
    """Return the leaves of the loss's graph, without passing a node whose name is in `stops`."""
    nodes = [one.grad_fn for one in leaves(loss) if getattr(one, "grad_fn", None) is not None]
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in () if stops and node.name().startswith(stops) else node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@contextmanager
def following(module: nn.Module, visit: Callable[[str, Any, bool], object]) -> Iterator[None]:
    """Call `visit(name, values, is_output)` with the layer whose forward has passed the values."""
    names = {part: name for name, part in module.named_modules()}
    running: list[str] = []

    def enter(layer: nn.Module, inputs: Any, keywords: Any) -> None:
        visit(running[-1] if running else "", (inputs, keywords), False)
        running.append(names[layer])

    def leave(layer: nn.Module, inputs: Any, output: Any) -> None:
        visit(running.pop(), output, True)

    with ExitStack() as undo:
        for part in names:
            if not isinstance(part, torch.jit.ScriptModule):
                undo.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
                undo.enter_context(part.register_forward_hook(leave))
        yield


class _PreHook:
    """`close` takes it off the copies that a step has made too, such as a mean teacher."""

    def __init__(self, layer: nn.Module, function: Callable[[Any, Any, Any], None]) -> None:
        self._layers, self._function = [layer], function
        # Ahead of a lazy layer's own hook, so that a refused one stays lazy.
        self._handle = layer.register_forward_pre_hook(self, prepend=True, with_kwargs=True)

    def __call__(self, layer: nn.Module, inputs: Any, keywords: Any) -> None:
        self._function(layer, inputs, keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_PreHook":
        self._layers += [memo[id(layer)] for layer in self._layers if id(layer) in memo]
        return self

    def close(self) -> None:
        self._handle.remove()
        for layer in self._layers[1:]:
            for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
                vars(layer).get(name, {}).pop(self._handle.id, None)


class StructureWatch:
    """With `refuses`, the first finding is an error. Else all are kept in `findings`."""

    def __init__(self, learner: Learner, source: Source, purpose: Pass, refuses: bool) -> None:
        self._learner, self._purpose, self._refuses = learner, purpose, refuses
        self.findings = Findings()
        loader = getattr(source, "data", None)
        sampler = getattr(loader, "batch_sampler", None)
        stacks = getattr(loader, "collate_fn", None) in (default_collate, collate_graphs)
        self._is_stacked = source.in_memory or (stacks and sampler is not None)
        self._batch_size = getattr(getattr(source, "_order", sampler), "batch_size", None)
        self._batch: Batch | None = None
        self._shapes: Shapes = {}
        self._may_be_one_sequence = False

    def has_rows(self, batch: Batch) -> bool:
        """Say whether the first axis of every input is known to count the samples."""
        inputs, size = leaves(batch.x), batch.size
        if size < 2 or not all(type(x) is Tensor and x.shape[:1] == (size,) for x in inputs):
            return False
        if self._is_stacked:
            return True
        # The user's own code has made this batch. It may have the steps first, or be one sample.
        seconds = {x.shape[1] for x in inputs if x.ndim > 1}
        if size in seconds or size == self._batch_size:
            return size not in seconds
        targets = [y.shape[:2] for y in leaves(batch.y) if torch.is_tensor(y)]
        is_wide = any(x.ndim > 1 + x.is_floating_point() for x in inputs)
        is_clear = all(y[:1] == (size,) and seconds.isdisjoint((1, *y)) for y in targets)
        return bool(targets) and is_wide and is_clear and not self._may_be_one_sequence

    @contextmanager
    def first_batch(self, batch: Batch) -> Iterator[None]:
        self._batch, module = batch, self._learner.module
        try:
            with ExitStack() as hooks:
                parts = parts_of(module)
                # A hook would make a compiled module compile again. A check runs it eagerly.
                if not (self._refuses and any(map(_is_compiled, parts))):
                    self._shapes = hooks.enter_context(_sequence_shapes(parts))
                    self._watch_convolutions(parts, hooks)
                yield
        except (RuntimeError, TypeError, ValueError) as error:
            try:  # That mistake often shows as an error about shapes.
                self._judge_sequences()
            except ValueError as refusal:
                error.args = (f"{error}\n{refusal}",)
            raise
        else:
            self._judge_sequences()  # A step of the user's need not call `update`.
        finally:
            self._batch = None

    def before_update(self, loss: Any) -> None:
        self._judge_sequences()
        learner = self._learner
        known = [p for one in learner.modules().values() for p in one.parameters()]
        if self._refuses:  # What the user has given to an optimizer by hand is trained at least.
            known += (updater := learner.compiled().updater).parameters(updater.names)
        strangers = {one for one in weights_behind(loss) if isinstance(one, nn.Parameter)}
        if strangers := strangers.difference(known):
            self._find_unregistered(strangers)

    def explain_no_parameters(self) -> None:
        """Nothing tells where such a module lives, so its layers may not even be on the device."""
        held = (one for _, one in layers_apart(self._learner.module) if isinstance(one, nn.Module))
        self._find_unregistered({p for one in held for p in one.parameters() if p.requires_grad})

    def _found(self, kind: str, where: str, message: str) -> None:
        finding = Finding(kind, where, message[0].upper() + message[1:])
        if self._refuses:
            raise ValueError(f"{finding.message} If it is meant, pass check_module=False.")
        if finding not in self.findings:
            self.findings.append(finding)

    def _rehearse(self, extra_rows: int = 0) -> None:
        """Run the module once more, leaving no mark. If that fails, there is no evidence."""
        learner, batch = self._learner, self._batch
        if batch is None or is_sharded(learner.module):  # The other workers would not join in.
            return
        with suppress(Exception), dry_run(learner.module):
            rows = [*range(batch.size), *[-1] * extra_rows]
            x, y = batch.x, learner.family_for(batch.x).labels_for(batch.x, batch.y, self._purpose)
            x, y = take_rows((x, y), rows) if extra_rows else map_tensors(torch.clone, (x, y))
            casts = IntegerCasts(learner.module, x, {"uint8"})
            with casts.applied(), learner.strategy.precision.autocast():
                learner.forward(x, y)

    def _find_unregistered(self, strangers: set[nn.Parameter]) -> None:
        """Weights that only the loss uses, such as a perceptual loss's, are no mistake."""
        harm = "so they are not trained with the module, nor kept in its weights"
        by_holder = defaultdict(list)
        for name, one in layers_apart(self._learner.module):
            own = set(one.parameters() if isinstance(one, nn.Module) else [one])
            if own & strangers and not (self._refuses and _is_set_to_eval(one)):
                by_holder[name.partition("[")[0]].append((name, one))
            strangers = strangers - own
        for holder, ((name, one), *more) in by_holder.items():
            others = f" and of {len(more)} more" * bool(more)
            self._found(
                "unregistered",
                name,
                f"The weights of {name} ({type(one).__name__}){others}"
                f" get a gradient but are not among the module's parameters, {harm}. Make "
                f"{holder} an nn.ModuleList, nn.ModuleDict or nn.ParameterList, or an attribute "
                "of an nn.Module, and compile again. If they are to stay as they are, call "
                "requires_grad_(False) on them.",
            )
        for name in _made_from(strangers, self._learner.module):
            self._found(
                "unregistered",
                name,
                f"The attribute {name} was computed from an nn.Parameter, as by .to() or *, so it "
                "is a plain tensor that is never trained. Put nn.Parameter(...) round the whole "
                "expression, and compile again.",
            )
        first = self._foreign_layers() if strangers else {}
        again = self._foreign_layers() if first else {}
        for layer, caller in first.items():
            is_new = layer not in again
            if self._refuses and (_is_set_to_eval(layer) or (is_new and _is_set(layer, strangers))):
                continue
            if is_new or strangers.intersection(layer.parameters()):
                self._found(
                    "unregistered",
                    caller,
                    f"The forward of {label(self._learner.module, caller)} "
                    + (
                        f"makes a new {type(layer).__name__} in each call. Its weights get a "
                        "gradient and are thrown away. Make it once, in __init__,"
                        if is_new
                        else f"calls a {type(layer).__name__} from outside the module. Its "
                        f"weights get a gradient but are not the module's, {harm}. Pass it to "
                        "__init__"
                    )
                    + " and keep it in an attribute. If it is to stay as it is, call "
                    "requires_grad_(False) on it.",
                )

    def _foreign_layers(self) -> dict[nn.Module, str]:
        """Return the trainable layers that run but are not the module's, with who calls each."""
        module, thread = self._learner.module, threading.get_ident()
        names = {part: name for name, part in module.named_modules()}
        own, found, caller = set(map(id, module.parameters())), {}, [""]

        def enter(layer: nn.Module, inputs: Any) -> None:
            weights = (p for p in layer.parameters(recurse=False) if id(p) not in own)
            if threading.get_ident() != thread:
                return
            if layer in names:
                caller.append(names[layer])
            elif any(weight.requires_grad for weight in weights):
                found[layer] = caller[-1]

        def leave(name: str, values: Any, is_output: bool) -> None:
            if is_output and name in caller[1:]:
                del caller[caller.index(name, 1) :]

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch.compile warns of a global hook.
            with register_module_forward_pre_hook(enter), following(module, leave):
                self._rehearse()
        return found

    def _judge_sequences(self) -> None:
        batch, shapes, self._shapes = self._batch, self._shapes, {}
        suspects = {
            layer: shape
            for layer, seen in shapes.items()
            for shape in seen
            if batch is not None and shape[0] == batch.size
        }
        self._may_be_one_sequence |= any(len(s) == 2 or s[1] == 1 for s in suspects.values())
        if batch is None or not suspects or not self.has_rows(batch):
            return
        # A sequence may be as long as the batch by chance, but then it does not grow with it.
        for extra in (1, 2):
            with _sequence_shapes(list(suspects), is_rehearsal=True) as seen:
                self._rehearse(extra)
            lengths = {layer: {shape[0] for shape in one} for layer, one in seen.items()}
            grown = (batch.size + extra,)
            suspects = {
                layer: suspects[layer]
                for layer, found in lengths.items()
                if found.issuperset(grown) and batch.size not in found
            }
            if not suspects:
                return
        layer, shape = next(iter(suspects.items()))
        if len(shape) == 2:
            fix = (
                "Its input has two axes, which is one sequence. Give it (samples, steps, features)"
            )
        elif layer.batch_first:
            fix = "It has batch_first=True, so give it (samples, steps, features), not transposed"
        else:
            fix = "Build it, or the transformer layer that holds it, with batch_first=True"
        name = self._name_of(layer)
        self._found(
            "mixes_samples",
            name,
            f"{label(self._learner.module, name)} reads the {batch.size} samples of a batch as the "
            f"steps of a sequence, and {batch.size + 1} as {batch.size + 1} steps, so each "
            f"sample's output depends on the others. {fix}.",
        )

    def _watch_convolutions(self, parts: list[nn.Module], hooks: ExitStack) -> None:
        assert self._batch is not None
        shapes = {x.shape[1:] for x in leaves(self._batch.x) if type(x) is Tensor and x.ndim > 3}
        # A layer that was given its channels by hand may mean them, so only a check remarks on it.
        kinds = LAZY_IMAGE_CONVOLUTIONS if self._refuses else (nn.Conv2d, nn.Conv3d)

        def look(layer: Any, inputs: tuple[Any, ...], keywords: object) -> None:
            shape = tuple(getattr(next(iter(inputs), None), "shape", ()))
            if shape[1:] in shapes and _has_channels_last(shape, layer.kernel_size):
                name, order = self._name_of(layer), (0, len(shape) - 1, *range(1, len(shape) - 1))
                is_built = not isinstance(layer, LAZY_IMAGE_CONVOLUTIONS)
                self._found(
                    "channels_last",
                    name,
                    f"{label(self._learner.module, name)} is given {shape}, which are images with "
                    f"their channels last, and reads them as {shape[1]} channels with a width of "
                    f"{shape[-1]}. Pass x.transpose{order}, or x.permute{order} for a tensor"
                    + f", to a new module whose layer takes {shape[-1]} channels" * is_built
                    + ".",
                )

        for part in parts if shapes else ():
            if isinstance(part, kinds) or part in self._learner.lazy_convolutions:
                hooks.callback(_PreHook(part, look).close)

    def _name_of(self, layer: nn.Module) -> str:
        return next(str(k) for k, part in self._learner.module.named_modules() if part is layer)


def _is_set_to_eval(layer: object) -> bool:
    """Say whether this was meant to stay as it is, like a teacher. transformers loads all so."""
    return not (getattr(layer, "training", True) or hasattr(layer, "from_pretrained"))


def _is_set(layer: nn.Module, earlier: set[nn.Parameter]) -> bool:
    """Say whether the forward that made this layer also trained it, or gave it a fixed kernel."""
    weights = list(layer.parameters())
    if any(one.grad is not None for one in weights):
        return True
    # Random weights would differ from the last call's. A norm's are constant, but have one axis.
    return any(one.ndim > 1 for one in weights) and all(
        any(torch.equal(one.cpu(), old.cpu()) for old in earlier) for one in weights
    )


def _made_from(weights: set[nn.Parameter], module: nn.Module) -> Iterator[str]:
    """Name the attributes that were assigned an expression of one of these weights."""
    for name, part in module.named_modules() if weights else ():
        for key, value in vars(part).items():
            behind = weights_behind(value) if isinstance(value, Tensor) else []
            if len(behind) == 1 and behind[0] in weights and behind[0].numel() == value.numel():
                yield f"{name}.{key}".lstrip(".")


def _is_compiled(part: nn.Module) -> bool:
    return hasattr(part, "_orig_mod") or vars(part).get("_compiled_call_impl") is not None


def _has_channels_last(shape: tuple[int, ...], kernel: tuple[int, ...]) -> bool:
    """Say whether only that layout makes sense. Signals and game boards can be narrow too."""
    if len(shape) != len(kernel) + 2 or kernel[-1] != kernel[-2] or shape[-1] > 4:
        return False
    short, long = sorted(shape[-3:-1])
    if short <= 4 or (len(kernel) == 3 and shape[1] <= 4):
        return False
    is_picture = short >= 16 or shape[-1] in (1, 3)
    return short == long or (kernel[-1] > 1 and is_picture and long <= 4 * short)


@contextmanager
def _sequence_shapes(parts: list[nn.Module], is_rehearsal: bool = False) -> Iterator[Shapes]:
    shapes: Shapes = defaultdict(list)

    def note(layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        # Attention mixes what is along its keys. Queries alone may well hold the samples.
        place, name = (0, "input") if isinstance(layer, nn.RNNBase) else (1, "key")
        x = inputs[place] if len(inputs) > place else keywords.get(name)
        if isinstance(x, Tensor) and not x.is_nested and x.ndim in (2, 3):
            swaps = layer.batch_first and x.ndim == 3
            shape = (x.shape[1], x.shape[0], x.shape[2]) if swaps else tuple(x.shape)
            # One sequence that goes on from the last batch's state: its rows are meant as steps.
            is_series = is_rehearsal and place == 0 and shape[1:-1] in ((), (1,))
            state = leaves((inputs[1:], keywords.get("hx"))) if is_series else ()
            if not any(one.any() for one in state):
                shapes[layer].append(shape)

    with ExitStack() as undo:
        for part in parts:
            # A hook would turn off the fused path of frozen attention, and so change its rounding.
            attends = isinstance(part, nn.MultiheadAttention) and (
                part.training or not part.batch_first
            )
            if attends or isinstance(part, nn.RNNBase):
                undo.callback(_PreHook(part, note).close)
        yield shapes
