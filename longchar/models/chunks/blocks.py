"""What the lexicon knows of each block of bytes.

Blocks are indexed by their last byte, and by their size less one.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from longchar.models.chunks.edits import KINDS, edit_counts
from longchar.models.chunks.lexicon import (
    ABSENT,
    EXTRA_LETTER_COST,
    LONGEST_CHUNK,
    SUBWORD_MASK,
    Lexicon,
    exact_checks,
    exact_terms,
    is_ascii_run,
    lowered,
    near_terms,
    signatures,
    unpacked_scores,
)
from longchar.models.gbst import shifted
from longchar.vocabulary import FIRST_BYTE

Ids = Int[Array, "batch length"]
ByBlock = Float[Array, "batch length longest"]

SIZES = np.arange(1, LONGEST_CHUNK + 1)
_NEAR_MATCHES = 3
# Longer blocks have few rivals, so they are looked up only once, and their edits are not counted.
_SHORT = 11
# About what each edit costs in nats, in noisy text.
_EDIT_COSTS = dict.fromkeys(KINDS, 3.5) | {
    "space": 2.0,
    "keyboard": 5.0,
    "replace": 8.5,
    "insert": 8.5,
}


class Blocks(NamedTuple):
    """A score is the log frequency of a subword that is spelt nearly so, less the cost of typos.

    Attributes:
      subwords: the one that is spelt exactly so, or -1.
      rough_scores: by the lexicon's ranking.
      scores: by the counted edits.
      edits: how many those are.
    """

    is_possible: Bool[Array, "batch length longest"]
    is_ascii_run: Bool[Array, "batch length longest"]
    subwords: Int[Array, "batch length longest"]
    rough_scores: ByBlock
    scores: ByBlock
    edits: ByBlock

    @property
    def is_correction(self) -> Bool[Array, "batch length longest"]:
        """Whether it could be read only as a typo."""
        return (self.subwords < 0) & self.is_ascii_run


def _spellings(ids: Ids, segments: Ids) -> Int[Array, "batch length longest"]:
    return jax.vmap(shifted, (None, None, 0), 2)(ids, segments, jnp.asarray(1 - SIZES))


def _is_possible(spellings: Array) -> Array:
    """A special id, or one of padding, is a block of its own."""
    return (jnp.cumsum(spellings < FIRST_BYTE, -1) == 0) | (SIZES == 1)


def exact_subwords(lexicon: Lexicon, ids: Ids, segments: Ids) -> Int[Array, "batch length longest"]:
    spellings = _spellings(ids, segments)
    checks = exact_checks(spellings[..., None, :], jnp.asarray(SIZES))
    subwords = lexicon.exact(exact_terms(spellings).cumsum(-1), checks)
    return jnp.where(_is_possible(spellings), subwords, -1)


def find_blocks(lexicon: Lexicon, ids: Ids, segments: Ids) -> Blocks:
    spellings = _spellings(ids, segments)
    near, other = _near_matches(lexicon, spellings)
    scores, edits = _by_edits(lexicon, spellings, jnp.stack([near[..., :_SHORT], other]))
    rough = unpacked_scores(near.at[..., :_SHORT].max(other))
    may_differ = _is_possible(spellings) & _is_correctable(spellings)
    return Blocks(
        _is_possible(spellings),
        is_ascii_run(spellings),
        exact_subwords(lexicon, ids, segments),
        jnp.where(may_differ, rough, ABSENT),
        jnp.where(may_differ, rough.at[..., :_SHORT].set(scores), ABSENT),
        jnp.pad(edits, ((0, 0), (0, 0), (0, LONGEST_CHUNK - _SHORT))),
    )


def _near_matches(lexicon: Lexicon, spellings: Array) -> tuple[Array, Array]:
    """Each block's best match, packed; and each short one's best other, less one of its letters."""

    def best_near(keys: Array, pairs: Array, cost: float = 0.0) -> Array:
        found = lexicon.near(keys, pairs, _NEAR_MATCHES).packed(cost)
        return functools.reduce(jnp.maximum, jnp.unstack(found, axis=-1))

    terms, pairs = near_terms(spellings), signatures(spellings)
    keys = terms.cumsum(-1)
    near = best_near(keys, pairs)
    block, left_out = np.tril_indices(_SHORT)
    found = best_near(keys[..., block] - terms[..., left_out], pairs[..., block], EXTRA_LETTER_COST)
    is_new = (terms[..., left_out] != 0) & (found & SUBWORD_MASK != near[..., block] & SUBWORD_MASK)
    by_block = jnp.split(jnp.where(is_new, found, -1), np.flatnonzero(left_out == 0)[1:], axis=-1)
    return near, jnp.stack([own.max(-1) for own in by_block], -1)


def _by_edits(
    lexicon: Lexicon, spellings: Array, found: Int[Array, "2 batch length short"]
) -> tuple[Array, Array]:
    """The score of the better of two packed matches for each short block, and its edits."""
    longest = _SHORT + 2
    own, theirs = (
        spellings[..., :longest].reshape(-1, longest).T,
        lexicon.spellings.astype(jnp.int32),
    )

    def one_size(size_and_found: tuple[Array, Array]) -> tuple[Array, Array]:
        size, found = size_and_found
        blocks = jnp.tile(jnp.where(jnp.arange(longest)[:, None] < size, own, 0), 2)
        subwords = (found & SUBWORD_MASK).ravel()
        counts = edit_counts(blocks, theirs[subwords, :longest].T)
        scores = lexicon.frequencies[subwords] - counts @ np.array([*_EDIT_COSTS.values()])
        first, second = jnp.where(found >= 0, scores.clip(ABSENT).reshape(2, -1), ABSENT)
        edits, second_edits = counts.sum(-1).reshape(2, -1)
        return jnp.maximum(first, second), jnp.where(first >= second, edits, second_edits)

    by_size = jax.lax.map(
        one_size, (SIZES[:_SHORT], jnp.moveaxis(found, -1, 0).reshape(_SHORT, 2, -1))
    )
    scores, edits = (x.T.reshape(found.shape[1:]) for x in by_size)
    return scores, edits


def _is_correctable(spellings: Array) -> Array:
    """For each block. Numbers, and letters beside symbols as in code, are taken as they stand."""
    codes = lowered(spellings) - FIRST_BYTE
    is_letter = ((codes >= ord("a")) & (codes <= ord("z"))) | (codes >= 128)
    is_digit, is_symbol = (codes >= ord("0")) & (codes <= ord("9")), ~is_letter & (codes > ord(" "))
    letters, digits, symbols = (flags.cumsum(-1) > 0 for flags in (is_letter, is_digit, is_symbol))
    return ~digits & ~(letters & symbols)
