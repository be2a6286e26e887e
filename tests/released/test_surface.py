"""The public names and signatures change only on purpose, together with the changelog."""

import pytest

from tests.released.surface import SNAPSHOT, surface

pytestmark = pytest.mark.cpu_only


def test_the_public_surface_equals_its_snapshot():
    today, snapshot = set(surface()), set(SNAPSHOT.read_text().splitlines())
    changes = [f"{'+' if line in today else '-'} {line}" for line in sorted(today ^ snapshot)]
    assert not changes, (
        "Describe these changes in CHANGELOG.md, and run `python -m tests.released.surface`:\n"
        + "\n".join(changes)
    )
