"""What training does after a callback has changed the module's modes or its layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

from kerastorch.callbacks import EarlyStopping, LambdaCallback, WeightAveraging
from tests.support.plain import (
    assert_same_weights,
    assert_untouched,
    compiled,
    mlp,
    output_of,
    plain_loop,
    table,
    weights,
)

HOOKS = ["on_train_begin", "on_epoch_begin", "on_train_batch_end", "on_test_end", "on_epoch_end"]


def normed_model():
    net = mlp(3, nn.BatchNorm1d(8), nn.Dropout(0.5))
    return compiled(net, "sgd", "cross_entropy", learning_rate=0.1)


def fit(model, x, y, *callbacks, **options):
    torch.manual_seed(1)
    return model.fit(x, y, 5, 3, 0, list(callbacks), shuffle=False, **options)


def at(hook, action):
    return LambdaCallback(**{hook: lambda *_: action()})


def in_epoch(number, action, hook="on_epoch_begin"):
    return LambdaCallback(**{hook: lambda epoch, logs: epoch == number and action()})


def train_plainly(module, x, y, epochs=3, resting=()):
    """Train in training mode, but for the layers whose indices are in `resting`."""
    x, y = (part.to(next(module.parameters()).device) for part in (x, y))

    def loss(rows):
        for index in resting:
            module[index].eval()
        return F.cross_entropy(module(x[rows]), y[rows])

    torch.manual_seed(1)
    plain_loop(module, torch.optim.SGD(module.parameters(), 0.1), loss, len(x), 5, epochs)
    return module


@pytest.mark.parametrize("hook", HOOKS)
def test_training_goes_on_in_training_mode_after_a_callback_calls_eval(hook):
    model, (x, y) = normed_model(), table()
    reference = train_plainly(copy.deepcopy(model.module), x, y)
    fit(model, x, y, at(hook, model.module.eval), validation_data=(x, y))
    assert_same_weights(model.module, reference)


@pytest.mark.parametrize("validates", [False, True])
def test_a_single_layer_that_a_callback_puts_in_eval_mode_stays_so(validates):
    model, (x, y) = normed_model(), table()
    reference = train_plainly(copy.deepcopy(model.module), x, y, resting=[1])
    rest = in_epoch(0, model.module[1].eval)
    sample = at("on_train_batch_end", lambda: model.predict(x, verbose=0))
    fit(model, x, y, rest, sample, validation_data=(x, y) if validates else None)
    assert_same_weights(model.module, reference)


def test_validation_goes_on_in_eval_mode_after_a_callback_calls_train():
    model, (x, y) = normed_model(), table()
    before = weights(model.module)
    expected = F.cross_entropy(output_of(copy.deepcopy(model.module).eval(), x), y).item()
    loss = model.evaluate(x, y, 5, 0, callbacks=[at("on_test_batch_end", model.module.train)])
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_untouched(model.module, before)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    "switch",
    [lambda module: module.eval().train(), nn.Module.train, nn.Module.eval],
    ids=["eval then train", "train", "eval"],
)
def test_a_frozen_batch_norm_stays_frozen_whatever_mode_a_callback_sets(hook, switch):
    model, (x, y) = normed_model(), table()
    model.freeze("1")
    reference = train_plainly(copy.deepcopy(model.module), x, y, resting=[1])
    fit(model, x, y, at(hook, lambda: switch(model.module)), validation_data=(x, y))
    assert model.module[1].num_batches_tracked == 0
    assert_same_weights(model.module, reference)


CHANGES = {
    "unfreeze": lambda model: model.unfreeze("0"),
    "requires_grad": lambda model: model.module[0].requires_grad_(),
    "replace": lambda model: setattr(model.module, "2", nn.Linear(8, 3)),
    "append": lambda model: model.module.append(nn.Linear(3, 3)),
    "new parameter": lambda model: setattr(model.module[2], "bias", nn.Parameter(torch.ones(3))),
}


def model_whose_optimizer_lacks_a_layer():
    net = mlp()
    net[0].requires_grad_(False)
    return compiled(net, torch.optim.SGD(net[2].parameters(), 0.1), "cross_entropy")


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_end", "on_epoch_end"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_no_optimizer_holds_gets_the_same_error_in_a_fit_as_between_fits(change, hook):
    model, (x, y) = model_whose_optimizer_lacks_a_layer(), table()
    change(model)
    with pytest.raises(RuntimeError, match="compile") as between:
        fit(model, x, y)

    model = model_whose_optimizer_lacks_a_layer()
    with pytest.raises(RuntimeError) as during:
        fit(model, x, y, in_epoch(1, lambda: change(model), hook))
    assert str(during.value) == str(between.value)


def test_a_callback_may_unfreeze_a_layer_that_the_optimizer_holds():
    model, (x, y) = compiled(mlp(), "sgd", "cross_entropy", learning_rate=0.1), table()
    model.freeze("0")
    reference = train_plainly(copy.deepcopy(model.module), x, y, epochs=1)
    train_plainly(reference.requires_grad_(), x, y, epochs=2)
    fit(model, x, y, in_epoch(1, model.unfreeze))
    assert_same_weights(model.module, reference)


def prune_first_layer(module):
    mask = torch.arange(32, device=module[0].weight.device).reshape(8, 4) % 3 > 0
    prune.custom_from_mask(module[0], "weight", mask)


def test_pruning_after_the_best_epoch_restores_all_of_it_or_nothing():
    model, (x, y) = compiled(mlp(), "sgd", "cross_entropy", learning_rate=0.1), table()
    best, by_epoch = train_plainly(copy.deepcopy(model.module), x, y, epochs=1), []
    keep = at("on_epoch_end", lambda: by_epoch.append(weights(model.module)))
    # No later epoch improves by this much, so the first is the best.
    stopping = EarlyStopping("loss", min_delta=9, patience=9, restore_best_weights=True)
    refusal = None
    try:
        fit(model, x, y, in_epoch(1, lambda: prune_first_layer(model.module)), keep, stopping)
    except (RuntimeError, ValueError) as error:
        refusal = str(error)

    if refusal is None:
        torch.testing.assert_close(model.predict(x, verbose=0), output_of(best, x).numpy())
    else:
        assert_untouched(model.module, by_epoch[-1])
        assert "restore_best_weights" in refusal
        assert "Missing key(s)" not in refusal


def test_pruning_under_weight_averaging_is_followed_or_clearly_refused():
    model, (x, y) = compiled(mlp(), "sgd", "cross_entropy", learning_rate=0.1), table()
    reference, last_layers = copy.deepcopy(model.module), []
    for epoch in range(3):
        if epoch == 1:
            prune_first_layer(reference)
        last_layers.append(train_plainly(reference, x, y, epochs=1)[2].weight.detach().clone())
    pruning, refusal = in_epoch(1, lambda: prune_first_layer(model.module)), None
    try:
        fit(model, x, y, WeightAveraging("swa"), pruning)
    except (RuntimeError, ValueError) as error:
        refusal = str(error)

    if refusal is None:
        torch.testing.assert_close(model.module[2].weight, torch.stack(last_layers).mean(0))
        torch.testing.assert_close(model.module[0].weight_mask, reference[0].weight_mask)
    else:
        assert "WeightAveraging" in refusal
        assert "0.weight" in refusal
