"""From a corpus to training batches and held-out examples."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import grain
import numpy as np

from longchar.batch import Batch, Example, pack
from longchar.data.corpus import Corpus, FlatCorpus, Text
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


def training_batches(
    corpora: Mapping[str, Corpus],
    maker: ExampleMaker,
    alignment: int,
    seed: int,
    batch_size: int,
    rows: Sequence[int],
    temperature: float = 1.0,
    slots: int = 1,
    latents: int = 0,
) -> grain.MapDataset[Batch]:
    """Item n holds the given rows of step n's global batch, and reading it reads no others.

    Each row comes from one corpus, whose share of the rows is its size to the power 1/temperature.
    """
    length, gap = maker.raw_length, maker.gap(alignment)
    orders, weights = [], []
    for path, corpus in corpora.items():
        if not (count := corpus.count(length, gap)):
            raise UserError(
                f"the corpus at {path!r} is too short: one input of data.input_length="
                f"{maker.input_length} takes {length} bytes of training text"
            )
        windows = grain.MapDataset.range(count).shuffle(seed)
        orders.append(windows.map(lambda window, corpus=corpus: (corpus, window)).repeat())
        weights.append(count ** (1 / temperature))
    order = grain.MapDataset.mix(orders, weights) if len(orders) > 1 else orders[0]

    def row(index: int) -> list[Example]:
        (corpus, window), rng = order[index], np.random.default_rng((seed, index))
        return maker.fill_row(corpus.window(window, length, gap, rng), alignment, rng)

    def batch(step: int) -> Batch:
        examples = [row(step * batch_size + int(offset)) for offset in rows]
        lengths = maker.input_length, maker.target_length
        return pack(examples, *lengths, alignment, slots=slots, latents=latents)

    return grain.MapDataset.range(2**62 // batch_size).map(batch)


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
