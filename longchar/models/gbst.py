"""Charformer's gradient-based subword tokenization (GBST), fused.

Blocks repeat with a period of `lcm(1..max_block_size, downsample)` bytes. Within a period, taking
block means, mixing them and downsampling is one small matrix applied to the bytes, so the
`[length, block sizes, features]` candidates of the paper never exist.
"""

import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.errors import UserError
from longchar.limits import BLOCK_BYTES, require_within
from longchar.mesh import keep_whole, sequence_shards
from longchar.models.weights import weight
from longchar.platforms import matmul, operand_type

_LECUN = nn.initializers.lecun_normal()


def block_period(max_block_size: int, downsample: int) -> int:
    """The blocks repeat after this many bytes, so packed inputs start on its multiples."""
    require_within(BLOCK_BYTES, max_block_size, "max_block_size")
    return math.lcm(*range(1, max_block_size + 1), downsample)


def shifted(
    ids: Int[Array, "batch length"], segment_ids: Int[Array, "batch length"], offset: int | Array
) -> Int[Array, "batch length"]:
    """The id `offset` places further on, or 0 where that is outside the segment."""
    source = jnp.arange(ids.shape[1]) + offset
    inside = (source >= 0) & (source < ids.shape[1]) & (segment_ids != 0)
    inside &= jnp.roll(segment_ids, -offset, axis=1) == segment_ids
    return keep_whole(jnp.where(keep_whole(inside), jnp.roll(ids, -offset, axis=1), 0))


