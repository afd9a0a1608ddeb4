"""The whole model: an encoder, then a decoder or a head. A language model is a causal encoder."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from longchar.attention.anchored import anchor_rows
from longchar.batch import Batch, pack
from longchar.errors import UserError
from longchar.mesh import keep_whole, state_spec
from longchar.models.attention import Cache, Context, Encoded
from longchar.models.config import ModelConfig
from longchar.models.front_ends import alignment, front_end_of
from longchar.models.front_ends.base import Ids, Latents, SharedEmbeddings
from longchar.models.gbst import shifted
from longchar.models.heads import Logits, head_of
from longchar.models.layers import precision_of
from longchar.models.ngrams import LONGEST_NGRAM, NgramEmbedding
from longchar.models.packing import unpacked
from longchar.models.positions import places_in_segment
from longchar.models.stack import LayerMemory, Stack
from longchar.models.weights import Declaration, Path, declaration_at, declarations_in, weight
from longchar.platforms import operand_type, prefers_rows
from longchar.vocabulary import EOS

# So few decoding steps do not repay a copy of the weights.
_FEW_STEPS = 32


class DecoderMemory(NamedTuple):
    """What stays fixed while decoding."""

    encoded: Encoded | None
    layers: list[LayerMemory]

    def of_rows(self, rows: Int[Array, "kept"]) -> "DecoderMemory":
        taken: Any = functools.partial(jax.tree.map, lambda x: x[rows])
        layers = [layer._replace(encoded=taken(layer.encoded)) for layer in self.layers]
        return DecoderMemory(taken(self.encoded), layers)


class DecoderState(NamedTuple):
    """What each decoding step updates. Every leaf goes row by row, so beams can reorder it."""

    caches: list[Cache]
    recent: Int[Array, "batch longest_ngram"]


def at_model_precision(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(self: "Transformer", *arguments: Any, **keywords: Any) -> Any:
        with jax.default_matmul_precision(precision_of(self.config).matmuls):
            return method(self, *arguments, **keywords)

    return wrapped


class Transformer(nn.Module):
    """Dropout acts when `apply` is given a "dropout" key. A front end's losses go to "losses"."""

    config: ModelConfig

    def setup(self) -> None:
        config, front_end = self.config, front_end_of(self.config)
        self.dtype = precision_of(config).activations
        init, axes = nn.initializers.normal(config.style.embedding_std), ("vocab", "width")
        if config.has_decoder or front_end.uses_embedding:
            shape = config.vocab_size, config.width
            self.embedding = weight(self, "embedding", init, shape, "embedding", axes)
        if config.token_types:
            shape = config.token_types, config.width
            self.token_types = weight(self, "token_types", init, shape, "position", axes)
        self.ngrams = NgramEmbedding(config.ngram_rows, config.width)
        # Its weights are stored under its own name, so that no other front end's load into it.
        setattr(self, config.front_end_name, front_end(config))
        self.encoder = Stack(config, config.encoder_windows, config.max_positions)
        self.decoder = Stack(config, config.decoder_windows, config.decoder_max_positions)
        self.logits = Logits(config)
        self.head = head_of(config)(config)

    @property
    def front_end(self) -> Any:
        return getattr(self, self.config.front_end_name)

    @property
    def shared(self) -> SharedEmbeddings:
        return SharedEmbeddings(self._embed, self.ngrams if self.config.ngram_rows else None)

    @at_model_precision
    def __call__(self, batch: Batch) -> Float[Array, "batch ... outputs"]:
        """The logits for each target, or the outputs of an encoder head."""
        config, encoded = self.config, self.encode(batch)
        if config.has_decoder:
            return self.decode(batch, encoded)
        if config.is_causal:
            return self.logits(encoded.latents, self.embedding)
        if config.predicts_masked:
            masked = jnp.take_along_axis(encoded.latents, batch.target_positions[..., None], 1)
            return self.logits(masked, self.embedding)
        return self.head(encoded)

    @at_model_precision
    def encode(self, batch: Batch) -> Encoded:
        """In a causal model, position i has read the ids before i."""
        if batch.packed:
            return unpacked(self.config, self.encode(batch.packed.rows), batch)
        latents = self._latents(batch)
        for name, term in latents.losses.items():
            self.sow("losses", name, term)
        return self.encode_latents(latents, batch)

    @at_model_precision
    def encode_latents(self, latents: Latents, batch: Batch) -> Encoded:
        config, x = self.config, latents.values
        if config.second_type:
            x += self.token_types[_in_second_text(config, latents, batch)]
        elif config.token_types:
            x += self.token_types[0]
        latent_of_id, context = keep_whole(latents.latent_of_id), Context(latents.segments)
        if config.has_globals:
            context = context._replace(
                global_positions=_latents_at(latent_of_id, batch.global_positions)
            )
        x, _ = self.encoder(x.astype(self.dtype), context)
        return Encoded(x, latents.segments, latent_of_id)

    @at_model_precision
    def decode(self, batch: Batch, encoded: Encoded) -> Float[Array, "batch target vocab"]:
        segments = batch.target_segments
        x = self._embed(self._previous(batch.targets, segments), segments)
        x, _ = self.decoder(*self._anchored(x, Context(segments, encoded=encoded), batch.anchors))
        return self.logits(x, self.embedding)

    @at_model_precision
    def embedding_logits(self, ids: Ids, segments: Ids) -> Float[Array, "batch length vocab"]:
        """A guess at each next id from the embeddings alone, with no layer in between."""
        x = self._embed(ids, segments)
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.config.norm_epsilon)
        return self.logits(x.astype(self.dtype), self.embedding)

    @at_model_precision
    def start_decoding(
        self, batch: Batch, length: int, copies: int = 1
    ) -> tuple[DecoderMemory, DecoderState]:
        """Prepares up to `length` calls of `decode_step`, with `copies` rows for each text."""
        config, rows, stack = self.config, len(batch.inputs) * copies, self._causal_stack()
        encoded = self.encode(batch) if config.has_decoder else None
        encoded = jax.tree.map(lambda x: x.repeat(copies, axis=0), encoded)
        empty = jnp.zeros((rows * config.heads, length, config.head_dim), self.dtype)
        state = DecoderState(
            [Cache(empty, empty)] * len(stack.windows), jnp.zeros((rows, LONGEST_NGRAM), jnp.int32)
        )
        transposes = length > _FEW_STEPS and prefers_rows(rows, operand_type(empty))
        projected = None if config.folds_cross_attention(length) else encoded
        return DecoderMemory(encoded, stack.memories(projected, transposes)), state

    @at_model_precision
    def decode_step(
        self,
        memory: DecoderMemory,
        state: DecoderState,
        previous: Int[Array, "batch"],
        step: Array,
        anchors: Int[Array, "batch 1"] | None = None,
    ) -> tuple[Float[Array, "batch vocab"], DecoderState]:
        """The logits for position `step`. At step 0, `previous` is not read."""
        previous = jnp.where(step == 0, self.config.start_id, previous)
        recent = jnp.concatenate([state.recent[:, 1:], previous[:, None]], axis=1)
        x = self._embed(recent, jnp.ones_like(recent))[:, -1:]
        context = Context(jnp.ones_like(recent[:, :1]), encoded=memory.encoded, step=step)
        x, context = self._anchored(x, context, anchors)
        x, caches = self._causal_stack()(x, context, state.caches, memory.layers)
        assert caches is not None
        return self.logits(x, self.embedding)[:, 0], DecoderState(caches, recent)

    def _causal_stack(self) -> Stack:
        return self.decoder if self.config.has_decoder else self.encoder

    def _previous(self, ids: Ids, segments: Ids) -> Ids:
        is_first = shifted(segments, segments, -1) == 0
        return keep_whole(jnp.where(is_first, self.config.start_id, shifted(ids, segments, -1)))

    def _embed(self, ids: Ids, segments: Ids) -> Float[Array, "batch length width"]:
        x = jnp.take(self.embedding, ids, axis=0, mode="clip")
        return x + self.ngrams(ids, segments) if self.config.ngram_rows else x

    def _latents(self, batch: Batch) -> Latents:
        config, module, segments = self.config, self.front_end, batch.input_segments
        ids = self._previous(batch.inputs, segments) if config.is_causal else batch.inputs
        if batch.room:
            count = batch.room.latents
            latents = module.between_borders(
                ids, segments, self.shared, batch.borders, count, batch.notes
            )
        else:
            count = module.max_latents(config, ids.shape[1])
            latents = module(ids, segments, self.shared)
        shapes = (len(ids), count, config.width), (len(ids), count), ids.shape
        if not isinstance(latents, Latents) or shapes != tuple(map(jnp.shape, latents[:3])):
            raise UserError(
                f"{type(module).__name__}.__call__ must give longchar.Latents of the shapes "
                f"{shapes} for ids of {ids.shape}, as its max_latents says"
            )
        return latents

    def _anchored(
        self, x: Float[Array, "batch target width"], context: Context, positions: Ids | None
    ) -> tuple[Float[Array, "batch target width"], Context]:
        """Points each target at its anchor, the latent that holds the given input position.

        Without it, a decoder is slow to learn to find its gap, and ignores the encoder meanwhile.
        """
        if positions is None or (encoded := context.encoded) is None:
            return x.astype(self.dtype), context
        anchors = _latents_at(encoded.latent_of_id, positions)
        is_own = jnp.take_along_axis(encoded.segments, anchors, 1) == context.segments
        anchors = keep_whole(jnp.where(is_own & (context.segments != 0), anchors, -1))
        if self.config.anchor:
            x += anchor_rows(encoded.latents, anchors)
        return x.astype(self.dtype), context._replace(anchors=anchors)


