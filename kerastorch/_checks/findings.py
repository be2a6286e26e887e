"""What `Model.check` returns."""

import textwrap
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Finding:
    """One mistake that `Model.check` has found.

    Attributes:
        kind: "unregistered", "mixes_samples", "channels_last", "no_gradient", "random_in_eval",
            "sees_future", "first_loss", "input_scale" or "cannot_fit".
        where: The dotted name of the layer or parameter. It is "" for the module itself.
        message: The layer, the evidence and the fix.
    """

    kind: str
    where: str
    message: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class Findings(list[Finding]):
    """A list that prints as advice."""

    def __repr__(self) -> str:
        lines = (textwrap.fill(str(one), 100, subsequent_indent="    ") for one in self)
        return "\n".join(lines) or "The check found nothing wrong."


def label(module: nn.Module, name: str) -> str:
    """Name one of the module's layers in a sentence."""
    kind = type(dict(module.named_modules())[name]).__name__
    return f"the layer {name!r} ({kind})" if name else f"the module ({kind})"
