"""A corpus seen as numbered windows of text, each of which fills one training row.

A window is a list of pieces, one per document that it touches. Each border between two pieces
counts as `gap` bytes, which leaves room for the extra EOS and alignment that packing needs.
"""

import abc
import bisect
import dataclasses
import hashlib
import io
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import UInt8

Text = UInt8[np.ndarray, "bytes"]

DOCUMENT = np.dtype([("start", "<i8"), ("digest", "<u8")])
HELD_OUT_SHARE = 0.05
MAX_HELD_OUT_BYTES = 4 << 20


class Reading(NamedTuple):
    """What fixes the rows that a corpus gives. Steps before `first_step` belong to other stages."""

    length: int
    gap: int
    seed: int
    batch_size: int
    first_step: int = 0


class Lane(abc.ABC):
    """An endless sequence of windows, of a corpus or of a part of one.

    Attributes:
      weight: among the lanes of its corpus.
    """

    weight = 1.0

    @abc.abstractmethod
    def window(self, row: int) -> list[Text]: ...

    @abc.abstractmethod
    def epochs(self, row: int) -> float:
        """How often the rows before this one have gone over its text."""

    def read_ahead(self, row: int) -> None:  # noqa: B027
        """Says that this row will soon be asked for."""


class Corpus(Protocol):
    def size(self, reading: Reading) -> int:
        """In bytes; 0 if the text cannot fill a window."""

    def lanes(self, reading: Reading, share: float) -> Sequence[Lane]:
        """For a corpus that fills this share of the rows."""

    def hold_out(self) -> tuple["Corpus", "FlatCorpus"]:
        """Training text and held-out text that share nothing."""

    def sample(self) -> "FlatCorpus":
        """As much of the text as is at hand."""

    def fingerprint(self) -> str:
        """Tells this text from another, wherever it is stored."""


def corpora_fingerprint(corpora: Iterable[Corpus]) -> str:
    return hashlib.sha256(" ".join(c.fingerprint() for c in corpora).encode()).hexdigest()[:32]


def write_documents(documents: Iterable[Iterable[bytes]], text: BinaryIO, index: BinaryIO) -> None:
    """Streams documents, each given as chunks, into the two arrays of a `FlatCorpus`."""
    end = 0
    for chunks in documents:
        start, digest = end, hashlib.blake2b(digest_size=8)
        for chunk in chunks:
            end += text.write(chunk)
            digest.update(chunk)
        if end > start:
            index.write(start.to_bytes(8, "little") + digest.digest())


@dataclasses.dataclass(frozen=True)
class FlatCorpus:
    """Documents laid end to end, in memory or mapped. Its windows hold every byte once."""

    text: Text
    documents: np.ndarray

    @classmethod
    def from_documents(cls, documents: Iterable[bytes]) -> Self:
        text, index = io.BytesIO(), io.BytesIO()
        write_documents(([document] for document in documents), text, index)
        return cls(
            np.frombuffer(text.getvalue(), np.uint8), np.frombuffer(index.getvalue(), DOCUMENT)
        )

    def size(self, reading: Reading) -> int:
        return self.count(reading.length, reading.gap) * reading.length

    def lanes(self, reading: Reading, share: float) -> list[Lane]:
        return [_ShuffledLane(self, reading)]

    def count(self, length: int, gap: int) -> int:
        """How many windows an epoch has; 0 if the text cannot fill one."""
        total = len(self.text) + gap * (len(self.documents) - 1)
        return -(-total // length) if len(self.text) >= length else 0

    def window(self, index: int, length: int, gap: int) -> list[Text]:
        starts, first_byte = self.documents["start"], index * length
        first = bisect.bisect(range(len(starts)), first_byte, key=lambda i: starts[i] + i * gap) - 1
        pieces = []
        for i in range(first, len(starts)):
            start, stop = first_byte - i * gap, first_byte + length - i * gap
            if stop <= starts[i]:
                break
            pieces.append(self.text[max(start, starts[i]) : min(stop, self._end(i))])
        return [piece for piece in pieces if len(piece)]

    def hold_out(self) -> tuple["FlatCorpus", "FlatCorpus"]:
        """Holds out the end of the text, less any document that training has a copy of."""
        cut = len(self.text) - min(int(HELD_OUT_SHARE * len(self.text)), MAX_HELD_OUT_BYTES)
        starts, digests = self.documents["start"], self.documents["digest"]
        first = max(bisect.bisect(starts, cut) - 1, 0)
        seen = np.zeros(len(starts) - first, bool)
        for at in range(0, first, 1 << 22):
            seen |= np.isin(digests[first:], digests[at : min(at + (1 << 22), first)])
        held_out = FlatCorpus.from_documents(
            self.text[max(cut, starts[i]) : self._end(i)].tobytes()
            for i in (first + np.flatnonzero(~seen)).tolist()
        )
        return FlatCorpus(
            self.text[:cut], self.documents[: bisect.bisect_left(starts, cut)]
        ), held_out

    def sample(self) -> "FlatCorpus":
        return self

    def document(self, index: int) -> Text:
        return self.text[self.documents["start"][index] : self._end(index)]

    def fingerprint(self) -> str:
        return f"{len(self.text)}-{hashlib.sha256(self.documents.data).hexdigest()}"

    def _end(self, document: int) -> int:
        is_last = document + 1 == len(self.documents)
        return len(self.text) if is_last else self.documents["start"][document + 1]


class _ShuffledLane(Lane):
    """Every window once, in a new order for each epoch."""

    def __init__(self, corpus: FlatCorpus, reading: Reading) -> None:
        # Imported here because it is slow to import, and only training needs it.
        import grain

        self._corpus, self._reading = corpus, reading
        self._count = corpus.count(reading.length, reading.gap)
        self._order = grain.MapDataset.range(self._count).shuffle(reading.seed).repeat()

    def window(self, row: int) -> list[Text]:
        return self._corpus.window(self._order[row], self._reading.length, self._reading.gap)

    def epochs(self, row: int) -> float:
        return row / self._count
