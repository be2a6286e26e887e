import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kerastorch import Model
from kerastorch._assembly.calls import Assembly
from kerastorch._devices.device import capabilities


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def batch(rows=8):
    return torch.randn(rows, 4), torch.arange(rows) % 3


def warmed_up(module, **options):
    model = Model(module)
    model.compile("adam", "cross_entropy", **options)
    for _ in range(4):
        model.train_on_batch(*batch())
    return model


def freeze(model, plain):
    model.freeze("0", "1")
    plain.module[:2].requires_grad_(False).eval()


def set_flag(model, plain):
    model.module[1].trainable = False
    plain.module[1].requires_grad_(False).eval()


def set_rate(model, plain):
    model.learning_rate = plain.optimizer.param_groups[0]["lr"] = 0.3


def compile_again(model, plain):
    model.compile("sgd", "cross_entropy", ["accuracy"], learning_rate=0.2)
    plain.optimizer = torch.optim.SGD(plain.module.parameters(), 0.2)


def widen(model, plain):
    model.module.double()
    plain.module.double()
    plain.optimizer.load_state_dict(plain.optimizer.state_dict())


def set_weights(model, plain):
    plain.module.load_state_dict(network().state_dict())
    model.module.load_state_dict(network().state_dict())


def override_loss(model, plain):
    model.compute_loss = lambda x, y, y_pred, weight, training: 2 * F.cross_entropy(y_pred, y)
    plain.factor = 2


def on_both(change):
    return lambda model, plain: (change(model.module), change(plain.module))


CHANGES = {
    "freeze": freeze,
    "trainable": set_flag,
    "requires_grad": on_both(lambda module: module[3].requires_grad_(False)),
    "one layer in eval mode": on_both(lambda module: module[1].eval()),
    "all in eval mode": lambda model, plain: model.module.eval(),
    "another layer": on_both(lambda module: module.__setitem__(2, nn.ReLU())),
    "a hook": on_both(lambda module: module.register_forward_hook(lambda m, x, y: y / 2)),
    "rate": set_rate,
    "compile": compile_again,
    "dtype": widen,
    "weights": set_weights,
    "compute_loss": override_loss,
    "device": lambda model, plain: model.to("cpu"),
    "module moved": lambda model, plain: model.module.cpu(),
    "rows": lambda model, plain: vars(plain).update(rows=5),
    "padding": lambda model, plain: vars(plain).update(first_label=-100),
    "thread": lambda model, plain: vars(plain).update(in_thread=True),
}


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_calls_acts_as_in_plain_torch(change, optimizer, device):
    if change == "dtype" and not capabilities(device).float64:
        pytest.skip("the device has no float64")
    model, module = Model(network()), network()
    model.compile(optimizer.__name__.lower(), "cross_entropy", ["accuracy"], learning_rate=0.01)
    options = {key: model.optimizer.defaults[key] for key in ("lr", "eps")}
    plain = SimpleNamespace(module=module, optimizer=optimizer(module.parameters(), **options))
    vars(plain).update(rows=8, first_label=0, factor=1, in_thread=False)
    for index in range(8):
        if index == 4:
            CHANGES[change](model, plain)
        x, y = batch(plain.rows)
        y[0] = plain.first_label
        if plain.in_thread:
            with ThreadPoolExecutor(1) as pool:
                scores = pool.submit(model.train_on_batch, x, y).result()
        else:
            scores = model.train_on_batch(x.numpy(), y.numpy())
        plain.optimizer.zero_grad()
        output = module(x.to(module[0].weight.dtype))
        (loss := plain.factor * F.cross_entropy(output, y)).backward()
        plain.optimizer.step()
        accuracy = (output.argmax(1) == y)[y >= 0].float().mean()
        assert scores == pytest.approx([loss.item(), accuracy.item()], rel=1e-4)
    ours, theirs = model.module.state_dict(), module.state_dict()
    torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-3, atol=1e-4)


def test_like_batches_do_not_set_up_a_pass_again(monkeypatch):
    model = warmed_up(network())
    monkeypatch.setattr(Assembly, "step", None)
    assert model.train_on_batch(*batch(11)) > 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y + 1), "the label 3"),
        (lambda x, y: (x, y - 1), "the label -1"),
        (lambda x, y: (x / 0, y), "x holds NaN or infinity"),
        (lambda x, y: (x, y[1:]), "x has 8 rows, but y has 7"),
        (lambda x, y: (x, y, torch.full([8], torch.nan)), "sample_weight holds NaN"),
    ],
)
def test_a_later_bad_batch_is_refused_before_anything_changes(spoil, message):
    model = warmed_up(network())
    before = copy.deepcopy(model.module.state_dict())
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(*spoil(*batch()))
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)


def test_a_layer_that_is_added_between_two_calls_is_refused():
    model = warmed_up(network())
    model.module[3].bias = nn.Parameter(torch.zeros(3, device=model.device))
    with pytest.raises(RuntimeError, match="newer than compile"):
        model.train_on_batch(*batch())


def test_a_module_that_now_gives_more_scores_takes_more_labels():
    class Heads(nn.Linear):
        classes = 3

        def forward(self, x):
            return super().forward(x)[:, : Heads.classes]

    model, (x, y) = warmed_up(Heads(4, 5)), batch()
    Heads.classes = 5
    expected = F.cross_entropy(model.module(x.to(model.device)).cpu(), y + 2).item()
    assert model.train_on_batch(x, y + 2) == pytest.approx(expected, rel=1e-5)


def test_a_layer_that_works_in_place_leaves_the_users_batch_alone():
    model, (x, y) = warmed_up(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3))), batch()
    model.train_on_batch(x, y)
    model.train_on_batch(x.numpy(), y)
    assert (x < 0).any()


def test_what_a_call_leaves_behind_does_not_keep_the_module_alive():
    gc.disable()
    try:
        module = weakref.ref(warmed_up(network(), metrics=["accuracy"]).module)
        assert module() is None
    finally:
        gc.enable()
