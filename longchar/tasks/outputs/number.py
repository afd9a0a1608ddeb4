"""`data.target=number`: regression."""

import collections
import dataclasses
import math
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Float

from longchar.batch import Batch
from longchar.config import DataConfig
from longchar.tasks.outputs.base import Output, require_labels
from longchar.tasks.outputs.names import as_label_ids
from longchar.tasks.records import Row, spelling
from longchar.tasks.tables import without_total

# A comma before exactly three digits could also group thousands.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


def parse_number(text: str) -> float:
    text = text.strip()
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        advice = "; write it without a comma" if "," in text else ""
        raise ValueError(f"the label {text!r} is not a plain number{advice}")
    return number


@dataclasses.dataclass(frozen=True)
class Number(Output):
    """As text it is rounded to `step`, if any. A head sees `low` to `high` as -1 to 1."""

    low: float
    high: float
    step: float = 0.0

    metrics = ("pearson", "spearman")
    head_size = 1
    is_written = reads_folders = True

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        data.require(bool(data.label_range), "labels is for classes; numbers have data.label_range")
        return cls(*data.label_range)

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        return without_total(super().read(path, data))

    @classmethod
    def find_labels(cls, rows: Sequence[Row], data: DataConfig) -> dict[str, Any]:
        """Without far outliers, which would squeeze all other labels into one point for a head."""
        require_labels(rows, data)
        numbers = np.array([row.parsed(cls.parse) for row in rows])
        low, high = np.percentile(numbers, [5, 95])
        if reach := 3 * (high - low):
            numbers = numbers[(low - reach <= numbers) & (numbers <= high + reach)]
        return {"label_range": (float(numbers.min()), float(numbers.max()))}

    @classmethod
    def parse(cls, row: Row) -> float:
        return parse_number(row.single_label())

    def is_missing(self, row: Row) -> bool:
        """TFDS marks a hidden label as -1."""
        word = spelling(str(row.label))
        return not word or (word == "-1" and self.low > -1)

    def for_file(self, label: float | None) -> str:
        return f"{np.clip(self.low if label is None else label, self.low, self.high):.3f}"

    def to_head(self, label: float) -> Sequence[float]:
        return (2 * (label - self.low) / (self.high - self.low) - 1,)

    @classmethod
    def loss(cls, outputs: Float[Array, "batch 1"], batch: Batch) -> Float[Array, "batch"]:
        return (outputs[:, 0] - batch.labels[:, 0]) ** 2

    def from_head(self, outputs: Float[np.ndarray, "1"]) -> float:
        return self.low + (float(outputs[0]) + 1) / 2 * (self.high - self.low)

    def to_text(self, label: float) -> str:
        if not self.step:
            return repr(float(label)).removesuffix(".0")
        decimals = max(0, -math.floor(math.log10(self.step)))
        return f"{round(label * (1 / self.step)) * self.step:.{decimals}f}"

    def from_text(self, text: str) -> float | None:
        try:
            return parse_number(text)
        except ValueError:
            return None

    def for_transformers(self) -> dict[str, Any]:
        return as_label_ids(["score"]) | {"problem_type": "regression"}

    def score(
        self, labels: Sequence[float], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """As in T5, None counts as a value below the range. Constant predictions score 0."""
        from scipy import stats

        guesses = [self.low - 1 if guess is None else guess for guess in predictions]
        with warnings.catch_warnings(action="ignore"):
            scores = {
                "pearson": stats.pearsonr(labels, guesses).statistic if len(labels) > 1 else 0,
                "spearman": stats.spearmanr(labels, guesses).statistic,
            }
        return {name: 100 * float(np.nan_to_num(value)) for name, value in scores.items()}

    def baseline(self, labels: Sequence[float]) -> float:
        [(commonest, _)] = collections.Counter(labels).most_common(1)
        return commonest
