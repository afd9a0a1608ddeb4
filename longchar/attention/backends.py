"""Which back end computes the band, and why."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from longchar.attention import cudnn, xla
from longchar.attention.window import Backend, Band, Operands
from longchar.errors import UserError
from longchar.settings import unknown


def _splash(band: Band, operands: Operands) -> jax.Array:
    # Imported here because Pallas is slow to import, and only a TPU needs it.
    from longchar.attention.splash import window_attention

    return window_attention(band, operands)


def _hopper(band: Band, operands: Operands) -> jax.Array:
    from longchar.attention.hopper.backend import window_attention

    return window_attention(band, operands)


BACKENDS: dict[str, Backend] = {
    "xla": xla.window_attention,
    "splash": _splash,
    "cudnn": cudnn.window_attention,
    "hopper": _hopper,
}
# "auto" means the first. "hopper" has only been interpreted, so it must be asked for.
KERNELS = {"tpu": ("splash",), "gpu": ("cudnn", "hopper")}


class Job(NamedTuple):
    """What of an attention call can rule a kernel out."""

    dtype: Any
    head_dim: int
    has_bias: bool


class Chip(NamedTuple):
    """`generation` is the major number of an NVIDIA GPU's compute capability, and otherwise 0."""

    platform: str
    generation: int = 0

    @classmethod
    def here(cls) -> Self:
        # AMD's GPUs give a name here, such as gfx942.
        major = getattr(jax.devices()[0], "compute_capability", "").partition(".")[0]
        return cls(jax.default_backend(), int(major) if major.isdecimal() else 0)


def choose_backend(name: str, job: Job, chip: Chip | None = None) -> tuple[str, str]:
    """The back end that `name` means on `chip`, by default this machine's, and the reason."""
    chip = chip or Chip.here()
    if name == "auto":
        if chip.platform not in KERNELS:
            return "xla", f"there is no kernel for a {chip.platform.upper()}"
        if obstacle := _obstacle(kernel := KERNELS[chip.platform][0], job, chip):
            return "xla", obstacle
        return kernel, f"it is the {chip.platform.upper()}'s kernel"
    if name not in BACKENDS:
        raise unknown("attention back end", name, ["auto", *BACKENDS])
    if name != "xla" and (obstacle := _obstacle(name, job, chip)):
        raise UserError(f"{obstacle}; choose the attention back end auto or xla")
    return name, "it was asked for"


def kernels_for(job: Job) -> list[str]:
    """Those that this machine can run."""
    chip = Chip.here()
    return [name for name in KERNELS.get(chip.platform, ()) if not _obstacle(name, job, chip)]


def _obstacle(kernel: str, job: Job, chip: Chip) -> str | None:
    if kernel not in KERNELS.get(chip.platform, ()):
        return f"{kernel} does not run on a {chip.platform.upper()}"
    is_narrow = job.dtype in (jnp.bfloat16, jnp.float16)
    needs = {
        "splash": {"takes no relative bias": not job.has_bias},
        "hopper": {
            "takes no float32": is_narrow,
            "takes no relative bias": not job.has_bias,
            "needs a head_dim of 64 or 128": job.head_dim in (64, 128),
            "needs an NVIDIA GPU of the Hopper generation": chip.generation == 9,
        },
        "cudnn": {
            "takes no float32": is_narrow,
            "needs a head_dim that is a multiple of 8, up to 128": job.head_dim in range(8, 129, 8),
            "needs an NVIDIA GPU of the Ampere generation or later": chip.generation >= 8,
        },
    }
    return next((f"{kernel} {need}" for need, is_met in needs[kernel].items() if not is_met), None)
