"""The NVIDIA back end: every tile is a row of one batch for cuDNN's fused attention.

cuDNN has no window to the right, and no gradient through its logsumexp by which two softmaxes could
be joined. So each tile brings its band's keys, the extra keys and a mask.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longchar.attention.classes import with_classes_as_rows
from longchar.attention.tiles import Tiling, swap
from longchar.attention.window import Band, Operands
from longchar.platforms import operand_type

# A larger block copies each key fewer times, and masks out more pairs.
_LEAST_BLOCK = 256
_BLOCKS_IN_A_BAND = 4
_ALIGNMENT = 64
_KERNEL = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


@with_classes_as_rows
def window_attention(
    band: Band, operands: Operands, kernel: Callable[..., Array] = _KERNEL
) -> Float[Array, "batch length heads dim"]:
    batch, length, heads, dim = operands.query.shape
    reach = band.before + band.after
    block = length if reach >= length else max(_LEAST_BLOCK, reach // _BLOCKS_IN_A_BAND)
    tiling = Tiling.of(band, length, block)
    index = jnp.arange(tiling.tiles)
    tile = functools.partial(tiling.tile, tiling.with_bias_by_query(operands))
    tiles = jax.vmap(tile, out_axes=1)(index)
    dtype = operand_type(operands.query)

    def aligned(array: Array, *axes: int) -> Array:
        rows = jax.lax.collapse(jnp.broadcast_to(array, (batch, *array.shape[1:])), 0, 2)
        padding = [(0, -n % _ALIGNMENT if axis in axes else 0) for axis, n in enumerate(rows.shape)]
        return jnp.pad(rows if rows.dtype == bool else rows.astype(dtype), padding)

    mask = aligned(tiles.mask, 1, 2)[:, None]
    query, key, value = (swap(aligned(array, 2)) for array in (tiles.query, tiles.key, tiles.value))
    output = kernel(
        query,
        key,
        value,
        bias=None if tiles.bias is None else aligned(tiles.bias, 2, 3),
        # A query without keys reads them all, so that it stays finite. Its output is dropped.
        mask=mask | ~mask.any(-1, keepdims=True),
        scale=1.0,
    )
    output = output[:, : tiling.block].reshape(batch, -1, heads, dim)
    # The last tile has slid inward, over queries that the one before it has done.
    done = (tiling.tiles - 1) * tiling.block
    output = jnp.concatenate([output[:, :done], output[:, done - length :]], axis=1)
    is_real = operands.query_segments[..., None, None] != 0
    return jnp.where(is_real, output, 0).astype(operands.query.dtype)
