"""Filling gaps: passages like those of pre-training, and decoding that must answer every gap."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from longchar import vocabulary
from longchar.batch import Batch, Example, bucket
from longchar.data.corruption import SpanCorruption, gap_positions, require_span_corruption
from longchar.inference import programs
from longchar.inference.base import BaseModel
from longchar.models import decoding
from longchar.models.transformer import Transformer
from longchar.vocabulary import EOS, FIRST_BYTE, FIRST_SENTINEL, SENTINELS

# UTF-8 as an automaton. For each state: a range of bytes, and the state that they lead to.
_UTF8 = {
    0: [
        *[(0x00, 0x7F, 0), (0xC2, 0xDF, 1), (0xE1, 0xEF, 2), (0xF1, 0xF3, 3)],
        # These rule out overlong forms, surrogates and code points past the last.
        *[(0xE0, 0xE0, 4), (0xED, 0xED, 5), (0xF0, 0xF0, 6), (0xF4, 0xF4, 7)],
    ],
    1: [(0x80, 0xBF, 0)],
    2: [(0x80, 0xBF, 1)],
    3: [(0x80, 0xBF, 2)],
    4: [(0xA0, 0xBF, 1)],
    5: [(0x80, 0x9F, 1)],
    6: [(0x90, 0xBF, 2)],
    7: [(0x80, 0x8F, 2)],
}
_BYTES_OWED = np.array([0, 1, 2, 3, 2, 2, 3, 3])


def fill(model: BaseModel, pieces: Sequence[str], max_length: int) -> list[str]:
    require_span_corruption(model.config.model)
    corruption = SpanCorruption.of(model.config)
    examples = list(passages(pieces, corruption))
    gaps = max((np.count_nonzero(e.inputs >= FIRST_SENTINEL) for e in examples), default=0)
    length = bucket(int(gaps), smallest=1) * (max_length + 1) + 1
    options = length, max_length, corruption.distinct_sentinels
    rows = model.runner.map(fill_gaps, examples, *options, decoded=length)
    return [guess for row in rows for guess in vocabulary.split_at_sentinels(row)[1:]]


def passages(pieces: Sequence[str], corruption: SpanCorruption) -> Iterator[Example]:
    """A model loses count beyond the gaps that a row had in training, so it gets no more."""
    most = min(max(corruption.counts(corruption.raw_length)[1], 1), SENTINELS)
    if (gaps := len(pieces) - 1) < 1:
        return
    for own in np.array_split(np.arange(gaps), -(-gaps // most)):
        marks = vocabulary.sentinels(len(own), corruption.distinct_sentinels)
        yield Example(vocabulary.joined(pieces[own.item(0) : own.item(-1) + 2], marks))


class _Progress(NamedTuple):
    gaps_begun: Int[Array, "batch"]
    gap_bytes: Int[Array, "batch"]
    utf8_state: Int[Array, "batch"]


def fill_gaps(
    bound: Transformer, batch: Batch, keys: Array, length: int, longest: int, distinct: int
) -> Int[Array, "batch length"]:
    """Greedy decoding that writes each sentinel in turn, and then 1 to `longest` bytes of UTF-8."""
    model_step, model_state = programs.start_decoding(bound, batch, length)
    gaps, following = (batch.inputs >= FIRST_SENTINEL).sum(1), _transitions(bound.config.vocab_size)
    ids = np.arange(following.shape[1])
    is_mark = (ids >= FIRST_SENTINEL) | (ids == EOS)

    def allowed(progress: _Progress) -> Bool[Array, "batch vocab"]:
        begun, size, state = (x[:, None] for x in progress)
        after = jnp.asarray(following)[progress.utf8_state]
        goes_on = (
            (begun > 0) & (after >= 0) & (size + 1 + jnp.asarray(_BYTES_OWED)[after] <= longest)
        )
        mark = jnp.where(begun < gaps[:, None], FIRST_SENTINEL + begun % distinct, EOS)
        may_end = (begun == 0) | ((size > 0) & (state == 0))
        return goes_on | (may_end & (ids == mark))

    def step(state: Any, previous: Array, position: Array) -> Any:
        model_state, progress = state
        after = jnp.asarray(following)[progress.utf8_state, previous]
        progress = _Progress(
            progress.gaps_begun + jnp.where(previous >= FIRST_SENTINEL, 1, 0),
            jnp.where(after >= 0, progress.gap_bytes + 1, 0),
            after.clip(0),
        )
        anchors = gap_positions(batch.inputs, progress.gaps_begun[:, None])
        logits, model_state = model_step(model_state, previous, position, anchors)
        # Whichever way the model would end a gap, it ends with the mark that is due.
        logits = jnp.where(
            is_mark, logits.max(-1, keepdims=True, where=is_mark, initial=-1e9), logits
        )
        return jnp.where(allowed(progress), logits, -jnp.inf), (model_state, progress)

    start = model_state, _Progress(*[jnp.zeros(len(gaps), jnp.int32)] * 3)
    return decoding.decode(step, start, gaps > 0, length, EOS, decoding.greedy)


def _transitions(vocab_size: int) -> Int[np.ndarray, "states vocab"]:
    """The state after each id, or -1 where the id cannot follow."""
    table = np.full((len(_UTF8), vocab_size), -1, np.int32)
    for state, moves in _UTF8.items():
        for low, high, after in moves:
            table[state, FIRST_BYTE + low : FIRST_BYTE + high + 1] = after
    return table
