"""How much a file may declare. Each limit is far above real models, and is checked at once."""

import itertools
import math
from typing import Any

DEPTH = 128  # A level of modules takes two: the module, and its table of children.
MODULES = 1_000_000  # Counting a shared one once for each path to it.
# Values that take no room in the file: repeats of shared ones, the numbers of a range, the entries
# that `expand` adds to a parameter, and the rows of an empty tensor.
VALUES = 10_000_000
AXES = 32
MANIFEST_BYTES = 2**30
COMPRESSION = 100  # Of a torch file. Torch compresses nothing, and weights would hardly shrink.


def check_shape(shape: Any) -> None:
    """Refuse what is no shape, and an empty one that has too many rows to go through."""
    if len(shape) > AXES or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError(f"it has a shape that is not up to {AXES} sizes")
    if 0 in shape and math.prod(itertools.takewhile(bool, shape)) > VALUES:
        raise ValueError(f"it has an empty tensor of more than {VALUES} rows")
