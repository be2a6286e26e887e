"""Loading a whole model: as a new `Model`, or into one that exists."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kerastorch._base.files import LoadError, Location, PathLike, as_path
from kerastorch._base.messages import warn
from kerastorch._base.tree import leaves
from kerastorch._engine.learner import Learner
from kerastorch._engine.settings import Settings
from kerastorch._migrations.attributes import rename_hidden
from kerastorch._migrations.estimators import upgrade_estimators_model
from kerastorch._saving import container, inert, objects, snapshot, variables, weight_files
from kerastorch._saving.decode import Decoder
from kerastorch._saving.names import CustomObjects, MissingObjectError, by_name, imported
from kerastorch._saving.plain import NotPlainError, expect
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.weights import (
    assign,
    plain_key,
    plain_names,
    undone_on_error,
    weights_to_save,
)
from kerastorch._saving.writing import OBJECT_ARGUMENTS, without_functions
from kerastorch.exceptions import AdviceWarning, FileWarning
from kerastorch.optimizers._scheduling import note_step
from kerastorch.preprocessing import Preprocessor
from kerastorch.schedules import Schedule

Start = Callable[[Any, nn.Module], Learner]

# Arguments of compile that make no sense without another.
_DEPENDENTS = {
    "optimizer": ("scheduler", "scheduler_interval"),
    "scheduler": ("scheduler_interval",),
    "loss": ("loss_weights", "from_logits", "metrics", "weighted_metrics", "validation_metrics"),
}


_ONLY_WEIGHTS = "{} holds only weights. Use Model(net).load_weights(path)."


@inert.opening()
def load_model(
    asked: type[Any],
    path: PathLike,
    device: torch.device,
    custom_objects: CustomObjects,
    start: Start,
    compile: bool = True,
) -> Any:
    """Build the model in a file. `load` was called on the class `asked`, and `start` is the
    part of its constructor that is ours.
    """
    base = imported("kerastorch:Model")
    known = {asked.__name__: asked} if asked is not base else {}
    decoder = Decoder(as_path(path), known | by_name(custom_objects), device)
    if "module" not in decoder:
        raise LoadError(_ONLY_WEIGHTS.format(path))
    with container.reading(decoder.path):
        with _needed():
            cls = decoder.get("class", type)
        if not issubclass(cls, asked):
            if cls is not base or asked.__init__ is not base.__init__:
                raise LoadError(
                    f"{path} holds a {cls.__name__}, not a {asked.__name__}. Use Model.load(path), "
                    f"or build a {asked.__name__} and call its load(path)."
                )
            cls = asked
        decoder.adopt_model(model := objects.allocate(cls))
        _build_models(decoder, set(), start, compile)
        upgrade_estimators_model(model, known | by_name(custom_objects))
    if missing := snapshot.of(model).learner.missing:
        warn(missing, FileWarning)
    return model


def _build_models(decoder: Decoder, done: set[str], start: Start, compile: bool) -> None:
    """Fill each `Model` that is still blank. One may lead to more, such as its teacher."""
    while blank := [item for item in decoder.models().items() if item[0] not in done]:
        prefix, model = blank[0]
        done.add(prefix)
        own = decoder.within(prefix)
        with _needed():
            module, attributes = own.get("module", nn.Module), dict(own.get("attributes", dict))
        rename_hidden(attributes, type(model), imported("kerastorch:Model"))
        inert.fill(model, attributes)
        subject = SavedModel(model, start(model, module))
        if compile:
            _compile(subject.learner, own)
        _set_training_state(subject, own)
        with _needed():
            _adopt_preprocessors(subject.learner, own)


def _adopt_preprocessors(learner: Learner, decoder: Decoder) -> None:
    nested = decoder.get("preprocessors", list) if "preprocessors" in decoder else [None, None]
    for one in leaves(nested):
        expect(one, Preprocessor)
    learner.preprocessor, learner.target_preprocessor = nested


def _classes(states: Mapping[str, Any]) -> dict[str, str]:
    return {place: one["class"] for place, one in states.items()}


def _take_preprocessors(
    learner: Learner, states: Mapping[str, Any], path: Location, strict: bool, is_whole: bool
) -> list[str]:
    """Load the states in a weights file, and return the names of those that were skipped."""
    own, saved = _classes(before := learner.preprocessor_states()), _classes(states)
    if strict and saved and saved != own:
        raise LoadError(
            f"The weights in {path} were trained with the preprocessors {saved}, but this model "
            f"has {own or 'none'}. Build it with the same ones, as in Model(net, preprocessor=...,"
            " target_preprocessor=...), or take what fits: load_weights(path, strict=False)."
        )
    fitting = {place: one for place, one in states.items() if own.get(place) == one["class"]}
    if not is_whole:  # A new task has its own targets, and keeps whatever has been adapted for it.
        ready = [k for k, one in learner.preprocessors().items() if one.adapted or k[0] == "y"]
        fitting = {place: one for place, one in fitting.items() if place not in ready}
    try:
        learner.load_preprocessors(fitting)
    except BaseException:
        learner.load_preprocessors(before)
        raise
    return [f"the preprocessor of {place}" for place in states if place not in fitting]


@contextmanager
def _needed() -> Iterator[None]:
    try:
        yield
    except MissingObjectError as error:
        raise MissingObjectError(
            f"{error} To load the weights and training state without it, build the network "
            "yourself and call Model(net).load(path)."
        ) from error.__cause__


def load_weights(learner: Learner, path: PathLike, strict: bool = True) -> list[str]:
    """Load a file of any kind we know into the module, and return the names that were skipped."""
    path, module = as_path(path), learner.module
    content = weight_files.read(path)

    def change() -> list[str]:
        learner.check_built() if strict else learner.sync_frozen()
        with undone_on_error(module):
            skipped, left_out = assign(module, content.weights, path, strict, content.left_out)
            skipped += _take_preprocessors(
                learner, content.preprocessors, path, strict, not skipped
            )
        if content.columns and not skipped:  # Else it is another network, for other data.
            learner.columns = dict(content.columns)
        if left_out:  # The rest differs from the network that such a file is put into.
            kept = _real_keys(module, {*left_out, *skipped})
            learner.untouched = kept if learner.untouched is None else kept & learner.untouched
        return skipped

    skipped = learner.lock.exclusive(change)
    if content.remark:
        warn(content.remark, FileWarning)
    return skipped


def _real_keys(module: nn.Module, plain: Collection[str]) -> set[str]:
    names = plain_names(module)
    return {key for key in module.state_dict() if plain_key(key, names) in plain}


@inert.opening()
def load_into(
    subject: SavedModel, path: PathLike, custom_objects: CustomObjects, compile: bool = True
) -> None:
    if not compile:
        raise ValueError(
            "compile=False is for Model.load(path), which builds a model. To take only the "
            "weights into this one, use load_weights(path)."
        )
    learner = subject.learner
    learner.lock.exclusive(learner.check_built)
    decoder = Decoder(as_path(path), custom_objects, learner.device)
    if "module" in decoder:
        return learner.lock.exclusive(restore, subject, decoder)
    try:
        weight_files.read(decoder.path)
    except NotPlainError:  # Then load_weights cannot read it.
        return learner.lock.exclusive(_restore_weights, learner, decoder)
    raise LoadError(_ONLY_WEIGHTS.format(path))


def _restore_weights(learner: Learner, decoder: Decoder) -> None:
    with undone_on_error(learner.module), container.reading(decoder.path):
        left_out = decoder.get("left_out", list) if "left_out" in decoder else []
        assign(learner.module, decoder.get("weights", dict), decoder.path, True, left_out)
        states = weight_files.preprocessors_in(decoder)
        _take_preprocessors(learner, states, decoder.path, strict=True, is_whole=True)


@inert.opening()
def restore(subject: SavedModel, decoder: Decoder, then: Callable[[], None] = lambda: None) -> None:
    """Put a file into a model, and call `then`. If anything fails, the model is as it was.

    The model keeps its own loss, metrics and optimizer objects if the saved state fits them.
    The `Model`s in its attributes get their part of the file in the same way.
    """
    learner, path = subject.learner, decoder.path
    with ExitStack() as undo:
        with container.reading(path):
            prefixes = decoder.get("models", dict) if "models" in decoder else {}
            inner = snapshot.inner_models(subject).items()
            pairs = [(one, decoder.within(prefixes[at])) for at, one in inner if at in prefixes]
            pairs.append((subject, decoder))
            for one, own in pairs:
                own.adopt_model(one.model)
                undo.enter_context(_all_or_nothing(one))
            known = set(decoder.models())
            *_, misfit = [_put_into(one, own) for one, own in pairs]
            _build_models(decoder, known, partial(_start, learner.device), compile=True)
            loose = [(one, own.get("variables", dict)) for one, own in pairs]
        then()
        with container.reading(path):
            for one, values in loose:
                variables.put_back(one, values, same_run=one.learner.run is not None)
    if learner.missing:
        warn(learner.missing, FileWarning)
    elif misfit:
        warn(
            f"The model is now compiled as the saved one was ({misfit}). To keep your own "
            "settings, use load_weights(path).",
            AdviceWarning,
        )


def _start(device: torch.device, model: Any, module: nn.Module) -> Learner:
    imported("kerastorch:Model").__init__(model, module, device)
    return snapshot.of(model).learner


def _put_into(subject: SavedModel, decoder: Decoder) -> str | None:
    """Restore one model, but for its variables. If it had to be compiled anew, say why."""
    learner, path, module = subject.learner, decoder.path, subject.learner.module
    compiled = learner.setup is not None and not learner.missing
    weights, own_states = decoder.get("weights", dict), learner.preprocessor_states()
    names = plain_names(module)
    learner.widen_like(weights, {plain_key(k, names): p for k, p in module.named_parameters()})
    assign(module, weights, path, strict=True)
    # The file's optimizer is to hold this model's parameters, and not copies of them.
    decoder.adopt("weights", weights_to_save(module))
    decoder.adopt("parts", snapshot.parts(subject))
    saved, own = decoder.get("signature", dict), snapshot.signature(subject)
    misfit = saved["loss"] and snapshot.difference(saved, own, "optimizer", "scheduler")
    if (misfit or not compiled) and learner.run is None:
        _compile(learner, decoder)
    if misfit and compiled and (learner.missing or learner.run is not None):
        raise LoadError(
            f"The training state in {path} does not fit this model ({misfit}). Compile it "
            "as the saved one was, or use load_weights(path)."
        )
    _set_training_state(subject, decoder)
    _set_helpers(subject, decoder)
    states = weight_files.preprocessors_in(decoder)
    # Up to format 2, an estimator kept its labels and scaling out of its model's files.
    are_estimators = all(one._by_estimator for one in learner.preprocessors().values())
    if _classes(states) == _classes(own_states) or (are_estimators and not states):
        learner.load_preprocessors(states)
    elif learner.run is None:
        _adopt_preprocessors(learner, decoder)
    else:
        raise LoadError(f"{path} has other preprocessors than the model that is being fitted.")
    return misfit if misfit and compiled else None


def _compile(learner: Learner, decoder: Decoder) -> None:
    """Compile as the file says. If a part is missing, do without it, so that predict still can."""
    needs = []
    if "compile" in decoder:
        arguments = dict(decoder.get("compile", dict))
        saved = {*arguments, *filter(decoder.__contains__, OBJECT_ARGUMENTS)}
        for name in filter(decoder.__contains__, OBJECT_ARGUMENTS):
            try:
                arguments.setdefault(name, decoder.get(name))
            except MissingObjectError as error:
                needs.append(str(error))
                arguments |= dict.fromkeys((name, *_DEPENDENTS.get(name, ())))
        _check_built(arguments, decoder)
        try:
            learner.compile(Settings(**{k: v for k, v in arguments.items() if k in saved}))
        except LoadError:
            raise
        except (ValueError, TypeError) as error:
            learner.setup = None
            needs = needs or [f"Cannot compile as {decoder.path} was: {error}"]
    is_files = "compile" in decoder or not learner.setup
    learner.missing = decoder.get("missing", str | None) if is_files else None
    if needs:
        learner.missing = (
            f"The model can predict, but fit and evaluate need more. {' '.join(needs)} Or call "
            "compile() yourself, and then model.load(path) to take up the optimizer's state."
        )


def _check_built(arguments: dict[str, Any], decoder: Decoder) -> None:
    # Given a class or a factory, compile would call it.
    kinds: dict[str, Any] = {"optimizer": (Optimizer,), "scheduler": (LRScheduler, Schedule)}
    kinds["scheduler"] += tuple(filter(None, [imported("timm.scheduler.scheduler:Scheduler")]))
    for name, kind in kinds.items():
        given = arguments[name]
        for one in given.values() if isinstance(given, Mapping) else [given]:
            if one is not None and not isinstance(one, kind):
                raise LoadError(
                    f"{decoder.path} gives a {type(one).__name__} as its {name}, which is none."
                )
    for name in arguments.keys() - OBJECT_ARGUMENTS:
        if any(map(callable, leaves(arguments[name]))):
            raise LoadError(f"{decoder.path} gives something to call as its {name}.")


def _set_training_state(subject: SavedModel, decoder: Decoder) -> None:
    learner = subject.learner
    try:
        training = dict(decoder.get("training", dict))
    except MissingObjectError as error:
        learner.missing = f"{error} The model can predict; to train it, call compile() first."
        return
    frozen, names = set(training["frozen"]), plain_names(learner.module)
    training |= {"frozen": [real for real in names if names[real] in frozen], "history": None}
    if "updater" in training:  # A function in there would take the place of a method.
        schedulers = without_functions(expect(training["updater"]["schedulers"], dict))
        training["updater"] = training["updater"] | {"schedulers": schedulers}
        for state in expect(training["updater"]["optimizers"], dict).values():
            _check_optimizer_state(expect(state, dict)["state"])
    if training.get("untouched"):
        training["untouched"] = _real_keys(learner.module, set(training["untouched"]))
    if decoder.get("signature")["loss"] != snapshot.describe_loss(subject):
        training |= {k: v for k, v in learner.state_dict().items() if k in ("outputs", "losses")}
    if learner.run is None:  # A fit that is under way keeps its own history.
        learner.history = None  # Or the one that an earlier fit returned would be overwritten.
        try:
            training["history"] = decoder.get("history")
        except MissingObjectError as error:
            warn(f"{error} The model has no history.", FileWarning)
    learner.load_state_dict(training | {"preprocessors": {}})
    if learner.setup is not None and learner.setup.updater.counters.updates_done:
        for optimizer in learner.setup.updater.optimizers.values():
            note_step(optimizer)  # A resumed epoch may end, and step a scheduler, with no batch.


def _check_optimizer_state(value: Any) -> None:
    """Torch's optimizers copy whatever can be iterated in their state by calling its class."""
    if type(value).__module__ not in ("builtins", "collections", "numpy", "torch"):
        if isinstance(value, Iterable) and not isinstance(value, torch.Tensor):
            raise ValueError(f"it has a {type(value).__name__} in an optimizer's state")
    elif isinstance(value, dict | list | tuple | set | frozenset | deque):
        for item in value.values() if isinstance(value, dict) else value:
            _check_optimizer_state(item)


