"""Every public name and signature. `python -m tests.released.surface` rewrites the snapshot."""

import importlib
import inspect
from pathlib import Path

PACKAGES = (
    "callbacks exceptions losses metrics models networks optimizers optimizers.schedules "
    "preprocessing regularizers schedules sklearn utils vision"
)
SNAPSHOT = Path(__file__).with_name("surface.txt")


def public_objects():
    names = ["kerastorch", *(f"kerastorch.{name}" for name in PACKAGES.split())]
    modules = [importlib.import_module(name) for name in names]
    return {f"{one.__name__}.{name}": getattr(one, name) for one in modules for name in one.__all__}


def describe(value):
    """Return a signature without its annotations, or the kind of an attribute."""
    if isinstance(value, property):
        return " settable" if value.fset else ""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))


def surface():
    """Return a line for each name. A member is listed under the first public class that has it."""
    objects, lines = public_objects(), set()
    public = {id(value) for value in objects.values()}
    for name, value in objects.items():
        lines.add(name + describe(value))
        for owner in inspect.getmro(value) if isinstance(value, type) else ():
            if owner is not value and id(owner) in public:
                break
            if owner.__module__.startswith("kerastorch"):
                # scikit-learn generates the set_*_request methods, and its releases differ.
                members = [m for m in vars(owner) if m[0] != "_" and not m.endswith("_request")]
                lines |= {f"{name}.{one}{describe(getattr(value, one))}" for one in members}
    return sorted(lines)


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
