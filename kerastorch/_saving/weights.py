"""A module's weights under plain names, and fitting a file's keys to a module."""

import copy
import itertools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from kerastorch._base.files import HDF5_SUFFIXES, LoadError, Location
from kerastorch._saving import foreign
from kerastorch._saving.objects import unwrap, wrapped_child

_WRAPPER_NAMES = ("module", "_orig_mod")


def plain_names(module: nn.Module) -> dict[str, str]:
    """Map each submodule's name to the name it would have without compile and DDP wrappers."""
    names: dict[str, str] = {"": ""}
    modules = dict(module.named_modules(remove_duplicate=False))
    for name in list(modules)[1:]:
        parent, _, leaf = name.rpartition(".")
        hidden = wrapped_child(modules[parent]) == leaf
        names[name] = names[parent] if hidden else f"{names[parent]}.{leaf}".removeprefix(".")
    return names


def plain_key(key: str, names: Mapping[str, str]) -> str:
    """Return a parameter's or buffer's name without the wrappers in `plain_names`."""
    owner, _, leaf = key.rpartition(".")
    return f"{names.get(owner, owner)}.{leaf}".removeprefix(".")


def weights_to_save(module: nn.Module) -> dict[str, Any]:
    """Return the `state_dict` under plain names, holding the module's very tensors."""
    names = plain_names(module)
    state = module.state_dict(keep_vars=True)
    if lazy := [key for key, value in state.items() if is_lazy(value)]:
        raise ValueError(
            f"{lazy[0]} has no values yet, since its layer is lazy. Call predict or fit first."
        )
    weights = OrderedDict((plain_key(key, names), value) for key, value in state.items())
    versions = getattr(state, "_metadata", {})
    vars(weights)["_metadata"] = {names.get(name, name): v for name, v in versions.items()}
    return weights


@contextmanager
def undone_on_error(module: nn.Module) -> Iterator[None]:
    """Put the module's parameters, buffers and extra state back if the block raises."""
    tensors = [t for t in (*module.parameters(), *module.buffers()) if not is_lazy(t)]
    copies = [(t, t.detach().to("cpu", copy=True)) for t in tensors if not t.is_meta]
    extras = [
        (part, copy.deepcopy(part.get_extra_state()))
        for part in module.modules()
        if type(part).get_extra_state is not nn.Module.get_extra_state
    ]
    try:
        yield
    except BaseException:
        with torch.no_grad():
            for tensor, old in copies:
                (tensor if tensor.shape == old.shape else tensor.resize_(old.shape)).copy_(old)
        for part, state in extras:
            part.set_extra_state(state)
        raise


def assign(
    module: nn.Module,
    weights: Mapping[str, Any],
    path: Location,
    strict: bool,
    left_out: Collection[str] = (),
) -> tuple[list[str], set[str]]:
    """Copy `weights` into `module`. The file lacks the keys `left_out` on purpose.

    Returns the names that were skipped on either side, and the keys that the file was to leave.
    """
    module = unwrap(module)
    own, names = module.state_dict(keep_vars=True), plain_names(module)
    real_keys = {plain_key(key, names): key for key in own}
    renamed, left_out = _in_own_keys(module, weights, own, real_keys, set(left_out), path)
    offered = OrderedDict((real_keys.get(key, key), value) for key, value in renamed.items())
    # Layers convert the keys of their older versions, and some refuse to load with no version.
    versions = getattr(weights, "_metadata", {}) if list(offered) == list(weights) else {}
    vars(offered)["_metadata"] = {**getattr(own, "_metadata", {}), **versions}

    problems: dict[str, str] = {}
    given: dict[int, str] = {}
    for key, value in list(offered.items()):
        target = own.get(key)
        if key in own and foreign.holds_unread(value):
            raise LoadError(
                f"{key} in {path} holds pickled objects, such as NumPy's, where tensors were "
                "expected. If you trust it, open it with torch.load(path, weights_only=False)."
            )
        if not isinstance(target, Tensor) or is_lazy(target):
            continue
        if not isinstance(value, Tensor) or not _fits(module, key, target, value):
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            problems[key] = f"is {found} in the file but {tuple(target.shape)} in the model"
        elif (twin := given.setdefault(id(target), key)) != key and _differ(offered[twin], value):
            problems[key] = f"is tied to {twin} in the model but differs from it in the file"
        if key in problems:
            del offered[key]
    try:
        result = module.load_state_dict(offered, strict=False)
    except RuntimeError as error:
        raise LoadError(f"The weights in {path} do not fit this model: {error}") from error
    for key in result.missing_keys:
        # Files often hold a tied weight once, and old ones have no batch counters.
        spared = key.endswith("num_batches_tracked") or plain_key(key, names) in left_out
        if id(own.get(key)) not in given and not spared:
            problems.setdefault(key, "is not in the file")
    problems |= dict.fromkeys(result.unexpected_keys, "is not in the model")
    problems |= dict.fromkeys(sorted(left_out - real_keys.keys()), "is not in the model")

    nothing_fits = bool(problems) and all(key in problems for key in offered)
    if problems and (strict or nothing_fits):
        shown = [f"{plain_key(key, names)} {why}" for key, why in problems.items()]
        shown = shown if len(shown) <= 6 else [*shown[:3], f"{len(shown) - 6} more", *shown[-3:]]
        fix = (
            "Not one entry fits, so check that it is the same kind of network."
            if nothing_fits
            else "Build the same network, or take what fits: load_weights(path, strict=False)."
        )
        if foreign.is_pretrained(module):
            fix = (
                f"For a file of Hugging Face's, use {type(module).__name__}.from_pretrained(folder)"
                f", which converts its keys. Otherwise: {fix}"
            )
        raise LoadError(f"The weights in {path} do not fit this model: {'; '.join(shown)}. {fix}")
    order = {key: place for place, key in enumerate(own)}
    skipped = sorted(problems, key=lambda key: order.get(key, len(own)))
    return [plain_key(key, names) for key in skipped], left_out


