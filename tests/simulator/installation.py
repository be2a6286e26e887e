"""Making the simulated device this process's accelerator."""

import torch
from torch.utils import backend_registration

from tests.simulator import autocast, backend, copies, generators, kernels, memory, recurrent
from tests.simulator.profiles import Profile

_libraries: list[torch.library.Library] = []  # A library that is collected takes its kernels along.


def install(profile: Profile) -> torch.device:
    """Register the device and return it. This cannot be undone, or done twice."""
    if _libraries:
        raise RuntimeError("A process can have only one simulated device.")
    module = backend.build(profile)
    backend_registration._setup_privateuseone_for_python_backend(memory.NAME, module)
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((library, fallbacks))
    kernels.register(library, profile)
    copies.register(library, profile)
    recurrent.register(library, profile)
    autocast.register(library, fallbacks)
    if not profile.float64:
        memory.refuse_float64()
        # These use float64 on every device but one that is named "mps".
        for owner, name in ((torch.GradScaler, "unscale_"), (torch.jit._trace, "_check_trace")):
            setattr(owner, name, memory.allowing_float64()(getattr(owner, name)))

    # A C++ backend provides these through hooks that Python cannot fill.
    torch.Generator = generators.Generator
    torch.accelerator.synchronize = backend.synchronize
    torch.accelerator.empty_cache = module.empty_cache
    if profile.reports_memory:
        torch.accelerator.get_memory_info = lambda device=None: module.mem_get_info(device)
    return memory.device()
