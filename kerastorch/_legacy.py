"""Opening the pickles of release 0.1.0, which name private classes that are gone.

Each such name gives an inert record, from which `as_plain` reads what today's pickles hold.
"""

import sys
import types
from typing import Any

from kerastorch._engine.settings import Settings
from kerastorch.losses import OutputSpec

_RETIRED = {
    "_callables": "UserFunction",
    "_precision": "Precision",
    "_state": "State",
    "_workers": "Workers",
    "_optimizers": "",
    "_optimizers.fused": "Stepper",
    "_optimizers.scheduling": "OwnScheduling TorchScheduling",
    "_steps": "",
    "_steps.forward": "Forward",
    "_steps.heads": "Head",
    "_steps.loss_metric": "LossMetric",
    "_steps.objective": "Objective Tracked",
    "_steps.settings": "Settings",
    "_steps.setup": "Setup",
    "_steps.updater": "Progress Updater",
}


class Record:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        # A class with slots gives them second in a pair, or as a list if it is frozen.
        state = state[1] if isinstance(state, tuple) else state
        vars(self).update(state if isinstance(state, dict) else {})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def install(moved: dict[str, dict[str, Any]]) -> None:
    """Let pickle import the old paths. `moved` has, by module, the objects that only moved."""
    moved = {"_reading": {"Reading": OutputSpec}, **moved}
    for path, names in _RETIRED.items():
        home = {"__module__": f"kerastorch.{path}"}
        moved[path] = {name: type(name, (Record,), dict(home)) for name in names.split()}
    for path, members in moved.items():
        module = sys.modules[f"kerastorch.{path}"] = types.ModuleType(f"kerastorch.{path}")
        vars(module).update(members)


def as_plain(state: Record) -> dict[str, Any]:
    """Return the `_state` of an old `Model` as version 1 of `_pickling.as_plain`."""
    kept = ("module", "devices", "missing", "frozen", "target_key", "history", "warned")
    plain = {"version": 1, "training_id": state.lineage, **{k: vars(state)[k] for k in kept}}
    if state.setup is None:
        return plain
    updater, objective = state.setup.updater, state.setup.objective
    keys = [f"{head.name}_loss" if objective.several else "loss" for head in objective.losses]
    losses = [getattr(head.loss, "module", None) for head in objective.losses]
    settings = Settings(**vars(state.setup.settings))
    plain["compiled"] = {
        "settings": vars(settings.as_built(updater.optimizers, updater.schedulings)),
        "losses": dict(zip(keys, losses, strict=True)),
        "outputs": [
            vars(head) | {k: getattr(head.reading, k) for k in ("kind", "scale", "found_axis")}
            for head in objective.heads
        ],
        "updater": {
            "schedulers": {name: _schedule(one) for name, one in updater.schedulings.items()},
            "scalers": {name: one.state_dict() for name, one in updater.scalers.items() if one},
            "progress": vars(updater.progress),
            "rate_used": updater.rate_used,
            "first_options": updater.first_options,
        },
        **{k: vars(updater)[k] for k in ("optimizers", "known", "frozen_out", "rate_asked")},
    }
    return plain


def _schedule(scheduling: Record) -> Any:
    if "_peaks" not in vars(scheduling):
        return scheduling.scheduler.state_dict()
    own = {key: vars(scheduling)[f"_{key}"] for key in ("total", "peaks", "set")}
    return {"step": scheduling.steps_done, **own}
