"""An edit before a resume takes effect or is refused by name, and a look-alike resumes."""

import shutil
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import kerastorch as kt
from kerastorch.callbacks import BackupAndRestore, EarlyStopping, LambdaCallback
from tests.callbacks.test_backup import BACKUP, Crash, X, Y, assert_same_run, build


def fit(model, folder, *callbacks, after=None, stays=False, **options):
    """Crash `after` so many batches, if that is given."""
    data = {} if "x" in options else {"x": X, "y": Y}
    size = {} if isinstance(options.get("x"), DataLoader) else {"batch_size": 4}
    options = {"epochs": 3, "verbose": 0, **data, **size, **options}
    backup = [BackupAndRestore(folder, 2, delete_checkpoint=not stays)] if folder else []
    try:
        model.fit(callbacks=[Crash(after), *callbacks, *backup], **options)
    except KeyboardInterrupt:
        return model
    assert after is None
    return model


def assert_refused(folder, reason, model, *callbacks, **options):
    backup = (folder / BACKUP).read_bytes()
    before = {key: value.clone() for key, value in model.module.state_dict().items()}
    with pytest.raises(ValueError, match=reason):
        fit(model, folder, *callbacks, **options)
    assert (folder / BACKUP).read_bytes() == backup
    torch.testing.assert_close(model.module.state_dict(), before, rtol=0, atol=0)


class Rows(Dataset):
    def __init__(self, x=X, y=Y, change=lambda row: row):
        self.x, self.y, self.change = x, y, change

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.change(self.x[index]), self.y[index]


def noisy(row):
    return row + torch.randn(4)


def one_changed(values, place):
    values = values.clone()
    values[place] = (values[place] + 1) % 3
    return values


MANY = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(3000) % 3
UNITS = torch.tensor([1e6, 1, 1, 1])


def listed(labels):
    dataset = Rows(MANY, labels, noisy)
    dataset.targets = labels.tolist()
    return dataset


def many(x=MANY, y=LABELS):
    return {"x": x, "y": y, "batch_size": 1000}


def loaded(dataset, size=4, **options):
    return {"x": DataLoader(dataset, size, **options)}


OTHER_DATA = {
    "a loader's inputs": (loaded(Rows()), loaded(Rows(-X)), "other data.*differ in x"),
    "a dataset's length": ({"x": Rows()}, {"x": Rows(X[:9])}, "10 rows in the backup, 9 here"),
    "an augmented dataset's labels": (
        {"x": Rows(change=noisy)},
        {"x": Rows(y=Y.roll(1), change=noisy)},
        "differ in y",
    ),
    "one listed target": (
        loaded(listed(LABELS), 1000),
        loaded(listed(one_changed(LABELS, 7)), 1000),
        "differ in targets",
    ),
    "one label in a loader of tensors": (
        loaded(TensorDataset(MANY, LABELS), 1000),
        loaded(TensorDataset(MANY, one_changed(LABELS, 7)), 1000),
        "differ in y",
    ),
    "one value of an array": (many(), many(one_changed(MANY, (7, 2))), "differ in x"),
    "a small column beside a large one": (
        many(MANY * UNITS),
        many(MANY * UNITS * torch.tensor([1, 1, -1, 1])),
        "differ in x",
    ),
    "a subset": ({"x": Subset(Rows(), range(9))}, {"x": Subset(Rows(), range(1, 10))}, "split"),
    "a sampler's rows": (
        loaded(Rows(), 3, sampler=SubsetRandomSampler(range(9))),
        loaded(Rows(), 3, sampler=SubsetRandomSampler(range(1, 10))),
        "split",
    ),
    "a list as a sampler": (
        loaded(Rows(), 3, sampler=list(range(9))),
        loaded(Rows(), 3, sampler=list(range(1, 10))),
        "split",
    ),
    "arrays, and then a dataset": ({}, {"x": Rows(-X)}, "other data"),
    "validation arrays": (
        {"validation_data": (X, Y)},
        {"validation_data": (X, Y.roll(1))},
        "other validation data for val_loss.*differ in y",
    ),
    "a named validation set": (
        {"validation_sets": {"clean": Rows()}},
        {"validation_sets": {"clean": Rows(-X)}},
        "val_clean_loss",
    ),
    "validation_steps": (
        {"validation_data": (X, Y), "validation_steps": 1},
        {"validation_data": (X, Y), "validation_steps": 2},
        "validation_steps=1, which is 2 here",
    ),
}


