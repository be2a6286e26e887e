"""The formats of weights: our HDF5, torch's files and safetensors. All are read as plain data."""

import importlib
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerastorch._base.files import HDF5_SUFFIXES, TORCH_SUFFIXES, LoadError, Location, local_copy
from kerastorch._saving import container, foreign
from kerastorch._saving.encode import Encoder
from kerastorch._saving.plain import NotPlainError, PlainDecoder, expect
from kerastorch._saving.tensors import to_bytes

# The keys under which other tools' formats hold what is ours.
_LEFT_OUT, _NOTE, _CHECKSUMS = "kerastorch.left_out", "kerastorch.note", "kerastorch.checksums"
_COLUMNS = "kerastorch.columns"
# This one is among the weights, so that a reader that would do without it refuses the file.
_PREPROCESSORS = "kerastorch.preprocessors"


class WeightFile(NamedTuple):
    """What a file of weights holds."""

    weights: Mapping[str, Any]
    left_out: Sequence[str] = ()  # The keys that it lacks on purpose.
    note: Any = None  # Such as a checkpoint's score: whatever JSON holds.
    remark: str | None = None  # What else another tool's checkpoint has.
    preprocessors: Mapping[str, Any] = {}  # By place: each one's "class" and "state".
    columns: Mapping[str, list[str]] = {}  # By place: those of the frames that it was trained on.


def write(content: WeightFile, suffix: str, local: Path) -> bool:
    """Write a local file in the format that `suffix` names, and say whether `read` can take it."""
    if suffix in HDF5_SUFFIXES:
        encoder = Encoder()
        encoder.add_weights(content.weights)
        if content.left_out:
            encoder.add("left_out", list(content.left_out))
        if content.preprocessors:
            _add_preprocessors(encoder, content.preprocessors)
        if content.columns:
            encoder.add("columns", dict(content.columns))
        encoder.add("note", content.note)
        encoder.write(local)
        return encoder.is_plain()
    if content.preprocessors:  # As the bytes of a file of ours, since these formats hold less.
        _add_preprocessors(encoder := Encoder(), content.preprocessors)
        encoder.write(local)
        data = torch.frombuffer(bytearray(local.read_bytes()), dtype=torch.uint8)
        content.weights[_PREPROCESSORS] = data  # type: ignore[index]
    (_write_torch if suffix in TORCH_SUFFIXES else _write_safetensors)(content, local)
    return True


def _add_preprocessors(encoder: Encoder, states: Mapping[str, Any]) -> None:
    for place, one in states.items():
        trial = Encoder()
        if trial.add("state", one["state"]) or not trial.is_plain():
            raise TypeError(
                f"A weights file holds only plain data, but the {one['class']} of {place} has "
                "other objects. Keep numbers, strings and arrays in it, or use model.save()."
            )
    encoder.add("preprocessor_states", dict(states))


def preprocessors_in(decoder: PlainDecoder) -> dict[str, Any]:
    """Return the state of each preprocessor in a file, under its place."""
    states = decoder.get("preprocessor_states", dict) if "preprocessor_states" in decoder else {}
    with container.reading(decoder.path):
        return {
            expect(place, str): {
                "class": expect(expect(one, dict)["class"], str),
                "state": expect(one["state"], dict),
            }
            for place, one in states.items()
        }


def read(path: Location) -> WeightFile:
    """Read a file of any kind that we know, going by its content."""
    content = _read(path)
    if not isinstance(data := content.weights.get(_PREPROCESSORS), Tensor):
        return content
    del content.weights[_PREPROCESSORS]  # type: ignore[attr-defined]
    with TemporaryDirectory() as folder, container.reading(path):
        (local := Path(folder, "preprocessors.h5")).write_bytes(data.numpy().tobytes())
        with container.opened(local) as file:
            return content._replace(preprocessors=preprocessors_in(PlainDecoder(path, file=file)))


