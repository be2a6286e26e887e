"""What each kind of simulated device can do."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Profile:
    name: str
    float64: bool
    pinning: bool
    streams: bool
    reports_memory: bool
    cuda_checks: bool
    keeps_copy_sources: bool  # Whether a non-blocking copy survives the end of its source.
    missing_kernels: tuple[str, ...]


PROFILES = {
    "cuda": Profile(
        name="cuda",
        float64=True,
        pinning=True,
        streams=True,
        reports_memory=True,
        cuda_checks=True,
        keeps_copy_sources=True,
        missing_kernels=(),
    ),
    "mps": Profile(
        name="mps",
        float64=False,
        pinning=False,
        streams=False,
        reports_memory=False,
        cuda_checks=False,
        keeps_copy_sources=False,
        missing_kernels=("_fused_adagrad_",),  # MPS does have fused Adam, AdamW and SGD.
    ),
}
