"""Writes records as a stream, in the format that the file's name asks for."""

import csv
import functools
import gzip
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from longchar.atomic import naming_failures, replacing
from longchar.data.files import format_of
from longchar.errors import UserError
from longchar.experiments.tables import escape_formula

Records = Iterable[Mapping[str, Any]]

# Parquet has dates and decimals, which JSON has not.
_as_json = functools.partial(json.dumps, default=str)


def _json_lines(file: TextIO, columns: Sequence[str], records: Records) -> None:
    file.writelines(_as_json(record) + "\n" for record in records)


def _json_array(file: TextIO, columns: Sequence[str], records: Records) -> None:
    file.write("[")
    file.writelines(f"{',' if i else ''}\n{_as_json(record)}" for i, record in enumerate(records))
    file.write("\n]\n")


def _table(separator: str, file: TextIO, columns: Sequence[str], records: Records) -> None:
    def cell(value: Any) -> str:
        if isinstance(value, int | float | list | tuple | dict):
            return _as_json(value, ensure_ascii=False)
        return escape_formula("" if value is None else str(value))

    file.write("\ufeff")  # By which a spreadsheet knows UTF-8.
    writer = csv.writer(file, delimiter=separator)
    writer.writerow(map(cell, columns))
    writer.writerows([cell(record.get(column)) for column in columns] for record in records)


_FORMATS: dict[str, Callable[[TextIO, Sequence[str], Records], None]] = {
    ".csv": functools.partial(_table, ","),
    ".tsv": functools.partial(_table, "\t"),
    ".json": _json_array,
}
_UNWRITABLE = {".xlsx", ".xls", ".ods", ".zip", ".parquet", ".arrow", ".feather", ".zst", ".zstd"}


def require_writable_format(path: Path | None) -> None:
    if path and {format_of(path), path.suffix.lower()} & _UNWRITABLE:
        raise UserError(f"cannot write {path}; end its name in .csv, .tsv, .json or .jsonl")


def write_records(path: Path | None, columns: Sequence[str], records: Records) -> None:
    """JSON Lines unless the name says otherwise, and to standard output without a name."""
    if not path:
        with naming_failures("standard output"):
            _json_lines(sys.stdout, columns, records)
            sys.stdout.flush()
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        replacing(path) as draft,
        opener(draft, "wt", encoding="utf-8", errors="replace", newline="") as file,
    ):
        _FORMATS.get(format_of(path), _json_lines)(file, columns, records)
