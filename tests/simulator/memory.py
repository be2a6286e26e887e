"""Device tensors, and the host tensors that share their bytes.

A backend written in Python has no allocator. So each device storage is a raw pointer into a host
storage, which it keeps alive as an attribute: torch keeps a storage's Python object for as long
as any tensor uses it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

NAME = "sim"
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
SPARSE_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)

aten = torch.ops.aten
_set_storage = aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_storage_at = torch._C._construct_storage_from_data_pointer
_refused_dtypes: set[torch.dtype] = set()


def device() -> torch.device:
    return torch.device(NAME, 0)


def is_on_device(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def refuse_float64() -> None:
    _refused_dtypes.update((torch.float64, torch.complex128))


@contextmanager
def allowing_float64() -> Iterator[None]:
    refused = set(_refused_dtypes)
    _refused_dtypes.clear()
    try:
        yield
    finally:
        _refused_dtypes.update(refused)


def host_storage(storage: UntypedStorage) -> UntypedStorage:
    try:
        return storage.host
    except AttributeError:  # Made by at::from_blob, as pickle's reader and writer do.
        return _storage_at(storage.data_ptr(), CPU, storage.nbytes())


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage = _storage_at(host.data_ptr(), device(), host.nbytes())
    storage.host = host
    return storage


def on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor over the same bytes."""
    if tensor.is_sparse:
        return _sparse_like(tensor, on_host(tensor._indices()), on_host(tensor._values()))
    storage = host_storage(tensor.untyped_storage())
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        host = host.conj()
    return host._neg_view() if tensor.is_neg() else host


def on_device(host: Tensor) -> Tensor:
    """Return a device tensor over the same bytes."""
    if host.dtype in _refused_dtypes:
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support "
            "float64. Please use float32 instead."
        )
    if host.is_sparse:
        return _sparse_like(host, on_device(host._indices()), on_device(host._values()))
    if host.layout != torch.strided:
        raise NotImplementedError(f"The simulated device has no {host.layout} tensors.")
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    _point(tensor, device_storage(host.untyped_storage()), host)
    return tensor


def follow(tensor: Tensor, host: Tensor) -> None:
    """Catch up with a kernel that wrote to `host`, and may have resized it."""
    if tensor.is_sparse:
        aten.copy_sparse_to_sparse_.default.redispatch(SPARSE_CPU_KERNEL, tensor, on_device(host))
    elif host.shape != tensor.shape or host.stride() != tensor.stride():
        storage = tensor.untyped_storage()
        if storage.nbytes() != host.untyped_storage().nbytes():
            storage = device_storage(host.untyped_storage())
        _point(tensor, storage, host)


def _point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    _set_storage(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())


def _sparse_like(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return aten._sparse_coo_tensor_with_dims_and_tensors.default.redispatch(
        SPARSE_CPU_KERNEL,
        like.sparse_dim(),
        like.dense_dim(),
        like.shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=like.is_coalesced(),
    )
