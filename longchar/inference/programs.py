"""The compiled programs of inference. Each maps a batch of one text a row to results by row."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from longchar.batch import Batch, Example, pack
from longchar.errors import UserError
from longchar.mesh import active_mesh
from longchar.models import decoding
from longchar.models.decoding_rules import Rules
from longchar.models.front_ends.chunks import cut
from longchar.models.losses import target_losses
from longchar.models.transformer import DecoderMemory, DecoderState, Transformer
from longchar.platforms import on_cpu

_MANY_ROWS = 24


class DecodeOptions(NamedTuple):
    """How to decode: greedily, by beam search, or by sampling at a positive temperature."""

    max_length: int = 256
    beams: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    first_id: int = -1
    ends_at_limit: bool = False

    def check(self) -> None:
        least = {"max_length": 1, "beams": 1, "temperature": 0, "top_k": 0, "min_length": 0}
        for name, bound in (least | {"no_repeat_ngram_size": 0}).items():
            if not (value := getattr(self, name)) >= bound:
                raise UserError(f"cannot decode with {name}={value}, which is below {bound}")
        if not 0 < self.top_p <= 1:
            raise UserError(f"cannot decode with top_p={self.top_p}; it is above 0 and at most 1")
        if self.beams > 1 and self.temperature:
            raise UserError("choose beam search (beams) or sampling (temperature), not both")


def latents(bound: Transformer, batch: Batch, keys: Array) -> tuple[Array, Array]:
    """The encoder's output, and which of it is not padding."""
    encoded = bound.encode(batch)
    return encoded.latents.astype(jnp.float32), encoded.segments != 0


def vectors(bound: Transformer, batch: Batch, keys: Array) -> Float[Array, "batch width"]:
    values, is_real = latents(bound, batch, keys)
    is_real = is_real[..., None]
    pooled = {
        "first": values[:, 0],
        "mean": values.sum(1, where=is_real) / is_real.sum(1).clip(1),
        "max": values.max(1, where=is_real, initial=-jnp.inf),
    }[bound.config.pooling]
    if bound.config.unit_vectors:
        return pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True).clip(1e-12)
    return pooled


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


def likeliest_ids(bound: Transformer, batch: Batch, keys: Array) -> Int[Array, "batch target"]:
    return bound(batch).argmax(-1)


def choice_scores(
    bound: Transformer, batch: Batch, keys: Array, choices: tuple[tuple[int, ...], ...]
) -> Float[Array, "batch choices"]:
    """Encodes each text once, and decodes every choice against it."""
    rows = [[Example(np.zeros(0, np.int32), np.array(choice))] for choice in choices]
    options = pack(rows, 0, max(map(len, choices)))
    pairs, encoded = jax.tree.map(
        lambda x: x.repeat(len(rows), axis=0), (batch._replace(packed=None), bound.encode(batch))
    )
    pairs = pairs._replace(
        targets=jnp.tile(options.targets, (len(keys), 1)),
        target_segments=jnp.tile(options.target_segments, (len(keys), 1)),
    )
    return -target_losses(bound.decode(pairs, encoded), pairs).sum(1).reshape(len(keys), -1)


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The step function of a decoding loop."""

    bound: Transformer
    memory: DecoderMemory

    def __call__(
        self, state: Any, previous: Array, position: Array, anchors: Array | None = None
    ) -> Any:
        module, variables = self.bound.unbind()
        return module.apply(
            variables, self.memory, state, previous, position, anchors, method="decode_step"
        )

    def of_rows(self, rows: Int[Array, "kept"]) -> "Decoder":
        return Decoder(self.bound, self.memory.of_rows(rows))


def start_decoding(
    bound: Transformer, batch: Batch, length: int, copies: int = 1
) -> tuple[Decoder, DecoderState]:
    memory, state = bound.start_decoding(batch, length, copies)
    return Decoder(bound, memory), state


def generate(
    bound: Transformer, batch: Batch, keys: Array, search: DecodeOptions
) -> Int[Array, "batch length"]:
    """A language model's output has its prompt in front."""
    continues, eos = bound.config.is_causal, bound.config.eos_id
    length = search.max_length + (batch.inputs.shape[1] if continues else 0)
    step, state = start_decoding(bound, batch, length, search.beams)
    active = batch.input_segments[:, 0] != 0
    last_at = search.max_length if search.ends_at_limit else 0
    rules = Rules(
        bound.config.start_id,
        eos,
        search.min_length,
        search.no_repeat_ngram_size,
        search.first_id,
        last_at,
    )
    if search.beams > 1:
        stopping = search.length_penalty, search.early_stopping
        return decoding.beam_search(
            step, state, active, length, eos, search.beams, rules.applied, *stopping
        )
    choose: decoding.Choose = decoding.greedy
    if search.temperature:
        choose = decoding.sampler(keys, search.temperature, search.top_k, search.top_p)
    restrict: decoding.Restrict = rules.applied
    if continues:
        prompts = jnp.where(batch.inputs == eos, 0, batch.inputs)
        choose = decoding.prompted(prompts, choose)
        restrict = functools.partial(rules.applied, prompted=(prompts != 0).sum(1, keepdims=True))
    narrow = step.of_rows if _is_bound_by_arithmetic(len(active)) else None
    return decoding.decode(step, state, active, length, eos, choose, restrict, narrow)


def _is_bound_by_arithmetic(rows: int) -> bool:
    """Otherwise a step takes as long as reading the weights, and dropping rows gains nothing."""
    return on_cpu() and rows >= _MANY_ROWS and not active_mesh()
