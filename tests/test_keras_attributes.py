import copy

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.plain import assert_same_weights, assert_untouched, compiled, mlp, table, weights

NAMES = ["layers", "trainable", "trainable_weights", "get_layer", "count_params", "parameters"]


def test_layers_and_parameters_are_the_modules():
    model = kt.Model(module := mlp())
    model.freeze("0")
    assert model.layers == list(module)
    assert model.get_layer("2") is model.get_layer(index=-1) is module[2]
    assert list(map(id, model.parameters())) == list(map(id, module.parameters()))
    assert list(map(id, model.trainable_weights)) == list(map(id, module[2].parameters()))
    assert model.count_params() == 4 * 8 + 8 + 8 * 3 + 3
    with pytest.raises(ValueError, match=r"no layer named 'dense'.*\['0', '1', '2'\]"):
        model.get_layer("dense")


def test_a_call_gives_tensors_with_gradients_in_the_mode_that_is_asked_for(device):
    model = kt.Model(nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5)))
    x = np.random.randn(5, 4)
    resting = model(x, training=False)
    assert resting.requires_grad
    assert model.module.training
    np.testing.assert_allclose(resting.detach().cpu(), model.predict(x, verbose=0), atol=1e-6)
    assert (model(x) == 0).any()
    model.module.eval()
    assert (model(x) != 0).all()
    assert (model(x, training=True) == 0).any()
    assert not model.module.training
    given = torch.ones(2, 4, requires_grad=True)
    model(given).sum().backward()
    assert given.grad.abs().sum() > 0


@pytest.mark.parametrize("training", [None, True])
def test_a_call_leaves_a_frozen_batch_norm_alone(training):
    model = kt.Model(mlp(3, nn.BatchNorm1d(8)))
    model.freeze("1")
    before = weights(model.module)
    model(table()[0], training=training)
    assert_untouched(model.module, before)


def test_steps_may_call_the_model():
    class Calls(kt.Model):
        def train_step(self, batch):
            self.update(loss := self.compute_loss(*batch, self(batch[0], training=True)))
            return {"loss": loss}

        def test_step(self, batch):
            return {"loss": self.compute_loss(*batch, self(batch[0], training=False))}

    module, data, losses = mlp(3, nn.BatchNorm1d(8)), table(), []
    for cls in (kt.Model, Calls):
        model = compiled(copy.deepcopy(module), "adam", "cross_entropy", cls=cls)
        losses.append(model.fit(*data, 5, 2, 0, validation_data=data, shuffle=False).history)
    assert losses[1]["val_loss"] == pytest.approx(losses[0]["val_loss"])


def test_setting_trainable_freezes_and_unfreezes():
    model = kt.Model(mlp())
    model.trainable = False
    assert (model.trainable, model.trainable_weights) == (False, [])
    model.trainable = True
    assert (model.trainable, len(model.trainable_weights)) == (True, 4)


class Owner(kt.Model):
    def __init__(self, module):
        super().__init__(module)
        for name in NAMES:
            setattr(self, name, False)


def test_a_subclass_and_its_file_keep_their_own_attributes_of_these_names(tmp_path):
    model = compiled(mlp(), "adam", "cross_entropy", cls=Owner)
    model.fit(*table(), verbose=0)
    model.save(tmp_path / "model.h5")
    for one in (model, Owner.load(tmp_path / "model.h5"), copy.deepcopy(model)):
        assert [getattr(one, name) for name in NAMES] == [False] * 6
        one.trainable = False
        assert all(parameter.requires_grad for parameter in one.module.parameters())


@pytest.mark.parametrize("through", ["model", "torch's object", "Keras's object"])
def test_setting_the_optimizers_learning_rate_takes_effect(through):
    module, (x, y), given = mlp(), table(), kt.optimizers.Adam(0.1)
    reference = compiled(copy.deepcopy(module), kt.optimizers.Adam(0.1), "cross_entropy")
    reference.fit(x[:10], y[:10], 5, 1, 0, shuffle=False)
    model = compiled(module, given, "cross_entropy")
    held = {"torch's object": model.optimizer, "Keras's object": given}.get(through)

    def stop(batch, logs):
        if batch == 1:
            assert (held or model.optimizer).learning_rate == 0.1
            (held or model.optimizer).learning_rate = 0.0

    model.fit(x, y, 5, 1, 0, [LambdaCallback(on_train_batch_end=stop)], shuffle=False)
    assert_same_weights(module, reference.module)
    assert model.learning_rate == given.learning_rate == model.optimizer.learning_rate == 0


def test_the_optimizers_learning_rate_follows_a_schedule():
    schedule, seen = kt.optimizers.schedules.ExponentialDecay(1e-2, 1, 0.5), []
    model = compiled(mlp(), "adam", "cross_entropy", learning_rate=schedule)
    optimizer = model.optimizer
    read = LambdaCallback(on_train_batch_begin=lambda *_: seen.append(optimizer.learning_rate))
    model.fit(*table(), 10, 1, 0, [read])
    assert seen == [1e-2, 5e-3]


def test_sgd_with_no_rate_gets_a_warning_with_both_defaults():
    with pytest.warns(UserWarning, match=r"default of 0.001, where Keras has 0.01\."):
        compiled(mlp(), "sgd")


