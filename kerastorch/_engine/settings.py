"""The arguments of `compile`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kerastorch._base.messages import check_choice, check_count, check_number

_BY_OUTPUT = ("from_logits", "class_axis", "ignore_index")


@dataclass(frozen=True)
class Settings:
    optimizer: Any = "adam"
    loss: Any = None
    metrics: Any = None
    learning_rate: Any = None
    weight_decay: float | Mapping[Any, float] | None = None
    optimizer_options: Mapping[str, Any] | None = None
    scheduler: Any = None
    scheduler_interval: str | None = None
    loss_weights: Any = None
    weighted_metrics: Any = None
    from_logits: Any = None
    class_axis: Any = None
    ignore_index: Any = -100
    label_smoothing: Any = 0.0
    precision: str = "float32"
    gradient_accumulation_steps: int = 1
    global_clipnorm: float | None = None
    clipvalue: float | None = None
    jit_compile: bool = False
    shift_labels: Any = None
    validation_metrics: Any = None
    clipnorm: float | None = None
    regularizers: Any = None

    def by_output(self) -> dict[str, Mapping[str | None, Any]]:
        """Return those of the arguments that say how to read an output which name their outputs."""
        return {name: one for name in _BY_OUTPUT if isinstance(one := vars(self)[name], Mapping)}

    def spec_arguments(self, output: str | None) -> list[Any]:
        """Return those three arguments for one output."""
        named = self.by_output()
        return [
            named[name].get(output, getattr(Settings, name)) if name in named else vars(self)[name]
            for name in _BY_OUTPUT
        ]

    def all_optimizer_options(self) -> dict[str, Any]:
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return {**(self.optimizer_options or {}), **decay}

    def as_built(self, optimizers: dict[str, Any], drivers: dict[str, Any]) -> "Settings":
        """Return these with what they built. A lambda cannot be saved, but its optimizer can."""

        def as_given(built: dict[str, Any]) -> Any:
            several = built and isinstance(self.optimizer, Mapping)
            return dict(built) if several else next(iter(built.values()), None)

        return replace(
            self,
            optimizer=as_given(optimizers),
            scheduler=as_given({name: one.scheduler for name, one in drivers.items()}),
            scheduler_interval=self.scheduler_interval if drivers else None,
            learning_rate=None,
            weight_decay=None,
            optimizer_options=None,
        )

    def check(self) -> None:
        """Check the plain values. The other arguments are checked as they are built."""
        check_choice("jit_compile", self.jit_compile, [True, False])
        check_count("gradient_accumulation_steps", self.gradient_accumulation_steps)
        for name in ("clipnorm", "global_clipnorm", "clipvalue"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), positive=True)
        if not isinstance(self.weight_decay, Mapping | None):
            check_number("weight_decay", self.weight_decay)
        if self.clipnorm and self.global_clipnorm:
            raise ValueError("Both clipnorm and global_clipnorm are given. Keep one.")
        if not isinstance(self.optimizer_options, Mapping | None):
            raise TypeError(
                "optimizer_options must be a dict such as {'momentum': 0.9}, "
                f"but got {self.optimizer_options!r}."
            )
        if self.weight_decay is not None and "weight_decay" in (self.optimizer_options or {}):
            raise ValueError("weight_decay is also in optimizer_options. Keep one of the two.")
        if self.scheduler is None and self.scheduler_interval is not None:
            raise ValueError("scheduler_interval is given, but no scheduler. Pass scheduler= too.")
