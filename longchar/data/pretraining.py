"""From a corpus to training batches and held-out examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from longchar.batch import Batch, Example, pack
from longchar.data.corpus import Corpus, FlatCorpus, Lane, Reading, Text
from longchar.data.schedule import Schedule
from longchar.data.streaming import Bookmark, StreamLane
from longchar.errors import UserError

MIN_HELD_OUT_BYTES = 16


class ExampleMaker(Protocol):
    """Makes examples from raw text: span corruption, masked tokens, or the next byte."""

    @property
    def input_length(self) -> int: ...

    @property
    def target_length(self) -> int: ...

    @property
    def raw_length(self) -> int:
        """The bytes of text that fill one row."""

    def gap(self, alignment: int) -> int:
        """The bytes of text that each further document in a row displaces."""

    def fill_row(
        self, pieces: list[Text], alignment: int, rng: np.random.Generator
    ) -> list[Example]:
        """An example for each piece. The last is shortened if the row would overflow."""


class TrainingBatches:
    """Item n holds the given rows of step n's global batch, and reading it reads no others.

    Each row comes from one corpus. Without `weights`, a corpus's share of the rows is its size to
    the power 1/temperature. `maker_at` may give each step another maker, of the same lengths.

    Attributes:
      shares: of the rows, by corpus.
    """

    def __init__(
        self,
        corpora: Mapping[str, Corpus],
        maker: ExampleMaker,
        alignment: int,
        seed: int,
        batch_size: int,
        rows: Sequence[int],
        temperature: float = 1.0,
        *,
        weights: Sequence[float] = (),
        first_step: int = 0,
        slots: int = 1,
        latents: int = 0,
        maker_at: Callable[[int], ExampleMaker] | None = None,
    ) -> None:
        reading = Reading(maker.raw_length, maker.gap(alignment), seed, batch_size, first_step)
        self._maker_at = maker_at or (lambda step: maker)
        self._alignment, self._reading = alignment, reading
        self._rows, self._sizes = np.asarray(rows), {"slots": slots, "latents": latents}
        for name, corpus in corpora.items():
            if not corpus.size(reading):
                raise UserError(
                    f"{name or 'the corpus'} is too short: one input of data.input_length="
                    f"{maker.input_length} takes {reading.length} bytes of training text"
                )
        weights = weights or [c.size(reading) ** (1 / temperature) for c in corpora.values()]
        self.shares = {n: w / sum(weights) for n, w in zip(corpora, weights, strict=True)}
        self._lanes: list[_Source] = []
        for name, share in self.shares.items():
            lanes = corpora[name].lanes(reading, share)
            total = sum(lane.weight for lane in lanes)
            self._lanes += [_Source(name, lane, lane.weight / total) for lane in lanes]
        self._schedule = Schedule([self.shares[n] * part for n, _, part in self._lanes], batch_size)
        self._own_lanes = self._schedule.lanes_of(self._rows)

    def __getitem__(self, step: int) -> Batch:
        maker, reading = self._maker_at(step), self._reading
        own_step = step - reading.first_step
        rows_before = self._schedule.rows_before(own_step).tolist()
        for lane in self._own_lanes:
            self._lanes[lane].lane.read_ahead(rows_before[lane])
        examples = []
        sources = self._schedule.sources(own_step, self._rows)
        for row, (lane, number) in zip(self._rows.tolist(), sources, strict=True):
            rng = np.random.default_rng((reading.seed, step * reading.batch_size + row))
            pieces = self._lanes[lane].lane.window(number)
            examples.append(maker.fill_row(pieces, self._alignment, rng))
        lengths = maker.input_length, maker.target_length
        return pack(examples, *lengths, self._alignment, **self._sizes)

    def bookmarks(self, step: int) -> list[Bookmark]:
        """For each streamed lane, the last one that this host knows after `step` batches."""
        return [
            source.lane.bookmark(row)
            for source, row in self._with_rows(step)
            if isinstance(source.lane, StreamLane)
        ]

    def add_bookmarks(self, bookmarks: Sequence[Sequence[int]]) -> None:
        streamed = [lane for _, lane, _ in self._lanes if isinstance(lane, StreamLane)]
        for lane, bookmark in zip(streamed, bookmarks, strict=True):
            lane.add_bookmark(Bookmark(*bookmark))

    def epochs(self, step: int) -> dict[str, float]:
        """Of each corpus, in this stage's part of the first `step` batches."""
        epochs = dict.fromkeys(self.shares, 0.0)
        for (name, lane, part), row in self._with_rows(step):
            epochs[name] += part * lane.epochs(row)
        return epochs

    def _with_rows(self, step: int) -> Iterator[tuple["_Source", int]]:
        rows = self._schedule.rows_before(step - self._reading.first_step).tolist()
        return zip(self._lanes, rows, strict=True)


class _Source(NamedTuple):
    corpus: str
    lane: Lane
    part_of_corpus: float


def held_out_examples(corpus: FlatCorpus, maker: ExampleMaker, limit: int) -> list[Example]:
    """Up to `limit` passages spread over the text. Every run gets the same ones, and same masks."""
    passages = []
    if len(corpus.text) >= MIN_HELD_OUT_BYTES:
        # Context gain pairs each passage with another, so there must be two.
        length = min(maker.raw_length, len(corpus.text) // 2)
        windows = spread(corpus.count(length, 0), limit)
        passages = [p for i in windows for p in corpus.window(i, length, 0) if len(p) > 1]
    if len(passages) < 2:
        raise UserError("the held-out text is too short, or too repetitive, to give two passages")
    return [
        example
        for i in spread(len(passages), limit)
        for example in maker.fill_row([passages[i]], 1, np.random.default_rng(i))
    ]


def spread(count: int, limit: int) -> list[int]:
    limit = min(count, max(limit, 2))
    return [i * count // limit for i in range(limit)]
