"""Reads any table as records. In CSV and TSV, every value stays the text that it was."""

import ast
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longchar.data.columnar import read_columnar_records
from longchar.data.files import (
    find_field,
    format_of,
    has_field,
    has_typed_records,
    is_columnar,
    read_json_records,
    read_lines,
    text_in,
)
from longchar.errors import UserError
from longchar.limits import RECORD_CHARACTERS

MAX_TITLE_LINES = 20
NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)*\.?|\.\d+)([eE][-+]?\d+)?")


class Entry(NamedTuple):
    """A record: its place, the values of the columns asked for, and all of its cells by name."""

    where: str
    texts: tuple[str, ...]
    label: Any
    cells: dict[str, Any]


class _Line(NamedTuple):
    """A line of the file, split by a separator. As a header, line 0 stands for none."""

    number: int
    separator: str
    values: list[str]


def is_table(path: Path) -> bool:
    return has_typed_records(path) or format_of(path) in (".csv", ".tsv")


def as_literal(cell: str) -> Any:
    """The list or dict that pandas or `json` has written into a cell, or else the cell."""
    if not re.fullmatch(r"\s*(\[.*\]|\{.*\})\s*", cell, re.DOTALL):
        return cell
    try:
        value = ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
    return value if isinstance(value, list | dict) else cell


def read_entries(
    path: Path,
    columns: Sequence[str],
    label: str = "",
    *,
    quoted: bool = True,
    header: Sequence[str] = (),
    keep_blank: bool = False,
) -> Iterator[Entry]:
    """The records below the first line that names `columns`. Without a `label`, that is None.

    Args:
      columns: names; or in a table without a header, numbers from 0.
      quoted: whether quotes may enclose a field. In GLUE's files they never do.
      header: the column names of a tab-separated file that has no header.
      keep_blank: whether rows with nothing in them count, and texts may be null.
    """
    if has_typed_records(path):
        yield from _typed_entries(path, columns, label, keep_blank)
        return
    csv.field_size_limit(RECORD_CHARACTERS)
    wanted = [*columns, label] if label else columns
    top = _Line(0, "\t", list(header)) if header else _find_header(path, wanted)
    skipped, separator, names = top
    where = f"{path}, line {max(skipped, 1)}"
    try:
        texts = [names.index(find_field(column, names, where)) for column in columns]
    except UserError as error:
        advice = "; if the table has no header, give its columns' numbers, from 0"
        raise UserError(f"{error}{advice if skipped else ''}") from None
    label_at = names.index(find_field(label, names, where)) if has_field(label, names) else None
    if quoted and separator == "\t":
        quoted = _quotes_enclose_fields(path, skipped, len(names))
    # A file typed as "a, b" shows it in its header. Elsewhere a leading space is part of the text.
    spaced = any(name.startswith(" ") for name in names[1:])
    keys, bare_names = _distinct(names), [*map(_bare, names)]
    # An empty line is a row only of a table with one column.
    keep = (lambda values: bool(values) or len(names) == 1) if keep_blank else _filled
    for number, values in _rows(path, skipped, separator, quoted, spaced):
        # Files that were joined repeat their header.
        if not keep(values) or (skipped and [*map(_bare, values[: len(names)])] == bare_names):
            continue
        where, values = f"{path}, line {number}", values if _filled(values) else [""] * len(names)
        if not _fits(values, len(names)):
            first = "the header" if skipped or header else "the first row"
            raise UserError(f"{where}: {len(values)} fields, but {first} has {len(names)}")
        found = None if label_at is None else values[label_at]
        yield Entry(
            where, tuple(values[i] for i in texts), found, dict(zip(keys, values, strict=False))
        )


