"""Span corruption: sentinels replace runs of the input, and introduce them in the target."""

import bisect
import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from longchar.batch import Batch, Example, round_up
from longchar.config import RunConfig
from longchar.data.corpus import Text
from longchar.mesh import keep_whole
from longchar.models.config import ModelConfig
from longchar.vocabulary import EOS, FIRST_BYTE, FIRST_SENTINEL, SENTINELS, sentinels

_END = np.int32(EOS).tobytes()


def require_span_corruption(model: ModelConfig) -> None:
    model.require(model.tokenizer == "bytes", "tokenizer must be bytes for span corruption")
    model.require(model.has_decoder, "head must be decoder for span corruption")


@dataclasses.dataclass(frozen=True)
class SpanCorruption:
    density: float
    mean_span: float
    input_length: int
    distinct_sentinels: int = SENTINELS
    most_targets: int = 0

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """A decoder that is pointed at its gap needs no number for it.

        With one sentinel, the n-grams around every gap are the same few, and a longer text has no
        id that training never showed.
        """
        model, data = config.model, config.data
        is_numbered = data.numbered_sentinels or not (model.anchor or model.cross_radius)
        distinct = SENTINELS if is_numbered else 1
        return cls(data.noise_density, data.mean_span, data.input_length, distinct)

    def with_span(self, mean_span: float) -> Self:
        """With shorter spans, and as much less masked as keeps to the same lengths."""
        noise = (self.target_length - 1) / (1 + 1 / mean_span)
        density = noise / (self.input_length - 1 + noise - noise / mean_span)
        return dataclasses.replace(
            self, density=density, mean_span=mean_span, most_targets=self.target_length
        )

    def counts(self, raw_length: int) -> tuple[int, int]:
        """Masked bytes and spans. A text of one byte or none is left whole."""
        if raw_length < 2:
            return 0, 0
        noise = min(max(round(self.density * raw_length), 1), raw_length - 1)
        return noise, min(max(round(noise / self.mean_span), 1), noise, raw_length - noise)

    def lengths(self, raw_length: int) -> tuple[int, int]:
        """Of the input and the target, EOS included. Neither shrinks as the text grows."""
        noise, spans = self.counts(raw_length)
        return raw_length - noise + spans + 1, noise + spans + 1

    def longest_fitting(self, input_room: int, target_room: int, limit: int) -> int:
        """The most raw bytes, up to `limit`, whose input and target fit; -1 if none do."""

        def overflows(raw_length: int) -> bool:
            inputs, targets = self.lengths(raw_length)
            return inputs > input_room or targets > target_room

        if not overflows(limit):
            return limit
        return bisect.bisect(range(limit), False, key=overflows) - 1

    @functools.cached_property
    def raw_length(self) -> int:
        limit = int(self.input_length / (1 - self.density)) + 1
        return self.longest_fitting(self.input_length, limit + 1 + limit, limit)

    @functools.cached_property
    def target_length(self) -> int:
        return self.most_targets or self.lengths(self.raw_length)[1]

    def gap(self, alignment: int) -> int:
        # Enough for the EOS, the rounding and the alignment that another document usually adds.
        share = max((alignment + 2) / self.input_length, 2.5 / self.target_length)
        return min(math.ceil(share * self.raw_length), self.raw_length // 2)

    def fill_row(
        self, pieces: list[Text], alignment: int, rng: np.random.Generator
    ) -> list[Example]:
        input_room, target_room, examples = self.input_length, self.target_length, []
        for piece in pieces:
            if (size := self.longest_fitting(input_room, target_room, len(piece))) > 0:
                examples.append(example := self(piece[:size], rng))
                input_room -= round_up(len(example.inputs), alignment)
                target_room -= len(example.targets)
        return examples

    def __call__(self, text: Text, rng: np.random.Generator) -> Example:
        ids = text + np.int32(FIRST_BYTE)
        noise, spans = self.counts(len(ids))
        if not spans:
            return Example(np.append(ids, np.int32(EOS)), np.array([EOS]), len(ids))
        # Distinct cuts keep spans apart. Both ends are allowed, so a span can be anywhere.
        clean_before = _cuts(rng, 0, len(ids) - noise + 1, spans)
        noise_before = [0, *_cuts(rng, 1, noise, spans - 1), noise]
        # Slices of bytes are far cheaper than NumPy's calls, on arrays this short.
        raw, marks, size = ids.tobytes(), _marks(spans, self.distinct_sentinels), ids.itemsize
        inputs: list[bytes] = []
        targets: list[bytes] = []
        done = 0
        for span, clean in enumerate(clean_before):
            start, stop = (
                size * (clean + noise_before[span]),
                size * (clean + noise_before[span + 1]),
            )
            inputs += raw[done:start], marks[span]
            targets += marks[span], raw[start:stop]
            done = stop
        return Example(_joined([*inputs, raw[done:]]), _joined(targets), len(ids))


def _cuts(rng: np.random.Generator, low: int, high: int, count: int) -> list[int]:
    """Floyd's uniform sample of distinct numbers, sorted."""
    chosen: set[int] = set()
    for top, draw in enumerate(rng.random(count).tolist(), high - count):
        pick = low + int(draw * (top + 1 - low))
        chosen.add(top if pick in chosen else pick)
    return sorted(chosen)


@functools.lru_cache(maxsize=1024)
def _marks(spans: int, distinct: int) -> list[bytes]:
    return [sentinel.tobytes() for sentinel in sentinels(spans, distinct)]


def _joined(parts: list[bytes]) -> Int[np.ndarray, "length"]:
    return np.frombuffer(b"".join([*parts, _END]), np.int32)


def gap_positions(
    inputs: Int[Array, "batch input"], gaps: Int[Array, "batch n"]
) -> Int[Array, "batch n"]:
    """Where the row has its sentinel of each number, from 1; or -1 for 0, and if it has none."""
    so_far = keep_whole((inputs >= FIRST_SENTINEL).cumsum(1))
    found = jax.vmap(jnp.searchsorted)(so_far, gaps)
    return keep_whole(jnp.where((gaps > 0) & (gaps <= so_far[:, -1:]), found, -1))


def with_anchors(batch: Batch) -> Batch:
    """Points each target at the sentinel of the span that the targets before it have begun."""
    is_sentinel = jnp.asarray(batch.targets >= FIRST_SENTINEL, jnp.int32)
    spans_begun = keep_whole(is_sentinel.cumsum(1) - is_sentinel)
    return batch._replace(anchors=gap_positions(batch.inputs, spans_begun))
