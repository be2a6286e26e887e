"""The whole step compiles, once, and computes what the eager one does."""

import copy
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.utils.data import DataLoader, TensorDataset

from kerastorch import Model, schedules
from kerastorch.callbacks import LambdaCallback
from tests.fast.compiled.compiling import (
    Net,
    assert_agrees_with_eager,
    data,
    plain_loop,
)

pytestmark = pytest.mark.cpu_only


def compiled(module, *arguments, **settings):
    model = Model(module, device="cpu")
    model.compile(*(arguments or ("adam", "cross_entropy")), **settings, jit_compile=True)
    return model


@pytest.mark.parametrize(
    "make",
    [
        partial(SGD, weight_decay=0.1, maximize=True),
        partial(SGD, momentum=0.9, dampening=0.3),
        partial(SGD, momentum=0.9, nesterov=True),
        partial(Adam, weight_decay=0.1, amsgrad=True, betas=(0.0, 0.5)),
        partial(AdamW, weight_decay=0.3, eps=1e-3),
        partial(RMSprop, weight_decay=0.1),
        partial(RMSprop, momentum=0.5, centered=True, alpha=0.9),
    ],
    ids=lambda make: f"{make.func.__name__}-{'-'.join(make.keywords)}",
)
def test_weights_state_and_losses_are_those_of_a_plain_loop(compilations, make):
    def build(module):
        rest = [module.first.bias, *module.last.parameters(), module.unused]
        return make([{"params": [module.first.weight], "lr": 0.03}, {"params": rest}], lr=0.01)

    x, y = data(35)
    module = Net()
    module.unused = nn.Parameter(torch.ones(2))
    reference = copy.deepcopy(module)
    optimizer = build(reference)
    losses = plain_loop(reference, optimizer, x, y)

    model = compiled(module, build(module), "cross_entropy")
    history = model.fit(x, y, 8, 2, verbose=0, shuffle=False)

    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    states = (one.state_dict()["state"] for one in (model.optimizer, optimizer))
    torch.testing.assert_close(*states)
    assert history.history["loss"] == pytest.approx(losses)
    # Every batch but the very first, and the short one that ends each epoch.
    assert (compilations.built, compilations.runs) == (1, 7)


def test_a_schedule_and_a_grid_of_hyperparameters_compile_once(compilations):
    one_cycle = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)
    for rate, scheduler in [(0.01, one_cycle), (0.1, schedules.WarmupCosine())]:
        settings = {"weight_decay": rate, "global_clipnorm": 5 * rate, "clipvalue": rate * 2}
        complaints = assert_agrees_with_eager(
            Net(), *data(48), learning_rate=rate, scheduler=scheduler, **settings
        )
        assert complaints == []
    assert (compilations.built, compilations.runs) == (1, 22)


class TwoHeads(Net):
    def forward(self, left, right):
        hidden = self.first(left * right)
        return {"label": self.last(hidden), "amount": hidden[:, :1]}


class OwnLoss(Net):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels)}


class PenalisedInPlace(Model):
    def compute_loss(self, x, y, y_pred, sample_weight):
        loss = super().compute_loss(x, y, y_pred, sample_weight)
        loss += self.module.last.weight.square().sum()
        return loss


class Penalised(Model):
    def compute_loss(self, x, y, y_pred, sample_weight):
        penalty = self.module.last.weight.square().sum()
        return super().compute_loss(x, y, y_pred, sample_weight) + penalty

    def compute_metrics(self, x, y, y_pred, sample_weight):
        return {**super().compute_metrics(x, y, y_pred, sample_weight), "top": y_pred.max()}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def doubling_hook():
    module = Net()
    module.first.register_forward_hook(lambda _, inputs, output: 2 * output)
    return module


SCOPE = type("Scope", (), {})()
SCOPE.inside = False


def scoped(x):
    SCOPE.inside = True
    x = x.sin() if SCOPE.inside else x
    SCOPE.inside = False
    return x


def tied():
    module = Net(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)))
    module.middle[2].weight = module.middle[0].weight
    return module


