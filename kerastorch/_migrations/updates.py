"""The state of the updater, its schedules and `WeightAveraging` in files of earlier formats."""

from typing import Any

State = dict[str, Any]


def upgrade_updater(state: State) -> State:
    """Format 1 kept neither the first options nor the batch at which its run began."""
    return {"first_options": {}, "first_batch": state["progress"]["batches_done"], **state}


def upgrade_schedule(state: State) -> State:
    """In format 1, a schedule took each batch for one update."""
    return {"pace": (0, 0, 1.0, (0, 0, 0)), **state}


def upgrade_averaging(state: State) -> State:
    """Up to format 2, the first weights had all the mass. Such an average goes on as it began."""
    return {"mass": float(state["count"] > 0), **state}
