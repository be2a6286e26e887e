"""Where `vmap` would compute something else than one fit does, and say nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kerastorch._engine.step import Step
from kerastorch._fast.compiled.compiler import Refusal

# Under vmap, every tensor answers as if it had no gradient.
_ABOUT_GRADIENTS = {
    getattr(Tensor, name).__get__: name for name in ("requires_grad", "grad_fn", "is_leaf")
}


class Guard(TorchFunctionMode):
    """Mends or refuses such calls. It slows every call, so it steps aside if it has met none."""

    def __init__(self) -> None:
        super().__init__()
        self._has_watched = self._has_mended = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self if self._has_mended or not self._has_watched else nullcontext():
            yield
        self._has_watched = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if func in _ABOUT_GRADIENTS:
            raise Refusal(f"forward reads a tensor's {_ABOUT_GRADIENTS[func]}, which vmap hides.")
        if func is functional.one_hot:
            given: list[Any] = [*args, *options.values(), -1]
            self._check_range(*given[:2])
        if func is not functional.embedding:
            return func(*args, **options)
        # vmap joins the fits' tables into one. So an id past the end would train the next fit's
        # row, and only the first fit's padding would be spared.
        ids, table = args[:2]
        self._check_range(ids, len(table))
        if (padding := options.get("padding_idx")) is None:
            return func(*args, **options)
        found = func(*args, **options | {"padding_idx": None})
        return torch.where((ids == padding % len(table)).unsqueeze(-1), found.detach(), found)

    def _check_range(self, ids: Tensor, count: int) -> None:
        """`gather` checks each fit's ids, and makes no host wait for a device."""
        self._has_mended = True
        torch.zeros(1, device=ids.device).expand(count).gather(0, ids.flatten().long())


class _Tripwire:
    """Calls a function at any use of it, even by `isinstance`."""

    def __init__(self, trip: Callable[[], NoReturn]) -> None:
        self.trip = trip

    def __getattribute__(self, name: str) -> Any:
        object.__getattribute__(self, "trip")()


@contextmanager
def hiding_progress(step: Step) -> Iterator[None]:
    """Refuse code that reads this fit's optimizer or history while it computes for every fit."""
    learner, setup, was_read = step.learner, step.learner.compiled(), False

    def refuse() -> NoReturn:
        nonlocal was_read
        was_read = True
        raise Refusal(
            f"{type(step.model).__name__} reads learning_rate, optimizer or history, which differ "
            "between the fits."
        )

    real = setup.updater, learner.history
    setup.updater = learner.history = cast(Any, _Tripwire(refuse))
    try:
        yield
    finally:
        setup.updater, learner.history = real
    if was_read:  # The code has caught the refusal.
        refuse()
