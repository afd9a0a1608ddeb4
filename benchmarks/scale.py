"""Time and memory of each command that reads data, on a usual input and on ten times as much."""

import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Row
from longchar.data.python_docs import python_docs

CORPUS_MEGABYTES, TABLE_ROWS, SEGMENTED_BYTES = 30, 5000, 4000


# A process starts out with its parent's peak, so a small one stands in between.
_PEAK_OF_A_CHILD = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def plain_environment() -> dict[str, str]:
    """Without the allocator's settings, which the command makes and the library does not."""
    return {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}


def measured(*arguments: str, folder: str) -> Row:
    """Runs Python in `folder`, which is also its cache."""
    start, command = time.perf_counter(), [sys.executable, "-c", _PEAK_OF_A_CHILD, *arguments]
    environment = plain_environment() | {"LONGCHAR_CACHE": folder}
    peak = subprocess.check_output(command, cwd=folder, env=environment)
    return {"seconds": time.perf_counter() - start, "peak MB": int(peak) / 1e6}


def scale() -> Iterator[Row]:
    """The models are small and take two steps, so that what shows is the cost of the data."""
    text = b" ".join(python_docs()).decode("ascii", "ignore")
    small = "model.width=32", "model.encoder_layers=1", "model.ngram_rows=4096", "train.steps=2"
    train = "train", *(f"--config.{key}" for key in (*small, "optimizer.name=adamw"))
    for factor in 1, 10:
        megabytes, rows, size = (
            factor * n for n in (CORPUS_MEGABYTES, TABLE_ROWS, SEGMENTED_BYTES)
        )
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "corpus.txt").open("w") as corpus:
                corpus.writelines(itertools.repeat((text * 4)[: 10**6], megabytes))
            with Path(folder, "table.csv").open("w", newline="") as table:
                examples = ([text[5 * row : 5 * row + 100], row % 2] for row in range(rows))
                csv.writer(table).writerows([["text", "label"], *examples])
            pretrain = "--config=quickstart", "--workdir=a", "--config.data.path=corpus.txt"
            finetune = "--config=finetune:tiny", "--workdir=b", "--config.data.path=table.csv"
            commands = {
                f"train, {megabytes} MB of text": (*train, *pretrain),
                f"train, {rows:,} rows": (*train, *finetune),
                f"eval, {rows:,} rows": ("eval", "--model=b", "--tasks=table.csv"),
                f"predict, {rows:,} rows": ("predict", "--model=b", "--input=table.csv"),
                f"segment, {size:,} bytes": ("segment", "--model=a", text[:size]),
            }
            for name, arguments in commands.items():
                yield {"work": name} | measured("-m", "longchar", *arguments, folder=folder)
