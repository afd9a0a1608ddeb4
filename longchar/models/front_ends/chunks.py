"""Learned borders: bytes are cut into chunks, each read as a mixture of a parent's embeddings."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longchar.batch import NEW_LATENT
from longchar.hashing import scrambled
from longchar.models.chunks import borders as lattice
from longchar.models.chunks.blocks import ByBlock, find_blocks
from longchar.models.chunks.borders import BlockScores
from longchar.models.chunks.lexicon import LONGEST_CHUNK, Lexicon, exact_terms
from longchar.models.chunks.matching import Matcher, Ranking, Reading
from longchar.models.chunks.merging import Merger, second_starts
from longchar.models.chunks.verbatim import Flags, find_verbatim
from longchar.models.config import ModelConfig
from longchar.models.front_ends.base import BorderFrontEnd, Embed, Ids, Latents, SharedEmbeddings
from longchar.models.weights import weight

# What the parent cannot spell gets the sum of two of these, beside the parent's unknown embedding.
_OWN_VECTORS = 2048
_OWN_SCALE = 0.25
# English has between four and five, so a limit in bytes seldom cuts what the parent would read.
_MOST_BYTES_PER_CHUNK = 6
# A border's other bits: its chunk is the second of a latent, or must be read as it stands.
_NEW_PART, _VERBATIM = 2, 4

Notes = Float[Array, "batch length note"]


class Chunked(NamedTuple):
    """A row's chunks in order, with empty ones after them."""

    spellings: Int[Array, "batch chunks longest"]
    segments: Int[Array, "batch chunks"]
    first_ids: Int[Array, "batch chunks"]
    last_ids: Int[Array, "batch chunks"]
    is_verbatim: Bool[Array, "batch chunks"]


