"""Loading a whole model: as a new `Model`, or into one that exists."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kerastorch._base.files import LoadError, PathLike, as_path
from kerastorch._base.messages import warn
from kerastorch._engine.learner import Learner
from kerastorch._engine.settings import Settings
from kerastorch._migrations.attributes import rename_hidden
from kerastorch._saving import container, objects, snapshot, variables, weight_files
from kerastorch._saving.decode import Decoder
from kerastorch._saving.names import CustomObjects, MissingObjectError, by_name, imported
from kerastorch._saving.snapshot import SavedModel
from kerastorch._saving.weights import (
    assign,
    plain_key,
    plain_names,
    undone_on_error,
    weights_to_save,
)
from kerastorch._saving.writing import OBJECT_ARGUMENTS
from kerastorch.exceptions import AdviceWarning, FileWarning
from kerastorch.optimizers._scheduling import note_step
from kerastorch.schedules import Schedule

# Arguments of compile that make no sense without another.
_DEPENDENTS = {
    "optimizer": ("scheduler", "scheduler_interval"),
    "scheduler": ("scheduler_interval",),
    "loss": ("loss_weights", "from_logits", "metrics", "weighted_metrics", "validation_metrics"),
}


def _open(path: PathLike, custom_objects: CustomObjects, device: torch.device) -> Decoder:
    decoder = Decoder(as_path(path), custom_objects, device)
    if "module" not in decoder:
        raise LoadError(f"{path} holds only weights. Use Model(net).load_weights(path).")
    return decoder


def load_model(
    asked: type[Any],
    path: PathLike,
    device: torch.device,
    custom_objects: CustomObjects,
    start: Callable[[Any, nn.Module], Learner],
    compile: bool = True,
) -> Any:
    """Build the model in a file. `load` was called on the class `asked`, and `start` is the
    part of its constructor that is ours.
    """
    base = imported("kerastorch:Model")
    known = {asked.__name__: asked} if asked is not base else {}
    decoder = _open(path, known | by_name(custom_objects), device)
    try:
        module, cls, attributes = map(decoder.get, ("module", "class", "attributes"))
    except MissingObjectError as error:
        raise MissingObjectError(
            f"{error} To load the weights and training state without it, build the network "
            "yourself and call Model(net).load(path)."
        ) from error.__cause__
    with container.reading(decoder.path):
        if not issubclass(cls, asked):
            if cls is not base or asked.__init__ is not base.__init__:
                raise LoadError(
                    f"{path} holds a {cls.__name__}, not a {asked.__name__}. Use Model.load(path), "
                    f"or build a {asked.__name__} and call its load(path)."
                )
            cls = asked
        model = objects.allocate(cls)
        rename_hidden(attributes, cls, base)
        objects.put_together(model, attributes)
        subject = SavedModel(model, start(model, module))
        if compile:
            _compile(subject.learner, decoder)
        _set_training_state(subject, decoder)
    if subject.learner.missing:
        warn(subject.learner.missing, FileWarning)
    return model


def load_weights(learner: Learner, path: PathLike, strict: bool = True) -> list[str]:
    """Load a file of any kind we know into the module, and return the names that were skipped."""
    path, module = as_path(path), learner.module
    content = weight_files.read(path)

    def change() -> list[str]:
        with undone_on_error(module):
            skipped, left_out = assign(module, content.weights, path, strict, content.left_out)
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


def load_into(
    subject: SavedModel, path: PathLike, custom_objects: CustomObjects, compile: bool = True
) -> None:
    if not compile:
        raise ValueError(
            "compile=False is for Model.load(path), which builds a model. To take only the "
            "weights into this one, use load_weights(path)."
        )
    decoder = _open(path, custom_objects, subject.learner.device)
    subject.learner.lock.exclusive(restore, subject, decoder)


def restore(subject: SavedModel, decoder: Decoder, then: Callable[[], None] = lambda: None) -> None:
    """Put a file into a model, and call `then`. If anything fails, the model is as it was.

    The model keeps its own loss, metrics and optimizer objects if the saved state fits them.
    """
    learner, path = subject.learner, decoder.path
    compiled = learner.setup is not None and not learner.missing
    with _all_or_nothing(subject):
        with container.reading(path):
            assign(learner.module, decoder.get("weights"), path, strict=True)
            # The file's optimizer is to hold this model's parameters, and not copies of them.
            decoder.adopt("weights", weights_to_save(learner.module))
            decoder.adopt("parts", snapshot.parts(subject))
            saved, own = decoder.get("signature"), snapshot.signature(subject)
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
            loose = decoder.get("variables")
        then()
        with container.reading(path):
            variables.put_back(subject, loose, same_run=learner.run is not None)
    if learner.missing:
        warn(learner.missing, FileWarning)
    elif misfit and compiled:
        warn(
            f"The model is now compiled as the saved one was ({misfit}). To keep your own "
            "settings, use load_weights(path).",
            AdviceWarning,
        )


def _compile(learner: Learner, decoder: Decoder) -> None:
    """Compile as the file says. If a part is missing, do without it, so that predict still can."""
    needs = []
    if "compile" in decoder:
        arguments = decoder.get("compile")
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
        except (ValueError, TypeError) as error:
            learner.setup = None
            needs = needs or [f"Cannot compile as {decoder.path} was: {error}"]
    learner.missing = decoder.get("missing") if "compile" in decoder or not learner.setup else None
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
                raise LoadError(f"{decoder.path} gives {one!r} as its {name}, which is none.")


def _set_training_state(subject: SavedModel, decoder: Decoder) -> None:
    learner = subject.learner
    try:
        training = dict(decoder.get("training"))
    except MissingObjectError as error:
        learner.missing = f"{error} The model can predict; to train it, call compile() first."
        return
    frozen, names = set(training["frozen"]), plain_names(learner.module)
    training |= {"frozen": [real for real in names if names[real] in frozen], "history": None}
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
    learner.load_state_dict(training)
    if learner.setup is not None and learner.setup.updater.counters.updates_done:
        for optimizer in learner.setup.updater.optimizers.values():
            note_step(optimizer)  # A resumed epoch may end, and step a scheduler, with no batch.


def _set_helpers(subject: SavedModel, decoder: Decoder) -> None:
    for name, helper in snapshot.helpers(subject).items():
        try:
            if f"helper.{name}" in decoder:
                helper.load_state_dict(decoder.get(f"helper.{name}"))
        except MissingObjectError as error:
            warn(f"{error} The model's {name} stays as it is.")


@contextmanager
def _all_or_nothing(subject: SavedModel) -> Iterator[None]:
    learner = subject.learner
    held = learner.setup, learner.strategy, learner.missing, learner.history
    training = learner.state_dict()
    with ExitStack() as stack:
        for one in (*learner.modules().values(), *snapshot.helpers(subject).values()):
            if isinstance(one, nn.Module):
                stack.enter_context(undone_on_error(one))
        try:
            yield
        except BaseException:
            learner.setup, learner.strategy, learner.missing, learner.history = held
            learner.load_state_dict(training | {"history": None})
            raise
