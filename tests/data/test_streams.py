"""Datasets, loaders and other iterables of batches."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_iris
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import kerastorch as kt
from tests.plain import Echo, assert_same_weights, compiled, mlp, plain_loop, table


class Samples(Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Flow(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def __len__(self):
        return len(self.loader)


class Recorder(Echo):
    def __init__(self):
        super().__init__()
        self.seen = {True: [], False: []}

    def forward(self, x):
        self.seen[self.training] += x.flatten().tolist()
        return super().forward(x)


def numbered(count=None):
    numbers = itertools.count() if count is None else range(count)
    return ((np.array([float(n)]), np.array([float(n)])) for n in numbers)


def pairs(x, y):
    return zip(x, y, strict=True)


SOURCES = {
    "dataset": lambda x, y: (Samples(pairs(x, y)), 4),
    "numpy samples": lambda x, y: (Samples(pairs(x.double().numpy(), y.tolist())), 4),
    "tensor dataset": lambda x, y: (TensorDataset(x, y), 4),
    "iterable dataset": lambda x, y: (Flow(pairs(x, y)), 4),
    "loader": lambda x, y: (DataLoader(TensorDataset(x, y), 4), None),
    "wrapper": lambda x, y: (Wrapper(DataLoader(TensorDataset(x, y), 4)), None),
    "list of batches": lambda x, y: (list(pairs(x.split(4), y.split(4))), None),
    "numpy batches": lambda x, y: (
        [(a.double().numpy(), b.tolist()) for a, b in pairs(x.split(4), y.split(4))],
        None,
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_stream_trains_validates_and_predicts_as_a_plain_loop(source):
    module, (x, y) = mlp(), table(10)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters())
    plain_loop(reference, optimizer, lambda r: F.cross_entropy(reference(x[r]), y[r]), 10, 4, 2)

    model, (data, batch_size) = compiled(module, "adam", "cross_entropy"), SOURCES[source](x, y)
    history = model.fit(data, None, batch_size, 2, 0, validation_data=data, shuffle=False)

    assert_same_weights(module, reference)
    output = reference(x).detach()
    assert history.history["val_loss"][1] == pytest.approx(F.cross_entropy(output, y).item())
    torch.testing.assert_close(model.predict(data, batch_size, 0), output.numpy())


def test_steps_per_epoch_goes_on_where_the_last_epoch_stopped():
    model = compiled(Recorder(), "sgd", "mse")
    marks = kt.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.module.seen[True].append("|"))
    model.fit(numbered(6), epochs=2, steps_per_epoch=3, verbose=0, callbacks=[marks])
    assert model.module.seen[True] == [0, 1, 2, "|", 3, 4, 5, "|"]


def test_steps_per_epoch_starts_arrays_again_when_they_run_out():
    model, x = compiled(Recorder(), "sgd", "mse"), torch.arange(3.0)
    model.fit(x, x, 1, 2, 0, steps_per_epoch=2, shuffle=False)
    assert model.module.seen[True] == [0, 1, 2, 0]


def test_endless_generators_work_with_steps():
    model = compiled(Recorder(), "sgd", "mse")
    options = {"steps_per_epoch": 2, "validation_data": numbered(), "validation_steps": 1}
    model.fit(numbered(), epochs=2, verbose=0, **options)
    assert model.module.seen == {True: [0, 1, 2, 3], False: [0, 1]}
    assert model.evaluate(numbered(), steps=2, verbose=0) == 0
    assert model.predict(numbered(), steps=2, verbose=0).tolist() == [0, 1]


def test_a_source_that_is_empty_in_epoch_2_is_an_error():
    model = compiled(Echo(), "sgd", "mse")
    with pytest.raises(ValueError, match="only once"):
        model.fit(numbered(3), epochs=2, verbose=0)
    assert model.history.epoch == [0]
    with pytest.raises(ValueError, match="only once"):
        model.fit([1.0], [1.0], epochs=2, verbose=0, validation_data=numbered(3))


def test_a_stream_with_no_length_shows_its_total_as_unknown(capsys):
    data = Flow(pairs(*table(10)))
    compiled(mlp(), "sgd", "cross_entropy").fit(data, batch_size=4, validation_data=data)
    assert "3/?" in capsys.readouterr().out


@pytest.mark.parametrize("container", ["dataset", "loader", "arrays"])
def test_y_names_the_target_of_dict_samples_in_fit_validation_and_predict(container):
    data = Samples({"image": float(n), "landmarks": 10.0} for n in range(4))
    if container == "loader":
        data = DataLoader(data, 3)
    elif container == "arrays":
        data = {"image": np.arange(4.0), "landmarks": np.full(4, 10.0)}
    model = compiled(Recorder(), "sgd", "mae", learning_rate=0)
    logs = model.fit(data, "landmarks", validation_data=data, shuffle=False, verbose=0).history
    assert model.module.seen == {True: [0, 1, 2, 3], False: [0, 1, 2, 3]}
    assert logs["loss"] == logs["val_loss"] == [8.5]
    assert model.predict(data, verbose=0).tolist() == [0, 1, 2, 3]
    assert model.evaluate(data, verbose=0) == 8.5


def test_a_target_key_that_is_not_there_lists_the_keys():
    with pytest.raises(ValueError, match=r"'label'.*\['image', 'target'\]"):
        compiled(Echo(), "sgd", "mse").fit(Samples([{"image": 1.0, "target": 1.0}]), "label")


@pytest.mark.parametrize("options", [{"shuffle": True}, {"drop_last": True}])
def test_predict_gives_every_row_in_order_whatever_the_loader_does(options):
    x = torch.arange(10.0)
    loader = DataLoader(TensorDataset(x, x), 4, **options)
    assert kt.Model(Echo()).predict(loader, verbose=0).tolist() == x.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": torch.utils.data.SubsetRandomSampler([1, 2, 3])},
        {"sampler": torch.utils.data.WeightedRandomSampler([1.0] * 10, 10)},
        {"batch_sampler": [[3, 1], [0]]},
    ],
)
def test_predict_warns_where_it_cannot_put_a_loaders_rows_in_order(options):
    with pytest.warns(UserWarning, match="order"):
        kt.Model(Echo()).predict(DataLoader(torch.arange(10.0), **options), verbose=0)


def test_a_collate_fn_serves_training_and_validation_and_a_sampler_only_training():
    def collate(samples):
        padded = pad_sequence(samples, batch_first=True)
        return padded, padded

    data = Samples(torch.full((n,), float(n)) for n in (1, 2, 3))
    model, options = compiled(Recorder(), "sgd", "mse"), {"collate_fn": collate, "sampler": [1, 0]}
    model.fit(data, None, 2, verbose=0, validation_data=data, loader_options=options)
    assert model.module.seen == {True: [2, 2, 1, 0], False: [1, 0, 2, 2, 3, 3, 3]}


def test_samples_of_different_shapes_name_collate_fn():
    with pytest.raises(RuntimeError, match="collate_fn"):
        kt.Model(Echo()).predict(Samples([torch.ones(1), torch.ones(2)]))


def test_a_packed_sequence_is_one_input():
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(1, 1)

        def forward(self, packed):
            return self.gru(packed)[1][0]

    module, packed, y = Last(), pack_sequence([torch.ones(3, 1), torch.ones(1, 1)]), torch.ones(2)
    expected = F.mse_loss(module(packed)[:, 0], y).item()
    model = compiled(module, "sgd", "mse")
    assert model.evaluate([(packed, y)], verbose=0) == pytest.approx(expected)
    assert model.predict([(packed, y)], verbose=0).shape == (2, 1)


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.random.rand(1)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_the_seed_reaches_loader_workers_and_each_draws_its_own_numbers():
    model, drawn = kt.Model(Echo()), []
    for _ in range(2):
        kt.set_random_seed(3)
        options = {"num_workers": 2, "multiprocessing_context": "fork"}
        drawn.append(model.predict(Noise(), 1, 0, loader_options=options).flatten().tolist())
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": torch.ones(20)}, "Leave y out"),
        ({"sample_weight": torch.ones(20)}, "Leave sample_weight out"),
        ({"batch_size": 8}, "batch_size=8 would do nothing"),
        ({"loader_options": {"num_workers": 1}}, "loader_options would do nothing"),
        ({"validation_split": 0.2}, "validation_data"),
        ({"x": list(pairs(*table()))}, "samples rather than batches"),
        ({"x": [(1, 2, 3, 4)], "y": "a"}, "dict samples"),
        ({"x": [(*table(), *table())]}, r"\(x, y, sample_weight\)"),
        ({"x": Samples([])}, "no rows"),
        ({"x": [(torch.full((2, 4), torch.nan), [0, 1])]}, "NaN"),
        ({"x": [table(), (torch.ones(1, 4), [7])]}, "label 7"),
        (
            {"x": Samples([0]), "batch_size": 2, "loader_options": {"batch_sampler": [[0]]}},
            "batch_sampler.*batch_size",
        ),
    ],
)
def test_arguments_that_do_not_suit_a_stream_are_an_error(arguments, message):
    model = compiled(mlp(), "sgd", "cross_entropy")
    with pytest.raises(ValueError, match=message):
        model.fit(**{"x": DataLoader(TensorDataset(*table()), 4), "verbose": 0, **arguments})


@pytest.mark.parametrize("as_dataset", [False, True])
def test_validation_split_takes_the_tail_before_shuffling(as_dataset):
    model, x = compiled(Recorder(), "sgd", "mse"), torch.arange(10.0)
    data = [Samples(pairs(x, x))] if as_dataset else [x, x]
    model.fit(*data, epochs=2, validation_split=0.3, verbose=0)
    assert sorted(model.module.seen[True]) == sorted([*range(7)] * 2)
    assert model.module.seen[False] == [7, 8, 9] * 2


def test_validation_split_takes_its_weights_along():
    model = compiled(Echo(), "sgd", "mae", learning_rate=0)
    logs = model.fit([0.0] * 2, [1, 1], validation_split=0.5, sample_weight=[2, 5], verbose=0)
    assert (logs.history["loss"], logs.history["val_loss"]) == ([2], [5])


@pytest.mark.parametrize("form", ["labels", "one-hot", "column", "targets", "function"])
def test_iris_as_shipped_warns_that_a_class_is_never_trained_on(form):
    x, y = load_iris(return_X_y=True)
    data = Samples(pairs(x, y))
    data.targets = y.tolist()
    arguments = {"one-hot": (x, np.eye(3)[y]), "column": (x, y[:, None]), "targets": (data,)}
    loss = (lambda p, y: F.cross_entropy(p, y)) if form == "function" else "cross_entropy"
    model = compiled(mlp(), "sgd", loss, ["accuracy"])
    with pytest.warns(UserWarning, match=r"\[2\].*never trained on.*Shuffle"):
        model.fit(*arguments.get(form, (x, y)), validation_split=1 / 3, verbose=0)


def test_a_split_that_validates_on_one_class_warns():
    model = compiled(mlp(), "sgd", "cross_entropy")
    with pytest.warns(UserWarning, match=r"\[0, 1\].*never validated"):
        model.fit(*load_iris(return_X_y=True), validation_split=0.2, verbose=0)


class Batches:
    """A Keras Sequence."""

    def __init__(self):
        self.x, self.read = torch.arange(6.0), []

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.read.append(index)
        return (self.x[2 * index : 2 * index + 2],) * 2

    def on_epoch_end(self):
        self.read.append("end")


def test_a_keras_sequence_gives_whole_batches_and_is_told_when_an_epoch_ends():
    model, batches = compiled(Echo(), "sgd", "mse"), Batches()
    model.fit(batches, epochs=4, verbose=0, validation_data=Batches())
    epochs = [tuple(batches.read[start : start + 4]) for start in range(0, 16, 4)]
    assert [(sorted(epoch[:3]), epoch[3]) for epoch in epochs] == [([0, 1, 2], "end")] * 4
    assert len(set(epochs)) > 1
    assert model.predict(batches, verbose=0).tolist() == [0, 1, 2, 3, 4, 5]


def test_labels_in_the_place_of_the_weights_get_a_warning():
    class Masked(Echo):
        def forward(self, ids, mask=None):
            return super().forward(ids if mask is None else ids * mask)

    ids, mask, labels = torch.ones(4, 2), torch.ones(4, 2), torch.arange(4)
    model = compiled(Masked(), "sgd", "mse")
    with pytest.warns(UserWarning, match=r"nest the inputs: \(\(ids, mask\), labels\)"):
        model.fit(TensorDataset(ids, mask, labels), verbose=0)
    model.fit(TensorDataset(ids, mask, labels.float()), verbose=0)
