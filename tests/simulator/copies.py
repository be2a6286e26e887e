"""Copies between the host and the device, pinned memory, and whole storages."""

import weakref
from functools import partial

import torch
from torch import Tensor, UntypedStorage

from tests.simulator import backend, memory
from tests.simulator.memory import CPU, NAME, is_on_device, on_device, on_host
from tests.simulator.profiles import Profile
from tests.simulator.threads import watched
from tests.simulator.waits import at_next_wait, wait


def register(library: torch.library.Library, profile: Profile) -> None:
    for key in ("PrivateUse1", "SparsePrivateUse1"):
        library.impl("_to_copy", partial(_to_copy, profile), key)
    library.impl("copy_", partial(_copy, profile), "PrivateUse1")
    library.impl("_pin_memory", partial(_pin, profile), "CPU")
    library.impl("is_pinned", _is_pinned, "CPU")
    _route_storages_round_the_allocator()


@watched
def _to_copy(profile, source, *, device=None, non_blocking=False, pin_memory=None, **options):
    arrives = is_on_device(source) if device is None else device.type == NAME
    leaves = is_on_device(source)
    place = CPU if arrives else device
    host = memory.aten._to_copy(on_host(source) if leaves else source, device=place, **options)
    result = on_device(host) if arrives else host
    if arrives and not leaves:
        _note_upload(profile, host, source, non_blocking)
    elif leaves and not arrives and not host.is_meta:
        _note_download(host, non_blocking)
    return result


@watched
def _copy(profile, target, source, non_blocking=False):
    if not isinstance(source, Tensor):  # The dispatcher unwraps a Python number.
        on_host(target).fill_(source)
        return target
    arrives, leaves = is_on_device(target), is_on_device(source)
    host = on_host(target) if arrives else target
    host.copy_(on_host(source) if leaves else source)
    if arrives and not leaves:
        _note_upload(profile, host, source, non_blocking)
    elif leaves and not arrives:
        # Into pageable memory, a real copy blocks whatever was asked.
        _note_download(host, non_blocking and (_is_pinned(target) or not profile.pinning))
    return target


def _note_upload(profile: Profile, arrived: Tensor, source: Tensor, non_blocking: bool) -> None:
    if not non_blocking or source.is_sparse:
        wait("uploads", "a copy to the device")
    elif not profile.keeps_copy_sources:
        at_next_wait(weakref.finalize(source.untyped_storage(), _spoil, arrived).detach)
    elif _is_pinned(source):  # The device reads it at some time before the next wait.
        held = torch.empty(0, dtype=torch.uint8, device=CPU).set_(source.untyped_storage())
        at_next_wait(partial(_check_unchanged, held, held.clone()))


def _check_unchanged(now: Tensor, before: Tensor) -> None:
    if not torch.equal(now, before):
        raise RuntimeError("Pinned memory was written to while a copy from it was under way.")


def _note_download(arrived: Tensor, non_blocking: bool) -> None:
    if non_blocking and not arrived.is_sparse:
        at_next_wait(partial(arrived.data.copy_, arrived.clone()))
        _spoil(arrived)
    else:
        wait("reads", "a copy to the host")


def _spoil(tensor: Tensor) -> None:
    """Stand for the bytes of a copy that has not happened."""
    with torch.inference_mode():
        tensor.data.fill_(torch.nan if tensor.is_floating_point() else 113)


def _pin(profile: Profile, tensor: Tensor, device=None) -> Tensor:
    if not profile.pinning:
        raise RuntimeError("This device has no pinned memory.")
    backend.use_current_device("pin_memory")
    # It keeps the strides, as the real one does, and so refuses an expanded tensor.
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    pinned.untyped_storage().pinned = True
    return pinned.copy_(tensor)


def _is_pinned(tensor: Tensor, device=None) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def _route_storages_round_the_allocator() -> None:
    """`UntypedStorage(size, device="sim")` crashes, and deepcopy and torch.load would call it."""
    clone = UntypedStorage.clone

    def clone_anywhere(storage):
        if storage.device.type != NAME:
            return clone(storage)
        return memory.device_storage(clone(memory.host_storage(storage)))

    def tag(storage):
        return str(storage.device) if storage.device.type == NAME else None

    def restore(storage, location):
        return memory.device_storage(clone(storage)) if location.startswith(NAME) else None

    UntypedStorage.clone = clone_anywhere
    torch.serialization.register_package(0, tag, restore)
