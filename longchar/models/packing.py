"""Short texts share the encoder's rows, so that little is padding and few shapes are compiled.

Heads, decoders and losses know nothing of it: they get one text a row, from `unpacked`.
"""

import bisect
import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from longchar.batch import Batch, Example, Packed, pack, round_up
from longchar.mesh import active_mesh, row_shards
from longchar.models.attention import Encoded
from longchar.models.capacity import padded_ids
from longchar.models.config import ModelConfig
from longchar.models.front_ends import alignment, finds_borders, front_end_of, max_latents

# In latents. Attention covers a whole row, so a longer one would cost more than it saves.
SHORTEST_ROW, LONGEST_ROW = 128, 512
ROW_MULTIPLE = 64
# A row has a global slot for each of its texts, and so holds at most one text in this many latents.
_LATENTS_PER_SLOT = 8


@dataclasses.dataclass(frozen=True)
class Packer:
    """Sizes and lengths count what `Example.size` does: latents where they are known, or ids."""

    config: ModelConfig

    @property
    def unit(self) -> int:
        """The size of one latent."""
        config = self.config
        return 1 if finds_borders(config) else front_end_of(config).ids_per_latent(config)

    def can_pack(self, slots: int) -> bool:
        """Whether texts that need this many global slots can share rows."""
        return slots == 1 and not self.config.is_causal

    def fill(self, sizes: Mapping[int, int], length: int) -> list[list[int]]:
        """Rows of keys. Each row takes the largest text that still fits, until none does."""
        step = 1 if finds_borders(self.config) else alignment(self.config)
        most = self._slots(length) if self.config.has_globals else length
        waiting = collections.defaultdict(list)
        for key, size in sizes.items():
            waiting[size].append(key)
        left, rows = sorted(waiting), list[list[int]]()
        while left:
            row, room = list[int](), max(length, left[-1])
            while len(row) < most and (fitting := bisect.bisect_right(left, room)):
                row.append(waiting[size := left[fitting - 1]].pop())
                room -= round_up(size, step)
                if not waiting[size]:
                    del left[fitting - 1]
            rows.append(row)
        return rows

    def cost(self, rows: int, length: int) -> float:
        """In positions without attention, which matches the dense layers at three widths."""
        return rows * length * (1 + length / self.unit / (3 * self.config.width))

    def best_shape(
        self, groups: Sequence[Mapping[int, int]], multiple: int = ROW_MULTIPLE
    ) -> tuple[int, int]:
        """The cheapest number and length of rows that hold any one of the groups.

        The length is a `multiple` of latents. A coarse one lets like groups share a compilation.
        """
        longest = max(size for sizes in groups for size in sizes.values())
        step = multiple * self.unit
        lengths = range(max(round_up(longest, step), step), LONGEST_ROW * self.unit + 1, step)
        shapes = [(max(len(self.fill(sizes, n)) for sizes in groups), n) for n in lengths]
        return min(shapes, key=lambda shape: self.cost(*shape))

    def packed(
        self,
        texts: Sequence[Example | None],
        shape: tuple[int, int],
        groups: np.ndarray,
        own: Sequence[int],
        note_size: int = 0,
    ) -> Packed:
        """This host's part of a global batch, of which it holds the rows `own`.

        Each of `groups_of` gets rows of `shape`, or more of them if its texts do not fit.
        """
        config, (count, length), step = self.config, shape, alignment(self.config)
        examples = {at: text for at, text in enumerate(texts) if text is not None}
        filled = [
            [
                self.fill({at: examples[at].size for at in part if at in examples}, length)
                for part in device
            ]
            for device in groups.tolist()
        ]
        while count < max(len(part) for device in filled for part in device):
            count += -(-count // 4)
        spans = {at: round_up(len(text.inputs), step) for at, text in examples.items()}
        ids, latents = length, 0
        if finds_borders(config):
            every_row = (row for device in filled for part in device for row in part)
            longest = max((sum(spans[at] for at in row) for row in every_row), default=0)
            ids, latents = padded_ids(config, longest, length), length
        rows, starts = [], np.zeros(len(texts), np.int32)
        for device in np.unique(np.asarray(own) // groups[0].size):
            for number in range(count):
                for part in filled[device]:
                    row = part[number] if number < len(part) else []
                    starts[row] = number * ids + np.cumsum([0, *(spans[at] for at in row)])[:-1]
                    rows.append([_input_of(examples[at]) for at in row])
        slots = self._slots(length) if config.has_globals else 1
        shared = pack(rows, ids, 0, step, slots=slots, latents=latents, note_size=note_size)
        return Packed(shared, starts[np.asarray(own)])

    def _slots(self, length: int) -> int:
        return length // self.unit // _LATENTS_PER_SLOT


def groups_of(batch_size: int, devices: int, accumulation: int = 1) -> np.ndarray:
    """The rows of each device and micro-batch. Only these may share, so none changes device."""
    return np.arange(batch_size).reshape(devices, -1, accumulation).swapaxes(1, 2)


def _input_of(example: Example) -> Example:
    return example._replace(targets=example.targets[:0], target_positions=None, label=())


def unpacked(config: ModelConfig, shared: Encoded, batch: Batch) -> Encoded:
    """From the encoder's output for `batch.packed.rows`, what it would be for `batch`."""
    assert batch.packed
    devices = row_shards(mesh) if (mesh := active_mesh()) else 1
    (texts, ids), (rows, room) = batch.inputs.shape, shared.segments.shape
    latents = batch.room.latents if batch.room else max_latents(config, ids)

    def stretches(array: Array, starts: Array, length: int) -> Array:
        """Each device's rows are laid end to end, and read on that device."""
        at = starts.reshape(devices, -1, 1) + jnp.arange(length)
        take: Any = jax.vmap(lambda own, at: own.at[at].get(mode="clip"))
        taken = take(array.reshape(devices, -1, *array.shape[2:]), at)
        return taken.reshape(texts, length, *array.shape[2:])

    row_starts = jnp.arange(rows)[:, None] % (rows // devices) * room
    latent_of_id = stretches(shared.latent_of_id + row_starts, batch.packed.starts, ids)
    first = latent_of_id[:, :1]
    latent_of_id = jax.lax.cummax(jnp.where(batch.input_segments != 0, latent_of_id - first, -1), 1)
    is_own = jnp.arange(latents) <= latent_of_id[:, -1:]
    is_own &= stretches(shared.segments, first, latents) != 0
    values = jnp.where(is_own[..., None], stretches(shared.latents, first, latents), 0)
    return Encoded(values, is_own.astype(shared.segments.dtype), latent_of_id.clip(0))
