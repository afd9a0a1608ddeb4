"""Writes a corpus for byteifying, from GLUE's training sets and any other text files.

  python -m benchmarks.unlabelled --data_dir=glue_data --output=corpus.jsonl more_text/*.txt

A row or a line that shares eight words in a row with one of GLUE's dev or test sentences is left
out, and so is one that is such a sentence.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from longchar.data.files import read_lines
from longchar.tasks.glue import GLUE

_RUN = 8
_DOCUMENT_CHARACTERS = 2000


def word_runs(text: str) -> set[int]:
    words = re.findall(r"\w+", text.lower())
    return {hash(tuple(words[at : at + _RUN])) for at in range(max(len(words) - _RUN + 1, 1))}


def glue_rows(data_dirs: Sequence[Path], split: str, file: str) -> Iterator[Sequence[str]]:
    for folder in data_dirs:
        for task in GLUE:
            if (folder / task.source.folder / file).exists():  # type: ignore[attr-defined]
                yield from (record.texts for record in task.read(split, str(folder)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.unlabelled", description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--data_dir", type=Path, action="append", required=True)
    parser.add_argument("--output", type=Path, required=True)
    flags = parser.parse_args()
    held_out: set[int] = set()
    for split, file in ("validation", "dev.tsv"), ("test", "test.tsv"):
        for texts in glue_rows(flags.data_dir, split, file):
            held_out.update(*map(word_runs, texts))

    def is_allowed(text: str) -> bool:
        return held_out.isdisjoint(word_runs(text))

    # SST-2 has every phrase of a sentence as a row, and the short ones would swamp the rest.
    rows = (
        row
        for row in glue_rows(flags.data_dir, "train", "train.tsv")
        if len(row) > 1 or row[0].strip()[-1] in ".?!"
    )
    documents = list(dict.fromkeys(" ".join(row) for row in rows if all(map(is_allowed, row))))
    for path in flags.files:
        documents.append("")
        for line in filter(is_allowed, read_lines(path)):
            if len(documents[-1]) > _DOCUMENT_CHARACTERS:
                documents.append("")
            documents[-1] += line.strip() + " "
    # The end of a corpus is held out, and should be like the rest.
    random.Random(0).shuffle(documents)
    flags.output.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


if __name__ == "__main__":
    main()
