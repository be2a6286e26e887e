"""Losses with options that torch has no class for. Most losses are passed by name."""

from kerastorch.losses._objects import Dice, Focal
from kerastorch.losses._resolve import output_spec
from kerastorch.losses._spec import OutputSpec

__all__ = ["Dice", "Focal", "OutputSpec", "output_spec"]
