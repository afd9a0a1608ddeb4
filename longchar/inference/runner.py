"""Runs a program on each example exactly once, on any number of devices and hosts."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array
from tqdm import tqdm

from longchar.batch import Batch, Example, bucket, pack, round_up
from longchar.cluster import exit_if_preempted
from longchar.inference import programs
from longchar.mesh import local_rows, replicated, row_shards, to_devices
from longchar.models.capacity import padded_ids, require_lengths, with_global_slots
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders
from longchar.models.transformer import Transformer, kinds_of
from longchar.platforms import on_cpu
from longchar.terminal import activity, bar_has_moved

TOKENS_PER_DEVICE = 8192
# A compilation takes about as long as this many weights applied to one token.
_COMPILATION_COST = 1e12
_COMPILATION_COST_ON_ACCELERATOR = 1e15
_IDS_IN_A_ROW, _BORDERS_IN_A_ROW = 1024, 256
# Up to here, an accelerator pads to a power of two.
_COARSE_LENGTHS = 16384


class Shaped(NamedTuple):
    """A batch's rows, with -1 for an empty one, and its padded lengths."""

    indices: np.ndarray
    ids: int
    targets: int
    latents: int = 0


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
    ) -> list[Any]:
        """Each example's row of the results, padding included, in the order of `examples`.

        To size its batches, say how many `copies` of a row the program makes, and how many
        positions it decodes for each.
        """
        examples = self.with_borders(examples)
        for example in examples:
            lengths = len(example.inputs), len(example.targets) + decoded
            require_lengths(self.config, *lengths, example.size)
        examples, slots = with_global_slots(self.config, self._with_notes(examples))
        label_size = max((len(example.label) for example in examples), default=0) or 1
        batches = self._batches(examples, copies, decoded)
        sizes = {"slots": slots, "label_size": label_size}
        if examples and examples[0].notes is not None:
            sizes["note_size"] = examples[0].notes.shape[1]
        return self._run(program, options, [[one] for one in examples], batches, seed, **sizes)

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
            for part in _in_batches(group, self._batch_size(len(group), room))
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
            ids, size = padded_ids(self.config, longest, room), self._batch_size(len(group), room)
            batches += [Shaped(part, ids, 0, room) for part in _in_batches(group, size)]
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
        **sizes: int,
    ) -> list[Any]:
        results: list[Any] = [None] * len(rows)
        compiled = _compiled(program, self.config, options, self.mesh, kinds_of(self.config))

        def launch(indices: np.ndarray, ids: int, targets: int, latents: int) -> Any:
            exit_if_preempted()
            own = indices[local_rows(self.mesh, len(indices))]
            local = [rows[index] if index >= 0 else [] for index in own]
            batch = to_devices(
                self.mesh, (pack(local, ids, targets, latents=latents, **sizes), own)
            )
            return indices, compiled(self.params, *batch, seed)

        launched = itertools.starmap(launch, batches)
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
                        results[index] = jax.tree.unflatten(structure, row)
                        progress.update(len(rows[index]))
                        done += len(rows[index])
                report(f"running the model, at text {done:,} of {texts:,}")
                if not progress.disable:
                    bar_has_moved()
        return results

    def _batches(self, examples: Sequence[Example], copies: int, decoded: int) -> Iterator[Shaped]:
        """A bucket has one shape."""
        lengths = [example.size for example in examples]
        left = np.argsort(np.negative(lengths), kind="stable").astype(np.int32)
        for length, shorter in self._buckets(sorted(lengths, reverse=True)):
            if (count := len(left) - shorter) <= 0:
                continue
            longest_target = max(len(examples[index].targets) for index in left.tolist())
            target_length = length if self.config.is_causal else _padded(longest_target, smallest=8)
            # A decoded position holds less memory, and each step reads all the weights again.
            size = self._batch_size(count, copies * (length + target_length + decoded // 4))
            # Shorter examples fill the last batch, whose rows are paid for anyway.
            taken, left = np.split(left, [round_up(count, size)])
            ids, latents = length, 0
            if finds_borders(self.config):
                longest = max(len(examples[index].inputs) for index in taken)
                ids, latents = padded_ids(self.config, longest, length), length
            # Neighbours in the caller's order tend to finish decoding together.
            for part in _in_batches(np.sort(taken), size):
                yield Shaped(part, ids, target_length, latents)

    def _batch_size(self, count: int, row_tokens: int) -> int:
        devices, most_rows = row_shards(self.mesh), self.tokens_per_device // row_tokens
        if on_cpu():  # An accelerator would rather run empty rows than compile another size.
            most_rows = min(most_rows, bucket(-(-count // devices), smallest=1))
        return devices * max(most_rows, 1)

    def _buckets(self, falling_lengths: list[int]) -> list[tuple[int, int]]:
        """Padded lengths, each with how many examples it leaves for the shorter ones.

        A group joins a longer one if that is cheaper than compiling.
        """
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        cost = _COMPILATION_COST if on_cpu() else _COMPILATION_COST_ON_ACCELERATOR * self.mesh.size
        buckets: list[tuple[int, int]] = []
        shorter = len(falling_lengths)
        for length, run in itertools.groupby(falling_lengths, _padded):
            shorter -= (count := len(list(run)))
            if buckets and count * (buckets[-1][0] - length) * weights < cost:
                length, _ = buckets.pop()
            buckets.append((length, shorter))
        return buckets


def _padded(length: int, smallest: int = 32) -> int:
    if on_cpu() or length > _COARSE_LENGTHS:
        return bucket(length, smallest)
    return max(smallest, 1 << max(length - 1, 0).bit_length())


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


def _in_batches(indices: np.ndarray, size: int) -> np.ndarray:
    return np.pad(indices, (0, -len(indices) % size), constant_values=-1).reshape(-1, size)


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
