"""Picks a model's attention back end, and trusts a kernel only once it has agreed with XLA."""

import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from longchar.attention.backends import Chip, Job, choose_backend
from longchar.attention.pattern import local_global_attention
from longchar.errors import UserError
from longchar.models.config import ModelConfig, Window
from longchar.models.layers import precision_of

log = logging.getLogger(__name__)

# Rounding to bfloat16 costs about 0.005. A wrong mask or gradient costs far more.
TOLERANCE = 0.03
_LONGEST_TRIAL = 4000


def backend_of(config: ModelConfig, chip: Chip | None = None) -> tuple[str, str]:
    return choose_backend(config.attention, _job(config), chip)


def check_kernel(config: ModelConfig) -> None:
    name, reason = backend_of(config)
    log.info("Attention runs on %s: %s", name, reason)
    if name == "xla":
        return
    if config.dropout and "attention" in config.dropout_on:
        log.info("It has no dropout on attention weights; model.attention=xla has")
    trials = {(window, config.has_globals) for window in config.encoder_windows}
    if config.has_decoder:
        trials |= {(window, False) for window in config.decoder_windows}
    advice = "set model.attention=xla, or give --attention=xla"
    for window, has_globals in sorted(trials, key=str):
        try:
            error = _difference(name, _job(config), window, has_globals)
        except Exception as failure:  # A compiler or driver can raise anything.
            cause = str(failure).strip().partition("\n")[0]
            raise UserError(f"the {name} kernel failed ({cause}); {advice}") from failure
        if not error < TOLERANCE:
            raise UserError(
                f"the {name} kernel differs from XLA by {error:.1%} at {window}; {advice}"
            )


def _job(config: ModelConfig) -> Job:
    dtype = jnp.dtype(precision_of(config).matmuls)
    return Job(dtype, config.head_dim, config.positions == "relative")


@functools.cache
def _difference(name: str, job: Job, window: Window, has_globals: bool) -> float:
    """The largest relative error in the output or a gradient, on a packed and padded input."""
    length = min(3 * (window.radius or 100) * max(window.dilation) + 37, _LONGEST_TRIAL)
    rng, heads = np.random.default_rng(0), len(window.dilation)
    # Large enough for each query to favour a few keys, so that a wrong one shows.
    *qkv, d_output = 1.5 * rng.standard_normal((4, 2, length, heads, job.head_dim), np.float32)
    bias = rng.standard_normal((heads, 33), np.float32) if job.has_bias else None
    segments = np.array([[1] * length, [1] * 11 + [2] * (length - 16) + [0] * 5])
    positions = np.array([[0, length // 2], [11, -1]]) if has_globals else None

    def both_passes(backend: str, *arrays: Any) -> Any:
        def attend(query: Any, key: Any, value: Any, bias: Any) -> Any:
            return local_global_attention(
                *(array.astype(job.dtype) for array in (query, key, value)),
                **window._asdict(),
                segment_ids=jnp.asarray(segments),
                global_positions=jax.tree.map(jnp.asarray, positions),
                relative_bias=bias,
                backend=backend,
            ).astype(jnp.float32)

        output, pull_back = jax.vjp(attend, *arrays[:-1])
        return output, pull_back(arrays[-1])

    run = jax.jit(both_passes, static_argnums=0)
    ours, expected = (jax.tree.leaves(run(which, *qkv, bias, d_output)) for which in (name, "xla"))
    pairs = zip(jax.device_get(ours), jax.device_get(expected), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))
