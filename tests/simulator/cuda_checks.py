"""What CUDA's kernels refuse on the host, although the CPU's accept it.

A CUDA build of torch checks arguments before it looks for a GPU, so there the real kernel
decides. Other builds get the same rules restated, and a test holds the two together.
"""

import torch
from torch import Tensor

from tests.simulator.waits import fail_later

_CUDA_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_accepted: set[tuple] = set()


def has_real_kernels() -> bool:
    # With a GPU, a kernel that passed its checks would be launched on host memory.
    return torch.backends.cuda.is_built() and not torch.cuda.is_available()


def applies_to(op) -> bool:
    scalar_add = op._opname in ("_foreach_add", "_foreach_add_") and op._overloadname == "Tensor"
    return scalar_add or op._opname in _FUSED


def check(op, arguments, options) -> None:
    """Raise what the CUDA kernel would. A layout that has passed is not checked again."""
    call = (op, _layout(arguments), tuple(options), _layout(list(options.values())))
    if call not in _accepted:
        (ask_real_kernel if has_real_kernels() else apply_restated_rules)(op, arguments, options)
        _accepted.add(call)


def ask_real_kernel(op, arguments, options) -> None:
    if op._opname not in _FUSED:  # Its slow route would really add.
        arguments = ([tensor.clone() for tensor in arguments[0]], *arguments[1:])
    try:
        op.redispatch(_CUDA_KERNEL, *arguments, **options)
    except RuntimeError as error:
        reached_launch = any(word in str(error) for word in ("NVIDIA driver", "CUDA error", "GPUs"))
        if not reached_launch:
            raise


def apply_restated_rules(op, arguments, options) -> None:
    if op._opname in _FUSED:
        # Step counts come last, and are not walked beside the parameters.
        columns = arguments if op._opname == "_fused_sgd_" else arguments[:-1]
        if not _takes_fast_route([column for column in columns if column]):
            raise RuntimeError(
                "params, grads and the optimizer's state must have same dtype, device, and layout"
            )
        return
    tensors, scalar = arguments
    fast = _takes_fast_route([tensors]) and tensors[0].dtype == scalar.dtype
    if fast and scalar.device != tensors[0].device:
        raise RuntimeError(
            f"scalar tensor expected to be on {tensors[0].device} but is on {scalar.device}"
        )


def _takes_fast_route(columns: list[list[Tensor]]) -> bool:
    kinds = {
        (tensor.device, tensor.dtype, tensor.layout) for column in columns for tensor in column
    }
    return len(kinds) == 1 and all(
        not row[0].is_sparse
        and torch.ops.aten.is_non_overlapping_and_dense(row[0])
        and len({(tensor.shape, _strides_that_matter(tensor)) for tensor in row}) == 1
        for row in zip(*columns, strict=True)
    )


def _strides_that_matter(tensor: Tensor) -> tuple[int, ...]:
    return tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _layout(value):
    if isinstance(value, Tensor):
        return value.is_cpu, value.dtype, value.shape, value.is_sparse or value.stride()
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else None


def _alert(kernel: str) -> None:
    if torch.get_deterministic_debug_mode() == 2:
        fail_later(f"{kernel} does not have a deterministic implementation.")


def _nll_loss2d(scores, target, weight, reduction, *rest, **options) -> None:
    if reduction:  # Sums and means use atomicAdd.
        _alert("nll_loss2d_forward_out_cuda_template")


def _bincount(values, weights=None, *rest, **options) -> None:
    if weights is not None:
        _alert("_bincount_cuda")


def _unscale(gradients, *rest) -> None:
    if any(gradient.dtype is torch.bfloat16 for gradient in gradients):
        raise NotImplementedError(
            "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'"
        )


# By operator: rules that CUDA applies only once it has a GPU, and so are restated from its source.
REFUSALS = {
    "nll_loss2d_forward": _nll_loss2d,
    "bincount": _bincount,
    "_ctc_loss_backward": lambda *_, **__: _alert("ctc_loss_backward_gpu"),
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
