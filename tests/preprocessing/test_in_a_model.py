"""A model with preprocessors, against the same model on data that scikit-learn has prepared."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import LabelEncoder, StandardScaler
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, Callback, ModelCheckpoint
from kerastorch.preprocessing import Labels, Lookup, Preprocessor, Standardize

RANDOM = np.random.default_rng(0)
X = RANDOM.normal([1000, -5, 0.01], [100, 2, 0.001], (48, 3))
PRICES = 50_000 + 80 * (X[:, 0] - 1000) + RANDOM.normal(0, 500, 48)
NAMES = np.array(["owl", "cat", "dog"] * 16)
CITIES = [["Oslo", "Lima", "東京", "Rome"][row % 4] for row in range(48)]
SCALER, TARGET = StandardScaler().fit(X), StandardScaler().fit(PRICES[:, None])
SCALED, IDS = SCALER.transform(X), LabelEncoder().fit_transform(NAMES)


def build(outputs=1, loss="mse", metrics=None, cls=kt.Model, net=None, jit=False, **arguments):
    torch.manual_seed(0)
    net = net or nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs))
    model = cls(net, **arguments)
    rate = 0.05 if isinstance(loss, str | dict) else 0.01
    model.compile("sgd", loss, metrics, learning_rate=rate, jit_compile=jit)
    return model


def regressor(**arguments):
    return build(preprocessor=Standardize(), target_preprocessor=Standardize(), **arguments)


def classifier(**arguments):
    both = {"preprocessor": Standardize(), "target_preprocessor": Labels()}
    return build(3, "cross_entropy", ["accuracy"], **both, **arguments)


def fit(model, *data, **arguments):
    torch.manual_seed(1)
    model.fit(*data, verbose=0, **arguments)
    return model


def predict(model, x):
    return model.predict(x, verbose=0)


def assert_same_weights(first, second, tolerance=2e-5):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


class Pairs:
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, row):
        sample = tuple(column[row] for column in self.columns)
        return sample if len(sample) > 1 else sample[0]


def stored(folder, array):
    np.save(folder / "x.npy", array)
    return np.load(folder / "x.npy", mmap_mode="r")


FORMS = {
    "arrays": lambda x, y, _: (x, y),
    "lists": lambda x, y, _: (x.tolist(), y.tolist()),
    "frames": lambda x, y, _: (pd.DataFrame(x, columns=list("abc")), pd.Series(y)),
    "memmap": lambda x, y, folder: (stored(folder, x), y),
    "dataset": lambda x, y, _: (Pairs(x, y.tolist()),),
    "loader": lambda x, y, _: (DataLoader(Pairs(x, y.tolist()), 20, True, drop_last=True),),
    "batches": lambda x, y, _: ([(x[:30], y[:30]), (x[30:], y[30:])],),
    "dict": lambda x, y, _: (
        Pairs([{"x": a, "label": b} for a, b in zip(x, y.tolist(), strict=True)]),
        "label",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_fit_on_raw_data_is_the_fit_on_prepared_data_with_the_same_random_numbers(form, tmp_path):
    net = lambda: Unpacking() if form == "dict" else None  # noqa: E731
    torch.manual_seed(0)
    plain = build(3, "cross_entropy", net=net())
    fit(plain, *FORMS[form](SCALED, IDS, tmp_path), epochs=2)
    expected_state = torch.get_rng_state()
    torch.manual_seed(0)
    model = fit(classifier(net=net()), *FORMS[form](X, NAMES, tmp_path), epochs=2)

    assert torch.equal(torch.get_rng_state(), expected_state)
    assert_same_weights(model, plain)
    labels = model.predict_labels(X, verbose=0)
    assert labels.tolist() == np.unique(NAMES)[predict(plain, SCALED).argmax(1)].tolist()


class Unpacking(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)

    def forward(self, x):
        return super().forward(x)


def test_every_way_in_applies_the_preprocessors_and_answers_in_the_targets_units():
    plain = fit(build(), SCALED, TARGET.transform(PRICES[:, None]))
    model = fit(regressor(metrics=["mae"]), X, PRICES)
    expected = TARGET.inverse_transform(predict(plain, SCALED).astype(float))

    answers = [
        predict(model, X),
        predict(model, DataLoader(Pairs(X), 7)),
        np.concatenate([predict(model, X[row : row + 1]) for row in range(48)]),
        model.predict_on_batch(X),
        np.concatenate(list(model.iter_predict(X, 5))),
        model(X).numpy(force=True),
    ]
    for answer in answers:
        np.testing.assert_allclose(answer, expected, rtol=1e-5)
    errors = expected[:, 0] - PRICES
    scores = [np.mean(errors**2) / TARGET.var_[0], np.abs(errors).mean()]
    assert model.evaluate(X, PRICES, verbose=0) == pytest.approx(scores, rel=1e-4)
    assert model.test_on_batch(X, PRICES) == pytest.approx(scores, rel=1e-4)
    assert model.train_on_batch(X, PRICES) == pytest.approx(scores, rel=1e-4)
    logs = model.fit(X, PRICES, validation_sets={"a": Pairs(X, PRICES)}, verbose=0).history
    assert logs["val_a_mae"][0] == pytest.approx(model.evaluate(X, PRICES, verbose=0)[1], rel=1e-4)


def test_gradients_reach_the_raw_inputs_of_a_call():
    model = fit(regressor(net=nn.Linear(3, 1)), X, PRICES)
    x = torch.tensor(X[:1], dtype=torch.float32, requires_grad=True)
    model(x).sum().backward()
    expected = model.get_weights()[0] * TARGET.scale_ / SCALER.scale_
    np.testing.assert_allclose(x.grad, expected, rtol=1e-4)


def relative(y_true, y_pred):
    return ((y_pred.flatten() - y_true) / y_true).square().mean() * 100


class OwnLoss(kt.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None):
        assert torch.equal(self(x), y_pred)
        return relative(y, y_pred)


class OwnStep(kt.Model):
    def train_step(self, batch):
        x, y = batch
        self.update(loss := self.compute_loss(x, y, self(x)))
        return {"loss": loss}

    def predict_step(self, batch):
        return self(batch)


class Unscaling(nn.Module):
    def forward(self, x):
        return x * TARGET.scale_[0] + TARGET.mean_[0]


@pytest.mark.parametrize(
    ("loss", "cls"),
    [(relative, kt.Model), ("mape", kt.Model), (relative, OwnLoss), (relative, OwnStep)],
)
def test_a_loss_that_goes_by_more_than_the_error_gets_the_targets_units(loss, cls):
    plain = build(loss=loss, metrics=["mae"])
    plain.module.append(Unscaling())
    fit(plain, SCALED, PRICES, epochs=2)
    model = fit(regressor(loss=loss, metrics=["mae"], cls=cls), X, PRICES, epochs=2)

    assert_same_weights(model, plain)
    np.testing.assert_allclose(predict(model, X), predict(plain, SCALED), rtol=1e-5)
    expected = plain.evaluate(SCALED, PRICES, verbose=0)
    assert model.evaluate(X, PRICES, verbose=0) == pytest.approx(expected, rel=1e-3)


def test_a_penalty_added_in_compute_loss_leaves_the_compiled_loss_standardised():
    class Penalised(kt.Model):
        def compute_loss(self, *arguments):
            return super().compute_loss(*arguments) + 0.0

    assert_same_weights(fit(regressor(cls=Penalised), X, PRICES), fit(regressor(), X, PRICES))


def test_a_metric_sees_a_target_of_zero_as_zero():
    def zeros(y_true, y_pred):
        return (y_true == 0).float().mean()

    y = np.where(np.arange(48) % 4, PRICES, 0)
    assert fit(regressor(metrics=[zeros]), X, y).evaluate(X, y, verbose=0)[1] == 0.25


def test_each_targets_quantiles_are_in_its_own_units():
    net = nn.Sequential(nn.Linear(3, 4), nn.Unflatten(1, (2, 2)))
    y = np.stack([PRICES, X[:, 2]], 1)
    model = fit(regressor(net=net, loss=kt.losses.Quantile([0.1, 0.9])), X, y)
    raw = predict(kt.Model(net), SCALED)
    expected = raw * y.std(0)[:, None] + y.mean(0)[:, None]
    np.testing.assert_allclose(predict(model, X), expected, rtol=1e-5)


class Shop(nn.Module):
    def __init__(self):
        super().__init__()
        self.city, self.linear = nn.Embedding(5, 4), nn.Linear(3, 4)

    def forward(self, city, numbers):
        hidden = self.city(city) + self.linear(numbers)
        return {"kind": hidden[:, :3], "price": hidden[:, 3]}


def shop(**arguments):
    torch.manual_seed(0)
    return build(
        net=Shop(),
        loss={"kind": "cross_entropy", "price": "mse"},
        metrics={"price": "mae"},
        **{
            "preprocessor": {"city": Lookup(), "numbers": Standardize()},
            "target_preprocessor": {"kind": Labels(), "price": Standardize()},
        }
        | arguments,
    )


SHOP = {"city": CITIES, "numbers": X}, {"kind": NAMES, "price": PRICES}


def test_nested_preprocessors_go_with_the_parts_of_the_data():
    plain = shop(preprocessor=None, target_preprocessor=None)
    x = {"city": LabelEncoder().fit_transform(CITIES) + 1, "numbers": SCALED}
    y = {"kind": IDS, "price": TARGET.transform(PRICES[:, None])[:, 0]}
    fit(plain, x, y, class_weight={"kind": {2: 3.0}})
    model = fit(shop(), *SHOP, class_weight={"kind": {"owl": 3.0}})

    assert_same_weights(model, plain)
    ours, theirs = predict(model, SHOP[0]), predict(plain, x)
    np.testing.assert_allclose(ours["kind"], theirs["kind"], atol=1e-4)
    np.testing.assert_allclose(ours["price"], Unscaling()(theirs["price"]), rtol=1e-5)
    labels = model.predict_labels(SHOP[0], verbose=0)
    assert list(labels) == ["kind"]
    assert (labels["kind"] == np.unique(NAMES)[theirs["kind"].argmax(1)]).all()


def states(model):
    return pickle.dumps([model.preprocessor.state_dict(), model.target_preprocessor.state_dict()])


FIRST_36 = {
    "split": lambda x, y: {"x": x, "y": y, "validation_split": 0.25},
    "split dataset": lambda x, y: {"x": Pairs(x, y), "validation_split": 0.25},
    "split tensors": lambda x, y: {
        "x": TensorDataset(torch.tensor(x), torch.tensor(y)),
        "validation_split": 0.25,
    },
    "arrays": lambda x, y: {"x": x[:36], "y": y[:36], "validation_data": (x[36:], y[36:])},
    "loaders": lambda x, y: {
        "x": DataLoader(Pairs(x, y), 8, sampler=SubsetRandomSampler(range(36))),
        "validation_data": DataLoader(Pairs(x[36:], y[36:]), 8),
    },
    "weighted loader": lambda x, y: {
        "x": DataLoader(Pairs(x, y), 8, sampler=WeightedRandomSampler([1] * 36 + [0] * 12, 16))
    },
    "sampler": lambda x, y: {
        "x": x,
        "y": y,
        "loader_options": {"sampler": SubsetRandomSampler(range(36))},
    },
}


@pytest.mark.parametrize("way", FIRST_36)
def test_rows_that_are_held_out_change_no_adapted_state(way):
    x, y = X.copy(), PRICES.copy()
    x[36:], y[36:] = 1e4, 0
    first, second = (fit(regressor(), **FIRST_36[way](*data)) for data in [(X, PRICES), (x, y)])

    assert states(first) == states(second)
    np.testing.assert_allclose(first.preprocessor.mean, X[:36].mean(0), rtol=1e-12)
    np.testing.assert_allclose(first.target_preprocessor.scale, PRICES[:36].std(), rtol=1e-12)


@pytest.mark.parametrize("form", ["arrays", "dataset"])
def test_rows_sorted_by_name_are_split_class_by_class_before_adapting(form):
    model = fit(classifier(), *FORMS[form](X, np.sort(NAMES), None), validation_split=0.25)
    training = np.arange(48) % 16 < 12
    np.testing.assert_allclose(model.preprocessor.mean, X[training].mean(0), rtol=1e-12)
    plain = build(3, "cross_entropy")
    fit(plain, StandardScaler().fit(X[training]).transform(X), np.sort(IDS), validation_split=0.25)
    assert model.history.history["val_loss"] == pytest.approx(
        plain.history.history["val_loss"], 0.05
    )


def test_a_target_with_a_weight_of_zero_is_left_out_of_the_statistics():
    weights = (np.arange(48) >= 5).astype(float)
    model = fit(regressor(), X, np.where(weights, PRICES, -1e9), sample_weight=weights)
    np.testing.assert_allclose(model.target_preprocessor.mean, PRICES[5:].mean())


def test_an_ignore_index_that_labels_would_renumber_is_refused():
    model = classifier()
    model.compile("sgd", "cross_entropy", ignore_index=-1)
    with pytest.raises(ValueError, match="would be trained on"):
        fit(model, X, IDS - 1)
    model.compile("sgd", "cross_entropy", ignore_index=0)
    assert fit(model, X, IDS * 5).target_preprocessor.width == 3


def test_a_later_fit_leaves_them_as_they_are():
    model = fit(regressor(), X, PRICES)
    before = states(model)
    assert states(fit(model, X * 1.01, PRICES + 100)) == before


def test_one_preprocessor_in_two_places_adapts_to_both():
    shared = Standardize()
    fit(build(3, preprocessor=shared, target_preprocessor=shared), X, X + 1)
    np.testing.assert_allclose(shared.mean, X.mean(0) + 0.5)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from zip(X, PRICES, strict=True)


def test_data_that_cannot_be_read_to_its_end_twice_needs_adapt():
    batches, model = iter([(X, PRICES)]), regressor()
    with pytest.raises(ValueError, match=r"read only once.*adapt\(rows\)"):
        fit(model, batches)
    with pytest.raises(ValueError, match="may never end"):
        fit(model, Endless(), steps_per_epoch=2)
    model.preprocessor.adapt(X)
    model.target_preprocessor.adapt(iter([(X, PRICES)]), part=1)
    assert_same_weights(fit(model, batches), fit(regressor(), X, PRICES, batch_size=48))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: predict(model, X[:2]),
        lambda model: model.predict_on_batch(X),
        lambda model: model(X),
        lambda model: model.evaluate(X, PRICES),
        lambda model: model.train_on_batch(X, PRICES),
    ],
)
def test_a_call_before_adapting_is_an_error(call):
    with pytest.raises(RuntimeError, match="Standardize.* not been adapted"):
        call(regressor())


UNSEEN = np.array([*NAMES[:-1], "fox"])
FRAME = pd.DataFrame(X, columns=["size", "age", "rate"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": UNSEEN, "validation_split": 0.25}, "label 'fox' is not among"),
        ({"validation_data": (X, UNSEEN)}, "label 'fox' is not among"),
        ({"validation_data": DataLoader(Pairs(X, UNSEEN.tolist()), 8)}, "label 'fox' is not among"),
        (
            {"x": FRAME, "validation_data": (FRAME[["size", "age"]], NAMES)},
            r"lacks the columns \['rate'\]",
        ),
        ({"validation_data": [(X[:, :2], NAMES)]}, "adapted to 3 features"),
        ({"x": np.where(X > 1100, np.nan, X)}, "x holds NaN"),
        ({"x": np.where(X > 1100, np.inf, X)}, "infinity"),
        ({"x": CITIES}, "takes numbers"),
        ({"x": (X, X)}, "several arrays, but it has one preprocessor"),
        ({"y": [None] * 48}, "no classes"),
        ({"y": [None, *NAMES[1:]]}, "y holds NaN"),
        ({"y": PRICES}, "Standardize is for measurements"),
        ({"y": None}, "nothing to adapt to"),
        ({"class_weight": {"owls": 2.0}}, "Did you mean 'owl'"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_as_it_was(arguments, message):
    model = classifier()
    with pytest.raises((ValueError, TypeError), match=message):
        fit(model, **{"x": X, "y": NAMES} | arguments)
    assert_same_weights(model, classifier(), 0)
    assert not model.preprocessor.adapted
    assert not model.target_preprocessor.adapted


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(TypeError, match=r"preprocessing\.Text\(\)"):
        fit(build(), ["a fine film", "a dull film"], [1.0, 0.0])
    with pytest.raises(TypeError, match=r"preprocessing\.Labels\(\)"):
        fit(build(), X, NAMES)
    with pytest.raises(TypeError, match=r"Build one: Standardize\(\)"):
        build(preprocessor=Standardize)
    with pytest.raises(TypeError, match="subclass Preprocessor"):
        build(preprocessor=StandardScaler())
    with pytest.raises(ValueError, match=r"lacks \['city'\]"):
        fit(shop(), {"numbers": X}, SHOP[1])
    with pytest.raises(ValueError, match="cannot go through Standardize"):
        fit(regressor(loss="binary_cross_entropy"), X, IDS % 2)
    with pytest.raises(ValueError, match="is a regressor"):
        fit(regressor(), X, PRICES).predict_labels(X)


def test_a_frames_columns_go_by_name():
    model = fit(regressor(), FRAME, PRICES)
    shuffled = FRAME[["rate", "size", "age"]].assign(note="not an input")
    np.testing.assert_array_equal(predict(model, shuffled), predict(model, FRAME))
    np.testing.assert_array_equal(predict(model, X), predict(model, FRAME))


def test_class_weight_goes_by_label_even_where_labels_are_numbers():
    plain = fit(build(3, "cross_entropy"), SCALED, IDS, class_weight={0: 4.0})
    assert_same_weights(fit(classifier(), X, NAMES, class_weight={"cat": 4.0}), plain)
    assert_same_weights(fit(classifier(), X, IDS + 1, class_weight={1: 4.0}), plain)


@pytest.mark.parametrize(
    ("loss", "scores", "expected"),
    [
        ("cross_entropy", [[0.0, 2.0, 1.0], [3.0, 1.0, 0.0]], [1, 0]),
        ("binary_cross_entropy", [[0.2], [-0.2]], [1, 0]),
        (nn.BCELoss(), [[0.6], [0.2]], [1, 0]),
        ("hinge", [[0.2], [-0.2]], [1, 0]),
        ("binary_cross_entropy", [[0.2, -1.0, 3.0]], [[1, 0, 1]]),
        (nn.CrossEntropyLoss(), [[[0.0, 1.0, 1.0], [1.0, 0.0, 0.0]]], [[1, 0, 0]]),
    ],
)
def test_predict_labels_reads_the_output_as_the_loss_does(loss, scores, expected):
    model = kt.Model(nn.PReLU(init=1.0))
    model.compile("sgd", loss)
    assert model.predict_labels(scores, verbose=0).tolist() == expected


@pytest.mark.cpu_only
def test_the_classes_of_an_image_folder_go_by_name(tmp_path):
    image = pytest.importorskip("PIL.Image")
    for name, shade in [("day", 250), ("night", 5)]:
        (tmp_path / name).mkdir()
        for index in range(3):
            image.new("RGB", (2, 2), (shade + index,) * 3).save(tmp_path / name / f"{index}.png")
    images = kt.utils.image_dataset_from_directory(tmp_path, image_size=(2, 2))
    net = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    model = build(loss="cross_entropy", net=net, preprocessor=Standardize(axis=1))
    fit(model, images, epochs=10, class_weight={"night": 2.0})
    assert model.predict_labels(images, verbose=0).tolist() == ["day"] * 3 + ["night"] * 3


@pytest.mark.filterwarnings("ignore:The loss fell")
def test_summary_and_the_rate_finder_take_raw_data():
    model, lines = classifier(), []
    sweep = model.find_learning_rate(X, NAMES, start=1e-3, end=100, steps=30)
    expected = build(3, "cross_entropy").find_learning_rate(
        SCALED, IDS, start=1e-3, end=100, steps=30
    )
    assert sweep.losses[:10] == pytest.approx(expected.losses[:10], rel=1e-3)
    model.summary(X[:2], print_fn=len)
    assert not model.preprocessor.adapted

    model = fit(shop(), *SHOP)
    model.summary(print_fn=lines.append)
    model.summary({"city": CITIES[:2], "numbers": X[:2]}, print_fn=lines.append)
    assert "(1, 4)" in lines[0]
    assert "(2, 4)" in lines[1]


class Padded(Preprocessor):
    takes, gives_ids, fixed_shape = "arrays", True, False

    def transform(self, rows):
        longest = max(map(len, rows))
        return torch.tensor([[1.0] * len(row) + [0.0] * (longest - len(row)) for row in rows])


def test_a_preprocessor_that_pads_to_the_batch_gets_one_batch_at_a_time():
    words = ["a", "bb", "ccc", "dddd", "e"]
    model = kt.Model(nn.Identity(), preprocessor=Padded())
    for data in (words, Pairs(words)):
        assert [one.shape for one in model.iter_predict(data, 2)] == [(2, 2), (2, 4), (1, 1)]


def assert_same_answers(first, second):
    np.testing.assert_equal(predict(first, SHOP[0]), predict(second, SHOP[0]))
    np.testing.assert_equal(*(one.predict_labels(SHOP[0], verbose=0) for one in (first, second)))


def test_files_checkpoints_and_copies_hold_the_preprocessors(tmp_path):
    model = fit(shop(), *SHOP, callbacks=[ModelCheckpoint(tmp_path / "checkpoint.h5")])
    model.save(tmp_path / "model.h5")
    for name in ("model.h5", "checkpoint.h5"):
        assert_same_answers(kt.load_model(tmp_path / name), model)
    assert_same_answers(shop().load(tmp_path / "model.h5"), model)
    assert_same_answers(kt.Model(Shop()).load(tmp_path / "model.h5"), model)
    assert_same_answers(pickle.loads(pickle.dumps(model)), model)
    assert_same_answers(copy.deepcopy(model), model)


@pytest.mark.parametrize("name", ["w.weights.h5", "w.pt", "w.safetensors", "model.h5"])
def test_load_weights_restores_the_preprocessors_or_raises(name, tmp_path):
    model = fit(shop(), *SHOP)
    (model.save if name == "model.h5" else model.save_weights)(tmp_path / name)
    fresh = shop()
    assert fresh.load_weights(tmp_path / name) == []
    assert_same_answers(fresh, model)

    bare = shop(target_preprocessor=None)
    with pytest.raises(kt.LoadError, match="trained with the preprocessors"):
        bare.load_weights(tmp_path / name)
    assert_same_weights(bare, shop(), 0)
    assert len(bare.load_weights(tmp_path / name, strict=False)) == 2


def test_a_new_head_keeps_the_inputs_statistics_and_not_the_old_classes(tmp_path):
    fit(classifier(), X, NAMES).save_weights(tmp_path / "w.h5")
    model = build(2, "cross_entropy", preprocessor=Standardize(), target_preprocessor=Labels())
    assert "the preprocessor of y" in model.load_weights(tmp_path / "w.h5", strict=False)
    fit(model, X + 1, ["no", "yes"] * 24)
    np.testing.assert_allclose(model.preprocessor.mean, X.mean(0))


class Clipped(Preprocessor):
    def __init__(self, scaler=None):
        self.scaler = scaler

    def reset_state(self):
        self.highest = 0.0

    def update_state(self, rows):
        self.highest = max(self.highest, rows.max().item())

    def transform(self, rows):
        return rows / self.highest


def test_a_users_preprocessor_is_saved_and_weights_files_stay_plain(tmp_path):
    model = fit(build(preprocessor=Clipped()), X, SCALED[:, 0])
    model.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(
        predict(kt.load_model(tmp_path / "model.h5"), X), predict(model, X)
    )
    model.preprocessor.scaler = Pairs()
    with pytest.raises(TypeError, match="only plain data, but the Clipped of x"):
        model.save_weights(tmp_path / "w.h5")
    assert not (tmp_path / "w.h5").exists()


class Crash(Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if (self.fit_state.epoch, batch) == (1, 2) and self.armed:
            raise KeyboardInterrupt


def run(model, folder, armed, *data):
    crash = Crash()
    crash.armed = armed
    callbacks = [BackupAndRestore(folder, save_freq=1), crash]
    return fit(model, *data, batch_size=8, epochs=3, validation_split=0.25, callbacks=callbacks)


def test_a_model_with_preprocessors_resumes_to_the_same_bits(tmp_path):
    whole = run(shop(), tmp_path / "whole", False, *SHOP)
    with pytest.raises(KeyboardInterrupt):
        run(shop(), tmp_path / "cut", True, *SHOP)

    with pytest.raises(ValueError, match=r"values differ in x\['numbers'\]"):
        run(shop(), tmp_path / "cut", False, SHOP[0] | {"numbers": X * 2}, SHOP[1])
    edited = shop(preprocessor={"city": Lookup(9), "numbers": Standardize()})
    with pytest.raises(ValueError, match="max_tokens=9"):
        run(edited, tmp_path / "cut", False, *SHOP)
    resumed = run(shop(), tmp_path / "cut", False, *SHOP)
    assert_same_weights(resumed, whole, 0)
    assert_same_answers(resumed, whole)
    assert resumed.history.history == whole.history.history


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.usefixtures("forked_workers")
def test_two_workers_give_the_result_of_one():
    one = fit(shop(), *SHOP, epochs=2, validation_split=0.25)
    two = fit(shop(device=["cpu", "cpu"]), *SHOP, epochs=2, validation_split=0.25)
    assert_same_weights(two, one)
    np.testing.assert_allclose(*(predict(m, SHOP[0])["price"] for m in (one, two)), rtol=1e-5)
    assert two.history.history["val_price_mae"] == pytest.approx(
        one.history.history["val_price_mae"], 1e-4
    )


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.parametrize("loss", ["mse", relative])
def test_a_compiled_step_gives_the_eager_result(loss):
    eager, compiled = (
        fit(regressor(loss=loss, metrics=["mae"], jit=jit), X, PRICES, batch_size=8, epochs=2)
        for jit in (False, True)
    )
    assert_same_weights(compiled, eager)
    assert compiled.history.history["mae"] == pytest.approx(eager.history.history["mae"], rel=1e-4)
