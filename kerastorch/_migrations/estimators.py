"""The attributes of estimators that earlier releases pickled."""

from importlib import import_module
from typing import Any

import numpy as np

from kerastorch._base.tree import leaves


def upgrade_estimator(state: dict[str, Any]) -> dict[str, Any]:
    """Return an estimator's attributes as today's pickles hold them."""
    fitted = state.get("_fitted")
    if fitted is None:
        return state
    # Format 1 held the record itself in place of its fields, and lacked two parameters.
    fields = dict(getattr(fitted, "__dict__", fitted))
    if "model_class" not in fields["params"]:
        fields["params"] = {"model_class": None, "allow_nan": False, **fields["params"]}
    encoding = state.get("_encoding", {})
    for one in (*encoding.get("numbers", ()), *encoding.get("categories", ())):
        _upgrade_scaling(one.get("scaling", {}))
    return {**state, "_fitted": fields}


def _upgrade_scaling(scaling: dict[str, float]) -> None:
    """Up to format 2, a table's number counted as missing if it was 20 ranges out."""
    if scaling and "least" not in scaling:
        reach = 20 * (scaling["high"] - scaling["low"])
        scaling["least"] = scaling["low"] - reach
        scaling["most"] = max(scaling["high"] + reach, scaling["ceiling"])


def take_scaling(state: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the scaling of `y` that a regressor held up to format 2.

    Its model does that now, so the wrappers that gave the metrics the units of `y` are unset.
    """
    names = ("target_mean_", "target_scale_", "_scales")
    old = {name: state.pop(name) for name in names if name in state}
    if old.get("_scales") and "model_" in state:
        setup = import_module("kerastorch._model")._learner(state["model_"]).setup
        metrics = [one.metric for one in setup.objective.metrics] if setup else []
        for metric in metrics + leaves(setup and setup.settings.metrics):
            if type(metric).__name__ == "Rescaled":
                metric.scale, metric.mean = np.ones(()), np.zeros(())
    return old


def upgrade_estimators_model(model: Any, custom_objects: Any) -> None:
    """Give the model from an estimator's file of format 2 the estimator's labels or scaling."""
    stored = vars(model).get("kerastorch_estimator")
    if isinstance(stored, dict) and stored.get("version") == 1:
        import_module("kerastorch.sklearn._storing").read_estimator(model, custom_objects)
