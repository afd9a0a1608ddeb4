"""Which of the parent's subwords a chunk stands for: by its spelling, and then by its context."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longchar.models.chunks.context import Context, Linear, Segments
from longchar.models.chunks.edits import edit_counts
from longchar.models.chunks.lexicon import (
    EXTRA_LETTER_COST,
    LONGEST_CHUNK,
    NEAR_MATCHES,
    SUBWORD_MASK,
    Lexicon,
    exact_checks,
    exact_terms,
    is_ascii_run,
    near_terms,
    signatures,
)
from longchar.models.gbst import shifted
from longchar.models.weights import weight
from longchar.platforms import relu
from longchar.vocabulary import FIRST_SENTINEL

Spellings = Int[Array, "batch chunks longest"]
Subwords = Int[Array, "batch chunks candidates"]

WIDTH = 128
_CANDIDATES = 28
_FINALISTS = 6
# How many of a chunk's letters are left out in turn.
_LEFT_OUT = 14
_HIDDEN = 32
_RULED_OUT = -1e4
# A name often comes twice, and seldom with the same typo.
_REPEATS_REACH = 48


class Ranking(NamedTuple):
    """-1 is no subword."""

    subwords: Subwords
    log_probabilities: Float[Array, "batch chunks candidates"]

    def best(self) -> tuple[Int[Array, "batch chunks"], Float[Array, "batch chunks"]]:
        """The likeliest subword, and its probability."""
        at = self.log_probabilities.argmax(-1, keepdims=True)
        subwords = jnp.take_along_axis(self.subwords, at, -1)[..., 0]
        return subwords, jnp.exp(self.log_probabilities.max(-1))

    def mixture(
        self, embeddings: Float[Array, "batch chunks candidates width"]
    ) -> Float[Array, "batch chunks width"]:
        return _mixed(jnp.exp(self.log_probabilities), embeddings)


class Reading(NamedTuple):
    """`vectors` mix the embeddings of the subwords `by_context`."""

    by_spelling: Ranking
    by_context: Ranking
    vectors: Float[Array, "batch chunks width"]


def find_candidates(lexicon: Lexicon, spellings: Spellings) -> Subwords:
    """First the subword that is spelt so, or else the unknown one; then the likeliest near ones."""
    checks = exact_checks(spellings, jnp.count_nonzero(spellings, -1))
    exact = lexicon.exact(exact_terms(spellings).sum(-1), checks)
    terms = near_terms(spellings)
    left_out = jnp.pad(terms[..., :_LEFT_OUT], ((0, 0), (0, 0), (1, 0)))
    near = lexicon.near(
        terms.sum(-1, keepdims=True) - left_out, signatures(spellings)[..., -1:], NEAR_MATCHES
    )
    packed = near.packed(jnp.where(left_out != 0, EXTRA_LETTER_COST, 0)[..., None])

    def take_best(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        packed, taken = state
        packed = jnp.where(packed & SUBWORD_MASK == taken, -1, packed)
        best = packed.max(0)
        taken = jnp.where(best < 0, -1, best & SUBWORD_MASK)
        return (packed, taken), taken

    state = packed.reshape(exact.size, -1).T, exact.ravel()
    _, others = jax.lax.scan(take_best, state, length=_CANDIDATES - 1)
    others = others.T.reshape(*exact.shape, -1)
    may_be_unknown = ~is_ascii_run(spellings)[..., -1] | (others[..., 0] < 0)
    unknown = jnp.where(may_be_unknown, lexicon.unknown.astype(jnp.int32), -1)
    return jnp.concatenate([jnp.where(exact < 0, unknown, exact)[..., None], others], -1)


def _facts(lexicon: Lexicon, spellings: Spellings, subwords: Subwords) -> Array:
    """Of each candidate: its edits, its frequency, and whether it is exact or the unknown one."""
    own, known = spellings.reshape(-1, LONGEST_CHUNK).T, lexicon.spellings.astype(jnp.int32)
    # One candidate of each chunk at a time, which keeps the work in a CPU's cache.
    by_rank = subwords.reshape(-1, _CANDIDATES).T
    counts = jax.lax.map(lambda theirs: edit_counts(own, known[theirs].T), by_rank)
    counts = counts.swapaxes(0, 1).reshape(*subwords.shape, -1)
    is_unknown = subwords == lexicon.unknown
    others = [
        (lexicon.frequencies[subwords] + 10) / 4,
        jnp.count_nonzero(known, -1)[subwords] / 8,
        counts.sum(-1) == 0,
        is_unknown,
    ]
    counts = jnp.where(is_unknown[..., None], 0, counts.clip(max=3))
    return jnp.concatenate([counts, jnp.stack(others, -1)], -1)


def _repeats(ranking: Ranking, segments: Segments) -> Float[Array, "batch chunks candidates"]:
    """How sure the surest chunk nearby is that it is the same subword."""
    likeliest, certainty = ranking.best()
    subwords = jnp.moveaxis(ranking.subwords, -1, 0)

    def include(surest: Array, offset: Array) -> tuple[Array, None]:
        is_same = (subwords == shifted(likeliest, segments, offset)) & (offset != 0)
        return jnp.maximum(surest, is_same * shifted(certainty, segments, offset)), None

    offsets = jnp.arange(-_REPEATS_REACH, _REPEATS_REACH + 1)
    return jnp.moveaxis(jax.lax.scan(include, jnp.zeros(subwords.shape), offsets)[0], 0, -1)


class Matcher(nn.Module):
    @nn.compact
    def __call__(
        self,
        lexicon: Lexicon,
        spellings: Spellings,
        segments: Segments,
        is_verbatim: Bool[Array, "batch chunks"],
        embed: Callable[[Subwords], Float[Array, "batch chunks candidates width"]],
    ) -> Reading:
        subwords = find_candidates(lexicon, spellings)
        # What is read as it stands has its first candidate alone.
        has_one = is_verbatim & (subwords[..., 0] >= 0)
        subwords = jnp.where(has_one[..., None] & (jnp.arange(_CANDIDATES) > 0), -1, subwords)
        facts = _facts(lexicon, spellings, subwords)
        init, axes = nn.initializers.normal(0.3), ("vocab", "width")
        by_byte = weight(self, "bytes", init, (FIRST_SENTINEL, _HIDDEN), "embedding", axes)
        by_size = weight(self, "sizes", init, (LONGEST_CHUNK + 1, _HIDDEN), "embedding", axes)
        chunk = by_byte[spellings[..., 0]] + by_size[jnp.count_nonzero(spellings, -1)]
        scores = self._scores("spelling", facts, chunk)
        by_spelling = _ranking(subwords, scores)

        # Only the best go on, since each needs its whole embedding. The exact one always does.
        order, is_exact = by_spelling.log_probabilities, facts[..., -2] > 0
        _, best = jax.lax.top_k(jnp.where(is_exact, jnp.maximum(order, -1), order), _FINALISTS)
        subwords, scores = (jnp.take_along_axis(x, best, -1) for x in (subwords, scores))
        facts = jnp.take_along_axis(facts, best[..., None], 2)
        first_guess, embeddings = _ranking(subwords, scores), embed(subwords)
        first_guess = jax.lax.stop_gradient(first_guess)
        weights = jnp.exp(first_guess.log_probabilities)
        # The embeddings learn from what they stand for, and not from how they are chosen.
        keys = jax.lax.stop_gradient(embeddings)
        scales = jax.lax.rsqrt(jnp.einsum("...w,...w->...", keys, keys) + 1e-8)
        facts = jnp.concatenate([facts, _repeats(first_guess, segments)[..., None]], -1)
        x = Linear(WIDTH, name="from_embeddings")(
            _mixed(weights * scales, keys) * keys.shape[-1] ** 0.5
        )
        evidence = [chunk, _mixed(weights, facts), facts[:, :, 0], weights]
        x += Linear(WIDTH, name="from_facts")(jnp.concatenate(evidence, -1))
        x = Context((1, 2, 1), reach=4, name="context")(x, segments)

        query = Linear(keys.shape[-1], zero_init=True, name="query")(x)
        scores += jnp.einsum("bcw,bckw->bck", query, keys) * scales
        scores += self._scores("context", facts, Linear(_HIDDEN, name="to_facts")(x))
        by_context = _ranking(subwords, scores)
        return Reading(by_spelling, by_context, by_context.mixture(embeddings))

    def _scores(self, name: str, facts: Array, chunk: Float[Array, "batch chunks hidden"]) -> Array:
        hidden = relu(Linear(_HIDDEN, name=f"{name}_facts")(facts) + chunk[:, :, None])
        init, shape = nn.initializers.normal(0.3), (_HIDDEN,)
        return hidden @ weight(self, f"{name}_output", init, shape, "embedding", ("width",))


def _mixed(weights: Array, vectors: Array) -> Float[Array, "batch chunks width"]:
    return jnp.einsum("bck,bckw->bcw", weights, vectors)


def _ranking(subwords: Subwords, scores: Array) -> Ranking:
    return Ranking(subwords, jax.nn.log_softmax(jnp.where(subwords >= 0, scores, _RULED_OUT)))