@pytest.mark.filterwarnings("error")
def test_a_rate_in_any_form_gets_no_warning():
    compiled(mlp(), "sgd", learning_rate={"0": 0.1})
    compiled(mlp(), "sgd", optimizer_options={"lr": 0.1})
    compiled(mlp(), kt.optimizers.SGD())


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        (kt, "layers", "torch.nn"),
        (kt, "Sequential", r"Model\(torch.nn.Sequential"),
        (kt, "Input", "LazyLinear"),
        (kt.optimizers, "Lion", "timm"),
        (kt.utils, "PyDataset", "Dataset"),
        (kt.callbacks, "SwapEMAWeights", "WeightAveraging"),
    ],
)
def test_a_name_that_we_leave_out_says_what_to_use(module, name, advice):
    assert not hasattr(module, name)
    with pytest.raises(AttributeError, match=advice):
        getattr(module, name)
    with pytest.raises(ImportError, match=advice):
        exec(f"from {module.__name__} import {name}")


@pytest.mark.parametrize(
    "line", ["from kerastorch.layers import Dense", "import kerastorch.layers"]
)
def test_an_import_from_a_module_that_we_leave_out_says_what_to_use(line):
    with pytest.raises(ModuleNotFoundError, match="Dense is nn.Linear"):
        exec(line)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("weights", "get_weights"), ("add", "torch.nn"), ("inputs", "summary"), ("other", "'other'$")],
)
def test_an_attribute_that_we_leave_out_says_what_to_use_and_is_free_to_set(name, advice):
    model = kt.Model(mlp())
    with pytest.raises(AttributeError, match=advice):
        getattr(model, name)
    setattr(model, name, 1)
    assert getattr(copy.deepcopy(model), name) == 1


def test_a_propertys_own_error_and_another_bases_attributes_come_through():
    class Typo(kt.Model):
        weights = property(lambda self: self.module.wieght)

    class Answers:
        def __getattr__(self, name):
            if name != "weights":
                raise AttributeError(name)
            return 1

    with pytest.raises(AttributeError, match="wieght"):
        _ = Typo(mlp()).weights
    assert type("Both", (kt.Model, Answers), {})(mlp()).weights == 1


def test_utils_has_our_own_functions():
    from kerastorch.vision import image_dataset_from_directory

    assert kt.utils.image_dataset_from_directory is image_dataset_from_directory
    assert kt.utils.set_random_seed is kt.set_random_seed


@pytest.mark.parametrize("labels", [[0, 3], [-1], [0.5], ["cat"]])
def test_to_categorical_refuses_what_is_no_class(labels):
    with pytest.raises(ValueError, match="to_categorical needs"):
        kt.utils.to_categorical(labels, 3)


def test_a_count_of_steps_may_be_a_whole_float():
    model, data, seen = compiled(mlp(), "adam", "cross_entropy"), table(), []
    count = LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    steps = {"steps_per_epoch": 8.0, "validation_steps": np.ceil(1.5)}
    model.fit(*data, 2, 1, 0, [count], validation_data=data, **steps)
    assert seen == list(range(8))
    assert len(model.predict(data[0], 2, 0, np.float32(3))) == 6
    with pytest.raises(ValueError, match="whole number"):
        model.fit(*data, steps_per_epoch=8.5)


@pytest.mark.parametrize("name", ["momentum", "beta_1", "lr", "clipnorm"])
def test_setting_what_torchs_optimizer_ignores_is_refused(name):
    model = compiled(mlp(), kt.optimizers.SGD(), "cross_entropy")
    setattr(model.optimizer, name, 0.5)
    with pytest.raises(ValueError, match=f"optimizer.{name} has been set"):
        model.fit(*table(), verbose=0)
    model.fit(*table(), verbose=0)


def test_a_call_method_gets_a_warning_unless_a_step_uses_it():
    class Ignored(kt.Model):
        def call(self, x):
            return 2 * self(x)

    class Used(Ignored):
        def train_step(self, batch):
            self.update(loss := self.call(batch[0]).square().mean())
            return {"loss": loss}

    with pytest.warns(UserWarning, match="Ignored.call never runs"):
        compiled(mlp(), "adam", "cross_entropy", cls=Ignored).fit(*table(), verbose=0)
    compiled(mlp(), "adam", "cross_entropy", cls=Used).fit(*table(), verbose=0)


def test_a_training_argument_of_forward_gets_a_warning():
    class Noisy(nn.Sequential):
        def forward(self, x, training=False):
            return super().forward(x + training)

    with pytest.warns(UserWarning, match="Read self.training"):
        compiled(Noisy(*mlp()), "adam", "cross_entropy").fit(*table(), verbose=0)


def test_a_layer_outside_the_module_gets_a_warning_if_a_gradient_reaches_it():
    class Coder(kt.Model):
        def train_step(self, x):
            self.update(loss := (self.decoder(self.encoder(x)) - x).square().mean())
            return {"loss": loss}

    model, x = compiled(nn.Linear(4, 2), "adam", "mse", cls=Coder), torch.randn(8, 4)
    model.encoder, model.unused = model.module, nn.Linear(1, 1)
    model.decoder = nn.Linear(2, 4).to(model.device)
    with pytest.warns(UserWarning, match="self.decoder, which is outside") as caught:
        model.fit(x, batch_size=2, verbose=0)
    assert len(caught) == 1
    model.decoder.requires_grad_(False)
    model.fit(x, verbose=0)
