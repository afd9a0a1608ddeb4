"""A table's records as a task's rows."""

import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from longchar.data.tables import NUMBER, as_literal, read_entries
from longchar.paths import to_path
from longchar.tasks.records import Row

log = logging.getLogger(__name__)

_TOTAL = re.compile(
    rf"((grand |sub)?totals?|sum|count|average|mean)?[\s:]*({NUMBER.pattern})?( rows)?",
    re.IGNORECASE,
)


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str],
    label: str = "",
    *,
    quoted: bool = True,
    header: Sequence[str] = (),
) -> Iterator[Row]:
    """The texts in `columns`, each row with its `label` if there is one. See `read_entries`."""
    for entry in read_entries(to_path(path), columns, label, quoted=quoted, header=header):
        yield Row(entry.where, entry.texts, _spelt(entry.label))


def _spelt(value: Any) -> Any:
    """A list stays one, so that it cannot pass for a word."""
    if isinstance(value, str | list):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def with_list_parsed(row: Row) -> Row:
    """A cell holds a list as the text that spells it."""
    value = as_literal(row.label) if isinstance(row.label, str) else None
    return row._replace(label=value) if isinstance(value, list) else row


def without_total(rows: list[Row]) -> list[Row]:
    """A total is a last row of only numbers or words such as "Total", with a label of its own."""
    if len(rows) < 3:
        return rows
    *others, last = rows
    looks_so = all(_TOTAL.fullmatch(str(cell).strip()) for cell in (*last.texts, last.label))
    has_text = not all(_TOTAL.fullmatch(text.strip()) for text in others[0].texts)
    if not (looks_so and has_text and all(row.label != last.label for row in others)):
        return rows
    log.info("%s is a total, and is left out", last.where)
    return others
