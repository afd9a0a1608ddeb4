"""Runs a program on each example exactly once, on any number of devices and hosts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from tqdm import tqdm

from longchar.batch import Batch, Example, pack
from longchar.cluster import exit_if_preempted
from longchar.inference import programs
from longchar.inference.batching import TOKENS_PER_DEVICE, Batcher, Shaped, in_batches
from longchar.mesh import local_rows, replicated, row_shards, to_devices
from longchar.models.capacity import padded_ids, require_lengths, with_global_slots
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders
from longchar.models.packing import Packer, groups_of
from longchar.models.transformer import Transformer, kinds_of
from longchar.terminal import activity, bar_has_moved

_IDS_IN_A_ROW, _BORDERS_IN_A_ROW = 1024, 256


def _whole(row: Any) -> Any:
    return row


@dataclasses.dataclass(frozen=True)
class Runner:
    """Weights on a mesh. With several hosts, all must make the same calls, and all get results."""

    config: ModelConfig
    params: Any
    mesh: Mesh
    tokens_per_device: int = TOKENS_PER_DEVICE

    def map(
        self,
        program: Callable[..., Any],
        examples: Sequence[Example],
        *options: Any,
        seed: int = 0,
        copies: int = 1,
        decoded: int = 0,
        packs: bool = False,
        trim: Callable[[Any], Any] = _whole,
    ) -> list[Any]:
        """Each example's row of the results, padding included, in the order of `examples`.

        To size its batches, say how many `copies` of a row the program makes, and how many
        positions it decodes for each. With `packs`, short texts share the encoder's rows, so the
        program must reach the encoder only through `encode`. `trim` is applied to each row as it
        arrives, so that padding need not be kept.
        """
        examples = self.with_borders(examples)
        for example in examples:
            lengths = len(example.inputs), len(example.targets) + decoded
            require_lengths(self.config, *lengths, example.size)
        examples, slots = with_global_slots(self.config, self._with_notes(examples))
        label_size = max((len(example.label) for example in examples), default=0) or 1
        packs &= Packer(self.config).can_pack(slots)
        batches = self._batcher(copies, decoded).batches(examples, packs)
        sizes = {"slots": slots, "label_size": label_size}
        if examples and examples[0].notes is not None:
            sizes["note_size"] = examples[0].notes.shape[1]
        return self._run(
            program, options, [[one] for one in examples], batches, seed, trim, **sizes
        )

    def with_borders(self, examples: Sequence[Example]) -> list[Example]:
        """The examples with their borders, if the front end finds its own."""
        done = list(examples)
        if not finds_borders(self.config):
            return done
        lacking = [index for index, example in enumerate(done) if example.borders is None]
        for index in lacking:
            require_lengths(self.config, len(done[index].inputs))
        sizes = {index: len(done[index].inputs) for index in lacking}
        rows, groups = _packed(sizes, _IDS_IN_A_ROW)
        packed = [[Example(done[index].inputs) for index in row] for row in rows]
        batches = [
            Shaped(part, room, 0)
            for room, group in groups.items()
            for part in in_batches(group, self._batcher().batch_size(len(group), room))
        ]
        results = self._run(programs.borders, (), packed, batches)
        for index, borders in _unpacked(rows, sizes, results):
            done[index] = done[index]._replace(borders=borders)
        return done

    def _with_notes(self, examples: Sequence[Example]) -> list[Example]:
        done = list(examples)
        if not finds_borders(self.config):
            return done
        bare = [Example(example.inputs, borders=example.borders) for example in done]
        sizes = {at: int(np.count_nonzero(np.asarray(one.borders))) for at, one in enumerate(bare)}
        rows, groups = _packed(sizes, _BORDERS_IN_A_ROW)
        packed, batches = [[bare[index] for index in row] for row in rows], list[Shaped]()
        for room, group in groups.items():
            longest = max(sum(len(example.inputs) for example in packed[row]) for row in group)
            ids = padded_ids(self.config, longest, room)
            size = self._batcher().batch_size(len(group), room)
            batches += [Shaped(part, ids, 0, room) for part in in_batches(group, size)]
        for index, notes in _unpacked(rows, sizes, self._run(programs.notes, (), packed, batches)):
            done[index] = done[index]._replace(notes=notes)
        return done

    def _run(
        self,
        program: Callable[..., Any],
        options: tuple[Any, ...],
        rows: Sequence[Sequence[Example]],
        batches: Iterable[Shaped],
        seed: int = 0,
        trim: Callable[[Any], Any] = _whole,
        **sizes: int,
    ) -> list[Any]:
        results: list[Any] = [None] * len(rows)
        compiled = _compiled(program, self.config, options, self.mesh, kinds_of(self.config))

        def launch(shaped: Shaped) -> Any:
            exit_if_preempted()
            batch = to_devices(self.mesh, self._local_batch(rows, shaped, **sizes))
            return shaped.indices, compiled(self.params, *batch, seed)

        launched = map(launch, batches)
        # Results are read one batch late, so that the devices do not wait for the host.
        with_next: Any = itertools.pairwise(itertools.chain(launched, [None]))
        progress = tqdm(
            total=(texts := sum(map(len, rows))), unit="text", leave=False, delay=3, disable=None
        )
        done = 0
        with jax.set_mesh(self.mesh), progress, activity("compiling the model") as report:
            for (indices, outputs), _ in with_next:
                arrays, structure = jax.tree.flatten(jax.device_get(outputs))
                for index, *row in zip(indices, *arrays, strict=True):
                    if index >= 0:
                        results[index] = trim(jax.tree.unflatten(structure, row))
                        progress.update(len(rows[index]))
                        done += len(rows[index])
                report(f"running the model, at text {done:,} of {texts:,}")
                if not progress.disable:
                    bar_has_moved()
        return results

    def _local_batch(
        self, rows: Sequence[Sequence[Example]], shaped: Shaped, note_size: int = 0, **sizes: int
    ) -> tuple[Batch, np.ndarray]:
        indices, ids, targets, latents, shared = shaped
        own = local_rows(self.mesh, len(indices))
        local = [rows[index] if index >= 0 else [] for index in indices[own]]
        plain = functools.partial(pack, local, ids, targets, latents=latents, **sizes)
        if not shared:
            return plain(note_size=note_size), indices[own]
        texts = [rows[index][0] if index >= 0 else None for index in indices]
        groups = groups_of(len(indices), row_shards(self.mesh))
        packed = Packer(self.config).packed(texts, shared, groups, own.tolist(), note_size)
        return plain()._replace(packed=packed), indices[own]

    def _batcher(self, copies: int = 1, decoded: int = 0) -> Batcher:
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        return Batcher(self.config, self.mesh, weights, self.tokens_per_device, copies, decoded)


def _packed(sizes: Mapping[int, int], least: int) -> tuple[list[list[int]], dict[int, np.ndarray]]:
    """Rows of indices, and the rows of each length. Sharing rows saves padding and compilations."""
    rows: list[list[int]] = []
    lengths, room = [], 0
    for index, size in sorted(sizes.items(), key=lambda item: item[1]):
        if size > room or not rows:
            rows.append([])
            lengths.append(room := max(least, 1 << (size - 1).bit_length()))
        rows[-1].append(index)
        room -= size
    groups = {n: np.flatnonzero(np.equal(lengths, n)).astype(np.int32) for n in sorted({*lengths})}
    return rows, groups


def _unpacked(
    rows: Sequence[Sequence[int]], sizes: Mapping[int, int], results: Sequence[np.ndarray]
) -> Iterator[tuple[int, np.ndarray]]:
    for row, result in zip(rows, results, strict=True):
        yield from zip(row, np.split(result, np.cumsum([sizes[at] for at in row])), strict=False)


@functools.lru_cache(maxsize=32)
def _compiled(
    program: Callable[..., Array],
    config: ModelConfig,
    options: tuple[Any, ...],
    mesh: Mesh,
    kinds: Any,
) -> Callable[..., Array]:
    def run(params: Any, batch: Batch, indices: Array, seed: Array) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)
        return program(Transformer(config).bind({"params": params}), batch, keys, *options)

    return jax.jit(run, out_shardings=replicated(mesh))
