import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.support.plain import (
    Echo,
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    plain_loop,
    table,
    weights,
)

FRESH_PROCESS = """
import random, sys, torch
import kerastorch as kt

print(sorted({"sklearn", "h5py", "torchvision", "pandas", "matplotlib"}.intersection(sys.modules)))
model = kt.Model(torch.nn.Linear(1, 1), "cpu")
model.compile("sgd", "bce", ["auc"])
before = random.getstate()
model.fit([[0.0], [1.0]], [0, 1], verbose=0)
print(random.getstate() == before)
"""


@pytest.mark.cpu_only
def test_heavy_packages_load_only_when_needed_and_then_draw_no_random_numbers():
    printed = subprocess.check_output([sys.executable, "-c", FRESH_PROCESS], text=True)
    assert printed.split() == ["[]", "True"]


def test_a_model_holds_the_very_module_and_is_not_one(device):
    module = mlp()
    model = kt.Model(module)
    assert model.module is module
    assert not isinstance(model, nn.Module)
    assert model.device == module[0].weight.device == device


@pytest.mark.parametrize(("given", "message"), [(Echo, r"Model\(Echo\(\)\)"), (len, "nn.Module")])
def test_what_is_no_module_is_refused(given, message):
    with pytest.raises(TypeError, match=message):
        kt.Model(given)


@pytest.mark.parametrize("device", ["cuda:99", 99, "gpu", [], ["cpu", "cuda:99"], None, True])
def test_a_device_that_is_not_there_is_an_error(device):
    with pytest.raises(ValueError, match="device"):
        kt.Model(mlp(), device)


def test_data_parallel_is_unwrapped_with_a_note():
    module = mlp()
    with pytest.warns(UserWarning, match="DataParallel"):
        assert kt.Model(nn.DataParallel(module)).module is module


def test_to_takes_the_optimizers_state_and_the_loss_along(device):
    module, data = mlp(), table()
    stays, moves = (
        compiled(one, "adam", nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])), ["f1"])
        for one in (copy.deepcopy(module), module)
    )
    stays.fit(*data, 6, 3, 0, shuffle=False)
    for place in ("cpu", device, "cpu"):
        moves.to(place).fit(*data, 6, 1, 0, shuffle=False)
    assert_same_weights(module, stays.module)


@pytest.mark.parametrize("call", ["fit", "evaluate", "train_on_batch", "test_on_batch"])
def test_training_or_evaluating_before_compile_names_compile(call):
    with pytest.raises(RuntimeError, match=r"compile\(\)"):
        getattr(kt.Model(mlp()), call)(*table())


def test_a_second_compile_starts_a_fresh_optimizer():
    model = compiled(mlp(), "adam", "cross_entropy", learning_rate=0.5)
    model.fit(*table(), verbose=0)
    assert model.optimizer.state
    model.compile("adam", "cross_entropy")
    assert (dict(model.optimizer.state), model.learning_rate) == ({}, 1e-3)


def test_a_layer_added_after_compile_is_an_error_and_not_left_untrained():
    model = compiled(mlp(), "adam", "cross_entropy")
    model.module[2] = nn.Linear(8, 3)
    with pytest.raises(RuntimeError, match=r"'2.weight'.*compile\(\) again"):
        model.fit(*table(), verbose=0)


