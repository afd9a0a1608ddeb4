"""`data.target=labels`: any number of labels for each text."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import optax
from jaxtyping import Array, Float
from scipy import special

from longchar.batch import Batch
from longchar.config import DataConfig
from longchar.tasks.inputs import Passage
from longchar.tasks.outputs.base import PER_LABEL, Output
from longchar.tasks.outputs.names import Named, as_label_ids, as_labels, distinct_words
from longchar.tasks.records import Row


@dataclasses.dataclass(frozen=True)
class Labels(Named, Output):
    """A label is a list, or a cell of words between commas, semicolons or bars. It may be empty."""

    metrics = ("micro_f1", "macro_f1", "auc_pr")
    ranking_metrics = ("auc_pr",)

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        return cls(data.labels)

    @classmethod
    def find_labels(cls, rows: Sequence[Row], data: DataConfig) -> dict[str, Any]:
        words = distinct_words(word for row in rows for word in row.parsed(_listed))
        return as_labels(words, f"the column {data.label_column!r} of {data.path}")

    def parse(self, row: Row) -> list[str]:
        return sorted(set(map(self.word_for, _listed(row))), key=self.index.__getitem__)

    def describe(self, labels: Sequence[list[str]]) -> str:
        return self.counted(word for label in labels for word in label)

    @property
    def head_size(self) -> int:
        return len(self.words)

    def to_head(self, label: Sequence[str]) -> Any:
        is_on = np.zeros(len(self.words), bool)
        is_on[[self.index[word] for word in label]] = True
        return is_on

    @classmethod
    def loss(cls, outputs: Float[Array, "batch labels"], batch: Batch) -> Float[Array, "batch"]:
        targets = batch.labels[:, : outputs.shape[1]]
        return optax.sigmoid_binary_cross_entropy(outputs, targets).mean(1)

    def from_head(self, outputs: Float[np.ndarray, "labels"]) -> list[str]:
        return [self.words[index] for index in np.flatnonzero(outputs > 0)]

    def probabilities(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], prediction: Any
    ) -> dict[str, Any]:
        chances = special.expit(outputs[0].astype(float))
        of_all = float(np.maximum(chances, 1 - chances).prod())
        return dict(zip(self.probability_columns, [of_all, *chances.tolist()], strict=True))

    @property
    def probability_columns(self) -> tuple[str, ...]:
        return ("probability", *map(PER_LABEL.format, self.words))

    def for_transformers(self) -> dict[str, Any]:
        return as_label_ids(self.words) | {"problem_type": "multi_label_classification"}

    def score(
        self, labels: Sequence[Any], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """Macro F1 and AUC-PR are means over the labels that some text has."""
        from sklearn.metrics import average_precision_score, f1_score

        truth, guesses = (np.array([*map(self.to_head, rows)]) for rows in (labels, predictions))
        ranks, present = (
            np.array(outputs) if len(outputs) else guesses,
            np.flatnonzero(truth.any(0)),
        )
        with warnings.catch_warnings(action="ignore"):
            scores = {
                "micro_f1": f1_score(truth.ravel(), guesses.ravel()),
                "macro_f1": np.mean([f1_score(truth[:, i], guesses[:, i]) for i in present]),
                "auc_pr": np.mean(
                    [average_precision_score(truth[:, i], ranks[:, i]) for i in present]
                ),
            }
        return {name: 100 * float(np.nan_to_num(value)) for name, value in scores.items()}

    def baseline(self, labels: Sequence[list[str]]) -> list[str]:
        [(commonest, _)] = collections.Counter(map(tuple, labels)).most_common(1)
        return list(commonest)


def _listed(row: Row) -> list[str]:
    items = row.label if isinstance(row.label, list) else re.split(r"[,;|]", row.label)
    if any(isinstance(item, dict | list) for item in items):
        raise ValueError("a label is not a word; spans need data.target=tags")
    if len(items) > 2 and items is row.label and all(item in (0, 1) for item in items):
        raise ValueError("the labels are flags of 0 and 1; list the names of those that apply")
    return [word for item in items if (word := str(item).strip())]
