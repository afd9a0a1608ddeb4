"""Batches of labelled examples: shuffled, then grouped by length so that padding is small."""

import functools
from collections.abc import Sequence

import grain
import numpy as np

from longchar.batch import Batch, Example, pack, round_up
from longchar.models.capacity import padded_ids, with_global_slots
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders, front_end_of

GROUPED_BATCHES = 32
_SHORTEST_LATENTS = 16
_SHORTEST_TARGET = 16
# From this width on, padding costs more than compiling further shapes.
_WIDE = 512


def grouped_batches(
    examples: Sequence[Example], model: ModelConfig, seed: int, batch_size: int, rows: Sequence[int]
) -> grain.MapDataset[Batch]:
    """Item n holds the given rows of step n's global batch. Every epoch has each example once.

    Each padded length is a compilation. They are powers of two, or for a wide model, four times as
    many.
    """
    examples, slots = with_global_slots(model, examples)
    label_size = max(1, *(len(example.label) for example in examples))
    longest_target = max(len(example.targets) for example in examples)
    has_borders, ids_per_latent = finds_borders(model), front_end_of(model).ids_per_latent(model)
    shortest = _SHORTEST_LATENTS * (1 if has_borders else ids_per_latent)
    order = grain.MapDataset.range(len(examples)).shuffle(seed).repeat()
    lengths = np.array([example.size for example in examples])
    # Sorting more than an epoch would put copies of an example in one batch.
    per_group = min(GROUPED_BATCHES, max(len(examples) // batch_size, 1))
    size = per_group * batch_size

    @functools.lru_cache(maxsize=4)
    def group(number: int) -> np.ndarray:
        members = np.array([order[i] for i in range(number * size, (number + 1) * size)])
        batches = members[np.argsort(lengths[members], kind="stable")].reshape(per_group, -1)
        return np.random.default_rng((seed, number)).permutation(batches)

    def batch(step: int) -> Batch:
        members = [examples[index] for index in group(step // per_group)[step % per_group]]
        longest = max(example.size for example in members)
        length = _power_of_two(max(longest, shortest))
        if model.width >= _WIDE:
            length = round_up(longest, max(length // 8, 8))
        latents = length if has_borders else 0
        if has_borders:
            length = padded_ids(model, max(len(example.inputs) for example in members), latents)
        target_length = min(longest_target, length)
        if model.has_decoder:
            target_length = _power_of_two(max(_SHORTEST_TARGET, *(len(e.targets) for e in members)))
            target_length = min(target_length, round_up(longest_target, _SHORTEST_TARGET))
        own = [[members[row]] for row in rows]
        return pack(own, length, target_length, slots=slots, label_size=label_size, latents=latents)

    return grain.MapDataset.range(2**62 // batch_size).map(batch)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
