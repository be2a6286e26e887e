"""The state of `WeightAveraging` in backups of formats 1 and 2."""

from typing import Any


def upgrade_averaging(state: dict[str, Any]) -> dict[str, Any]:
    """An uncorrected average gave its first weights all the mass, and goes on as it began."""
    return {"mass": float(state["count"] > 0), **state}
