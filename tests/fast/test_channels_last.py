import copy
import importlib
import warnings

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from kerastorch._fast.channels_last import with_channels_last

pytestmark = pytest.mark.cpu_only


class Net(nn.Module):
    """Two convolutions with `middle` between them, then the classic `.view`."""

    def __init__(self, middle=None):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 4, 3)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(36, 2)
        self.middle = nn.Identity() if middle is None else middle

    def forward(self, x):
        x = self.middle(F.relu(self.norm(self.first(x)), inplace=True))
        return self.head(F.max_pool2d(self.second(x), 2).view(-1, 36))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return (2 * x.view(-1) * gradient.view(-1)).view(x.shape)


def write_through_a_view(x):
    x = x + 1
    x[:, :2].mul_(3)
    x.flatten(1)[:, :5] = 0  # A view only in the standard layout.
    return x


def add_into_a_view(x):
    total = torch.zeros(2, *x.shape)
    total[0].add_(x).view(-1).mul_(2)
    return total.sum(0)


def hook_the_gradient(x):
    x.register_hook(lambda gradient: gradient.view(-1).flip(0).view(gradient.shape))
    return x


def with_backward_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, into, __: (into[0].view(-1).view(into[0].shape),))
    return layer


def mix_with_own_channels_last(x):
    own = torch.ones(x.shape).to(memory_format=torch.channels_last)
    return (own * x).permute(0, 2, 3, 1).view(-1).view(x.shape)


MIDDLES = {
    "nothing": None,
    "dropout": nn.Dropout(),
    "dropout2d": nn.Dropout2d(),
    "noise": lambda x: x + torch.randn_like(x),
    "strides": lambda x: x.as_strided(x.shape, (256, 64, 1, 8)),
    "numpy": lambda x: x * float(x.detach().numpy().ravel("K")[:9].sum()),
    "concatenation": lambda x: torch.cat([x, -x], 1).view(len(x), 4, 2, 8, 8).amax(2),
    "one channel": lambda x: x * F.conv2d(x, torch.ones(1, 4, 1, 1)).expand(x.shape),
    "view": write_through_a_view,
    "into a view": add_into_a_view,
    "custom function": Square.apply,
    "tensor hook": hook_the_gradient,
    "module hook": with_backward_hook(),
    "own layout": mix_with_own_channels_last,
    "checkpoint": lambda x: checkpoint(
        lambda x: F.conv2d(x, torch.ones(4, 4, 1, 1)).tanh(), x, use_reentrant=False
    ),
    "vmap": torch.vmap(lambda x: F.conv2d(x[None], torch.ones(4, 4, 1, 1)).view(x.shape)),
}


def outcome(module, forward, x):
    torch.manual_seed(1)
    output = forward(x)
    output.square().mean().backward()
    gradients = [parameter.grad for parameter in module.parameters()]
    assert all(tensor.is_contiguous() for tensor in [output, *gradients, *module.parameters()])
    return output, gradients, module.state_dict()


def assert_same_as_plain(module, x, **tolerance):
    reference = copy.deepcopy(module)
    ours = outcome(module, with_channels_last(module, module), x)
    torch.testing.assert_close(ours, outcome(reference, reference, x), **tolerance)


@pytest.mark.parametrize("middle", MIDDLES)
def test_outputs_gradients_and_strides_are_those_of_the_plain_module(middle):
    assert_same_as_plain(Net(MIDDLES[middle]), torch.randn(6, 1, 10, 10), rtol=1e-4, atol=1e-3)


def test_a_residual_network_gives_the_same_gradients():
    module = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4).eval()
    assert_same_as_plain(module, torch.randn(4, 3, 64, 64), rtol=1e-3, atol=1e-4)


