"""Runs that must end the same on any number of workers.

`python -m tests.devices.scenarios FOLDER NAME...` runs them under torchrun, and each worker writes
what it got. All are in float64, so that "to rounding" can be strict,
but for the convolutional net, since only float32 runs channels-last.
"""

import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import kerastorch as kt
from kerastorch import callbacks
from kerastorch._devices.workers import leave
from tests.support import keras_classes as of_keras


def data(rows=23):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(3, (rows,), generator=generator)
    return x, y, torch.rand(rows, generator=generator, dtype=torch.float64) * 3


def network():
    kt.set_random_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()


def outcome(model, **more):
    return {"weights": model.module.state_dict(), "history": model.history.history, **more}


class Rows(Dataset):
    def __init__(self, *tensors):
        self.tensors, self.seen = tensors, []

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        self.seen.append(index)
        return tuple(tensor[index] for tensor in self.tensors)


class Shuffled(IterableDataset):
    """Knows nothing of workers, and shuffles with the global generator."""

    def __iter__(self):
        x, y, _ = data()
        return ((x[row], y[row]) for row in torch.randperm(len(x)))


class Largest(kt.metrics.Metric):
    def reset_state(self):
        self.value = -np.inf

    def update_state(self, y_pred, y_true, sample_weight=None):
        self.value = max(self.value, y_pred.max().item())

    def result(self):
        return self.value


class Fails(callbacks.Callback):
    """Kills or raises on one worker, the first time that a run gets there."""

    def __init__(self, marker, how, rank=1):
        self.marker, self.how, self.rank = Path(marker), how, rank

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        (self.marker.parent / f"pid.{os.getpid()}").touch()

    def on_train_batch_begin(self, batch, logs=None):
        here = (self.model.worker_rank, self.epoch, batch) == (self.rank, 1, 3)
        if here and not self.marker.exists():
            self.marker.touch()
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyError("a fault of the user's")


def everything(device="cpu", extra=()):
    """25 rows in batches of 6 end in a batch of one row, which only one worker can have."""
    x, y, weight = data(25)
    model = kt.Model(network(), device)
    model.compile(
        "adam",
        "cross_entropy",
        ["accuracy", "f1", "auc", Largest()],
        weighted_metrics=["accuracy"],
        learning_rate=0.1,
        gradient_accumulation_steps=2,
        global_clipnorm=0.5,
        scheduler=kt.schedules.WarmupCosine(2),
    )
    stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    model.fit(
        x,
        y,
        6,
        30,
        0,
        [stopping, *extra],
        validation_data=data(7)[:2],
        sample_weight=weight,
    )
    state = model.optimizer.state_dict()["state"]
    return outcome(model, optimizer=state, stopped=stopping.stopped_epoch, best=stopping.best)


def interrupted(device="cpu", folder=None):
    folder = Path(folder or sys.argv[1])
    backup = callbacks.BackupAndRestore(folder / "backup", save_freq=1)
    return everything(device, [Fails(folder / "killed", "kill"), backup])


def padded_outputs(accumulation):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.unused = network(), nn.Linear(2, 2).double()

        def forward(self, x):
            tokens = self.body(x)
            return tokens, tokens.mean((1, 2))

    x, y, _ = data(55)
    x, y = x.reshape(11, 5, 4), y.reshape(11, 5)
    y[:4, 1:], y[5] = -100, -100
    model = kt.Model(Two(), "cpu")
    model.compile(
        "adamw",
        ["cross_entropy", nn.MSELoss(reduction="sum")],
        learning_rate=0.05,
        gradient_accumulation_steps=accumulation,
    )
    model.fit(x, (y, x.sum((1, 2))), batch_size=4, epochs=2, verbose=0)
    return outcome(model)


def padding():
    return padded_outputs(1)


def padding_with_accumulation():
    return padded_outputs(2)


def fitted(optimizer="sgd"):
    model = kt.Model(network(), "cpu")
    model.compile(optimizer, "cross_entropy", ["accuracy"], learning_rate=0.1)
    return model


