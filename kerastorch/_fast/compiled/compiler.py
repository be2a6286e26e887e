"""Dynamo, `make_fx` and Inductor, each used on its own.

Any of these may raise, on a module that they cannot handle or on a torch that has changed. The
caller then trains eagerly. They import the compiler when first called, which takes seconds.
"""

import contextlib
import copy
import logging
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from kerastorch._base.tree import leaves
from kerastorch._base.undo import refill
from kerastorch._fast import torch_private
from kerastorch._fast.channels_last import is_narrow
from kerastorch._fast.compiled.formulas import with_formulas
from kerastorch._fast.compiled.indices import check_indices

Runner = Callable[[list[Tensor]], Sequence[Tensor]]  # May empty the list that it is given.

IN_PIECES = "module.compile() can still compile it in pieces."

# By default Dynamo saves time by not noticing some changes, and swaps NumPy for torch.
_STRICT_DYNAMO = {
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "specialize_float": True,
    "trace_numpy": False,
    "suppress_errors": False,
    "recompile_limit": 1_000_000,  # The caller has its own limit.
    "accumulated_recompile_limit": 1_000_000,
}
_PLAIN_AUTOGRAD = {
    "enable_autograd_cache": False,  # A hit would hide the inner code. Inductor's own cache stays.
    "force_non_lazy_backward_lowering": True,  # Fail now, while the caller can still fall back.
    "donated_buffer": False,  # A loss of several terms goes backward more than once.
}
# One C++ file for the whole step is quicker to build than one a kernel, and quicker to run. Trial
# builds for each instruction set, and precompiled headers, would take longer than the file does.
_QUICK_CPU = {
    "cpp_wrapper": True,
    "cpp.vec_isa_ok": True,
    "cpp_cache_precompile_headers": False,
    "size_asserts": False,
}


class Refusal(Exception):
    """Why a step cannot be compiled, in words for the user."""


class SideEffects(Refusal):
    """The function does more than compute tensors, so a graph cannot stand in for it."""


