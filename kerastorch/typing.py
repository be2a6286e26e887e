"""The types of `Model`'s arguments and results, for annotating your own code.

Three things help with mypy. Annotate a list that mixes names and metric objects as `MetricsLike`.
Set `model.learning_rate` rather than the optimizer's. Give an annotated override of
`compute_loss` all five parameters, with their defaults.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kerastorch._base.urls import Url
from kerastorch.metrics import Metric
from kerastorch.optimizers import Optimizer as KerasOptimizer
from kerastorch.preprocessing import Preprocessor
from kerastorch.schedules import Schedule

__all__ = [
    "ClassWeight",
    "Data",
    "Device",
    "LossLike",
    "MetricsLike",
    "OptimizerLike",
    "Outputs",
    "PathLike",
    "Preprocessors",
    "SchedulerLike",
    "Scores",
    "Verbose",
]


class _Array(Protocol):
    def __array__(self) -> Any: ...


class _Indexed(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


class _TimmScheduler(Protocol):
    def step_update(self, num_updates: int) -> None: ...


_Optimizer: TypeAlias = str | KerasOptimizer | Optimizer | Callable[..., Optimizer]
_Built: TypeAlias = LRScheduler | _TimmScheduler
_Scheduler: TypeAlias = Schedule | _Built | Callable[..., _Built] | None
_Loss: TypeAlias = str | Callable[..., Any] | None
_Metric: TypeAlias = str | Metric | Callable[..., Any] | None
_Metrics: TypeAlias = _Metric | Sequence[_Metric]

#: The data of `fit`, `evaluate` and `predict`. It is an array, a tensor or a frame, a tuple or a
#: dict of them, a `Dataset`, a `DataLoader`, or any iterable of batches. As `y`, a string is the
#: target's key in dict samples.
Data: TypeAlias = _Array | _Indexed | Iterable[Any]
#: What `predict` returns, which is NumPy arrays nested as the module's output is. It is `Any`,
#: since the nesting depends on the model.
Outputs: TypeAlias = Any
#: What `evaluate` returns, which is the loss, a list of the loss and the metrics, or a dict of
#: them. It is `Any`, since the form depends on the call.
Scores: TypeAlias = Any
#: The `optimizer` of `compile`. It is a name, an optimizer, its class or a function of the
#: parameters, or a dict of these by submodule.
OptimizerLike: TypeAlias = _Optimizer | Mapping[str, _Optimizer] | None
#: The `scheduler` of `compile`. It is one of `kerastorch.schedules`, a torch or timm scheduler or a
#: function of the optimizer, or a dict of these by optimizer.
SchedulerLike: TypeAlias = _Scheduler | Mapping[str, _Scheduler]
#: The `loss` of `compile`. It is a name, a loss object or a function, or a list or a dict with one
#: for each output.
LossLike: TypeAlias = _Loss | Sequence[_Loss] | Mapping[str, _Loss]
#: The `metrics` of `compile`. They are names, `Metric` objects, torchmetrics objects or functions,
#: or a list or a dict of these by output.
MetricsLike: TypeAlias = _Metrics | Sequence[_Metrics] | Mapping[str, _Metrics]
#: The `class_weight` of `fit`. It is a dict from label to weight or `"balanced"`, or a dict of
#: these by output.
ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float | str | Mapping[Any, float]]
#: One preprocessor, or a dict or tuple of them in the shape of the data, where `None` skips a part.
Preprocessors: TypeAlias = Preprocessor | Mapping[Any, Any] | Sequence[Any] | None
#: `"auto"`, a device's name, a GPU's number or a `torch.device`, or a list of these with one for
#: each worker.
Device: TypeAlias = str | int | torch.device | Sequence[str | int | torch.device]
#: A local path, or an fsspec URL.
PathLike: TypeAlias = str | os.PathLike[str] | Url
#: `"auto"`, 0, 1 or 2. Any `int` passes a type checker, since it often comes from a command line.
Verbose: TypeAlias = Literal["auto"] | int
