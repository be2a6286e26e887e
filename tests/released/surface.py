"""Every public name and signature, as plain data."""

import importlib
import inspect

PACKAGES = ["", ".callbacks", ".losses", ".metrics", ".schedules", ".sklearn", ".vision"]


def public_objects():
    modules = [importlib.import_module(f"kerastorch{name}") for name in PACKAGES]
    return {f"{one.__name__}.{name}": getattr(one, name) for one in modules for name in one.__all__}


def parameters(function):
    """Return each parameter's name and kind, then its default if it has one."""
    return [
        [one.name, one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for one in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if isinstance(value, property):
        return "settable" if value.fset else "attribute"
    if isinstance(value, type) and issubclass(value, Exception):
        return "attribute"
    return parameters(value) if callable(value) else "attribute"


def surface():
    found = {}
    for name, value in public_objects().items():
        found[name] = describe(value)
        for owner in inspect.getmro(value) if isinstance(value, type) else ():
            if owner.__module__.startswith("kerastorch"):
                # scikit-learn generates the set_*_request methods, and its releases differ.
                members = [m for m in vars(owner) if m[0] != "_" and not m.endswith("_request")]
                found |= {f"{name}.{one}": describe(getattr(value, one)) for one in members}
    return found
