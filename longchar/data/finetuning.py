"""Batches of labelled examples, with little padding and in few shapes.

Short texts are dealt out so that every batch is about as long in all, and share the encoder's rows.
Long ones are batched with others of their length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import grain
import numpy as np
from jax.sharding import Mesh

from longchar.batch import Batch, Example, pack, round_up
from longchar.config import RunConfig
from longchar.mesh import SEQUENCE, local_rows, row_shards
from longchar.models.capacity import padded_ids, with_global_slots
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders
from longchar.models.packing import LONGEST_ROW, ROW_MULTIPLE, SHORTEST_ROW, Packer, groups_of
from longchar.platforms import on_cpu

GROUPED_BATCHES = 32
_SHORTEST_LATENTS = 16
_SHORTEST_TARGET = 16
_TARGET_MULTIPLE = 4
# Rows that fit tightly overflow now and then, and that compilation repays itself only on a CPU.
_TIGHT_ROW_MULTIPLE = 16
# From this width on, padding costs more than compiling further shapes.
_WIDE = 512
# The shapes for short texts are fitted to this many of the first steps.
_SAMPLED_STEPS = 128

Members = Callable[[int], list[Example]]


class _Shape(NamedTuple):
    """A batch's padded lengths, and the number and length of the rows that its texts share."""

    length: int
    targets: int
    shared: tuple[int, int] | None = None


def are_short(examples: Sequence[Example], model: ModelConfig) -> bool:
    """Whether they are packed. The devices have no say, since the order of the data follows it."""
    packer, sizes = Packer(model), np.array([example.size for example in examples])
    fits = sizes.mean() <= SHORTEST_ROW * packer.unit and sizes.max() <= LONGEST_ROW * packer.unit
    return bool(fits) and packer.can_pack(with_global_slots(model, examples)[1])


def labelled_batches(
    examples: Sequence[Example], config: RunConfig, mesh: Mesh
) -> grain.MapDataset[Batch]:
    """Item n is this host's share of step n's batch. Every epoch has each example once."""
    model, size = config.model, config.train.batch_size
    examples, slots = with_global_slots(model, examples)
    label_size = max(1, *(len(example.label) for example in examples))
    is_short, own = are_short(examples, model), local_rows(mesh, size).tolist()
    members = _order(examples, config.seed, size, is_short)
    groups = groups_of(size, row_shards(mesh), config.train.accumulation)
    if is_short:
        shape_of = _short_shapes(examples, model, members, groups)
    else:
        shape_of = functools.partial(_long_shape, model, max(len(e.targets) for e in examples))

    def batch(step: int) -> Batch:
        length, targets, shared = shape_of(texts := members(step))
        ids, latents = length, 0
        if finds_borders(model):
            ids, latents = padded_ids(model, max(len(e.inputs) for e in texts), length), length
        rows = [[texts[row]] for row in own]
        plain = pack(rows, ids, targets, slots=slots, label_size=label_size, latents=latents)
        if not shared or mesh.shape[SEQUENCE] > 1:
            return plain
        return plain._replace(packed=Packer(model).packed(texts, shared, groups, own))

    return grain.MapDataset.range(2**62 // size).map(batch)


def _order(examples: Sequence[Example], seed: int, batch_size: int, mixes: bool) -> Members:
    """Shuffles, and sorts stretches by length. A batch is a run of one, or `mixes` all of it."""
    order = grain.MapDataset.range(len(examples)).shuffle(seed).repeat()
    lengths = np.array([example.size for example in examples])
    # Sorting more than an epoch would put copies of an example in one batch.
    per_group = min(GROUPED_BATCHES, max(len(examples) // batch_size, 1))
    size = per_group * batch_size
    # By the golden ratio, any device's or micro-batch's rows have long and short texts alike.
    spread = np.argsort(np.arange(batch_size) * (5**0.5 - 1) / 2 % 1)

    @functools.lru_cache(maxsize=4)
    def group(number: int) -> np.ndarray:
        members = np.array([order[i] for i in range(number * size, (number + 1) * size)])
        rising = members[np.argsort(lengths[members], kind="stable")]
        batches = rising.reshape(per_group, -1)
        if mixes:
            rounds = rising.reshape(batch_size, -1)
            rounds[::2] = rounds[::2, ::-1]
            batches = rounds[spread].T
        return np.random.default_rng((seed, number)).permutation(batches)

    return lambda step: [examples[at] for at in group(step // per_group)[step % per_group]]


def _short_shapes(
    examples: Sequence[Example], model: ModelConfig, members: Members, groups: np.ndarray
) -> Callable[[Sequence[Example]], _Shape]:
    """One shape for nearly every batch, and another for those with one of the longest texts."""
    packer, sample = Packer(model), [members(step) for step in range(_SAMPLED_STEPS)]
    parts = groups.reshape(-1, groups.shape[-1]).tolist()

    def lengths(texts: Sequence[Example]) -> np.ndarray:
        longest = max(text.size for text in texts), max(len(text.targets) for text in texts)
        multiples = 8 * packer.unit, _TARGET_MULTIPLE if model.has_decoder else 1
        return np.array([*map(round_up, longest, multiples)])

    def shape(padded: np.ndarray, batches: Sequence[Sequence[Example]]) -> _Shape:
        length, targets = padded.tolist()
        sizes = [{at: texts[at].size for at in part} for texts in batches for part in parts]
        multiple = _TIGHT_ROW_MULTIPLE if on_cpu() else ROW_MULTIPLE
        shared = packer.best_shape([*sizes, {0: length}], multiple)
        saves = packer.cost(*shared) < packer.cost(len(parts[0]), length)
        return _Shape(length, targets, shared if saves else None)

    largest, sampled = lengths(examples), np.array([*map(lengths, sample)])
    usual = np.quantile(sampled, 0.9, axis=0, method="higher")
    if not model.has_decoder:  # Its targets cost next to nothing.
        usual[1] = largest[1]
    usual = np.where(largest <= 1.5 * usual, largest, usual)
    fitting = [texts for texts, own in zip(sample, sampled, strict=True) if (own <= usual).all()]
    usual_shape, largest_shape = shape(usual, fitting), shape(largest, sample)
    return lambda texts: usual_shape if (lengths(texts) <= usual).all() else largest_shape


def _long_shape(model: ModelConfig, longest_target: int, texts: Sequence[Example]) -> _Shape:
    """Each length is a compilation. They are powers of two, or four times as many if it is wide."""
    longest = max(text.size for text in texts)
    length = _power_of_two(max(longest, _SHORTEST_LATENTS * Packer(model).unit))
    if model.width >= _WIDE:
        length = round_up(longest, max(length // 8, 8))
    if not model.has_decoder:
        return _Shape(length, min(longest_target, length))
    targets = _power_of_two(max(_SHORTEST_TARGET, *(len(text.targets) for text in texts)))
    return _Shape(length, min(targets, round_up(longest_target, _TARGET_MULTIPLE)))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
