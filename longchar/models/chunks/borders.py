"""Where chunks end. As in GBST, the blocks that hold a byte compete for it.

Each block of up to `LONGEST_CHUNK` bytes has a score, and a way to cut the text has the sum of its
blocks' scores: a semi-Markov CRF (Sarawagi and Cohen, 2004).
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from longchar.models.chunks.blocks import SIZES, Blocks, ByBlock, Ids
from longchar.models.chunks.context import Context, Linear
from longchar.models.chunks.lexicon import ABSENT, LONGEST_CHUNK, Lexicon
from longchar.models.ngrams import NgramEmbedding
from longchar.models.weights import weight
from longchar.vocabulary import FIRST_SENTINEL

WIDTH = 64
_NGRAM_ROWS = 16384
_IMPOSSIBLE = -1e9
# In nats.
_CORRECTION_COST, _UNREADABLE_COST = 0.25, 20.0


def cautious(scores: ByBlock, blocks: Blocks) -> ByBlock:
    """The scores for cutting. A wrong correction loses more than a typo that is left in pieces."""
    is_unreadable = (blocks.scores == ABSENT) & blocks.is_ascii_run
    costs = jnp.where(is_unreadable, _UNREADABLE_COST, _CORRECTION_COST)
    return scores - jnp.where(blocks.subwords < 0, costs, 0)


def sparing(scores: ByBlock, blocks: Blocks, is_verbatim: Bool[Array, "batch length"]) -> ByBlock:
    """The scores, less the corrections that would hold one of these bytes."""
    index = jnp.arange(scores.shape[1])
    since = index - jax.lax.cummax(jnp.where(is_verbatim, index, -LONGEST_CHUNK), axis=1)
    return jnp.where(blocks.is_correction & (since[..., None] < SIZES), _IMPOSSIBLE, scores)


class BlockScores(nn.Module):
    """The context of a block's last byte says how much each fact about the block counts."""

    @nn.compact
    def __call__(self, lexicon: Lexicon, blocks: Blocks, ids: Ids, segments: Ids) -> ByBlock:
        zeros, is_subword, best = nn.initializers.zeros, blocks.subwords >= 0, blocks.scores

        def of_subword(values: Float[Array, "vocab"]) -> ByBlock:
            return jnp.where(is_subword, values[blocks.subwords], 0)

        def restricted(scores: ByBlock) -> ByBlock:
            return jnp.where(
                blocks.is_possible, jnp.where(segments[..., None] != 0, scores, 0), _IMPOSSIBLE
            )

        # Two plain cuts come first: one that takes the text as it is, and one that expects typos.
        # Where the second is much the likelier, the text is noisy.
        frequencies, preferences = of_subword(lexicon.frequencies), of_subword(lexicon.preferences)
        literal = restricted(jnp.where(is_subword, preferences, 2 * ABSENT * SIZES))
        lenient = restricted(jnp.where(is_subword, frequencies, best))
        both, starts = _best_cut(jnp.concatenate([literal, lenient]))
        gains, chosen = (jnp.split(x, 2) for x in (both.clip(-16, 16) / 4, chosen_blocks(starts)))
        corrects = (chosen[1] & ~is_subword).any(-1)
        ends = [own.any(-1) for own in chosen]

        # Logarithms are centred on -10, and brought to about the size of the flags.
        facts = [
            is_subword.astype(jnp.float32),
            jnp.where(is_subword, frequencies + 10, 0) / 4,
            jnp.where(is_subword | (best == ABSENT), 0, best + 20) / 8,
            jnp.where(is_subword, preferences + 10, 0) / 4,
            *(own.astype(jnp.float32) for own in chosen),
        ]
        for scores in blocks.scores, blocks.rough_scores:
            is_found = scores > -24
            facts += [is_found.astype(jnp.float32), jnp.where(is_found, (scores + 12) / 4, 0)]
        facts.append(jnp.where(is_subword | (best == ABSENT), 0, blocks.edits.clip(max=4) / 2))

        init, axes = nn.initializers.normal(1), ("vocab", "width")
        x = weight(self, "bytes", init, (FIRST_SENTINEL, WIDTH), "embedding", axes)[ids]
        x += Linear(WIDTH, name="from_cuts")(jnp.stack([*gains, *ends, 3 * corrects], -1))
        x += NgramEmbedding(_NGRAM_ROWS, WIDTH, name="ngrams")(ids, segments)
        x += Linear(WIDTH, name="from_blocks")(jnp.concatenate(facts[:3], -1))
        x = Context((1, 2, 4), reach=5, name="context")(x, segments)

        gates = Linear(len(facts), zero_init=True, name="gates")(x)
        by_size = weight(
            self, "by_size", zeros, (len(facts), LONGEST_CHUNK), "embedding", ("facts", "sizes")
        )
        scores = Linear(LONGEST_CHUNK, zero_init=True, name="sizes")(x)
        scores += of_subword(
            weight(self, "by_subword", zeros, (lexicon.size,), "embedding", axes[:1])
        )
        for index, fact in enumerate(facts):
            scores += fact * (gates[..., index, None] + by_size[index])
        return restricted(scores + jnp.where(is_subword, preferences, best.clip(-24)) / 2)


