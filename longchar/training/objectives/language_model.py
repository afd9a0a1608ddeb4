"""Language modelling: every byte is a target, given those before it."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from longchar.batch import Example
from longchar.config import RunConfig
from longchar.data.corpus import FlatCorpus, Text
from longchar.data.pretraining import spread
from longchar.inference import programs
from longchar.inference.model import Model
from longchar.training.objectives.text import TextObjective, bits
from longchar.vocabulary import FIRST_BYTE

_WINDOWS_AT_ONCE = 256


class LanguageModel(TextObjective):
    default_for_head = "next"
    scores_all_text = True  # Its score is compared between papers.

    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> "NextByte":
        model = config.model
        model.require(model.is_causal, "head must be next for a language model")
        model.require(model.tokenizer == "bytes", "tokenizer must be bytes for a language model")
        return NextByte(config.data.input_length)

    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        losses = self.passage_losses(model, text, limit)
        return {"bits_per_byte": bits(*losses.sum(0)), "examples": len(losses)}

    def passage_losses(
        self, model: Model, text: FlatCorpus, limit: int
    ) -> Float[np.ndarray, "passages 2"]:
        length = model.config.data.input_length
        windows = list(
            overlapping_windows(text, length, min(model.config.eval.stride, length // 2))
        )
        windows, nats = [windows[index] for index in spread(len(windows), limit)], []
        for first in range(0, len(windows), _WINDOWS_AT_ONCE):
            pieces, counts = zip(*windows[first : first + _WINDOWS_AT_ONCE], strict=True)
            rows = model.runner.map(programs.losses, NextByte(length).fill_row(list(pieces), 1))
            for piece, count, losses in zip(pieces, counts, rows, strict=True):
                nats.append((losses[len(piece) - count : len(piece)].sum(dtype=float), count))
        return np.array(nats)


@dataclasses.dataclass(frozen=True)
class NextByte:
    input_length: int

    @property
    def target_length(self) -> int:
        return self.input_length

    @property
    def raw_length(self) -> int:
        return self.input_length

    def gap(self, alignment: int) -> int:
        return 0

    def fill_row(self, pieces: list[Text], alignment: int, rng: object = None) -> list[Example]:
        return [Example(ids := piece + np.int32(FIRST_BYTE), ids, len(ids)) for piece in pieces]


def overlapping_windows(corpus: FlatCorpus, length: int, stride: int) -> Iterator[tuple[Text, int]]:
    """Windows, and how many bytes at the end of each to score, which takes in every byte once.

    Only a document's first window scores bytes with less than `length - stride` before them.
    """
    borders = [*corpus.documents["start"].tolist(), len(corpus.text)]
    for start, end in itertools.pairwise(borders):
        stops = [start, *range(start + length, end, stride), end]
        for scored_from, stop in itertools.pairwise(stops):
            yield corpus.text[max(start, stop - length) : stop], stop - scored_from
