"""Lays the operands out in blocks, says which blocks meet, and joins the passes in a gradient."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from longchar.attention.classes import padded
from longchar.attention.hopper import passes
from longchar.attention.hopper.sweep import BLOCK, Link, Side, sweep
from longchar.attention.window import Band, ExtraKeys, Operands
from longchar.platforms import operand_type

# Every so many blocks of queries have a copy of the extra keys, so that no thread block has to
# visit all queries for their gradient.
_BLOCKS_PER_COPY = 16
# The place of a key that no query sees.
_NOWHERE = 1 << 30


class _Window(NamedTuple):
    """A block visits the rows from `before` its first to `after` its last."""

    before: int
    after: int
    blocks: int

    def visited(self, block: Array) -> tuple[Array, Array]:
        first = jnp.maximum(block + -self.before // BLOCK, 0)
        return first, jnp.minimum(block - -self.after // BLOCK + 1, self.blocks) - first

    def is_inside(self, block: Array, other: Array) -> Array:
        offset = (other - block) * BLOCK
        return (offset - BLOCK >= -self.before - 1) & (offset + BLOCK <= self.after + 1)

    def is_within_reach(self, offsets: Array) -> Array:
        return (offsets >= -self.before) & (offsets <= self.after)

    def reversed(self) -> "_Window":
        return self._replace(before=self.after, after=self.before)


class _Copies(NamedTuple):
    """Each run of `own` blocks visits one run of `other` blocks: queries, and their extra keys."""

    own: int
    other: int
    own_blocks: int
    other_blocks: int
    from_queries: bool = True

    def visited(self, block: Array) -> tuple[Array, Array]:
        first = lax.div(block, self.own) * self.other
        return first, jnp.minimum(self.other_blocks - first, self.other)

    def is_inside(self, block: Array, other: Array) -> Array:
        return jnp.bool(False)

    def is_within_reach(self, offsets: Array) -> Array:
        return offsets <= 0 if self.from_queries else offsets >= 0

    def reversed(self) -> "_Copies":
        sizes = self.other, self.own, self.other_blocks, self.own_blocks
        return _Copies(*sizes, not self.from_queries)


def window_attention(
    band: Band, operands: Operands, kernel: Callable[..., Array] | None = None
) -> Float[Array, "batch length heads dim"]:
    (batch, length, heads, dim), classes = operands.query.shape, band.dilation
    dtype, whole = operand_type(operands.query), padded(operands, 0, -length % (BLOCK * classes))
    steps = whole.query.shape[1] // classes

    # With the residue classes side by side, like further heads, each is read where it lies.
    query, key, value = (x.astype(dtype).reshape(batch, steps, -1, dim) for x in whole[:3])
    query_segments, key_segments = (_by_class(x, classes) for x in whole[3:5])
    places = jnp.broadcast_to(jnp.arange(steps), key_segments.shape)
    queries = _side((query,), query_segments, places)
    keys = [_side((key, value), key_segments, jnp.where(key_segments != 0, places, _NOWHERE))]
    links: list[Any] = [_Window(min(band.before, steps), min(band.after, steps), steps // BLOCK)]
    if whole.extra:
        copies = -(-steps // (BLOCK * _BLOCKS_PER_COPY))
        keys.append(_extra_side(whole.extra, query_segments, copies, dtype))
        blocks = keys[1].whole.shape[2]
        links.append(_Copies(_BLOCKS_PER_COPY, blocks // copies, steps // BLOCK, blocks))
    output = (kernel or _attention)(band.scale, tuple(links), queries, keys)
    return output.reshape(batch, -1, heads, dim)[:, :length].astype(operands.query.dtype)


def _by_class(array: Array, classes: int) -> Array:
    return array.reshape(len(array), -1, classes, *array.shape[2:]).swapaxes(1, 2)


def _side(matrices: tuple[Array, ...], segments: Array, places: Array) -> Side:
    blocks = segments.reshape(*segments.shape[:2], -1, BLOCK)
    whole = jnp.where(blocks.min(-1) == blocks.max(-1), blocks[..., 0], 0)
    return Side(matrices, (), *(x.astype(jnp.int32) for x in (segments, places, whole)))


def _extra_side(
    extra: ExtraKeys, query_segments: Int[Array, "batch classes steps"], copies: int, dtype: Any
) -> Side:
    """An extra key is seen by the queries of one segment, from the first that its mask names."""
    classes, padding = query_segments.shape[1], (0, -extra.key.shape[1] % BLOCK)
    mask = _by_class(extra.mask, classes) & (query_segments != 0)[..., None]
    places = jnp.where(mask, jnp.arange(mask.shape[2])[:, None], _NOWHERE).min(2)
    segments = jnp.take_along_axis(query_segments, places, 2, mode="clip")
    matrices = (
        jnp.tile(jnp.pad(x.astype(dtype), ((0, 0), padding, (0, 0), (0, 0))), (copies, classes, 1))
        for x in (extra.key, extra.value)
    )
    segments, places = (
        jnp.tile(jnp.pad(x, ((0, 0), (0, 0), padding), constant_values=_NOWHERE), copies)
        for x in (segments, places)
    )
    return _side(tuple(matrices), segments, places)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(scale: float, links: tuple[Link, ...], queries: Side, keys: list[Side]) -> Array:
    return _forward(scale, links, queries, keys)[0]


def _forward(scale: float, links: Any, queries: Side, keys: list[Side]) -> tuple[Array, Any]:
    (output,), (log_total,) = sweep(passes.forward(scale), queries, keys, links)
    return output, (queries, keys, output, log_total)


def _backward(scale: float, links: Any, saved: Any, d_output: Array) -> tuple[Any, list[Any]]:
    queries, keys, output, log_total = saved
    (query,) = queries.matrices
    own = queries._replace(matrices=(query, d_output, output), statistics=(log_total,))
    d_query, (mean,) = sweep(passes.query_gradient(scale), own, keys, links)
    visited = queries._replace(matrices=(query, d_output), statistics=(log_total, mean))
    d_keys = [
        sweep(passes.key_gradient(scale), side, [visited], [link.reversed()])[0]
        for side, link in zip(keys, links, strict=True)
    ]
    unused: Any = (), None, None, None
    return Side(d_query, *unused), [Side(matrices, *unused) for matrices in d_keys]


_attention.defvjp(_forward, _backward)
