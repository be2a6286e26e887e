"""Runs that must end the same in one process, where `shard=` divides nothing, and when sharded.

`python -m tests.devices.sharded FOLDER NAME...` runs them as one of several workers.
"""

import copy
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import kerastorch as kt
from kerastorch import callbacks
from tests.devices.scenarios import Gan, data


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate, self.rare = nn.Linear(5, 5), nn.Linear(5, 1), nn.Linear(5, 5)

    def forward(self, x):
        out = x + self.layer(x).tanh() * self.gate(x).sigmoid()
        if (picked := x[..., :1] > 0.8).any():  # On some workers only, or on none.
            out = out + picked * self.rare(x)
        return out


class Net(nn.Module):
    """Has uneven and empty shards, a scalar, a tie between blocks, and a layer that never runs."""

    def __init__(self):
        super().__init__()
        kt.set_random_seed(0)
        self.layers = nn.Sequential(
            *(nn.Linear(4, 5), nn.ReLU(inplace=True), Block(), Block()),
            *(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5)),
        )
        self.layers[6].weight = self.layers[4].weight
        self.head, self.unused = nn.Linear(5, 3), nn.Linear(5, 5)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.double()

    def forward(self, x):
        return self.head(self.layers(x)) * self.scale


def outcome(model, **more):
    return {"weights": model.get_weights(), "history": model.history.history, **more}


def fitted(optimizer="sgd", net=None, rows=13, **options):
    """13 rows in batches of 6 end in a batch of one row, which only one worker can have."""
    model = kt.Model(net or Net(), "cpu", shard=True)
    model.compile(optimizer, "cross_entropy", **{"learning_rate": 0.1, **options})
    x, y, _ = data(rows)
    model.fit(x, y, batch_size=6, verbose=0, shuffle=False)
    return model


def everything(device="cpu", extra=()):
    x, y, weight = data(25)
    model = kt.Model(Net(), device, shard=[Block])
    model.compile(
        "adamw",
        "cross_entropy",
        ["accuracy"],
        learning_rate=0.2,
        gradient_accumulation_steps=2,
        global_clipnorm=0.5,
    )
    stopping = callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    hooks = [stopping, callbacks.WeightAveraging(decay=0.5), Norms(), *extra]
    model.fit(x, y, 6, 9, 0, hooks, validation_data=data(8)[:2], sample_weight=weight)
    return outcome(
        model,
        stopped=stopping.stopped_epoch,
        best=stopping.best_epoch,
        loss=model.evaluate(x, y, batch_size=6, verbose=0),
        rows=model.predict(x, batch_size=6, verbose=0),
    )


class Norms(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["norm"] = self.fit_state.gradient_norm


class Stops(callbacks.Callback):
    """Ends every worker's fit in the middle of an epoch."""

    def __init__(self, epoch):
        self.last = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.fit_state.epoch, batch) == (self.last, 3):
            raise InterruptedError


def backed_up(folder, stop=None, device="cpu"):
    """Go on from the backup in `folder`, if there is one, until the epoch `stop`."""
    with suppress(InterruptedError):
        return everything(device, [Stops(stop), callbacks.BackupAndRestore(folder, save_freq=2)])


def relay():
    """One process began this run. Two workers go on with it, and then three."""
    backed_up(FOLDER / "relay", stop=dist.get_world_size() - 1)


def clipping():
    options = [{"clipnorm": 0.05}, {"clipvalue": 0.02}, {"global_clipnorm": 0.05}]
    return [outcome(fitted(**one)) for one in options]


def regularizers():
    penalties = {"*.layer.weight": lambda w: (w @ w.T).square().sum() / 9, "unused": "l2"}
    return outcome(fitted(regularizers=penalties))


def optimizers():
    names = ["adam", "nadam", "rmsprop", "adagrad"]
    return {name: outcome(fitted(name, learning_rate=0.01)) for name in names}


def bfloat16():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is emulated")
        model = fitted(net=Net().float(), precision="mixed_bfloat16", global_clipnorm=1.0)
    return outcome(model)


class Two(Net):
    def forward(self, x):
        tokens = super().forward(x)
        return tokens, tokens.mean((1, 2))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, y_pred, y_true):
        return (y_pred * self.heat - y_true).square().mean()


def tokens():
    """Two losses whose counts are not in step, one with a parameter, on outputs that are views."""
    x, y, _ = data(55)
    x, y = x.reshape(11, 5, 4), y.reshape(11, 5)
    y[:4, 1:], y[5] = -100, -100
    model, loss = kt.Model(Two(), "cpu", shard=True), Tempered()
    model.compile("sgd", ["cross_entropy", loss], learning_rate=0.05, gradient_accumulation_steps=2)
    model.fit(x, (y, x.sum((1, 2))), batch_size=4, verbose=0)
    return outcome(model, heat=loss.heat.detach())


def gan():
    parts = nn.ModuleDict({"critic": Net(), "generator": nn.Linear(4, 4).double()})
    model = Gan(parts, "cpu", shard=True)
    optimizers = {"critic": "sgd", "generator": "adam"}
    model.compile(optimizers, learning_rate=0.05, gradient_accumulation_steps=2)
    model.fit(data(16)[0], batch_size=5, verbose=0)
    return outcome(model)


