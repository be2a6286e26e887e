import copy

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import LambdaCallback
from tests.support.plain import assert_same_weights, assert_untouched, compiled, mlp, table, weights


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
    assert (model(x) != 0).all()
    assert model.module.training
    model.module.eval()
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


def test_trainable_in_a_constructor_freezes_too():
    class Frozen(kt.Model):
        def __init__(self, module):
            super().__init__(module)
            self.trainable = False

    assert not any(parameter.requires_grad for parameter in Frozen(mlp()).parameters())


@pytest.mark.parametrize(
    "name", ["layers", "trainable", "trainable_weights", "loss_weights", "metrics_names"]
)
def test_a_property_cannot_hold_a_value_of_the_users(name):
    with pytest.raises(AttributeError, match=f"another name, such as {name}_"):
        setattr(kt.Model(mlp()), name, [4, 3])


def test_a_call_on_a_loaded_model_or_from_a_callback_moves_no_statistics(tmp_path):
    model, (x, y) = compiled(mlp(3, nn.BatchNorm1d(8)), "adam", "cross_entropy"), table()
    model.fit(x, y, 10, 1, 0, [LambdaCallback(on_train_batch_end=lambda *_: model(x))])
    assert model.module[1].num_batches_tracked == 2
    model.save(tmp_path / "model.h5")
    loaded = kt.load_model(tmp_path / "model.h5")
    before = weights(loaded.module)
    loaded(x)
    assert_untouched(loaded.module, before)


def test_a_call_in_a_step_has_the_steps_mode():
    class Calls(kt.Model):
        def train_step(self, batch):
            self.update(loss := self.compute_loss(*batch, self(batch[0])))
            return {"loss": loss}

    model = compiled(mlp(3, nn.BatchNorm1d(8)), "adam", "cross_entropy", cls=Calls)
    model.fit(*table(), 10, 1, 0)
    assert model.module[1].num_batches_tracked == 2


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


@pytest.mark.parametrize("name", ["call", "forward"])
def test_a_call_method_on_a_model_is_an_error(name):
    with pytest.raises(TypeError, match=f"Ported.{name} would never run"):
        type("Ported", (kt.Model,), {name: lambda self, x: 2 * x})(mlp())


def test_keras_ways_to_make_and_summarize_a_model_get_the_fix():
    with pytest.raises(TypeError, match=r"no inputs= or outputs=.*Model\(net\)"):
        kt.Model(inputs=1, outputs=2)
    with pytest.raises(TypeError, match="unknown argument 'name'"):
        kt.Model(mlp(), name="net")
    for shape in [(1, 4), (None, 4), torch.Size([1, 4])]:
        with pytest.raises(TypeError, match=r"torch.zeros\(1, 4\)"):
            kt.Model(mlp()).summary(shape)


class Coder(kt.Model):
    def train_step(self, x):
        self.update(loss := (self.parts["decoder"](self.encoder(x)) - x).square().mean())
        return {"loss": loss}


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("call", ["fit", "train_on_batch"])
def test_a_trained_layer_outside_the_module_is_refused_before_any_update(call, accumulation):
    options = {"cls": Coder, "gradient_accumulation_steps": accumulation}
    model, x = compiled(nn.Linear(4, 2), "adam", "mse", **options), torch.randn(8, 4)
    model.encoder, model.unused = model.module, nn.Linear(1, 1)
    model.parts, before = {"decoder": nn.Linear(2, 4).to(model.device)}, weights(model.module)
    with pytest.raises(ValueError, match=r"self.parts\['decoder'\], which is outside"):
        getattr(model, call)(x)
    assert_untouched(model.module, before)
    model.parts["decoder"].requires_grad_(False)
    model.fit(x, verbose=0)
    assert not model.module.weight.equal(before["weight"])
