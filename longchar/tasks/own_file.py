"""The user's own files as a task: tables, a folder per label, or SQuAD's format."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Iterator
from typing import Any

from longchar.config import DataConfig
from longchar.data.files import read_chunks
from longchar.data.listing import find_files, refuse_mixed_splits
from longchar.errors import UserError
from longchar.paths import to_path
from longchar.tasks.folders import folder_labels
from longchar.tasks.inputs import model_texts
from longchar.tasks.outputs import OUTPUTS, Output
from longchar.tasks.records import Row
from longchar.tasks.task import Task

log = logging.getLogger(__name__)

OWN = "own"
HELD_OUT_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class FileSource:
    data: DataConfig
    kind: type[Output]

    def __call__(self, split: str, data_dir: str) -> list[Row]:
        data = self.data
        if split == "test":
            raise UserError("a labelled file has no test split; give the test file as --tasks")
        if data.eval_path:
            dev = list(self.rows(data.eval_path))
            return self._without(dev, self.training_rows()) if split == "train" else dev
        # Chosen by their text, so that copies of an example, or of a context, stay on one side.
        rows = self.training_rows()
        keys = [model_texts(self.kind.source_texts(row), data) for row in rows]
        texts = sorted(set(keys), key=lambda key: hashlib.md5(ascii(key).encode()).digest())
        held_out = set(texts[: math.ceil(HELD_OUT_SHARE * len(texts))])
        pairs = zip(rows, keys, strict=True)
        return [row for row, key in pairs if (key in held_out) != (split == "train")]

    def training_rows(self) -> list[Row]:
        return list(self.rows(self.data.path, held_out=self.data.eval_path, for_training=True))

    def rows(self, pattern: str, held_out: str = "", for_training: bool = False) -> Iterator[Row]:
        if not pattern:
            raise UserError("an export does not name its data; give a file to evaluate on")
        files, root = find_files(pattern, held_out), to_path(pattern)
        if for_training:
            refuse_mixed_splits(files, pattern, self.kind.reads_folders)
        has_folders = self.kind.reads_folders and not root.is_file()
        if has_folders and (documents := folder_labels(files, root, self.data.labels)):
            for path, label in documents.items():
                yield Row(str(path), ("".join(read_chunks(path)),), label)
            return
        for path in files:
            yield from self.kind.read(path, self.data)

    def _without(self, dev: list[Row], training: list[Row]) -> list[Row]:
        data = self.data
        held_out = {model_texts(row.texts, data) for row in dev}
        kept = [row for row in training if model_texts(row.texts, data) not in held_out]
        if len(kept) < len(training):
            overlap = f"{len(training) - len(kept)} of the {len(training)} rows of {data.path}"
            if not kept:
                raise UserError(
                    f"{overlap} are also in {data.eval_path}, which leaves none to train on; "
                    "without data.eval_path, a tenth is held out"
                )
            log.warning("%s are also in %s, and are left out of training", overlap, data.eval_path)
        return kept


def has_own_task(data: DataConfig) -> bool:
    """An export has no path, so the labels that were found in the file also tell."""
    return bool(data.labels or data.label_range or (data.label_column and not data.tasks))


def found_labels(data: DataConfig) -> dict[str, Any]:
    """The settings that record a file's labels, which the model needs after the file has gone."""
    if data.labels or data.label_range:
        return {}
    source = FileSource(data, kind := OUTPUTS[data.target])
    rows = list(source.rows(data.path)) if data.path == data.eval_path else source.training_rows()
    if not any(text.strip() for row in rows for text in row.texts):
        raise UserError(f"{data.path} has no texts")
    if not (found := kind.find_labels(rows, data)) and data.tasks:
        raise UserError(f"a file with data.target={data.target} cannot be mixed with data.tasks")
    return found


def with_labels_found(data: DataConfig) -> DataConfig:
    return data.updated(found_labels(data))


def own_task(data: DataConfig, name: str = OWN) -> Task:
    kind, file = OUTPUTS[data.target], data.path or "a labelled file"
    output, source = kind.from_config(data), FileSource(data, kind)
    return Task(name, "", kind.fields(data), output, kind.metrics, source, file=file)
