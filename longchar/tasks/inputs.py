"""A task's texts as a model's inputs, within its length: cut, or read in windows."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from longchar.batch import Example
from longchar.config import DataConfig
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.tasks.templates import TEMPLATES, Layout, Template, Tokens

# Enough for an answer or an entity that one window cuts to be whole in the next.
OVERLAP_CHARACTERS = 200
# Each global token reads the whole input, so their number must not grow with it.
MAX_GLOBAL_IDS = 1024
_TEXTS_AT_ONCE = 1024
_NONE = np.zeros(0, np.int32)


class Passage(NamedTuple):
    """What the model reads at once. In a window, `text` is the whole of the last field.

    Each id of that field has its position in the example, and its characters in the text.
    """

    example: Example
    text: str = ""
    positions: Int[np.ndarray, "ids"] = _NONE
    starts: Int[np.ndarray, "ids"] = _NONE
    ends: Int[np.ndarray, "ids"] = _NONE


def model_texts(texts: Sequence[str], data: DataConfig) -> tuple[str, ...]:
    """The texts as the model sees them."""
    return tuple(texts if data.template == "verbatim" else map(str.strip, texts))


@dataclasses.dataclass(frozen=True)
class InputEncoder:
    """Fits a task's inputs into `data.input_length` ids."""

    title: str
    layout: Layout
    tokenizer: Tokenizer
    data: DataConfig

    def examples(self, inputs: Sequence[Sequence[str]]) -> tuple[list[Example], int]:
        """An example for each input, and how many were cut."""
        examples, truncated = [], 0
        # In chunks, so that long texts are never all held uncut.
        for first in range(0, len(inputs), _TEXTS_AT_ONCE):
            chunk = [*map(self._texts, inputs[first : first + _TEXTS_AT_ONCE])]
            for texts, whole in zip(chunk, self._template.encode(chunk), strict=True):
                ids = whole
                if len(whole) > self.data.input_length:
                    tokens = self._template.tokens(texts)
                    ids, truncated = tokens.ids[self._kept(tokens)], truncated + 1
                examples.append(Example(ids, text_bytes=_size(texts) * len(ids) // len(whole)))
        return examples, truncated

    def windows(self, inputs: Sequence[Sequence[str]]) -> tuple[list[list[Passage]], int]:
        """Each input's last field in windows, beside the others; and how many were not all read."""
        passages, truncated = [], 0
        for texts in inputs:
            seen = self._texts(texts)
            tokens, size = self._template.tokens(seen), _size(seen)
            tokens.spans[:] += texts[-1].index(seen[-1])  # Past the white space that was stripped.
            windows, length = [*self._windows(tokens)], len(tokens.ids)
            if len(np.unique(np.concatenate(windows))) < length:
                truncated += 1
            passages.append(
                [
                    _passage(tokens.select(kept), texts, size * len(kept) // length)
                    for kept in windows
                ]
            )
        return passages, truncated

    @functools.cached_property
    def _template(self) -> Template:
        return TEMPLATES[self.data.template](self.layout, self.tokenizer)

    def _texts(self, texts: Sequence[str]) -> tuple[str, ...]:
        fields = self.layout.fields
        if len(texts) != len(fields) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"{self.title} takes {len(fields)} text(s): {fields}")
        return model_texts(texts, self.data)

    def _kept(self, tokens: Tokens) -> Int[np.ndarray, "kept"]:
        """The positions that stay when the longest field loses its end first."""
        length, limit = len(tokens.ids), self.data.input_length
        if length <= limit or self.data.template == "verbatim":
            return np.append(np.arange(min(length, limit) - 1), length - 1)
        if (own := np.count_nonzero(tokens.fields < 0)) + len(self.layout.fields) > limit:
            raise UserError(
                f"data.input_length={limit} leaves no room for the texts of {self.title}, "
                f"whose template takes {own} ids"
            )
        place_in_field = np.full(length, -1)
        for field in range(len(self.layout.fields)):
            members = tokens.fields == field
            place_in_field[members] = np.arange(members.sum())
        return np.sort(np.argsort(place_in_field, kind="stable")[:limit])

    def _windows(self, tokens: Tokens) -> Iterator[Int[np.ndarray, "kept"]]:
        kept = self._kept(tokens)
        yield kept
        is_context = tokens.fields == len(self.layout.fields) - 1
        slides = is_context[kept]
        size, unread = slides.sum(), is_context.sum() - slides.sum()
        if not unread or self.data.template == "verbatim":
            return
        ids_per_character = max(is_context.sum() / max(np.ptp(tokens.spans[is_context]), 1), 0.5)
        overlap = max(size // 8, math.ceil(OVERLAP_CHARACTERS * ids_per_character))
        stride = size - min(size // 2, overlap)
        for shift in [*range(stride, unread, stride), unread]:
            yield np.where(slides, kept + shift, kept)


def _size(texts: Sequence[str]) -> int:
    return sum(len(text.encode(errors="replace")) for text in texts)


def _passage(tokens: Tokens, texts: Sequence[str], text_bytes: int) -> Passage:
    """The ids up to the end of the earlier fields, such as a question, are global."""
    last = len(texts) - 1
    earlier = np.flatnonzero((tokens.fields >= 0) & (tokens.fields < last))
    global_positions = range(min(int(earlier.max(initial=0)) + 1, MAX_GLOBAL_IDS))
    starts, ends = tokens.spans.T.astype(np.int32)
    own = np.flatnonzero((tokens.fields == last) & (ends > starts)).astype(np.int32)
    example = Example(tokens.ids, text_bytes=text_bytes, global_positions=global_positions)
    return Passage(example, texts[last], own, starts[own], ends[own])
