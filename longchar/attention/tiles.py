"""A band cut into tiles: blocks of queries, each with the keys that its band touches."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from longchar.attention.dense import MASKED, bias_at, same_segment
from longchar.attention.dropout import keep_factors
from longchar.attention.window import Band, Operands
from longchar.platforms import forward_matmul


class Tile(NamedTuple):
    """A block of queries with its keys: those of the band first, then the extra ones."""

    query: Float[Array, "batch heads block dim"]
    key: Float[Array, "batch heads keys dim"]
    value: Float[Array, "batch heads keys dim"]
    mask: Bool[Array, "batch block keys"]
    bias: Float[Array, "#batch heads block keys"] | None
    keep: Float[Array, "batch heads block keys"] | None

    def scores(self, dtype: Any) -> Float[Array, "batch heads block keys"]:
        scores = forward_matmul(self.query, self.key, dtype, "right")
        scores = scores if self.bias is None else scores + self.bias
        return jnp.where(self.mask[:, None], scores, MASKED)

    def dropped(
        self, weights: Float[Array, "batch heads block keys"]
    ) -> Float[Array, "batch heads block keys"]:
        return weights if self.keep is None else weights * self.keep


class Tiling(NamedTuple):
    """Blocks of `block` queries, each of which finds its band within `span` consecutive keys."""

    band: Band
    length: int
    block: int
    span: int

    @classmethod
    def of(cls, band: Band, length: int, largest_block: int) -> "Tiling":
        block = -(-length // -(-length // largest_block))
        return cls(band, length, block, min(length, block + band.before + band.after))

    @property
    def tiles(self) -> int:
        return -(-self.length // self.block)

    def starts(self, index: Array | int) -> tuple[Array, Array]:
        """A tile's first query and key. Tiles at the ends slide inward, so nothing is padded."""
        first_query = jnp.minimum(index * self.block, self.length - self.block)
        return first_query, jnp.clip(first_query - self.band.before, 0, self.length - self.span)

    def tile(self, operands: Operands, index: Array | int) -> Tile:
        """Takes operands that have been through `with_bias_by_query`."""
        first_query, first_key = self.starts(index)
        queries = functools.partial(rows_at, start=first_query, count=self.block)
        keys = functools.partial(rows_at, start=first_key, count=self.span)
        offsets = first_key - first_query + jnp.arange(self.span) - jnp.arange(self.block)[:, None]
        mask = (-self.band.before <= offsets) & (offsets <= self.band.after)
        mask &= same_segment(queries(operands.query_segments), keys(operands.key_segments))
        key, value, bias = keys(operands.key), keys(operands.value), None
        if operands.relative_bias is not None:
            shape = *operands.relative_bias.shape[:2], self.span
            bias = lax.dynamic_slice(operands.relative_bias, self.bias_corner(index), shape)[None]
        if extra := operands.extra:
            key = jnp.concatenate([key, extra.key], axis=1)
            value = jnp.concatenate([value, extra.value], axis=1)
            mask = jnp.concatenate([mask, queries(extra.mask)], axis=2)
            if bias is not None and extra.bias is not None:
                extra_bias = swap(queries(extra.bias))
                bias = jnp.concatenate([bias.repeat(len(key), axis=0), extra_bias], axis=3)
        query = queries(operands.query) * self.band.scale
        keep = None
        if operands.dropout_seeds is not None:
            # The extra keys count as lying just beyond the band.
            column = jnp.arange(key.shape[1])
            offsets = jnp.pad(offsets, ((0, 0), (0, len(column) - self.span)))
            offsets = jnp.where(
                column < self.span, offsets, column - self.span + self.band.after + 1
            )
            keep = keep_factors(self.band.dropout, swap(queries(operands.dropout_seeds)), offsets)
        return Tile(swap(query), swap(key), swap(value), mask, bias, keep)

    def with_bias_by_query(self, operands: Operands) -> Operands:
        """The relative bias becomes `[heads, block, keys]`, in which every tile finds its own.

        It is one look-up per diagonal, skewed into place: a reshape is far cheaper than a gather.
        """
        if operands.relative_bias is None:
            return operands
        offsets = jnp.arange(1 - self.span, self.span + 1)
        width = len(offsets) - 1
        repeated = jnp.tile(bias_at(operands.relative_bias, offsets[None])[:, 0], self.block)
        skewed = repeated[:, : self.block * width].reshape(-1, self.block, width)
        return operands._replace(relative_bias=skewed[:, :, self.block - 1 :])

    def bias_corner(self, index: Array | int) -> tuple[int, int, Array]:
        first_query, first_key = self.starts(index)
        return 0, 0, self.span - self.block + first_key - first_query


def swap(array: Array) -> Array:
    """Between length before heads, as operands come, and heads before length, as tiles work."""
    return jnp.swapaxes(array, 1, 2)


def rows_at(array: Array, start: Array, count: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, count, 1, allow_negative_indices=False)