@pytest.mark.parametrize("name", OTHER_DATA)
def test_other_data_is_refused_and_the_same_resumes(tmp_path, name):
    first, other, reason = OTHER_DATA[name]
    fit(build(), tmp_path, after=5, **first)
    assert_refused(tmp_path, reason, build(), **other)
    assert_same_run(fit(build(), tmp_path, **first), fit(build(), None, **first))


class Files(Dataset):
    """Gives its paths too, and opens something on first use, as datasets over HDF5 do."""

    def __init__(self, folder):
        self.paths, self.handle = sorted(folder.iterdir()), None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.handle = self.handle or object()
        return {"x": np.load(self.paths[index]), "path": str(self.paths[index])}, index % 3


def test_a_dataset_that_has_moved_resumes_and_is_not_opened_ahead_of_its_loader(tmp_path):
    def script(name, **options):
        dataset, seen = Files(tmp_path / name), []
        look = LambdaCallback(on_epoch_begin=lambda *_: seen.append(dataset.handle))
        data = loaded(dataset, collate_fn=collate)
        model = fit(build(), tmp_path / "backup", look, **data, **options)
        assert seen[0] is None
        return model

    def collate(samples):
        return torch.utils.data.default_collate([(one["x"], y) for one, y in samples])

    (tmp_path / "old").mkdir()
    for index, row in enumerate(X):
        np.save(tmp_path / "old" / f"{index}.npy", row.numpy())
    script("old", after=5)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert_same_run(script("new"), fit(build(), None, **loaded(Rows())))


class Flipped(Rows):
    def __init__(self, seed):
        super().__init__()
        self.draws = np.random.default_rng(seed)

    def __getitem__(self, index):
        return X[index] * (-1 if self.draws.random() < 0.5 else 1), Y[index]


def test_random_augmentation_resumes_whatever_its_generator_draws(tmp_path):
    def flip(row):
        return -row if torch.rand(()) < 0.1 else row

    for index, make in enumerate([Flipped, lambda seed: Rows(change=flip)]):
        fit(build(), tmp_path / str(index), after=5, x=make(0))
        model, counter = build(), Crash()
        torch.rand(5)
        fit(model, tmp_path / str(index), counter, x=make(1))
        assert counter.batches == 5


def test_recognising_a_dataset_changes_no_number_of_a_seeded_run(tmp_path):
    assert_same_run(fit(build(), tmp_path, x=Flipped(0)), fit(build(), None, x=Flipped(0)))


def test_a_dataset_that_training_has_changed_resumes_in_the_same_process(tmp_path):
    dataset, model, counter = Rows(), build(), Crash()
    harder = LambdaCallback(on_epoch_end=lambda *_: setattr(dataset, "x", dataset.x * 2))
    fit(model, tmp_path, harder, after=5, x=dataset)
    fit(model, tmp_path, harder, counter, x=dataset)
    assert counter.batches == 5


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)
        self.scale, self.heat, self.offset = 1.0, 8.0, torch.zeros(3)

    def forward(self, x):
        self.heat *= 0.9 if self.training else 1
        y = self.last(self.norm(self.first(x))) * self.scale / self.heat
        return y + self.offset.to(y.device)


EDITS = {
    "a number": lambda model: setattr(model.module, "scale", 2.0),
    "freeze": lambda model: model.freeze("first", "norm"),
    "requires_grad": lambda model: model.module.last.bias.requires_grad_(False),
    "the rate": lambda model: setattr(model, "learning_rate", 0.001),
    "loss_weights": lambda model: model.loss_weights.update(loss=3.0),
}


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect_at_the_backups_batch_and_lasts(tmp_path, name, same_model):
    def script(model):
        EDITS[name](model)
        return model

    first = fit(build(Scaled), tmp_path, after=5)
    fit(script(first if same_model else build(Scaled)), tmp_path, after=3)
    resumed = fit(script(build(Scaled)), tmp_path)
    unbroken, batches = build(Scaled), []

    def edit(batch, logs):
        batches.append(batch)
        if len(batches) == 4:
            script(unbroken)

    assert_same_run(resumed, fit(unbroken, None, LambdaCallback(on_train_batch_end=edit)))


def test_an_edit_can_be_taken_back(tmp_path):
    frozen = build(Scaled)
    frozen.freeze("norm")
    fit(frozen, tmp_path, after=5)
    resumed = fit(build(Scaled), tmp_path)
    assert resumed.module.norm.num_batches_tracked == 5
    assert (resumed.module.norm.weight != 1).all()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("heat", 4.0, "training changed.*module.heat: 8.0 in the file, 4.0 here"),
        ("offset", torch.ones(3), "other values in module.offset"),
    ],
)
def test_an_edit_that_cannot_take_effect_is_refused_by_name(tmp_path, name, value, reason):
    fit(build(Scaled), tmp_path, after=5)
    model = build(Scaled)
    setattr(model.module, name, value)
    assert_refused(tmp_path, reason, model)


