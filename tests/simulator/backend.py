"""The module `torch.sim`. It has the parts of `torch.cuda` or `torch.mps` that its profile has."""

from contextlib import contextmanager, nullcontext
from types import ModuleType

import torch

from tests.simulator import generators, memory
from tests.simulator.profiles import Profile
from tests.simulator.waits import wait

MEMORY_BYTES = 8 * 2**30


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


def _set_rng_state(state: torch.Tensor, device=None) -> None:
    generators.default.set_state(state)


def _streams() -> dict[str, object]:
    entered = []

    @contextmanager
    def stream(chosen):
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
        device=nullcontext,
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
