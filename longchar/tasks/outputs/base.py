"""What an output is: how one kind of label is read, learned, predicted and scored."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, Int

from longchar.batch import Batch, Example
from longchar.config import DataConfig, RunConfig
from longchar.data.files import format_of, read_lines
from longchar.data.tables import Entry, read_entries
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.tasks.inputs import InputEncoder, Passage
from longchar.tasks.records import Record, Row, spelling
from longchar.tasks.tables import read_table, with_list_parsed

PER_LABEL = "probability_{}"
# A text with typos, as a piece for each of its characters.
Typos = Callable[[str], list[str]]
SampleScorer = Callable[[Int[np.ndarray, "sample"]], dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Output(abc.ABC):
    """A frozen dataclass of plain values, which a model stores as data.

    For an encoder head, define `head_size`, `to_head`, `loss` and `from_head`. For a decoder, set
    `is_written`, and define `to_text` and `from_text`. Every other method has a default.

    Attributes:
      metrics: those of the user's own file. Higher is better, except for "cer".
      ranking_metrics: those that need the model's outputs, and not only its predictions.
      heads: the encoder heads that can learn it.
      is_written: whether a decoder can learn it.
      is_free_text: whether what is written has any length, up to `data.target_length`.
      keeps_field_order: whether a prompt has its fields in their own order, and not sorted.
      reads_folders: whether a folder's name can be its label.
    """

    metrics: ClassVar[tuple[str, ...]]
    ranking_metrics: ClassVar[tuple[str, ...]] = ()
    heads: ClassVar[tuple[str, ...]] = ("mean", "first")
    is_written: ClassVar[bool] = False
    is_free_text: ClassVar[bool] = False
    keeps_field_order: ClassVar[bool] = False
    reads_folders: ClassVar[bool] = False

    # The user's own file.

    @classmethod
    def from_config(cls, data: DataConfig) -> Self:
        return cls()

    @classmethod
    def fields(cls, data: DataConfig) -> tuple[str, ...]:
        return data.text_columns

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        return [*map(with_list_parsed, read_table(path, data.text_columns, data.label_column))]

    @classmethod
    def read_unlabelled(cls, path: Path, fields: Sequence[str]) -> Iterator[Entry]:
        """Every row of a file to predict. A .txt file has a text on each line."""
        if format_of(path) != ".txt":
            return read_entries(path, fields, keep_blank=True)
        lines = (line.removesuffix("\n") for line in read_lines(path))
        return (Entry(str(path), (line,), None, {fields[0]: line}) for line in lines)

    @classmethod
    def source_texts(cls, row: Row) -> tuple[str, ...]:
        """Rows that share these are held out together."""
        return row.texts

    @classmethod
    def find_labels(cls, rows: Sequence[Row], data: DataConfig) -> dict[str, Any]:
        """`data.labels` or `data.label_range` for `from_config`, where the config has neither."""
        return {}

    # Labels.

    @abc.abstractmethod
    def parse(self, row: Row) -> Any:
        """The row's label as JSON could hold it, or a ValueError that says what is wrong."""

    def is_missing(self, row: Row) -> bool:
        """A split in which every label is missing can be predicted, but not scored."""
        return not spelling(str(row.label))

    def with_typos(self, record: Record, typos: Typos) -> Record:
        return Record(tuple("".join(typos(text)) for text in record.texts), record.label)

    def to_json(self, label: Any) -> Any:
        return label

    def describe(self, labels: Sequence[Any]) -> str:
        """The training labels in a line, for the log."""
        return ""

    def defaults(
        self, records: Sequence[Record], config: RunConfig, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        """Values, under dotted keys, for those that the config leaves unset."""
        return {}

    # Inputs.

    def passages(
        self, encoder: InputEncoder, inputs: Sequence[Sequence[str]]
    ) -> tuple[list[list[Passage]], int]:
        """What the model reads of each input, and how many inputs were cut."""
        examples, truncated = encoder.examples(inputs)
        return [[Passage(example)] for example in examples], truncated

    def passage_labels(
        self, passages: Sequence[Passage], label: Any, is_written: bool
    ) -> Iterable[tuple[Passage, Any]]:
        """The passages of one input to train on, each with its label."""
        return ((passage, label) for passage in passages)

    # An encoder head.

    @property
    def head_size(self) -> int:
        raise self._lacks("head_size")

    def to_head(self, label: Any) -> Sequence[float]:
        """The numbers that `loss` finds at the start of `batch.labels`."""
        raise self._lacks("to_head")

    def head_example(self, passage: Passage, label: Any) -> Example:
        return passage.example._replace(label=self.to_head(label))

    @classmethod
    def loss(cls, outputs: Float[Array, "batch ... head_size"], batch: Batch) -> Array:
        """The loss of each row, or of each target. Training minimizes their mean."""
        raise cls._lacks("loss")

    def from_head(self, outputs: Float[np.ndarray, "head_size"]) -> Any:
        raise self._lacks("from_head")

    def from_passages(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], data: DataConfig
    ) -> Any:
        """One input's prediction, from the head's outputs for each of its passages."""
        return self.from_head(outputs[0])

    def for_transformers(self) -> dict[str, Any] | None:
        """What `config.json` says of its head in transformers, if that has a class for it."""
        return None

    # A decoder.

    def to_text(self, label: Any) -> str:
        raise self._lacks("to_text")

    def from_text(self, text: str) -> Any:
        """None for a text that is no label."""
        raise self._lacks("from_text")

    @property
    def choices(self) -> tuple[str, ...]:
        """Every text that may be written, if they are few. `from_head` then gets their scores."""
        return ()

    def from_texts(self, texts: Sequence[str], log_probabilities: Sequence[float]) -> Any:
        """One input's prediction, from what was written for each of its passages."""
        return self.from_text(texts[0])

    # Probabilities.

    def probabilities(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], prediction: Any
    ) -> dict[str, Any]:
        """The "probability" of a prediction, and any `PER_LABEL` ones, from a head's outputs.

        With `choices`, a decoder's outputs are their scores. It may give a richer "prediction".
        """
        raise UserError(f"the output {type(self).__name__} has no probabilities")

    @property
    def probability_columns(self) -> tuple[str, ...]:
        return ("probability",)

    # Scores.

    @abc.abstractmethod
    def score(
        self, labels: Sequence[Any], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        """Every metric by name, from 0 to 100. `outputs` may be empty."""

    def sample_scorer(
        self, labels: Sequence[Any], predictions: Sequence[Any], outputs: Sequence[np.ndarray]
    ) -> SampleScorer:
        """`score` for any sample of these examples. One whose `score` is slow can do better."""

        def score(sample: Int[np.ndarray, "sample"]) -> dict[str, float]:
            columns = labels, predictions, outputs
            return self.score(
                *([rows[at] for at in sample] if len(rows) else [] for rows in columns)
            )

        return score

    def baseline(self, labels: Sequence[Any]) -> Any:
        """The one prediction that suits these training labels best, or None if there is none."""
        return None

    @classmethod
    def _lacks(cls, method: str) -> UserError:
        return UserError(f"the output {cls.__name__} must define {cls.__name__}.{method}")


def require_labels(rows: Sequence[Row], data: DataConfig) -> None:
    """For outputs whose every row has one label."""
    if not any(str(row.label).strip() for row in rows):
        raise UserError(f"{data.path} has no labels in a column {data.label_column!r}")
    if empty := next((row for row in rows if not str(row.label).strip()), None):
        raise UserError(f"{empty.where}: the label is empty")
    if len({spelling(str(row.label)) for row in rows}) < 2:
        raise UserError(f"every row of {data.path} has the label {rows[0].label!r}")
