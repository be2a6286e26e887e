"""Diagnostics: they refuse or warn of what would train without a word, and change no result."""

from kerastorch._checks.before_training import (
    check_epochs,
    check_modes,
    check_resumed,
    check_validation,
)
from kerastorch._checks.first_batch import add_checks, watching_activations
from kerastorch._checks.names import check_objective
from kerastorch._checks.schedulers import check_schedulers, check_schedulers_without_epochs
from kerastorch._checks.subclasses import check_unused_code, watching_outside_layers

__all__ = [
    "add_checks",
    "check_epochs",
    "check_modes",
    "check_objective",
    "check_resumed",
    "check_schedulers",
    "check_schedulers_without_epochs",
    "check_unused_code",
    "check_validation",
    "watching_activations",
    "watching_outside_layers",
]
