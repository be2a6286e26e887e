"""Tensors as raw bytes, with what it takes to put their memory layout and sharing back."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kerastorch._base.strides import is_dense
from kerastorch._saving import limits

DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and "qint" not in str(value) and "quint" not in str(value)
}


def why_unstorable(tensor: Tensor) -> str | None:
    """Say what a tensor is, if it is more than values that a file can hold."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return f"a {type(tensor).__name__}"
    if tensor.is_meta or tensor.is_nested or tensor.is_mkldnn or tensor.is_quantized:
        return "a meta, nested, MKL-DNN or quantized tensor"
    return None


def viewed_parameter(tensor: Tensor) -> Tensor | None:
    """Return the parameter to which a view such as `weight.t()` passes its gradient."""
    base = tensor._base
    is_view = type(base) is torch.nn.Parameter and base.dtype == tensor.dtype
    return base if is_view and not tensor.is_leaf else None


def sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return a sparse tensor's indices and then its values."""
    tensor = tensor.detach()
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.coalesce()
        return tensor.indices(), tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def from_sparse_parts(layout: torch.layout, shape: torch.Size, *parts: Tensor) -> Tensor:
    # Unchecked, an index from a file could point anywhere in memory.
    if layout == torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    compressed, plain, values = parts
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* beta")
        return torch.sparse_compressed_tensor(
            compressed, plain, values, shape, layout=layout, check_invariants=True
        )


def describe(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Return each tensor's entry in a file's index.

    Strides are kept because kernels, and so the last bits of a result, depend on them. A tensor
    that lies inside another is marked as its view, or the two would train apart after loading.
    """
    index: dict[str, dict[str, Any]] = {}
    bases: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name in sorted(tensors, key=lambda name: -_span(tensors[name])):
        tensor = tensors[name]
        entry = index[name] = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
        }
        if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
            continue
        siblings = bases[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype]
        for base in siblings:
            offset = tensor.storage_offset() - tensors[base].storage_offset()
            if 0 <= offset <= tensors[base].numel() - _span(tensor):
                entry.update(strides=tensor.stride(), view_of=base, offset=offset)
                break
        else:
            if is_dense(tensor.shape, tensor.stride()):
                entry.update(strides=tensor.stride())
                siblings.append(name)
    return {name: index[name] for name in tensors}


def byte_count(entry: Mapping[str, Any]) -> int:
    """Return the size of the data that an index entry declares."""
    limits.check_shape(shape := entry["shape"])
    return int(math.prod(shape)) * DTYPES[entry["dtype"]].itemsize


def to_bytes(tensor: Tensor) -> memoryview:
    """Return the values in row-major order, copying only if they do not already lie that way."""
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    if not dense.nbytes:
        return memoryview(bytearray())
    # After Tensor.numpy, torch would refuse to resize this memory, as quantization's observers do.
    place = {"data": (dense.data_ptr(), False), "shape": (dense.nbytes,), "typestr": "|u1"}
    return np.asarray(SimpleNamespace(__array_interface__=place, keeps=dense)).data


def restore_layout(stored: Tensor, entry: Mapping[str, Any]) -> Tensor:
    """Return a row-major tensor with the strides it was saved with."""
    strides = tuple(entry.get("strides", stored.stride()))
    if strides == stored.stride() or "view_of" in entry:
        return stored
    if not is_dense(stored.shape, strides):
        raise ValueError(f"the strides {strides} do not fit the shape {tuple(stored.shape)}")
    return stored.new_empty_strided(stored.shape, strides).copy_(stored)


def _span(tensor: Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