class GBST(nn.Module):
    """Turns bytes into `downsample` times fewer soft subwords.

    It looks ahead, so it must never feed a causal stack. The block weights, of shape
    `[batch, length, max_block_size]`, are sown as `intermediates/block_weights`.

    Attributes:
      features: the width of the latents.
      max_block_size: blocks of 1 to this many bytes compete at each position.
      downsample: bytes per latent.
      calibrate: smooth the weights by attention among positions, `P <- softmax(P P^T) P`.
      kernel_size: the odd width of the convolution before the blocks.
      vocab_size: the number of ids.
      dtype: the type of the latents. Parameters and block weights are float32.
    """

    features: int
    max_block_size: int = 4
    downsample: int = 2
    calibrate: bool = False
    kernel_size: int = 5
    vocab_size: int = 384
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        ids: Int[Array, "batch length"],
        segment_ids: Int[Array, "batch length"] | None = None,
        extra_features: Float[Array, "batch length features"] | None = None,
    ) -> tuple[Float[Array, "batch latents features"], Int[Array, "batch latents"]]:
        """Id 0 and segment 0 are padding. `extra_features` join the convolution's output."""
        if min(self.max_block_size, self.downsample) < 1 or self.kernel_size % 2 != 1:
            raise UserError("GBST needs a positive block size and downsampling, and an odd kernel")
        batch, length = ids.shape
        period = block_period(self.max_block_size, self.downsample)
        padding = (0, 0), (0, -length % period)
        segments = jnp.where(ids != 0, 1 if segment_ids is None else segment_ids, 0)
        ids, segments = (keep_whole(jnp.pad(x, padding)) for x in (ids.astype(jnp.int32), segments))

        tables = self._convolved_vocabulary()
        reach = self.kernel_size // 2
        taps = [shifted(ids, segments, offset) for offset in range(-reach, reach + 1)]
        scorer = weight(self, "scorer", _LECUN, (self.features, 1), "other", ("width", "score"))
        # Joining rows to a length that is split over devices would gather it.
        periods = (batch, -1) if sequence_shards() > 1 else (-1,)
        by_period = _look_up(tables, taps).reshape(*periods, period, self.features)
        # The scorer is linear, so a block's score is the mean of its bytes' scores.
        if extra_features is None:
            byte_scores = _look_up([table @ scorer for table in tables], taps)
        else:
            # The sum is used in one shape only, or XLA would keep each of its terms in memory.
            by_period += jnp.pad(extra_features, (*padding, (0, 0))).reshape(by_period.shape)
            byte_scores = (by_period * scorer[:, 0]).sum(-1)
        byte_scores = byte_scores.reshape(batch, -1, period)

        block_means = _block_means(segments.reshape(batch, -1, period), self.max_block_size)
        weights = jax.nn.softmax(jnp.einsum("bnpsq,bnq->bnps", block_means, byte_scores))
        if self.calibrate:
            flat = weights.reshape(batch, -1, self.max_block_size)
            weights = _calibrate(flat, segments).reshape(weights.shape)
        per_byte = jnp.where(segments[..., None] != 0, weights.reshape(*segments.shape, -1), 0)
        self.sow("intermediates", "block_weights", per_byte[:, :length])

        pooling, latent_segments = _pooling(segments, self.downsample)
        shares = weights * pooling.reshape(batch, -1, period, 1)
        by_latent = batch, -1, period // self.downsample, self.downsample * self.max_block_size
        mix = jnp.einsum(
            "bnls,bnlsq->bnlq", shares.reshape(by_latent), block_means.reshape(*by_latent, period)
        )
        latents = matmul(mix.reshape(*periods, *mix.shape[2:]), by_period, jnp.float32)
        count = -(-length // self.downsample)
        latents = latents.reshape(batch, -1, self.features)[:, :count]
        return latents.astype(self.dtype), keep_whole(latent_segments[:, :count])

    def _convolved_vocabulary(self) -> list[Float[Array, "vocab features"]]:
        """A table for each tap: convolving the vocabulary leaves only look-ups for the text."""
        init, shape = nn.initializers.normal(1), (self.vocab_size, self.features)
        embedding = weight(self, "embedding", init, shape, "embedding", ("vocab", "width"))
        taps, axes = (self.kernel_size, self.features, self.features), ("taps", "inputs", "width")
        kernel = weight(self, "convolution", _LECUN, taps, "other", axes)
        embedding = jnp.asarray(embedding).at[0].set(0)
        return [matmul(embedding, tap, operand_type(tap)) for tap in jnp.unstack(kernel)]


def _look_up(
    tables: list[Float[Array, "vocab width"]], taps: list[Int[Array, "batch length"]]
) -> Float[Array, "batch length width"]:
    rows = [table.at[ids].get(mode="clip") for table, ids in zip(tables, taps, strict=True)]
    return sum(rows[1:], rows[0])


def _block_means(
    segments: Int[Array, "batch periods period"], max_block_size: int
) -> Float[Array, "batch periods period sizes period"]:
    """For each byte and block size, the weights that average the block's bytes of that segment."""
    block = np.arange(segments.shape[-1])[:, None] // np.arange(1, max_block_size + 1)
    same_block = block[:, :, None] == block.T
    members = same_block & (segments[..., None, None] == segments[:, :, None, None, :])
    return members / members.sum(-1, keepdims=True, dtype=jnp.float32)


def _pooling(
    segments: Int[Array, "batch length"], downsample: int
) -> tuple[Float[Array, "batch latents downsample"], Int[Array, "batch latents"]]:
    """Each byte's share of its latent. A latent across a border serves the later segment."""
    groups = segments.reshape(len(segments), -1, downsample)
    last_real = jnp.where(groups != 0, jnp.arange(downsample), 0).max(-1, keepdims=True)
    owner = jnp.take_along_axis(groups, last_real, axis=-1)
    members = keep_whole((groups == owner) & (groups != 0))
    return members / members.sum(-1, keepdims=True, dtype=jnp.float32).clip(1), owner[..., 0]


def _calibrate(
    weights: Float[Array, "batch length sizes"], segments: Int[Array, "batch length"]
) -> Float[Array, "batch length sizes"]:
    """`softmax(P P^T) P` within each segment, in linear time.

    Rows of P sum to 1, so their products lie in [0, 1]. There a polynomial of degree 5 equals exp
    to 2e-6, and it expands into a product of two short vectors of monomials.
    """
    exponents, coefficients = _exp_expansion(weights.shape[-1])
    powers = jnp.stack([weights**power for power in range(exponents.max() + 1)], axis=-1)
    monomials = powers[:, :, np.arange(exponents.shape[1]), exponents].prod(-1)
    terms = monomials[..., None] * weights[:, :, None, :]
    # Segment ids are arbitrary numbers; their ranks are small enough to index a table of sums.
    ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row))(segments)
    totals = jax.vmap(lambda row, rank: jax.ops.segment_sum(row, rank, len(rank))[rank])(
        terms, ranks
    )
    smoothed = ((monomials * coefficients)[..., None] * totals).sum(2)
    return smoothed / smoothed.sum(-1, keepdims=True)


def _exp_expansion(
    sizes: int, degree: int = 5
) -> tuple[Int[np.ndarray, "terms sizes"], Float[np.ndarray, "terms"]]:
    """Exponents e and coefficients c with `exp(p . q) = sum(c * p**e * q**e)`."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp, degree, domain=[0, 1])
    series = fit.convert(kind=np.polynomial.Polynomial).coef
    exponents, coefficients = [], []
    for order in range(degree + 1):
        for factors in itertools.combinations_with_replacement(range(sizes), order):
            counts = [factors.count(size) for size in range(sizes)]
            arrangements = math.factorial(order) / math.prod(map(math.factorial, counts))
            exponents.append(counts)
            coefficients.append(series[order] * arrangements)
    return np.array(exponents), np.array(coefficients, np.float32)
