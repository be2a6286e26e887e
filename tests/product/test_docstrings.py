"""Every public name has a docstring that describes its arguments and its result."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kerastorch
from kerastorch.callbacks import FitState
from kerastorch.vision import ImageDataset

pytestmark = pytest.mark.cpu_only

MODULES = ["kerastorch"] + [
    found.name
    for found in pkgutil.walk_packages(kerastorch.__path__, "kerastorch.")
    if "._" not in found.name
]
NO_RESULT = {"None", "NoReturn", "_empty"}
NEVER_BUILT_BY_USERS = (kerastorch.Comparison, kerastorch.Report, FitState, ImageDataset)


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "kerastorch"


def section(docstring, title):
    found = re.search(rf"^(?:{title}):\n((?:(?: .*)?\n)*)", docstring + "\n", re.MULTILINE)
    return found[1] if found else ""


def says_its_result(docstring):
    """Google's style lets a summary that starts with the verb stand for the section."""
    return bool(section(docstring, "Returns|Yields") or re.match(r"(Return|Yield) ", docstring))


def faults_of(value, docstring, is_method=False):
    """Return what is wrong with the docstring of a class, a function or a property."""
    if not docstring:
        return ["has no docstring"]
    if not callable(value) or value in NEVER_BUILT_BY_USERS:
        return []
    try:
        signature = inspect.signature(value)
    except ValueError:  # An exception or a list, whose constructor is Python's.
        signature = inspect.Signature()
    taken = list(signature.parameters.values())[is_method:]
    # An argument of the type NoReturn exists only so that a mistake gets a helpful error.
    needed = [one.name for one in taken if "NoReturn" not in str(one.annotation)]
    entries = section(docstring, "Args")
    if dataclasses.is_dataclass(value):  # The fields of a result are what one reads from it.
        entries = entries or section(docstring, "Attributes")
    described = re.findall(r"^    \*{0,2}(\w+):\s+\S", entries, re.MULTILINE)
    faults = [f"does not describe {name}" for name in needed if name not in described]
    faults += [
        f"describes {name}, which it does not take"
        for name in described
        if name not in signature.parameters
    ]
    result = signature.return_annotation
    has_result = getattr(result, "__name__", str(result)) not in NO_RESULT
    if has_result and not isinstance(value, type) and not says_its_result(docstring):
        faults.append("does not say what it returns")
    return faults


def members_of(cls):
    """Yield the name and the owner of each public member that one of our classes defines."""
    for name in dir(cls):
        owner = next((base for base in cls.__mro__ if name in vars(base)), None)
        # scikit-learn generates the set_*_request methods, and their docstrings.
        is_public = (name[0] != "_" or name == "__call__") and not name.endswith("_request")
        if is_public and (is_ours(owner) or owner is cls):
            yield name, owner


def inherited_docstring(cls, name):
    """Return a member's docstring as help() finds it, but never one of another library's."""
    for base in cls.__mro__:
        if name in vars(base) and (base is cls or is_ours(base)) and getattr(base, name).__doc__:
            return inspect.cleandoc(getattr(base, name).__doc__)
    return ""


def faults_in(label, value):
    """Return a line for each fault of a function, or of a class and its public members."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    if isinstance(value, type) and docstring.startswith(f"{value.__name__}("):
        docstring = ""  # What a dataclass makes up for itself.
    lines = [f"{label} {fault}" for fault in faults_of(value, docstring)]
    for name, owner in members_of(value) if isinstance(value, type) else ():
        member = getattr(value, name, None)
        if isinstance(member, property | functools.cached_property) or inspect.isroutine(member):
            is_method = callable(member) and "self" in inspect.signature(member).parameters
            faults = faults_of(member, inherited_docstring(value, name), is_method)
            lines += [f"{owner.__name__}.{name} {fault}" for fault in faults]
    return lines


def has_a_doc_comment(module, name):
    """Return whether a constant or a type alias has a `#:` comment, which Sphinx reads."""
    return bool(re.search(rf"^#: .+\n{name}\b", inspect.getsource(module), re.MULTILINE))


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_describes_its_arguments_and_its_result(name):
    module = importlib.import_module(name)
    faults = [] if module.__doc__ else [f"{name} has no docstring"]
    for exported in module.__all__:
        value = getattr(module, exported)
        if inspect.ismodule(value):
            assert value.__name__ in MODULES
        elif is_ours(value) and (isinstance(value, type) or inspect.isroutine(value)):
            faults += faults_in(exported, value)
        elif not has_a_doc_comment(module, exported) and not inspect.isclass(value):
            faults.append(f"{exported} has no #: comment")
    assert not faults, "\n" + "\n".join(dict.fromkeys(faults))


def test_an_argument_that_is_added_to_fit_must_be_described():
    class Grown(kerastorch.Model):
        __doc__ = kerastorch.Model.__doc__

        def fit(self, *, patience: int) -> None:
            pass

    assert "Grown.fit does not describe patience" in faults_in("Grown", Grown)
    del Grown.fit
    assert faults_in("Grown", Grown) == []


def test_each_kind_of_fault_is_found():
    class Scaler:
        """Scale numbers. The factor: it is named here, but not in the section.

        Args:
            offset: What to add.
            gone: An argument that was removed.
        """

        def __init__(self, factor, offset, **options):
            pass

        @property
        def bare(self):
            pass

        def scale(self, x) -> float:
            """Scale one number.

            Args:
                x: The number.
            """

    assert faults_in("Scaler", Scaler) == [
        "Scaler does not describe factor",
        "Scaler does not describe options",
        "Scaler describes gone, which it does not take",
        "Scaler.bare has no docstring",
        "Scaler.scale does not say what it returns",
    ]


# Under the real -OO, Python would first compile all of torch again.
WITHOUT_DOCSTRINGS = """
import importlib, importlib.machinery, sys

loader = importlib.machinery.SourceFileLoader
usual = loader.get_code

def get_code(self, name):
    if name.partition(".")[0] != "kerastorch":
        return usual(self, name)
    return self.source_to_code(self.get_data(self.path), self.path, _optimize=2)

loader.get_code = get_code
for name in sys.argv[1:]:
    importlib.import_module(name)
assert sys.modules["kerastorch"].Model.predict_proba.__doc__ is None
"""


@pytest.mark.slow
def test_the_package_imports_with_its_docstrings_stripped():
    root = Path(kerastorch.__file__).parent.parent
    subprocess.run([sys.executable, "-c", WITHOUT_DOCSTRINGS, *MODULES], cwd=root, check=True)
