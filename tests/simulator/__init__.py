"""A simulated accelerator, `torch.device("sim")`, in pure Python.

Its tensors are plain tensors over host memory and its kernels are the CPU's, but it keeps a GPU's
rules: devices do not mix, NumPy cannot see it, it has its own random numbers, and reading from it
is a wait, which `count_waits` records. `install` changes the whole process for good, so each
profile has a pytest run of its own: `pytest --device sim-cuda` or `pytest --device sim-mps`.

It shows nothing about speed, a GPU's rounding, races between streams, CUDA graphs or several
GPUs. It has no compressed sparse layouts, nested tensors or `torch.empty(pin_memory=True)`, and
its autocast keeps no cache of cast weights.
"""

from tests.simulator.backend import uses_of_current_device
from tests.simulator.installation import install
from tests.simulator.profiles import PROFILES, Profile
from tests.simulator.threads import count_clashes
from tests.simulator.waits import Waits, count_waits

__all__ = [
    "PROFILES",
    "Profile",
    "Waits",
    "count_clashes",
    "count_waits",
    "install",
    "uses_of_current_device",
]
