"""The arguments of `compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerastorch._messages import check_choice, check_count, check_number


@dataclass(frozen=True)
class Settings:
    optimizer: Any = "adam"
    loss: Any = None
    metrics: Any = None
    learning_rate: float | Mapping[str, float] | None = None
    weight_decay: float | None = None
    optimizer_options: Mapping[str, Any] | None = None
    scheduler: Any = None
    scheduler_interval: str | None = None
    loss_weights: Any = None
    weighted_metrics: Any = None
    from_logits: Any = None
    class_axis: Any = None
    ignore_index: Any = -100
    precision: str = "float32"
    gradient_accumulation_steps: int = 1
    global_clipnorm: float | None = None
    clipvalue: float | None = None
    jit_compile: bool = False

    def by_output(self) -> dict[str, Mapping[str | None, Any]]:
        """Return those of the arguments that say how to read an output which name their outputs."""
        names = ("from_logits", "class_axis", "ignore_index")
        return {name: vars(self)[name] for name in names if isinstance(vars(self)[name], Mapping)}

    def of(self, output: str | None) -> "Settings":
        """Return the settings of one output, checked."""
        named = self.by_output().items()
        own = replace(self, **{k: given.get(output, getattr(Settings, k)) for k, given in named})
        check_choice("from_logits", own.from_logits, [None, True, False])
        check_choice("class_axis", own.class_axis, [None, -1, 1, 2, 3, 4, -2, -3])
        if isinstance(own.ignore_index, bool) or not hasattr(own.ignore_index, "__index__"):
            raise ValueError(f"ignore_index must be a whole number, but got {own.ignore_index!r}.")
        return own

    def check(self) -> None:
        """Check the plain values. The other arguments are checked as they are built."""
        check_choice("jit_compile", self.jit_compile, [True, False])
        check_count("gradient_accumulation_steps", self.gradient_accumulation_steps)
        for name in ("global_clipnorm", "clipvalue", "weight_decay"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), positive=name != "weight_decay")
        if not isinstance(self.optimizer_options, Mapping | None):
            raise TypeError(
                "optimizer_options must be a dict such as {'momentum': 0.9}, "
                f"but got {self.optimizer_options!r}."
            )
        if self.weight_decay is not None and "weight_decay" in (self.optimizer_options or {}):
            raise ValueError("weight_decay is also in optimizer_options. Keep one of the two.")
        if self.scheduler is None and self.scheduler_interval is not None:
            raise ValueError("scheduler_interval is given, but no scheduler. Pass scheduler= too.")
