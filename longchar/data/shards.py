"""A corpus as it is stored: parts that can each be read from front to back."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from longchar.data.columnar import read_columnar_records
from longchar.data.files import is_columnar, is_json, read_chunks, read_json_records, text_in
from longchar.data.listing import file_sizes, is_published, refuse_mixed_splits
from longchar.data.tables import is_table, read_entries


class Shard(NamedTuple):
    """A file, or a stretch of one.

    Attributes:
      size: in bytes, as stored.
      pieces: its text, after skipping a number of pieces.
      has_records: whether each piece is a document. Otherwise they make up one.
      selection: what tells it from other readings of the same file.
    """

    path: Path
    size: int
    pieces: Callable[[int], Iterator[bytes]]
    has_records: bool
    selection: str

    def documents(self) -> Iterator[Iterable[bytes]]:
        if self.has_records:
            yield from ([piece] for piece in self.pieces(0))
        else:
            yield self.pieces(0)


def file_shards(pattern: str, field: str, held_out: str = "") -> list[Shard]:
    sizes = file_sizes(pattern, held_out)
    if is_published(sizes):
        refuse_mixed_splits(list(sizes), pattern, has_documents=True)
    return [
        Shard(path, size, functools.partial(_pieces, path, field), is_table(path), field)
        for path, size in sizes.items()
    ]


def _pieces(path: Path, field: str, skip: int) -> Iterator[bytes]:
    texts: Iterator[str]
    if is_json(path):
        texts = (text_in(record, field, where) for where, record in read_json_records(path, skip))
    elif is_columnar(path):
        records = read_columnar_records(path, field, skip)
        texts = (text_in(record, field, where, may_be_null=True) for where, record in records)
    elif is_table(path):
        texts = itertools.islice((row.texts[0] for row in read_entries(path, [field])), skip, None)
    else:
        texts = itertools.islice(read_chunks(path), skip, None)
    return (text.encode(errors="replace") for text in texts)
