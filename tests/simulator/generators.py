"""The device's random numbers: a stream of its own, and `torch.Generator("sim")`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tests.simulator import memory

_HostGenerator = torch.Generator
default = _HostGenerator()
# cuDNN's dropout has a state that nobody can read. Seeding `default`, or setting its state, has the
# next recurrent layer draw a new seed for it.
_of_cudnn: list[torch.Generator] = []
# By address, since a kernel receives a new Python object for the same generator.
_on_device: weakref.WeakValueDictionary[int, torch.Generator] = weakref.WeakValueDictionary()


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Replaces `torch.Generator`, whose hook for a new device cannot be written in Python."""

    def __new__(cls, device="cpu"):
        simulated = torch.device(device).type == memory.NAME
        generator = super().__new__(cls, "cpu" if simulated else device)
        if simulated:
            _on_device[generator._cdata] = generator
        return generator

    @property
    def device(self) -> torch.device:
        return memory.device() if self._cdata in _on_device else super().device

    def __reduce__(self):
        return Generator, (self.device,), super().__reduce__()[2]


@contextmanager
def drawing_from(generator: torch.Generator | None) -> Iterator[None]:
    """Check a kernel's generator. With none, lend the device's state to the CPU's kernel."""
    if generator is not None:
        if generator._cdata not in _on_device:
            raise RuntimeError(
                f"Expected a '{memory.NAME}' device type for generator but found 'cpu'"
            )
        yield
        return
    host = torch.default_generator
    kept = host.get_state()
    host.set_state(default.get_state())
    try:
        yield
    finally:
        default.set_state(host.get_state())
        host.set_state(kept)


def forget_cudnn_state() -> None:
    _of_cudnn.clear()


@contextmanager
def drawing_as_cudnn() -> Iterator[None]:
    if not _of_cudnn:
        seed = torch.randint(2**62, (), generator=default, device="cpu")
        _of_cudnn.append(_HostGenerator().manual_seed(int(seed)))
    kept = default.get_state()
    default.set_state(_of_cudnn[0].get_state())
    try:
        yield
    finally:
        _of_cudnn[0].set_state(default.get_state())
        default.set_state(kept)
