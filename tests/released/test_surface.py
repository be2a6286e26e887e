"""Every call that the release accepted still binds in the same way."""

from tests.released.records import recorded
from tests.released.surface import surface


def by_position(parameters):
    return [one for one in parameters if "POSITIONAL" in one[1]]


def extends(today, released):
    if released == "attribute":
        return True
    if isinstance(released, str) or isinstance(today, str):
        return today == released
    today = [one[:2] if one[:2] in released else one for one in today]  # It has gained a default.
    added = [one for one in today if one not in released]
    return (
        [one for one in today if one in released] == released
        and by_position(today)[: len(by_position(released))] == by_position(released)
        and all(len(one) == 3 or one[1].startswith("VAR_") for one in added)
    )


def test_no_released_name_is_gone():
    assert recorded("surface").keys() - surface().keys() == set()


def test_signatures_have_only_gained_optional_parameters():
    today = surface()
    changed = {
        name: {"released": released, "today": today[name]}
        for name, released in recorded("surface").items()
        if name in today and not extends(today[name], released)
    }
    assert changed == {}
