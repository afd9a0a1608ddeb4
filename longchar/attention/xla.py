"""The portable back end: a loop over blocks of queries, each against the keys its band touches.

Only one block's scores exist at a time. The backward pass is written out because autodiff would
store every block's scores, and would add a full-length key gradient once per block.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from longchar.attention.classes import map_by_position, with_classes_as_rows
from longchar.attention.dense import dense_attention
from longchar.attention.tiles import Tile, Tiling, rows_at, swap
from longchar.attention.window import Band, ExtraKeys, Operands
from longchar.platforms import forward_matmul, on_cpu, operand_type

BLOCK = 128
# Up to this length, storing the scores is cheaper than computing them twice.
MAX_SINGLE_TILE = 512
# More scores than this at a time do not stay in a CPU's cache.
CPU_SCORES = 1 << 20
_VECTOR = 16


def window_attention(band: Band, operands: Operands) -> Float[Array, "batch length heads dim"]:
    batch, length, heads, _ = shape = operands.query.shape
    length, reach = length // band.dilation, band.before + band.after
    largest_block = BLOCK if reach > BLOCK else BLOCK // 2
    if length <= min(MAX_SINGLE_TILE, largest_block + reach):
        return _single_tile(band, operands)
    tiling = Tiling.of(band, length, largest_block)
    # A row of scores that ends in part of a vector takes up to twice as long on a CPU.
    keys = tiling.span + (operands.extra.key.shape[1] if operands.extra else 0)
    tiling = tiling._replace(span=min(length, tiling.span + -keys % _VECTOR))
    fitting = CPU_SCORES // (heads * tiling.block * tiling.span)
    most = max(fitting, 1) if on_cpu() else batch
    rows = max(count for count in range(1, min(most, batch) + 1) if batch % count == 0)
    # With the residue classes side by side, like further heads, each is read where it lies.
    by_class = map_by_position(
        lambda x: x.reshape(batch, length, -1, *x.shape[3:]), lambda x: x, operands
    )
    loop, by_class = _Loop(tiling, rows), tiling.with_bias_by_query(by_class)
    return _tiled_attention(loop, operand_type(operands.query), by_class).reshape(shape)


@with_classes_as_rows
def _single_tile(band: Band, operands: Operands) -> Array:
    length = operands.query.shape[1]
    tiling = Tiling(band, length, length, length)
    output = swap(dense_attention(*tiling.tile(tiling.with_bias_by_query(operands), 0)))
    return jnp.where(operands.query_segments[..., None, None] != 0, output, 0)


class _Place(NamedTuple):
    """A tile's first row of the batch, its residue class, and its index along that class."""

    row: Array
    residue: Array
    tile: Array


class _Loop(NamedTuple):
    """Visits every tile of `[batch, steps, classes * heads, ...]` arrays, `rows` rows at a time."""

    tiling: Tiling
    rows: int

    def run(self, visit: Callable[..., Any], operands: Operands, start: Any) -> Any:
        counts = len(operands.query) // self.rows, self.tiling.band.dilation, self.tiling.tiles

        def step(count: Array, carry: Any) -> Any:
            group, residue, index = jnp.unravel_index(count, counts)
            at = _Place(group * self.rows, residue, index)
            own = map_by_position(lambda x: self._own(x, at), lambda x: self._rows(x, at), operands)
            return visit(self.tiling.tile(own, index), at, carry)

        return lax.fori_loop(0, math.prod(counts), step, start)

    def queries(self, array: Array, at: _Place) -> Array:
        return rows_at(self._own(array, at), self.tiling.starts(at.tile)[0], self.tiling.block)

    def put_queries(self, array: Array, at: _Place, part: Array) -> Array:
        corner = at.row, self.tiling.starts(at.tile)[0], at.residue * part.shape[2], 0
        return _put(array, corner, part)

    def add_queries(self, array: Array, at: _Place, part: Array) -> Array:
        return self.put_queries(array, at, self.queries(array, at) + part)

    def _rows(self, array: Array, at: _Place) -> Array:
        return lax.dynamic_slice_in_dim(array, at.row, self.rows, allow_negative_indices=False)

    def _own(self, array: Array, at: _Place) -> Array:
        rows, size = self._rows(array, at), array.shape[2] // self.tiling.band.dilation
        own = lax.dynamic_slice_in_dim(
            rows, at.residue * size, size, 2, allow_negative_indices=False
        )
        is_segments = array.ndim == 3 and array.dtype != bool
        return own[..., 0] if is_segments else own


def _put(array: Array, corner: Sequence[Any], part: Array) -> Array:
    return lax.dynamic_update_slice(array, part, corner, allow_negative_indices=False)


