"""Where the contenders run, and in which precisions. PyTorch joins JAX on a GPU, if it can."""

import functools
import logging
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import torch
import transformers

from longchar.platforms import cpu_has_bfloat16

_CPU = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""

ON_CPU = jax.default_backend() == "cpu"
PEER_DEVICE = "cuda" if not ON_CPU and torch.cuda.is_available() else "cpu"
# Without these instructions, PyTorch's bfloat16 is a hundred times slower than its float32.
_HAS_BFLOAT16 = PEER_DEVICE == "cuda" or cpu_has_bfloat16()

PEER_TYPES = ("float32", "bfloat16") if _HAS_BFLOAT16 else ("float32",)
OUR_TYPES = PEER_TYPES if ON_CPU else ("float32", "bfloat16")
PRECISIONS = tuple("mixed" if ON_CPU and name == "bfloat16" else name for name in OUR_TYPES)


def description() -> str:
    cpu = named[1] if (named := re.search(r"model name\s*: (.*)", _CPU)) else platform.processor()
    return (
        f"{cpu}, {torch.get_num_threads()} threads. JAX {jax.__version__} on "
        f"{jax.devices()[0].device_kind}; PyTorch {torch.__version__} on {PEER_DEVICE}, with "
        f"transformers {transformers.__version__}. Freed memory is "
        f"{'kept' if 'MALLOC_MMAP_MAX_' in os.environ else 'returned'}."
    )


def waiting(run: Callable[[], Any]) -> Callable[[], None]:
    """A peer's call, which returns only when its device has finished."""

    def run_and_wait() -> None:
        run()
        if PEER_DEVICE == "cuda":
            torch.cuda.synchronize()

    return run_and_wait


def eager_and_compiled(
    name: str, module: Any, run: Callable[[Any], Any]
) -> dict[str, Callable[[], None]]:
    """`run(module)` both ways, since either may be the quicker."""
    torch.compiler.reset()
    # The compiler fails on an assertion in Longformer. Only that function then runs eagerly.
    torch._dynamo.config.suppress_errors = True
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)
    modules = {name: module, f"{name}, compiled": torch.compile(module, dynamic=False)}
    return {label: waiting(functools.partial(run, one)) for label, one in modules.items()}


def peak_megabytes(run: Callable[[], Any]) -> float:
    """The most memory that a peer's call holds at once, its results included."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return torch.tensor(changes).cumsum(0).max().item() / 1e6
