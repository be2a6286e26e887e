"""The running state of metrics and trackers, as formats 1 and 2 wrote it."""

from typing import Any


def tracker_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return a backup's tracker with its means as `[kind, name, totals]`.

    They were a dict, in which a key's spelling told its kind.
    """
    if not isinstance(state["means"], dict):
        return state
    means = [
        ["term", key[1:], totals]
        if key[:1] == "\n"
        else ["logged" if key else "adjusted", key, totals]
        for key, totals in state["means"].items()
    ]
    return {"weights": None, "sources": {}, **state, "means": means}
