"""The cheapest edits that turn a subword into a chunk, counted by kind."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.keyboard import NEIGHBOURS
from longchar.models.chunks.lexicon import SPACE, lowered
from longchar.vocabulary import FIRST_BYTE, FIRST_SENTINEL

Row = list[Int[Array, "pairs"]]

_COSTS = {"case": 1, "space": 1, "repeat": 2, "swap": 3, "drop": 3, "keyboard": 3}
_COSTS |= {"replace": 5, "insert": 5}
KINDS = tuple(_COSTS)
# One integer holds a path's cost and, below it, its count of each kind. The least is the cheapest.
_COUNT_BITS = 3
_COST_SHIFT = _COUNT_BITS * len(_COSTS)
_EDIT = {
    kind: (cost << _COST_SHIFT) + (1 << _COUNT_BITS * index)
    for index, (kind, cost) in enumerate(_COSTS.items())
}
_UNREACHED = 1 << 29
# How far the two spellings may run ahead of each other.
_BAND = 3


def _key_bits(keys_of: Mapping[str, Sequence[str]]) -> Int[np.ndarray, "ids"]:
    bits = np.zeros(FIRST_SENTINEL, np.int32)
    for letter, keys in keys_of.items():
        bits[FIRST_BYTE + ord(letter)] = sum(1 << ord(key) - ord("a") for key in keys)
    return bits


_OWN_KEY, _NEAR_KEYS = _key_bits({key: key for key in NEIGHBOURS}), _key_bits(NEIGHBOURS)


def edit_counts(
    chunks: Int[Array, "longest pairs"], subwords: Int[Array, "longest pairs"]
) -> Float[Array, "pairs kinds"]:
    """Damerau's distance, in a band. A count stops at 7, and all are 7 outside the band."""
    width, longest = 2 * _BAND + 1, len(chunks)
    chunks = jnp.pad(chunks, ((1, 1), (0, 0)))
    subwords = jnp.pad(subwords, ((_BAND + 1, _BAND + 1), (0, 0)))
    letters = lowered(subwords)
    keys = jnp.take(_OWN_KEY, letters, mode="clip")
    near_keys = jnp.take(_NEAR_KEYS, lowered(chunks), mode="clip")
    unreached = jnp.full(chunks.shape[1], _UNREACHED)
    # Padding costs nothing, so every path can end at the same corner.
    drops = jnp.where(subwords == 0, 0, jnp.where(subwords == SPACE, _EDIT["space"], _EDIT["drop"]))

    def with_drops(row: Row, at: Array | int) -> Row:
        done = row[:1]
        for diagonal in range(1, width):
            done.append(jnp.minimum(row[diagonal], done[-1] + drops[at + diagonal]))
        return done

    # A row is a list with an array for each diagonal, since XLA on a CPU is slow to shift one. Its
    # drops are added a step later, or XLA would compute each cell again for all that follow it.
    def step(at: Array, rows: tuple[Row, Row]) -> tuple[Row, Row]:
        """Row `at` has read that many bytes of the chunk, and about as many of the subword."""
        earlier, last = rows[0], with_drops(rows[1], at - 1)
        before, own, after = (chunks[at + offset] for offset in (-1, 0, 1))
        letter, row = lowered(own), []
        is_repeat = (letter == lowered(before)) | (letter == lowered(after))
        extra = jnp.where(own == 0, 0, jnp.where(is_repeat, _EDIT["repeat"], _EDIT["insert"]))
        for diagonal, above in enumerate([*last[1:], unreached]):
            theirs = subwords[place := at + diagonal]
            aligned = jnp.where(keys[place] & near_keys[at], _EDIT["keyboard"], _EDIT["replace"])
            aligned = jnp.where(letters[place] == letter, _EDIT["case"], aligned)
            aligned = jnp.where((theirs == 0) | (own == 0), _UNREACHED, aligned)
            best = last[diagonal] + jnp.where(theirs == own, 0, aligned)
            is_swap = (letters[place - 1] == letter) & (letters[place] == lowered(before))
            swapped = jnp.where(is_swap, earlier[diagonal] + _EDIT["swap"], _UNREACHED)
            best = jnp.minimum(jnp.minimum(best, above + extra), swapped)
            row.append(jnp.minimum(best, _UNREACHED))
        return last, row

    first = [*[unreached] * _BAND, jnp.zeros_like(unreached), *[unreached] * _BAND]
    _, last = jax.lax.fori_loop(1, longest + 1, step, ([unreached] * width, first))
    path, most = with_drops(last, longest)[_BAND][:, None], (1 << _COUNT_BITS) - 1
    counts = (path >> _COUNT_BITS * jnp.arange(len(_COSTS))) & most
    return jnp.where(path < _UNREACHED, counts, most).astype(jnp.float32)
