"""The input pipeline with span corruption, on one core."""

from collections.abc import Iterator

from benchmarks.timing import Row, median_seconds
from longchar.data.corpus import FlatCorpus
from longchar.data.corruption import SpanCorruption
from longchar.data.pretraining import TrainingBatches
from longchar.data.python_docs import python_docs

BATCHES, ROWS = 20, 32


def pipeline() -> Iterator[Row]:
    text = b"\n".join(python_docs()) * 16
    # C4's documents have about 2 kB.
    for size, length, span in (
        (10**6, 1024, 20),
        (10**6, 4096, 20),
        (2000, 4096, 20),
        (10**6, 252, 3),
    ):
        corpus = FlatCorpus.from_documents(text[at : at + size] for at in range(0, len(text), size))
        spans = SpanCorruption(0.15, span, length)
        batches = TrainingBatches({"": corpus}, spans, 12, 0, ROWS, range(ROWS))

        def read(batches: object = batches) -> int:
            return sum(batches[step].text_bytes.sum() for step in range(BATCHES))  # type: ignore[index]

        [seconds] = median_seconds({"": read}).values()
        name = f"{length:,} bytes, mean span {span}, documents of {size // 1000:,} kB"
        yield {"work": "Input pipeline", "contender": name, "MB/s": float(read() / seconds / 1e6)}
