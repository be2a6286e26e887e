"""Changes the manifests of sound files at random. Each must load or raise `LoadError`.

    python -m tests.saving.fuzz --seconds 600 --megabytes 4096 --seed 1

A case's number seeds it, so `--seed N --cases 1` repeats a failure.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import random
import signal
import struct
import sys
import tempfile
import time
import traceback
import types
import warnings
import zlib
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import kerastorch as kt
from kerastorch import _saving

CALLS = []
ROOM = 1 << 17  # For the manifest, so that a case is written over it in place.
SECONDS_A_CASE = 20


class Tripwire(nn.Module):
    def __new__(cls, *arguments, **keywords):
        CALLS.append("".join(traceback.format_stack(limit=8)))
        return super().__new__(cls)

    def __setstate__(self, state):
        tripwire()

    def __iter__(self):
        return iter(())

    def forward(self, *arguments, **keywords):
        tripwire()


@dataclasses.dataclass(init=False)
class Record:
    def __init__(self, *arguments, **keywords):
        tripwire()


def tripwire(*arguments, **keywords):
    CALLS.append("".join(traceback.format_stack(limit=8)))


Fields = collections.namedtuple("Fields", "items keys get")
CUSTOM = [Tripwire, Record, tripwire, Fields]
METHODS = [
    *("items", "keys", "values", "get", "pop", "copy", "tolist", "lower", "split", "to", "detach"),
    *("state_dict", "load_state_dict", "named_modules", "reset_state", "step", "fn", "format"),
]


class Taught(kt.Model):
    def __init__(self, module):
        super().__init__(module)
        self.teacher, self.average = kt.Model(nn.Linear(3, 2)), nn.Linear(1, 1)
        self.options = types.SimpleNamespace(rate=0.5, sizes=(1, 2))


def build(kind):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    if kind == "plain":
        model = kt.Model(net)
        schedule = kt.schedules.WarmupCosine()
        metrics = ["accuracy", kt.metrics.SparseTopKCategoricalAccuracy(1), kt.metrics.AUC()]
        model.compile(
            "adam", "cross_entropy", metrics, scheduler=schedule, regularizers={"0.*": "l2"}
        )
        return model
    nn.utils.parametrizations.weight_norm(net[0])
    net[1].cell, net[1].activation = nn.LSTM(1, 1), torch.tanh
    net[1].values = [np.arange(3), torch.eye(2).to_sparse(), range(3), {1}]
    net[2].view, net[2].random = net[2].weight.t(), np.random.default_rng(0)
    model, optimizer = Taught(net), torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model.compile(optimizer, nn.CrossEntropyLoss(torch.ones(2)), scheduler=scheduler)
    return model


class Original:
    """A sound file, whose manifest can be replaced quickly."""

    def __init__(self, kind, folder):
        self.kind, self.path = kind, Path(folder, f"{kind}.h5")
        model = build(kind)
        model.fit(torch.randn(4, 3), torch.arange(4) % 2, epochs=33, verbose=0)
        model.save(self.path)
        with h5py.File(self.path, "r+") as file:
            self.text = file.pop("manifest")[()]
            file["manifest"] = np.bytes_(b" " * ROOM)
            self._offsets = [file[name].id.get_offset() for name in ("manifest", "checksums")]

    def write(self, manifest):
        text = json.dumps(manifest).encode().ljust(ROOM)[:ROOM]
        with self.path.open("r+b") as file:
            for offset, data in zip(
                self._offsets, (text, struct.pack("<I", zlib.crc32(text))), strict=True
            ):
                file.seek(offset)
                file.write(data)


def places(node):
    """Yield each container of the manifest with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def add(manifest, node):
    manifest["objects"].append(node)
    return {"ref": len(manifest["objects"]) - 1}


def something_to_call(manifest, draw):
    named = draw.choice(
        [{"class": "here:Tripwire"}, {"class": "here:Record"}, {"function": "here:tripwire"}]
    )
    partial = {"partial": [named, {"tuple": []}, add(manifest, {"dict": []})]}
    module = {"object": "here:Tripwire", "attributes": {}}
    return draw.choice([named, add(manifest, partial), add(manifest, module)])


def impostor(manifest, draw):
    """Return an object whose attributes pass for the methods of a dict, a text or a tensor."""
    call = something_to_call(manifest, draw)
    if draw.random() < 0.1:
        return {"named_tuple": "here:Fields", "items": [call] * 3}
    name = draw.choice(["types:SimpleNamespace", "here:Record", "torch.nn:Identity"])
    names = METHODS[:9] if "torch" in name else METHODS
    attributes = dict.fromkeys(names, call)
    if "torch" in name and draw.random() < 0.5:
        table = add(manifest, {"dict": list(attributes.items())})
        attributes = {draw.choice(["_modules", "_parameters", "_buffers"]): table}
    return add(manifest, {"object": name, "attributes": attributes})