def _forward(scores: ByBlock, combine: Any) -> tuple[Array, Array]:
    """For each byte, what it adds to the text's total; and the best block that ends there."""

    def step(earlier: Array, own: Array) -> tuple[Array, tuple[Array, Array]]:
        # Totals are kept relative to the latest, so they do not depend on the texts before.
        gain = combine(paths := earlier + own, axis=0)
        later = jnp.concatenate([jnp.zeros_like(earlier[:1]), earlier[:-1] - gain])
        return later, (gain, paths.argmax(0))

    by_byte = scores.transpose(1, 2, 0)
    return jax.lax.scan(step, jnp.zeros_like(by_byte[0]), by_byte)[1]


def log_partition(scores: ByBlock) -> Float[Array, ""]:
    """Over all ways to cut every row. Its gradient is each block's probability."""
    return _forward(scores, jax.nn.logsumexp)[0].sum()


def best_starts(scores: ByBlock) -> Bool[Array, "batch length"]:
    """Whether each byte starts a chunk, in the best way to cut its text."""
    return _best_cut(scores)[1]


def _best_cut(scores: ByBlock) -> tuple[Float[Array, "batch length"], Bool[Array, "batch length"]]:
    def step(bytes_left: Array, best_block: Array) -> tuple[Array, Array]:
        bytes_left = jnp.where(bytes_left == 0, best_block, bytes_left - 1)
        return bytes_left, bytes_left == 0

    gains, best_blocks = _forward(scores, jnp.max)
    _, starts = jax.lax.scan(step, jnp.zeros_like(best_blocks[0]), best_blocks, reverse=True)
    return gains.T, starts.T


def chosen_blocks(starts: Bool[Array, "batch length"]) -> Bool[Array, "batch length longest"]:
    """The blocks between those starts. Each position of padding must be one."""
    index = jnp.arange(starts.shape[1])
    place = index - jax.lax.cummax(jnp.where(starts, index, 0), axis=1)
    is_last = jnp.roll(starts, -1, axis=1)
    return is_last[..., None] & (place[..., None] == jnp.arange(LONGEST_CHUNK))


def block_weights(scores: ByBlock) -> ByBlock:
    """For each byte and size, the probability that a block of that size holds the byte."""
    ending_here, sizes = jax.grad(log_partition)(scores), jnp.arange(LONGEST_CHUNK)
    later = (jnp.roll(ending_here, -ahead, 1) * (sizes >= ahead) for ahead in range(LONGEST_CHUNK))
    return sum(later, jnp.zeros_like(scores))