def read_records(path: Path, columns: Sequence[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record whole, with its place. `columns` serve only to find a table's header."""
    if has_typed_records(path):
        return _typed_records(path)
    return ((entry.where, entry.cells) for entry in read_entries(path, columns))


def _typed_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    return read_columnar_records(path) if is_columnar(path) else read_json_records(path)


def _typed_entries(
    path: Path, columns: Sequence[str], label: str, keep_blank: bool
) -> Iterator[Entry]:
    # An empty cell of a spreadsheet becomes null on its way to Parquet.
    has_cells = is_columnar(path)
    for where, record in _typed_records(path):
        if has_cells and not keep_blank and all(value is None for value in record.values()):
            continue
        texts = tuple(text_in(record, name, where, keep_blank or has_cells) for name in columns)
        found = record[find_field(label, list(record), where)] if has_field(label, record) else None
        yield Entry(where, texts, found, record)


def _bare(name: str) -> str:
    return name.strip('\ufeff" ').casefold()


def _distinct(names: Sequence[str]) -> list[str]:
    """A name that recurs gets a number, as in pandas."""
    keys: dict[str, None] = {}
    for name in names:
        choices = (f"{name}.{count}" if count else name for count in itertools.count())
        keys[next(choice for choice in choices if choice not in keys)] = None
    return list(keys)


def _find_header(path: Path, columns: Sequence[str]) -> _Line:
    separators = "\t,;" if format_of(path) == ".tsv" else ",;\t"
    top = list(itertools.islice(read_lines(path), MAX_TITLE_LINES))
    lines = [
        _Line(number, separator, next(csv.reader([line], delimiter=separator)))
        for number, line in enumerate(top, 1)
        for separator in separators
        if not line.isspace()
    ]
    if not lines:
        raise UserError(f"{path} is empty")
    if all(map(str.isdecimal, columns)) and (
        numbered := _numbered_header(top, separators[0], columns)
    ):
        return numbered

    def closeness(line: _Line) -> tuple[int, int, int]:
        return sum(has_field(c, line.values) for c in columns), -line.number, len(line.values)

    # Without a full match, the closest line gives the best error.
    best = max(lines, key=closeness)
    if closeness(best)[0] > 1:
        return best
    # One name could be a value by chance. Then the real header stands above it.
    alike = [line for line in lines if line.separator == best.separator]
    below = next((line.values for line in alike if line.number > best.number), [])
    above = (line for line in alike if line.number < best.number)
    return next((line for line in above if _heads(line, best, below)), best)


def _heads(upper: _Line, lower: _Line, below: Sequence[str]) -> bool:
    """Whether `upper` is a header over the row `lower`, and not a title over a header."""
    if _filled(upper.values) < max(_filled(lower.values), 2):
        return False
    if any(NUMBER.fullmatch(value.strip()) for value in lower.values):
        return True
    numbers_begin_below = any(NUMBER.fullmatch(value.strip()) for value in below)
    is_prose = any(re.search(r"^ |\d{4}", value) for value in upper.values)
    return len(upper.values) == len(lower.values) and not (numbers_begin_below or is_prose)


def _numbered_header(top: Sequence[str], usual: str, columns: Sequence[str]) -> _Line | None:
    """The columns' numbers, unless the first row names the columns so, as pandas does."""
    tables = {}
    for separator in "\t" if usual == "\t" and set(columns) == {"0"} else "\t;,":
        rows = [row for row in csv.reader(top, delimiter=separator) if _filled(row)]
        # The last of the top lines may end inside a field.
        tables[separator] = rows[:-1] if len(top) == MAX_TITLE_LINES and rows[1:] else rows
    even = (
        s for s, rows in tables.items() if {*map(len, rows)} - {1} and len({*map(len, rows)}) == 1
    )
    first = next(iter(tables[separator := next(even, usual)]), [])
    numbers = [str(index) for index in range(len(first))]
    is_named = first in (numbers, ["", *numbers[:-1]]) or (
        set(columns) <= set(first) and not set(columns) <= set(numbers)
    )
    return None if is_named else _Line(0, separator, numbers)


def _filled(values: Sequence[str]) -> int:
    return sum(bool(value.strip()) for value in values)


def _fits(values: Sequence[str], width: int) -> bool:
    return len(values) >= width and not _filled(values[width:])


def _rows(
    path: Path, skipped: int, separator: str, quoted: bool, spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(read_lines(path), skipped, None)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=spaced
    )
    number = skipped + 1
    try:
        for values in reader:
            yield number, values
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: malformed row ({error})") from None


def _quotes_enclose_fields(path: Path, skipped: int, width: int) -> bool:
    """Spreadsheets quote fields in TSV and most data sets do not, where a quote must stay text."""

    def fitting(quoted: bool) -> dict[int, bool]:
        rows = _rows(path, skipped, "\t", quoted)
        return {number: _fits(values, width) for number, values in rows if _filled(values)}

    plain = fitting(quoted=False)
    try:
        quoted = fitting(quoted=True)
    except UserError:
        return False
    if not all(plain.values()):
        return True
    if (swallowed := plain.keys() - quoted.keys()) and all(quoted.values()):
        raise UserError(
            f"{path}, line {min(swallowed)}: it could be a row, or part of a quoted field above; "
            "save the file as CSV or JSON Lines"
        )
    return all(quoted.values())
