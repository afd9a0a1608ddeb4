"""What turns a stack's output into predictions."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longchar.models.attention import Encoded
from longchar.models.config import ModelConfig
from longchar.models.front_ends import front_end_of
from longchar.models.layers import ACTIVATIONS, Dense, Norm, dropout
from longchar.models.prepared import prepared_kernel
from longchar.models.weights import weight
from longchar.platforms import matmul, operand_type
from longchar.registry import Registry

# BERT's initial weights.
_SMALL = nn.initializers.normal(0.02)


class Logits(nn.Module):
    """A score for each id of the vocabulary."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], embedding: Float[Array, "vocab width"]
    ) -> Float[Array, "batch length vocab"]:
        config = self.config
        if config.predicts_masked:
            sizes, axes = (config.width, config.width), ("inputs", "width")
            hidden = Dense(config, *sizes, axes, role="output", name="transform")(x)
            x = Norm(config, name="norm")(ACTIVATIONS["gelu"](hidden))
        if config.tie_embeddings and config.style.scales_tied_logits:
            x *= config.width**-0.5
        prepared = prepared_kernel(self)
        logits = prepared.applied(x) if prepared else self._product(x, embedding)
        if config.style.biases:
            zeros, size = nn.initializers.zeros, (config.vocab_size,)
            logits += weight(self, "bias", zeros, size, "bias", ("vocab",))
        return logits

    @nn.nowrap
    def _product(self, x: Array, embedding: Array) -> Float[Array, "batch length vocab"]:
        config = self.config
        side: Any
        if config.tie_embeddings:
            weights, side, axis = embedding, "right", 1
        else:
            init, shape = nn.initializers.lecun_normal(), (config.width, config.vocab_size)
            kernel = weight(self, "kernel", init, shape, "output", ("width", "vocab"))
            weights, side, axis = kernel.astype(x.dtype), None, 0
        # T5's logits reach -90, where one long float32 sum drifts by over 1e-4 and two halves do
        # not. A decoding step is not split, since that would copy the weights for every token.
        parts = 2 if config.has_subwords and x.shape[1] > 1 else 1
        pairs = zip(
            jnp.array_split(x, parts, -1), jnp.array_split(weights, parts, axis), strict=True
        )
        first, *others = (matmul(part, rows, operand_type(x), side) for part, rows in pairs)
        return sum(others, first)


class Head(nn.Module):
    """Turns the encoder's output into `config.head_outputs` numbers, for each text or each id.

    Attributes:
      depends_on_labels: whether its weights mean nothing for a task with other labels.
    """

    config: ModelConfig
    depends_on_labels: ClassVar[bool] = True

    @abc.abstractmethod
    def __call__(self, encoded: Encoded) -> Float[Array, "batch ... outputs"]: ...

    def linear(
        self, x: Float[Array, "*batch width"], outputs: int
    ) -> Float[Array, "*batch outputs"]:
        # Zeros pass no gradient to the encoder, and stay small at an imported model's rate.
        init = nn.initializers.zeros if self.config.zero_init_outputs else _SMALL
        shape = self.config.width, outputs
        kernel = weight(self, "kernel", init, shape, "output", ("width", "outputs"))
        return jnp.matmul(x, kernel, precision="highest")

    def with_bias(self, x: Float[Array, "*batch outputs"]) -> Float[Array, "*batch outputs"]:
        return x + weight(self, "bias", nn.initializers.zeros, x.shape[-1:], "bias", ("outputs",))


class NoHead(Head):
    def __call__(self, encoded: Encoded) -> Float[Array, "batch latents width"]:
        return encoded.latents


class FirstHead(Head):
    @nn.compact
    def __call__(self, encoded: Encoded) -> Float[Array, "batch outputs"]:
        config, pooled = self.config, self.pool(encoded)
        if not config.pooler:
            return self.linear(pooled, config.head_outputs)
        pooler = nn.Dense(config.width, kernel_init=_SMALL, name="pooler")
        hidden = dropout(config, jnp.tanh(pooler(dropout(config, pooled))))
        return self.with_bias(self.linear(hidden, config.head_outputs))

    def pool(self, encoded: Encoded) -> Float[Array, "batch width"]:
        return encoded.latents[:, 0].astype(jnp.float32)


class MeanHead(FirstHead):
    def pool(self, encoded: Encoded) -> Float[Array, "batch width"]:
        is_real = encoded.segments[..., None] != 0
        total = jnp.where(is_real, encoded.latents.astype(jnp.float32), 0).sum(1)
        return total / is_real.sum(1).clip(1)


class SpanHead(Head):
    """For each id, how likely it is to start and to end an answer."""

    depends_on_labels = False

    @nn.compact
    def __call__(self, encoded: Encoded) -> Float[Array, "batch input outputs"]:
        return self.for_each_id(encoded.latents, encoded.latent_of_id)

    def for_each_id(
        self, latents: Array, latent_of_id: Array
    ) -> Float[Array, "batch input outputs"]:
        """The ids that share a latent differ by their place in it, and each place has weights."""
        config, index = self.config, jnp.arange(latent_of_id.shape[1])
        places = front_end_of(config).places(config)
        by_place = self.linear(latents.astype(jnp.float32), places * config.head_outputs)
        opens_latent = jnp.diff(latent_of_id, prepend=-1) != 0
        place = index - jax.lax.cummax(jnp.where(opens_latent, index, 0), axis=1)
        rows = latent_of_id * places + place.clip(max=places - 1)
        by_place = by_place.reshape(len(latents), -1, config.head_outputs)
        return jnp.take_along_axis(by_place, rows[..., None], 1, mode="clip")


class TokenHead(SpanHead):
    """For each id, a score for each tag."""

    depends_on_labels = True

    @nn.compact
    def __call__(self, encoded: Encoded) -> Float[Array, "batch input outputs"]:
        latents = dropout(self.config, encoded.latents)
        return self.with_bias(self.for_each_id(latents, encoded.latent_of_id))


HEADS: Registry[Head] = Registry(
    "encoder head",
    Head,
    {"mean": MeanHead, "first": FirstHead, "span": SpanHead, "tokens": TokenHead, "none": NoHead},
)


def head_of(config: ModelConfig) -> type[Head]:
    """A model that predicts ids has `Logits` instead."""
    return NoHead if config.predicts_ids else HEADS[config.head]
