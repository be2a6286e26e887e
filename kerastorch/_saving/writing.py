"""Saving a whole model, or its weights. `docs/file-format.md` lists the sections."""

import itertools
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.lr_scheduler import LRScheduler

from kerastorch._base.files import PathLike, model_path, weights_path
from kerastorch._base.messages import warn
from kerastorch._devices import shards
from kerastorch._engine.learner import Learner
from kerastorch._saving import gate, snapshot, variables, weight_files
from kerastorch._saving.encode import Encoder
from kerastorch._saving.objects import without_shadows
from kerastorch._saving.rows import Packer
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.weight_files import WeightFile
from kerastorch._saving.weights import plain_key, plain_names, weights_to_save
from kerastorch.exceptions import FileWarning

OBJECT_ARGUMENTS = (
    "optimizer", "scheduler", "loss", "metrics", "weighted_metrics", "validation_metrics",
    "regularizers",
)  # fmt: skip
_PACKERS: WeakKeyDictionary[object, dict[str, Packer]] = WeakKeyDictionary()


def save_weights(
    learner: Learner, path: PathLike, note: Any = None, *, trainable_only: bool = False
) -> None:
    """Write the `state_dict` and a `note`, in the format that the extension names.

    `trainable_only` leaves out what no training has changed, and none would change now.
    """
    path = weights_path(path)

    def fill(local: Path) -> bool:
        weights, left_out = weights_to_save(learner.module), []
        if trainable_only:
            names = plain_names(learner.module)
            untouched = {plain_key(key, names) for key in learner.still_untouched()}
            left_out = [key for key in weights if key in untouched]
        for key in left_out:
            del weights[key]
        if trainable_only and not weights:
            raise ValueError(
                "trainable_only=True would save nothing, since this model has trained nothing and "
                "no parameter requires a gradient. Unfreeze what was trained, or save all weights."
            )
        weights.update({key: shards.whole(value) for key, value in weights.items()})
        content = WeightFile(
            weights, left_out, note, None, learner.preprocessor_states(), learner.columns
        )
        return weight_files.write(content, path.suffix.lower(), local)

    if not gate.write(learner, path, fill):
        warn(
            "The weights are saved, but a layer's extra state is an object, and load_weights reads "
            "only plain data. Load them with model.load(path).",
            FileWarning,
        )


def save_model(
    subject: SavedModel, path: PathLike, note: Any = None, run: Any = None, at_start: Any = None
) -> None:
    """Write `model`. A checkpoint adds a `note` of its own; a backup adds its `run` too,
    and the variables that differ from their digests `at_start`.
    """
    fill = partial(_write_model, subject, note, run, at_start)
    for message in gate.write(subject.learner, model_path(path), fill):
        warn(message, FileWarning)


@dataclass
class _Unstored:
    """Descriptions of what is not data, by what the file will lack for it."""

    network: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    state: list[str] = field(default_factory=list)


def _write_model(subject: SavedModel, note: Any, run: Any, at_start: Any, local: Path) -> list[str]:
    """Write the file, and return what the user should know before it is loaded."""
    encoder, lost = Encoder(_PACKERS.setdefault(subject.learner, {})), _Unstored()
    encoder.modes = subject.learner.lock.modes_to_put_back()
    encoder.models[id(subject.model)] = "", subject.model
    _add_model(encoder, lost, "", subject, run, at_start)
    for place in itertools.count(1):  # One that it holds, such as a teacher, may hold more.
        if place == len(encoder.models):
            break
        prefix, model = list(encoder.models.values())[place]
        _add_model(encoder, lost, prefix, snapshot.of(model))
    inner = {place: id(one.model) for place, one in snapshot.inner_models(subject).items()}
    prefixes = {k: encoder.models[one][0] for k, one in inner.items() if one in encoder.models}
    encoder.add("models", prefixes)
    encoder.add("note", note)
    if run is not None and lost.state:
        raise TypeError(
            f"A backup holds plain data and tensors, but {_listed(lost.state)}. Keep it out of the "
            "logs and of what state_dict returns."
        )
    encoder.write(local)
    # A backup is put into a model that the script has built.
    return _warnings(lost, encoder) if run is None else []


