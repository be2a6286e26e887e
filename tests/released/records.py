"""Reading the fixtures, and comparing today's results with the recorded ones."""

import json
import math
import re
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
import torch

from tests.released.corrections import CORRECTED

HERE = Path(__file__).parent
# Commits 1daa80c and c06ea4a both called themselves 0.1.0, so the file format names a release.
RELEASES = ["format-1", "format-2"]


def read(release, name):
    with zipfile.ZipFile(HERE / release / "pickles.zip") as archive:
        return archive.read(name)


def extract(release, case):
    """Put a case's files in the working directory."""
    with zipfile.ZipFile(HERE / release / "files.zip") as archive:
        for name in archive.namelist():
            if name.startswith(f"{case}/"):
                path = Path(name.removeprefix(f"{case}/"))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.read(name))


@cache
def recorded(release, group):
    path = HERE / release / f"{group}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def cases(group):
    """Return the release and the name of each case that is recorded in a group."""
    return [(release, name) for release in RELEASES for name in recorded(release, group)]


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


def assert_as_released(result, release, group, name):
    """Compare keys, their order and values, with room for another CPU's rounding."""
    case = f"{release}/{group}/{name}"
    skipped = [keys for where, keys in CORRECTED if re.search(where, case)]
    result, expected = (
        {k: v for k, v in leaves(one).items() if not any(re.search(keys, k) for keys in skipped)}
        for one in (plain(result), recorded(release, group)[name])
    )
    assert expected, "The corrections leave nothing to compare."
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
