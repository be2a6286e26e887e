"""A `Learner` in a pickle or a deep copy: a plain dict of public objects, with a version.

The model turns it back when it is first used. By then every object in the pickle is whole, even if
the module refers back to the model, and whatever `__setstate__` a subclass has.
"""

import copyreg
import warnings
from typing import Any

from kerastorch._devices.fsdp import Sharded, strategy_for
from kerastorch._devices.workers import ONE_PROCESS
from kerastorch._engine.learner import Learner, Setup
from kerastorch._engine.objective import Objective
from kerastorch._engine.settings import Settings
from kerastorch._engine.updater import Updater
from kerastorch.callbacks import History
from kerastorch.optimizers._scheduling import build_drivers
from kerastorch.regularizers._penalty import penalty_for

VERSION = 2  # With preprocessors, which a release that reads version 1 would leave out.
# Beside the `TrainingRecord`.
_AS_THEY_ARE = ("missing", "history", "warned", "shard", "preprocessor", "target_preprocessor")


def as_plain(learner: Learner) -> dict[str, Any]:
    if isinstance(learner.strategy, Sharded):
        raise TypeError(
            "A sharded model cannot be pickled or copied, as each worker holds only a part of it. "
            "Call model.save(path) on every worker, and Model.load(path) for a whole model."
        )
    plain = {name: getattr(learner, name) for name in ("module", "devices", *_AS_THEY_ARE)}
    if (setup := learner.setup) is not None:
        updater = setup.updater
        plain["compiled"] = {
            "settings": dict(vars(setup.settings)),
            "losses": setup.objective.modules(),
            "outputs": setup.objective.state_dict(),
            "optimizers": updater.optimizers,
            "updater": updater.state_dict() | {"optimizers": None},
            "known": updater.known,
            "frozen_out": updater.frozen_out,
            "rate_asked": updater.rate_asked,
        }
    weights = learner.family.weights_apart()
    version = VERSION if learner.preprocessors() else 1
    return {"version": version, "weights": weights, **learner.record(), **plain}


def from_plain(plain: dict[str, Any]) -> Learner:
    if plain["version"] > VERSION:
        raise ValueError(
            f"This model's pickle has version {plain['version']}, and this release reads up to "
            f"version {VERSION}. Upgrade kerastorch to open it."
        )
    learner = Learner(plain["module"], plain["devices"], ONE_PROCESS, History)
    learner.family.take_weights(plain.get("weights", []))
    vars(learner).update({name: plain[name] for name in _AS_THEY_ARE if name in plain})
    learner.load_record(plain)
    if (compiled := plain.get("compiled")) is None:
        return learner
    settings, optimizers = Settings(**compiled["settings"]), compiled["optimizers"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They were given when the original was compiled.
        learner.strategy = strategy_for(
            learner.device, settings.precision, ONE_PROCESS, learner.module
        )
        objective = Objective(settings, learner.family)
        drivers = build_drivers(settings.scheduler, optimizers, settings.scheduler_interval)
    for key, loss in objective.modules().items():  # Some are made anew, from a name or a function.
        if loss is not compiled["losses"][key]:
            vars(loss).update(vars(compiled["losses"][key]))
    objective.load_state_dict(compiled["outputs"])
    precision = learner.strategy.precision
    updater = Updater(optimizers, drivers, settings, precision, compiled["known"])
    updater.load_progress(compiled["updater"])
    updater.frozen_out, updater.rate_asked = compiled["frozen_out"], compiled["rate_asked"]
    learner.setup = Setup(
        settings, objective, updater, penalty_for(settings.regularizers, learner.module)
    )
    return learner


def _reduce(learner: Learner) -> Any:
    return dict, (), None, None, iter(as_plain(learner).items())


copyreg.pickle(Learner, _reduce)
