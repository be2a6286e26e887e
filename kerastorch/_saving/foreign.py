"""Weights that other tools wrote: torch checkpoints, Hugging Face's folders and peft's adapters."""

import importlib
import json
import os
import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import torch
from torch import Tensor, nn

from kerastorch._base.files import LoadError, Location
from kerastorch._base.messages import warn
from kerastorch._saving import container, limits
from kerastorch._saving.names import derives_from, imported
from kerastorch.exceptions import FileWarning

_USUAL_KEYS = (
    "state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights", "module"
)  # fmt: skip
_FOLDER_FILES = (
    "model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors",
    "pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin",
)  # fmt: skip
# What scripts keep beside their weights: arguments, paths and NumPy scores.
_BYSTANDERS = (
    "argparse.Namespace", "types.SimpleNamespace", "numpy.dtype", "numpy.ndarray",
    *(f"pathlib{inner}.{kind}Path" for inner in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"numpy.{core}.multiarray.{name}"
      for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)  # fmt: skip


class _Unread:
    """Stands in for each of the bystanders, so that none of their code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_torch(file: BinaryIO, path: Location) -> tuple[Mapping[str, Any], str | None]:
    """Return the weights in a torch file, and a remark if it holds more."""
    stand_ins: list[Any] = [(_Unread, name) for name in _BYSTANDERS]
    remark = None
    with container.reading(path):
        _check_archive(file)
        file.seek(0)
        try:
            with torch.serialization.safe_globals(stand_ins):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL ([\w.]+)", str(error))
            raise LoadError(
                f"{path} holds pickled objects, such as {named[1] if named else 'a whole module'}, "
                "and opening those could run code. If you trust it, open it with "
                "torch.load(path, weights_only=False) and save the state_dict alone."
            ) from error
    if not isinstance(content, Mapping):
        kind = "NumPy array or other object" if type(content) is _Unread else type(content).__name__
        raise LoadError(f"{path} holds a {kind}, but a state_dict was expected.")
    for key in _USUAL_KEYS:
        if _is_state_dict(content.get(key)):
            if left := [str(other) for other in content if other != key]:
                remark = f"Loaded the weights under {key!r} in {path}, and left {', '.join(left)}."
            content = content[key]
            break
    if not _is_state_dict(content):
        raise LoadError(
            f"{path} has no state_dict at its top or under a usual key; its keys are "
            f"{list(content)[:10]}. Pick one with module.load_state_dict(torch.load(path)[key])."
        )
    return content, remark


def _check_archive(file: BinaryIO) -> None:
    """Check the checksums of a zip file, which torch writes but never reads."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if file.read(2) != b"PK":  # The format before torch 1.6 has none.
        return
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        declared = sum(entry.file_size for entry in entries)
        if declared > limits.COMPRESSION * size:
            raise ValueError(f"it declares {declared} bytes in {size}")
        # Torch reads nothing of an entry that has the mark of a folder, and says nothing either.
        if any(entry.file_size and entry.external_attr & 0x10 for entry in entries):
            raise ValueError("one of its entries is marked as a folder")
        # After `set_crc32_options(False)`, all are 0.
        if any(entry.CRC for entry in entries) and (name := archive.testzip()):
            raise ValueError(f"the checksum of {name} is wrong")


def holds_unread(value: Any) -> bool:
    """Tell whether an entry of a torch file has a stand-in where the file had an object."""
    found, seen = [value], set()  # A container may hold itself.
    for one in found:
        if isinstance(one, Mapping | list | tuple) and id(one) not in seen:
            seen.add(id(one))
            found += one.values() if isinstance(one, Mapping) else one
    return _Unread in map(type, found)


def _is_state_dict(value: Any) -> TypeGuard[Mapping[str, Any]]:
    return (
        isinstance(value, Mapping)
        and all(isinstance(key, str) for key in value)
        and (not value or any(isinstance(item, Tensor) for item in value.values()))
    )


def files_of(path: Location) -> list[Location]:
    """Return the files that `save_pretrained` wrote. `path` is the folder, or its shards' index."""
    if path.is_dir():
        found = [path / name for name in _FOLDER_FILES if (path / name).is_file()]
        if not found:
            raise IsADirectoryError(
                f"{path} is a folder, with no model.safetensors or other file of save_pretrained. "
                "Give the path of a saved file."
            )
        return found[:1]
    text = path.read_bytes()
    with container.reading(path):
        shards = sorted({Path(name).name for name in json.loads(text)["weight_map"].values()})
        if any(name.endswith(".json") or (path.parent / name).is_dir() for name in shards):
            raise ValueError("one of its shards is no file of weights")
    return [path.parent / name for name in shards]


def is_pretrained(module: nn.Module) -> bool:
    return derives_from(type(module), "transformers.modeling_utils:PreTrainedModel")


def pretrained_keys(module: nn.Module, own: Mapping[str, Any]) -> dict[str, str]:
    """Map the older keys that `save_pretrained` writes for a model to the model's own."""
    revert = imported("transformers.core_model_loading:revert_weight_conversion")
    if revert is None or not is_pretrained(module):
        return {}
    # Without memory, since it splits and joins some tensors. Those are left to from_pretrained.
    marks = {k: torch.empty_like(v, device="meta") for k, v in own.items() if isinstance(v, Tensor)}
    return _by_identity(revert(module, dict(marks)), marks)


def adapter_keys(module: nn.Module, own: Mapping[str, Any]) -> dict[str, str]:
    """Map the keys of peft's file for the active adapter to the model's own."""
    if not derives_from(type(module), "peft.peft_model:PeftModel"):
        return {}
    name: Any = module.active_adapter
    # Left to decide about the embeddings, peft would ask the Hub.
    saved = importlib.import_module("peft").get_peft_model_state_dict(
        module, dict(own), name, save_embedding_layers=False
    )
    keys = _by_identity(saved, own)
    table = f"prompt_encoder.{name}.embedding.weight"
    if table in own and torch.equal(saved["prompt_embeddings"].cpu(), own[table].cpu()):
        keys["prompt_embeddings"] = table  # Not where an encoder lies between the two.
    return keys


def _by_identity(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    keys = {id(value): key for key, value in own.items()}
    return {name: keys[id(value)] for name, value in saved.items() if id(value) in keys}


def without_prefix(
    weights: dict[str, Any], wanted: Collection[str], path: Location
) -> dict[str, Any]:
    """Where no key fits, look for the network under an attribute, as a Lightning module has it."""
    if not weights or any(key in wanted for key in weights):
        return weights
    fits: dict[str, int] = {}
    for key in weights:
        for dot in re.finditer(r"\.", key):
            prefix = key[: dot.end()]
            if key[dot.end() :] in wanted and all(map(str.isidentifier, prefix[:-1].split("."))):
                fits[prefix] = fits.get(prefix, 0) + 1
    whole = [prefix for prefix, count in fits.items() if count == len(wanted)]
    shared = [prefix for prefix in fits if all(key.startswith(prefix) for key in weights)]
    if len(whole) > 1:
        raise LoadError(
            f"{path} holds this network more than once, under {whole}. Open it with torch.load, "
            "and pass the entries that you want to module.load_state_dict."
        )
    if not (found := whole or sorted(shared, key=lambda prefix: -fits[prefix])):
        return weights
    prefix = found[0]
    if left := sorted({key.partition(".")[0] for key in weights if not key.startswith(prefix)}):
        others = ", ".join(left)
        warn(f"Loaded the weights under {prefix[:-1]!r} in {path}, and left {others}.", FileWarning)
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}