def _in_own_keys(
    module: nn.Module,
    weights: Mapping[str, Any],
    own: Mapping[str, Any],
    real_keys: Mapping[str, str],
    left_out: set[str],
    path: Location,
) -> tuple[dict[str, Any], set[str]]:
    """Return a file's entries under the model's plain keys, and the keys that it may lack."""
    renamed = _without_wrappers(weights, real_keys)
    strange = renamed.keys() - real_keys.keys()
    if left_out or not strange or path.suffix.lower() in HDF5_SUFFIXES:  # Ours have plain keys.
        return renamed, left_out
    plain = {key: own[real] for key, real in real_keys.items()}
    if strange & (aliases := foreign.adapter_keys(module, plain)).keys():
        left_out = real_keys.keys() - aliases.values()
    else:
        aliases = foreign.pretrained_keys(module, plain)
    renamed = {aliases.get(k, k) if k in strange else k: value for k, value in renamed.items()}
    return foreign.without_prefix(renamed, real_keys, path), left_out


def _fits(module: nn.Module, key: str, target: Tensor, value: Tensor) -> bool:
    """Tell whether the shapes agree, or the layer resizes that buffer, as observers do."""
    if value.shape == target.shape or isinstance(target, nn.Parameter):
        return value.shape == target.shape
    name, _, leaf = key.rpartition(".")
    owner = dict(module.named_modules(remove_duplicate=False)).get(name)
    if owner is None or type(owner)._load_from_state_dict is nn.Module._load_from_state_dict:
        return False
    try:
        trial = copy.deepcopy(owner)
        state = trial.state_dict()
        state[leaf] = value
        trial.load_state_dict(state)
    except RuntimeError:
        return False
    return bool(trial.state_dict()[leaf].shape == value.shape)


def _differ(first: Tensor, second: Tensor) -> bool:
    return first is not second and not torch.allclose(first, second, 0, 0, equal_nan=True)


def _without_wrappers(weights: Mapping[str, Any], wanted: Mapping[str, str]) -> dict[str, Any]:
    """Drop "module" and "_orig_mod" from keys, but only where that makes them the model's keys."""
    best = current = dict(weights)
    # A wrapper around the whole goes first: key by key, it would pass for a child of that name.
    while current and all(key.partition(".")[0] in _WRAPPER_NAMES for key in current):
        current = {key.partition(".")[2]: value for key, value in current.items()}
        if len(current.keys() & wanted.keys()) > len(best.keys() & wanted.keys()):
            best = current

    def fit(key: str) -> str:
        parts = key.split(".")
        places = [i for i, part in enumerate(parts[:-1]) if part in _WRAPPER_NAMES][:8]
        for count in range(len(places) + 1):
            for dropped in itertools.combinations(places, count):
                shorter = ".".join(part for i, part in enumerate(parts) if i not in dropped)
                if shorter in wanted and shorter not in best:
                    return shorter
        return key

    return {key if key in wanted else fit(key): value for key, value in best.items()}
