import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch._model import _learner
from kerastorch.optimizers.schedules import CosineDecay
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table


def test_rates_and_decays_by_pattern_and_class_equal_groups_made_by_hand():
    module, (x, y) = mlp(3, nn.LayerNorm(8)), table()
    reference = copy.deepcopy(module)
    first, norm, _, head = reference
    groups = [
        {"params": [first.weight], "lr": 0.01, "weight_decay": 0.5},
        {"params": [first.bias], "lr": 0.01, "weight_decay": 0},
        {"params": norm.parameters(), "lr": 0.03, "weight_decay": 0},
        {"params": [head.weight], "lr": 0.1, "weight_decay": 0.5},
        {"params": [head.bias], "lr": 0.1, "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 20, 6)

    model = compiled(
        module,
        "adamw",
        "cross_entropy",
        learning_rate={"0.*": 0.01, nn.LayerNorm: 0.03, "*": 0.1},
        weight_decay={"*": 0.5, "*.bias": 0, (nn.LayerNorm, nn.BatchNorm1d): 0},
    )
    model.fit(x, y, 6, verbose=0, shuffle=False)
    assert model.learning_rate == 0.01
    assert_same_weights(module, reference)


def test_a_class_takes_all_within_it_and_the_rest_keeps_the_optimizers_default():
    module = nn.Sequential(nn.ModuleList([nn.Linear(2, 2)]), nn.Linear(2, 2))
    groups = compiled(module, "adamw", weight_decay={nn.ModuleList: 0}).optimizer.param_groups
    assert [(len(one["params"]), one["weight_decay"]) for one in groups] == [(2, 0), (2, 0.01)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_decay": {nn.Conv2d: 0}}, "matches nothing.*Linear"),
        ({"weight_decay": {"*.gamma": 0}}, "matches nothing"),
        ({"weight_decay": {3: 0}}, "module classes"),
        ({"weight_decay": {"*": -1}}, r"weight_decay\['\*'\]"),
        ({"weight_decay": {nn.Linear: 1, "*.bias": 0}}, "more specific pattern first"),
        ({"optimizer": "rprop", "weight_decay": {"*": 1}}, "no option 'weight_decay'"),
        ({"optimizer": lambda p: torch.optim.Rprop(p), "weight_decay": {"*": 1}}, "does not use"),
    ],
)
def test_a_decay_that_would_do_nothing_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(mlp(), **arguments)


@pytest.mark.cpu_only
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(tmp_path):
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    x, y, reference = torch.arange(12) % 5, torch.arange(12) % 3, copy.deepcopy(module)
    hidden = reference[1].weight
    adamw = torch.optim.AdamW([p for p in reference.parameters() if p is not hidden], 0.02)
    muon = torch.optim.Muon([hidden], 0.02, momentum=0.8)

    def loss(rows):
        return F.cross_entropy(reference(x[rows]), y[rows])

    plain_loop(reference, adamw, loss, 12, 4, 2, after=lambda: (muon.step(), muon.zero_grad()))

    options = {"learning_rate": 0.02, "optimizer_options": {"momentum": 0.8}}
    model = compiled(module, "muon", "cross_entropy", **options)
    model.fit(x, y, 4, verbose=0, shuffle=False)
    model.save(tmp_path / "model.h5")
    for one in (kt.load_model(tmp_path / "model.h5"), copy.deepcopy(model), model):
        one.fit(x, y, 4, verbose=0, shuffle=False)
        assert_same_weights(one.module, reference)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_an_lbfgs_model_trains_as_the_original_does(duplicate):
    x, y = table()
    model = compiled(mlp(), "lbfgs", "cross_entropy", optimizer_options={"max_iter": 2})
    model.fit(x, y, verbose=0)
    twin = duplicate(model)
    for one in (model, twin):
        one.fit(x, y, verbose=0, shuffle=False)
    assert_same_weights(twin.module, model.module)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            {"optimizer": kt.optimizers.RMSprop(CosineDecay(0.05, 9), weight_decay=0.1)},
            {"optimizer": "RMSprop", "learning_rate": 0.05, "weight_decay": 0.1, "alpha": 0.9},
        ),
        ({"learning_rate": 0.3, "scheduler": kt.schedules.Noam(9)}, {"learning_rate": 0.3}),
        ({"learning_rate": {"bias": 0.1, "*": 0.2}}, {"learning_rate": [0.1, 0.2], "eps": 1e-8}),
    ],
)
def test_the_settings_for_a_log_are_those_that_the_user_gave(arguments, expected):
    model = kt.Model(nn.Linear(2, 1))
    model.compile(loss="mse", **arguments)
    settings = _learner(model).compiled().updater.optimizer_settings()["optimizer"]
    assert {key: settings[key] for key in expected} == expected
