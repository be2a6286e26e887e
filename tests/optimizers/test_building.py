import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LearningRateScheduler
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table

NAMES = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and torch.optim.Optimizer in value.__mro__[1:]
]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "LBFGS"])
def test_a_name_is_torchs_class_with_torchs_defaults(name):
    module, (x, y) = mlp(), table(10)
    if name == "SparseAdam":
        module, x = nn.Embedding(5, 3, sparse=True), torch.arange(10) % 5
    elif name == "Muon":  # It takes matrices only.
        module = nn.Linear(4, 3, bias=False)
    reference = copy.deepcopy(module)
    optimizer = getattr(torch.optim, name)(reference.parameters())
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 10, 4, 2)

    model = compiled(module, name.lower(), "cross_entropy")
    model.fit(x, y, 4, 2, 0, shuffle=False)
    assert type(model.optimizer) is type(optimizer)
    assert_same_weights(module, reference, rtol=1e-5, atol=1e-6)


@pytest.mark.float64
def test_lbfgs_gives_the_weights_of_a_plain_closure_and_logs_the_first_loss():
    module, (x, y) = mlp().double(), table()
    reference = copy.deepcopy(module)
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS(reference.parameters(), **options)

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(reference(x.double()), y)
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(2)]
    model = compiled(module, "lbfgs", "cross_entropy", ["accuracy"], optimizer_options=options)
    assert model.fit(x, y, epochs=2, verbose=0).history["loss"] == pytest.approx(losses)
    assert_same_weights(module, reference)


@pytest.mark.parametrize("form", ["class", "factory", "instance"])
def test_an_optimizer_may_be_a_class_a_factory_or_an_instance(form):
    module, (x, y) = mlp(), table()
    named = compiled(copy.deepcopy(module), "AdamW", "cross_entropy", learning_rate=0.1)
    if form == "class":
        model = compiled(module, torch.optim.AdamW, "cross_entropy", learning_rate=0.1)
    elif form == "factory":
        model = compiled(module, lambda params: torch.optim.AdamW(params, 0.1), "cross_entropy")
    else:
        optimizer = torch.optim.AdamW(module.parameters(), 0.1)
        model = compiled(module, optimizer, "cross_entropy")
        assert model.optimizer is optimizer
    for each in (named, model):
        each.fit(x, y, 6, verbose=0, shuffle=False)
    assert_same_weights(module, named.module)


def test_an_optimizer_of_part_of_the_module_trains_that_part_as_a_plain_loop_does():
    module, (x, y) = mlp(), table()
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference[2].parameters(), 0.1)
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 20, 6)
    model = compiled(module, torch.optim.SGD(module[2].parameters(), 0.1), "cross_entropy")
    model.fit(x, y, 6, verbose=0, shuffle=False)
    assert_same_weights(module, reference)


def test_optimizers_that_we_build_are_fused_where_torch_can():
    assert compiled(mlp(), "adam").optimizer.defaults["fused"]


def rates_of(model):
    groups = model.optimizer.param_groups
    by_id = {id(p): group["lr"] for group in groups for p in group["params"]}
    return [by_id[id(layer.weight)] for layer in model.module[::2]]


@pytest.mark.parametrize("rates", [{"0.*": 1e-5, "*": 1e-3}, {"*": 1e-3, "0": 1e-5}, {"0": 1e-5}])
def test_patterns_make_parameter_groups(rates):
    assert rates_of(compiled(mlp(), "adam", learning_rate=rates)) == [1e-5, 1e-3]


def test_setting_the_rate_keeps_the_groups_in_proportion_also_through_0():
    model = compiled(mlp(), "sgd", learning_rate={"0.*": 0.1, "*": 1.0})
    model.learning_rate = 0
    assert rates_of(model) == [0, 0]
    model.learning_rate = 0.02
    assert (model.learning_rate, rates_of(model)) == (0.02, pytest.approx([0.02, 0.2]))


@pytest.mark.parametrize(
    "scheduler",
    [kt.schedules.WarmupLinear(), lambda one: torch.optim.lr_scheduler.PolynomialLR(one, 1)],
)
def test_groups_keep_their_proportions_after_a_schedule_has_brought_them_to_0(scheduler):
    rates = {"0.*": 0.001, "*": 0.1}
    model = compiled(mlp(), "sgd", "cross_entropy", learning_rate=rates, scheduler=scheduler)
    model.fit(*table(), verbose=0)
    assert rates_of(model) == [0, 0]
    model.learning_rate = 0.002
    assert rates_of(model) == pytest.approx([0.002, 0.2])


def test_a_group_held_at_a_rate_of_0_does_not_drag_the_others_there():
    model = compiled(mlp(), "sgd", "cross_entropy", learning_rate={"0.*": 0, "*": 0.1})
    halve = LearningRateScheduler(lambda epoch, rate: rate / 2)
    history = model.fit(*table(), epochs=2, verbose=0, callbacks=[halve])
    assert history.history["learning_rate"] == pytest.approx([0.05, 0.025])
    assert rates_of(model) == pytest.approx([0, 0.025])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "rmsporp"}, "Did you mean 'rmsprop'"),
        ({"optimizer": 3}, "must be a name"),
        ({"optimizer": lambda params: None}, "not an optimizer"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "none of the module's parameters"),
        ({"optimizer": torch.optim.SGD(mlp().parameters()), "learning_rate": 1}, "already built"),
        ({"optimizer_options": {"beta": 0.9}}, "Did you mean 'betas'"),
        ({"optimizer_options": {"lr": 1}, "learning_rate": 1}, "Keep one"),
        ({"optimizer": "rprop", "weight_decay": 0.1}, "no option 'weight_decay'"),
        ({"optimizer": "lbfgs", "global_clipnorm": 1}, "LBFGS"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"learning_rate": "1e-3"}, "learning_rate"),
        ({"learning_rate": {"backbone.*": 1}}, "matches nothing"),
        ({"learning_rate": {"0.*": 1, "0.bias": 2}}, "more specific pattern first"),
        ({"learning_rate": kt.schedules.Noam()}, "scheduler="),
        ({"gradient_accumulation_steps": 0}, "gradient_accumulation_steps"),
        ({"global_clipnorm": 0}, "global_clipnorm"),
        ({"precision": "float8"}, "precision"),
        ({"loss": nn.MSELoss}, r"MSELoss\(\)"),
        ({"loss": "mse", "loss_weights": {"a": 1}}, "loss_weights"),
    ],
)
def test_compile_checks_its_arguments_at_once_and_keeps_the_old_optimizer(arguments, message):
    model = compiled(mlp(), "adam", "mse")
    optimizer = model.optimizer
    with pytest.raises((TypeError, ValueError), match=message):
        model.compile(**arguments)
    assert model.optimizer is optimizer


def test_adagrad_asks_for_lazy_layers_to_be_built_first():
    model = kt.Model(nn.LazyLinear(3))
    with pytest.raises(ValueError, match=r"predict\(\)"):
        model.compile("adagrad", "cross_entropy")
    model.predict(torch.ones(1, 4), verbose=0)
    model.compile("adagrad", "cross_entropy")
    first, second = model.fit(*table(), epochs=2, verbose=0).history["loss"]
    assert second < first
