"""An estimator's callbacks: their names, and the copies that one fit works on."""

import time
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from kerastorch._base.messages import warn
from kerastorch.callbacks import BackupAndRestore
from kerastorch.sklearn._copying import Memo, copied
from kerastorch.sklearn._options import options_for, with_options


def named_callbacks(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the callbacks by name, or by place. `callbacks__stop=...` takes the place of one."""
    given = params.get("callbacks")
    if not isinstance(given, Mapping):
        listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
        given = {str(index): callback for index, callback in enumerate(listed)}
    return {name: params.get(f"callbacks__{name}", one) for name, one in given.items()}


def new_fit_name() -> str:
    """Return what `{fit}` stands for. No seed bears on it, or the folds would all get the same."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def callbacks_for_fit(params: Mapping[str, Any], fit_name: str) -> Any:
    """Return copies with their options in force: a dict if a dict was given, and else a list."""
    made: dict[str, Any] = {}
    memo: Memo = {}  # One for all, so that a callback that holds another gets the one that runs.
    for name, given in named_callbacks(params).items():
        if not isinstance(name, str) or "__" in name or name.endswith("_"):
            raise ValueError(
                f"callbacks has the key {name!r}, but a key must be a string with no '__' in it "
                "and no '_' at its end, to be written as in callbacks__stop__patience."
            )
        options = options_for(f"callbacks__{name}", params)
        if given is None:
            continue
        made[name] = callback = with_options(copied(given, memo=memo), options, memo=memo)
        for key, value in list(getattr(callback, "__dict__", {}).items()):
            if isinstance(value, str | PurePath) and "{fit}" in str(value):
                vars(callback)[key] = type(value)(str(value).replace("{fit}", fit_name))
                if isinstance(callback, BackupAndRestore):
                    warn(
                        "BackupAndRestore has {fit} in its folder, which is new for every fit, so "
                        "no later fit will find this backup. Give it a fixed folder, in a single "
                        "fit."
                    )
    return made if isinstance(params.get("callbacks"), Mapping) else list(made.values())