def sources():
    x, y, _ = data()
    model, results = fitted(), {}
    batches = [(x[start : start + 11], y[start : start + 11]) for start in (0, 11, 22)]
    model.fit(x[:21], y[:21], batch_size=5, verbose=0)
    given = {
        "dataset": Rows(x, y),
        "loader": DataLoader(
            Rows(x, y), 5, shuffle=True, generator=torch.Generator().manual_seed(1)
        ),
        "batches": batches,
    }
    for name, source in given.items():
        model.fit(source, epochs=2, verbose=0, class_weight="balanced")
        results[name] = model.evaluate(source, verbose=0), model.predict(source, verbose=0)
    return outcome(model, **results)


def shuffled_stream():
    model = fitted()
    model.fit(Shuffled(), batch_size=23, epochs=2, verbose=0)
    return outcome(model, rows=np.sort(model.predict(Shuffled(), batch_size=5, verbose=0), 0))


def self_sharded_stream():
    """Worker 0 has a batch more than the others."""
    x, y, _ = data()
    model = fitted()
    rank, count = model.worker_rank, model.worker_count
    batches = [(x[:22][rank::count], y[:22][rank::count]), (x[22:], y[22:])][: 1 if rank else 2]
    model.fit(batches, epochs=2, verbose=0)
    return outcome(model, loss=model.evaluate(batches, verbose=0))


def sorted_split():
    (x, y, _), model = data(), fitted()
    rows = Rows(x, y.sort().values)
    model.fit(rows, batch_size=5, validation_split=0.3, verbose=0)
    loader = DataLoader(
        rows,
        5,
        sampler=DistributedSampler(rows, model.worker_count, model.worker_rank),
        drop_last=True,
    )
    return outcome(
        model, scores=model.evaluate(loader, verbose=0), rows=model.predict(loader, verbose=0)
    )


def streams_that_differ():
    """Return the errors of streams that shuffle in each worker's own way, and of a true shard."""
    (x, y, _), model, errors = data(), fitted(), []
    rank, count = model.worker_rank, model.worker_count
    order = np.random.default_rng(rank).permutation(len(x))
    everything = list(zip(x[order].split(5), y[order].split(5), strict=True))
    few_kinds = [
        (x[rows], y[rows]) for rows in np.random.default_rng(rank).integers(9, size=(9, 5))
    ]
    shard = [(x[rank::count], y[rank::count])]
    for call, batches in [
        (model.fit, everything),
        (model.predict, shard),
        (model.fit, shard),
        (model.fit, few_kinds),
    ]:
        try:
            call(batches, verbose=0)
            errors.append(None)
        except ValueError as error:
            errors.append(str(error))
    return errors


def lbfgs():
    model = fitted("lbfgs")
    model.fit(*data()[:2], batch_size=23, verbose=0)
    return outcome(model)


def lazy():
    kt.set_random_seed(0)
    model = kt.Model(nn.LazyLinear(3, dtype=torch.float64), "cpu")
    model.compile("sgd", "cross_entropy", learning_rate=0.1)
    model.fit(*data()[:2], batch_size=5, shuffle=False, verbose=0)
    return outcome(model)


class Gan(kt.Model):
    def train_step(self, batch):
        generator, critic = self.module.generator, self.module.critic
        fake = generator(batch.flip(1))
        critic_loss = (critic(fake.detach()) - critic(batch)).mean()
        self.update(critic_loss, "critic")
        generator_loss = -critic(fake).mean()
        self.update(generator_loss, "generator")
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def gan():
    parts = nn.ModuleDict({"critic": network(), "generator": nn.Linear(4, 4).double()})
    model = Gan(parts, "cpu")
    model.compile({"critic": "sgd", "generator": "adam"}, learning_rate=0.05)
    model.fit(data(21)[0], batch_size=5, epochs=2, verbose=0)
    return outcome(model)


