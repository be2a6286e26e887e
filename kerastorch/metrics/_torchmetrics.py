"""The running state of a torchmetrics object, which its own `state_dict` leaves out."""

from typing import Any

import torch

from kerastorch._base.tree import map_tensors


def is_torchmetric(value: Any) -> bool:
    return all(hasattr(value, method) for method in ("update", "compute", "reset", "modules"))


def stateful_parts(metric: Any) -> list[Any]:
    return [part for part in metric.modules() if hasattr(part, "add_state")]


def get_state(metric: Any) -> dict[str, Any]:
    return {"parts": [map_tensors(torch.clone, one.metric_state) for one in stateful_parts(metric)]}


def set_state(metric: Any, state: dict[str, Any]) -> None:
    for part, values in zip(stateful_parts(metric), state["parts"], strict=True):
        for name, value in values.items():
            setattr(part, name, map_tensors(torch.clone, value))
        # Or `compute` would give the result that it has cached, or warn that it has seen no data.
        part._computed, part._update_count = None, max(part._update_count, 1)
