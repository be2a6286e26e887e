"""The fused LSTM and GRU cells, which torch expects of an accelerator, and cuDNN's rules."""

from contextlib import nullcontext
from functools import partial

import torch

from tests.simulator import generators
from tests.simulator.profiles import Profile
from tests.simulator.waits import fail_later


def register(library: torch.library.Library, profile: Profile) -> None:
    # At the autograd key they are differentiated through, and so need no backward kernels.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") if profile.cuda_checks else ():
        layer = getattr(torch.ops.aten, name)
        for op in (layer.input, layer.data):
            library.impl(op, partial(_as_cudnn, op), "AutogradPrivateUse1")


def _as_cudnn(op, *arguments):
    named = dict(zip((one.name for one in op._schema.arguments), arguments, strict=True))
    is_cudnn = torch.backends.cudnn.enabled
    drops = is_cudnn and named["train"] and named["dropout"]
    with generators.drawing_as_cudnn() if drops else nullcontext():
        outputs = op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments)
    for output in outputs if is_cudnn and not named["train"] else ():
        if output.requires_grad:
            output.register_hook(_refuse_backward)
    return outputs


def _refuse_backward(gradient):
    fail_later("cudnn RNN backward can only be called in training mode")


def _biased(gates, bias):
    return gates if bias is None else gates + bias.to(gates.dtype)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    from_input = _biased(input_gates, input_bias).chunk(3, 1)
    from_hidden = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, keep = ((from_input[gate] + from_hidden[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return candidate + keep * (hidden - candidate), hidden.new_empty(0)
