"""Tagging, vectors, streaming and export, by command and from Python, on few texts and on many."""

import csv
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import python
from benchmarks.scale import plain_environment
from benchmarks.texts import sentences
from benchmarks.timing import Row, seconds_of

TAGGER, EMBEDDER = "dslim/bert-base-NER", "sentence-transformers/all-MiniLM-L6-v2"

_TWO_CALLS = """
import csv, sys, timeit, longchar
source, method, path = sys.argv[1:]
call, texts = getattr(longchar.load(source), method), [row[0] for row in csv.reader(open(path))]
print(timeit.repeat(lambda: call(texts[1:]), number=1, repeat=2))
"""


def features(byteified: Path | None) -> Iterator[Row]:
    """Nothing is compiled beforehand. The library runs with the allocator's own settings."""
    jobs = [(TAGGER, "predict", ".jsonl", 1000), (EMBEDDER, "embed", ".npy", 5000)]
    jobs += [(str(byteified), "embed", ".npy", 5000)] if byteified else []
    plain = plain_environment()

    def command(*arguments: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            settings = os.environ | {"LONGCHAR_CACHE": cache}
            return seconds_of(lambda: python("-m", "longchar", *arguments, environment=settings))

    with tempfile.TemporaryDirectory() as folder:
        for number, (source, method, suffix, many) in enumerate(jobs):
            for count in 10, many:
                with open(table := f"{folder}/texts.csv", "w", newline="") as file:
                    csv.writer(file).writerows(zip(["text", *sentences(count)]))
                output = f"--output={folder}/{number}-{count}{suffix}"
                row: Row = {"work": f"{method}, {Path(source).name}, {count:,} sentences"}
                row["command, s"] = command(method, f"--model={source}", f"--input={table}", output)
                calls = python("-c", _TWO_CALLS, source, method, table, environment=plain)
                yield row | dict(zip(("first call, s", "next, s"), json.loads(calls), strict=True))
        for number, source in enumerate((EMBEDDER, TAGGER)):
            flags = f"--model={source}", f"--output={folder}/{number}", "--format=transformers"
            yield {"work": f"export, {Path(source).name}", "command, s": command("export", *flags)}
        text = " ".join(sentences(20))
        for megabytes in 10, 1000:
            (shards := Path(folder, f"corpus{megabytes}")).mkdir()
            for shard in range(10):
                # Numbered, since copies of a held-out document are not trained on.
                numbers = range(megabytes * 10**5 // len(text))
                lines = (json.dumps({"text": f"{shard} {n} {text}"}) + "\n" for n in numbers)
                (shards / f"{shard}.jsonl").write_text("".join(lines))
            keys = f"data.path={shards}", "data.stream=always", "train.steps=20", "model.width=32"
            flags_of_run = f"--workdir={shards}-run", *(f"--config.{key}" for key in keys)
            seconds = command("train", "--config=pretrain:tiny", *flags_of_run)
            yield {"work": f"train, 20 steps streamed from {megabytes:,} MB", "command, s": seconds}
