"""Which texts go in which batch, and in what shape. Padding costs time, and so does each shape."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from longchar.batch import Example, bucket, round_up
from longchar.mesh import SEQUENCE, row_shards
from longchar.models.capacity import padded_ids
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders
from longchar.models.packing import LONGEST_ROW, SHORTEST_ROW, Packer
from longchar.platforms import on_cpu

TOKENS_PER_DEVICE = 8192
# A compilation takes about as long as this many weights applied to one token.
_COMPILATION_COST = 1e12
_COMPILATION_COST_ON_ACCELERATOR = 1e15
# A few texts are packed if so many such calls would repay one more compilation.
_CALLS = 200
# Up to here, an accelerator pads to a power of two.
_COARSE_LENGTHS = 16384
# For longer outputs the decoder is most of the work.
_SHORT_OUTPUT = 32
# Buckets cost about this much more than their padded texts, in compilations and empty rows.
_BUCKETS_WASTE = 1.25

Indices = Int[np.ndarray, "texts"]


class Shaped(NamedTuple):
    """A batch's texts, with -1 for an empty row, and its padded lengths.

    `shared` is the number and the length of the encoder's rows on a device, if texts share them.
    """

    indices: Indices
    ids: int
    targets: int
    latents: int = 0
    shared: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Batcher:
    """For a program that makes `copies` of each row, and decodes `decoded` positions for each."""

    config: ModelConfig
    mesh: Mesh
    weights: int
    tokens_per_device: int = TOKENS_PER_DEVICE
    copies: int = 1
    decoded: int = 0

    def batches(self, examples: Sequence[Example], packs: bool = False) -> Iterator[Shaped]:
        """With `packs`, short texts share rows wherever that saves enough."""
        left = {index: example.size for index, example in enumerate(examples)}
        targets = max((len(example.targets) for example in examples), default=0)
        packs &= self.decoded + targets <= _SHORT_OUTPUT and self.mesh.shape[SEQUENCE] == 1
        for latents in (SHORTEST_ROW, LONGEST_ROW) if packs else ():
            sizes = _without_outliers(left, latents * Packer(self.config).unit)
            if packed := self._packed(examples, sizes, _padded(targets, smallest=8)):
                left = {index: size for index, size in left.items() if index not in sizes}
                yield from packed
        yield from self._bucketed(examples, left)

    def batch_size(self, count: int, row_tokens: int) -> int:
        devices, most_rows = row_shards(self.mesh), self._tokens // row_tokens
        if on_cpu():  # An accelerator would rather run empty rows than compile another size.
            most_rows = min(most_rows, bucket(-(-count // devices), smallest=1))
        return devices * max(most_rows, 1)

    @property
    def _tokens(self) -> int:
        """A CPU is quicker on fewer, unless a long output makes it read the weights many times."""
        halves = on_cpu() and self.decoded <= _SHORT_OUTPUT
        return self.tokens_per_device // 2 if halves else self.tokens_per_device

    def _packed(
        self, examples: Sequence[Example], sizes: dict[int, int], targets: int
    ) -> list[Shaped]:
        """No batches, if these texts are better off with a row each."""
        packer, devices = Packer(self.config), row_shards(self.mesh)
        are_few = sum(sizes.values()) <= devices * self.tokens_per_device
        if are_few and not self._are_mostly_padding(sizes.values()):
            return []
        # Calls with few texts come again and again, and coarser shapes are compiled less often.
        rounded = functools.partial(_rounded, steps=4 if are_few else 8)
        _, length = packer.best_shape([sizes])
        rows, longest = packer.fill(sizes, length), _padded(max(sizes.values()))
        alone = sum(packer.cost(1, _padded(size)) for size in sizes.values())
        # Both the shared rows and the unpacked texts must fit. These hold fewer activations.
        room = max(3 * self._tokens // self._row_tokens(longest, targets), 1)
        parts = max(len(rows) / max(self._tokens // length, 1), len(sizes) / room)
        if parts > len(rows) or packer.cost(len(rows), length) > _BUCKETS_WASTE * alone:
            return []
        # Rows that rounding adds are paid for anyway, so they are filled.
        count = rounded(math.ceil(len(rows) / round_up(math.ceil(parts), devices)))
        parts = round_up(math.ceil(len(rows) / count), devices)
        # Dealing the rows out in turn gives each device about as many texts.
        dealt = [[*itertools.chain(*rows[part::parts])] for part in range(parts)]
        most = rounded(max(map(len, dealt)))
        table = np.array([part + [-1] * (most - len(part)) for part in dealt], np.int32)
        return [
            self._shaped(examples, indices, longest, targets)._replace(shared=(count, length))
            for indices in table.reshape(-1, devices * most)
        ]

    def _are_mostly_padding(self, sizes: Collection[int]) -> bool:
        """With a row each, and so much of it that a CPU would notice."""
        beyond_half = len(sizes) * _padded(max(sizes, default=0)) - 2 * sum(sizes)
        return on_cpu() and beyond_half * self.weights > _COMPILATION_COST / _CALLS

    def _row_tokens(self, length: int, targets: int) -> int:
        # A decoded position holds less memory, and each step reads all the weights again.
        return self.copies * (length + targets + self.decoded // 4)

    def _bucketed(self, examples: Sequence[Example], sizes: dict[int, int]) -> Iterator[Shaped]:
        """One text a row. A bucket has one shape."""
        left = np.array(sorted(sizes, key=lambda index: -sizes[index]), np.int32)
        for length, shorter in self._buckets(sorted(sizes.values(), reverse=True)):
            if (count := len(left) - shorter) <= 0:
                continue
            longest_target = max(len(examples[index].targets) for index in left.tolist())
            targets = length if self.config.is_causal else _padded(longest_target, smallest=8)
            size = self.batch_size(count, self._row_tokens(length, targets))
            # Shorter examples fill the last batch, whose rows are paid for anyway.
            taken, left = np.split(left, [round_up(count, size)])
            shaped = self._shaped(examples, taken, length, targets)
            # Texts of one length tend to finish decoding together, and so do one task's labels.
            for part in in_batches(taken if self.decoded > _SHORT_OUTPUT else np.sort(taken), size):
                yield shaped._replace(indices=part)

    def _shaped(
        self, examples: Sequence[Example], indices: Indices, length: int, targets: int
    ) -> Shaped:
        if not finds_borders(self.config):
            return Shaped(indices, length, targets)
        longest = max((len(examples[index].inputs) for index in indices if index >= 0), default=0)
        return Shaped(indices, padded_ids(self.config, longest, length), targets, length)

    def _buckets(self, falling_lengths: list[int]) -> list[tuple[int, int]]:
        """Padded lengths, each with how many examples it leaves for the shorter ones.

        A group joins a longer one if that is cheaper than compiling.
        """
        cost = _COMPILATION_COST if on_cpu() else _COMPILATION_COST_ON_ACCELERATOR * self.mesh.size
        buckets: list[tuple[int, int]] = []
        shorter = len(falling_lengths)
        for length, run in itertools.groupby(falling_lengths, _padded):
            shorter -= (count := len(list(run)))
            if buckets and count * (buckets[-1][0] - length) * self.weights < cost:
                length, _ = buckets.pop()
            buckets.append((length, shorter))
        return buckets


def in_batches(indices: Indices, size: int) -> Int[np.ndarray, "batches size"]:
    return np.pad(indices, (0, -len(indices) % size), constant_values=-1).reshape(-1, size)


def _without_outliers(sizes: dict[int, int], limit: int) -> dict[int, int]:
    """Those within the limit, less any far above their mean, to which all would be padded."""
    within = [size for size in sizes.values() if size <= limit]
    limit = min(limit, _padded(4 * sum(within) // max(len(within), 1)))
    return {index: size for index, size in sizes.items() if size <= limit}


def _padded(length: int, smallest: int = 32) -> int:
    if on_cpu() or length > _COARSE_LENGTHS:
        return bucket(length, smallest)
    return max(smallest, 1 << max(length - 1, 0).bit_length())


def _rounded(count: int, steps: int) -> int:
    """Up to one of `steps` between powers of two, so that like sets of texts get the same shape."""
    step = max((1 << count.bit_length()) // (2 * steps), 1)
    return round_up(count, step) if on_cpu() else _padded(count, 1)
