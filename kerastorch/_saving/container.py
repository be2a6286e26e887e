"""The HDF5 file: named tensors and one JSON document, each with a checksum.

HDF5 only keeps the directory here. Every dataset is one plain run of bytes that we write and read
ourselves, so no filter, plug-in, link or other file is ever involved, and a checksum is computed
on a second thread while the bytes move.
"""

import json
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor

from kerastorch._base.files import LoadError, Location, local_copy, retrying
from kerastorch._devices.transfer import NoFloat64Error
from kerastorch._saving import limits
from kerastorch._saving import tensors as layout
from kerastorch._saving.draft import Draft

T = TypeVar("T")

FORMAT_VERSION = 3
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Below this size, handing a checksum to another thread costs more than computing it.
_WORTH_A_THREAD = 1 << 18
_WORTH_A_SYNC = 1 << 24


def write(
    path: Path,
    document: dict[str, Any],
    tensors: Mapping[str, Tensor],
    links: Mapping[str, str],
) -> None:
    """Write a local file. Tensors are named `group/name`, and `links` gives some a second name."""
    index = layout.describe(tensors)
    text = json.dumps({**document, "tensors": index}, allow_nan=False).encode()
    if len(text) > limits.MANIFEST_BYTES:
        raise ValueError(
            f"The model's lists, texts and other Python values take {len(text)} bytes, and a file "
            f"holds {limits.MANIFEST_BYTES}. Keep such data in arrays, or use save_weights."
        )
    # On a thread of its own, where Ctrl-C cannot make one of HDF5's writes fail.
    with ThreadPoolExecutor(1) as pool:
        draft, offsets = _start(pool, _draft_directory, len(text), index, links).result()
    with path.open("wb") as file:
        draft.copy_to(file)
        checksums = [zlib.crc32(text), *_write_tensors(file, tensors, offsets)]
        file.seek(offsets["manifest"])
        file.write(text)
        file.seek(offsets["checksums"])
        file.write(struct.pack(f"<{len(checksums)}I", *checksums))


def read(file: BufferedReader, path: Location) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's document and its tensors, on the CPU, having checked every byte of them."""
    kind = identify(file)
    if kind != "hdf5":
        raise LoadError(_OTHER_KINDS[kind].format(path=path))
    with reading(path):
        document, offsets, checksums = _read_directory(file, path)
        index = document["tensors"]
        tensors, found = {}, []
        with ThreadPoolExecutor(1) as pool:
            for name, entry in index.items():
                dtype = layout.DTYPES[entry["dtype"]]
                stored = torch.empty(entry["shape"], dtype=dtype, device="cpu")
                data = layout.to_bytes(stored)
                file.seek(offsets[name])
                file.readinto(data)
                large = len(data) > _WORTH_A_THREAD
                found.append(_start(pool, zlib.crc32, data) if large else zlib.crc32(data))
                tensors[name] = layout.restore_layout(stored, entry)
        for name, actual, expected in zip(index, found, checksums, strict=True):
            if (actual if isinstance(actual, int) else actual.result()) != expected:
                raise ValueError(f"the checksum of {name} is wrong")
        for name, entry in index.items():
            if "view_of" in entry:
                base = tensors[entry["view_of"]]
                tensors[name] = base.as_strided(entry["shape"], entry["strides"], entry["offset"])
    return document, tensors


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Turn whatever a malformed file makes the block raise into a `LoadError`."""
    try:
        yield
    except (LoadError, MemoryError, ImportError, Warning, torch.OutOfMemoryError, NoFloat64Error):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".removeprefix("ValueError: ")
        state = "truncated" if "truncated file" in cause else "damaged"
        raise LoadError(
            f"{path} is {state} ({cause:.300}). Copy or download it again, or use an earlier file."
        ) from error


@contextmanager
def opened(path: Location) -> Iterator[BufferedReader]:
    """Open a saved file once, so that all reads are of one file even if it is replaced."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a saved file.")
    with local_copy(path) as local, retrying(lambda: local.open("rb")) as file:
        yield file


