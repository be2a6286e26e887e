"""The attributes of estimators that earlier releases pickled."""

from typing import Any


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