def few_rows():
    zero = nn.Linear(1, 1, bias=False).double()
    nn.init.zeros_(zero.weight)
    model = kt.Model(zero, "cpu")
    model.compile("sgd", "mae", learning_rate=1e-3)
    x, y = np.array([[1.0], [2.0], [3.0]]), np.array([3.0, 0.0, 0.0])
    losses = [model.evaluate(x, y, verbose=0), model.evaluate(x[:1], y[:1], verbose=0)]
    rows = Rows(torch.tensor(x), torch.tensor(y))
    sampler = DistributedSampler(rows, model.worker_count, model.worker_rank)
    padded = DataLoader(rows, 1, sampler=sampler)
    losses.append(model.evaluate(padded, verbose=0))
    nn.init.ones_(zero.weight)
    return {
        "losses": losses,
        "rows": [model.predict(rows, verbose=0) for rows in (x, padded, x[:1])],
    }


def stops_on_the_chief():
    model, logged = fitted(), []

    def stop(batch, logs):
        logged.append(dict(logs))
        model.stop_training = model.worker_rank == 0 and len(logged) == 7
        if model.worker_rank == 0:
            model.predict(data()[0], verbose=0)

    hook = callbacks.LambdaCallback(on_train_batch_end=stop)
    model.fit(*data()[:2], batch_size=5, epochs=9, verbose=0, callbacks=[hook])
    return outcome(model, logged=logged)


class Restless(nn.Module):
    """Flattens with view, counts its calls, branches on a tensor, and has a hook."""

    def __init__(self):
        super().__init__()
        kt.set_random_seed(0)
        self.conv, self.head, self.calls = nn.Conv2d(1, 4, 2), nn.Linear(36, 3), 0
        self.head.register_forward_hook(self.doubled)
        self.register_buffer("heat", torch.ones(()), persistent=False)

    def doubled(self, layer, inputs, output):
        return 2 * output

    def forward(self, x):
        self.calls += 1
        self.heat *= 0.9
        x = self.conv(x).relu() if self.heat > 0.7 else self.conv(x).tanh()
        return self.head(x.view(-1, 36)) * self.heat * (1 + self.calls % 2)


def restless(device="cpu"):
    model = kt.Model(Restless(), device)
    model.compile("sgd", "cross_entropy", learning_rate=0.01)
    model.fit(data(48)[0].reshape(12, 1, 4, 4), data(12)[1], batch_size=6, epochs=3, verbose=0)
    return outcome(model, calls=model.module.calls, heat=model.module.heat)


class Tracking(kt.Model):
    def __init__(self, module, device):
        super().__init__(module, device)
        self.size, self.error = kt.metrics.Mean("size"), kt.metrics.RootMeanSquaredError()

    def train_step(self, batch):
        self.size.update_state(batch[0].abs())
        self.error.update_state(batch[1]["values"], self(batch[0])["values"])
        return {**super().train_step(batch), "size": self.size.result(), "e": self.error.result()}


def keras_classes():
    """13 rows in batches of 6 end in a batch of one row."""
    model = of_keras.model("cpu", torch.float64, by_batch=False, cls=Tracking)
    of_keras.fit(model)
    return outcome(model)


def keras_optimizers():
    found = {}
    for name in of_keras.OPTIMIZERS:
        model, rate = kt.Model(network(), "cpu"), of_keras.schedule_for(name)
        model.compile(getattr(kt.optimizers, name)(rate, weight_decay=0.1), "cross_entropy")
        model.fit(*data()[:2], 12, 2, 0, shuffle=False)
        found[name] = outcome(model)
    return found


def missing_targets():
    """Some workers' shares of a batch have no target at all."""
    x, _, weight = data()
    y, found = x[:, :3].masked_fill(x[:, 1:] > 0, torch.nan), {}
    y[weight < 1] = torch.nan
    for name, loss, window in [("name", "mse", 1), ("torch", nn.L1Loss(), 2)]:
        model = kt.Model(network(), "cpu")
        options = {"ignore_index": torch.nan, "gradient_accumulation_steps": window}
        model.compile("sgd", loss, ["r2", Largest()], learning_rate=0.1, **options)
        model.fit(x, y, 5, 2, shuffle=False, verbose=0)
        found[name] = outcome(model)
    return found


