"""NumPy's and Python's own random generators, as plain data."""

import random
from typing import Any

import numpy as np

KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_ALGORITHMS = ("PCG64", "PCG64DXSM", "SFC64", "MT19937")


def state_of(generator: Any) -> Any:
    """Return a generator's state, or None if `rebuild` could not take it."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_old = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_old else generator.bit_generator.state
    return state if state["bit_generator"] in _ALGORITHMS else None


def set_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state
    return generator


def rebuild(kind: str, state: Any) -> Any:
    cls: Any = {cls.__name__: cls for cls in KINDS}[kind]
    if cls is random.Random:
        return set_state(cls(0), state)
    # NumPy reads from this place in its table unchecked.
    if state["bit_generator"] not in _ALGORITHMS or not 0 <= state["state"].get("pos", 0) <= 624:
        raise ValueError("it has a random generator in an impossible state")
    return set_state(cls(getattr(np.random, state["bit_generator"])(0)), state)
