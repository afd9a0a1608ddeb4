"""A corpus that is read where it lies, with no copy and no pass over it beforehand.

Its shards are dealt out to a fixed number of lanes. A lane reads its shards one after another, in a
new order for each epoch, and shuffles the windows of each block of a few megabytes. So its rows
depend on the seed alone, and not on which host asks for them.
"""

import bisect
import concurrent.futures
import dataclasses
import hashlib
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from longchar.data.corpus import (
    HELD_OUT_SHARE,
    MAX_HELD_OUT_BYTES,
    FlatCorpus,
    Lane,
    Reading,
    Text,
)
from longchar.data.shards import Shard
from longchar.errors import UserError

# A run's batches depend on these.
LANES = 32
_BLOCK_BYTES_IN_ALL = 128 << 20
_BLOCK_BYTES = 1 << 19, 4 << 20

READERS = concurrent.futures.ThreadPoolExecutor(LANES, "longchar-reader")


def is_worth_streaming(shards: Sequence[Shard]) -> bool:
    """Fewer shards would shuffle poorly, and a small corpus is quickly copied."""
    is_large = len(shards) >= 8 and sum(shard.size for shard in shards) >= 256 << 20
    return is_large or sum(shard.has_records for shard in shards) >= 64


@dataclasses.dataclass(frozen=True)
class StreamedCorpus:
    """`excluded` has the digests of held-out documents."""

    shards: Sequence[Shard]
    excluded: frozenset[int] = frozenset()

    def size(self, reading: Reading) -> int:
        return sum(shard.size for shard in self.shards)

    def lanes(self, reading: Reading, share: float) -> list[Lane]:
        # No more than will each get about as much as the largest shard.
        fillable = round(self.size(reading) / max(shard.size for shard in self.shards))
        count = max(min(round(share * min(LANES, reading.batch_size)), fillable), 1)
        block_bytes = int(np.clip(_BLOCK_BYTES_IN_ALL * share / count, *_BLOCK_BYTES))
        lanes: list[Lane] = []
        for number, shards in enumerate(_dealt(self.shards, count)):
            lanes.append(lane := StreamLane(shards, self.excluded, reading, number, block_bytes))
            # Rounded, so that lanes of nearly one size divide evenly among the hosts.
            lane.weight = round(10 * count * sum(s.size for s in shards) / self.size(reading))
        return lanes

    def hold_out(self) -> tuple["StreamedCorpus", FlatCorpus]:
        """Holds out the start of the last shard, since its end may be gigabytes away."""
        stored = sum(shard.size for shard in self.shards)
        held_out, used_up = self._last_text(min(HELD_OUT_SHARE * stored, MAX_HELD_OUT_BYTES))
        rest = dataclasses.replace(self, shards=self.shards[: len(self.shards) - used_up])
        return rest.without(held_out), held_out

    def without(self, held_out: FlatCorpus) -> "StreamedCorpus":
        digests = held_out.documents["digest"].tolist()
        return dataclasses.replace(self, excluded=self.excluded.union(digests))

    def sample(self) -> FlatCorpus:
        return self._last_text(MAX_HELD_OUT_BYTES)[0]

    def fingerprint(self) -> str:
        """The shards' sizes, since there is no pass over their text."""
        return hashlib.sha256(repr([shard.size for shard in self.shards]).encode()).hexdigest()

    def _last_text(self, wanted: float) -> tuple[FlatCorpus, int]:
        """About `wanted` bytes from the last shards, and how many of those it takes whole."""
        pieces: list[bytes] = []
        for used_up, shard in enumerate(reversed(self.shards)):
            for piece in shard.pieces(0):
                if wanted <= 0:
                    return FlatCorpus.from_documents(pieces), used_up
                pieces.append(piece)
                wanted -= len(piece)
        return FlatCorpus.from_documents(pieces), len(self.shards)


def _dealt(shards: Sequence[Shard], count: int) -> list[list[Shard]]:
    """Each shard, from the largest down, goes to the lane that has least."""
    lanes: list[list[Shard]] = [[] for _ in range(count)]
    loads = [(0, lane) for lane in range(count)]
    for shard in sorted(shards, key=lambda shard: -shard.size):
        load, lane = loads[0]
        heapq.heapreplace(loads, (load + shard.size, lane))
        lanes[lane].append(shard)
    return lanes


