"""Reads Parquet and Arrow files as records, a batch at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from longchar.data.files import find_field, format_of, naming_read_failures, open_stored

_BATCH_RECORDS = 256
_BUFFER_BYTES = 1 << 20

# The number of a batch's first record, and the batch.
Batches = Iterator[tuple[int, Any]]


def read_columnar_records(
    path: Path, only: str = "", skip: int = 0
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place. With `only`, no other column is read."""
    read = _parquet_batches if format_of(path) == ".parquet" else _arrow_batches
    name, done = str(path), skip

    def place() -> str:
        return f"{name}, after record {done}" if done else name

    with naming_read_failures(place), open_stored(path) as file:
        for first, batch in read(file, name, only, skip):
            if first + len(batch) <= skip:
                continue
            batch.validate(full=True)
            classes = _class_names(batch.schema.metadata or {})
            for record in batch.slice(max(skip - first, 0)).to_pylist():
                named = {key: _named(value, classes.get(key)) for key, value in record.items()}
                yield f"{name}, record {done + 1}", named
                done += 1


def _parquet_batches(file: BinaryIO, name: str, only: str, skip: int) -> Batches:
    from pyarrow import parquet

    reader = parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    columns = [find_field(only, reader.schema_arrow.names, name)] if only else None
    end = 0
    for group in range(reader.num_row_groups):
        first, end = end, end + reader.metadata.row_group(group).num_rows
        if end > skip:
            for batch in reader.iter_batches(_BATCH_RECORDS, [group], columns, use_threads=False):
                yield first, batch.replace_schema_metadata(reader.schema_arrow.metadata)
                first += len(batch)


def _arrow_batches(file: BinaryIO, name: str, only: str, skip: int) -> Batches:
    """`save_to_disk` writes Arrow's stream format, and pandas its file format."""
    from pyarrow import ipc

    is_stream, options = file.read(6) != b"ARROW1", ipc.IpcReadOptions(use_threads=False)
    file.seek(0)
    reader = (ipc.open_stream if is_stream else ipc.open_file)(file, options=options)
    columns = [find_field(only, reader.schema.names, name)] if only else reader.schema.names
    first = 0
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        yield first, batch.select(columns)
        first += len(batch)


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str] | None]:
    """Hugging Face stores a class as a number, and its name in the schema."""

    def names(feature: Any) -> list[str] | None:
        if isinstance(feature, list):
            return names(feature[0])
        if feature.get("_type") == "ClassLabel":
            return feature.get("names")
        return names(feature["feature"]) if "_type" in feature and "feature" in feature else None

    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {column: names(feature) for column, feature in features.items()}


def _named(value: Any, names: list[str] | None) -> Any:
    if not names or value is None:
        return value
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return names[value] if value >= 0 else None  # Unlabelled test sets have -1.
