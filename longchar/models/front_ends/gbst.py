"""Charformer's GBST, which makes a latent of every `model.downsample` ids."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from longchar.models.config import ModelConfig
from longchar.models.front_ends.base import FrontEnd, Ids, Latents, SharedEmbeddings
from longchar.models.gbst import GBST, block_period


class GBSTFrontEnd(FrontEnd):
    uses_embedding = False

    def setup(self) -> None:
        config = self.config
        sizes = config.width, config.max_block_size, config.downsample
        self.gbst = GBST(*sizes, config.calibrate, vocab_size=config.vocab_size)
        nn.share_scope(self, self.gbst)

    def __call__(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> Latents:
        ngrams = shared.ngrams(ids, segments) if shared.ngrams else None
        latent_of_id = jnp.arange(ids.shape[1]) // self.config.downsample
        return Latents(*self.gbst(ids, segments, ngrams), jnp.broadcast_to(latent_of_id, ids.shape))

    def block_weights(
        self, ids: Ids, segments: Ids, shared: SharedEmbeddings
    ) -> Float[Array, "batch length sizes"]:
        self(ids, segments, shared)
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