def _in_second_text(config: ModelConfig, latents: Latents, batch: Batch) -> Int[Array, "batch n"]:
    """1 for the latents after the EOS that ends the first text of a pair."""
    segments, index = batch.input_segments, jnp.arange(batch.inputs.shape[1])
    eos = EOS if config.tokenizer == "byteified" else config.eos_id
    follows_end = jnp.where(shifted(batch.inputs, segments, -1) == eos, index, -1)
    is_second = jax.lax.cummax(follows_end, axis=1) > index - places_in_segment(segments)
    rows, types = jnp.arange(len(segments))[:, None], jnp.zeros_like(latents.segments)
    return types.at[rows, latents.latent_of_id].max(is_second.astype(types.dtype), mode="drop")


def _latents_at(latent_of_id: Ids, positions: Int[Array, "batch n"]) -> Int[Array, "batch n"]:
    """The latent of the id at each position. -1 stays -1."""
    found = jnp.take_along_axis(latent_of_id, positions, 1, mode="clip")
    return keep_whole(jnp.where(positions >= 0, found, -1))


def _init(config: ModelConfig, key: Array, mutable: Any) -> Any:
    return Transformer(config).init(key, pack([[]], alignment(config), 1), mutable=mutable)


def init_params(config: ModelConfig, key: Array) -> Any:
    return _init(config, key, "params")["params"]


def param_shapes(config: ModelConfig) -> Any:
    return jax.tree.map(lambda leaf: leaf, _variable_shapes(config)["params"])


def param_declarations(config: ModelConfig) -> dict[Path, Declaration]:
    return declarations_in(_variable_shapes(config))


def kinds_of(config: ModelConfig) -> Any:
    """What a cache's key needs beside the config, since a notebook may define a kind again."""
    return front_end_of(config), head_of(config)


def _variable_shapes(config: ModelConfig) -> Any:
    return _cached_shapes(config, kinds_of(config))


@functools.lru_cache(maxsize=16)
def _cached_shapes(config: ModelConfig, kinds: Any) -> Any:
    return jax.eval_shape(lambda: _init(config, jax.random.key(0), mutable=True))


def with_sharding(config: ModelConfig, shapes: Any, mesh: Mesh) -> Any:
    """The shapes of the model's parameters, or of any state made from them, placed on the mesh."""
    declarations = param_declarations(config)

    def place(path: Any, array: Any) -> jax.ShapeDtypeStruct:
        spec = state_spec(array.shape, declaration_at(declarations, path).axes, mesh)
        sharding = NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, shapes)
