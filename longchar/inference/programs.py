"""The compiled programs of inference. Each maps a batch of one text a row to results by row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.batch import Batch, Example, pack
from longchar.models import decoding
from longchar.models.front_ends.chunks import cut
from longchar.models.losses import target_losses
from longchar.models.transformer import Transformer


class DecodeOptions(NamedTuple):
    """How to decode: greedily, by beam search, or by sampling at a positive temperature."""

    max_length: int
    beams: int = 1
    temperature: float = 0.0
    top_k: int = 0


def latents(bound: Transformer, batch: Batch, keys: Array) -> tuple[Array, Array]:
    """The encoder's output, and which of it is not padding."""
    encoded = bound.encode(batch)
    return encoded.latents.astype(jnp.float32), encoded.segments != 0


def hidden_states(bound: Transformer, batch: Batch, keys: Array) -> tuple[Array, Array]:
    """Each layer's input and then the encoder's output, by position; and which are not padding."""
    module, variables = bound.unbind()
    encoded, sown = module.apply(variables, batch, method="encode", mutable="intermediates")
    [inputs] = sown["intermediates"]["encoder"]["layers"]["hidden_state"]
    states = jnp.concatenate([inputs, encoded.latents[None]]).astype(jnp.float32)
    return jnp.moveaxis(states, 0, 2), encoded.segments != 0


def block_weights(
    bound: Transformer, batch: Batch, keys: Array
) -> Float[Array, "batch input sizes"]:
    def weights(model: Transformer) -> Array:
        return model.front_end.block_weights(batch.inputs, batch.input_segments, model.shared)

    module, variables = bound.unbind()
    return module.apply(variables, method=weights, mutable="intermediates")[0]


def borders(bound: Transformer, batch: Batch, keys: Array) -> Int[Array, "batch input"]:
    return bound.front_end.borders(batch.inputs, batch.input_segments).astype(jnp.int8)


def notes(bound: Transformer, batch: Batch, keys: Array) -> Float[Array, "batch borders note"]:
    assert batch.room
    ids, segments = batch.inputs, batch.input_segments
    return bound.front_end.notes(ids, segments, bound.shared, batch.borders, batch.room.latents)


def chunk_readings(bound: Transformer, batch: Batch, keys: Array) -> tuple[Array, Array]:
    """For each chunk of a byteified model, the likeliest subword and its probability."""
    assert batch.room
    count = batch.room.latents * bound.front_end.places(bound.config)
    chunked = cut(batch.inputs, batch.input_segments, batch.borders, count)
    return bound.front_end.read(chunked, bound.shared.embed, batch.notes).by_context.best()


def losses(bound: Transformer, batch: Batch, keys: Array) -> Float[Array, "batch target"]:
    return target_losses(bound(batch), batch)


def head_outputs(bound: Transformer, batch: Batch, keys: Array) -> Float[Array, "batch outputs"]:
    return bound(batch)


def choice_scores(
    bound: Transformer, batch: Batch, keys: Array, choices: tuple[tuple[int, ...], ...]
) -> Float[Array, "batch choices"]:
    """Encodes each text once, and decodes every choice against it."""
    rows = [[Example(np.zeros(0, np.int32), np.array(choice))] for choice in choices]
    options = pack(rows, 0, max(map(len, choices)))
    pairs, encoded = jax.tree.map(
        lambda x: x.repeat(len(rows), axis=0), (batch, bound.encode(batch))
    )
    pairs = pairs._replace(
        targets=jnp.tile(options.targets, (len(keys), 1)),
        target_segments=jnp.tile(options.target_segments, (len(keys), 1)),
    )
    return -target_losses(bound.decode(pairs, encoded), pairs).sum(1).reshape(len(keys), -1)


def start_decoding(
    bound: Transformer, batch: Batch, length: int, copies: int = 1
) -> tuple[Callable[..., Any], Any]:
    """The step function for a decoding loop, and its first state."""
    memory, state = bound.start_decoding(batch, length, copies)
    module, variables = bound.unbind()

    def step(state: Any, previous: Array, position: Array, anchors: Array | None = None) -> Any:
        return module.apply(
            variables, memory, state, previous, position, anchors, method="decode_step"
        )

    return step, state


def generate(
    bound: Transformer, batch: Batch, keys: Array, search: DecodeOptions
) -> Int[Array, "batch length"]:
    """A language model's output has its prompt in front."""
    continues, eos = bound.config.is_causal, bound.config.eos_id
    length = search.max_length + (batch.inputs.shape[1] if continues else 0)
    step, state = start_decoding(bound, batch, length, search.beams)
    active = batch.input_segments[:, 0] != 0
    if search.beams > 1:
        return decoding.beam_search(step, state, active, length, eos, search.beams)
    choose: decoding.Choose = decoding.greedy
    if search.temperature:
        choose = decoding.sampler(keys, search.temperature, search.top_k)
    if continues:
        choose = decoding.prompted(jnp.where(batch.inputs == eos, 0, batch.inputs), choose)
    return decoding.decode(step, state, active, length, eos, choose)
