"""The module `torch.sim`. It has the parts of `torch.cuda` or `torch.mps` that its profile has."""

from contextlib import contextmanager
from types import ModuleType

import torch

from tests.simulator import generators, memory
from tests.simulator.profiles import Profile
from tests.simulator.waits import wait

MEMORY_BYTES = 8 * 2**30
# Calls that CUDA would answer with a context on GPU 0, since no other device was made current.
uses_of_current_device: set[str] = set()
_made_current: list[object] = []


@contextmanager
def _device(device):
    _made_current.append(device)
    try:
        yield
    finally:
        _made_current.pop()


def use_current_device(call: str) -> None:
    if not _made_current:
        uses_of_current_device.add(call)


class Event:
    def __init__(self, *arguments, **options) -> None:
        pass

    def record(self, stream=None) -> None:
        pass

    def wait(self, stream=None) -> None:
        pass

    def synchronize(self) -> None:
        wait("synchronizations", "Event.synchronize")


class Stream(torch.Stream):
    """Work runs at once and in order, so one stream never has to wait for another."""

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, memory.device(), priority=priority)

    def wait_event(self, event) -> None:
        pass

    def record_event(self, event=None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        wait("synchronizations", "Stream.synchronize")


def synchronize(device=None) -> None:
    wait("synchronizations", "synchronize")


def _seed(seed: int) -> None:
    generators.default.manual_seed(seed)
    generators.forget_cudnn_state()


def _set_rng_state(state: torch.Tensor, device=None) -> None:
    generators.default.set_state(state)
    generators.forget_cudnn_state()


def _streams() -> dict[str, object]:
    entered = []

    @contextmanager
    def stream(chosen):
        use_current_device("stream")  # On leaving, it sets the stream of that device again.
        entered.append(chosen)
        try:
            yield
        finally:
            entered.pop()

    def current_stream(device=None):
        return entered[-1] if entered else Stream()

    return {"Stream": Stream, "stream": stream, "current_stream": current_stream}


def build(profile: Profile) -> ModuleType:
    module = ModuleType(f"torch.{memory.NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=_device,
        empty_cache=lambda: None,
        synchronize=synchronize,
        Event=Event,
        manual_seed=_seed,
        manual_seed_all=_seed,
        get_rng_state=lambda device=None: generators.default.get_state(),
        set_rng_state=_set_rng_state,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    if profile.name == "cuda":
        module.is_bf16_supported = lambda including_emulation=True: True
    if profile.streams:
        vars(module).update(_streams())
    if profile.reports_memory:
        module.mem_get_info = lambda device=None: (MEMORY_BYTES, MEMORY_BYTES)
    return module