def _add_model(
    encoder: Encoder,
    lost: _Unstored,
    prefix: str,
    subject: SavedModel,
    run: Any = None,
    at_start: Any = None,
) -> None:
    def add(section: str, value: Any, data_only: bool = False) -> list[str]:
        return encoder.add(prefix + section, value, data_only)

    model, learner = subject
    setup, training = learner.setup, learner.state_dict()
    names = plain_names(learner.module)
    training["frozen"] = sorted({names.get(name, name) for name in training["frozen"]})
    if training["untouched"]:
        training["untouched"] = [plain_key(key, names) for key in training["untouched"]]
    history, preprocessor_states = training.pop("history"), training.pop("preprocessors")
    if setup is not None:
        training["updater"]["schedulers"] = without_functions(training["updater"]["schedulers"])

    encoder.add_weights(weights_to_save(learner.module), prefix)
    # These come first, and on their own, as they must load even where the classes cannot.
    lost.state += add("training", training, data_only=True)
    for name, helper in snapshot.helpers(subject).items():
        state = helper.state_dict()
        state = without_functions(state) if isinstance(helper, LRScheduler) else state
        lost.state += add(f"helper.{name}", state, data_only=True)
    lost.state += add("history", history, data_only=True)
    if run is not None:
        lost.state += add("run", run, data_only=True)
    lost.network += add("module", learner.module)
    if preprocessor_states:
        lost.state += add("preprocessor_states", preprocessor_states, data_only=True)
        lost.network += add("preprocessors", [learner.preprocessor, learner.target_preprocessor])
    lost.network += add("class", type(model))
    lost.network += add("attributes", without_shadows(type(model), snapshot.attributes(subject)))
    if setup is not None:
        # Loading then calls no class or factory, and a lambda that made an optimizer costs nothing.
        arguments = dict(vars(setup.settings))
        for name in OBJECT_ARGUMENTS:  # Apart, so that each can be missed without the others.
            lost.settings += add(name, arguments.pop(name)) if name in arguments else []
        lost.settings += add("compile", arguments)
    add("columns", dict(learner.columns))  # Also apart from the rest, for `load_weights`.
    add("missing", learner.missing)
    add("parts", snapshot.parts(subject))
    add("variables", variables.gather(subject, at_start))
    add("signature", snapshot.signature(subject))


def _warnings(lost: _Unstored, encoder: Encoder) -> list[str]:
    messages = []
    if lost.network:
        messages.append(
            f"The weights and the training state are saved, but {_listed(lost.network)}, which a "
            "file cannot hold. Model.load will refuse it: build the network and use "
            "Model(net).load(path)."
        )
    elif lost.settings:
        messages.append(
            f"The model is saved, but {_listed(lost.settings)}, which a file cannot hold. It will "
            "load and predict; to train on, compile it as now and call model.load(path)."
        )
    elif any(needs := encoder.needs()):
        messages.append(f"The model is saved, and loading it will need help: {_help(*needs)}.")
    if lost.state:
        messages.append(
            f"The model is saved, but part of its state will not load: {_listed(lost.state)}."
        )
    return messages


def _help(custom: list[str], modules: list[str]) -> str:
    short = ", ".join(name.replace(":", ".").rpartition(".")[2] for name in custom)
    steps = [f"import {', '.join(modules)} first"] if modules else []
    return ", and ".join(steps + [f"pass custom_objects=[{short}]"] * bool(custom))


def without_functions(state: Any) -> Any:
    """A scheduler's state is its attributes. The one that takes it up has its own functions."""
    if type(state) is list:
        return [without_functions(item) for item in state]
    if type(state) is dict:
        return {key: without_functions(v) for key, v in state.items() if not callable(v)}
    return state


def _listed(problems: list[str]) -> str:
    return " and ".join(problems[:2]) + (f" (and {len(problems) - 2} more)" * (len(problems) > 2))
