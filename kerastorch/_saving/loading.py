"""Loading a whole model: as a new `Model`, or into one that exists."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kerastorch._device import DeviceLike
from kerastorch._files import LoadError, PathLike, as_path
from kerastorch._messages import warn
from kerastorch._saving import container, objects, snapshot, variables
from kerastorch._saving.decode import Decoder
from kerastorch._saving.names import CustomObjects, MissingObjectError, by_name, imported
from kerastorch._saving.weights import assign, plain_names, undone_on_error, weights_to_save
from kerastorch._saving.writing import OBJECT_ARGUMENTS
from kerastorch._steps.settings import Settings
from kerastorch._torch_private import note_step
from kerastorch.schedules import Schedule

if TYPE_CHECKING:
    from kerastorch._model import Model

# Arguments of compile that make no sense without another.
_DEPENDENTS = {
    "optimizer": ("scheduler", "scheduler_interval"),
    "scheduler": ("scheduler_interval",),
    "loss": ("loss_weights", "from_logits", "metrics", "weighted_metrics"),
}


def _open(path: PathLike, custom_objects: CustomObjects = None, **options: Any) -> Decoder:
    decoder = Decoder(as_path(path), custom_objects, **options)
    if "module" not in decoder:
        raise LoadError(f"{path} holds only weights. Use Model(net).load_weights(path).")
    return decoder


def load_model(
    asked: type[Model],
    path: PathLike,
    device: DeviceLike | Sequence[DeviceLike],
    custom_objects: CustomObjects,
) -> Model:
    """Build the model in a file. `asked` is the class that `load` was called on."""
    base = imported("kerastorch:Model")
    known = {asked.__name__: asked} if asked is not base else {}
    decoder = _open(path, known | by_name(custom_objects), device=asked._devices(device)[0])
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
        model: Model = objects.allocate(cls)
        objects.put_together(model, attributes)
        base.__init__(model, module, device)
        _compile(model, decoder)
        _set_training_state(model, decoder)
    if model._state.missing:
        warn(model._state.missing)
    return model


def load_into(model: Model, path: PathLike, custom_objects: CustomObjects) -> None:
    restore(model, _open(path, custom_objects))


def restore(model: Model, decoder: Decoder, then: Callable[[], None] = lambda: None) -> None:
    """Put a file into `model`, and call `then`. If anything fails, the model is as it was.

    The model keeps its own loss, metrics and optimizer objects if the saved state fits them.
    """
    state, path = model._state, decoder.path
    compiled = state.setup is not None and not state.missing
    with _all_or_nothing(model):
        with container.reading(path):
            assign(model.module, decoder.get("weights"), path, strict=True)
            # The file's optimizer is to hold this model's parameters, and not copies of them.
            decoder.adopt("weights", weights_to_save(model.module))
            decoder.adopt("parts", snapshot.parts(model))
            saved, own = decoder.get("signature"), snapshot.signature(model)
            misfit = saved["loss"] and snapshot.difference(saved, own, "optimizer", "scheduler")
            if (misfit or not compiled) and state.run is None:
                _compile(model, decoder)
            if misfit and compiled and (state.missing or state.run is not None):
                raise LoadError(
                    f"The training state in {path} does not fit this model ({misfit}). Compile it "
                    "as the saved one was, or use load_weights(path)."
                )
            _set_training_state(model, decoder)
            _set_helpers(model, decoder)
            loose = decoder.get("variables")
        then()
        with container.reading(path):
            variables.put_back(model, loose, same_run=state.run is not None)
    if state.missing:
        warn(state.missing)
    elif misfit and compiled:
        warn(
            f"The model is now compiled as the saved one was ({misfit}). To keep your own "
            "settings, use load_weights(path)."
        )


def _compile(model: Model, decoder: Decoder) -> None:
    """Compile as the file says. If a part is missing, do without it, so that predict still can."""
    state, needs = model._state, []
    if "compile" in decoder:
        arguments = decoder.get("compile")
        for name in OBJECT_ARGUMENTS:
            try:
                arguments.setdefault(name, decoder.get(name))
            except MissingObjectError as error:
                needs.append(str(error))
                arguments |= dict.fromkeys((name, *_DEPENDENTS.get(name, ())))
        _check_built(arguments, decoder)
        try:
            state.compile(Settings(**arguments))
        except (ValueError, TypeError) as error:
            state.setup = None
            needs = needs or [f"Cannot compile as {decoder.path} was: {error}"]
    state.missing = decoder.get("missing") if "compile" in decoder or not state.setup else None
    if needs:
        state.missing = (
            f"The model can predict, but fit and evaluate need more. {' '.join(needs)} Or call "
            "compile() yourself, and then model.load(path) to take up the optimizer's state."
        )


def _check_built(arguments: dict[str, Any], decoder: Decoder) -> None:
    # Given a class or a factory, compile would call it.
    kinds = {"optimizer": (Optimizer,), "scheduler": (LRScheduler, Schedule)}
    for name, kind in kinds.items():
        given = arguments[name]
        for one in given.values() if isinstance(given, Mapping) else [given]:
            if one is not None and not isinstance(one, kind):
                raise LoadError(f"{decoder.path} gives {one!r} as its {name}, which is none.")


def _set_training_state(model: Model, decoder: Decoder) -> None:
    state = model._state
    try:
        training = dict(decoder.get("training"))
    except MissingObjectError as error:
        state.missing = f"{error} The model can predict; to train it, call compile() first."
        return
    frozen, names = set(training["frozen"]), plain_names(model.module)
    training |= {"frozen": [real for real in names if names[real] in frozen], "history": None}
    if decoder.get("signature")["loss"] != snapshot.describe_loss(model):
        training |= {k: v for k, v in state.state_dict().items() if k in ("outputs", "losses")}
    if state.run is None:  # A fit that is under way keeps its own history.
        state.history = None  # Or the one that an earlier fit returned would be overwritten.
        try:
            training["history"] = decoder.get("history")
        except MissingObjectError as error:
            warn(f"{error} The model has no history.")
    state.load_state_dict(training)
    if state.setup is not None and state.setup.updater.progress.updates_done:
        for optimizer in state.setup.updater.optimizers.values():
            note_step(optimizer)  # A resumed epoch may end, and step a scheduler, with no batch.


def _set_helpers(model: Model, decoder: Decoder) -> None:
    for name, helper in snapshot.helpers(model).items():
        try:
            if f"helper.{name}" in decoder:
                helper.load_state_dict(decoder.get(f"helper.{name}"))
        except MissingObjectError as error:
            warn(f"{error} The model's {name} stays as it is.")


@contextmanager
def _all_or_nothing(model: Model) -> Iterator[None]:
    state = model._state
    held, training = (state.setup, state.missing, state.history), state.state_dict()
    with ExitStack() as stack:
        for one in (*state.modules().values(), *snapshot.helpers(model).values()):
            if isinstance(one, nn.Module):
                stack.enter_context(undone_on_error(one))
        try:
            yield
        except BaseException:
            state.setup, state.missing, state.history = held
            state.load_state_dict(training | {"history": None})
            raise
