"""Whatever a graph cannot stand for, or whatever changes in mid-run, behaves as it does eagerly."""

import copy
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from kerastorch import Model
from kerastorch._fast.compiled import rules
from kerastorch.callbacks import LambdaCallback
from tests.fast.compiled.compiling import (
    Net,
    assert_agrees_with_eager,
    data,
    plain_loop,
)

pytestmark = pytest.mark.cpu_only


def train_both(module, change=lambda module, optimizer, step: None, every="batch", epochs=3):
    """Check against a plain loop, calling `change` alike in both. Return the warnings."""
    x, y = data()
    reference = copy.deepcopy(module)
    random.seed(0), np.random.seed(0)
    losses = plain_loop(
        reference,
        torch.optim.Adam(reference.parameters(), 0.01),
        x,
        y,
        epochs,
        lambda *arguments: (every == "batch" or arguments[2] % 4 == 0) and change(*arguments),
    )
    model = Model(module, device="cpu")
    model.compile("adam", "cross_entropy", learning_rate=0.01, jit_compile=True)
    steps = iter(range(0, 4 * epochs, 1 if every == "batch" else 4))
    hook = "on_train_batch_begin" if every == "batch" else "on_epoch_begin"
    callback = LambdaCallback(**{hook: lambda *_: change(module, model.optimizer, next(steps))})
    random.seed(0), np.random.seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        history = model.fit(x, y, 8, epochs, 0, [callback], shuffle=False)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert history.history["loss"] == pytest.approx(losses)
    return [str(one.message) for one in caught]


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def random_depth(x):
    for _ in range(random.randint(0, 2)):
        x = x.sin()
    return x


def hooking(x):
    x.register_hook(lambda gradient: gradient * random.random())
    return x


def with_backward_hook():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda _, into, __: (into[0] * random.random(),))
    return layer


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * random.random()


IMPURE = {
    "counter": (Counting, "changes Python state"),
    "random depth": (lambda: random_depth, ""),
    "random scale": (lambda: lambda x: x * random.random(), "random module"),
    "numpy": (lambda: lambda x: x * np.random.rand(), ""),
    "branch": (lambda: lambda x: x if x[0, 0] > 0 else -x, "x[0, 0] > 0"),
    "tensor hook": (lambda: hooking, ""),
    "backward hook": (with_backward_hook, ""),
    "random backward": (lambda: lambda x: Noisy.apply(x), ""),
    "checkpoint": (lambda: lambda x: checkpoint(torch.sin, x, use_reentrant=False), "checkpoint"),
}


@pytest.mark.parametrize("case", IMPURE)
def test_an_impure_module_trains_as_in_a_plain_loop_with_one_warning(compilations, case):
    make, reason = IMPURE[case]
    (complaint,) = train_both(Net(make()), every="epoch")
    assert complaint.startswith("jit_compile=True, but the steps run eagerly")
    assert reason in complaint
    assert compilations.runs == 0


def scale_first_layer(module, optimizer):
    module.first.register_forward_hook(lambda _, inputs, output: 3 * output)


def swap_memory(module, optimizer):
    module.last.weight.data = module.last.weight.data.flip(0)


def reload_state(module, optimizer):
    state = copy.deepcopy(optimizer.state_dict())
    state["state"][0]["exp_avg"] *= 5
    state["state"][1]["step"] += 5
    optimizer.load_state_dict(state)


CHANGES = {  # What happens at step 4, and how many programs the run then needs.
    "freeze": (lambda module, _: module.first.requires_grad_(False), 2),
    "thaw": (lambda module, _: module.requires_grad_(True), 2),
    "dropout rate": (lambda module, _: setattr(module.middle[0], "p", 1.0), 2),
    "eval mode": (lambda module, _: module.middle[1].eval(), 2),
    "another layer": (lambda module, _: module.middle.append(nn.ReLU()), 2),
    "new hook": (scale_first_layer, 2),
    "swapped memory": (swap_memory, 1),
    "loaded state": (reload_state, 1),
    "dropped state": (lambda _, optimizer: optimizer.state.clear(), 1),
    "rate": (lambda _, optimizer: optimizer.param_groups[0].update(lr=0.1, betas=(0.5, 0.5)), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "every"), [*((case, "epoch") for case in CHANGES), ("dropout rate", "batch")]
)
def test_a_callbacks_change_takes_effect_at_once(compilations, case, every):
    change, programs = CHANGES[case]
    module = Net(nn.Sequential(nn.Dropout(0.0), nn.BatchNorm1d(6)))
    module.first.bias = None  # Before BatchNorm, its gradient would be rounding error alone.
    module.last.bias.requires_grad_(False)
    when = 4 if every == "epoch" else 6
    assert train_both(module, lambda *given: given[2] == when and change(*given[:2]), every) == []
    assert compilations.built == programs
    assert compilations.runs >= 10


