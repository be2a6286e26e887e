"""Our formulas give what torch's operators do, and the compiler uses them."""

import math
import shutil

import pytest
import torch
from torch.nn import functional as F

from kerastorch._fast.compiled import compiler, formulas

pytestmark = pytest.mark.cpu_only

aten = torch.ops.aten
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def assert_same(operator, *arguments):
    ours = formulas.FORMULAS[operator.default](*arguments)
    torch.testing.assert_close(ours, operator(*arguments), equal_nan=True, check_stride=True)


def awkward_images(*shape):
    """Return images with many ties, and some values that are not finite."""
    values = torch.tensor([0, 0, 0, 1, 1, -1, -math.inf, math.inf, math.nan])
    return values[torch.randint(len(values), shape)]


def pool_arguments(images, size, stride=(), padding=(0, 0), dilation=(1, 1), ceil_mode=False):
    options = (size, stride, padding, dilation, ceil_mode)
    pooled, indices = aten.max_pool2d_with_indices(images, *options)
    return torch.randn_like(pooled), images, *options, indices


@pytest.mark.parametrize("size", [[2, 2], [2], [3, 3], [1, 2], [3, 2], [1, 1]])
def test_the_gradient_of_max_pooling_goes_where_torch_sends_it(size):
    arguments = pool_arguments(awkward_images(3, 5, 7, 8), size)
    assert_same(aten.max_pool2d_with_indices_backward, *arguments)


@pytest.mark.parametrize(
    "options", [{"stride": [1, 1]}, {"padding": [1, 1]}, {"dilation": [2, 2]}, {"ceil_mode": True}]
)
def test_windows_that_do_not_tile_the_image_are_left_to_torch(options):
    formula = formulas.FORMULAS[aten.max_pool2d_with_indices_backward.default]
    assert formula(*pool_arguments(torch.randn(2, 3, 7, 7), [2, 2], **options)) is NotImplemented


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (4, 1), (4, 4)])
def test_a_channels_last_convolution_has_torchs_values_and_layout(channels, groups):
    images, weight = torch.randn(3, channels, 7, 6), torch.randn(4, channels // groups, 3, 2)
    options = ([2, 1], [1, 0], [1, 2], False, [0, 0], groups)
    assert_same(aten.convolution, images, weight, torch.randn(4), *options)
    gradient = torch.randn_like(aten.convolution(images, weight, None, *options))
    assert_same(aten.convolution_backward, gradient, images, weight, [4], *options, [True] * 3)


def test_the_convolution_that_is_unsafe_as_channels_last_keeps_its_layout():
    images, weight = torch.randn(3, 4, 8, 8), torch.randn(4, 4, 1, 1)
    options = ([2, 2], [0, 0], [1, 1], False, [0, 0], 1)
    formula = formulas.FORMULAS[aten.convolution.default]
    assert formula(images, weight, None, *options) is NotImplemented


def assert_independent_draws(masks, share):
    """Demand of each row of `masks`, and of each pair, what fair coins give within five sigma."""
    draws, count = masks.shape
    scores = (masks.double() - share) / math.sqrt(share * (1 - share))
    assert scores.mean(1).abs().max() < 5 / math.sqrt(count)
    assert (scores @ scores.T / count).triu(1).abs().max() < 5 / math.sqrt(count)
    assert scores.mean(0).square().mean() * draws == pytest.approx(1, abs=5 * math.sqrt(2 / count))
    # The correlation at every distance. The largest of so many needs a wider bound.
    lags = torch.fft.irfft(torch.fft.rfft(scores).abs().square(), count).mean(0)[1:] / count
    assert lags.abs().max() < 6 / math.sqrt(draws * count)


@pytest.mark.parametrize("p", [0.03, 0.5, 0.8])
def test_dropout_keeps_each_value_independently_at_its_rate(p):
    torch.manual_seed(0)
    x = torch.randn(128, 128)
    pairs = [formulas.FORMULAS[aten.native_dropout.default](x, p, True) for _ in range(32)]
    assert_independent_draws(torch.stack([kept.flatten() for _, kept in pairs]), 1 - p)
    torch.testing.assert_close(pairs[0][0], torch.where(pairs[0][1], x / (1 - p), 0))


@pytest.mark.slow
@needs_compiler
def test_compiled_formulas_agree_with_torch_and_draw_seeded_independent_masks(monkeypatch):
    def function(images, weight, awkward, ones):
        weight, awkward = (one.detach().requires_grad_() for one in (weight, awkward))
        total = F.max_pool2d(F.conv2d(images, weight), 2).sum() + F.max_pool2d(awkward, 2).sum()
        masks = [F.dropout(ones, 0.25) for _ in range(2)]
        return [*torch.autograd.grad(total, [weight, awkward]), *masks]

    def noting(operator, formula):
        def call(*arguments):
            if (result := formula(*arguments)) is not NotImplemented:
                used.add(operator)
            return result

        return call

    used = set()
    for operator, formula in formulas.FORMULAS.items():
        monkeypatch.setitem(formulas.FORMULAS, operator, noting(operator, formula))
    torch.manual_seed(0)
    images, weight = torch.randn(2, 1, 9, 9), torch.randn(10, 1, 3, 3)
    inputs = [images, weight, awkward_images(2, 10, 4, 5), torch.ones(4099)]
    run = compiler.lower(compiler.trace(function, inputs), inputs)
    assert run.__qualname__.startswith("_unwrapped")  # Or it has fallen back on plain Inductor.
    assert used == formulas.FORMULAS.keys() - {aten.addmm.default}

    torch.manual_seed(1)
    results = [run(list(inputs)) for _ in range(16)]
    torch.testing.assert_close(list(results[0][:2]), function(*inputs)[:2], rtol=1e-5, atol=1e-4)
    assert_independent_draws(torch.stack([one > 0 for row in results for one in row[2:]]), 0.75)
    torch.manual_seed(1)
    assert torch.equal(run(list(inputs))[2], results[0][2])


def test_without_the_compilers_table_of_formulas_a_graph_is_compiled_without_ours(monkeypatch):
    from torch._inductor import compile_fx, decomposition

    def stand_in(graph, inputs, inner, config_patches, decompositions):
        return graph if decompositions is None else None

    monkeypatch.setattr(compile_fx, "compile_fx", stand_in)
    monkeypatch.delattr(decomposition, "select_decomp_table")
    x = torch.ones(2)
    run = compiler.lower(compiler.trace(lambda x: [x + 1], [x]), [x])
    assert run([x])[0].tolist() == [2, 2]


@needs_compiler
@pytest.mark.parametrize(("channels", "is_safe"), [(4, False), (16, True)])
def test_no_attempt_lets_the_compiler_make_an_unsafe_convolution_channels_last(
    monkeypatch, channels, is_safe
):
    from torch._inductor import compile_fx, config

    def stand_in(graph, inputs, inner, config_patches, decompositions):
        with config.patch(config_patches):
            allowed.append(config.layout_optimization)
        if decompositions is not None:
            raise RuntimeError("The first attempt fails.")
        return graph

    allowed, inputs = [], [torch.randn(3, channels, 8, 8), torch.randn(4, channels, 1, 1)]
    monkeypatch.setattr(compile_fx, "compile_fx", stand_in)
    compiler.lower(compiler.trace(lambda x, w: [F.conv2d(x, w, stride=2)], inputs), inputs)
    assert allowed == [is_safe, is_safe]
