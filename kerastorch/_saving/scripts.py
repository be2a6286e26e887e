"""What a backup knows of its script, so that an edit takes effect or is refused by name.

A resume would overwrite the module's numbers, its frozen layers and its rate. So a backup has
their values both at the start of the run and at its own moment. A value that equals neither is an
edit. If training has left that value alone, the edit takes effect. If not, nothing can tell what
training would have made of it.
"""

import re
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.tree import leaves, named_leaves
from kerastorch._data import fingerprints
from kerastorch._engine.learner import Learner
from kerastorch._engine.run import Run
from kerastorch._saving import variables
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.tensors import why_unstorable
from kerastorch._saving.weights import plain_names
from kerastorch.optimizers._groups import get_rate
from kerastorch.schedules import Schedule

Key = tuple[str, str, str]  # The kind of setting, the name of its owner, and its own name.
Settings = dict[Key, Any]
_PLAIN = (bool, int, float, str, type(None))
_ABSENT = "<absent>"
_SEED = "the seed"
_IMPORTED_AT = time.monotonic()
_COMPILE_OPTIONS = (
    "label_smoothing", "ignore_index", "gradient_accumulation_steps", "clipnorm", "clipvalue",
    "global_clipnorm", "regularizers",
)  # fmt: skip
_FIT_OPTIONS = ("batch_size", "shuffle", "class_weight", "steps_per_epoch")


class Record(TypedDict):
    """A script as it reached `fit`, in plain data."""

    training: tuple[str, int]  # Its id, and the batches that it had behind it.
    parameters: dict[str, int]  # Checksums of those that train. Only a seed repeats them.
    data: dict[str, fingerprints.Fingerprint | None]  # Under "" and each prefix of log keys.
    validation_steps: list[int | None]
    settings: Settings
    trained: Settings  # The settings that training has changed, with their values at the backup.
    constants: dict[Key, bytes]  # Sketches of the tensors that training has left alone.
    rate: float | None
    later_rate: float | None  # Set by hand on the interrupted model. The script may follow.
    schedulers: dict[str, str]  # What the saved state of an optimizer or scheduler overwrites.
    options: dict[str, str]  # What no resume overwrites.


class _Interrupted(NamedTuple):
    """A model as its last fit left it. What differs later is the user's doing."""

    training: tuple[str, int]
    settings: Settings
    datasets: list["ref[Any]"]


_INTERRUPTED: WeakKeyDictionary[Learner, _Interrupted] = WeakKeyDictionary()


@dataclass
class Edits:
    """How a script differs from a backup's, and the record for the backups to come."""

    record: Record
    refusal: str | None = None  # What the backup is of, and this script is not.
    names: list[str] = field(default_factory=list)  # Of the edits that take effect.
    settings: Settings = field(default_factory=dict)
    rate: float | None = None
    rate_before: float | None = None  # If given, the backup's rate changes in proportion.
    schedules: set[str] = field(default_factory=set)

    def apply(self, subject: SavedModel) -> None:
        """Make them again in a model that has just been restored."""
        learner, owners = subject.learner, variables.owners(subject)
        updater, real = learner.compiled().updater, plain_names(learner.module)
        for (kind, owner, name), value in self.settings.items():
            if kind == "frozen":
                names = {one for one in real if real[one] == owner}
                learner.frozen = learner.frozen | names if value is True else learner.frozen - names
            elif kind == "requires_grad":
                owners[owner].get_parameter(name).requires_grad = value
            elif kind == "loss_weights":
                learner.compiled().objective.set_weight(name, 1 if value is _ABSENT else value)
            elif kind == "attribute" and value is _ABSENT:
                vars(owners[owner]).pop(name, None)
            elif kind == "attribute":
                vars(owners[owner])[name] = value
        learner.family.sync_weights(frozen_by_us=True)
        for name in self.schedules:
            updater.drivers[name].follow_edit()
        asked, rate = updater.rate_asked, get_rate(updater.optimizers[updater.names[0]])
        if self.rate is not None:  # What schedules and plateaus have done to it stays.
            updater.set_rate(self.rate * (rate / self.rate_before if self.rate_before else 1))
        updater.rate_asked = asked


def record(subject: SavedModel, run: Run) -> Record:
    """Call it before training. Only worker 0's data and tensors are ever compared."""
    learner, updater = subject.learner, run.step.updater
    is_first = learner.strategy.workers.rank == 0
    first_rate = updater.optimizers[updater.names[0]].defaults.get("lr")
    rate = first_rate if updater.rate_asked is None else updater.rate_asked
    return {
        "training": _training(learner),
        "parameters": _checksums(learner.module) if is_first else {},
        "data": {name: run.fingerprint(name) for name in run.sources() if is_first},
        "validation_steps": sorted({one.steps for one in run.validations}, key=str),
        "settings": _settings(subject),
        "trained": {},
        "constants": {key: _sketch(one) for key, one in _tensors(subject) if is_first},
        "rate": float(rate) if isinstance(rate, int | float | Tensor) else None,
        "later_rate": None,
        "schedulers": dict(_scheduler_states(run)),
        "options": dict(_options(run)),
    }