class Chunks(BorderFrontEnd):
    border_weights = ("blocks", "lexicon")

    def setup(self) -> None:
        config = self.config
        config.require(
            config.tokenizer == "byteified", "front_end=chunks is made by the byteify config"
        )
        config.require(not config.ngram_rows, "ngram_rows must be 0 in a byteified model")
        self.lexicon, self.blocks = Lexicon(config.vocab_size), BlockScores()
        self.matcher, self.merger = Matcher(), Merger()
        init, shape = nn.initializers.normal(_OWN_SCALE), (_OWN_VECTORS, config.width)
        self.own_vectors = weight(self, "own_vectors", init, shape, "embedding", ("vocab", "width"))

    def block_scores(self, ids: Ids, segments: Ids) -> ByBlock:
        """Of the cuts that the parent would make in the text without its typos."""
        return self.blocks(self.lexicon, find_blocks(self.lexicon, ids, segments), ids, segments)

    def _cutting_scores(self, ids: Ids, segments: Ids) -> tuple[ByBlock, Flags]:
        """And the bytes that must not be corrected, which a first cut helps to find."""
        blocks = find_blocks(self.lexicon, ids, segments)
        scores = jax.lax.stop_gradient(self.blocks(self.lexicon, blocks, ids, segments))
        scores = lattice.cautious(scores, blocks)
        is_chosen = lattice.chosen_blocks(lattice.best_starts(scores))
        is_verbatim = find_verbatim(ids, segments, (is_chosen & blocks.is_correction).any(-1))
        return lattice.sparing(scores, blocks, is_verbatim), is_verbatim

    def borders(self, ids: Ids, segments: Ids) -> Ids:
        scores, is_verbatim = self._cutting_scores(ids, segments)
        starts = lattice.best_starts(scores)
        # A chunk may begin with the space before its word.
        is_verbatim |= jnp.roll(is_verbatim & ~starts, -1, axis=1)
        return self.with_merges(ids, segments, starts) | jnp.where(
            starts & is_verbatim, _VERBATIM, 0
        )

    def with_merges(self, ids: Ids, segments: Ids, starts: Bool[Array, "batch length"]) -> Ids:
        """The borders of the chunks that start so."""
        borders = jnp.where(starts, NEW_LATENT, 0)
        if self.config.merge:
            is_second = second_starts(self.lexicon, self.config.merge, ids, segments, starts)
            borders = jnp.where(is_second, _NEW_PART, borders)
        return jnp.where(segments != 0, borders, 0)

    def notes(
        self, ids: Ids, segments: Ids, shared: SharedEmbeddings, borders: Ids, count: int
    ) -> Float[Array, "batch count note"]:
        """Each chunk's finalists, and then their log probabilities."""
        ranking = self.read(cut(ids, segments, borders, count), shared.embed).by_context
        return jnp.concatenate(ranking, -1, jnp.float32)

    def between_borders(
        self,
        ids: Ids,
        segments: Ids,
        shared: SharedEmbeddings,
        borders: Ids,
        latents: int,
        notes: Notes | None = None,
    ) -> Latents:
        chunked = cut(ids, segments, borders, latents * self.places(self.config))
        vectors = self.read(chunked, shared.embed, notes).vectors
        latent_of_id = (jnp.cumsum(borders & NEW_LATENT != 0, axis=1) - 1).clip(0)
        if not self.config.merge:
            return Latents(vectors, chunked.segments, latent_of_id)
        return self.merged(vectors, chunked, latent_of_id, latents)

    def read(self, chunked: Chunked, embed: Embed, notes: Notes | None = None) -> Reading:
        def embeddings(subwords: Array) -> Float[Array, "batch chunks candidates width"]:
            flat = jax.lax.collapse(subwords, 1)
            return embed(flat, jnp.ones_like(flat)).reshape(*subwords.shape, -1)

        if notes is None:
            reading = self.matcher(
                self.lexicon, chunked.spellings, chunked.segments, chunked.is_verbatim, embeddings
            )
        else:
            own_notes = jnp.take_along_axis(notes, chunked.first_ids[..., None], 1)
            finalists, scores = jnp.split(own_notes, 2, -1)
            ranking = Ranking(finalists.astype(jnp.int32), scores)
            reading = Reading(ranking, ranking, ranking.mixture(embeddings(ranking.subwords)))
        subwords, log_probabilities = reading.by_context
        unknown = jnp.exp(log_probabilities).sum(-1, where=subwords == self.lexicon.unknown)
        keys = exact_terms(chunked.spellings).sum(-1)
        own = sum(self.own_vectors[key % _OWN_VECTORS] for key in (keys, scrambled(keys)))
        size = jnp.sqrt(jnp.square(jax.lax.stop_gradient(reading.vectors)).mean(-1))
        return reading._replace(vectors=reading.vectors + (unknown * size)[..., None] * own)

    def merged(self, vectors: Array, chunked: Chunked, latent_of_id: Ids, latents: int) -> Latents:
        latent = jnp.take_along_axis(latent_of_id, chunked.last_ids, 1)
        last = last_of_each(jnp.where(chunked.segments != 0, latent, latents), latents)
        is_pair = (last > 0) & (jnp.take_along_axis(latent, last - 1, 1) == jnp.arange(latents))
        first, second = (jnp.take_along_axis(vectors, at[..., None], 1) for at in (last - 1, last))
        values = jnp.where(is_pair[..., None], self.merger(first, second), second)
        segments = jnp.where(last >= 0, jnp.take_along_axis(chunked.segments, last, 1), 0)
        return Latents(values, segments, latent_of_id)

    def block_weights(self, ids: Ids, segments: Ids, shared: SharedEmbeddings) -> ByBlock:
        return lattice.block_weights(self._cutting_scores(ids, segments)[0])

    @classmethod
    def ids_per_latent(cls, config: ModelConfig) -> int:
        return _MOST_BYTES_PER_CHUNK

    @classmethod
    def places(cls, config: ModelConfig) -> int:
        return 2 if config.merge else 1


def cut(ids: Ids, segments: Ids, borders: Ids, count: int) -> Chunked:
    """The first `count` chunks of each row."""
    chunk = jnp.where(segments != 0, jnp.cumsum(borders != 0, axis=1) - 1, count)
    last = last_of_each(chunk, count)
    positions = (last[..., None] - jnp.arange(LONGEST_CHUNK)).reshape(len(ids), -1)
    spellings, owners = (
        jnp.take_along_axis(x, positions.clip(0), 1).reshape(len(ids), count, -1)
        for x in (ids, chunk)
    )
    is_own = (owners == jnp.arange(count)[:, None]) & (positions.reshape(owners.shape) >= 0)
    own_segments = jnp.where(last >= 0, jnp.take_along_axis(segments, last.clip(0), 1), 0)
    first = (last + 1 - is_own.sum(-1)).clip(0)
    is_verbatim = jnp.take_along_axis(borders, first, 1, mode="clip") & _VERBATIM != 0
    return Chunked(jnp.where(is_own, spellings, 0), own_segments, first, last.clip(0), is_verbatim)


def last_of_each(groups: Ids, count: int) -> Int[Array, "batch count"]:
    """The position of each group's last member, or -1. Groups from `count` on are left out."""
    index = jnp.arange(groups.shape[1])
    return jax.vmap(lambda row: jnp.full(count, -1).at[row].max(index, mode="drop"))(groups)
