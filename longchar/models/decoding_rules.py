"""What a decoder may not write next. Each rule equals the one of transformers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Rules(NamedTuple):
    """Lengths count new ids.

    Attributes:
      first_id: the id that every output starts with, or -1.
      last_at: the length at which an output is given its EOS, or 0.
    """

    start_id: int
    eos: int
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    first_id: int = -1
    last_at: int = 0

    def applied(
        self,
        scores: Float[Array, "rows vocab"],
        ids: Int[Array, "rows length"],
        position: Array,
        prompted: Int[Array, "rows 1"] | int = 0,
    ) -> Float[Array, "rows vocab"]:
        """`ids[:, position]` is the latest id. The first `prompted` after the start were given."""
        vocabulary, written = jnp.arange(scores.shape[1]), position - prompted
        if self.no_repeat_ngram_size:
            ids = ids.at[:, 0].set(self.start_id)
            repeats = _repeating(ids, position, self.no_repeat_ngram_size, len(vocabulary))
            scores = jnp.where(repeats, -jnp.inf, scores)
        if self.min_length:
            is_early = (written < self.min_length) & (vocabulary == self.eos)
            scores = jnp.where(is_early, -jnp.inf, scores)
        for forced, at in (self.first_id, 0), (self.eos, self.last_at - 1):
            if min(forced, at) >= 0:
                only = jnp.where(vocabulary == forced, 0.0, -jnp.inf)
                scores = jnp.where(written == at, only, scores)
        return scores


def _repeating(
    ids: Int[Array, "rows length"], position: Array, size: int, vocab_size: int
) -> Bool[Array, "rows vocab"]:
    """The ids that would complete an n-gram that the row already has."""
    index = jnp.arange(ids.shape[1])
    ends_alike = jnp.broadcast_to((size - 1 <= index) & (index <= position), ids.shape)
    for back in range(1, min(size, ids.shape[1])):
        ends_alike &= jnp.roll(ids, back, axis=1) == ids[:, position + 1 - back, None]
    none = jnp.zeros(vocab_size, bool)
    return jax.vmap(lambda row, is_banned: none.at[row].max(is_banned))(ids, ends_alike)
