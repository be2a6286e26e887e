"""Models that are alike share a captured step, and one that differs in any way gets its own."""

import copy
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from kerastorch import Model
from kerastorch._fast.compiled import compiler, program, rules
from kerastorch.callbacks import LambdaCallback
from kerastorch.exceptions import PerformanceWarning
from tests.fast.compiled.compiling import (
    Net,
    assert_agrees_with_eager,
    data,
    plain_loop,
)

pytestmark = pytest.mark.cpu_only


def fit(module, rate=0.01, **options):
    model = Model(module, device="cpu")
    model.compile("adam", "cross_entropy", learning_rate=rate, jit_compile=True)
    model.fit(*data(), 8, 2, verbose=0, shuffle=False, **options)


def test_fits_on_several_threads_capture_once_and_keep_their_own_rates(compilations, monkeypatch):
    fit(Net())
    for name in ("check_indices", "trace"):  # One is called for each capture.
        monkeypatch.delattr(compiler, name)
    rates = [0.001, 0.01, 0.1]
    modules = [Net() for _ in rates]
    references = copy.deepcopy(modules)
    with ThreadPoolExecutor(len(rates)) as pool:
        list(pool.map(fit, modules, rates))
    for module, reference, rate in zip(modules, references, rates, strict=True):
        plain_loop(reference, torch.optim.Adam(reference.parameters(), rate), *data())
        torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert compilations.runs == 4 * 7


SETTINGS = types.SimpleNamespace(scale=1.0)


class Scaled(nn.Module):
    scale = 1.0

    def forward(self, x):
        return x * self.scale * SETTINGS.scale


def with_attribute(value):
    layer = Scaled()
    layer.scale = value
    return layer


def with_global(value):
    SETTINGS.scale = value
    return Scaled()


@torch.compiler.allow_in_graph
def unseen_function(x):
    return x * SETTINGS.scale


@torch.compiler.allow_in_graph
class UnseenGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * SETTINGS.scale)


@torch.library.custom_op("kerastorch_tests::unseen", mutates_args=())
def unseen_operator(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


unseen_operator.register_fake(torch.empty_like)
unseen_operator.register_autograd(lambda ctx, gradient: gradient * SETTINGS.scale)


@pytest.mark.parametrize("function", [unseen_function, UnseenGradient.apply, unseen_operator])
def test_code_that_dynamo_does_not_read_is_traced_for_each_model(
    compilations, monkeypatch, function
):
    for scale in (1.0, -3.0, 1.0):
        monkeypatch.setattr(SETTINGS, "scale", scale)
        assert assert_agrees_with_eager(Net(lambda x: function(x)), *data()) == []
    assert (compilations.runs, compilations.built) == (3 * 7, 2)


def with_hook(adds):
    layer = nn.Tanh()
    if adds:
        layer.register_forward_hook(lambda _, inputs, output: 2 * output)
    return layer


def two_layers(tied):
    layers = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    if tied:
        layers[2].weight = layers[0].weight
    return layers


DIFFERENCES = {  # How to make the middle layer, from each of two values.
    "attribute": (with_attribute, 1.0, 3.0),
    "tensor attribute": (with_attribute, torch.ones(6), torch.arange(6.0)),
    "class of the same name": (lambda v: type("Scaled", (Scaled,), {"scale": v})(), 1.0, 3.0),
    "global": (with_global, 3.0, 1.0),
    "closure": (lambda value: lambda x: x * value, 1.0, 3.0),
    "default argument": (lambda value: lambda x, by=value: x * by, 1.0, 3.0),
    "function": (lambda function: function, torch.sin, torch.tanh),
    "torch's layer": (nn.LeakyReLU, 0.1, 0.9),
    "hook": (with_hook, False, True),
    "tied": (two_layers, False, True),
    "untied": (two_layers, True, False),
    "frozen": (lambda value: nn.Linear(6, 6).requires_grad_(value), True, False),
}


@pytest.mark.parametrize("case", DIFFERENCES)
@pytest.mark.slow
def test_a_module_that_differs_does_not_run_the_graph_of_another(compilations, case):
    make, *values = DIFFERENCES[case]
    for value in values:
        assert assert_agrees_with_eager(Net(make(value)), *data()) == []
    assert compilations.runs == 2 * 7


def test_a_loss_that_differs_does_not_run_the_graph_of_another(compilations):
    for smoothing, weight in [(0.0, 1.0), (0.3, 1.0), (0.3, 2.0)]:
        loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
        assert assert_agrees_with_eager(Net(), *data(), loss=loss, loss_weights=[weight]) == []
    assert compilations.runs == 3 * 7


def test_a_step_that_cannot_be_captured_does_not_keep_the_next_from_compiling(compilations):
    with pytest.warns(PerformanceWarning, match="eagerly"):
        fit(Net(lambda x: x if x[0, 0] > 0 else -x))
    fit(Net())
    assert compilations.runs == 7


class Threshold(Scaled):
    def forward(self, x):
        return x * (self.scale < 100)


def test_which_batches_are_compiled_does_not_depend_on_earlier_models(compilations, monkeypatch):
    def change(batch, logs):
        module.middle.scale += 1

    monkeypatch.setattr(rules, "MOST_GRAPHS", 1)
    for runs in (1, 2):
        module = Net(Threshold())
        with pytest.warns(PerformanceWarning, match="keeps changing"):
            fit(module, callbacks=[LambdaCallback(on_train_batch_begin=change)])
        assert compilations.runs == runs


def test_a_library_holds_no_weights_and_is_freed_once_it_is_full(compilations, monkeypatch):
    monkeypatch.setattr(program, "_MOST_SHARED", 1)
    fit(module := Net())
    memory = weakref.ref(module.last.weight.untyped_storage())
    library = weakref.ref(program.Library.current)
    del module
    gc.collect()
    assert memory() is None
    fit(Net())
    gc.collect()
    assert library() is None
