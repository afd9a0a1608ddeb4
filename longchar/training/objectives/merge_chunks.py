"""Teaches a byteified model's merged latents to give, through its layers, what two chunks gave."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from longchar.batch import NEW_LATENT, Batch
from longchar.config import RunConfig
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.corpus import FlatCorpus
from longchar.data.pretraining import held_out_examples
from longchar.data.subword_rows import SubwordRows
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.inference.model import Model
from longchar.models.config import ModelConfig
from longchar.models.front_ends import Latents
from longchar.models.front_ends.chunks import cut, last_of_each
from longchar.models.losses import LossTerm
from longchar.models.transformer import Transformer, param_declarations
from longchar.training.objectives.byteify import with_parents_inputs
from longchar.training.objectives.text import TextObjective
from longchar.training.setup import Launch


class MergeChunks(TextObjective):
    tokenizer: ByteifiedTokenizer
    latents = SubwordRows.target_length

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        if not isinstance(tokenizer, ByteifiedTokenizer):
            raise UserError("merging chunks needs init_from, a model that is byteified")
        config.model.require(config.model.merge > 0, "merge must be above 0 to merge chunks")
        super().__init__(config, tokenizer)
        paths = param_declarations(config.model)
        self.frozen = tuple("/".join(path) for path in paths if path[:2] != ("chunks", "merger"))

    def load(self, launch: Launch, mesh: Mesh) -> None:
        self.config = with_parents_inputs(launch, self.config)
        super().load(launch, mesh)

    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> SubwordRows:
        return SubwordRows(self.tokenizer.subwords, level=0.0)

    @staticmethod
    def loss(model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        # Unbound and bound again, it has no key for dropout.
        module, variables = model.unbind()
        errors, counts = _errors(module.bind(variables), batch)
        return {"distillation": LossTerm(errors.sum(), counts.sum())}

    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        examples = held_out_examples(text, self.example_maker(model.config, text), limit)
        errors, latents = np.sum(model.runner.map(_errors, examples), axis=0).tolist()
        return {
            "error": errors / latents,
            "latents_per_subword": latents / sum(example.size for example in examples),
            "bytes_per_latent": sum(example.text_bytes for example in examples) / latents,
            "examples": len(examples),
        }

    def flops(self, model: ModelConfig, batch: Batch) -> int:
        """Two passes forward and half of one backward cost what training the encoder would."""
        return super().flops(model.updated({"head": "none"}), batch)


def _errors(
    model: Transformer, batch: Batch, keys: object = None
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """Each row's squared error at the encoder's output, relative to its size; and its latents.

    A pair's latent aims at the output for its second chunk.
    """
    assert batch.room
    ids, segments, front_end, room = (
        batch.inputs,
        batch.input_segments,
        model.front_end,
        batch.room.latents,
    )
    borders = front_end.with_merges(ids, segments, batch.borders != 0)
    chunked = cut(ids, segments, borders, room)
    vectors = front_end.read(chunked, model.shared.embed).vectors
    chunk_of_id, latent_of_id = (
        (is_start.cumsum(1) - 1).clip(0) for is_start in (borders != 0, borders & NEW_LATENT)
    )
    apart = model.encode_latents(Latents(vectors, chunked.segments, chunk_of_id), batch)
    merged = model.encode_latents(front_end.merged(vectors, chunked, latent_of_id, room), batch)
    last_ids = last_of_each(jnp.where(segments != 0, latent_of_id, room), room)
    last_chunks = jnp.take_along_axis(chunk_of_id, last_ids, 1)
    targets = jnp.take_along_axis(apart.latents, last_chunks[..., None], 1).astype(jnp.float32)
    targets = jax.lax.stop_gradient(targets)
    errors = jnp.square(merged.latents - targets).sum(-1) / (jnp.square(targets).sum(-1) + 1e-8)
    is_real = merged.segments != 0
    return errors.sum(1, where=is_real), is_real.sum(1, dtype=jnp.float32)
