"""What a model can hold. Checked on the host, because compiled code cannot raise."""

from collections.abc import Sequence

import numpy as np

from longchar import limits
from longchar.batch import NEW_LATENT, Example, bucket
from longchar.errors import UserError
from longchar.limits import require_within
from longchar.models.config import ModelConfig
from longchar.models.front_ends import finds_borders, front_end_of, max_latents


def latent_count(config: ModelConfig, example: Example) -> int:
    return max_latents(config, example.size)


def padded_ids(config: ModelConfig, longest: int, latents: int) -> int:
    """For examples with borders. Ids cost little, so one length serves most rows of that room."""
    length = 2 * latents * front_end_of(config).ids_per_latent(config)
    while longest > length:
        length *= 2
    return length


def require_lengths(
    config: ModelConfig, input_length: int, target_length: int = 0, latents: int = 0
) -> None:
    """Where the front end finds its borders, `latents` are checked once they are known."""
    if not finds_borders(config):
        latents = max_latents(config, input_length)
    require_within(limits.INPUT_IDS, input_length, "the length of an input")
    if config.has_decoder:
        require_within(limits.OUTPUT_IDS, target_length, "the length of an output")
    if not config.radius:
        require_within(limits.FULL_ATTENTION_POSITIONS, latents, "the length of full attention")
    if config.positions != "learned":
        return
    for what, length, key in [
        ("an input", latents, "max_positions"),
        ("an output", target_length if config.has_decoder else 0, "decoder_max_positions"),
    ]:
        if length > (limit := getattr(config, key)):
            raise UserError(
                f"{what} of {length} positions is longer than the model's position table "
                f"(model.{key}={limit})"
            )


def with_global_slots(
    config: ModelConfig, examples: Sequence[Example]
) -> tuple[list[Example], int]:
    """The examples with one global position for each latent, and the slots that these need."""
    if not config.has_globals:
        return list(examples), 1
    thinned = []
    for example in examples:
        if len(example.global_positions) > 1:
            example = example._replace(global_positions=_one_per_latent(config, example))
        thinned.append(example)
    needed = max((len(example.global_positions) for example in thinned), default=1)
    return thinned, bucket(needed, smallest=1)


def _one_per_latent(config: ModelConfig, example: Example) -> Sequence[int]:
    if example.borders is None:
        return front_end_of(config).one_per_latent(config, example.global_positions)
    latents = np.cumsum(example.borders & NEW_LATENT).tolist()
    return list({latents[at]: at for at in example.global_positions}.values())
