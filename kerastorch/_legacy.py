"""A `Model` in a pickle of format 1, whose private classes are gone.

Each of them unpickles as a `Retired` record, from which `as_plain` reads what today's pickles hold.
"""

from typing import Any

from kerastorch._engine.settings import Settings
from kerastorch._migrations import Retired


def as_plain(state: Retired) -> dict[str, Any]:
    """Return the `_state` of an old `Model` as version 1 of `_pickling.as_plain`."""
    plain = {**vars(state), "version": 1, "training_id": state.lineage}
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


def _schedule(scheduling: Retired) -> Any:
    if "_peaks" not in vars(scheduling):
        return scheduling.scheduler.state_dict()
    counts = {key: vars(scheduling)[f"_{key}"] for key in ("total", "peaks", "set")}
    return {"step": scheduling.steps_done, **counts}