def unseeded(process, table):
    torch.manual_seed(2**40 + process)  # As large as the seed that a process starts with.
    model = kt.Model(Scaled())
    model.module.register_buffer("table", table().to(model.device))
    model.compile("adam", "cross_entropy")
    return model


@pytest.mark.parametrize(
    "table",
    [
        lambda: torch.randn(3),
        lambda: torch.randperm(8),
        lambda: torch.randperm(99)[:20].sort().values,
        lambda: nn.functional.dropout(torch.ones(20)),
    ],
)
def test_a_random_tensor_of_a_script_with_no_seed_comes_from_the_backup(tmp_path, table):
    fit(unseeded(1, table), tmp_path, after=5)
    assert_same_run(fit(unseeded(2, table), tmp_path), fit(unseeded(1, table), None))


@pytest.mark.parametrize(
    "table", [lambda end: torch.tensor([0.485, 1, end]), lambda end: torch.linspace(1e-4, end, 99)]
)
def test_an_edit_to_a_tensor_that_cannot_be_random_is_refused_with_no_seed(tmp_path, table):
    fit(unseeded(1, lambda: table(0.02)), tmp_path, after=5)
    assert_refused(tmp_path, "other values in module.table", unseeded(2, lambda: table(0.03)))
    assert fit(unseeded(3, lambda: table(0.02)), tmp_path).history.epoch == [0, 1, 2]


def test_what_training_changed_after_the_backup_is_no_edit_in_the_interrupted_model(tmp_path):
    def late(model):
        def hook(batch, logs):
            if model.optimizer.state[model.module.last.bias]["step"] == 5:
                model.module.scale += 1
                model.freeze("first")

        return LambdaCallback(on_train_batch_end=hook)

    model = build(Scaled)
    fit(model, tmp_path, late(model), after=5)
    fit(model, tmp_path, late(model))
    unbroken = build(Scaled)
    assert_same_run(model, fit(unbroken, None, late(unbroken)))


@pytest.mark.parametrize(("before", "now"), [(9, 30), (None, 30), (30, None)])
def test_a_schedules_total_steps_takes_effect(tmp_path, before, now):
    def rates(total, folder, **options):
        model, seen = build(scheduler=kt.schedules.WarmupCosine(2, total_steps=total)), []
        note = LambdaCallback(on_train_batch_begin=lambda *_: seen.append(model.learning_rate))
        fit(model, folder, note, **options)
        return seen

    rates(before, tmp_path, after=5)
    assert rates(now, tmp_path) == rates(now, None)[4:]


def test_a_schedulers_setting_that_its_state_would_overwrite_is_refused(tmp_path):
    def with_milestone(epoch):
        def scheduler(optimizer):
            parts = [lr_scheduler.ConstantLR(optimizer, 1.0), lr_scheduler.StepLR(optimizer, 1)]
            return lr_scheduler.SequentialLR(optimizer, parts, [epoch])

        return build(scheduler=scheduler)

    fit(with_milestone(5), tmp_path, after=5)
    assert_refused(tmp_path, "schedule.*milestones.*5 in the file, 6 here", with_milestone(6))
    fit(with_milestone(5), tmp_path)


def test_a_best_score_is_not_resumed_in_the_other_direction(tmp_path):
    fit(build(), tmp_path, EarlyStopping("loss", patience=9, mode="min"), after=5)
    stopper = EarlyStopping("loss", patience=9, mode="max")
    losses = fit(build(), tmp_path, stopper).history.history["loss"]
    assert stopper.best == max(losses[1:])


def with_buffer():
    model = build()
    model.module.register_buffer("shift", torch.zeros(1, device=model.device))
    return model


def weighted(*weight):
    return build(loss=nn.CrossEntropyLoss(torch.tensor(weight) if weight else None))


@pytest.mark.parametrize(
    ("first", "other", "reason"),
    [
        (build, with_buffer, "shift"),
        (weighted, lambda: weighted(1.0, 2, 3), "loss's weight is only here"),
        (lambda: weighted(1.0, 2, 3), lambda: weighted(3.0, 2, 1), "other values in loss.weight"),
    ],
)
def test_a_backup_that_does_not_fit_is_not_taken_for_damaged(tmp_path, first, other, reason):
    backup = BackupAndRestore(tmp_path, 1, double_checkpoint=True)
    fit(first(), None, backup, after=5)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=reason) as caught:
        fit(other(), None, backup)
    assert "damaged" not in str(caught.value).replace(str(tmp_path), "")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert_same_run(fit(first(), None, backup), fit(first(), None))


