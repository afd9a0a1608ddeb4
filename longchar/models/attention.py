"""The attention layers: projections and positions around the attention functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from longchar.attention.anchored import anchored_attention
from longchar.attention.cached import cached_attention
from longchar.attention.dense import dense_attention, same_segment
from longchar.attention.dropout import Dropout, dense_keep_factors
from longchar.attention.global_rows import FoldedGlobalQKV, global_rows
from longchar.attention.pattern import local_global_attention
from longchar.models.config import ModelConfig, Window
from longchar.models.layers import Dense, Norm
from longchar.models.positions import Rotation, rotate
from longchar.models.weights import Role, weight


class Encoded(NamedTuple):
    """The encoder's output."""

    latents: Float[Array, "batch latents width"]
    segments: Int[Array, "batch latents"]
    latent_of_id: Int[Array, "batch input"]


class Context(NamedTuple):
    """What all layers of a stack share. `step` is the position being decoded with a cache.

    With `whole`, the inputs are only global tokens, and these are what they read, and its segments.
    """

    segments: Int[Array, "batch length"]
    global_positions: Int[Array, "batch slots"] | None = None
    encoded: Encoded | None = None
    anchors: Int[Array, "batch length"] | None = None
    step: Int[Array, ""] | None = None
    rotation: Rotation | None = None
    relative_bias: Float[Array, "heads offsets"] | None = None
    whole: tuple[Float[Array, "batch all width"], Int[Array, "batch all"]] | None = None


class KeysValues(NamedTuple):
    key: Float[Array, "batch heads length dim"]
    value: Float[Array, "batch heads length dim"]


class Cache(NamedTuple):
    """Decoded keys and values, in the shape that matmuls take. XLA copies any other each step."""

    key: Float[Array, "batch*heads length dim"]
    value: Float[Array, "batch*heads length dim"]


class Projections(nn.Module):
    """What self-attention and cross-attention have in common."""

    config: ModelConfig

    def setup(self) -> None:
        config = self.config
        inner = config.heads * config.head_dim
        into_heads = functools.partial(Dense, config, config.width, inner, ("width", "heads"))
        self.query, self.key, self.value = into_heads(), into_heads(), into_heads()
        self.output = Dense(
            config, inner, config.width, ("heads", "width"), config.zero_init_outputs
        )
        self.query_norm, self.key_norm = Norm(config, "head_dim"), Norm(config, "head_dim")

    def heads(
        self, x: Float[Array, "*batch inner"], norm: Norm | None = None
    ) -> Float[Array, "*batch heads dim"]:
        x = x.reshape(*x.shape[:-1], self.config.heads, self.config.head_dim)
        return norm(x) if norm is not None and self.config.qk_norm else x

    def attend_to(
        self,
        memory: KeysValues | Cache,
        query: Float[Array, "batch length heads dim"],
        *pattern: Any,
        attention: Callable[..., Array] = dense_attention,
    ) -> Float[Array, "batch length width"]:
        query = query.swapaxes(1, 2) * self.config.score_scale
        return self.merge(attention(query, *memory, *pattern).swapaxes(1, 2))

    def weight_dropout(self) -> Dropout | None:
        if "attention" not in self.config.dropout_on or not self.has_rng("dropout"):
            return None
        return Dropout(self.config.dropout, self.make_rng("dropout"))

    def merge(
        self, x: Float[Array, "batch length heads dim"]
    ) -> Float[Array, "batch length width"]:
        return self.output(jax.lax.collapse(x, 2))


