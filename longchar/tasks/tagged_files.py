"""Tagged text, from CoNLL files or from records. A span is a start, an end and a label."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from longchar.data.files import find_field, format_of, has_field, has_typed_records, read_lines
from longchar.data.tables import as_literal, read_records
from longchar.errors import UserError
from longchar.tasks.records import Row

log = logging.getLogger(__name__)

Span = dict[str, Any]

_USUAL_COLUMNS = ("spans", "entities", "tags", "ner_tags", "labels")
_TAG = re.compile(r"([BIELSU])-(.+)", re.IGNORECASE)
_NOT_A_WORD = re.compile(r"-DOCSTART-|# ?[\w.]+ ?= ")


def is_conll(path: Path) -> bool:
    return not has_typed_records(path) and format_of(path) != ".csv"


def read_tagged(path: Path, text_column: str, label_column: str) -> list[Row]:
    """A row's label is its spans, or "" if it has not been tagged."""
    startless: list[str] = []
    if is_conll(path):
        rows, sentences = [], list(_conll_sentences(path))
        _require_one_scheme(
            [line for sentence in sentences for line in zip(*sentence, strict=True)]
        )
        for places, words, tags in sentences:
            text = " ".join(words)
            spans = _spans(text, places, words, tags, startless) if any(tags) else ""
            rows.append(Row(places[0], (text,), spans))
    else:
        records = read_records(path, [text_column])
        rows = [_from_record(*pair, text_column, label_column, startless) for pair in records]
    if startless:
        log.warning(
            "%s: an I- tag continues no entity, and so begins one, as in conlleval (%d in all)",
            *(startless[0], len(startless)),
        )
    return rows


def _conll_sentences(path: Path) -> Iterator[tuple[list[str], list[str], list[str]]]:
    """For each word of a sentence: its place, the first column, and the last."""
    lines, width = [], 0
    for number, line in enumerate([*read_lines(path), ""], 1):
        if _NOT_A_WORD.match(line):
            continue
        if line.strip():
            columns = re.split("\t+" if "\t" in line.strip() else " +", line.strip(" \t\n"))
            if min(len(columns), 2) != (width := width or min(len(columns), 2)):
                raise UserError(f"{path}, line {number}: expected a word and its tag on every line")
            lines.append(
                (
                    f"{path}, line {number}",
                    columns[0].strip(),
                    columns[-1].strip() if width > 1 else "",
                )
            )
        elif lines:
            places, words, tags = map(list, zip(*lines, strict=True))
            yield places, words, tags
            lines = []


def _require_one_scheme(lines: Sequence[tuple[str, str, str]]) -> None:
    """Among tags such as B-PER, a bare one comes from a title, a header or a wrong column."""
    bare = [
        (place, tag) for place, _, tag in lines if not _TAG.fullmatch(tag) and tag.upper() != "O"
    ]
    if not bare or not bare[0][1]:
        return
    has_prefixes = any(_TAG.fullmatch(tag) for _, _, tag in lines)
    is_swapped = all(_TAG.fullmatch(word) or word == "O" for _, word, _ in lines)
    if has_prefixes or is_swapped:
        place, tag = bare[0]
        raise UserError(f"{place}: the last column must be O or a tag such as B-PER, not {tag!r}")


def _spans(
    text: str,
    places: Sequence[str],
    words: Sequence[str],
    tags: Sequence[str],
    startless: list[str],
) -> list[Span]:
    """From BIO, BIOES or BILOU tags. A tag without a prefix, such as NOUN, spans its one word."""
    spans: list[Span] = []
    open_label, end = None, 0
    for place, word, tag in zip(places, words, map(str.strip, tags), strict=True):
        end = (start := text.index(word, end)) + len(word)
        match = _TAG.fullmatch(tag)
        prefix, label = (match[1].upper(), match[2]) if match else ("S", tag)
        if prefix in "IEL" and label == open_label:
            spans[-1]["end"] = end
        elif tag.upper() != "O":
            spans.append({"start": start, "end": end, "label": label})
            startless += [place] if prefix in "IEL" else []
        open_label = label if prefix in "BI" else None
    return spans


def _from_record(
    where: str, record: dict[str, Any], text_column: str, label_column: str, startless: list[str]
) -> Row:
    names = list(record)
    has_tokens = not has_field(text_column, names) and has_field("tokens", names)
    text = record[find_field("tokens" if has_tokens else text_column, names, where)]
    column = next((c for c in (label_column, *_USUAL_COLUMNS) if has_field(c, names)), None)
    label = record[find_field(column, names, where)] if column else None
    label = as_literal(label) if isinstance(label, str) else label
    label = label.split() if isinstance(label, str) else label
    words = text.split() if isinstance(text, str) else text
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise UserError(f"{where}: the text is neither a string nor a list of words")
    text = text if isinstance(text, str) else " ".join(words)
    if label is None:
        return Row(where, (text,), "")
    label = label if isinstance(label, list) else [label]
    if all(isinstance(item, dict | list) for item in label):
        return Row(where, (text,), [_span(item, where) for item in label])
    if len(label) != len(words) or not all(isinstance(tag, str) for tag in label):
        raise UserError(f"{where}: expected a tag such as B-PER for each of the {len(words)} words")
    return Row(where, (text,), _spans(text, [where] * len(words), words, label, startless))


def _span(item: Any, where: str) -> Span:
    values = (
        [item.get(key) for key in ("start", "end", "label")] if isinstance(item, dict) else item
    )
    match values:
        case [int(start), int(end), str(label) | int(label)]:
            return {"start": start, "end": end, "label": str(label)}
    raise UserError(f"{where}: a span has a start, an end and a label, unlike {item!r}")
