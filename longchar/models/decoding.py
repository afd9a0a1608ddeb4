"""Decoding loops. They take a step function and know no model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from longchar.platforms import argmax

# (state, previous ids, position) -> (logits, state). In memory, the state's leaves go row by row.
Step = Callable[[Any, Int[Array, "rows"], Array], tuple[Float[Array, "rows vocab"], Any]]
Choose = Callable[[Float[Array, "batch vocab"], Array], Int[Array, "batch"]]
# (scores, ids so far, position) -> scores, with -inf for what must not come next.
Restrict = Callable[[Float[Array, "rows vocab"], Int[Array, "rows length"], Array], Array]

# The step function for only these rows.
Narrow = Callable[[Int[Array, "kept"]], Step]

_NEVER = -1e9
# One row in this many is kept for a narrower loop. Each loop is another compilation.
_NARROWING = 4


def _unrestricted(scores: Array, ids: Array, position: Array) -> Array:
    return scores


def greedy(logits: Float[Array, "batch vocab"], position: Array) -> Int[Array, "batch"]:
    return argmax(logits)


def sampler(keys: Array, temperature: float, top_k: int, top_p: float = 1.0) -> Choose:
    """With a key for each row, a text's sample does not depend on the rest of its batch."""

    def choose(logits: Float[Array, "batch vocab"], position: Array) -> Int[Array, "batch"]:
        row_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, position)
        return jax.vmap(jax.random.categorical)(
            row_keys, likeliest(logits / temperature, top_k, top_p)
        )

    return choose


def likeliest(
    logits: Float[Array, "batch vocab"], top_k: int, top_p: float
) -> Float[Array, "batch vocab"]:
    """Keeps the `top_k` ids, and of those the fewest whose probability reaches `top_p`."""
    if 0 < top_k < logits.shape[1]:
        logits = jnp.where(logits < jax.lax.top_k(logits, top_k)[0][:, -1:], -jnp.inf, logits)
    if top_p < 1:
        rising = jnp.sort(logits)
        dropped = (jax.nn.softmax(rising).cumsum(-1) <= 1 - top_p).sum(-1, keepdims=True)
        least = jnp.take_along_axis(rising, dropped, -1, mode="clip")
        logits = jnp.where(logits < least, -jnp.inf, logits)
    return logits


def prompted(prompts: Int[Array, "batch length"], choose: Choose) -> Choose:
    """Follows each row's prompt up to its padding, and then chooses."""

    def follow(logits: Float[Array, "batch vocab"], position: Array) -> Int[Array, "batch"]:
        given = jnp.take(prompts, position, axis=1, mode="fill", fill_value=0)
        return jnp.where(given != 0, given, choose(logits, position))

    return follow


