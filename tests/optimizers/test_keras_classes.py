"""Models compiled with Keras's classes: in files, on devices and workers, and compiled."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn

import kerastorch as kt
from kerastorch._model import _learner
from kerastorch.callbacks import BackupAndRestore
from kerastorch.optimizers import schedules
from kerastorch.regularizers import L1, L2
from kerastorch.sklearn import TorchClassifier
from tests.fast.compiled.compiling import Compilations
from tests.optimizers.test_other_libraries import fail_at
from tests.support.keras_classes import OPTIMIZERS, schedule_for
from tests.support.plain import assert_same_weights, compiled, mlp, plain_loop, table

PENALTIES = {"0.weight": L1(0.01), "*.bias": None, nn.Linear: L2(0.02)}


def full_model(module, name="RMSprop", device="auto", clipnorm=0.3, decay=0.2, **options):
    rate = schedule_for(name)
    optimizer = getattr(kt.optimizers, name)(rate, weight_decay=decay, clipnorm=clipnorm)
    model = kt.Model(copy.deepcopy(module), device)
    model.compile(optimizer, "cross_entropy", regularizers=PENALTIES, **options)
    return model


def fitted(model, data, epochs=2, callbacks=None):
    model.fit(*data, 5, epochs, 0, callbacks, shuffle=False)
    return model


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_file_and_a_pickle_go_on_as_the_model_does(name, tmp_path):
    data = table(10)
    model = fitted(full_model(mlp(), name), data)
    model.save(tmp_path / "model.h5")
    twins = [kt.load_model(tmp_path / "model.h5"), pickle.loads(pickle.dumps(model))]
    fitted(model, data, 1)
    for twin in twins:
        assert fitted(twin, data, 1).history.history == model.history.history
        assert_same_weights(twin.module, model.module)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_interrupted_run_resumes(name, tmp_path):
    module, data = mlp(), table()
    with pytest.raises(KeyError):
        fitted(full_model(module, name), data, 2, [BackupAndRestore(tmp_path, 5), fail_at(2, 1)])
    assert list(tmp_path.iterdir())
    resumed = fitted(full_model(module, name), data, 2, [BackupAndRestore(tmp_path, 5)])
    assert_same_weights(resumed.module, fitted(full_model(module, name), data).module)


@pytest.mark.parametrize("accumulation", [1, 3])
def test_penalties_clipping_and_decay_equal_a_plain_loop(accumulation):
    module, (x, y) = mlp(), table(12)
    reference = copy.deepcopy(module)

    def loss(rows):
        penalty = 0.01 * reference[0].weight.abs().sum() + 0.02 * reference[2].weight.square().sum()
        return F.cross_entropy(reference(x[rows]), y[rows]) + penalty

    def clip_and_decay():
        for parameter in reference.parameters():
            nn.utils.clip_grad_norm_(parameter, 0.2)
        for layer in reference[::2]:
            layer.weight.detach().mul_(1 - 0.1 * 0.5)

    optimizer = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    plain_loop(reference, optimizer, loss, 12, 12, 3, clip_and_decay)

    given = kt.optimizers.SGD(0.1, 0.9, weight_decay=0.5, gradient_accumulation_steps=accumulation)
    given.exclude_from_weight_decay(var_names=["bias"])
    model = compiled(module, given, "cross_entropy", regularizers=PENALTIES, clipnorm=0.2)
    model.fit(x, y, 12 if accumulation == 1 else 5, 3, 0, shuffle=False)
    assert_same_weights(module, reference)
    assert model.evaluate(x, y, 5, 0) == pytest.approx(loss(slice(None)).item(), rel=1e-5)


def test_a_frozen_parameter_adds_no_penalty():
    model, data = compiled(mlp(), "adam", "cross_entropy", regularizers={"0": "l2"}), table()
    model.freeze("0")
    plain = compiled(model.module, "adam", "cross_entropy")
    assert model.evaluate(*data, verbose=0) == pytest.approx(plain.evaluate(*data, verbose=0))


def test_an_update_that_overflows_decays_nothing():
    given, (x, y) = kt.optimizers.RMSprop(0.1, weight_decay=1.0), table()
    model = compiled(nn.Linear(4, 3), given, "cross_entropy", precision="mixed_float16")
    before = copy.deepcopy(model.module)
    model.train_on_batch(x * 1e3, y)
    assert_same_weights(model.module, before, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.usefixtures("forked_workers")
def test_two_workers_train_as_one_process_does():
    module, data = mlp(), table()
    one, two = (fitted(full_model(module, device=on), data) for on in ("cpu", ["cpu", "cpu"]))
    assert_same_weights(two.module, one.module)
    assert two.history.history["loss"] == pytest.approx(one.history.history["loss"])
    assert two.learning_rate == one.learning_rate


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "complaints"), [({"name": "AdamW", "clipnorm": None}, 0), ({"clipnorm": None}, 1)]
)
def test_the_compiled_step_gives_the_eager_ones_result(options, complaints, monkeypatch):
    compilations = Compilations(monkeypatch)
    module, data = mlp(), table()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "jit_compile=True")
        fast = fitted(full_model(module, jit_compile=True, **options), data)
    assert ["update stays eager" in str(one.message) for one in caught] == [True] * complaints
    assert compilations.runs
    eager = fitted(full_model(module, run_eagerly=True, **options), data)
    assert_same_weights(fast.module, eager.module, rtol=1e-4, atol=1e-5)
    assert fast.history.history["loss"] == pytest.approx(eager.history.history["loss"], rel=1e-5)


def test_an_estimator_can_search_an_optimizers_arguments():
    estimator = TorchClassifier(optimizer=kt.optimizers.Adam(0.02, clipnorm=0.5), epochs=1)
    twin = clone(estimator).set_params(optimizer__beta_1=0.5)
    twin.fit(*(part.numpy() for part in table()))
    group = twin.model_.optimizer.param_groups[0]
    assert (group["lr"], group["betas"][0]) == (0.02, 0.5)
    assert _learner(twin.model_).setup.settings.clipnorm == 0.5
    assert estimator.optimizer.beta_1 == 0.9


def test_update_takes_the_object_that_compile_was_given():
    head = kt.optimizers.SGD(0.1)

    class HeadOnly(kt.Model):
        def train_step(self, batch):
            self.update(loss := self.compute_loss(*batch, self(batch[0])), head)
            return {"loss": loss}

    model = compiled(mlp(), {"0": kt.optimizers.Adam(), "2": head}, "cross_entropy", cls=HeadOnly)
    before = copy.deepcopy(model.module)
    fitted(model, table(), 1)
    assert_same_weights(model.module[0], before[0])
    assert not torch.equal(model.module[2].weight, before[2].weight)
    with pytest.raises(AttributeError, match="only learning_rate"):
        head.momentum = 0.9


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dict(optimizer=Adam)", r"Pass Adam\(\)"),
        ("dict(optimizer=Adam(lr=0.1))", "Use learning_rate"),
        ("dict(optimizer=Adam(use_ema=True))", "WeightAveraging"),
        ("dict(optimizer=Adam(), learning_rate=0.1)", "would do nothing"),
        ("dict(optimizer=Adam(kt.schedules.Noam()))", "scheduler="),
        ("dict(optimizer=Adam(rate), scheduler=kt.schedules.Noam())", "Keep one"),
        ("dict(learning_rate=0.1, scheduler=rate)", "gives the rate itself"),
        ("dict(optimizer=Adam(clipvalue=1), clipvalue=2)", "differ in clipvalue"),
        ("dict(optimizer={'0': Adam(clipnorm=1), '2': Adam()})", "differ in clipnorm"),
        ("dict(clipnorm=1, global_clipnorm=1)", "Keep one"),
        ("dict(run_eagerly=True, jit_compile=True)", "Keep one"),
        ("dict(regularizers=L2())", "which parameters"),
        ("dict(regularizers={'*.kernel': L2()})", "matches nothing"),
        ("dict(regularizers={'*': 0.01})", r"L2\(1e-4\)"),
    ],
)
def test_what_would_be_ignored_is_refused(line, message):
    names = {**globals(), "Adam": kt.optimizers.Adam, "rate": schedules.CosineDecay(0.1, 5)}
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(mlp(), **eval(line, names))


def test_compiling_with_the_built_optimizer_keeps_its_clipping_and_refuses_to_drop_its_schedule():
    model = full_model(mlp())
    with pytest.raises(ValueError, match="does not hold the schedule"):
        model.compile(model.optimizer, "cross_entropy")
    model = kt.Model(nn.Linear(1, 1, bias=False))
    model.compile(kt.optimizers.SGD(1.0, clipvalue=0.5), "mse")
    model.compile(model.optimizer, "mae")
    before = model.module.weight.item()
    model.train_on_batch(torch.full((1, 1), 8.0), torch.full((1, 1), 100.0))
    assert model.module.weight.item() == pytest.approx(before + 0.5)


def after_one_update(optimizer, module):
    module = copy.deepcopy(module)
    x = torch.linspace(-1, 1, 24).reshape(6, 4)
    compiled(module, optimizer, "mse").train_on_batch(x, x.sum(1, keepdim=True) + 3)
    return module


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("argument", ["learning_rate", "weight_decay"])
def test_what_no_pattern_matches_has_the_default_in_the_signature(name, argument):
    make, module = getattr(kt.optimizers, name), nn.Linear(4, 1)
    # At the default rate, a decay of 0.004 would be lost in the tolerance.
    rate = {"learning_rate": 0.5} if argument == "weight_decay" else {}
    patterned = after_one_update(make(**rate, **{argument: {"bias": 0.0}}), module)
    plain = after_one_update(make(**rate), module)
    torch.testing.assert_close(patterned.weight, plain.weight)


def test_muons_adam_lr_ratio_holds_in_a_network_with_no_matrix():
    module = nn.Sequential(nn.Unflatten(1, (4, 1)), nn.Conv1d(4, 1, 1), nn.Flatten())
    muon = after_one_update(kt.optimizers.Muon(0.5, adam_lr_ratio=0.1), module)
    assert_same_weights(muon, after_one_update(kt.optimizers.AdamW(0.05), module))
