"""What a front end is: the part that turns ids into the encoder's positions, the latents."""

import abc
import types
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from longchar.errors import UserError
from longchar.models.config import ModelConfig
from longchar.models.losses import LossTerm

Ids = Int[Array, "batch length"]
Embed = Callable[[Ids, Ids], Float[Array, "batch length width"]]


class Latents(NamedTuple):
    """`latent_of_id` never falls along a row. `losses` join the objective's, by name."""

    values: Float[Array, "batch latents width"]
    segments: Int[Array, "batch latents"]
    latent_of_id: Ids
    losses: Mapping[str, LossTerm] = types.MappingProxyType({})


class SharedEmbeddings(NamedTuple):
    """Functions of ids and segments, whose weights the decoder uses too.

    Attributes:
      embed: each id's embedding, plus its n-grams'.
      ngrams: the n-grams' alone, or None where the model has none.
    """

    embed: Embed
    ngrams: Embed | None


class FrontEnd(nn.Module):
    """Nothing may mix across a segment border, or depend on padding, which is segment 0.

    Attributes:
      uses_embedding: whether it calls `shared.embed`.
      merges_ids: whether a latent can hold several ids, and so sees ahead of some.
      border_weights: those of its weights that decide where latents end. Fine-tuning leaves them.
    """

    config: ModelConfig
    uses_embedding: ClassVar[bool] = True
    merges_ids: ClassVar[bool] = True
    border_weights: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def __call__(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> Latents: ...

    @staticmethod
    @abc.abstractmethod
    def max_latents(config: ModelConfig, length: int) -> int:
        """The most latents that it makes of `length` ids."""

    def block_weights(
        self, ids: Ids, segments: Ids, shared: SharedEmbeddings
    ) -> Float[Array, "batch length sizes"]:
        """For each id, the weight of the block of each size that holds it."""
        raise UserError("this model has no GBST, so it has no block weights")

    @staticmethod
    def alignment(config: ModelConfig) -> int:
        """Packed texts start on multiples of this."""
        return 1

    @staticmethod
    def one_per_latent(config: ModelConfig, positions: Sequence[int]) -> Sequence[int]:
        """The positions, less any that are known beforehand to share a latent with another."""
        return positions

    @classmethod
    def ids_per_latent(cls, config: ModelConfig) -> int:
        """In a long text, where there are as many latents as there can be."""
        length = 1 << 20
        return round(length / cls.max_latents(config, length))

    @classmethod
    def places(cls, config: ModelConfig) -> int:
        """How many of a latent's ids a head can give outputs of their own."""
        return cls.ids_per_latent(config)


class BorderFrontEnd(FrontEnd):
    """One whose latents end where it chooses, so that their number depends on the text.

    Called as any other, it has room for a latent at every id. Training and inference find the
    borders first, and then give each batch only the room that it needs.
    """

    @abc.abstractmethod
    def borders(self, ids: Ids, segments: Ids) -> Ids:
        """As in `Example.borders`. Every segment starts a latent."""

    def notes(
        self, ids: Ids, segments: Ids, shared: SharedEmbeddings, borders: Ids, count: int
    ) -> Float[Array, "batch count note"]:
        """The costly part of `between_borders`, as a few numbers for each of a row's borders.

        Inference works them out first, on packed rows, and so compiles that part only once.
        """
        return jnp.zeros((len(ids), count, 0))

    @abc.abstractmethod
    def between_borders(
        self,
        ids: Ids,
        segments: Ids,
        shared: SharedEmbeddings,
        borders: Ids,
        latents: int,
        notes: Float[Array, "batch length note"] | None = None,
    ) -> Latents: ...

    def __call__(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> Latents:
        borders = self.borders(ids, segments)
        return self.between_borders(ids, segments, shared, borders, ids.shape[1])

    @staticmethod
    def max_latents(config: ModelConfig, length: int) -> int:
        return length
