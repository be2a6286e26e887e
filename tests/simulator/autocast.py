"""Autocast, with CUDA's policy for the common operators."""

from functools import partial

import torch
from torch import Tensor

from tests.simulator.memory import NAME, aten, is_on_device

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_TO_HALF = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell
    matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
    _thnn_fused_gru_cell _thnn_fused_lstm_cell
"""
_TO_FLOAT32 = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_vector_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss
    mse_loss multi_margin_loss multilabel_margin_loss nll_loss nll_loss2d norm pdist
    poisson_nll_loss pow prod reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax
    softplus sum tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"


def register(library: torch.library.Library, fallbacks: torch.library.Library) -> None:
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, choose in ((_TO_HALF, _half), (_TO_FLOAT32, _float32), (_TO_WIDEST, _widest)):
        for name in names.split():
            for overload in _overloads(name):
                library.impl(overload, partial(_run, overload, choose), "AutocastPrivateUse1")
    library.impl("binary_cross_entropy", _refuse, "AutocastPrivateUse1")


def _overloads(name: str) -> list:
    packet = getattr(aten, name)
    ops = [getattr(packet, overload) for overload in packet.overloads()]
    registered = [op for op in ops if torch._C._dispatch_has_kernel(op.name())]
    return [op for op in registered if not op._schema.is_mutable]


def _is_eligible(value) -> bool:
    if not (isinstance(value, Tensor) and is_on_device(value)):
        return False
    return value.is_floating_point() and value.dtype != torch.float64


def _half(arguments) -> torch.dtype:
    return torch.get_autocast_dtype(NAME)


def _float32(arguments) -> torch.dtype:
    return torch.float32


def _widest(arguments) -> torch.dtype:
    wide = any(_is_eligible(value) and value.dtype == torch.float32 for value in arguments)
    return torch.float32 if wide else _half(arguments)


def _cast(value, dtype: torch.dtype):
    if type(value) is list:
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _run(op, choose, *arguments, **options):
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return op(*_cast(list(arguments), choose(arguments)), **options)


def _refuse(*arguments, **options):
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
    )
