"""A file's rows in chunks, so that a command's memory does not grow with its input."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longchar.data.tables import Entry

ROWS_AT_ONCE = 16384
CHARACTERS_AT_ONCE = 1 << 24


def in_chunks(entries: Iterator["Entry"]) -> Iterator[list["Entry"]]:
    chunk, characters = [], 0
    for entry in entries:
        chunk.append(entry)
        characters += sum(len(str(cell)) for cell in entry.cells.values())
        if len(chunk) == ROWS_AT_ONCE or characters >= CHARACTERS_AT_ONCE:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
