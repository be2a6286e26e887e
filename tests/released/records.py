"""Reading the fixtures, and comparing today's results with the recorded ones."""

import json
import math
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).with_name("0.1.0")


def read(name):
    with zipfile.ZipFile(FOLDER / "pickles.zip") as archive:
        return archive.read(name)


def extract(case):
    """Put a case's files in the working directory."""
    with zipfile.ZipFile(FOLDER / "files.zip") as archive:
        for name in archive.namelist():
            if name.startswith(f"{case}/"):
                path = Path(name.removeprefix(f"{case}/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(name))


@cache
def recorded(group):
    return json.loads((FOLDER / f"{group}.json").read_text())


def plain(value):
    """Return a result as JSON holds it."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def leaves(value, path=""):
    if not (value and isinstance(value, dict | list)):
        return {path: str(value) if isinstance(value, dict | list) else value}
    entries = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, entry in entries for k, v in leaves(entry, f"{path}/{key}").items()}


def assert_matches(result, expected, name=""):
    """Compare keys, their order and values, with room for another CPU's rounding."""
    result, expected = leaves(plain(result)), leaves(expected)
    strays = sorted(result.keys() ^ expected.keys())[:10]
    assert list(result) == list(expected), f"The keys differ in {strays or 'their order'}."
    room = 1e-2 if "bfloat16" in name else 2e-3 if "float16" in name else 2e-5

    def agree(one, other):
        if isinstance(other, float) and isinstance(one, int | float):
            return math.isclose(one, other, rel_tol=5 * room, abs_tol=room)
        return one == other

    wrong = [
        f"{key} is {result[key]!r}, but was {value!r}"
        for key, value in expected.items()
        if not agree(result[key], value)
    ]
    assert not wrong, f"{len(wrong)} of {len(expected)} values differ:\n" + "\n".join(wrong[:10])
