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
    return {**state, "_fitted": fields}
