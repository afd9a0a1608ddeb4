"""A decoding step's attention to the keys and values that it has kept."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.attention.dense import MASKED, bias_at, dense_attention
from longchar.platforms import on_cpu

_MANY_ROWS, _SHORTEST_SPAN = 4, 32


def cached_attention(
    query: Float[Array, "batch heads 1 dim"],
    key: Float[Array, "batch*heads length dim"],
    value: Float[Array, "batch*heads length dim"],
    step: Int[Array, ""],
    radius: int | None,
    dilation: tuple[int, ...],
    relative_bias: Float[Array, "heads offsets"] | None,
) -> Float[Array, "batch heads 1 dim"]:
    """Only the window is read, so that a step's cost does not grow with the output."""
    length, strides = key.shape[1], np.array(dilation)[:, None, None]
    reach = (length if radius is None else radius) * strides

    def over_latest(span: int) -> Array:
        first = (step + 1 - span).clip(0)
        window = (jax.lax.dynamic_slice_in_dim(x, first, span, 1) for x in (key, value))
        keys, values = (x.reshape(len(query), -1, *x.shape[1:]) for x in window)
        offsets = first - step + jnp.arange(span)[None, None]
        bias = jnp.where((offsets % strides == 0) & (offsets >= -reach), 0, MASKED)
        if relative_bias is not None:
            bias += bias_at(relative_bias, offsets)
        return dense_attention(query, keys, values, offsets <= 0, bias)

    spans = _spans(min(length, int(reach.max()) + 1), len(query))
    readers = [functools.partial(over_latest, span) for span in spans]
    return jax.lax.switch((step >= np.array(spans[:-1], int)).sum(), readers)


def _spans(window: int, rows: int) -> list[int]:
    """Most outputs end early, in a cache that is nearly empty, so the first steps read less.

    That must repay its compilation. An accelerator would also wait for the host at each choice.
    """
    shorter = [window // 8, window // 4] if on_cpu() and rows >= _MANY_ROWS else []
    return [*(span for span in shorter if span >= _SHORTEST_SPAN), window]
