"""`data.target=class`: one of a few words."""

import collections
import dataclasses
import functools
import re
import warnings
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy import special

from longchar import limits
from longchar.batch import Batch
from longchar.config import DataConfig
from longchar.data.tables import NUMBER
from longchar.errors import UserError
from longchar.tasks.inputs import Passage
from longchar.tasks.outputs.base import PER_LABEL, Output, require_labels
from longchar.tasks.outputs.names import Named, as_label_ids, as_labels, distinct_words
from longchar.tasks.records import Row, spelling
from longchar.tasks.tables import without_total

_WORD_TAGS = re.compile(r"(o|[bies]-\S+)( (o|[bies]-\S+))+")
_IF_MEANT = "or list the classes in data.labels"


@dataclasses.dataclass(frozen=True)
class Choice(Named, Output):
    """With `numbered`, files hold a word's index, as most of GLUE's do."""

    numbered: bool = False

    metrics = ("accuracy", "f1")
    ranking_metrics = ("auc_pr",)
    is_written = reads_folders = True

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        data.require(
            len(data.labels) > 1, "labels must name at least two classes, or data.target be another"
        )
        return cls(data.labels)

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        return without_total(super().read(path, data))

    @classmethod
    def find_labels(cls, rows: Sequence[Row], data: DataConfig) -> dict[str, Any]:
        counts = distinct_words(row.parsed(Row.single_label) for row in rows)
        require_labels(rows, data)
        _refuse_unmeant(rows, counts, data.path)
        return as_labels(counts, data.path)

    @functools.cached_property
    def by_spelling(self) -> dict[str, str]:
        return {key: word for word in self.words for key in (spelling(word), self.for_file(word))}

    def parse(self, row: Row) -> str:
        return self.word_for(row.single_label())

    def is_missing(self, row: Row) -> bool:
        """TFDS marks a hidden label as -1."""
        word = spelling(str(row.label))
        return word in ("", "-1") and word not in self.by_spelling

    def for_file(self, label: str | None) -> str:
        word = self.words[0] if label is None else label
        return str(self.index[word]) if self.numbered else word

    def describe(self, labels: Sequence[str]) -> str:
        return self.counted(labels)

    @property
    def head_size(self) -> int:
        return len(self.words)

    def to_head(self, label: str) -> Sequence[float]:
        return (self.index[label],)

    @classmethod
    def loss(cls, outputs: Float[Array, "batch classes"], batch: Batch) -> Float[Array, "batch"]:
        is_right = batch.labels[:, :1] == np.arange(outputs.shape[1])
        return -jax.nn.log_softmax(outputs).sum(1, where=is_right)

    def from_head(self, outputs: Float[np.ndarray, "classes"]) -> str:
        return self.words[outputs.argmax()]

    def to_text(self, label: str) -> str:
        return label

    def from_text(self, text: str) -> str | None:
        return text if text in self.index else None

    @property
    def choices(self) -> tuple[str, ...]:
        return self.words

    def probabilities(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], prediction: Any
    ) -> dict[str, Any]:
        chances = special.softmax(outputs[0].astype(float)).tolist()
        return dict(zip(self.probability_columns, [max(chances), *chances], strict=True))

    @property
    def probability_columns(self) -> tuple[str, ...]:
        return ("probability", *map(PER_LABEL.format, self.words))

    def for_transformers(self) -> dict[str, Any]:
        return as_label_ids(self.words) | {"problem_type": "single_label_classification"}

    def score(
        self, labels: Sequence[str], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """A prediction of None counts as wrong."""
        # Imported here because it takes a second, which pre-training need not wait for.
        from sklearn import metrics

        truth = [self.index[label] for label in labels]
        guesses = [
            (right + 1) % len(self.words) if guess is None else self.index[guess]
            for right, guess in zip(truth, predictions, strict=True)
        ]
        is_binary = len(self.words) == 2
        with warnings.catch_warnings(action="ignore"):
            scores = {
                "accuracy": metrics.accuracy_score(truth, guesses),
                "macro_f1": metrics.f1_score(truth, guesses, average="macro"),
                "macro_recall": metrics.recall_score(truth, guesses, average="macro"),
                "matthews": metrics.matthews_corrcoef(truth, guesses),
            }
            # GLUE's F1 is that of label 1. The user's labels have no positive one.
            has_positive = is_binary and self.numbered
            scores["f1"] = metrics.f1_score(truth, guesses) if has_positive else scores["macro_f1"]
            if is_binary:
                log_odds = [row[1] - row[0] for row in outputs]
                scores["auc_pr"] = metrics.average_precision_score(truth, log_odds or guesses)
        return {name: 100 * float(value) for name, value in scores.items()}

    def baseline(self, labels: Sequence[str]) -> str:
        [(commonest, _)] = collections.Counter(labels).most_common(1)
        return commonest


def _refuse_unmeant(rows: Sequence[Row], counts: Mapping[str, int], path: str) -> None:
    by_spelling = {spelling(word): count for word, count in counts.items()}
    for word in counts:
        if cause := _not_a_class(spelling(word), by_spelling):
            where = next(row.where for row in rows if str(row.label).strip() == word)
            raise UserError(f"{where}: the label {word[:80]!r} {cause}, {_IF_MEANT}")
    if len(counts) > min(limits.LABELS, max(20, len(rows) // 3)):
        raise UserError(
            f"{path} has {len(counts)} different labels in {len(rows)} rows; "
            f"set data.target to number or text, {_IF_MEANT}"
        )
    if (
        all(map(NUMBER.fullmatch, counts))
        and len(counts) > 2
        and re.search(r"[.,]", "".join(counts))
    ):
        raise UserError(
            f"the labels of {path} are scores, with {len(counts)} values; "
            f"set data.target=number, {_IF_MEANT}"
        )
    _refuse_stray_ends(rows, by_spelling)


def _not_a_class(word: str, known: Container[str]) -> str | None:
    if word.startswith("{") and word.endswith("}"):
        return "is a JSON object; set data.target to text or answer"
    if _WORD_TAGS.fullmatch(word):
        return "has a tag for each word; set data.target=tags"
    parts = re.split(r"\s*[,;|]\s*", word)
    if len(parts) > 1 and not NUMBER.fullmatch(word) and all(part in known for part in parts):
        return "joins several others; set data.target=labels"
    return None


def _refuse_stray_ends(rows: Sequence[Row], counts: Mapping[str, int]) -> None:
    """A header or a total that was taken for a row is alone in its class, at an end of the file."""
    strays = {spelling(str(row.label)): row for row in (rows[0], rows[-1])}
    strays = {word: row for word, row in strays.items() if counts[word] == 1}
    others = [count for word, count in counts.items() if word not in strays]
    if strays and len(others) > 1 and min(others) >= 5:
        row = next(iter(strays.values()))
        raise UserError(
            f"{row.where}: only this row has the label {row.label!r}; "
            f"remove it if it is a header or a total, {_IF_MEANT}"
        )