class SelfAttention(Projections):
    window: Window

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], context: Context, cache: Cache | None
    ) -> tuple[Float[Array, "batch length width"], Cache | None]:
        if context.whole and context.global_positions is not None:
            inputs, segments = context.whole
            folded = self._global_qkv(x, context.global_positions)._replace(inputs=inputs)
            mask = same_segment(context.segments, segments)
            return self.merge(global_rows(folded, self.config.score_scale, mask, None, None)), None
        query = self.heads(self.query(x), self.query_norm)
        key = self.heads(self.key(x), self.key_norm)
        value = self.heads(self.value(x))
        if context.rotation is not None:
            query, key = rotate(query, context.rotation), rotate(key, context.rotation)
        if cache is not None:
            return self._step(query, key, value, context, cache)
        positions, dropout = context.global_positions, self.weight_dropout()
        attended = local_global_attention(
            query,
            key,
            value,
            **self.window._asdict(),
            segment_ids=context.segments,
            global_positions=positions,
            global_qkv=None if positions is None else self._global_qkv(x, positions),
            scale=self.config.score_scale,
            relative_bias=context.relative_bias,
            dropout_rate=self.config.dropout,
            dropout_key=dropout.key if dropout else None,
            backend=self.config.attention,
        )
        return self.merge(attended), None

    def _global_qkv(
        self, x: Float[Array, "batch length width"], positions: Int[Array, "batch slots"]
    ) -> FoldedGlobalQKV:
        """Global queries match by content: neither rotation nor a key norm would fold."""
        query, key, value = (
            self._copy(f"global_{dense.name}", dense.kernel, "matrix", dense.axes).astype(x.dtype)
            for dense in (self.query, self.key, self.value)
        )
        queries = jnp.take_along_axis(x, positions[..., None], axis=1, mode="clip") @ query
        value_bias = None
        if self.query.bias is not None:
            query_bias, value_bias = (
                self._copy(f"global_{dense.name}_bias", dense.bias, "bias", ("heads",))
                for dense in (self.query, self.value)
            )
            queries, value_bias = queries + query_bias.astype(x.dtype), self.heads(value_bias)
        queries = self.heads(queries, self.query_norm)
        return FoldedGlobalQKV(queries, x, self.heads(key), self.heads(value), value_bias)

    def _copy(self, name: str, original: Any, role: Role, axes: tuple[str, ...]) -> Array:
        return weight(self, name, lambda *_: original, original.shape, role, axes)

    def _step(
        self, query: Array, key: Array, value: Array, context: Context, cache: Cache
    ) -> tuple[Float[Array, "batch 1 width"], Cache]:
        assert context.step is not None
        new = (jax.lax.collapse(array[:, 0], 0, 2) for array in (key, value))
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=context.step, axis=1)
        cache = Cache(*map(put, cache, new))
        pattern = context.step, self.window.radius, self.window.dilation, context.relative_bias
        return self.attend_to(cache, query, *pattern, attention=cached_attention), cache


class CrossAttention(Projections):
    def memory(self, encoded: Encoded) -> KeysValues:
        key = self.heads(self.key(encoded.latents), self.key_norm)
        return KeysValues(
            key.swapaxes(1, 2), self.heads(self.value(encoded.latents)).swapaxes(1, 2)
        )

    def __call__(
        self, x: Float[Array, "batch length width"], context: Context, memory: KeysValues | None
    ) -> Float[Array, "batch length width"]:
        assert context.encoded is not None
        query = self.heads(self.query(x), self.query_norm)
        segments = context.segments, context.encoded.segments
        if memory is None and self.config.folds_cross_attention(x.shape[1]):
            key, value = (self.heads(one.kernel).astype(x.dtype) for one in (self.key, self.value))
            bias = None if self.value.bias is None else self.heads(self.value.bias)
            folded = FoldedGlobalQKV(query, context.encoded.latents, key, value, bias)
            mask, scale = same_segment(*segments), self.config.score_scale
            return self.merge(global_rows(folded, scale, mask, None, self.weight_dropout()))
        memory, radius = memory or self.memory(context.encoded), self.config.cross_radius
        if not radius or context.anchors is None:
            batch, heads, keys, _ = memory.key.shape
            keep = dense_keep_factors(self.weight_dropout(), (batch, heads, x.shape[1], keys))
            return self.attend_to(memory, query, same_segment(*segments), None, keep)
        pattern = context.anchors, *segments, radius
        return self.attend_to(memory, query, *pattern, attention=anchored_attention)
