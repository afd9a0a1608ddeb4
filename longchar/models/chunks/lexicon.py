"""A parent's subwords as a hash table in the weights, to be found by exact or by near spellings.

Spellings are byte ids, written backwards and padded with zeros, so that the blocks that end at a
byte are the prefixes of one spelling. Saved weights depend on the hashes.

A near key is a sum over letters, so it ignores their order, and it also ignores case, spaces and
doubling. As in SymSpell, a subword is also filed without any one or two of its letters, and a
spelling is also looked up without any one of its own. What is found is then ranked by a signature
of its pairs of letters, which does show their order.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from longchar.hashing import scrambled
from longchar.models.weights import weight
from longchar.vocabulary import FIRST_BYTE

LONGEST_CHUNK = 20
NEAR_MATCHES = 20
SPACE = FIRST_BYTE + ord(" ")
# The score of nothing found, below that of any entry.
ABSENT = -40.0
# In nats, for a letter that only the subword has, and for one that only the spelling has.
MISSING_LETTER_COST, EXTRA_LETTER_COST = 1.0, 2.0
# For each bit in which two signatures differ.
_PAIR_COST = 1.1
_FIELDS = 4
_SUBWORD_BITS, _POINTS_PER_NAT = 20, 16
SUBWORD_MASK = (1 << _SUBWORD_BITS) - 1

_ENTRIES_PER_SUBWORD = 20
_EXACT_MATCHES = 4
_SHORTEST_WITH_TWO_MISSING = 4

Spellings = Int[Array, "*batch longest"]
Keys = UInt32[Array, "*batch"]


def lowered(ids: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    is_capital = (ids >= FIRST_BYTE + ord("A")) & (ids <= FIRST_BYTE + ord("Z"))
    return jnp.where(is_capital, ids + (ord("a") - ord("A")), ids)


def is_doubled(letters: Spellings) -> Array:
    """Whether each equals the one before it in the array."""
    return jnp.diff(letters, prepend=-1) == 0


def is_ascii_run(spellings: Spellings) -> Array:
    """Whether each prefix has an ASCII character and more, and so cannot be one character."""
    has_ascii = ((spellings != 0) & (spellings < FIRST_BYTE + 128)).cumsum(-1) > 0
    return has_ascii & ((spellings != 0).cumsum(-1) > 1)


def exact_terms(spellings: Spellings) -> UInt32[Array, "*batch longest"]:
    """Their sum is the spelling's exact key."""
    places = jnp.arange(1, LONGEST_CHUNK + 1) << 9
    return jnp.where(spellings != 0, scrambled(spellings + places), 0)


def near_terms(spellings: Spellings) -> UInt32[Array, "*batch longest"]:
    """Their sum is the spelling's near key."""
    letters = lowered(spellings)
    return jnp.where(is_doubled(letters) | (letters == SPACE), 0, scrambled(letters))


def signatures(spellings: Spellings) -> UInt32[Array, "*batch longest"]:
    """For each prefix, 24 bits, one of which is set for each pair of neighbouring letters."""
    letters = lowered(spellings)
    pairs = letters + (jnp.roll(letters, 1, -1).at[..., 0].set(0) << 9)
    bits = jnp.where(
        is_doubled(letters) | (letters == 0), 0, jnp.uint32(1) << scrambled(pairs) % 24
    )
    return jax.lax.associative_scan(jnp.bitwise_or, bits, axis=bits.ndim - 1)


def _tags(keys: Any, checks: Any) -> Any:
    """24 bits, which a float holds. A key alone has too few to rule out a false exact match."""
    return ((keys >> 8) ^ checks).astype(np.float32)


def exact_checks(spellings: Spellings, lengths: Int[Array, "*batch"]) -> Keys:
    """Unlike any term of a key, or the two would cancel in the tag of a single byte."""
    return scrambled(spellings[..., 0] + (lengths << 16)) >> 8


class Matches(NamedTuple):
    """A score is the subword's log frequency, less the cost of how it differs."""

    subwords: Int[Array, "*batch matches"]
    scores: Float[Array, "*batch matches"]

    def packed(self, costs: Any) -> Int[Array, "*batch matches"]:
        """Each score, less `costs`, above its subword in one integer, so a maximum finds both."""
        points = (_POINTS_PER_NAT * (self.scores - costs - ABSENT)).astype(jnp.int32)
        return jnp.where(points > 0, points << _SUBWORD_BITS | self.subwords, -1)


