"""The running state of metrics and trackers, as formats 1 and 2 wrote it."""

from typing import Any

import torch
from torch import Tensor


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


def metric_attributes(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes of one of our metrics. Only today's have `_saw_nan`."""
    if "_saw_nan" in state:
        return state
    state = {"_saw_nan": False, **state}
    if not isinstance(state.get("_sums", []), list):  # Format 1 pickled the object.
        state["_sums"] = state["_sums"].state_dict()
    names = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("kerastorch.")}
    of_keras = ("thresholds", "top_k", "class_id", "num_classes", "multi_label", "from_logits")
    is_plain = all(state.get(name) is None for name in of_keras)
    if is_plain and names & {"Accuracy", "Precision", "Recall", "IoU", "AUC"}:
        state["_assumed"] = "logits"  # They took logits, and their callers still give them.
    if "CosineSimilarity" in names and "_loss" in state:
        state["axis"] = state.pop("_loss").axis
        state["_sums"] = cosine_state({"sums": state.get("_sums", [])}, state["axis"])["sums"]
    return state


def cosine_state(state: dict[str, Any], axis: int | None) -> dict[str, Any]:
    """The class added up its loss, which is minus the cosine. The string, with no axis, did not."""
    if "saw_nan" in state or axis is None or not state["sums"]:
        return state
    total, count = state["sums"]
    return {"sums": [-total, count]}


def moment_totals(totals: list[Tensor]) -> list[Tensor]:
    """`R2` had no count of rows, and in format 1 it measured from an origin of 0."""
    if len(totals) != 1:
        return totals
    moments = totals[0]
    if len(moments) == 4:
        moments = torch.cat([moments, torch.zeros_like(moments[:1])])
    return [moments, moments.new_zeros(())]
