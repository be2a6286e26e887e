"""The tabular estimators of format 2, which read each column by its dtype, and their network."""

from collections.abc import Mapping
from typing import Any

_ANY_NUMBER = {"smallest": 0.0, "largest": 1e300, "is_whole": False, "has_thousandths": True}
_ANY_DATE = {"span": (0.0, 3e9), "century": -365 * 86_400.0}
_DETAILS: dict[str, dict[str, Any]] = {
    "number": {"decimal": None, "is_given": False, "unit": "", **_ANY_NUMBER},
    "date": {"format": None, "month_first": None, "zone": None, **_ANY_DATE},
    # Only levels that repeated were kept, so none may be a number though most cells were.
    "category": {"spellings": {}, "takes_numbers": True},
    "ignore": {},
}


def upgrade_table(state: dict[str, Any]) -> None:
    """Give an estimator's attributes the rules of a `Table` that reads as it did."""
    state.setdefault("column_types", None)
    if "_encoding" not in state or "_table" in state:
        return
    encoding = state["_encoding"]
    kinds = [{None: "ignore", "text": "category"}.get(one, one) for one in encoding["kinds"]]
    texts = {one["part"]: one["texts"] for one in encoding["categories"]}
    used = {one["part"] for one in (*encoding["numbers"], *encoding["categories"])}
    names, rules, part = state.get("feature_names_in_"), [], 0
    for place, kind in enumerate(kinds):
        parts = range(part, part := part + (5 if kind == "date" else 1))
        levels = texts.get(parts[0], []) if kind == "category" else []
        rule = {
            "name": place if names is None else str(names[place]),
            "is_named": names is not None,
            "kind": kind,
            "levels": [text for text in levels if text is not None],
            "used": not used.isdisjoint(parts),
            **{"missing": 0, "unparsed": 0, "reason": "an earlier release kept no counts"},
        }
        rules.append(rule | _DETAILS[kind])
    state["_encoding"] = {**encoding, "kinds": kinds}
    state["_table"] = {"column_types": None, "rules": rules}


def upgrade_weights(network: Any, weights: dict[str, Any], prefix: str, bounds: Any) -> None:
    """Complete weights of format 2 with values that change no output, such as the open `bounds`."""
    own = network.state_dict()
    is_new = {key: key.startswith(("relevance", "bounds.", "kernels.", "trees.")) for key in own}
    if any(new == (prefix + key in weights) for key, new in is_new.items()):
        return
    added = {key: own[key] for key in own if is_new[key]} | bounds.state_dict(prefix="bounds.")
    added["relevance"] = own["relevance"].new_ones(own["relevance"].shape)
    added |= {key: own[key].new_zeros(()) for key in own if key.endswith(".share")}
    weights.update({prefix + key: value for key, value in added.items()})
    network.activation = "relu"


def as_format_2(network: Any, encoding: Mapping[str, Any], dropout: Any) -> None:
    """Turn a new fit's network into the one that its backup of format 2 holds."""
    del network.bounds, network.relevance, network.activation, network._is_bounded
    network.dropout = 0.0 if dropout == "auto" else network.dropout
    for one in (*encoding["numbers"], *encoding["categories"]):
        if scaling := one.get("scaling"):  # With no bounds, only these limit the linear path.
            low, high = scaling["low"], scaling["high"]
            scaling.update(floor=low - 2 * (high - low), ceiling=high + 2 * (high - low))
            scaling.update(least=low - 20 * (high - low), most=high + 20 * (high - low))


def format_2_training(params: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """Return the parameters with what "auto" comes to in a fit that format 2 began."""
    epochs = min(max(round(100 * (3000 / rows) ** 0.6), 8), 100)
    values = {"epochs": epochs, "learning_rate": 0.03, "patience": 10}
    return {**params, **{name: value for name, value in values.items() if params[name] == "auto"}}