def unpacked_scores(packed: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    return (packed >> _SUBWORD_BITS).clip(0) / _POINTS_PER_NAT + ABSENT


class Lexicon(nn.Module):
    """Its weights are whole numbers and counts, which `lexicon_weights` makes and nothing trains.

    Attributes:
      spellings: of each subword; empty if it has none.
      frequencies: each subword's log frequency.
      preferences: how the parent's tokenizer ranks each subword, in nats.
      unknown: the subword that stands for what the parent cannot spell.
    """

    size: int

    def setup(self) -> None:
        def constant(name: str, *shape: int) -> Array:
            axes = ("vocab", "field")[: len(shape)]
            return weight(self, name, nn.initializers.zeros, shape, "constant", axes)

        rows, entries = _table_sizes(self.size)
        self.directory, self.entries = (
            constant("directory", rows),
            constant("entries", entries, _FIELDS),
        )
        self.spellings = constant("spellings", self.size, LONGEST_CHUNK)
        self.frequencies = constant("frequencies", self.size)
        self.preferences = constant("preferences", self.size)
        self.unknown = constant("unknown", 1)

    def exact(self, keys: Keys, checks: Keys) -> Int[Array, "*batch"]:
        """The subword that is spelt so, or -1."""
        is_own, subwords, _, _ = self._find(keys, checks, _EXACT_MATCHES)
        return functools.reduce(jnp.maximum, jnp.unstack(jnp.where(is_own, subwords, -1), axis=-1))

    def near(self, keys: Keys, signatures: Keys, count: int) -> Matches:
        is_own, subwords, scores, theirs = self._find(keys, jnp.uint32(0), count)
        differences = jax.lax.population_count(theirs.astype(jnp.uint32) ^ signatures[..., None])
        return Matches(subwords, jnp.where(is_own, scores - _PAIR_COST * differences, ABSENT))

    def _find(self, keys: Keys, checks: Keys, count: int) -> tuple[Array, ...]:
        """The first entries of each key's row: whether each has that key, and its other fields."""
        first = self.directory[keys & (len(self.directory) - 1)].astype(jnp.uint32)
        flat = self.entries.ravel()
        window = jax.vmap(lambda at: jax.lax.dynamic_slice(flat, [_FIELDS * at], [_FIELDS * count]))
        found = window(first.ravel()).reshape(*keys.shape, count, _FIELDS)
        tags, subwords, *others = jnp.unstack(found, axis=-1)
        return tags == _tags(keys, checks)[..., None], subwords.astype(jnp.int32), *others


def _table_sizes(subwords: int) -> tuple[int, int]:
    entries = _ENTRIES_PER_SUBWORD * subwords
    return 1 << entries.bit_length(), entries


def lexicon_weights(
    subwords: Sequence[Int[np.ndarray, "length"]],
    frequencies: Float[np.ndarray, "vocab"],
    preferences: Float[np.ndarray, "vocab"],
    unknown: int,
) -> dict[str, np.ndarray]:
    """From each subword's byte ids. One that is longer than a chunk can be is left out."""
    spellings = np.zeros((len(subwords), LONGEST_CHUNK), np.int32)
    for row, ids in zip(spellings, subwords, strict=True):
        if len(ids) <= LONGEST_CHUNK:
            row[: len(ids)] = ids[::-1]
    rows, room = _table_sizes(len(subwords))
    lengths, on_device = np.count_nonzero(spellings, axis=1), jnp.asarray(spellings)
    spelt = np.flatnonzero(lengths)
    exact_keys = np.asarray(exact_terms(on_device).sum(1))[spelt]
    checks = np.asarray(exact_checks(on_device, jnp.asarray(lengths)))[spelt]
    near_keys, owners, scores, ranks = _near_entries(
        np.asarray(near_terms(on_device))[spelt],
        frequencies[spelt],
        room - len(spelt) - NEAR_MATCHES,
    )
    keys = np.concatenate([exact_keys, near_keys])
    pairs = np.asarray(signatures(on_device))[spelt, -1]
    exact = _tags(exact_keys, checks), spelt, frequencies[spelt], pairs
    near = _tags(near_keys, 0), spelt[owners], scores, pairs[owners]
    entries = np.concatenate([np.stack(exact, axis=1), np.stack(near, axis=1)])
    # Keys that share a row take turns, behind the exact ones, so a short window has their best.
    order = np.lexsort((np.concatenate([np.full(len(spelt), -1), ranks]), keys % rows))
    return {
        "directory": np.searchsorted(keys[order] % rows, np.arange(rows)),
        "entries": np.pad(entries[order], ((0, room - len(keys)), (0, 0)), constant_values=-1),
        "spellings": spellings,
        "frequencies": frequencies,
        "preferences": preferences,
        "unknown": np.array([unknown]),
    }


def _near_entries(
    terms: UInt32[np.ndarray, "subwords longest"], frequencies: np.ndarray, room: int
) -> tuple[np.ndarray, ...]:
    """The best entries' keys, subwords and scores, and each one's rank among those of its key."""
    whole, letters = terms.sum(1, np.uint32), np.count_nonzero(terms, axis=1)
    parts = []
    for count in range(3):
        for missing in map(list, itertools.combinations(range(LONGEST_CHUNK), count)):
            least = _SHORTEST_WITH_TWO_MISSING if count == 2 else 0
            own = np.flatnonzero(terms[:, missing].all(1) & (letters >= least))
            keys = whole[own] - terms[own][:, missing].sum(1, np.uint32)
            parts.append((keys, own, frequencies[own] - MISSING_LETTER_COST * count))
    keys, owners, scores = map(np.concatenate, zip(*parts, strict=True))
    _, distinct = np.unique(keys.astype(np.int64) * len(terms) + owners, return_index=True)
    order = distinct[np.lexsort((-scores[distinct], keys[distinct]))]
    keys, owners, scores = keys[order], owners[order], scores[order]
    ranks = np.arange(len(keys)) - np.searchsorted(keys, keys)
    kept = np.flatnonzero(ranks < NEAR_MATCHES)
    kept = kept[np.argsort(-scores[kept], kind="stable")[:room]]
    return keys[kept], owners[kept], scores[kept], ranks[kept]
