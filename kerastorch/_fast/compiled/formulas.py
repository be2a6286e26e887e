"""Formulas that the CPU's compiler gets in place of the operators that it does slowly.

Each takes the arguments of its ATen operator and gives the same result in the same layout, except
that dropout draws other masks. It returns `NotImplemented` for a case that it leaves to torch.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from kerastorch._fast.channels_last import (
    as_channels_last,
    has_standard_strides,
    suits_channels_last,
)

aten = torch.ops.aten
Formula = Callable[..., Any]
_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39, 0x6F4F2A35)  # Odd, so that a product loses no bit.


def _uniform_integers(like: Tensor) -> Tensor:
    """Return random numbers below 2**24, as a hash of each place with three keys that torch draws.

    The compiler's own generator makes one number at a time, and this makes a vector of them.
    """
    keys = (torch.rand(3, dtype=torch.float32, device=like.device) * 2**30).int()
    bits = torch.arange(like.numel(), dtype=torch.int32, device=like.device).view(like.shape)
    for key, multiplier in zip(keys, _MULTIPLIERS, strict=True):
        bits = (bits ^ key) * multiplier
        bits = bits ^ ((bits >> 16) & 0xFFFF)
    return bits & (2**24 - 1)


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if not (train and 0 < p < 1 and x.is_floating_point() and x.numel() < 2**31):
        return NotImplemented
    kept = _uniform_integers(x) >= round(p * 2**24)
    return x * kept * (1 / (1 - p)), kept


def _linear(bias: Tensor, x: Tensor, weight: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """The next kernel adds the bias for free, while `addmm` first copies it into every row."""
    is_plain = beta == alpha == 1 and x.dtype in (torch.float32, torch.float64)
    return x @ weight + bias if is_plain else NotImplemented  # Half precision would round twice.


def _as_standard(tensor: Tensor) -> Tensor:
    """A later `view` needs this. Once compiled, the next kernel reads the values where they lie."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _goes_channels_last(images: Tensor, weight: Tensor, stride: Any, transposed: bool) -> bool:
    # A single pixel has the standard layout either way, so the formula would call itself for ever.
    if transposed or images.ndim != 4 or images.shape[2:] == (1, 1):
        return False
    is_plain = has_standard_strides(images) and has_standard_strides(weight)
    return is_plain and suits_channels_last(images, weight, stride)


def _convolution(images: Tensor, weight: Tensor, bias: Any, stride: Any, *rest: Any) -> Any:
    """The compiler takes grey images for channels-last already, but oneDNN does not."""
    if not _goes_channels_last(images, weight, stride, rest[2]):
        return NotImplemented
    return _as_standard(aten.convolution(as_channels_last(images), weight, bias, stride, *rest))


def _convolution_backward(
    gradient: Tensor, images: Tensor, weight: Tensor, biases: Any, stride: Any, *rest: Any
) -> Any:
    if not _goes_channels_last(images, weight, stride, rest[2]):
        return NotImplemented
    *options, wanted = rest
    gradient, images = as_channels_last(gradient), as_channels_last(images)
    found = aten.convolution_backward(
        gradient, images, weight, biases, stride, *options, [*wanted[:2], False]
    )
    of_bias = gradient.sum((0, 2, 3)) if wanted[2] else None  # oneDNN's sum is slower.
    return *(_as_standard(found[i]) if wanted[i] else None for i in (0, 1)), of_bias


def _max_pool_backward(
    gradient: Tensor,
    images: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    _indices: Tensor,
) -> Any:
    """Where windows do not overlap, finding each one's winner again is quicker than scattering."""
    tall, wide = size[0], size[-1]
    is_tiled = list(stride) in ([], list(size)) and not any(padding) and set(dilation) == {1}
    is_plain = images.ndim == 4 and has_standard_strides(images)
    if ceil_mode or tall * wide > 9 or not (is_tiled and is_plain):
        return NotImplemented
    rows, columns = gradient.shape[2:]
    pixels = images.permute(0, 2, 3, 1)
    best, *others = (
        pixels[:, down : rows * tall : tall, across : columns * wide : wide]
        for down in range(tall)
        for across in range(wide)
    )
    winner = torch.zeros_like(best)
    for place, value in enumerate(others, 1):  # As in torch: the first of equals, or the last NaN.
        wins = (value > best) | (value != value)  # Unlike isnan, this works on whole vectors.
        best, winner = torch.where(wins, value, best), torch.where(wins, place, winner)
    # Stacking stores them. Otherwise the compiler works them out again for every pixel.
    winner, share = torch.stack([winner, gradient.permute(0, 2, 3, 1)])[:, :, :, None, :, None]
    places = torch.arange(tall * wide, dtype=winner.dtype, device=winner.device)
    spread = torch.where(winner == places.view(tall, 1, wide, 1), share, 0)
    spread = spread.reshape(len(images), rows * tall, columns * wide, -1).permute(0, 3, 1, 2)
    edges = (0, images.size(3) - columns * wide, 0, images.size(2) - rows * tall)
    return _as_standard(F.pad(spread, edges))


FORMULAS: dict[Any, Formula] = {
    aten.native_dropout.default: _dropout,
    aten.addmm.default: _linear,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
}


def with_formulas(theirs: Mapping[Any, Formula]) -> dict[Any, Formula]:
    """Return the compiler's table of formulas, with ours tried first."""

    def either(operator: Any, *arguments: Any, **options: Any) -> Any:
        result = FORMULAS[operator](*arguments, **options)
        is_left = result is NotImplemented and operator in theirs
        return theirs[operator](*arguments, **options) if is_left else result

    return {**theirs, **{operator: functools.partial(either, operator) for operator in FORMULAS}}