@pytest.mark.parametrize(
    ("register", "reason", "compiled_calls"),
    [
        (lambda m, _, seen: m.first.register_forward_hook(seen), "Python state", 3),
        (lambda m, _, seen: m.last.bias.register_hook(seen), "parameter has hooks", 11),
        (lambda m, optimizer, seen: optimizer.register_step_post_hook(seen), "step has hooks", 11),
    ],
)
def test_a_hook_added_in_mid_run_is_called_on_every_step(
    compilations, register, reason, compiled_calls
):
    calls = []

    def change(module, optimizer, step):
        if step == 4:
            register(module, optimizer, lambda *_: calls.append(True))

    (complaint,) = train_both(Net(), change, "epoch")
    assert reason in complaint
    assert len(calls) == 2 * 8  # In the plain loop, and in ours.
    assert compilations.runs == compiled_calls


def test_a_hook_for_all_modules_added_in_mid_run_is_called(compilations):
    handles = []

    def change(module, optimizer, step):
        if step == 4:
            register = nn.modules.module.register_module_forward_hook
            handles.append(register(lambda part, _, out: out * 2 if part is module else None))
        elif step == 8:
            handles.pop().remove()

    (complaint,) = train_both(Net(), change, "epoch")
    assert "all modules" in complaint
    assert compilations.runs == 7


class Annealed(nn.Module):
    value = 0.0

    def __init__(self, as_threshold):
        super().__init__()
        self.as_threshold = as_threshold

    def forward(self, x):
        return x * (self.value < 100 if self.as_threshold else self.value)


@pytest.mark.slow
@pytest.mark.parametrize(("every", "as_threshold"), [("epoch", False), ("batch", True)])
def test_a_value_that_keeps_changing_ends_the_compiling(
    compilations, monkeypatch, every, as_threshold
):
    monkeypatch.setattr(rules, "MOST_GRAPHS", 2)
    module = Net(Annealed(as_threshold))
    (complaint,) = train_both(module, lambda m, _, n: setattr(m.middle, "value", n + 1.0), every)
    assert "keeps changing" in complaint
    assert compilations.built == (1 if as_threshold else 2)


@pytest.mark.slow
def test_a_tensor_that_keeps_changing_compiles_once(compilations):
    module = Net(nn.PReLU().requires_grad_(False))
    assert train_both(module, lambda m, _, step: m.middle.weight.fill_(step / 10)) == []
    assert (compilations.built, compilations.runs) == (1, 11)


class OwnStep(Model):
    def train_step(self, batch):
        loss = F.cross_entropy(self.module(batch[0]), batch[1])
        self.update(loss)
        return {"loss": loss}


@pytest.mark.parametrize(
    ("settings", "reason", "runs"),
    [
        ({"gradient_accumulation_steps": 3, "metrics": ["accuracy"]}, "accumulate", 7),
        ({"precision": "mixed_float16", "optimizer": "sgd"}, "loss scaling", 7),
        ({"optimizer": "adagrad"}, "not Adagrad", 7),
        ({"optimizer": {"first": "sgd", "last": "adam"}}, "several optimizers", 7),
        ({"optimizer": partial(torch.optim.LBFGS, max_iter=2, lr=0.1)}, "LBFGS", 0),
        ({"kind": OwnStep}, "train_step is overridden", 0),
    ],
)
def test_an_update_that_needs_python_agrees_with_one_warning(compilations, settings, reason, runs):
    x, y = data(35)
    y[::5] = -100
    (complaint,) = assert_agrees_with_eager(Net(), x, y, **settings)
    assert reason in complaint
    assert compilations.runs == runs


def test_sparse_gradients_and_integer_pixels_train_eagerly(compilations):
    x, y = data()
    table = nn.Sequential(nn.Embedding(3, 3, sparse=True), nn.Flatten())
    (complaint,) = assert_agrees_with_eager(table, y[:, None], y, optimizer="sgd")
    assert "sparse" in complaint
    (complaint,) = assert_agrees_with_eager(Net(), x.long(), y)
    assert "given integers" in complaint


@pytest.mark.slow
def test_batches_of_many_shapes_compile_one_and_say_so(compilations):
    x, y = data()
    batches = [(x[:rows], y[:rows]) for rows in range(5, 20)]
    (complaint,) = assert_agrees_with_eager(Net(), batches, None, {"batch_size": None})
    assert "Pad all batches" in complaint
    assert (compilations.built, compilations.runs) == (1, 1)


def test_a_fault_in_the_module_shows_as_itself(compilations):
    model = Model(Net(), device="cpu")
    model.compile("adam", "cross_entropy", jit_compile=True)
    model.fit(*data(8), verbose=0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.fit(torch.zeros(8, 5), data(8)[1], verbose=0)


def test_without_a_cpp_compiler_training_is_eager_and_says_why(monkeypatch):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}):
        (complaint,) = assert_agrees_with_eager(Net(nn.Sigmoid()), *data())
    assert "no C++ compiler" in complaint