def helpers_and_text():
    """Each worker pads its own share of a batch of sentences."""
    x, y, _ = data()
    model = kt.Model(nn.Sequential(nn.Flatten(), network()), "cpu")
    model.compile("sgd", "mse", learning_rate=0.1)
    windows = kt.utils.timeseries_dataset_from_array(x[:, :2], x[2:, :3], 2, 1, 1, 5, True, 0)
    model.fit(windows, epochs=2, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        for row, label in enumerate(y.tolist()):
            Path(folder, str(label)).mkdir(exist_ok=True)
            Path(folder, str(label), f"{row}.txt").write_text(
                f"w{label} " * (1 + row % 4) + str(row)
            )
        kt.set_random_seed(0)
        net = nn.Sequential(nn.EmbeddingBag(30, 4, padding_idx=0), nn.Linear(4, 3)).double()
        reader = kt.Model(net, "cpu", preprocessor=kt.preprocessing.Text(pad="batch"))
        reader.compile("sgd", "cross_entropy", learning_rate=0.1)
        texts = kt.utils.text_dataset_from_directory(folder, batch_size=5, seed=0, verbose=False)
        reader.fit(texts, epochs=2, verbose=0)
    return {"windows": outcome(model), "texts": outcome(reader)}


ALIKE = [
    helpers_and_text,
    missing_targets,
    everything,
    padding,
    padding_with_accumulation,
    sources,
    shuffled_stream,
    self_sharded_stream,
    sorted_split,
    lbfgs,
    lazy,
    gan,
    few_rows,
    stops_on_the_chief,
    keras_classes,
    keras_optimizers,
]


def row_ids():
    model, seen = fitted(), {}
    for name in ("plain", "sharded"):
        rows = Rows(*data(24)[:2])
        sampler = DistributedSampler(rows) if name == "sharded" else None
        model.fit(DataLoader(rows, 6, sampler is None, sampler), epochs=2, verbose=0)
        seen[name] = rows.seen
    return seen


def batch_norm_and_dropout():
    kt.set_random_seed(int(os.environ["RANK"]))  # Different first weights on each worker.
    model = kt.Model(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), "cpu")
    model.module.register_buffer("expanded", torch.rand(3).expand(2, 3))
    model.module.register_buffer("transposed", torch.rand(3, 2).T > 0.5)
    model.module.register_buffer("sparse", torch.eye(2).to_sparse(), persistent=False)
    model.compile("sgd", "cross_entropy", learning_rate=1e-3)
    model.fit(*data()[:2], batch_size=5, verbose=0)  # It ends in a batch of three rows.
    kt.set_random_seed(0)
    noise = []
    hook = callbacks.LambdaCallback(on_epoch_end=lambda *_: noise.append(torch.rand(()).item()))
    model.fit(*data()[:2], verbose=0, callbacks=[hook])
    return outcome(model, during=noise[0], after=torch.rand(()).item())


def files():
    folder, model = Path(sys.argv[1]), fitted("adam")
    writers = [
        callbacks.CSVLogger(folder / "log.csv"),
        callbacks.ModelCheckpoint(folder / "best.h5", monitor="loss", save_best_only=True),
    ]
    model.fit(*data()[:2], batch_size=5, epochs=2, callbacks=writers)
    model.save(folder / "last.h5")
    return outcome(model, loaded=kt.load_model(folder / "last.h5", "cpu").module.state_dict())


def threads_after_leaving():
    restless()
    leave()
    return [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]


def raises():
    return everything(extra=[Fails(Path(sys.argv[1]) / "raised", "raise")])


if __name__ == "__main__":
    warnings.simplefilter("error")
    results = {}
    for name in sys.argv[2:]:
        results[name] = globals()[name]()
        torch.save(results, Path(sys.argv[1]) / f"results.{os.environ['RANK']}")
