"""The types of `Model`'s arguments and results, for annotating your own code."""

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

#: An array, tensor or frame, several of them in a tuple or a dict, a `Dataset`, a `DataLoader`, or
#: any iterable of batches. As `y`, a string is the target's key in dict samples.
Data: TypeAlias = _Array | _Indexed | Iterable[Any]
#: What `predict` gives: NumPy arrays, nested as the module's output is.
Outputs: TypeAlias = Any
#: What `evaluate` gives: the loss, a list of it and the metrics, or a dict of them.
Scores: TypeAlias = Any
#: A name, an optimizer, its class or a function of the parameters; or a dict of them by submodule.
OptimizerLike: TypeAlias = _Optimizer | Mapping[str, _Optimizer] | None
#: One of our schedules, a torch scheduler or a function of the optimizer; or a dict of them.
SchedulerLike: TypeAlias = _Scheduler | Mapping[str, _Scheduler]
#: A name, a torch loss or a function; or a list or a dict with one for each output.
LossLike: TypeAlias = _Loss | Sequence[_Loss] | Mapping[str, _Loss]
#: Names, `Metric`s, functions or torchmetrics objects; or a list or a dict of those by output.
MetricsLike: TypeAlias = _Metrics | Sequence[_Metrics] | Mapping[str, _Metrics]
#: A weight for each label, or "balanced"; or a dict of those by output.
ClassWeight: TypeAlias = Literal["balanced"] | Mapping[Any, float | str | Mapping[Any, float]]
#: One preprocessor, or a dict or tuple of them in the shape of the data. None skips a part.
Preprocessors: TypeAlias = Preprocessor | Mapping[Any, Any] | Sequence[Any] | None
#: "auto", a name, a GPU's number or a `torch.device`; or a list of these, one for each worker.
Device: TypeAlias = str | int | torch.device | Sequence[str | int | torch.device]
PathLike: TypeAlias = str | os.PathLike[str] | Url
#: "auto", 0, 1 or 2. Any `int` passes a type checker, since it often comes from a command line.
Verbose: TypeAlias = Literal["auto"] | int