def _set_helpers(subject: SavedModel, decoder: Decoder) -> None:
    for name, helper in snapshot.helpers(subject).items():
        if f"helper.{name}" not in decoder:
            continue
        try:
            state = decoder.get(f"helper.{name}")
        except MissingObjectError as error:
            raise MissingObjectError(
                f"{error} The model's {name} would not match the rest. To take only the weights, "
                "use load_weights(path)."
            ) from error.__cause__
        if isinstance(helper, Optimizer):
            _check_optimizer_state(expect(state, dict)["state"])
        helper.load_state_dict(
            without_functions(state) if isinstance(helper, LRScheduler) else state
        )


@contextmanager
def _all_or_nothing(subject: SavedModel) -> Iterator[None]:
    learner = subject.learner
    held = learner.setup, learner.strategy, learner.missing, learner.history
    training, nested = learner.state_dict(), (learner.preprocessor, learner.target_preprocessor)
    with ExitStack() as stack:
        for one in (*learner.modules().values(), *snapshot.helpers(subject).values()):
            if isinstance(one, nn.Module):
                stack.enter_context(undone_on_error(one))
        try:
            yield
        except BaseException:
            learner.setup, learner.strategy, learner.missing, learner.history = held
            learner.preprocessor, learner.target_preprocessor = nested
            learner.load_state_dict(training | {"history": None})
            raise
