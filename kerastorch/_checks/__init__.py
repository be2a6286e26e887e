"""Diagnostics: they refuse what would train without a word, and change no result."""

from kerastorch._checks.before_training import (
    check_epochs,
    check_resumed,
    check_validation,
)
from kerastorch._checks.first_batch import checks_for, watch_structure, watching_activations
from kerastorch._checks.hints import add_hint, explain_failure
from kerastorch._checks.keras_names import explain_attribute, refuse_arguments
from kerastorch._checks.names import check_objective
from kerastorch._checks.schedulers import check_schedulers, check_schedulers_without_epochs
from kerastorch._checks.spreads import refusing_spreads
from kerastorch._checks.subclasses import refuse_call

__all__ = [
    "add_hint",
    "check_epochs",
    "check_objective",
    "check_resumed",
    "check_schedulers",
    "check_schedulers_without_epochs",
    "check_validation",
    "checks_for",
    "explain_attribute",
    "explain_failure",
    "refuse_arguments",
    "refuse_call",
    "refusing_spreads",
    "watch_structure",
    "watching_activations",
]