def test_evaluate_gives_a_float_a_list_or_a_dict():
    data = ([0.0], [2.0])
    alone = compiled(Echo(), "sgd", "mse").evaluate(*data, verbose=0)
    assert (type(alone), alone) == (float, 4)
    model = compiled(Echo(), "sgd", "mse", ["mae"])
    assert model.evaluate(*data, verbose=0) == model.test_on_batch(*data) == [4, 2]
    assert model.evaluate(*data, verbose=0, return_dict=True) == {"loss": 4, "mae": 2}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_train_on_batch_is_a_plain_step_and_reports_that_batch_alone(accumulation):
    module, (x, y) = mlp(), table(160)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters())
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 160, 80)

    options = {"gradient_accumulation_steps": accumulation}
    model = compiled(module, "adam", "cross_entropy", ["accuracy"], **options)
    for batch in zip(x.split(80 // accumulation), y.split(80 // accumulation), strict=True):
        expected = model.test_on_batch(*batch)
        assert model.train_on_batch(*batch) == pytest.approx(expected)
    assert_same_weights(module, reference)
    torch.testing.assert_close(model.predict_on_batch(x), reference(x).detach().numpy())


def test_get_weights_gives_copies_that_set_weights_puts_back():
    model = compiled(mlp(3, nn.BatchNorm1d(8)), "sgd", "cross_entropy")
    before, arrays = weights(model.module), model.get_weights()
    model.fit(*table(), verbose=0)
    model.set_weights(arrays)
    assert_untouched(model.module, before)


def test_set_weights_changes_nothing_if_any_shape_is_wrong():
    model = kt.Model(nn.Linear(2, 3))
    before = weights(model.module)
    with pytest.raises(ValueError, match="'bias'"):
        model.set_weights([np.zeros((3, 2)), np.zeros(1)])
    with pytest.raises(ValueError, match="1 arrays"):
        model.set_weights([np.zeros((3, 2))])
    assert_untouched(model.module, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_fitted_model_trains_by_itself_as_the_original_would(clone):
    model, data = compiled(mlp(), "adam", "cross_entropy", ["auc"]), table()
    model.fit(*data, verbose=0)
    before, twin = weights(model.module), clone(model)
    twin.fit(*data, 6, verbose=0, shuffle=False)
    assert_untouched(model.module, before)
    model.fit(*data, 6, verbose=0, shuffle=False)
    assert_untouched(model.module, twin.module)


def pretrained():
    module = nn.Sequential()
    module.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    module.head = mlp(3, nn.Dropout())
    return module


@pytest.mark.parametrize("pattern", ["backbone", "backbone.*", "back*"])
@pytest.mark.parametrize("before_compile", [True, False])
def test_a_frozen_backbone_keeps_its_weights_and_statistics(pattern, before_compile):
    module, (x, y) = pretrained(), table()
    reference = copy.deepcopy(module)
    backbone, head = reference.backbone.eval().requires_grad_(False), reference.head
    optimizer = torch.optim.AdamW(head.parameters(), lr=0.1)
    torch.manual_seed(1)
    plain_loop(head, optimizer, lambda r: F.cross_entropy(head(backbone(x[r])), y[r]), 20, 10, 2)

    model = kt.Model(module)
    if before_compile:
        model.freeze(pattern)
    model.compile("adamw", "cross_entropy", learning_rate=0.1)
    model.freeze(pattern)
    torch.manual_seed(1)
    model.fit(x, y, 10, 2, 0, shuffle=False, validation_data=(x, y))
    assert_untouched(module.backbone, backbone)
    assert_same_weights(module.head, head)
    assert module.backbone[1].training


def changed(module, before):
    return {name for name, value in module.state_dict().items() if not value.equal(before[name])}


def test_unfreeze_needs_no_new_compile_and_works_in_the_middle_of_a_fit():
    model, seen = kt.Model(pretrained()), []
    model.freeze()
    model.unfreeze("head")
    model.compile("adam", "cross_entropy")
    before = weights(model.module.backbone)

    def thaw(epoch, logs):
        seen.append(changed(model.module.backbone, before))
        model.unfreeze("backbone.1")

    model.fit(*table(), epochs=2, verbose=0, callbacks=[LambdaCallback(on_epoch_end=thaw)])
    assert seen == [set(), {name for name in before if name.startswith("1.")}]


def test_freezing_after_some_training_stops_momentum_too():
    model = compiled(mlp(), "adam", "cross_entropy")
    model.train_on_batch(*table())
    before = weights(model.module)
    model.freeze("*.bias")
    model.fit(*table(), 5, verbose=0)
    assert changed(model.module, before) == {"0.weight", "2.weight"}


def test_a_pattern_that_matches_nothing_is_an_error_and_freezes_nothing():
    model = kt.Model(pretrained())
    with pytest.raises(ValueError, match="Did you mean 'backbone'"):
        model.freeze("head", "bakbone")
    assert all(parameter.requires_grad for parameter in model.module.parameters())


def test_a_module_that_is_all_frozen_names_unfreeze():
    model = compiled(mlp(), "adam", "cross_entropy")
    model.freeze()
    with pytest.raises(ValueError, match="unfreeze"):
        model.fit(*table(), verbose=0)


class Shifted(nn.Module):
    """Has a parameter, and dropout, of its own."""

    def __init__(self):
        super().__init__()
        self.shift, self.body, self.head = nn.Parameter(torch.ones(4)), mlp(4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(F.dropout(self.body(x + self.shift), 0.5, self.training))


@pytest.mark.parametrize(("frozen", "thawed"), [([], "head"), (["shift"], "body")])
def test_a_module_with_something_to_train_inside_it_keeps_its_own_dropout(frozen, thawed):
    model, (x, y) = compiled(Shifted(), "sgd", "cross_entropy", learning_rate=0.1), table()
    model.freeze(*frozen)
    model.unfreeze(thawed)
    reference = copy.deepcopy(model.module)
    torch.manual_seed(1)
    model.fit(x, y, shuffle=False, verbose=0)
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    x, y = x.to(model.device), y.to(model.device)
    plain_loop(reference, optimizer, lambda rows: F.cross_entropy(reference(x), y), 20, 32)
    assert_same_weights(model.module, reference)


def test_unfreezing_what_the_users_optimizer_lacks_is_an_error_until_it_is_added():
    module = Shifted()
    module.body.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], 0.1)
    model = compiled(module, optimizer, "cross_entropy")
    model.unfreeze("body")
    with pytest.raises(RuntimeError, match="'body.0.weight' has been unfrozen.*compile"):
        model.fit(*table(), verbose=0)
    optimizer.add_param_group({"params": list(module.body.parameters())})
    before = module.body[0].weight.clone()
    model.fit(*table(), verbose=0)
    assert not torch.equal(module.body[0].weight, before)