def identify(file: BinaryIO) -> str:
    """Tell a file's kind from its content: "hdf5", or a key of `_OTHER_KINDS`."""
    file.seek(0)
    head = file.read(64)
    if head.startswith(_SIGNATURE):
        return "hdf5"
    if _SIGNATURE.startswith(head):
        return "truncated" if head else "empty"
    if head[8:9] == b"{":
        return "safetensors"
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(file) as archive:
                names = {name.rpartition("/")[2] for name in archive.namelist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            return "truncated"
        marks = {"model.weights.h5": "keras", "archive_format": "export", "data.pkl": "torch"}
        return next((kind for name, kind in marks.items() if name in names), "unknown")
    if head.startswith(b"version https://git-lfs"):
        return "pointer"
    return "torch" if head.startswith(b"\x80") else "unknown"


_OTHER_KINDS = {
    "empty": "{path} is empty: it was never written or copied in full. Use an earlier file.",
    "truncated": "{path} is truncated. Copy or download it again, or use an earlier file.",
    "pointer": "{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    "export": "{path} is an exported program. Open it with torch.export.load(path).module().",
    "safetensors": "{path} is a safetensors file, which holds only weights. Build the network "
    "and call Model(net).load_weights(path).",
    "torch": "{path} is a pickle, as torch.save writes, not a file from Model.save. If it holds "
    "a state_dict, call Model(net).load_weights(path). If it holds a whole module and you trust "
    "it, use Model(torch.load(path, weights_only=False)).",
    "keras": "{path} was saved by Keras, whose layers are not torch modules. Open it with "
    "keras.models.load_model, or copy its arrays into a torch network with set_weights.",
    "unknown": "{path} is not a kerastorch file, or its start is damaged. Expected an HDF5 file "
    "written by Model.save or Model.save_weights.",
}


def _start(pool: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> Future[T]:
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:  # Once the main thread has ended, a pool takes no more work.
        done: Future[T] = Future()
        done.set_result(function(*arguments))
        return done


def _draft_directory(
    text_size: int, index: Mapping[str, Any], links: Mapping[str, str]
) -> tuple[Draft, dict[str, int]]:
    """Lay out the datasets, still empty, and say where the bytes of each belong."""
    import h5py

    options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    options.set_obj_track_times(False)
    datasets = {
        "manifest": (h5py.h5t.py_create(f"S{text_size}"), []),
        "checksums": (h5py.h5t.STD_U32LE, [len(index) + 1]),
        **{name: (_hdf5_type(entry["dtype"]), entry["shape"]) for name, entry in index.items()},
    }
    draft, offsets = Draft(), {}
    # The 1.10 layout checksums HDF5's own metadata, and every HDF5 since 2016 opens it.
    with h5py.File(draft, "w", libver=("v110", "v110")) as root:
        root.attrs["kerastorch_format"] = FORMAT_VERSION
        for group in sorted({name.partition("/")[0] for name in (*index, *links)}):
            root.create_group(group)
        for name, (dtype, shape) in datasets.items():
            space = h5py.h5s.create_simple(tuple(shape))
            dataset = h5py.h5d.create(root.id, _link_name(name), dtype, space, options)
            offsets[name] = dataset.get_offset() or 0
        for name, target in links.items():
            root.id.links.create_hard(_link_name(name), root.id, _link_name(target))
    return draft, offsets


def _write_tensors(
    file: BinaryIO, tensors: Mapping[str, Tensor], offsets: Mapping[str, int]
) -> list[int]:
    """Write each tensor at its offset, and return the checksums."""
    checksums, unsynced = [], 0
    with ThreadPoolExecutor(2) as pool:
        sync = _start(pool, lambda: None)
        for name, tensor in tensors.items():
            data = layout.to_bytes(tensor)  # One at a time, so the model is never copied whole.
            pending = _start(pool, zlib.crc32, data) if len(data) > _WORTH_A_THREAD else None
            file.seek(offsets[name])
            unsynced += file.write(data)
            checksums.append(pending.result() if pending else zlib.crc32(data))
            # The disk works while we do, and little is left for the last fsync to wait for.
            if unsynced > _WORTH_A_SYNC and sync.done():
                sync.result()  # The system reports a failed write only once.
                sync, unsynced = _start(pool, os.fsync, file.fileno()), 0
        sync.result()
    return checksums


def _read_directory(
    file: BinaryIO, path: Location
) -> tuple[dict[str, Any], dict[str, int], tuple[int, ...]]:
    """Return the document, and each tensor's offset and checksum. Nothing large is allocated."""
    import h5py

    file_size = os.fstat(file.fileno()).st_size

    def check_link(name: bytes) -> None:
        if root.id.links.get_info(name).type != h5py.h5l.TYPE_HARD:
            raise LoadError(
                f"{path} has an external or soft link at {name.decode()}. Files from Model.save "
                "have none, so it is not followed."
            )

    def locate(name: str) -> tuple[int, int]:
        check_link(_link_name(name))
        dataset = h5py.h5d.open(root.id, _link_name(name))
        options = dataset.get_create_plist()
        if options.get_layout() != h5py.h5d.CONTIGUOUS or options.get_external_count():
            raise LoadError(
                f"{path} keeps {name} in external, virtual or compressed storage. Files from "
                "Model.save never do, so it is not read."
            )
        offset, size = dataset.get_offset() or 0, dataset.get_storage_size()
        if offset + size > file_size:
            raise ValueError(f"{name} is declared to end after the file does")
        return offset, size

    def contents(name: str) -> bytes:
        offset, size = locate(name)
        if size > limits.MANIFEST_BYTES:
            raise LoadError(f"{path} has a {name} of more than {limits.MANIFEST_BYTES} bytes.")
        file.seek(offset)
        return file.read(size)

    with h5py.File(file, "r") as root:
        _check_version(root, path)
        for name in root.id:
            check_link(name)
        text, packed = contents("manifest"), contents("checksums")
        checksums = struct.unpack(f"<{len(packed) // 4}I", packed)
        if zlib.crc32(text) != checksums[0]:
            raise ValueError("the checksum of its manifest is wrong")
        try:
            document = json.loads(text)
        except RecursionError:
            raise LoadError(f"{path} nests its values too deeply to be one of ours.") from None
        sizes = {name: layout.byte_count(entry) for name, entry in document["tensors"].items()}
        if sum(sizes.values()) > file_size:
            raise ValueError(f"it declares {sum(sizes.values())} bytes of tensors in {file_size}")
        offsets = {}
        for name, declared in sizes.items():
            offsets[name], size = locate(name)
            if size != declared:
                raise ValueError(f"{name} is declared as {declared} bytes but has {size}")
    return document, offsets, checksums[1:]


def _check_version(root: Any, path: Location) -> None:
    if "kerastorch_format" not in root.attrs:
        by_keras = "keras_version" in root.attrs or {b"layers", b"vars"} <= set(root.id)
        raise LoadError(_OTHER_KINDS["keras" if by_keras else "unknown"].format(path=path))
    attribute = root.attrs.get_id("kerastorch_format")
    # Checked first, since reading a damaged variable-length value can hang.
    if attribute.dtype.kind not in "iu" or attribute.shape != ():
        raise ValueError("its format version is not a number")
    if (version := int(root.attrs["kerastorch_format"])) > FORMAT_VERSION:
        raise LoadError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade kerastorch to open it."
        )


def _link_name(name: str) -> bytes:
    """Escape what HDF5 would take for a further level of a path, or for its end."""
    group, slash, leaf = name.partition("/")
    leaf = re.sub(r"[%/\0]|^\.$", lambda match: f"%{ord(match[0]):02X}", leaf)
    return (group + slash + leaf).encode(errors="surrogatepass")


@cache
def _hdf5_type(dtype: str) -> Any:
    """Return the type under which other tools see a tensor. Our reader goes by the index."""
    import h5py

    if dtype == "bfloat16":
        bfloat16 = h5py.h5t.IEEE_F32LE.copy()
        bfloat16.set_fields(15, 7, 8, 0, 7)
        bfloat16.set_size(2)
        return bfloat16
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)", dtype):
        dtype = f"u{layout.DTYPES[dtype].itemsize}"
    return h5py.h5t.py_create(dtype, logical=True)