def update(script: Record, subject: SavedModel) -> None:
    """Enter what training has changed by now."""
    start, now, constants = script["settings"], _settings(subject), script["constants"]
    script["trained"] = {key: now.get(key, _ABSENT) for key in _differing(start, now)}
    script["constants"] = {
        key: constants[key]
        for key, tensor in _tensors(subject)
        if key in constants and fingerprints.is_close(constants[key], _sketch(tensor))
    }


def note_end(subject: SavedModel, run: Run) -> None:
    """Remember a model as a fit leaves it, in case this very model resumes."""
    datasets = []
    for source in run.sources().values():
        with suppress(TypeError):  # It has none, or a list.
            datasets.append(ref(fingerprints.dataset_of(source)))
    learner = subject.learner
    _INTERRUPTED[learner] = _Interrupted(_training(learner), _settings(subject), datasets)


def compare(saved: Record, own: Record, subject: SavedModel, run: Run, workers: int) -> Edits:
    """Return the edits since a backup that was made with so many `workers`."""
    (saved_id, saved_batches), (own_id, own_batches) = saved["training"], own["training"]
    # Then this is the interrupted model itself, or one that was loaded from its files.
    has_trained = own_id == saved_id and own_batches != saved_batches
    left = _INTERRUPTED.get(subject.learner)
    left = left if has_trained and left and left.training == own["training"] else None
    data = own["data"] | {
        name: saved["data"][name] for name in own["data"] if name in saved["data"]
    }
    if has_trained:  # The script's own start is still the one to compare with next time.
        edits = Edits({**saved, "data": data, "options": own["options"]})
    else:
        edits = Edits({**own, "data": data, "training": saved["training"]})
    refusals = [*_other_data(saved, own, run, workers, left)]
    lead = "a run with another optimizer or schedule: "
    refusals += _changes(saved["schedulers"], own["schedulers"], lead)
    seeds = saved["options"].get(_SEED), own["options"].get(_SEED)
    if None not in seeds and seeds[0] != seeds[1] and not has_trained:
        refusals.append(
            f"a run with another seed ({seeds[0]} in the file, {seeds[1]} here). To go on with "
            "that run, use its seed"
        )
    both = own["parameters"].keys() & saved["parameters"].keys()
    is_seeded = bool(both) and all(own["parameters"][k] == saved["parameters"][k] for k in both)
    start, now = saved["settings"], own["settings"]
    if left is not None:
        edited = _differing(left.settings, now)
    else:
        edited = _differing(start, now) & _differing(start | saved["trained"], now)
    owners = variables.owners(subject)
    for key in sorted(key for key in edited if key[1] in owners):
        name = _describe(key, start, now)
        if _is_clock_reading(now.get(key)):
            edits.settings[key] = now[key]
        elif key not in saved["trained"] or (left is not None and key[0] != "list"):
            # An attribute that was a number or None may be any object now.
            present = vars(owners[key[1]]) if key[0] == "attribute" else {}
            edits.settings[key] = now.get(key, present.get(key[2], _ABSENT))
            edits.names += [name] if _is_number(key, start, now) else []
        # An earlier fit in the script need not repeat itself, and may have left another value.
        elif left is not None or (not has_trained and (run.is_first_fit or is_seeded)):
            refusals.append(f"a run whose training changed a setting that is edited now: {name}")
    for key, tensor in _tensors(subject):
        sketched, before = own["constants"].get(key), saved["constants"].get(key)
        if sketched is None or before is None or fingerprints.is_close(sketched, before):
            continue
        # With no seed, a module's tensor may differ because it is random, as its weights do.
        is_written = run.is_first_fit and _cannot_be_random(tensor)
        is_chosen = {
            "tensor": is_seeded or _is_of_a_loss(key) or is_written,
            "scalar": is_seeded or _is_of_a_loss(key) or run.is_first_fit,
            # After an earlier fit, it may have been trained.
            "parameter": (is_seeded and run.is_first_fit) or is_written,
            "array": not is_seeded,  # It may be an edit, or a mask that the weights depend on.
        }[key[0]]
        if is_chosen and not has_trained:
            refusals.append(
                f"a model with other values in {_name(key)}. Seed what is random. To go on with "
                "the backup's values, fit Model.load of it"
            )
    _compare_rates(saved, own, run, has_trained, edits)
    edits.refusal = next(iter(refusals), None)
    return edits