X, Y = data(40)
CASES = {
    "summed metrics": lambda: (
        Net(),
        X,
        Y,
        {"metrics": ["accuracy", "top2", "f1", "sparse_categorical_accuracy"]},
    ),
    "other metrics": lambda: (Net(), X, Y, {"metrics": ["accuracy", "auc", F.cross_entropy]}),
    "weights": lambda: (
        Net(),
        X,
        Y,
        {
            "fit": {"class_weight": {0: 3}, "sample_weight": X[:, 0].abs()},
            "weighted_metrics": ["accuracy"],
        },
    ),
    "padding": lambda: (Net(), X, Y.where(X[:, 0] > 0, -100), {"metrics": ["accuracy"]}),
    "loss object": lambda: (Net(), X, Y, {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}),
    "loss function": lambda: (Net(), X, X[:, :3], {"loss": lambda p, t: (p - t).abs().sum(1)}),
    "binary": lambda: (Net(), X, X[:, :3] > 0, {"loss": "bce", "metrics": ["precision"]}),
    "several inputs and outputs": lambda: (
        TwoHeads(),
        {"left": X, "right": X + 1},
        {"label": Y, "amount": X[:, 0]},
        {
            "loss": {"label": "cross_entropy", "amount": "mse"},
            "loss_weights": {"amount": 0.3},
            "metrics": {"amount": ["r2", "mae"]},
        },
    ),
    "the module's own loss": lambda: (OwnLoss(), X, Y, {"loss": None, "metrics": ["accuracy"]}),
    "compute_loss": lambda: (Net(), X, Y, {"kind": Penalised, "metrics": ["accuracy"]}),
    "compute_loss in place": lambda: (Net(), X, Y, {"kind": PenalisedInPlace}),
    "loader": lambda: (Net(), DataLoader(TensorDataset(X, Y), 8, shuffle=True), None, {}),
    "batch norm": lambda: (Net(nn.BatchNorm1d(6)), X, Y, {"optimizer": "sgd"}),
    "custom function": lambda: (Net(lambda x: Reversed.apply(x)), X, Y, {}),
    "pure hook": lambda: (doubling_hook(), X, Y, {}),
    "state that is put back": lambda: (Net(scoped), X, Y, {}),
    "tied weights": lambda: (tied(), X, Y, {}),
    "float64": lambda: (Net().double(), X, Y, {"tolerance": 1e-12}),
    "bfloat16": lambda: (Net(), X, Y, {"precision": "mixed_bfloat16"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_whole_step_compiles_and_agrees_with_the_eager_one(compilations, case):
    module, x, y, settings = CASES[case]()
    assert assert_agrees_with_eager(module, x, y, **settings) == []
    assert (compilations.built, compilations.runs) == (1, 9)


def test_a_penalty_added_in_place_to_a_weighted_loss_agrees_with_the_eager_step(compilations):
    complaints = assert_agrees_with_eager(Net(), X, Y, kind=PenalisedInPlace, loss_weights=[2])
    assert len(complaints) + compilations.built == 1


def test_two_graphs_that_differ_only_in_a_constant_are_kept_apart(compilations):
    for value in (1.0, 2.0):
        module = Net(lambda x, value=value: x * torch.tensor([value, 1, 1, 1, 1, 1]))
        assert assert_agrees_with_eager(module, *data()) == []
    assert compilations.built == 2


def test_later_fits_and_train_on_batch_reuse_the_step(compilations):
    x, y = data()
    module = Net()
    reference = copy.deepcopy(module)
    plain_loop(reference, Adam(reference.parameters()), x, y, epochs=3)
    model = compiled(module)
    for _ in range(2):
        model.fit(x, y, 8, verbose=0, shuffle=False)
    for inputs, labels in zip(x.split(8), y.split(8), strict=True):
        model.train_on_batch(inputs, labels)
    torch.testing.assert_close(module.state_dict(), reference.state_dict())
    assert (compilations.built, compilations.runs) == (1, 11)

    for call in (partial(model.fit, batch_size=8, verbose=0), model.train_on_batch):
        with pytest.raises(ValueError, match="label -1"):
            call(x[:8], torch.full([8], -1))
    assert compilations.runs == 11


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_epoch_end"])
def test_callbacks_see_the_latest_gradients(compilations, hook):
    x, y = data()
    module, seen = Net(), {False: [], True: []}
    for jit_compile, gradients in seen.items():
        model = Model(copy.deepcopy(module), device="cpu")
        model.compile("adam", "cross_entropy", clipvalue=0.05, jit_compile=jit_compile)

        def note(*_, model=model, gradients=gradients):
            gradients.append([parameter.grad for parameter in model.module.parameters()])

        model.fit(x, y, 8, 2, 0, [LambdaCallback(**{hook: note})], shuffle=False)
    torch.testing.assert_close(seen[True], seen[False], check_stride=True)
    assert compilations.runs == 7


def test_the_progress_output_says_once_that_it_is_compiling(compilations, capsys):
    model = compiled(Net())
    model.fit(*data(), 8, epochs=2)
    model.fit(*data(), 8)
    assert capsys.readouterr().out.count("Compiling") == 1


def test_a_compiled_model_can_be_copied_and_is_freed(compilations):
    model = compiled(Net())
    model.fit(*data(), 8, verbose=0)
    before = copy.deepcopy(model.module.state_dict())
    other = pickle.loads(pickle.dumps(model))
    other.fit(*data(), 8, verbose=0)
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(other.module.last.bias, before["last.bias"])
    assert (compilations.built, compilations.runs) == (1, 7)

    weight = weakref.ref(model.module.last.weight)
    del model
    gc.collect()
    assert weight() is None
