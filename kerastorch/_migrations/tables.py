"""The tabular estimators of format 2, which read each column by its dtype."""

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
