"""Datasets, loaders and other iterables of batches."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import kerastorch as kt
from tests.support.plain import Echo, assert_same_weights, compiled, mlp, plain_loop, table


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


class Picks:
    """A sampler, or a batch sampler, of the user's."""

    def __init__(self, picks):
        self.picks = picks

    def __iter__(self):
        return iter(self.picks)


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"sampler": torch.utils.data.SubsetRandomSampler([4, 1, 3, 0])}, [4, 1, 3, 0]),
        ({"sampler": torch.utils.data.WeightedRandomSampler([1.0] * 5, 9)}, range(5)),
        ({"sampler": [3, 1, 3], "drop_last": True}, [3, 1, 3]),
        ({"sampler": Picks([4, 2, 0, 1, 3])}, range(5)),
        ({"sampler": Picks([1, 3, 4])}, [1, 3, 4]),
        ({"batch_sampler": [[3, 1], [0]]}, [3, 1, 0]),
        ({"batch_sampler": Picks([[3, 1], [0], [4, 2]])}, range(5)),
    ],
)
def test_predict_gives_a_samplers_rows_in_an_order_that_the_user_knows(options, rows):
    model, x = kt.Model(Echo()), torch.arange(5.0)
    size = {} if "batch_sampler" in options else {"batch_size": 2}
    assert model.predict(DataLoader(x, **size, **options), verbose=0).tolist() == [*rows]
    assert (model.predict(Doubling(x, **size, **options), verbose=0) / 2).tolist() == [*rows]
    assert model.predict(Samples(x), verbose=0, loader_options=options).tolist() == [*rows]


@pytest.mark.parametrize("picks", [[3, 1], itertools.cycle([0, 1])])
def test_predict_refuses_some_rows_in_an_order_that_only_the_sampler_knows(picks):
    with pytest.raises(ValueError, match="Picks picks 2 of 5 rows.*Subset"):
        kt.Model(Echo()).predict(DataLoader(torch.arange(5.0), sampler=Picks(picks)))


def dropping(kind, x):
    data = TensorDataset(x, torch.zeros_like(x))
    batches = torch.utils.data.BatchSampler(range(len(x)), 64, drop_last=True)
    return {
        "plain": lambda: DataLoader(data, 64, drop_last=True),
        "shuffled": lambda: DataLoader(data, 64, shuffle=True, drop_last=True),
        "too small for a batch": lambda: DataLoader(data, 128, drop_last=True),
        "iterable": lambda: DataLoader(Flow(data), 64, drop_last=True),
        "batch sampler": lambda: DataLoader(data, batch_sampler=batches),
        "sampler of batches": lambda: DataLoader(data, None, sampler=batches),
    }[kind]()


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "shuffled",
        "too small for a batch",
        "iterable",
        "batch sampler",
        "sampler of batches",
    ],
)
def test_drop_last_holds_only_for_training(kind):
    model, x = compiled(Echo(), "sgd", "mae", learning_rate=0), torch.arange(96.0)
    loader = dropping(kind, x)
    assert model.evaluate(loader, verbose=0) == pytest.approx(47.5)
    history = model.fit(x, x, validation_data=loader, verbose=0).history
    assert history["val_loss"] == [pytest.approx(47.5)]
    assert model.predict(loader, verbose=0).tolist() == x.tolist()
    assert sum(len(batch[0]) for batch in loader) < 96


def test_drop_last_among_the_loader_options_holds_only_for_training():
    model, x = compiled(Echo(), "sgd", "mae"), torch.arange(5.0)
    options = {"batch_size": 2, "verbose": 0, "loader_options": {"drop_last": True}}
    assert model.evaluate(x, 0 * x, **options) == 2
    assert model.predict(x, **options).tolist() == x.tolist()


def test_a_generator_that_runs_out_before_steps_per_epoch_is_an_error():
    with pytest.raises(ValueError, match="ran out after 2 of .*steps_per_epoch=3.*endless"):
        compiled(Echo(), "sgd", "mse").fit(numbered(2), steps_per_epoch=3, verbose=0)


def lengths(samples):
    if isinstance(samples[0], str | torch.Tensor):
        samples = [(one, 0) for one in samples]
    return tuple(torch.tensor([(len(one), float(label)) for one, label in samples]).T)


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: ("a" * n, 0),
        lambda n: ["a" * n, 0],
        lambda n: ([7] * n, 0),
        lambda n: (np.ones(n), 0),
        lambda n: "a" * n,
        torch.ones,
    ],
)
def test_any_list_with_a_collate_fn_is_a_dataset(sample):
    model, rows = compiled(Echo(), "sgd", "mae", learning_rate=0), [*map(sample, (1, 2, 6))]
    options = {"verbose": 0, "batch_size": 2, "loader_options": {"collate_fn": lengths}}
    history = model.fit(rows, validation_data=rows[:2], **options).history
    assert history["loss"] + history["val_loss"] == pytest.approx([3, 1.5])
    assert model.fit(rows, validation_split=0.3, **options).history["val_loss"] == [6]
    assert model.evaluate(rows, **options) == pytest.approx(3)
    assert model.predict(rows, **options).tolist() == [1, 2, 6]


def test_beside_a_dataset_a_validation_list_is_samples_only_if_it_cannot_be_batches():
    model, rows = compiled(Echo(), "sgd", "mae", learning_rate=0), [("a", 0), ("abc", 0)]
    options = {"verbose": 0, "loader_options": {"collate_fn": lengths}}
    for held_out in (rows, [lengths(rows)], ([1.0, 3.0], [0.0, 0.0])):
        history = model.fit(Samples(rows), validation_data=held_out, **options).history
        assert history["val_loss"] == [2]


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


class Summed(nn.Module):
    def forward(self, x):
        return x.sum(1)


SEQUENCES = [torch.arange(1.0, length + 1) for length in (2, 5, 3, 7, 1, 4)]


def sorted_copy(rows):
    return pad_sequence(sorted(rows, key=len, reverse=True), batch_first=True)


def sorted_in_place(rows):
    rows.sort(key=len, reverse=True)
    return pad_sequence([torch.ones(len(row)) for row in rows], batch_first=True)


@pytest.mark.parametrize("collate", [sorted_copy, sorted_in_place])
@pytest.mark.parametrize("is_loader", [True, False])
def test_predict_refuses_a_collator_that_sorts_and_its_advice_works(collate, is_loader):
    def predict(size):
        if is_loader:
            return model.predict(DataLoader(SEQUENCES, size, collate_fn=collate), verbose=0)
        return model.predict(SEQUENCES, size, loader_options={"collate_fn": collate}, verbose=0)

    model = kt.Model(Summed())
    with pytest.raises(ValueError, match="changes the order of its samples"):
        predict(3)
    assert predict(1).tolist() == [collate([row]).sum() for row in SEQUENCES]


def test_a_collator_may_sort_if_it_tells_the_module_how_and_sees_each_sample_once():
    class Unsorting(nn.Module):
        def forward(self, x, order):
            return x.sum(1)[order.argsort()]

    def collate(rows):
        seen.extend(map(len, rows))
        order = torch.tensor(list(map(len, rows))).argsort(descending=True)
        return {"x": sorted_copy(rows), "order": order}

    seen = []
    found = kt.Model(Unsorting()).predict(DataLoader(SEQUENCES, 3, collate_fn=collate), verbose=0)
    assert found.tolist() == [row.sum() for row in SEQUENCES]
    assert seen == list(map(len, SEQUENCES))
