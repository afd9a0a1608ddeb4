"""`data.target=tags`: labelled spans of a text, learned as a BIO tag for each of its ids."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Float, Int
from scipy import special

from longchar.batch import Batch, Example
from longchar.config import DataConfig, RunConfig
from longchar.data.files import format_of
from longchar.data.tables import Entry
from longchar.data.tokenizer import Tokenizer
from longchar.models.losses import target_losses
from longchar.tasks.inputs import InputEncoder, Passage
from longchar.tasks.outputs.base import Output, Typos
from longchar.tasks.outputs.names import Named, as_label_ids, as_labels, distinct_words
from longchar.tasks.records import Record, Row
from longchar.tasks.tagged_files import Span, is_conll, read_tagged

# What lies between white space, with opening and closing punctuation apart.
_WORD = regex.compile(r"""[(\["'\p{Pi}]+(?=\w)|\S*?\w(?=[.,;:!?)\]"'\p{Pf}]+(?:\s|$))|\S+""")


@dataclasses.dataclass(frozen=True)
class Tags(Named, Output):
    """`words` are the kinds of span. Tag 0 is outside; 2k + 1 begins kind k, and 2k + 2 goes on."""

    metrics = ("f1",)
    heads = ("tokens",)

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        return cls(data.labels)

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        data.require(len(data.text_columns) == 1, "text_columns must name one column for tagging")
        return read_tagged(path, data.text_columns[0], data.label_column)

    @classmethod
    def read_unlabelled(cls, path: Path, fields: Sequence[str]) -> Iterator[Entry]:
        if not is_conll(path) or format_of(path) in (".txt", ".tsv"):
            return super().read_unlabelled(path, fields)
        rows = read_tagged(path, fields[0], "")
        return (Entry(row.where, row.texts, None, {fields[0]: row.texts[0]}) for row in rows)

    @classmethod
    def find_labels(cls, rows: Sequence[Row], data: DataConfig) -> dict[str, Any]:
        words = distinct_words(span["label"] for row in rows for span in row.label)
        return as_labels(words, data.path)

    def parse(self, row: Row) -> list[Span]:
        if isinstance(row.label, str):
            raise ValueError("the text has no tags; a text without spans has an empty list")
        [text], spans, end = row.texts, [], 0
        for span in sorted(row.label, key=lambda span: span["start"]):
            place = f"the span from {span['start']} to {span['end']}"
            if not 0 <= span["start"] < span["end"] <= len(text):
                raise ValueError(f"{place} is empty, or outside its text of {len(text)} characters")
            if span["start"] < end:
                raise ValueError(f"{place} overlaps the one before it, which ends at {end}")
            spans.append(span | {"label": self.word_for(span["label"])})
            end = span["end"]
        return _trimmed(spans, text)

    def with_typos(self, record: Record, typos: Typos) -> Record:
        pieces = typos(record.texts[0])
        text, moved = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
        if record.label is None:
            return Record((text,), None)
        spans = [s | {"start": moved[s["start"]], "end": moved[s["end"]]} for s in record.label]
        return Record((text,), _trimmed(spans, text))

    def describe(self, labels: Sequence[list[Span]]) -> str:
        return self.counted(span["label"] for spans in labels for span in spans)

    def defaults(
        self, records: Sequence[Record], config: RunConfig, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        fits = []
        for (text,), spans in records:
            borders = {at for word in _WORD.finditer(text) for at in word.span()}
            fits += [span["start"] in borders and span["end"] in borders for span in spans]
        # Typos lose spaces, and so put spans inside words.
        return {
            "data.whole_words": bool(np.mean(fits or [False]) > 0.99) and not config.noise.train
        }

    def passages(
        self, encoder: InputEncoder, inputs: Sequence[Sequence[str]]
    ) -> tuple[list[list[Passage]], int]:
        return encoder.windows(inputs)

    @property
    def head_size(self) -> int:
        return 1 + 2 * len(self.words)

    def head_example(self, passage: Passage, label: list[Span]) -> Example:
        tags = np.zeros(len(passage.positions), np.int32)
        for span in label:
            first = np.searchsorted(passage.ends, span["start"], "right")
            stop, begin = (
                np.searchsorted(passage.starts, span["end"]),
                1 + 2 * self.index[span["label"]],
            )
            if first < stop:
                tags[first:stop] = begin + 1
                if first or passage.starts[0] <= span["start"]:
                    tags[first] = begin
        return passage.example._replace(targets=tags, target_positions=passage.positions)

    @classmethod
    def loss(
        cls, outputs: Float[Array, "batch input tags"], batch: Batch
    ) -> Float[Array, "batch target"]:
        logits = jnp.take_along_axis(outputs, batch.target_positions[..., None], 1)
        return target_losses(logits, batch)

    def from_passages(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], data: DataConfig
    ) -> list[Span]:
        """The ids of each word, or else of each character, vote on its tag, in every window."""
        text, (starts, ends, logits) = passages[0].text, _by_id(passages, outputs)
        # A character of several bytes begins with its first.
        opens = np.diff(starts, prepend=-1) != 0
        units = _units(text, starts, ends, data.whole_words)
        unit = np.searchsorted(units[:, 1], starts, "right")
        is_inside = ends > np.append(units[:, 0], np.int64(len(text)))[unit]
        unit, logits = unit[is_inside], logits[is_inside]
        opens = opens[is_inside] & (starts[is_inside] <= units[unit, 0])

        outside, begins, goes_on = logits[:, :1], logits[:, 1::2], logits[:, 2::2]
        votes, begin_votes = np.zeros((2, len(units), 1 + len(self.words)))
        np.add.at(votes, unit, np.concatenate([outside, np.logaddexp(begins, goes_on)], axis=1))
        np.add.at(begin_votes[:, 1:], unit[opens], (begins - goes_on)[opens])

        spans: list[Span] = []
        previous = 0
        for at in np.unique(unit):
            (start, end), kind = units[at].tolist(), votes[at].argmax()
            if kind and kind == previous and begin_votes[at, kind] <= 0:
                spans[-1]["end"] = end
            elif kind:
                spans.append({"start": start, "end": end, "label": self.words[kind - 1]})
            previous = kind
        return _trimmed(spans, text)

    def probabilities(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], prediction: Any
    ) -> dict[str, Any]:
        """Each span gets its own: that its ids have its label, as their mean."""
        starts, ends, logits = _by_id(passages, outputs)
        chances, order = special.softmax(logits.astype(float), axis=1), starts.argsort()
        chances, starts, ends = chances[order], starts[order], np.maximum.accumulate(ends[order])
        spans = []
        for span in prediction:
            own = slice(ends.searchsorted(span["start"], "right"), starts.searchsorted(span["end"]))
            begin = 1 + 2 * self.index[span["label"]]
            spans.append(
                span | {"probability": float(chances[own, begin : begin + 2].sum(1).mean())}
            )
        return {"prediction": spans}

    @property
    def probability_columns(self) -> tuple[str, ...]:
        return ()

    def for_transformers(self) -> dict[str, Any]:
        return as_label_ids(["O", *(f"{place}-{word}" for word in self.words for place in "BI")])

    def score(
        self, labels: Sequence[Any], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """A span counts only if its start, its end and its label are all right."""
        truth, guesses = (
            {(i, s["start"], s["end"], s["label"]) for i, spans in enumerate(rows) for s in spans}
            for rows in (labels, predictions)
        )
        return {"f1": 200 * len(truth & guesses) / max(len(truth) + len(guesses), 1)}


def _by_id(passages: Sequence[Passage], outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """The start, the end and the logits of every id of the text, window after window."""
    pairs = zip(passages, outputs, strict=True)
    parts = [(passage.starts, passage.ends, row[passage.positions]) for passage, row in pairs]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _units(
    text: str, starts: Int[np.ndarray, "ids"], ends: Int[np.ndarray, "ids"], whole_words: bool
) -> Int[np.ndarray, "units 2"]:
    """The stretches that each get one tag: words, or else the characters or subwords of the ids."""
    if whole_words:
        return np.array([word.span() for word in _WORD.finditer(text)], int).reshape(-1, 2)
    firsts = np.unique(starts)
    furthest = np.zeros_like(firsts)
    np.maximum.at(furthest, np.searchsorted(firsts, starts), ends)
    next_firsts = np.append(firsts[1:], np.int64(len(text)))
    return np.stack([firsts, np.minimum(furthest, next_firsts)], axis=1)


def _trimmed(spans: Sequence[Span], text: str) -> list[Span]:
    """Without white space at their ends, and without those that have nothing else."""
    trimmed = []
    for span in spans:
        own = text[span["start"] : span["end"]]
        if bare := own.strip():
            start = span["start"] + own.index(bare)
            trimmed.append(span | {"start": start, "end": start + len(bare)})
    return trimmed
