"""Reads files as a stream: compressed or not, in UTF-8 or marked UTF-16."""

import contextlib
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import webencodings

from longchar.errors import UserError
from longchar.limits import JSON_CHARACTERS, RECORD_CHARACTERS
from longchar.paths import is_remote

_CHUNK_BYTES = 1 << 20
_REQUEST_BYTES = 4 << 20

_listeners: list[list[Path]] = []


@contextlib.contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """Gives a list of the files that are read meanwhile."""
    paths: list[Path] = []
    _listeners.append(paths)
    try:
        yield paths
    finally:
        _listeners.pop()


@contextlib.contextmanager
def naming_read_failures(place: Callable[[], str]) -> Iterator[None]:
    """The clients for buckets and the hub have already retried by the time that they raise."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each client and decompressor has classes of its own.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise UserError(f"cannot read {place()}: {cause}") from None


def open_stored(path: Any) -> BinaryIO:
    for paths in _listeners:
        paths.append(path)
    if is_remote(path):
        return path.open("rb", block_size=_REQUEST_BYTES, cache_type="readahead")
    return path.open("rb")


def format_of(path: Path) -> str:
    """The suffix that says what a file holds: ".jsonl" for "A.JSONL.GZ"."""
    return Path(re.sub(r"\.(gz|zstd?)$", "", path.name.lower())).suffix


def is_json(path: Path) -> bool:
    return format_of(path) in (".jsonl", ".ndjson", ".json")


def is_columnar(path: Path) -> bool:
    return format_of(path) in (".parquet", ".arrow", ".feather")


def has_typed_records(path: Path) -> bool:
    """Whether its values come as strings, numbers and lists, and not all as text."""
    return is_json(path) or is_columnar(path)


def _decompressed(stored: BinaryIO, suffix: str) -> Any:
    if suffix in (".zst", ".zstd"):
        import pyarrow

        return pyarrow.CompressedInputStream(stored, "zstd")
    return gzip.open(stored) if suffix == ".gz" else stored


def read_chunks(path: Path) -> Iterator[str]:
    """The file's text, without a byte-order mark, and with every line ending as a line feed."""
    if format_of(path) in (".zip", ".tar", ".tgz"):
        raise UserError(f"{path} is an archive; unpack it, and give the folder")
    if format_of(path) in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a workbook; save its sheet as CSV, in UTF-8")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    lines_read = 0

    def place() -> str:
        return f"{path}, after line {lines_read}" if lines_read else str(path)

    with naming_read_failures(place), open_stored(path) as stored:
        file = _decompressed(stored, path.suffix.lower())
        raw = iter(lambda: file.read(_CHUNK_BYTES), b"")
        try:
            for chunk in webencodings.iter_decode(raw, "utf-8", errors="strict")[0]:
                yield (text := newlines.decode(chunk))
                lines_read += text.count("\n")
        except UnicodeDecodeError as error:
            line = lines_read + error.object.count(b"\n", 0, error.start) + 1
            raise UserError(f"{path}, line {line}: not UTF-8 text; save it as UTF-8") from None
    yield newlines.decode("", final=True)


def read_lines(path: Path) -> Iterator[str]:
    """Each line with its line feed. Other Unicode separators stay inside their line."""
    return _lines(read_chunks(path), path, RECORD_CHARACTERS)


def _lines(chunks: Iterable[str], path: Path, longest: int) -> Iterator[str]:
    pending: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for line in ended:
            yield "".join([*pending, line, "\n"])
            pending = []
        pending.append(rest)
        number += len(ended)
        if sum(map(len, pending)) > longest:
            raise UserError(f"{path}, line {number}: over {longest:,} characters long")
    if last := "".join(pending):
        yield last


def read_json_records(path: Path, skip: int = 0) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of JSON Lines, of an array, or of one object's "data"; each with its place."""
    for where, record in _json_values(path, skip):
        if not isinstance(record, dict):
            raise UserError(f"{where}: expected a JSON object")
        yield where, record


def _json_values(path: Path, skip: int) -> Iterator[tuple[str, Any]]:
    # The opening is kept, since fetching it again would take another request.
    rest, opening, name = read_chunks(path), list[str](), str(path)

    def peek() -> Iterator[str]:
        yield from opening.copy()
        for chunk in rest:
            opening.append(chunk)
            yield chunk

    is_one_document = _is_one_document(peek, path)
    chunks = itertools.chain(opening, rest)
    if is_one_document:
        whole = _parsed(_whole_text(chunks, path), path, 0)
        records = whole.get("data", [whole]) if isinstance(whole, dict) else whole
        records = records if isinstance(records, list) else [whole]
        for number, record in enumerate(records[skip:], skip + 1):
            yield f"{name}, record {number}", record
        return
    lines = enumerate(_lines(chunks, path, RECORD_CHARACTERS), 1)
    for number, line in itertools.islice((n for n in lines if not n[1].isspace()), skip, None):
        yield f"{name}, line {number}", _parsed(line.rstrip(), path, number - 1)


def _is_one_document(chunks: Callable[[], Iterator[str]], path: Path) -> bool:
    """An array is, and so is a `.json` file unless it opens with two lines of JSON Lines."""
    opening = next((chunk.lstrip()[0] for chunk in chunks() if chunk.strip()), "")
    if opening != "{" or format_of(path) != ".json":
        return opening == "["
    lines = filter(None, map(str.strip, _lines(chunks(), path, JSON_CHARACTERS)))
    return not (next(lines).endswith("}") and next(lines, "").startswith("{"))


def _whole_text(chunks: Iterable[str], path: Path) -> str:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        if (size := size + len(chunk)) > JSON_CHARACTERS:
            raise UserError(
                f"{path} has over {JSON_CHARACTERS:,} characters; save it as JSON Lines"
            )
    return "".join(parts)


def _parsed(text: str, path: Path, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, cause = lines_before + getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise UserError(f"{path}, line {line}: not JSON ({cause})") from None


def has_field(name: str, fields: Iterable[str]) -> bool:
    return bool(name) and name.strip().casefold() in (field.strip().casefold() for field in fields)


def find_field(name: str, fields: list[str], where: str) -> str:
    """The field that `name` means, whatever its letter case and surrounding spaces."""
    alike = [field for field in fields if field.strip().casefold() == name.strip().casefold()]
    matches = [field for field in alike if field == name] or alike
    if len(matches) != 1:
        count = "more than one" if matches else "no"
        raise UserError(f"{where}: {count} field {name!r} among {fields}")
    return matches[0]


def text_in(record: dict[str, Any], field: str, where: str, may_be_null: bool = False) -> str:
    text = record[field if field in record else find_field(field, list(record), where)]
    if not isinstance(text, str) and not (may_be_null and text is None):
        raise UserError(f"{where}: the field {field!r} is not a string")
    return text or ""