def _add(array: Array, corner: Sequence[Any], part: Array) -> Array:
    old = lax.dynamic_slice(array, corner, part.shape, allow_negative_indices=False)
    return _put(array, corner, old + part)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_attention(loop: _Loop, dtype: Any, operands: Operands) -> Array:
    return _forward(loop, dtype, operands)[0]


def _forward(
    loop: _Loop, dtype: Any, operands: Operands
) -> tuple[Array, tuple[Operands, Array, Array]]:
    def attend(tile: Tile, at: _Place, results: Any) -> tuple[Array, Array]:
        scores = tile.scores(dtype)
        # Infinities zero a padded query's output here, and its gradients later. The first also
        # keeps XLA on a CPU from joining `max` and `exp` in one slower kernel.
        is_real = loop.queries(operands.query_segments, at)[:, None, :, None] != 0
        peak = jnp.where(is_real, scores.max(-1, keepdims=True), jnp.inf)
        weights = jnp.exp(scores - peak)
        total = jnp.where(is_real, weights.sum(-1, keepdims=True), jnp.inf)
        output = forward_matmul(tile.dropped(weights), tile.value, dtype) / total
        return (
            loop.put_queries(results[0], at, swap(output)),
            loop.put_queries(results[1], at, swap(peak + jnp.log(total))),
        )

    zeros = jnp.zeros_like(operands.query, jnp.float32)
    output, log_total = loop.run(attend, operands, (zeros, zeros[..., :1]))
    output = output.astype(operands.query.dtype)
    return output, (operands, output, log_total)


def _backward(
    loop: _Loop, dtype: Any, saved: tuple[Operands, Array, Array], d_output: Array
) -> tuple[Operands]:
    tiling, operands, *per_query = loop.tiling, *saved, d_output

    def accumulate(tile: Tile, at: _Place, grads: Operands) -> Operands:
        first_query, first_key = tiling.starts(at.tile)
        output, log_total, d_rows = (swap(loop.queries(x, at)) for x in per_query)
        # The last tile overlaps the one before it, and those queries must count once.
        is_new = first_query + jnp.arange(tiling.block)[:, None] >= at.tile * tiling.block
        weights = jnp.exp(tile.scores(dtype) - jnp.where(is_new, log_total, jnp.inf))
        d_weights = tile.dropped(forward_matmul(d_rows, tile.value, dtype, "right"))
        d_scores = weights * (
            d_weights - (d_rows.astype(jnp.float32) * output).sum(-1, keepdims=True)
        )
        d_query = swap(forward_matmul(d_scores, tile.key, dtype)) * tiling.band.scale
        d_key = forward_matmul(tile.query, d_scores, dtype, "left")
        d_value = forward_matmul(d_rows, tile.dropped(weights), dtype, "left")

        span, d_table, extra = tiling.span, grads.relative_bias, grads.extra
        if d_table is not None:
            d_table = _add(d_table, tiling.bias_corner(at.tile), d_scores.sum(0)[..., :span])
        if extra:
            d_bias = extra.bias
            if d_bias is not None:
                d_bias = loop.add_queries(d_bias, at, swap(d_scores[..., span:]))
            d_keys, d_values = (
                _add(total, (at.row, 0, 0, 0), jnp.moveaxis(part[..., span:], 3, 1))
                for total, part in ((extra.key, d_key), (extra.value, d_value))
            )
            extra = ExtraKeys(d_keys, d_values, extra.mask, d_bias)
        corner = at.row, at.residue * d_key.shape[1], 0, first_key
        return grads._replace(
            query=loop.add_queries(grads.query, at, d_query),
            key=_add(grads.key, corner, d_key[..., :span]),
            value=_add(grads.value, corner, d_value[..., :span]),
            relative_bias=d_table,
            extra=extra,
        )

    def zeros(operand: Array) -> Array | None:
        is_float = jnp.issubdtype(operand.dtype, jnp.floating)
        return jnp.zeros_like(operand, jnp.float32) if is_float else None

    def cast(operand: Array, grad: Any) -> Array | None:
        return None if grad is None else grad.astype(operand.dtype)

    def with_length_at(grads: Operands, source: int, target: int) -> Operands:
        key, value = (jnp.moveaxis(x, source, target) for x in (grads.key, grads.value))
        return grads._replace(key=key, value=value)

    # The keys' gradients are summed as their matmuls give them, and transposed only once.
    start = with_length_at(jax.tree.map(zeros, operands), 1, 3)
    grads = with_length_at(loop.run(accumulate, operands, start), 3, 1)
    return (jax.tree.map(cast, operands, grads),)


_tiled_attention.defvjp(_forward, _backward)