def without_record(note: Mapping[str, Any], own: Record, run: Run) -> Edits:
    """Return the edits since an earlier release's backup, which knows only a rate set by hand."""
    edits, rate = Edits(own), note.get("rate", {}).get("")
    if run.step.updater.rate_asked is not None:
        _compare_rates({**own, "rate": rate and float(rate)}, own, run, False, edits)
    return edits


def _compare_rates(saved: Record, own: Record, run: Run, has_trained: bool, edits: Edits) -> None:
    updater, then, now = run.step.updater, saved["rate"], own["rate"]
    is_set = updater.rate_asked is not None or not has_trained
    if is_set and now not in (None, then, saved["later_rate"]):
        edits.rate, edits.rate_before = now, None if has_trained else then
        edits.record["later_rate"] = now if has_trained else None
        edits.names.append(f"learning_rate: {then} in the file, {now} here")
    changes = _changes(saved["options"], own["options"])
    edits.names += changes
    edits.schedules = {k for k in updater.drivers if any(c.startswith(f"{k}'s ") for c in changes)}


def _other_data(
    saved: Record, own: Record, run: Run, workers: int, left: _Interrupted | None
) -> Iterator[str]:
    used = [one() for one in left.datasets] if left else []
    for name, source in run.sources().items():
        dataset = fingerprints.dataset_of(source)
        then, now = saved["data"].get(name), own["data"].get(name)
        if dataset is not None and workers != run.step.strategy.workers.count:
            continue  # Each worker may have been given its own part.
        if now and dataset is not None and any(dataset is one for one in used):
            now = {**now, "sketches": {}}  # Training may have changed it, as a curriculum does.
        if change := fingerprints.difference(then, now):
            what = f"validation data for {name}loss" if name else "data"
            yield (
                f"a run on other {what}, or on another split of it ({change}). Seed what "
                "shuffles or splits it. To train that model on this data, use Model.load"
            )
    for before, steps in zip(saved["validation_steps"], own["validation_steps"], strict=False):
        if before != steps:
            yield f"a run whose scores are over validation_steps={before}, which is {steps} here"


def _changes(saved: Mapping[str, str], own: Mapping[str, str], lead: str = "") -> list[str]:
    found = (name for name in own if saved.get(name, own[name]) != own[name])
    return [f"{lead}{name}: {saved[name]} in the file, {own[name]} here" for name in found]


def _training(learner: Learner) -> tuple[str, int]:
    return learner.training_id, learner.compiled().updater.counters.batches_done


def _differing(first: Settings, second: Settings) -> set[Key]:
    pairs = ((key, first.get(key, _ABSENT), second.get(key, _ABSENT)) for key in first | second)
    return {key for key, one, other in pairs if one != other and (one == one or other == other)}


def _is_number(key: Key, start: Settings, now: Settings) -> bool:
    """Leave out what may not bear on training: a path, a configuration, a library's new flag."""
    values = start.get(key), now.get(key)
    is_number = variables.HELD not in key[1] and all(isinstance(v, int | float) for v in values)
    return key[0] not in ("attribute", "list") or is_number


def _is_clock_reading(value: Any) -> bool:
    if type(value) is not float or value == round(value, 1):
        return False
    return 1e9 < value <= time.time() or _IMPORTED_AT <= value <= time.monotonic()


def _cannot_be_random(tensor: Tensor) -> bool:
    """Say whether the values are a few short decimals, as typed, or in order, as a schedule's."""
    values = tensor.detach().flatten()[:4096].real.cpu().double()
    if len(values) >= 12 and (values.diff().gt(0).all() or values.diff().lt(0).all()):
        return tensor.is_floating_point()  # Whole numbers may be a sorted sample.
    is_short = len(values) <= 32 and torch.allclose(values, values.round(decimals=4), 2e-7, 0)
    # A mask has one size of value beside 0, whatever it has been scaled by.
    return is_short and tensor.is_floating_point() and len(values[values != 0].abs().unique()) > 1


def _is_of_a_loss(key: Key) -> bool:
    owner = key[1].partition(variables.HELD)[0]
    return owner.startswith(variables.SELF) and owner != variables.SELF


def _name(key: Key) -> str:
    kind, owner, name = key
    if kind == "loss_weights":
        return f"loss_weights[{name!r}]"
    owner, _, held = owner.partition(variables.HELD)
    if owner.startswith(variables.SELF):
        holder = owner.removeprefix(variables.SELF) or "model"
    else:
        holder = f"module.{owner}".rstrip(".")
    last = kind * (kind in ("frozen", "requires_grad"))
    return ".".join(filter(None, [holder, held, name, last]))


