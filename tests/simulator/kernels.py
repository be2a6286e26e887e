"""One kernel for each of torch's operators: the CPU's, under an accelerator's rules."""

from functools import cached_property, partial

import torch
from torch import Tag, Tensor

from tests.simulator import cuda_checks, generators, memory
from tests.simulator.memory import CPU, NAME, aten, is_on_device, on_device, on_host
from tests.simulator.profiles import Profile
from tests.simulator.threads import watched
from tests.simulator.waits import wait

_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
_HALVES = (torch.float16, torch.bfloat16)

_REGISTERED_APART = {
    "copy_",
    "_to_copy",
    "is_pinned",
    "_pin_memory",
    "record_stream",
    "_nested_tensor_from_mask_left_aligned",
}
# Their generic kernels know only torch's own devices, or would call us back many times.
_RUN_WHOLE = {
    *("convolution", "_convolution", "convolution_backward", "clone", "embedding"),
    *("native_layer_norm", "native_group_norm", "zeros_like", "ones_like", "empty_like"),
}
# They touch no values, so the CPU's kernel can work on the device's tensor itself.
_METADATA = {"set_", "is_set_to"}
_SPARSE_METADATA = {
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_nnz"),
    *("sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced", "_coalesced_"),
    *("_indices", "_values", "indices", "values", "empty", "sparse_resize_and_clear_"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Beside elementwise operators, these take a CPU tensor with no dimensions as a number.
_TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", *_INDEXING}
_CPU_ARGUMENTS = {"lr", "input_lengths", "target_lengths"}
# As on tensor cores, half precision is summed in float32. A CPU's own half kernels can also be a
# hundred times slower.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}


def register(library: torch.library.Library, profile: Profile) -> None:
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or _has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        is_list_op = name.startswith("_foreach_") and _has_kernel(full_name, "CUDA")
        dense = _has_kernel(full_name, "CPU") or name in _RUN_WHOLE
        dense = dense or is_list_op or name in ("_foreach_add", "_foreach_add_")
        sparse = _has_kernel(full_name, "SparseCPU")
        if name in profile.missing_kernels or not (dense or sparse):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        kernel = (ListKernel if name.startswith("_foreach_") else Kernel)(op, profile)
        if dense and name not in _REGISTERED_APART:
            direct = partial(op._handle.redispatch_boxed, memory.CPU_KERNEL)
            library.impl(op, direct if op.is_view or name in _METADATA else kernel, "PrivateUse1")
        if sparse:
            direct = partial(op._handle.redispatch_boxed, memory.SPARSE_CPU_KERNEL)
            as_it_is = name in _SPARSE_METADATA or name == "copy_"
            library.impl(op, direct if as_it_is else kernel, "SparsePrivateUse1")
    # In evaluation, TransformerEncoder would otherwise turn a padded batch into a nested tensor.
    library.impl("_nested_tensor_from_mask_left_aligned", lambda x, mask: False, "PrivateUse1")
    if profile.streams:
        library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    # Module.to() keeps each Parameter's identity only between the backends that c10 lists.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_share_identity, key)


def _can_share_identity(first: Tensor, second: Tensor) -> bool:
    return first.layout == second.layout and not (first.is_meta or second.is_meta)


class Kernel:
    """Moves an operator's arguments to the host, runs it there, and moves its results back."""

    def __init__(self, op, profile: Profile) -> None:
        self.op, self.name = op, op._opname
        self.checked = profile.cuda_checks and cuda_checks.applies_to(op)
        self.refusal = cuda_checks.REFUSALS.get(self.name) if profile.cuda_checks else None

    @cached_property
    def names(self) -> list[str]:
        return [argument.name for argument in self.op._schema.arguments]

    @cached_property
    def written(self) -> set[str]:
        return {argument.name for argument in self.op._schema.arguments if argument.is_write}

    @cached_property
    def needs_wrapping(self) -> list[int]:
        """Where the dispatcher hands us a plain number that it will not take back as a tensor."""
        if Tag.pointwise not in self.tags or torch._C._should_allow_numbers_as_tensors(self.name):
            return []
        positional = [argument for argument in self.op._schema.arguments if not argument.kwarg_only]
        places = [place for place, one in enumerate(positional) if str(one.type) == "Tensor"]
        return places if len(places) > 1 else []

    @cached_property
    def tags(self) -> set[Tag]:
        functional = getattr(aten, self.name.rstrip("_"), self.op.overloadpacket)
        overloads = [getattr(functional, overload) for overload in functional.overloads()]
        # In-place and out= forms often lack the tag of their functional form.
        pointwise = any(Tag.pointwise in overload.tags for overload in overloads)
        return {*self.op.tags, *[Tag.pointwise] * pointwise}

    @cached_property
    def run(self):
        """Choose once how to call the CPU's kernel, so that a plain operator pays for no rule."""
        if Tag.nondeterministic_seeded in self.tags:
            return self._run_random
        if self.name in _INDEXING:
            return self._run_indexing
        if Tag.data_dependent_output in self.tags:
            return partial(self._run_waiting, "reads")
        if Tag.dynamic_output_shape in self.tags:
            return partial(self._run_waiting, "shapes")
        if self.name in _PRODUCTS and not self.written:
            return self._run_product
        return self._run_allocation if self.name.startswith("empty") else self.op._op

    @watched
    def __call__(self, *arguments, **options):
        if self.refusal is not None:
            self.refusal(*arguments, **options)
        if self.checked:
            cuda_checks.check(self.op, arguments, options)
        for place in self.needs_wrapping:
            if not isinstance(arguments[place], Tensor):
                arguments = _wrap_number(arguments, place)
        written: list[tuple[Tensor, Tensor]] = []
        lower = self._lower
        result = self.run(
            *[lower(*pair, written) for pair in zip(self.names, arguments, strict=False)],
            **{name: lower(name, value, written) for name, value in options.items()},
        )
        for tensor, host in written:
            memory.follow(tensor, host)
        return _lift(result, written)

    def _lower(self, name: str, value, written: list[tuple[Tensor, Tensor]]):
        if isinstance(value, Tensor):
            if not is_on_device(value):
                self._check_host_argument(name, value)
                return value
            host = on_host(value)
            if name in self.written:
                written.append((value, host))
            elif name == "indices" and host.dtype == torch.bool:
                host.is_device_mask = True
            return host
        if type(value) is list:
            return [self._lower(name, item, written) for item in value]
        return CPU if type(value) is torch.device else value

    def _check_host_argument(self, name: str, value: Tensor) -> None:
        if name == "indices" and self.name in _INDEXING:
            wait("uploads", "an index on the host")
            return
        is_number = value.ndim == 0 and name not in self.written
        if name in _CPU_ARGUMENTS or (is_number and self._takes_cpu_scalars()):
            return
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{NAME}:0 and {value.device}! (when checking argument {name} of {self.op})"
        )

    def _takes_cpu_scalars(self) -> bool:
        return Tag.pointwise in self.tags or self.name in _TAKE_CPU_SCALARS

    def _run_random(self, *arguments, **options):
        named = dict(zip(self.names, arguments, strict=False)) | options
        with generators.drawing_from(named.get("generator")):
            return self.op(*arguments, **options)

    def _run_indexing(self, tensor, indices, *arguments, **options):
        masks = sum(hasattr(index, "is_device_mask") for index in indices)
        # tensor[mask] = number becomes masked_fill_, which needs no count of the mask.
        fills = self.name != "index" and len(indices) == 1 and arguments[0].numel() == 1
        if masks and not fills:
            wait("shapes", "indexing by a mask")
        return self.op(tensor, indices, *arguments, **options)

    def _run_waiting(self, kind: str, *arguments, **options):
        if options.get("output_size") is None:
            wait(kind, self.name)
        return self.op(*arguments, **options)

    def _run_product(self, *arguments, **options):
        dtypes = {value.dtype for value in arguments if isinstance(value, Tensor)}
        if len(dtypes) > 1 or (dtype := dtypes.pop()) not in _HALVES:
            return self.op(*arguments, **options)
        widened = [value.float() if isinstance(value, Tensor) else value for value in arguments]
        result = self.op(*widened, **options)
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(part if part is None else part.to(dtype) for part in result)

    def _run_allocation(self, *arguments, **options):
        try:
            return self.op(*arguments, **options)
        except RuntimeError as error:
            if "allocate memory" not in str(error):
                raise
        raise torch.OutOfMemoryError(f"{NAME} out of memory.")


class ListKernel(Kernel):
    """A `_foreach_` operator, whose lists may mix devices."""

    def __call__(self, *arguments, **options):
        flat = [item for one in arguments for item in (one if type(one) is list else [one])]
        if all(is_on_device(item) for item in flat if isinstance(item, Tensor)):
            result = super().__call__(*arguments, **options)
            if "self" in self.written:  # Autograd leaves this to a list's kernel.
                torch.autograd.graph.increment_version(arguments[0])
            return result
        if self.checked:
            cuda_checks.check(self.op, arguments, options)
        return self.op.redispatch(memory.CPU_KERNEL, *arguments, **options)  # One at a time.


def _wrap_number(arguments: tuple, place: int) -> tuple:
    other = next(value for value in arguments if isinstance(value, Tensor))
    dtype = torch.result_type(other, arguments[place])
    number = torch.tensor(arguments[place], dtype=dtype, device=CPU)
    return (*arguments[:place], number, *arguments[place + 1 :])


def _lift(result, written: list[tuple[Tensor, Tensor]]):
    if isinstance(result, Tensor):
        for tensor, host in written:
            if result is host:
                return tensor
        return on_device(result)
    if isinstance(result, list | tuple):
        return type(result)(_lift(item, written) for item in result)
    return result
