"""`tests/` mirrors the package, so that a module's tests are found from its path."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "kerastorch"
NOT_IN_THE_PACKAGE = {
    "product",  # The product as a whole: its manual, examples and wheel, and stock models.
    "released",  # What earlier releases wrote. Those files name their classes by this path.
    "simulator",  # The simulated accelerator, and its own tests.
    "support",  # Code that the tests of several folders share.
}
TESTED_ELSEWHERE = {"migrations": "released", "regularizers": "optimizers"}


def folders(root):
    found = {file.parent.relative_to(root) for file in root.glob("*/**/*.py")}
    return {"/".join(part.lstrip("_") for part in folder.parts) for folder in found}


def test_the_folders_are_those_of_the_package():
    assert folders(TESTS) - NOT_IN_THE_PACKAGE == folders(PACKAGE) - set(TESTED_ELSEWHERE)


def test_a_file_at_the_top_is_named_after_a_module_at_the_top_of_the_package():
    starts = tuple(f"test_{file.stem.strip('_')}" for file in PACKAGE.glob("*.py"))
    others = {file.name for file in TESTS.glob("*.py") if not file.name.startswith(starts)}
    assert others == {"__init__.py", "conftest.py", Path(__file__).name}


def test_the_support_folder_holds_no_tests():
    assert not list(TESTS.glob("support/test_*.py"))