def _read(path: Location) -> WeightFile:
    if path.is_dir() or path.name.endswith(".index.json"):
        parts = [read(one) for one in foreign.files_of(path)]
        return WeightFile({key: value for part in parts for key, value in part.weights.items()})
    with local_copy(path) as local, container.opened(local) as file:
        kind = container.identify(file)
        if kind == "safetensors":
            return _read_safetensors(local, path)
        if kind == "torch":
            weights, remark = foreign.read_torch(file, path)
            with container.reading(path):
                ours = getattr(weights, "_metadata", {})
                left_out = _keys(ours.get(_LEFT_OUT, {}).get("keys", []))
                note = json.loads(ours.get(_NOTE, {}).get("json", "null"))
                columns = _columns(ours.get(_COLUMNS, {}))
            return WeightFile(weights, left_out, note, remark, columns=columns)
        decoder = PlainDecoder(path, file=file)
    with container.reading(path):
        try:
            weights = decoder.get("weights", dict)
        except NotPlainError as error:
            raise NotPlainError(
                f"{error} If a layer's extra state is such an object, use model.load(path)."
            ) from None
        _keys(list(weights))
        left_out = _keys(decoder.get("left_out")) if "left_out" in decoder else []
        columns = _columns(decoder.get("columns")) if "columns" in decoder else {}
        note, preprocessors = decoder.get("note"), preprocessors_in(decoder)
        return WeightFile(weights, left_out, note, None, preprocessors, columns)


def read_note(path: Location) -> Any:
    """Return a file's note, or None if it is missing or damaged, or has none.

    All of the file is checked, since a damaged one must not keep its place with its score.
    """
    try:
        try:
            return read(path).note
        except NotPlainError:  # Sound, with an object as some layer's extra state.
            return PlainDecoder(path).get("note")
    except (LoadError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def _keys(value: Any) -> list[str]:
    return [expect(key, str) for key in expect(value, list)]


def _columns(value: Any) -> dict[str, list[str]]:
    return {expect(place, str): _keys(names) for place, names in expect(value, dict).items()}


def _write_torch(content: WeightFile, local: Path) -> None:
    weights: Any = content.weights
    # On the CPU, so that a bare torch.load works on any machine. Tied weights stay one.
    moved = {id(v): v.detach().cpu() for v in weights.values() if isinstance(v, Tensor)}
    weights.update({key: moved.get(id(value), value) for key, value in weights.items()})
    if content.left_out:
        weights._metadata[_LEFT_OUT] = {"keys": list(content.left_out)}
    if content.note is not None:
        weights._metadata[_NOTE] = {"json": json.dumps(content.note, default=float)}
    if content.columns:
        weights._metadata[_COLUMNS] = dict(content.columns)
    with local.open("wb") as file:
        torch.save(weights, file)


def _write_safetensors(content: WeightFile, local: Path) -> None:
    tensors, storages = {}, set()
    for key, value in content.weights.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ValueError(f"safetensors holds only dense tensors, and {key} is none. Use .h5.")
        # The format cannot share memory, so a tied weight is written under each of its names.
        storage = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if storage in storages else value).detach().contiguous()
        storages.add(storage)
    checksums = {_label(key, one): zlib.crc32(to_bytes(one)) for key, one in tensors.items()}
    ours = {_LEFT_OUT: list(content.left_out) or None, _NOTE: content.note, _CHECKSUMS: checksums}
    ours[_COLUMNS] = content.columns or None
    metadata = {
        k: json.dumps(value, default=float) for k, value in ours.items() if value is not None
    }
    mode = local.stat().st_mode
    _safetensors().save_file(tensors, local, metadata={"format": "pt", **metadata})
    local.chmod(mode)  # Some releases leave a file that only its owner can read.


def _read_safetensors(local: Path, path: Location) -> WeightFile:
    library = _safetensors()
    with container.reading(path), library.safe_open(local, "pt") as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
        checksums = json.loads(metadata.get(_CHECKSUMS, "{}"))
        for key, tensor in weights.items():
            expected = checksums.get(_label(key, tensor))
            if expected is not None and expected != zlib.crc32(to_bytes(tensor)):
                raise ValueError(f"the checksum of {key}, in its metadata, is wrong")
        left_out = _keys(json.loads(metadata.get(_LEFT_OUT, "[]")))
        note, columns = (json.loads(metadata.get(key, "null")) for key in (_NOTE, _COLUMNS))
        return WeightFile(weights, left_out, note, columns=_columns(columns or {}))


def _label(key: str, tensor: Tensor) -> str:
    """A tool that converts tensors may pass the metadata on, so a checksum names their type."""
    return f"{key} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _safetensors() -> Any:
    try:
        return importlib.import_module("safetensors.torch")
    except ImportError as error:
        raise ImportError("This file format needs `pip install safetensors`.") from error
