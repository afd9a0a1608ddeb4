"""How attention learns where a key is: by rotation, by T5's bias, or from a learned table."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.mesh import keep_whole
from longchar.platforms import computed_once

RELATIVE_BUCKETS = 32
RELATIVE_REACH = 128

Rotation = tuple[Float[Array, "*positions 1 half"], Float[Array, "*positions 1 half"]]


def rotation_at(positions: Int[Array, "*positions"], head_dim: int) -> Rotation:
    frequencies = 10_000.0 ** -(np.arange(0, head_dim, 2) / head_dim)
    # Whole turns are removed in float64: at a million positions, float32 angles are mostly error.
    coarse, fine = jnp.divmod(positions[..., None, None], 1024)
    angles = coarse * (1024 * frequencies % (2 * np.pi)) + fine * frequencies
    return computed_once(jnp.cos(angles)), computed_once(jnp.sin(angles))


def rotate(
    x: Float[Array, "batch length heads dim"], rotation: Rotation
) -> Float[Array, "batch length heads dim"]:
    (cos, sin), (left, right) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos], -1).astype(x.dtype)


def relative_buckets(causal: bool) -> Int[np.ndarray, "offsets"]:
    """T5's bucket for each offset up to `RELATIVE_REACH`: exact nearby, then logarithmic."""
    offsets = np.arange(-RELATIVE_REACH, RELATIVE_REACH + 1)
    per_side = RELATIVE_BUCKETS if causal else RELATIVE_BUCKETS // 2
    exact = per_side // 2
    distance = (-offsets).clip(0) if causal else abs(offsets)
    growth = np.log2(distance.clip(1) / exact) / np.log2(RELATIVE_REACH / exact)
    far = (exact + growth * (per_side - exact)).astype(int).clip(max=per_side - 1)
    buckets = np.where(distance < exact, distance, far)
    return buckets if causal else np.where(offsets > 0, per_side + buckets, buckets)


def places_in_segment(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """How far each position is from the start of its segment; 0 for padding."""
    index = jnp.arange(segments.shape[1])
    starts = jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0)
    return keep_whole(jnp.where(segments != 0, index - jax.lax.cummax(starts, axis=1), 0))