def sharded_by_hand():
    net = Net()
    if dist.is_initialized():
        from torch.distributed.fsdp import fully_shard

        fully_shard(net.layers[2], reshard_after_forward=False)
        fully_shard(net, ignored_params={net.scale})
    model, (x, y, _) = kt.Model(net, "cpu"), data(13)
    model.compile(torch.optim.Adam(net.parameters(), 0.05), "cross_entropy")
    averaging = callbacks.WeightAveraging("swa")
    model.fit(x, y, 6, 2, 0, [averaging], validation_data=(x, y))
    model.save(FOLDER / f"by_hand.{model.worker_count}.h5")
    return outcome(model)


def between_fits():
    model, (x, y, _) = fitted(), data(13)
    first, lines, seen = model.get_weights(), [], []
    model(x)  # FSDP would keep whole copies for a backward pass that never comes.
    model.freeze("layers.2")
    look = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.predict(x, verbose=0))
    )
    model.fit(x, y, 6, 1, 0, [look], shuffle=False)
    model.summary(print_fn=lines.append)
    frozen = model.get_weights()
    model.unfreeze()
    model.set_weights(first)
    loss = model.train_on_batch(x, y)
    has_shapes = model.worker_rank > 0 or "(1, 3)" in lines[0]
    return outcome(model, frozen=frozen, seen=seen, loss=loss, has_shapes=has_shapes)


def files():
    """Write every kind of file, and go on from the one that a single process wrote."""
    model, (x, y, _) = fitted("adam"), data(13)
    folder = FOLDER / str(model.worker_count)
    best = callbacks.ModelCheckpoint(folder / "best.h5", "loss", save_best_only=True)
    model.fit(x, y, 6, 1, 0, [best], shuffle=False)
    model.save(folder / "last.h5")
    for name in ("weights.h5", "weights.pt", "weights.safetensors"):
        model.save_weights(folder / name)
    again = kt.Model(Net(), "cpu", shard=True).load(FOLDER / "1" / "last.h5")
    again.fit(x, y, 6, 1, 0, shuffle=False)
    model.load_weights(FOLDER / "1" / "weights.pt")
    return outcome(again, loaded=model.get_weights())


ALIKE = [everything, tokens, clipping, files]
ALIKE_ON_TWO = [regularizers, optimizers, gan, sharded_by_hand, between_fits]


def held():
    """Count the numbers in this worker's memory. The workers begin with different weights."""
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6)).double()
    drawn = [parameter.numpy(force=True).copy() for parameter in net.parameters()]
    start = kt.Model(copy.deepcopy(net), "cpu", shard=True).get_weights()
    model = fitted("adam", net)
    model.evaluate(*data()[:2], verbose=0)
    moments = [
        one for state in model.optimizer.state.values() for one in state.values() if one.ndim
    ]
    sizes = [one._local_tensor.untyped_storage().nbytes() for one in (*net.parameters(), *moments)]
    return {"numbers": sum(sizes) // 8, "drawn": drawn, "start": start}


class Picks(nn.Module):
    def __init__(self, calls_alike=0):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 3).double() for _ in range(3))

        self.calls_alike = calls_alike

    def forward(self, x):
        self.calls_alike -= 1
        return self.experts[dist.get_rank() * (self.calls_alike < 0)](x)


class Skips(Picks):
    def forward(self, x):
        return sum(expert(x) for expert in self.experts[: 1 + dist.get_rank()])


class Reaches(Picks):
    def forward(self, x):
        return x @ self.experts[0].weight.T


def refusals():
    x, y, _ = data(13)

    def alone():
        model.get_weights() if model.worker_rank == 0 else model.predict(x, verbose=0)

    def apart():
        hook = callbacks.LambdaCallback(on_epoch_end=lambda *_: alone())
        model.fit(x, y, verbose=0, callbacks=[hook])

    model = fitted()
    attempts = {
        "float16": lambda: fitted(net=Net().float(), precision="mixed_float16"),
        "LBFGS": lambda: fitted("lbfgs"),
        "Muon": lambda: fitted("muon"),
        "jit_compile": lambda: fitted(jit_compile=True),
        "lazy": lambda: fitted(net=nn.LazyLinear(3)),
        "meta": lambda: fitted(net=nn.Linear(4, 3, device="meta")),
        "sparse": lambda: fitted(net=nn.Embedding(4, 3, sparse=True)),
        "max_norm": lambda: fitted(net=nn.Embedding(4, 3, max_norm=1.0)),
        "twice": lambda: kt.Model(model.module, "cpu", shard=True),
        "export": lambda: model.export(FOLDER / "never.pt2", x),
        "not on all workers": apart,
        "copy": lambda: copy.deepcopy(model),
        "fewer blocks": lambda: fitted(net=Skips()),
        "other blocks, late": lambda: fitted(net=Picks(calls_alike=9), rows=60),
        "outside its block": lambda: fitted(net=Reaches()),
    }
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except (ValueError, TypeError, RuntimeError) as error:
            messages[name] = str(error)
    return messages


FOLDER = Path()

if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "The model is saved, and loading it will need help")
    from tests.devices import sharded  # Files name a class by its module.

    sharded.FOLDER = Path(sys.argv[1])
    kt.Model(nn.Identity(), "cpu")  # Joins the other workers.
    results = {name: getattr(sharded, name)() for name in sys.argv[2:]}
    torch.save(results, sharded.FOLDER / f"results.{os.environ['RANK']}")