@pytest.mark.parametrize("save_freq", [100, 2, "epoch", kt.Every(steps=100)])
def test_a_finished_job_trains_nothing_when_it_runs_again(tmp_path, save_freq):
    backup, counter = BackupAndRestore(tmp_path, save_freq, delete_checkpoint=False), Crash()
    first = fit(build(), None, backup)
    assert_same_run(fit(build(), None, backup, counter), first)
    assert counter.batches == 0


def test_a_finished_backup_does_not_pass_for_the_result_of_other_settings(tmp_path):
    fit(build(Scaled), tmp_path, stays=True)
    model = build(Scaled)
    model.module.scale = 2.0
    assert_refused(tmp_path, "finished run.*module.scale: 1.0 in the file, 2.0 here", model)
    assert_refused(tmp_path, "finished run.*batch_size", build(Scaled), batch_size=5)
    assert_refused(tmp_path, "finished run.*clipnorm", build(Scaled, clipnorm=1.0))
    assert fit(model, tmp_path, epochs=4).module.scale == 2


class Stateful(nn.Module):
    def __init__(self, first, name):
        super().__init__()
        self.lstm, self.out, self.name = nn.LSTM(4, 5), nn.Linear(5, 3), name
        self.first = first(torch.zeros(1, 5))
        self.reset()

    def reset(self):
        setattr(self, self.name, self.first)

    def forward(self, x):
        state = getattr(self, self.name)
        y, (h, c) = self.lstm(x, state and tuple(one.to(x.device) for one in state))
        setattr(self, self.name, (h.detach(), c.detach()))
        return self.out(y)


@pytest.mark.parametrize("same_model", [False, True])
@pytest.mark.parametrize("after", [5, 7])
@pytest.mark.parametrize(
    ("first", "name"), [(lambda zeros: None, "_state"), (lambda zeros: (zeros, zeros), "state")]
)
def test_a_stateful_lstm_resumes_bit_for_bit(tmp_path, first, name, after, same_model):
    def script(folder, model=None, **options):
        model = model or build(lambda: Stateful(first, name))
        reset = LambdaCallback(on_train_batch_end=lambda i, logs: i == 2 and model.module.reset())
        return fit(model, folder, reset, **options)

    interrupted = script(tmp_path, after=after)
    assert_same_run(script(tmp_path, interrupted if same_model else None), script(None))


@dataclass
class Totals:
    sum: float = 0.0


class Pair(NamedTuple):
    h: torch.Tensor
    c: int


class Remembering(nn.Module):
    """`step` changes what it holds, and returns a number that follows from that."""

    def __init__(self, held, step=lambda module: 1):
        super().__init__()
        self.first, self.last, self.held, self.step = nn.Linear(4, 5), nn.Linear(5, 3), held, step

    def forward(self, x):
        return self.last(self.first(x)) / (self.step(self) if self.training else 1)


def add_to(totals):
    totals.sum += 1
    return totals.sum


def count(module):
    module.held["calls"] += 1
    return module.held["calls"]


def next_pair(module):
    module.held = Pair(module.held.h + 1, 0)
    return module.held.h.item()


def read_clock(module):
    module.held = time.time()
    return 1


STATES = {
    "deque": (lambda: deque(maxlen=6), lambda m: m.held.append(1) or len(m.held)),
    "set": (set, lambda m: m.held.add(len(m.held)) or len(m.held)),
    "Counter": (Counter, count),
    "defaultdict": (lambda: defaultdict(int), count),
    "named tuple": (lambda: Pair(torch.zeros(()), 0), next_pair),
    "dataclass": (Totals, lambda m: add_to(m.held)),
    "namespace": (lambda: SimpleNamespace(sum=0), lambda m: add_to(m.held)),
    "objects in a list": (lambda: [Totals(), Totals()], lambda m: add_to(m.held[1])),
    "clock reading": (time.time, read_clock),
}


@pytest.mark.parametrize("name", STATES)
def test_what_training_changes_in_containers_and_objects_resumes(tmp_path, name):
    def script(folder, **options):
        first, step = STATES[name]
        return fit(build(lambda: Remembering(first(), step)), folder, **options)

    script(tmp_path, after=3)
    script(tmp_path, after=3)
    assert_same_run(script(tmp_path), script(None))