class Output:
    """Stands, in a captured function's result, for one of its graph's outputs."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclass(slots=True)
class Captured:
    graph: GraphModule
    inputs: tuple[Tensor, ...]  # The arguments, parameters and buffers that the graph reads now.
    result: Any  # With an `Output` in place of each tensor that the graph computes.


def _entry(function: Callable[..., Any], arguments: Any) -> Any:
    # Dynamo runs this as plain Python when none of its graphs holds.
    return function(*arguments) if torch.compiler.is_compiling() else None


class Capturer:
    """Finds the graph that a pure function stands for just now. It never runs either one.

    Dynamo records every Python value that shaped a graph, and checks them all before reusing it.
    It finds them by way of the arguments, so a graph also serves another model that is alike.
    """

    def __init__(self) -> None:
        # Dynamo keeps its graphs on the code object. Our own copy frees them with this object.
        entry = types.FunctionType(_entry.__code__.replace(), globals())
        latest: list[tuple[GraphModule, tuple[Tensor, ...]]] = []
        scratch_ids: set[int] = set()
        label_ids: set[int] = set()

        def backend(graph: GraphModule, given: Any) -> Callable[..., Any]:
            _refuse_side_effects(scratch_ids)
            places = zip(graph.graph.find_nodes(op="placeholder"), given, strict=True)
            check_indices(graph, {node for node, one in places if id(one) in label_ids})
            outputs = [Output(i) for i in range(len(graph.graph.output_node().all_input_nodes))]

            def note(*inputs: Tensor) -> list[Output]:
                latest.append((graph, inputs))
                return outputs

            return note

        with quietly():
            if torch.__version__ < "2.14":
                _teach_unions()
            self._capture = torch.compile(entry, backend=backend, fullgraph=True, dynamic=False)
            self._look_up = torch._dynamo.run(entry)
        self._latest, self._scratch_ids, self._label_ids = latest, scratch_ids, label_ids
        self._lock = threading.RLock()  # Of those three, since fits on several threads share them.

    def look_up(self, function: Callable[..., Any], arguments: Any) -> Captured | None:
        """Return an earlier capture, if one still holds."""
        with self._lock:
            result = self._look_up(function, arguments)
            return None if result is None else Captured(*self._latest.pop(), result)

    def capture(
        self,
        function: Callable[..., Any],
        arguments: Any,
        scratch: Sequence[object] = (),
        labels: Sequence[Tensor] = (),
    ) -> Captured:
        """Capture, unless an earlier capture holds.

        The function may change the objects in `scratch`, but nothing else. `labels` are inputs
        whose range the caller checks before every run.
        """
        with self._lock:
            refill(self._scratch_ids, map(id, scratch))
            refill(self._label_ids, map(id, labels))
            try:
                with quietly(), _patched(torch._dynamo.config, _STRICT_DYNAMO):
                    result = self._capture(function, arguments)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise error.inner_exception from None
            if result is None:
                raise Refusal("torch.compile is switched off.")
            return Captured(*self._latest.pop(), result)


def _refuse_side_effects(allowed: set[int]) -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

    output = InstructionTranslator.current_tx().output
    if output.random_calls:
        raise SideEffects("the module draws from Python's random module.")
    if output.side_effects.tensor_hooks or output.backward_state:
        raise SideEffects("the module hooks gradients.")
    effects = output.side_effects
    for identity, variable in effects.id_to_variable.items():
        is_new = isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
        if is_new or identity in allowed or not effects.is_modified(variable):
            continue
        stored = effects.store_attr_mutations.get(variable, {})
        if not _puts_back(variable, stored):
            what = f"the attribute {next(iter(stored))!r}" if stored else "a list or a dict"
            raise SideEffects(f"the module changes Python state ({what}). {IN_PIECES}")


def _puts_back(variable: Any, stored: dict[str, Any]) -> bool:
    """Say whether a plain object's attributes end as they began, as in Hugging Face's models."""
    return type(variable) is torch._dynamo.variables.UserDefinedObjectVariable and all(
        value.is_python_constant()
        and value.as_python_constant() is vars(variable.value).get(name, stored)
        for name, value in stored.items()
    )


def _teach_unions() -> None:
    """In torch 2.9, Dynamo stops at `isinstance(value, A | B)`."""
    from torch._dynamo.variables.builder import SourcelessBuilder
    from torch._dynamo.variables.misc import TypingVariable

    handlers = vars(SourcelessBuilder)["_type_handlers"]
    handlers.setdefault(types.UnionType, lambda _, union: TypingVariable(union))


@torch_private.trial
def sees_side_effects() -> bool:
    """Say whether a capture still refuses a function that a graph cannot stand in for."""
    holder = types.SimpleNamespace(calls=[])

    def count(x: Tensor) -> Tensor:
        holder.calls.append(1)
        return x + 1

    try:
        Capturer().capture(count, (torch.zeros(1, device="cpu"),))
    except SideEffects:
        return True
    return False


def _called(graph: GraphModule) -> list[Any]:
    parts = (part for part in graph.modules() if isinstance(part, GraphModule))
    return [one.target for part in parts for one in part.graph.nodes if one.op == "call_function"]


def nested_operators(graph: GraphModule) -> set[str]:
    """Return the names of the operators in `graph` that hold graphs of their own."""
    return {t.name() for t in _called(graph) if isinstance(t, torch._ops.HigherOrderOperator)}


def calls_unread_code(graph: GraphModule) -> bool:
    """Say whether a captured graph calls Python code whose values Dynamo does not check.

    That is a function or class under `allow_in_graph`, or the gradient of a custom operator.
    """
    homes = (f"{getattr(target, '__module__', None)}." for target in _called(graph))
    return any(
        home.startswith(("torch._dynamo.", "torch._ops."))
        or not home.startswith(("torch.", "_operator.", "builtins.", "math."))
        for home in homes
    )


def trace(function: Callable[..., Any], inputs: Sequence[Tensor]) -> GraphModule:
    """Record the ATen operators of `function(*inputs)`, backward ones too, without running any."""
    with quietly():
        from torch._dispatch.python import enable_python_dispatcher
        from torch.fx.experimental.proxy_tensor import make_fx

        # Without it, the trace would not say that batch norm writes to its running statistics.
        with enable_python_dispatcher():
            return make_fx(function, tracing_mode="fake")(*inputs)


def suits_cuda_graph(graph: GraphModule) -> bool:
    """Say whether no operator of a traced graph is known to wait for the GPU, or runs elsewhere."""
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    # A replay runs only the GPU's kernels, so a number that the CPU draws would never change.
    values = leaves([node.meta.get("val") for node in graph.graph.nodes])
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return len(devices) == 1 and get_first_incompatible_cudagraph_node(graph) is None


def lower(graph: GraphModule, inputs: Sequence[Tensor]) -> Runner:
    """Compile `graph`. Gradients flow through the result if any of `inputs` requires them."""
    with quietly():
        from torch._inductor import cpp_builder, cpu_vec_isa

        if not all(tensor.is_cpu for tensor in inputs):
            return _lower(graph, inputs, {}, None)
        try:
            cpp_builder.get_cpp_compiler()
        except RuntimeError:
            raise Refusal("there is no C++ compiler. Install g++, or name one in CXX.") from None
        # That option makes every convolution channels-last, the unsafe ones too.
        safe = {"layout_optimization": False} if any(map(is_narrow, inputs)) else {}
        try:
            from torch._inductor.decomposition import select_decomp_table

            formulas = with_formulas(select_decomp_table())
            # Its patterns would undo our formula for `addmm`, and are of use only before autograd.
            patterns = {"pattern_matcher": any(tensor.requires_grad for tensor in inputs)}
            return _lower(copy.deepcopy(graph), inputs, _QUICK_CPU | patterns | safe, formulas)
        except Exception:
            cpu_vec_isa.valid_vec_isa_list.cache_clear()  # Let it try the compiler after all.
        return _lower(graph, inputs, safe, None)


def _lower(
    graph: GraphModule, inputs: Sequence[Tensor], options: dict[str, Any], formulas: Any
) -> Runner:
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    inner: list[tuple[int, int, Any]] = []

    def compile_inner(flat: GraphModule, examples: Any, **settings: Any) -> Any:
        inner.append(
            (len(examples), _count_outputs(flat), compile_fx_inner(flat, examples, **settings))
        )
        return inner[-1][2]

    differentiable = any(tensor.requires_grad for tensor in inputs)
    shape = (len(inputs), _count_outputs(graph))
    with _patched(config, _PLAIN_AUTOGRAD):
        outer: Any = compile_fx(
            graph, list(inputs), compile_inner, config_patches=options, decompositions=formulas
        )
    if not differentiable and len(inner) == 1 and inner[0][:2] == shape:
        # The wrappers have no input or output to add or take away, only time.
        return _unwrapped(inner[0][2].current_callable, *shape)
    return lambda tensors: outer(*tensors)


def _unwrapped(call: Any, input_count: int, output_count: int) -> Runner:
    """Skip the loop over the inputs that Inductor puts round its C++, a fifth of a tiny step.

    Only if that loop passes tensors through both ways as they are: it may add constants, for
    example. To find out, it is run once with a stand-in for the C++.
    """
    tensors = [torch.zeros((), device="cpu") for _ in range(input_count + output_count)]
    passed: list[Tensor] = []

    def stand_in(handles: list[Any]) -> object:
        passed.extend(unpack(handles))
        return pack(tensors[input_count:])

    with contextlib.suppress(AttributeError, KeyError, TypeError):  # Another wrapper, or torch.
        pack = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
        unpack = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
        generated = call.__globals__
        entry, trial = generated["inductor_entry"], generated["_wrap_func"](stand_in)
        passed.extend(trial(tensors[:input_count]))
        if generated["call"] is call and list(map(id, passed)) == list(map(id, tensors)):
            return lambda inputs: unpack(entry(pack(inputs)))
    return call  # type: ignore[no-any-return]


def _patched(config: Any, settings: dict[str, Any]) -> Any:
    """Apply, for a `with` block, those of `settings` that this version of torch has."""
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def _count_outputs(graph: GraphModule) -> int:
    return len(graph.graph.output_node().args[0])  # type: ignore[arg-type]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide the compiler's warnings and logs, and its imports' draws of random numbers."""
    before, state = logging.root.manager.disable, random.getstate()
    logging.disable(max(before, logging.ERROR))
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        random.setstate(state)