def _describe(key: Key, start: Settings, now: Settings) -> str:
    values = f": {start.get(key, _ABSENT)} in the file, {now.get(key, _ABSENT)} here"
    return _name(key) + values * (key[0] != "list")


def _settings(subject: SavedModel) -> Settings:
    learner = subject.learner
    weights, names = learner.compiled().objective.weights(), plain_names(learner.module)
    found: Settings = {("loss_weights", "", name): value for name, value in weights.items()}
    found |= {("frozen", names[name], ""): True for name in learner.frozen if name in names}
    for name, owner in variables.owners(subject).items():
        for key, value in variables.variables_of(owner).items():
            if key == "training":
                continue
            if type(value) in _PLAIN or isinstance(value, np.generic):
                found["attribute", name, key] = value
            elif all(type(one) in _PLAIN for one in leaves(value)):
                found["list", name, key] = zlib.crc32(repr(value).encode())
        if isinstance(owner, nn.Module):
            for key, parameter in owner.named_parameters(recurse=False):
                found["requires_grad", name, key] = parameter.requires_grad
    return found


def _tensors(subject: SavedModel) -> Iterator[tuple[Key, Tensor]]:
    for name, owner in variables.owners(subject, held=False).items():
        buffers = {}
        if isinstance(owner, nn.Module):
            buffers = dict(owner.named_buffers(recurse=False))
            for key, parameter in owner.named_parameters(recurse=False):
                if not parameter.requires_grad and _has_values(parameter):
                    yield ("parameter", name, key), parameter
        for key, value in (variables.variables_of(owner) | buffers).items():
            if (array := _as_array(value)).size:
                thinned = array.flat[:: max(1, array.size // 4099)].real.astype(np.float64)
                yield ("array", name, key), torch.from_numpy(thinned)
            for place, one in named_leaves(value, key) if variables.is_state(value) else ():
                if _has_values(one):
                    yield ("scalar" if one.numel() == 1 else "tensor", name, place), one


def _as_array(value: Any) -> NDArray[Any]:
    """Return an empty one for anything but an array, or more numbers than people type."""
    is_long = type(value) in (list, tuple) and len(value) >= 8
    if is_long and set(map(type, value)) <= {int, float}:
        return np.array(value, float)
    return value if isinstance(value, np.ndarray) else np.empty(0)


def _has_values(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and not is_lazy(value) and why_unstorable(value) is None
    return is_plain and value.layout == torch.strided and value.numel() > 0


def _sketch(tensor: Tensor) -> bytes:
    flat = tensor.detach().flatten()
    return fingerprints.sketch(fingerprints.as_matrix(flat[:: max(1, len(flat) // 4099)]))


def _checksums(module: nn.Module) -> dict[str, int]:
    return {
        name: zlib.crc32(fingerprints.as_matrix(one.detach().flatten()[:4]).tobytes())
        for name, one in module.named_parameters()
        if one.requires_grad and _has_values(one)
    }


def _scheduler_states(run: Run) -> Iterator[tuple[str, str]]:
    updater = run.step.updater
    for name, optimizer in () if updater.counters.batches_done else updater.optimizers.items():
        # An edit to a schedule or to `model.learning_rate` shows in these too, and takes effect.
        follows = {"lr", "momentum", "betas"} if name in updater.drivers else set()
        follows |= set() if updater.rate_asked is None else {"lr"}
        for index, group in enumerate(optimizer.param_groups):
            for key in optimizer.defaults.keys() - follows:
                if type(group.get(key)) in (int, float, tuple):
                    yield f"{name}.param_groups[{index}][{key!r}]", repr(group[key])
    for name, driver in updater.drivers.items():
        yield f"{name}'s scheduler_interval", "update" if driver.per_update else "epoch"
        if not updater.counters.batches_done and not isinstance(driver.scheduler, Schedule):
            for place, value in named_leaves(driver.state_dict(), f"{name}'s scheduler"):
                if type(value) in _PLAIN:
                    yield place, repr(value)


def _options(run: Run) -> Iterator[tuple[str, str]]:
    given = vars(run.learner.compiled().settings)
    options = {name: given[name] for name in _COMPILE_OPTIONS}
    options |= {name: run.arguments[name] for name in _FIT_OPTIONS if name in run.arguments}
    # A larger seed was drawn, or read from a clock. After a resume, the seed is the backup's.
    if run.is_first_fit and torch.initial_seed() < 10**6:
        options[_SEED] = torch.initial_seed()
    for name, driver in run.step.updater.drivers.items():
        if isinstance(driver.scheduler, Schedule):
            own = vars(driver.scheduler).items()
            options |= {f"{name}'s {key}": value for key, value in own if type(value) in _PLAIN}
    for name, value in options.items():
        yield name, re.sub(r" at 0x\w+", "", repr(value))
