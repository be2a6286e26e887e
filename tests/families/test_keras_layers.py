"""Keras's own layers inside a Model, held to Keras's own training."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, LambdaCallback
from tests.support.keras_twin import MARKS, keras

pytestmark = MARKS[1:]
L = keras.layers
X = np.random.default_rng(0).normal(2, 3, (48, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]


def sequential(rate=0.0, start=True):
    layers = [
        L.Dense(6, kernel_regularizer=keras.regularizers.L2(0.1), activity_regularizer="l1"),
        L.BatchNormalization(momentum=0.8),
        L.Dropout(rate),
        L.Dense(1, kernel_constraint=keras.constraints.MaxNorm(0.5)),
    ]
    return keras.Sequential([keras.Input((4,))] * start + layers)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.steps = [L.Dense(6), L.BatchNormalization(), L.Dense(1)]

    def call(self, x, training=None):  # Only Keras's context tells the inner layers their mode.
        for step in self.steps:
            x = step(x)
        self.add_loss(0.1 * keras.ops.mean(x**2))
        return x


def partly_frozen():
    net = sequential()
    net.layers[0].trainable = net.layers[1].trainable = False
    return net


class CallsTheModule(kt.Model):
    def train_step(self, batch):
        self.module(batch[0][:2], training=False)  # Its losses must not linger.
        self.update(loss := self.compute_loss(*batch, self(batch[0])))
        return {"loss": loss}


def twins(make, x=X):
    reference, net = make(), make()
    reference(x), net(x)
    net.set_weights(reference.get_weights())
    return reference, net


def assert_trains_as_keras(reference, model, x=X, y=Y, loss="MeanSquaredError", **options):
    found = []
    for library, one in ((keras, reference), (kt, model)):
        one.compile(library.optimizers.SGD(0.01), getattr(library.losses, loss)(**options))
        run = one.fit(x, y, 16, 3, verbose=0, shuffle=False, validation_data=(x, y))
        found.append([run.history["loss"], run.history["val_loss"], one.predict(x, verbose=0)])
    for theirs, ours in zip(*found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [sequential, Subclassed, partly_frozen])
@pytest.mark.parametrize("cls", [kt.Model, CallsTheModule])
def test_the_history_is_keras_own(make, cls):
    reference, net = twins(make)
    assert_trains_as_keras(reference, cls(net))


def test_so_it_is_inside_a_torch_module():
    reference, net = twins(sequential)
    assert_trains_as_keras(reference, kt.Model(nn.Sequential(*net.layers)))


@pytest.mark.parametrize("how", ["ours", "theirs"])
def test_freezing_after_the_model_is_made_holds_statistics_and_regularizers(how):
    reference, net = twins(sequential)
    reference.layers[0].trainable = reference.layers[1].trainable = False
    model = kt.Model(net)
    if how == "ours":
        model.freeze()
        model.layers[-1].trainable = True
    else:
        model.layers[0].trainable = model.get_layer(net.layers[1].name).trainable = False
    assert_trains_as_keras(reference, model)


def test_unfreezing_leaves_the_moving_statistics_to_their_layer():
    reference, net = twins(partly_frozen)
    reference.trainable, model = True, kt.Model(net)
    model.unfreeze()
    assert len(model.trainable_weights) == len(reference.trainable_weights) == 6
    assert_trains_as_keras(reference, model)


def test_several_inputs_and_a_mask():
    def make():
        ids, more = keras.Input((5,), dtype="int32"), keras.Input((5, 3))
        embedded = L.Embedding(9, 3, mask_zero=True)(ids)
        steps = L.Attention()([embedded, more])
        return keras.Model([ids, more], L.Dense(9)(steps))

    ids = np.random.randint(1, 9, (16, 5)) * (np.arange(5) < np.random.randint(1, 6, (16, 1)))
    x = [ids, np.random.randn(16, 5, 3).astype("float32")]
    reference, net = twins(make, x)
    options = {"loss": "SparseCategoricalCrossentropy", "from_logits": True}
    assert_trains_as_keras(reference, kt.Model(net), x, (ids + 1) % 9, **options)


def test_dropout_is_on_in_training_alone():
    model = kt.Model(keras.Sequential([keras.Input((4,)), L.Dense(50), L.Dropout(0.5)]))
    assert 0.4 < (model(X, training=True) == 0).float().mean() < 0.6
    assert model(X).all()
    assert model.predict(X, verbose=0).all()


def test_a_network_with_no_input_layer_is_built_by_the_first_fit():
    found = []
    for start in (True, False):
        keras.utils.set_random_seed(0)
        model = kt.Model(sequential(start=start))
        model.compile("adam", "mse", learning_rate=0.05)
        found.append(model.fit(X, Y, 16, 3, 0, shuffle=False).history["loss"])
    assert found[1] == pytest.approx(found[0])


def built():
    keras.utils.set_random_seed(0)
    model = kt.Model(sequential(0.3))
    model.compile("adam", "mse", learning_rate=0.05)
    return model


def test_a_run_resumes_to_the_same_bits_in_a_network_that_is_built_again(tmp_path):
    def stop(batch, logs):
        if batch == 1 and cut.history.epoch:
            raise KeyboardInterrupt

    unbroken = built()
    expected = unbroken.fit(X, Y, 16, 3, 0).history
    cut = built()
    callbacks = [BackupAndRestore(tmp_path, 1), LambdaCallback(on_train_batch_end=stop)]
    with pytest.raises(KeyboardInterrupt):
        cut.fit(X, Y, 16, 3, 0, callbacks)
    for _ in range(10):  # Keras's next names then sort differently.
        L.Dense(1)
    resumed = built()
    assert resumed.fit(X, Y, 16, 3, 0, [BackupAndRestore(tmp_path, 1)]).history == expected
    np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())


@pytest.mark.parametrize("name", ["a.weights.h5", "a.safetensors", "a.pt", "a.h5"])
def test_files_load_into_a_network_that_is_built_again(tmp_path, name):
    model, path = built(), tmp_path / name
    model.fit(X, Y, 16, 1, 0)
    other = built()
    if name == "a.h5":
        with pytest.warns(kt.exceptions.FileWarning, match=r"Model\(net\).load"):
            model.save(path)
        other.load(path)
        for one in (model, other):
            torch.manual_seed(0)
            one.fit(X, Y, 16, 1, 0, shuffle=False)
    else:
        model.save_weights(path)
        other.load_weights(path)
    np.testing.assert_equal(other.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.cpu_only
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_trains_on_as_the_original_does(clone):
    model = built()
    model.fit(X, Y, 16, 1, 0)
    other = clone(model)
    for one in (model, other):
        torch.manual_seed(0)
        one.fit(X, Y, 16, 1, 0, shuffle=False)
    torch.testing.assert_close(other.module.state_dict(), model.module.state_dict())


def two_heads(as_list):
    ids = keras.Input((5,), dtype="int32")
    embedded = L.Embedding(9, 3, mask_zero=True)(ids)
    tags = L.Dense(1, name="tags")(embedded)
    size = L.Dense(1, name="size")(L.GlobalAveragePooling1D()(embedded))
    return keras.Model(ids, [tags, size] if as_list else {"tags": tags, "size": size})


@pytest.mark.parametrize("form", ["dicts", "lists", "a list by its layers' names"])
def test_each_of_several_outputs_has_its_own_mask(form):
    ids = np.random.randint(1, 9, (16, 5)) * (np.arange(5) < np.random.randint(1, 6, (16, 1)))
    y = {"tags": (ids[..., None] - 5.0).astype("float32"), "size": Y[:16]}
    y, loss = ([*y.values()], ["mse"] * 2) if form == "lists" else (y, dict.fromkeys(y, "mse"))
    reference, net = twins(lambda: two_heads(form != "dicts"), ids)
    found = []
    for library, one in ((keras, reference), (kt, kt.Model(net))):
        one.compile(library.optimizers.SGD(0.1), loss)
        found.append(one.fit(ids, y, 16, 3, verbose=0, shuffle=False).history["loss"])
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def test_what_is_asked_of_a_network_with_no_weights_yet_holds_once_it_has_them():
    found = []
    for start in (True, False):
        keras.utils.set_random_seed(0)
        net = sequential(0.3, start)
        model = kt.Model(net)
        model.compile("adam", "mse", weight_decay={"*bias": 0}, regularizers={"*gamma": "l2"})
        model.learning_rate = 0.05
        model.freeze(net.layers[0].name)
        model.summary(X[:1], print_fn=str) if start else model.predict(X[:1], verbose=0)
        torch.manual_seed(0)
        found.append(model.fit(X, Y, 16, 2, 0, shuffle=False).history)
        assert len(net.trainable_weights) == 4
    assert found[1] == found[0]
    assert found[1]["learning_rate"] == [0.05] * 2


@pytest.mark.filterwarnings("ignore:.*unbuilt")
def test_a_layer_that_is_never_called_does_not_keep_the_rest_from_training():
    net = nn.Linear(4, 1)
    net.spare = L.Dense(1)
    model = kt.Model(net)
    model.compile("adam", "mse", learning_rate=0.1)
    first, *_, last = model.fit(X, Y, 16, 3, 0).history["loss"]
    assert last < first


def test_loading_into_a_network_with_no_weights_yet_says_what_to_do(tmp_path):
    model, lazy = built(), kt.Model(sequential(0.3, start=False))
    model.save_weights(tmp_path / "a.h5")
    with pytest.raises(kt.LoadError, match="predict on one sample"):
        lazy.load_weights(tmp_path / "a.h5")
    lazy.predict(X[:1], verbose=0)
    lazy.load_weights(tmp_path / "a.h5")
    np.testing.assert_equal(lazy.predict(X, verbose=0), model.predict(X, verbose=0))


@pytest.mark.filterwarnings("ignore::kerastorch.exceptions.FileWarning")
@pytest.mark.parametrize("makers", [(partly_frozen, sequential), (sequential, partly_frozen)])
def test_a_file_says_which_layers_train(tmp_path, makers):
    reference, net = twins(makers[0])
    kt.Model(net).save(tmp_path / "a.h5")
    assert_trains_as_keras(reference, kt.Model(makers[1]()).load(tmp_path / "a.h5"))


def test_single_weights_and_layers_by_their_keras_names_can_be_frozen():
    reference, net = twins(sequential)
    reference.layers[1].trainable = False
    reference.layers[0].bias.trainable = reference.layers[3].bias.trainable = False
    model = kt.Model(net)
    model.freeze("*bias")
    model.freeze(net.layers[1].name)
    assert_trains_as_keras(reference, model)


def test_the_list_of_weights_is_keras_own():
    reference, model = sequential(0.3), built()
    model.set_weights(reference.get_weights())
    np.testing.assert_equal(model.get_weights(), reference.get_weights())
    np.testing.assert_equal(model.module.get_weights(), reference.get_weights())


@pytest.mark.parametrize("start", [True, False])
def test_the_summary_has_a_row_for_each_layer(start):
    net, texts = sequential(0.3, start), []
    kt.Model(net).summary(X[:2], print_fn=texts.append)
    rows = {line.split()[0]: line for line in texts[0].splitlines()}
    for layer, width in zip(net.layers, (6, 6, 6, 1), strict=True):
        assert f"(2, {width})" in rows[layer.name]
        assert not layer.weights or f" {layer.count_params()} " in rows[layer.name]
    assert f"Total parameters: {net.count_params()} " in texts[0]
