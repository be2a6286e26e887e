"""Each mistake gets its finding, and a sound network gets none, from `check` or from `fit`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Subset, TensorDataset

import kerastorch as kt
from kerastorch.sklearn import TorchClassifier, TorchRegressor
from tests.checks import networks
from tests.checks.networks import FAULTY, SOUND, Net, case, recurrent, series, stack, table
from tests.support.plain import assert_untouched, weights

REFUSED = [name for name, (*_, refused) in FAULTY.items() if refused]


def kinds(findings):
    return [one.kind for one in findings]


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_found_at_its_layer_and_the_advice_clears_it(name):
    build, kind, where, _ = FAULTY[name]
    model, x, y = build(fixed=False)
    findings = model.check(x, y)
    assert [(one.kind, one.where) for one in findings] == [(kind, where)], findings
    assert where in findings[0].message
    assert str(findings).split() == f"{kind}: {findings[0].message}".split()
    model, x, y = build(fixed=True)
    assert model.check(x, y, overfit=kind == "cannot_fit") == []


@pytest.mark.parametrize("name", SOUND)
def test_a_network_that_only_looks_wrong_raises_no_alarm(name):
    model, x, y = SOUND[name]()
    assert model.check(x, y) == []
    model.fit(x, y, batch_size=8, verbose=0)


@pytest.mark.parametrize("name", REFUSED)
def test_fit_refuses_with_the_findings_words_before_any_weight_changes(name):
    model, x, y = FAULTY[name][0](fixed=False)
    (finding,) = model.check(x, y)
    lazy = any(map(is_lazy, model.parameters()))
    before = None if lazy else weights(model.module)
    with pytest.raises(ValueError, match="check_module=False") as refusal:
        model.fit(x, y, batch_size=8, verbose=0)
    assert finding.message in str(refusal.value)
    if lazy:
        assert is_lazy(model.module[0].weight)
    else:
        assert_untouched(model.module, before)
    if name != "a_last_state_that_has_the_wrong_rows":
        assert model.fit(x, y, batch_size=8, verbose=0, check_module=False).epoch == [0]


def test_channels_last_is_refused_although_a_prediction_has_sized_the_lazy_layer():
    model, x, y = networks.colour_images_with_their_channels_last(fixed=False)
    model.predict(x, verbose=0)
    with pytest.raises(ValueError, match="to a new module whose layer takes 3 channels"):
        model.fit(x, y, verbose=0)


def test_a_module_with_all_its_layers_in_a_list_gets_the_finding():
    model, x, y = case(Net(lambda m, x: m.layers[0](x), layers=[stack()]), table())
    assert kinds(model.check(x, y)) == ["unregistered"]


def test_layers_in_a_list_may_be_trained_by_an_optimizer_that_was_given_them():
    model, x, y = networks.layers_in_a_list(fixed=False)
    net = model.module
    every = [*net.parameters(), *(p for block in net.blocks for p in block.parameters())]
    model.compile(torch.optim.SGD(every, 0.1), "cross_entropy")
    before = weights(net.blocks[0])
    model.fit(x, y, verbose=0)
    assert not torch.equal(net.blocks[0].weight, before["weight"])


def test_what_fit_refuses_for_another_reason_is_an_error_of_check():
    model, x, y = case(stack(last=[nn.Softmax(1)]), table())
    with pytest.raises(ValueError, match="straight from a softmax"):
        model.check(x, y)


def padded(batch_first):
    def collate(samples):
        x, y = zip(*samples, strict=True)
        return pad_sequence(x, batch_first=batch_first), torch.stack(y)

    return collate


@pytest.mark.parametrize("route", ["dataset", "loader", "collator", "list"])
def test_the_batch_on_the_sequence_axis_is_found_in_any_kind_of_data(route):
    model, x, y = networks.an_lstm_without_batch_first(fixed=False)
    dataset = Subset(TensorDataset(x, y), range(16))
    data = {
        "dataset": dataset,
        "loader": DataLoader(dataset, 5),  # As many rows as steps.
        "collator": DataLoader(dataset, 8, collate_fn=padded(True)),
        "list": [(x[:8], y[:8])],
    }[route]
    assert kinds(model.check(data)) == ["mixes_samples"]
    with pytest.raises(ValueError, match="batch_first=True"):
        model.fit(data, verbose=0)


@pytest.mark.parametrize("steps", [5, 8])
@pytest.mark.parametrize("labelled", ["sequence", "step"])
def test_a_collator_may_put_the_steps_first(labelled, steps):
    y = networks.labels() if labelled == "sequence" else torch.randint(3, (32, steps))

    def collate(samples):
        x, y = padded(False)(samples)
        return x, y.transpose(0, -1)

    net = recurrent(nn.GRU(4, 6), after=lambda h: h[-1] if labelled == "sequence" else h)
    model, *_ = case(net, None, class_axis=-1)
    loader = DataLoader(TensorDataset(series(steps), y), 8, collate_fn=collate)
    assert model.check(loader) == []
    model.fit(loader, verbose=0)


def test_each_batch_of_a_list_may_be_one_sequence():
    net = recurrent(nn.LSTM(4, 6), lambda x: x.mean(1, True), lambda h: h[:, 0])
    model, *_ = case(net, None)
    sentences = [(torch.randn(n, 5, 4), torch.arange(n) % 3) for n in (7, 4)]
    assert model.check(sentences) == []
    model.fit(sentences, verbose=0)


class Stepping(kt.Model):
    def train_step(self, batch):
        x, y = batch
        self.update(loss := nn.functional.cross_entropy(self.module(x), y))
        return {"loss": loss}


@pytest.mark.parametrize(
    "name", ["a_layer_made_in_forward", "an_lstm_without_batch_first", "a_detach"]
)
def test_a_step_of_the_users_is_checked_too(name):
    build, kind, *_ = FAULTY[name]
    for fixed in (False, True):
        plain, x, y = build(fixed)
        model = Stepping(plain.module)
        model.compile("adam")
        assert kinds(model.check(x, y)) == [kind] * (not fixed)


def test_a_copy_that_the_first_step_makes_of_the_module_is_an_ordinary_module():

    class Teaching(Stepping):
        def train_step(self, batch):
            self.copies = getattr(self, "copies", None) or {"rnn": copy.deepcopy(self.module.rnn)}
            return super().train_step(batch)

    plain, x, y = networks.an_lstm_without_batch_first(fixed=True)
    model = Teaching(plain.module)
    model.compile("adam")
    model.fit(x, y, verbose=0)
    assert not pickle.loads(pickle.dumps(model.copies["rnn"]))._forward_pre_hooks


@pytest.mark.cpu_only
@pytest.mark.parametrize("estimator", [TorchClassifier, TorchRegressor])
@pytest.mark.parametrize("name", ["an_lstm_without_batch_first", "layers_in_a_list", "lazy"])
def test_an_estimator_refuses_too_unless_it_is_told_not_to(estimator, name):
    name = "colour_images_with_their_channels_last" if name == "lazy" else name
    _, x, y = FAULTY[name][0](fixed=False)
    y = y if estimator is TorchClassifier else torch.randn(32, 3)
    made = estimator(lambda: FAULTY[name][0](fixed=False)[0].module, epochs=1)
    with pytest.raises(ValueError, match="check_module=False"):
        made.fit(x.numpy(), y.numpy())
    assert made.set_params(check_module=False).fit(x.numpy(), y.numpy()).n_iter_ == 1


def fixed_filter(m, h):
    layer = nn.Conv1d(1, 1, 3, padding=1, bias=False)
    layer.weight.data = torch.tensor([[[-1.0, 0, 1]]])
    return layer.to(h.device)(h[:, None])[:, 0]


def adapted_head(m, h):
    layer = nn.Linear(6, 6).to(h.device)
    with torch.enable_grad():
        layer(torch.ones(6).to(h.device)).square().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    return layer(h)


@pytest.mark.parametrize("name", ["list", "global", "fixed filter", "adapted head"])
def test_fit_accepts_an_outside_layer_that_may_be_meant_and_check_remarks_on_it(name):
    teacher = kt.Model(nn.Linear(6, 6)).module.eval()
    middle = {"fixed filter": fixed_filter, "adapted head": adapted_head}.get(name)
    parts = {"teachers": [teacher]} if name == "list" else {}
    model, x, y = case(networks.between(middle or (lambda m, h: teacher(h)), **parts), table())
    assert kinds(model.check(x, y)) == ["unregistered"]
    assert model.fit(x, y, verbose=0).epoch == [0]


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(6), lambda: nn.Linear(6, 6, bias=False)])
def test_fit_refuses_a_new_layer_that_has_its_first_weights(make):
    model, x, y = case(networks.between(lambda m, h: make().to(h.device)(h)), table())
    with pytest.raises(ValueError, match="makes a new"):
        model.fit(x, y, verbose=0)
