"""What accelerators can do at best, for estimates and for the utilization in the log."""

from typing import NamedTuple

import jax


class Accelerator(NamedTuple):
    """One chip.

    Attributes:
      flops: dense bfloat16 FLOPs a second.
      memory: in bytes.
      bandwidth: bytes a second in a collective: over a TPU's links without wrap-around, or
        between GPU hosts that have a network adapter for each chip.
      per_host: how many chips one input pipeline feeds.
      kinds: JAX's names for it.
      generation: the major number of an NVIDIA GPU's compute capability.
    """

    platform: str
    flops: float
    memory: float
    bandwidth: float
    per_host: int
    kinds: tuple[str, ...]
    generation: int = 0


_A100 = "NVIDIA A100-SXM4-80GB", "NVIDIA A100-SXM4-40GB"
ACCELERATORS = {
    "v4": Accelerator("tpu", 275e12, 34.4e9, 135e9, 4, ("TPU v4",)),
    "v5e": Accelerator("tpu", 197e12, 17.2e9, 90e9, 4, ("TPU v5 lite", "TPU v5e")),
    "v5p": Accelerator("tpu", 459e12, 103e9, 270e9, 4, ("TPU v5", "TPU v5p")),
    "v6e": Accelerator("tpu", 920e12, 34.4e9, 180e9, 4, ("TPU v6 lite", "TPU v6e")),
    "a100": Accelerator("gpu", 312e12, 80e9, 200e9, 8, _A100, 8),
    "h100": Accelerator("gpu", 989e12, 80e9, 400e9, 8, ("NVIDIA H100 80GB HBM3",), 9),
    "h200": Accelerator("gpu", 989e12, 141e9, 400e9, 8, ("NVIDIA H200",), 9),
}


def peak_flops() -> float | None:
    """Of all of this job's devices together, if their kind is known."""
    kind = jax.devices()[0].device_kind
    peaks = (one.flops * jax.device_count() for one in ACCELERATORS.values() if kind in one.kinds)
    return next(peaks, None)