def saved_layouts(module, forward):
    """For each image-shaped tensor that autograd saves: is it channels-last?"""
    found, nodes = [], [forward(torch.randn(6, 1, 10, 10)).grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
        for name in ("_saved_input", "_saved_self", "_saved_result"):
            if (tensor := getattr(node, name, None)) is not None and tensor.shape[:2] == (6, 4):
                found.append(tensor.stride(1) == 1)
    return found


def test_the_layers_between_really_work_channels_last():
    module = Net()
    assert set(saved_layouts(module, with_channels_last(module, module))) == {True}
    assert set(saved_layouts(module, module)) == {False}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_outputs_and_whatever_a_hook_keeps_come_out_in_the_standard_layout(mode):
    module, kept = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3)), []
    for layer in module:
        layer.register_forward_hook(lambda _, inputs, output: kept.extend([*inputs, output]))
    with mode():
        output = with_channels_last(module, module)(torch.randn(6, 3, 9, 9))
    assert all(tensor.is_contiguous() for tensor in [output, *kept])


def test_kept_tensors_are_put_back_when_the_forward_fails():
    kept = []
    module = Net(lambda x: kept.append(x) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        with_channels_last(module, module)(torch.randn(6, 1, 10, 10))
    assert kept[0].is_contiguous()


def test_a_module_that_is_already_channels_last_keeps_its_layout():
    module = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = torch.randn(6, 3, 9, 9)
    assert with_channels_last(module, module)(x).stride() == module(x).stride()


def test_a_hook_on_a_weight_gets_its_gradient_in_the_standard_layout():
    module, seen = Net(), []
    module.second.weight.register_hook(lambda gradient: seen.append(gradient.is_contiguous()))
    with_channels_last(module, module)(torch.randn(6, 1, 10, 10)).sum().backward()
    assert seen == [True]


def scripted(value):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        return torch.jit.script(value)


def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@pytest.mark.parametrize(
    ("make", "left_alone"),
    [
        (lambda: lambda x: x * np.sqrt(2), False),
        (lambda: scripted(nn.Tanh()), True),
        (lambda: scripted(double), True),
        (lambda: torch.compile(nn.Tanh(), backend="eager"), True),
        (lambda: torch.compile(double, backend="eager"), True),
    ],
)
def test_a_module_whose_calls_cannot_be_seen_is_left_alone(make, left_alone):
    module = Net(make())
    assert (with_channels_last(module, module) is module) == left_alone


@pytest.mark.parametrize(
    ("helper", "left_alone"),
    [
        ("import math", False),
        ("from sklearn.datasets import load_digits", False),
        ("from scipy.special import _ufuncs", True),
        ("from scipy.special._ufuncs import geterr", True),
        ("import torch\nfast = torch.compile(lambda x: x, backend='eager')", True),
    ],
)
def test_native_code_in_a_file_that_a_layers_file_imports_counts(
    helper, left_alone, tmp_path, monkeypatch
):
    name = f"layers_{abs(hash(helper))}"
    (tmp_path / f"{name}_helper.py").write_text(helper)
    (tmp_path / f"{name}.py").write_text(
        f"import {name}_helper\nfrom torch import nn\n"
        "class Layer(nn.Module):\n    def forward(self, x):\n        return x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = nn.Sequential(nn.Conv2d(1, 1, 1), importlib.import_module(name).Layer())
    assert (with_channels_last(module, module) is module) == left_alone


def test_writing_over_a_tensor_that_the_gradient_needs_is_an_error_as_in_plain_torch():
    module = Net(lambda x: x.sigmoid().add_(1))
    for forward in (module, with_channels_last(module, module)):
        with pytest.raises(RuntimeError, match="inplace operation"):
            forward(torch.randn(6, 1, 10, 10)).sum().backward()


@pytest.mark.parametrize("channels", [2, 3, 7, 15])
def test_a_strided_pointwise_convolution_of_few_channels_keeps_the_standard_layout(channels):
    """Channels-last would make oneDNN write past its buffer in the backward pass."""
    layer, x, seen = nn.Conv2d(channels, 48, 1, 2), torch.rand(2, channels, 64, 64), []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                seen.append(args[0].is_contiguous())
            return func(*args, **(kwargs or {}))

    with Watching():
        with_channels_last(layer, layer)(x)
        layer.stride = (1, 1)
        with_channels_last(layer, layer)(x)
    assert seen == [True, False]