def test_an_objects_edit_takes_effect_unless_training_changes_that_value_too(tmp_path):
    def script(total, scale):
        held = SimpleNamespace(sum=total, scale=scale, mask=torch.full((2,), scale))
        return build(lambda: Remembering(held, lambda m: add_to(m.held)))

    fit(script(0, 1), tmp_path, after=5)
    assert_refused(tmp_path, "module.held.sum: 0 in the file, 100 here", script(100, 1))
    assert script(0, 2).load(tmp_path / BACKUP).module.held.sum == 0
    held = fit(script(0, 2), tmp_path).module.held
    assert (held.sum, held.scale, held.mask.tolist()) == (9, 2, [2, 2])


def test_spectral_norms_cached_weight_does_not_overwrite_the_parameter(tmp_path):
    def normed():
        return build(lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3))))

    fit(normed(), tmp_path, after=5)
    unbroken = fit(normed(), None)
    assert_same_run(fit(normed(), tmp_path), unbroken)
    unbroken.save(tmp_path / "model.h5")
    loaded = normed().load(tmp_path / "model.h5")
    assert torch.equal(loaded.module[0].weight_orig, unbroken.module[0].weight_orig)


@pytest.mark.parametrize("kind", [np.array, list])
def test_a_permutation_that_an_unseeded_script_draws_again_is_refused(tmp_path, kind):
    def script(seed):
        torch.manual_seed(2**40 + seed)
        model = kt.Model(Remembering(kind(torch.randperm(9).tolist())))
        model.compile("adam", "cross_entropy")
        return model

    fit(script(1), tmp_path, after=5)
    assert_refused(tmp_path, "other values in module.held", script(2))


def test_other_frozen_weights_are_refused(tmp_path):
    def pretrained(value):
        model = build(Scaled)
        nn.init.constant_(model.module.first.weight, value)
        model.freeze("first")
        return model

    fit(pretrained(0.1), tmp_path, after=5)
    assert_refused(tmp_path, "other values in module.first.weight", pretrained(0.2))
    assert_same_run(fit(pretrained(0.1), tmp_path), fit(pretrained(0.1), None))


@pytest.mark.parametrize("option", ["lr", "weight_decay"])
def test_an_option_that_is_edited_in_a_parameter_group_is_refused(tmp_path, option):
    fit(build(), tmp_path, after=5)
    model = build()
    model.optimizer.param_groups[0][option] = 0.5
    assert_refused(tmp_path, f"param_groups.*{option}.*0.5 here", model)


@pytest.mark.parametrize("edit", [{"batch_size": 5}, {"shuffle": False}])
def test_another_order_is_refused_in_the_middle_of_an_epoch(tmp_path, edit):
    fit(build(), None, BackupAndRestore(tmp_path, 1), after=4, batch_size=6)
    assert_refused(tmp_path, "middle of an epoch", build(), **{"batch_size": 6, **edit})


def test_other_labels_that_get_the_same_ids_are_refused(tmp_path):
    def script():
        model = build()
        model.target_preprocessor = kt.preprocessing.Labels()
        return model

    fit(script(), tmp_path, after=5, y=np.array(["a", "b", "c"])[Y])
    assert_refused(tmp_path, "differ in y", script(), y=np.array(["d", "e", "f"])[Y])
    assert fit(script(), tmp_path, y=[["a", "b", "c"][i] for i in Y]).history.epoch == [0, 1, 2]


@pytest.mark.parametrize("edit", [{"patience": 3}, {"min_delta": 0}, {}])
def test_a_run_that_stopped_early_goes_on_under_a_gentler_rule(tmp_path, edit):
    def script(folder, **rule):
        stopper = EarlyStopping("score", mode="min", **{"min_delta": 50, "patience": 1, **rule})
        score = LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=-epoch))
        return fit(build(), folder, score, stopper, stays=True, epochs=5)

    assert script(tmp_path).history.epoch == [0, 1]
    assert_same_run(script(tmp_path, **edit), script(None, **edit))


@pytest.mark.parametrize("wrap", [lambda dataset: {"x": dataset}, loaded])
@pytest.mark.parametrize("after", [3, 7])
def test_a_datasets_own_generator_resumes(tmp_path, wrap, after):
    fit(build(), tmp_path, after=after, **wrap(Flipped(0)))
    resumed = fit(build(), tmp_path, **wrap(Flipped(0)))
    assert_same_run(resumed, fit(build(), None, **wrap(Flipped(0))))


@pytest.mark.parametrize("after", [None, 5])
def test_a_backup_does_not_pass_for_the_run_of_another_seed(tmp_path, after):
    def seeded(seed):
        model = build()
        torch.manual_seed(seed)
        return model

    fit(seeded(1), tmp_path, after=after, stays=True)
    assert_refused(tmp_path, "another seed .1 in the file, 2 here", seeded(2))
    assert fit(seeded(2**40), tmp_path).history.epoch == [0, 1, 2]
