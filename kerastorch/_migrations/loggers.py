"""The state of loggers in backups of formats 1 and 2."""

from typing import Any


def csv_logger_state(state: dict[str, Any]) -> dict[str, Any]:
    """Those backups hold every row, where today's hold a place in the file."""
    if "rows" not in state:
        return state
    rows = [{key: cell or "" for key, cell in row.items()} for row in state["rows"]]
    return {
        "sent": [state.get("last_step") or -1, []],
        "place": {"count": 0, "checksum": 0, "earlier": [0, 0], "tail": rows},
    }
