"""A book goes through each layer a stretch at a time, so that only the results take memory."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from longchar.attention.pattern import usable_slots
from longchar.mesh import sequence_shards
from longchar.models.attention import Context
from longchar.models.positions import rotation_at

Hidden = Float[Array, "batch length width"]

# In latents.
BOOK_LENGTH = 1 << 15
STRETCH = 1 << 12

# Row by row. Indexed by a row's number, a batch that is split would be gathered.
_take: Any = jax.vmap(lambda row, at: row.at[at].get(mode="clip"))
_put: Any = jax.vmap(lambda row, at, values: row.at[at].set(values, mode="drop"))


def reads_a_book(module: nn.Module, latents: int) -> bool:
    """Not in training, whose backward pass would store every stretch, or if anything is sown."""
    keeps_more = any(map(module.is_mutable_collection, ("losses", "intermediates")))
    is_plain = not (keeps_more or module.has_rng("dropout")) and sequence_shards() == 1
    return latents > BOOK_LENGTH and is_plain


def assembled(stretch_at: Callable[[Array], Any], length: int, size: int) -> Any:
    """Joins stretches of `size` along the second axis. The last slides back so as to fit."""
    # Under `jit` it is traced once, and a compact module can make its parts only once.
    stretch_at = jax.jit(stretch_at)
    shapes = jax.eval_shape(stretch_at, jnp.int32(0))
    empty = jax.tree.map(lambda s: jnp.zeros((s.shape[0], length, *s.shape[2:]), s.dtype), shapes)

    def put(number: Array, wholes: Any) -> Any:
        start = jnp.minimum(number * size, length - size).astype(jnp.int32)
        update = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=1)
        return jax.tree.map(update, wholes, stretch_at(start))

    return jax.lax.fori_loop(0, -(-length // size), put, empty)


def in_stretches(
    block: Callable[[Hidden, Context], Hidden], x: Hidden, context: Context, reach: int
) -> Hidden:
    """`block(x, context)`, for a window that reaches this far each way.

    Each stretch has margins, and the global tokens in front. These then read the whole book.
    """
    (batch, length), given = context.segments.shape, context.global_positions
    positions, slot_segments = usable_slots(
        jnp.zeros((batch, 0), jnp.int32) if given is None else given, context.segments
    )
    slots, size = positions.shape[1], min(max(STRETCH, 8 * reach), length)
    ordinary = _put(context.segments, positions, jnp.zeros_like(slot_segments))
    in_front = None if given is None else jnp.tile(jnp.arange(slots), (batch, 1))

    def run(at: Int[Array, "batch n"], segments: Array, whole: Any = None) -> Hidden:
        # Made afresh, so that the whole book's is never made.
        rotation = context.rotation and rotation_at(at, 2 * context.rotation[0].shape[-1])
        own = context._replace(
            segments=segments, global_positions=in_front, rotation=rotation, whole=whole
        )
        return block(_take(x, at), own)

    def stretch_at(start: Array) -> Hidden:
        at = jnp.tile(start + jnp.arange(-reach, size + reach), (batch, 1))
        segments = jnp.where((at >= 0) & (at < length), _take(ordinary, at), 0)
        joined = jnp.hstack([positions, at]), jnp.hstack([slot_segments, segments])
        return run(*joined)[:, slots + reach : slots + reach + size]

    result = assembled(stretch_at, length, size)
    if given is None:
        return result
    at_globals = run(positions, slot_segments, (x, context.segments))
    return _put(result, positions, at_globals)
