"""Charformer's GBST, which makes a latent of every `model.downsample` ids."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longchar.batch import round_up
from longchar.models import stretches
from longchar.models.config import ModelConfig
from longchar.models.front_ends.base import FrontEnd, Ids, Latents, SharedEmbeddings
from longchar.models.gbst import GBST, block_period
from longchar.models.ngrams import LONGEST_NGRAM


class GBSTFrontEnd(FrontEnd):
    uses_embedding = False

    def setup(self) -> None:
        config = self.config
        sizes = config.width, config.max_block_size, config.downsample
        self.gbst = GBST(*sizes, config.calibrate, vocab_size=config.vocab_size)
        nn.share_scope(self, self.gbst)

    def __call__(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> Latents:
        config, length = self.config, ids.shape[1]
        latent_of_id = jnp.broadcast_to(jnp.arange(length) // config.downsample, ids.shape)
        # Calibration reads a whole text.
        is_book = stretches.reads_a_book(self, self.max_latents(config, length))
        read = self._read_book if is_book and not config.calibrate else self._read
        return Latents(*read(ids, segments, shared), latent_of_id)

    def _read(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> tuple[Array, Array]:
        return self.gbst(ids, segments, shared.ngrams(ids, segments) if shared.ngrams else None)

    def _read_book(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> tuple[Array, Array]:
        """Stretches start where the blocks repeat, and have margins for what looks sideways."""
        period, stride, length = self.alignment(self.config), self.config.downsample, ids.shape[1]
        margin = round_up(max(LONGEST_NGRAM, self.gbst.kernel_size), period)
        size = round_up(stretches.STRETCH * stride, period)
        padding = (0, 0), (margin, -length % size + margin)
        padded = jnp.pad(ids, padding), jnp.pad(segments, padding)

        def stretch_at(latent: Array) -> tuple[Array, Array]:
            own, own_segments = (
                jax.lax.dynamic_slice_in_dim(x, latent * stride, size + 2 * margin, 1)
                for x in padded
            )
            inner = slice(margin // stride, -margin // stride)
            return jax.tree.map(lambda x: x[:, inner], self._read(own, own_segments, shared))

        whole = stretches.assembled(stretch_at, round_up(length, size) // stride, size // stride)
        return jax.tree.map(lambda x: x[:, : self.max_latents(self.config, length)], whole)

    def block_weights(
        self, ids: Ids, segments: Ids, shared: SharedEmbeddings
    ) -> Float[Array, "batch length sizes"]:
        self._read(ids, segments, shared)
        return self.get_variable("intermediates", "block_weights")[-1]

    @staticmethod
    def max_latents(config: ModelConfig, length: int) -> int:
        return -(-length // config.downsample)

    @staticmethod
    def alignment(config: ModelConfig) -> int:
        return block_period(config.max_block_size, config.downsample)

    @staticmethod
    def one_per_latent(config: ModelConfig, positions: Sequence[int]) -> Sequence[int]:
        return list({at // config.downsample: at for at in positions}.values())