def bomb(manifest, draw):
    """Return a small value that stands for a huge one."""
    node, kind = 0, draw.choice(["list", "tuple", "dict", "object"])
    for _ in range(draw.choice([60, 200])):
        pairs = [["a", node], ["b", node]]
        namespace = {"object": "types:SimpleNamespace", "attributes": dict(pairs)}
        both = {kind: pairs if kind == "dict" else [node, node]}
        node = add(manifest, namespace if kind == "object" else both)
    circle = add(manifest, {"list": [{"ref": len(manifest["objects"])}] * 2})
    return draw.choice([node, node, circle, {"range": [0, 2**62, 1]}])


def is_reference(node):
    return isinstance(node, dict) and "ref" in node


def change(manifest, draw):
    if draw.random() < 0.5:  # A whole value, which leaves the manifest well formed.
        found = places([manifest["sections"], manifest["objects"]])
        holder, key = draw.choice([at for at in found if is_reference(at[0][at[1]])])
    else:
        part = manifest[draw.choice(["sections", "tensors", *["objects"] * 6])]
        if isinstance(part, list):  # Or the long lists of numbers would get most of the changes.
            part = draw.choice(part) if draw.random() < 0.9 else part
        if not isinstance(part, dict | list) or not part:
            return
        holder, key = draw.choice(list(places(part)))
    match draw.randrange(12):
        case 0:
            del holder[key]
        case 1:
            holder[key] = draw.choice([None, True, "", "a", -1, 0, 0.5, [], {}, {"float": "nan"}])
        case 2:
            holder[key] = draw.choice([2**31, 10**10, 2**62, 2**64, -(2**63), 1e308])
        case 3:
            holder[key] = {"ref": draw.randrange(-1, len(manifest["objects"]) + 1)}
        case 4:
            other, its_key = draw.choice(list(places(manifest["objects"])))
            holder[key] = json.loads(json.dumps(other[its_key]))
        case 5:
            holder[key] = bomb(manifest, draw)
        case 6 | 7:
            holder[key] = something_to_call(manifest, draw)
        case 8:  # A new attribute or entry, where nothing in a sound file has one.
            name, call = draw.choice(METHODS), something_to_call(manifest, draw)
            if isinstance(holder, dict):
                holder[name] = call
            else:
                holder.append([name, call])
        case _:
            holder[key] = impostor(manifest, draw)


def open_in_some_way(original, draw):
    match draw.randrange(6):
        case 0:
            _saving.read_note(original.path)
            build(original.kind).load_weights(original.path)
        case 1 | 2:
            build(original.kind).load(original.path, custom_objects=CUSTOM)
        case _:
            kt.load_model(original.path, custom_objects=[*CUSTOM, Taught])


def run(folder, seeds):
    """Yield each case's seed, and "loaded", "refused" or what went wrong."""
    originals = [Original(kind, folder) for kind in ("plain", "taught")]
    for seed in seeds:
        draw = random.Random(seed)
        original = draw.choice(originals)
        manifest = json.loads(original.text)
        for _ in range(draw.choice([1, 1, 1, 2, 4])):
            change(manifest, draw)
        original.write(manifest)
        CALLS.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                open_in_some_way(original, draw)
            outcome = "loaded"
        except kt.LoadError as error:
            outcome = traceback.format_exc() if "allocate" in str(error) else "refused"
        except (Exception, TookTooLong):
            outcome = traceback.format_exc(limit=-8)
        yield seed, f"A tripwire was called:\n{CALLS[0]}" if CALLS else outcome


class TookTooLong(BaseException):
    """It is no `Exception`, which loading would turn into a `LoadError`."""


def main():
    import resource

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--megabytes", type=int, default=4096, help="the cap on the process's data")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, default=None)
    asked = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (asked.megabytes << 20,) * 2)

    def give_up(*_):
        raise TookTooLong

    signal.signal(signal.SIGALRM, give_up)
    counts, end = collections.Counter(), time.monotonic() + asked.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed, outcome in run(
            folder, itertools.islice(itertools.count(asked.seed), asked.cases)
        ):
            signal.alarm(SECONDS_A_CASE)
            if outcome not in ("loaded", "refused"):
                print(f"Case {seed}: {outcome}", flush=True)
                outcome = "failed"
            counts[outcome] += 1
            if time.monotonic() > end:
                break
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{dict(counts)}, with at most {peak} MB of memory")
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
