"""The names of classes, labels or entity types, which files spell in more than one way."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from longchar import limits
from longchar.errors import UserError
from longchar.tasks.records import spelling


@dataclasses.dataclass(frozen=True)
class Named:
    words: tuple[str, ...]

    @functools.cached_property
    def index(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    @functools.cached_property
    def by_spelling(self) -> dict[str, str]:
        return {spelling(word): word for word in self.words}

    def word_for(self, text: str) -> str:
        if (word := self.by_spelling.get(spelling(text))) is None:
            expected = ", ".join(map(repr, self.words[:20]))
            more = " and others" if len(self.words) > 20 else ""
            raise ValueError(f"unknown label {text!r}; expected one of {expected}{more}")
        return word

    def counted(self, words: Iterable[str]) -> str:
        counts = collections.Counter(words)
        return f"{len(self.words)} labels: " + ", ".join(f"{w!r} {counts[w]:,}" for w in self.words)


def distinct_words(texts: Iterable[str]) -> dict[str, int]:
    """Each word with its count. Of several spellings, the commonest stands for all."""
    words: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for text, count in collections.Counter(map(str.strip, texts)).most_common():
        counts[words.setdefault(spelling(text), text)] += count
    return counts


def as_labels(words: Iterable[str], path: str) -> dict[str, tuple[str, ...]]:
    if not (labels := tuple(sorted(words))):
        raise UserError(f"{path} has no labels")
    limits.require_within(limits.LABELS, len(labels), f"the number of labels in {path}")
    return {"labels": labels}


def as_label_ids(names: Sequence[str]) -> dict[str, Any]:
    """As transformers stores the names of a head's outputs."""
    numbers = {name: number for number, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": numbers}
