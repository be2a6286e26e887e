"""Losses with options that torch has no class for. Most losses are passed by name."""

from kerastorch.losses._objects import Dice, Focal

__all__ = ["Dice", "Focal"]
