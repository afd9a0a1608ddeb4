"""The TPU back end: Pallas's splash attention, with the extra keys placed after the band's.

Splash has no gradient through its logsumexp, so both kinds of key must meet in one call.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array, Float

from longchar.attention.classes import with_classes_as_rows, with_stretches_as_rows
from longchar.attention.tiles import swap
from longchar.attention.window import Band, Operands
from longchar.platforms import operand_type

_BLOCKS = (128, 256, 512)
# Far below any score, and within float16.
_HIDDEN = -(2.0**14)


def splash_kernel(
    query: Float[Array, "batch heads queries dim"],
    key: Float[Array, "batch heads keys dim"],
    value: Float[Array, "batch heads keys dim"],
    segments: splash.SegmentIds,
    mask: splash.Mask,
    block: int,
    interpret: bool = False,
) -> Any:
    sizes: Any = {f"block_{x}{phase}": block for x in ("q", "kv") for phase in ("", "_dq", "_dkv")}
    one_row = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * query.shape[1]),
        block_sizes=splash.BlockSizes(**sizes),
        interpret=interpret,
    )
    return jax.vmap(one_row)(query, key, value, segments)


@with_classes_as_rows
@with_stretches_as_rows
def window_attention(
    band: Band, operands: Operands, kernel: Callable[..., Array] = splash_kernel
) -> Float[Array, "batch length heads dim"]:
    length = operands.query.shape[1]
    reach = min(band.before + band.after, length)
    block = next((size for size in _BLOCKS if size >= reach), _BLOCKS[-1])

    def whole_blocks(*parts: Array) -> Array:
        others = [(0, 0)] * (parts[0].ndim - 2)
        padded = [jnp.pad(x, [(0, 0), (0, -x.shape[1] % block), *others]) for x in parts]
        return jnp.concatenate(padded, axis=1)

    query, keys, values = operands.query * band.scale, [operands.key], [operands.value]
    key_segments = [operands.key_segments]
    if extra := operands.extra:
        viewers = jnp.where(extra.mask, operands.query_segments[..., None], 0)
        key_segments.append(jnp.where(viewers.max(1) > 0, viewers.max(1), viewers.min(1)))
        keys, values = [*keys, extra.key], [*values, extra.value]
        if band.after == 0:
            query, keys = _with_mask_as_features(query, keys, extra.mask)
    query, key, value = (
        swap(whole_blocks(*parts).astype(operand_type(query))) for parts in ([query], keys, values)
    )
    segments = splash.SegmentIds(whole_blocks(operands.query_segments), whole_blocks(*key_segments))
    mask = _BandMask((query.shape[2], key.shape[2]), band.before, band.after)
    output = kernel(query, key, value, segments, mask, block)
    is_real = operands.query_segments[..., None, None] != 0
    return jnp.where(is_real, swap(output)[:, :length], 0).astype(operands.query.dtype)


def _with_mask_as_features(
    query: Array, keys: list[Array], mask: Array
) -> tuple[Array, list[Array]]:
    """In a causal band, segments cannot say who sees an extra key. A feature for each key can."""

    def joined(array: Array, features: Array) -> Array:
        features = jnp.broadcast_to(features, (*array.shape[:3], mask.shape[2]))
        return jnp.concatenate([array, features.astype(array.dtype)], axis=3)

    band_keys, extra_keys = keys
    return joined(query, jnp.where(mask, 0, _HIDDEN)[:, :, None]), [
        joined(band_keys, jnp.zeros(())),
        joined(extra_keys, jnp.eye(mask.shape[2])[:, None]),
    ]


@dataclasses.dataclass(frozen=True)
class _BandMask(splash.Mask):
    """The band, then every key beyond the queries' length. Splash reads it block by block."""

    shape: tuple[int, int] = (0, 0)
    before: int = 0
    after: int = 0

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        rows, columns = (np.arange(*s.indices(n)) for s, n in zip(block, self.shape, strict=True))
        # Most blocks are all of one kind, and splash asks them only for `any` and `all`.
        if columns[0] >= self.shape[0]:
            return np.ones((1, 1), bool)
        is_near = columns[-1] >= rows[0] - self.before and columns[0] <= rows[-1] + self.after
        if not is_near and columns[-1] < self.shape[0]:
            return np.zeros((1, 1), bool)
        in_band = (columns >= rows[:, None] - self.before) & (columns <= rows[:, None] + self.after)
        return in_band | (columns >= self.shape[0])
