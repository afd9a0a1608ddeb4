"""Fewer latents than subwords: one of the commonest subwords shares the next chunk's latent."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from longchar.models.chunks.blocks import Ids, exact_subwords
from longchar.models.chunks.borders import chosen_blocks
from longchar.models.chunks.context import Linear, normalized
from longchar.models.chunks.lexicon import LONGEST_CHUNK, Lexicon
from longchar.models.positions import places_in_segment
from longchar.platforms import relu
from longchar.vocabulary import FIRST_BYTE

Flags = Bool[Array, "batch length"]

_HIDDEN = 512


def second_starts(lexicon: Lexicon, share: float, ids: Ids, segments: Ids, starts: Flags) -> Flags:
    """The starts of chunks that share the latent of the chunk before them.

    A subword is common if it is among those that make up `share` of running text. A run of common
    ones pairs off from its end.
    """
    falling = -jnp.sort(-lexicon.frequencies)
    least = falling[jnp.count_nonzero(jnp.exp(falling).cumsum() < share)]
    subwords, is_chosen = (
        exact_subwords(lexicon, ids, segments),
        chosen_blocks(starts | (segments == 0)),
    )
    is_common = (is_chosen & (subwords >= 0) & (lexicon.frequencies[subwords] > least)).any(-1)
    # A task's prompt stands first, and is made of short pieces that a model must see as they are.
    may_merge = is_common & (places_in_segment(segments) >= LONGEST_CHUNK) & (ids >= FIRST_BYTE)
    may_merge &= jnp.roll(segments, -1, axis=1) == segments
    chunk, is_last = starts.cumsum(1), is_chosen.any(-1)
    run_ends = jnp.where(is_last & ~may_merge, chunk, starts.shape[1])
    merges = may_merge & ((jax.lax.cummin(run_ends, axis=1, reverse=True) - chunk) % 2 == 1)
    return jnp.roll(merges, 1, axis=1)


class Merger(nn.Module):
    """A pair's latent starts out as its second chunk's vector, and learns to tell of the first."""

    @nn.compact
    def __call__(
        self, first: Float[Array, "*batch width"], second: Float[Array, "*batch width"]
    ) -> Float[Array, "*batch width"]:
        both = jnp.concatenate([normalized(first), normalized(second)], -1)
        hidden = relu(Linear(_HIDDEN, name="up")(both))
        change = Linear(second.shape[-1], zero_init=True, name="down")(hidden)
        # Parents' embeddings differ in size by a factor of hundreds.
        return second + change * jnp.sqrt(jnp.square(second).mean(-1, keepdims=True) + 1e-8)