def decode(
    step: Step,
    state: Any,
    active: Bool[Array, "batch"],
    length: int,
    eos: int,
    choose: Choose,
    restrict: Restrict = _unrestricted,
    narrow: Narrow | None = None,
) -> Int[Array, "batch length"]:
    """One sequence per active row, padded with zeros after EOS. Stops when all have ended.

    With `narrow`, the last rows to end go on without the others.
    """
    batch = len(active)

    def extend(step: Step, loop: tuple[Array, Array, Array, Any]) -> Any:
        position, active, ids, state = loop
        logits, state = step(state, ids[:, position], position)
        chosen = jnp.where(active, choose(restrict(logits, ids, position), position), 0)
        return position + 1, active & (chosen != eos), ids.at[:, position + 1].set(chosen), state

    loop = jnp.array(0), active, jnp.zeros((batch, length + 1), jnp.int32), state
    if narrow and (few := batch // _NARROWING):
        position, active, ids, state = _until_ended(partial(extend, step), loop, length, few)
        [kept] = jnp.nonzero(active, size=few)
        step = _at_full_width(narrow(kept), kept, place=(jnp.cumsum(active) - 1).clip(0))
        loop = position, active, ids, take_rows(state, kept, batch)
    _, _, ids, _ = _until_ended(partial(extend, step), loop, length)
    return ids[:, 1:]


def _at_full_width(step: Step, kept: Int[Array, "kept"], place: Int[Array, "batch"]) -> Step:
    """Rules and samplers know a row by its number. One that has ended gets another's logits."""

    def widened(state: Any, previous: Int[Array, "batch"], position: Array) -> tuple[Array, Any]:
        logits, state = step(state, previous[kept], position)
        return logits[place], state

    return widened


def take_rows(state: Any, rows: Int[Array, "kept"], count: int) -> Any:
    """Of a state with `count` rows. A leaf's first axis may hold several entries for each."""
    return jax.tree.map(lambda x: x.reshape(count, -1)[rows].reshape(-1, *x.shape[1:]), state)


def _until_ended(extend: Callable[[Any], Any], start: Any, length: int, left: int = 0) -> Any:
    """A loop's state leads with its position, and with which rows are still active."""

    def goes_on(loop: Any) -> Array:
        position, active, *_ = loop
        return (position < length) & (active.sum() > left)

    return jax.lax.while_loop(goes_on, extend, start)


class _Beams(NamedTuple):
    ids: Int[Array, "batch beams length"]
    scores: Float[Array, "batch beams"]

    def best(self, count: int) -> tuple["_Beams", Int[Array, "batch count"]]:
        scores, kept = jax.lax.top_k(self.scores, count)
        return _Beams(jnp.take_along_axis(self.ids, kept[..., None], 1), scores), kept


def beam_search(
    step: Step,
    state: Any,
    active: Bool[Array, "batch"],
    length: int,
    eos: int,
    beams: int,
    restrict: Restrict = _unrestricted,
    length_penalty: float = 1.0,
    early_stopping: bool | str = False,
) -> Int[Array, "batch length"]:
    """The sequence with the best log-probability over its length to the power `length_penalty`.

    `state` has `beams` rows per text. It stops and breaks ties as transformers does, so that
    published scores reproduce.
    """
    batch = len(active)

    def penalized(scores: Array, size: Array | int) -> Array:
        return scores / jnp.asarray(size, jnp.float32) ** length_penalty

    def extend(loop: tuple[Array, Array, _Beams, _Beams, Any]) -> Any:
        position, active, open_beams, ended, state = loop
        logits, state = step(state, open_beams.ids[:, :, position].ravel(), position)
        allowed = restrict(
            jax.nn.log_softmax(logits), jax.lax.collapse(open_beams.ids, 0, 2), position
        )
        totals = open_beams.scores[..., None] + allowed.reshape(batch, beams, -1)
        # Each beam can end in one way only, so twice as many candidates leave enough open.
        scores, best = jax.lax.top_k(totals.reshape(batch, -1), 2 * beams)
        parents, chosen = jnp.divmod(best, totals.shape[-1])
        ids = jnp.take_along_axis(open_beams.ids, parents[..., None], 1)
        ids = ids.at[:, :, position + 1].set(chosen)
        ends = (chosen == eos) | (position + 1 == length)

        counts = ends & active[:, None] & (jnp.arange(2 * beams) < beams) & (scores > _NEVER)
        newly_ended = _Beams(ids, jnp.where(counts, penalized(scores, position + 1), _NEVER))
        ended, _ = jax.tree.map(lambda *a: jnp.concatenate(a, 1), ended, newly_ended).best(beams)
        open_beams, kept = _Beams(ids, jnp.where(ends, _NEVER, scores)).best(beams)
        rows = jnp.take_along_axis(parents, kept, 1) + beams * jnp.arange(batch)[:, None]
        best_size = length if early_stopping == "never" and length_penalty > 0 else position + 1
        active &= penalized(open_beams.scores[:, 0], best_size) > ended.scores[:, -1]
        if early_stopping is True:
            active &= ended.scores[:, -1] == _NEVER
        state = take_rows(state, rows.ravel(), rows.size)
        return position + 1, active, open_beams, ended, state

    none = _Beams(
        jnp.zeros((batch, beams, length + 1), jnp.int32), jnp.full((batch, beams), _NEVER)
    )
    start = jnp.array(0), active, none._replace(scores=none.scores.at[:, 0].set(0)), none, state
    *_, ended, _ = _until_ended(extend, start, length)
    return ended.ids[:, 0, 1:]
