"""`fit` gives the weights of a careful hand-written loop."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

from kerastorch.schedules import WarmupLinear
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
    "Adam": {},
    "AdamW": {"weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5},
}


def one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9)


@pytest.mark.float64
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("schedule", [None, "ours", "one cycle"])
@pytest.mark.parametrize("clip", [None, "global_clipnorm", "clipvalue"])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_fit_gives_the_weights_of_a_plain_loop(name, schedule, clip, accumulation):
    module, (x, y) = mlp().double(), table(16)
    x, reference = x.double(), copy.deepcopy(module)
    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **OPTIMIZERS[name])
    scheduler = one_cycle(optimizer) if schedule == "one cycle" else None
    if schedule == "ours":
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda n: min((n + 1) / 2, (9 - n) / 7))
    cut = nn.utils.clip_grad_value_ if clip == "clipvalue" else nn.utils.clip_grad_norm_
    plain_loop(
        reference,
        optimizer,
        lambda rows: F.cross_entropy(reference(x[rows]), y[rows]),
        rows=16,
        batch_size=6,
        epochs=3,
        clip=clip and (lambda: cut(reference.parameters(), 0.1)),
        after=scheduler and scheduler.step,
    )

    model = compiled(
        module,
        name,
        "cross_entropy",
        learning_rate=0.05,
        optimizer_options=OPTIMIZERS[name],
        scheduler={"ours": WarmupLinear(2), "one cycle": one_cycle}.get(schedule),
        gradient_accumulation_steps=accumulation,
        **({clip: 0.1} if clip else {}),
    )
    model.fit(x, y, 6 // accumulation, 3, 0, shuffle=False)
    assert_same_weights(module, reference)


class Tagger(nn.Module):
    """A tag for each token, and a number for each sequence."""

    def __init__(self):
        super().__init__()
        self.embedding, self.tag, self.value = nn.Embedding(9, 6), nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, ids):
        hidden = self.embedding(ids)
        return {"tag": self.tag(hidden), "value": self.value(hidden.mean(1))}


@pytest.mark.float64
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("streamed", [False, True])
def test_several_outputs_with_padding_give_the_weights_of_a_plain_loop(
    name, accumulation, streamed
):
    module, ids = Tagger().double(), torch.randint(9, (16, 5))
    tags, values = torch.randint(3, (16, 5)), torch.randn(16, 1).double()
    tags[torch.arange(5) >= torch.randint(1, 6, (16, 1))] = -100
    tags[6:8] = -100
    reference = copy.deepcopy(module)

    def loss(rows):
        output = reference(ids[rows])
        tagging = F.cross_entropy(output["tag"].transpose(1, 2), tags[rows])
        return 2 * tagging + 0.5 * F.mse_loss(output["value"], values[rows])

    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.05, **OPTIMIZERS[name])
    plain_loop(
        reference,
        optimizer,
        loss,
        rows=16,
        batch_size=6,
        epochs=2,
        clip=lambda: nn.utils.clip_grad_norm_(reference.parameters(), 1),
    )

    model = compiled(
        module,
        name,
        {"tag": "cross_entropy", "value": "mse"},
        loss_weights={"tag": 2, "value": 0.5},
        learning_rate=0.05,
        optimizer_options=OPTIMIZERS[name],
        gradient_accumulation_steps=accumulation,
        global_clipnorm=1,
    )
    size = 6 // accumulation
    if streamed:
        parts = zip(ids.split(size), tags.split(size), values.split(size), strict=True)
        model.fit([(a, {"tag": b, "value": c}) for a, b, c in parts], epochs=2, verbose=0)
    else:
        model.fit(ids, {"tag": tags, "value": values}, size, 2, 0, shuffle=False)
    assert_same_weights(module, reference)


@pytest.mark.parametrize("rows", [9, 10, 11])
def test_accumulation_matches_the_large_batch_and_carries_nothing_over(rows):
    module, (x, y) = mlp(), table(rows)
    large = compiled(copy.deepcopy(module), "adam", "cross_entropy")
    large.fit(x, y, 8, 2, 0, shuffle=False)
    model = compiled(module, "adam", "cross_entropy", gradient_accumulation_steps=4)
    model.fit(x, y, 2, 2, 0, shuffle=False)

    assert_same_weights(module, large.module)
    assert model.optimizer.state[module[0].weight]["step"] == 4


def test_dropout_and_batch_norm_behave_as_in_a_plain_loop():
    module, (x, y) = mlp(3, nn.BatchNorm1d(8), nn.Dropout()), table()
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    torch.manual_seed(1)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 20, 6, 2)

    model = compiled(module, "sgd", "cross_entropy", ["accuracy"], learning_rate=0.1)
    torch.manual_seed(1)
    model.fit(x, y, 6, 2, 0, shuffle=False, validation_data=(x, y))
    assert_same_weights(module, reference)


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.rare, self.calls = nn.Linear(4, 4), nn.Linear(4, 4), 0
        self.hidden.register_forward_hook(lambda _, __, output: output * 0.9)
        self.hidden.weight.register_hook(lambda gradient: gradient * 2)

    def forward(self, x):
        self.calls += 1
        for _ in range(random.randint(1, 3)):
            x = self.hidden(x).tanh()
        return (self.rare(x) if x[0, 0] > 0 else x) + math.sin(self.calls)


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_forward_with_python_state_branches_and_hooks_behaves_as_in_a_plain_loop(name):
    module, reference, (x, y) = Dynamic(), Dynamic(), table()
    reference.load_state_dict(module.state_dict())
    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.1, **OPTIMIZERS[name])
    random.seed(1)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 20, 3, 2)

    options = {"learning_rate": 0.1, "optimizer_options": OPTIMIZERS[name]}
    random.seed(1)
    compiled(module, name, "cross_entropy", **options).fit(x, y, 3, 2, 0, shuffle=False)
    assert_same_weights(module, reference)
    assert module.calls == reference.calls


def test_a_conv_net_that_flattens_with_view_behaves_as_in_a_plain_loop():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
            self.last = nn.Linear(320, 3)

        def forward(self, x):
            x = F.max_pool2d(self.second(F.max_pool2d(self.first(x), 2).relu()), 2)
            return self.last(x.view(-1, 320))

    module, x, y = Net(), torch.randn(6, 1, 28, 28), torch.arange(6) % 3
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 6, 4)

    model = compiled(module, "sgd", "cross_entropy", learning_rate=0.1)
    model.fit(x, y, 4, verbose=0, shuffle=False)
    assert_same_weights(module, reference)
    found, expected = model.predict(x, verbose=0), reference(x).detach().numpy()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_layout_that_changes_between_fits_gives_the_weights_of_the_unfused_optimizer():
    module, x, y = nn.Conv2d(3, 4, 3), torch.randn(4, 3, 5, 5), torch.randn(4, 4, 3, 3)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters(), lr=0.01)
    plain_loop(reference, optimizer, lambda r: F.mse_loss(reference(x[r]), y[r]), 4, 2, 2)

    model = compiled(module, "adam", "mse", learning_rate=0.01)
    model.fit(x, y, 2, verbose=0, shuffle=False)
    module.to(memory_format=torch.channels_last)
    model.fit(x, y, 2, verbose=0, shuffle=False)
    assert_same_weights(module, reference)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_lazy_modules_train_as_if_they_had_been_built_in_full(name, device):
    x, y = table()
    module = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    model = compiled(module, name, "cross_entropy", learning_rate=0.1)
    torch.manual_seed(1)
    model.fit(x, y, 6, verbose=0, shuffle=False)

    torch.manual_seed(1)
    with device:  # Lazy weights are drawn from the device's own random numbers.
        reference = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    x, y = x.to(device), y.to(device)
    optimizer = getattr(torch.optim, name)(reference.parameters(), lr=0.1)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 20, 6)
    # The bias before a BatchNorm has a gradient of pure rounding noise, so it is left out.
    assert_same_weights(module[2], reference[2], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(module[0].weight, reference[0].weight, atol=1e-4, rtol=1e-4)


def test_gradients_left_from_before_do_not_enter_the_first_update():
    module, (x, y) = mlp(), table()
    clean = compiled(copy.deepcopy(module), "sgd", "cross_entropy")
    module(x).sum().backward()
    for model in (clean, compiled(module, "sgd", "cross_entropy")):
        model.fit(x, y, verbose=0, shuffle=False)
    assert_same_weights(module, clean.module)