class Bookmark(NamedTuple):
    """Where a block starts: after so many rows and shards, and so many pieces of the next shard."""

    row: int = 0
    shards: int = 0
    pieces: int = 0


class _Block(NamedTuple):
    text: FlatCorpus
    order: Sequence[int]
    end: Bookmark


class StreamLane(Lane):
    """Quick for rows in order. For any other, it reads on from the last bookmark before it."""

    def __init__(
        self,
        shards: Sequence[Shard],
        excluded: frozenset[int],
        reading: Reading,
        number: int,
        block_bytes: int,
    ) -> None:
        self._shards, self._excluded, self._reading = shards, excluded, reading
        self._seed = reading.seed, reading.first_step, number
        self._block_bytes = max(block_bytes, 64 * reading.length)
        self._bookmarks = [Bookmark()]
        self._block: _Block | None = None

    def bookmark(self, row: int) -> Bookmark:
        return self._bookmarks[bisect.bisect(self._bookmarks, row, key=lambda b: b.row) - 1]

    def add_bookmark(self, bookmark: Bookmark) -> None:
        if self.bookmark(bookmark.row) != bookmark:
            bisect.insort(self._bookmarks, bookmark)

    def epochs(self, row: int) -> float:
        return self.bookmark(row).shards / len(self._shards)

    def read_ahead(self, row: int) -> None:
        start, block = self.bookmark(row), self._block
        if block is None or row < block.end.row - len(block.order) or start.row > block.end.row:
            self._block = _Block(FlatCorpus.from_documents([]), (), start)
            self._blocks = self._blocks_from(start)
            self._coming = READERS.submit(next, self._blocks)

    def window(self, row: int) -> list[Text]:
        self.read_ahead(row)
        assert self._block
        while row >= self._block.end.row:
            self._block = self._coming.result()
            self._coming = READERS.submit(next, self._blocks)
            self.add_bookmark(self._block.end)
        text, order, end = self._block
        return text.window(order[row - end.row], self._reading.length, self._reading.gap)

    def _blocks_from(self, start: Bookmark) -> Iterator[_Block]:
        row, last_with_text = start.row, start.shards
        for pieces, shards, taken in self._texts_from(start):
            text = self._allowed(FlatCorpus.from_documents(pieces))
            pieces.clear()
            count = text.count(self._reading.length, self._reading.gap) or min(len(text.text), 1)
            if count:
                last_with_text = shards
            elif shards > last_with_text + 2 * len(self._shards):
                raise UserError(f"{self._shards[0].path} has no text that is not held out")
            order = np.random.default_rng((*self._seed, 1, row)).permutation(count).tolist()
            yield _Block(text, order, Bookmark(row := row + count, shards, taken))

    def _texts_from(self, start: Bookmark) -> Iterator[tuple[list[bytes], int, int]]:
        """Each block's pieces, and the shards and pieces read so far. An epoch ends a block."""
        pieces: list[bytes] = []
        size = 0
        for done in itertools.count(start.shards):
            epoch, place = divmod(done, len(self._shards))
            order = np.random.default_rng((*self._seed, 0, epoch)).permutation(len(self._shards))
            skip = start.pieces if done == start.shards else 0
            for taken, piece in enumerate(self._shards[order.item(place)].pieces(skip), skip + 1):
                pieces.append(piece)
                if (size := size + len(piece)) >= self._block_bytes:
                    yield pieces, done, taken
                    pieces, size = [], 0
            if place + 1 == len(self._shards):
                yield pieces, done + 1, 0
                pieces, size = [], 0

    def _allowed(self, text: FlatCorpus) -> FlatCorpus:
        digests = text.documents["digest"].tolist()
        if self._excluded.isdisjoint(digests):
            return text
        allowed = (at for at, digest in enumerate(digests) if digest not in self._excluded)
        return FlatCorpus.from_documents(text.document(at).tobytes() for at in allowed)
