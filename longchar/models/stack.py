"""The one Transformer block, and a stack of them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from longchar.mesh import LAYERS, keep_sharded
from longchar.models import stretches
from longchar.models.attention import (
    Cache,
    Context,
    CrossAttention,
    Encoded,
    KeysValues,
    SelfAttention,
)
from longchar.models.config import ModelConfig, Window
from longchar.models.layers import FeedForward, Norm, dropout
from longchar.models.positions import (
    RELATIVE_BUCKETS,
    places_in_segment,
    relative_buckets,
    rotation_at,
)
from longchar.models.prepared import with_transposed_kernels
from longchar.models.stretches import Hidden
from longchar.models.weights import Declaration, weight


class Block(nn.Module):
    config: ModelConfig
    window: Window

    def setup(self) -> None:
        self.cross_attention = CrossAttention(self.config)

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        context: Context,
        cache: Cache | None = None,
        memory: KeysValues | None = None,
    ) -> tuple[Hidden, Cache | None]:
        self.sow("intermediates", "hidden_state", x)
        attention = SelfAttention(self.config, self.window, name="attention")
        inputs, add = self._residual(x, norm := Norm(self.config, name="attention_norm"))
        if whole := context.whole:
            context = context._replace(whole=(self._residual(whole[0], norm)[0], whole[1]))
        attended, cache = attention(inputs, context, cache)
        x = add(attended)
        if context.encoded is not None:
            inputs, add = self._residual(x, Norm(self.config, name="cross_attention_norm"))
            x = add(self.cross_attention(inputs, context, memory))
        inputs, add = self._residual(x, Norm(self.config, name="mlp_norm"))
        return keep_sharded(add(FeedForward(self.config, name="mlp")(inputs))), cache

    def _residual(self, x: Hidden, norm: Norm) -> tuple[Hidden, Callable[[Hidden], Hidden]]:
        """A branch's input, and what adds its output. T5 normalizes before, and BERT after."""
        config = self.config
        if config.style.pre_norm:
            return norm(x), lambda output: x + dropout(config, output)
        return x, lambda output: norm(x + dropout(config, output))

    def memory(self, encoded: Encoded) -> KeysValues:
        return self.cross_attention.memory(encoded)


class LayerMemory(NamedTuple):
    """What a layer reads at every decoding step, prepared once outside the loop."""

    params: Any
    encoded: KeysValues | None


class Stack(nn.Module):
    """Blocks and a norm, which comes last in T5 and first in BERT.

    The blocks' weights are stacked along a leading axis, whether or not they are scanned, so that
    one checkpoint serves both ways. Layers can differ in their window, which `nn.scan` cannot do.
    What the blocks sow is stacked in the same way, under "layers".
    """

    config: ModelConfig
    windows: tuple[Window, ...]
    max_positions: int

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        context: Context,
        caches: list[Cache] | None = None,
        memories: list[LayerMemory] | None = None,
    ) -> tuple[Hidden, list[Cache] | None]:
        config, norm = self.config, Norm(self.config, name="norm")
        x, context = self._with_positions(x, context)
        x = keep_sharded(dropout(config, x if config.style.pre_norm else norm(x)))
        if self.is_initializing():
            self._initialize(x, context)
        elif caches is None or memories is None:
            x = self._run(x, context)
        else:
            caches = list(caches)
            for i, (window, memory) in enumerate(zip(self.windows, memories, strict=True)):
                apply: Any = self._block(window).apply
                x, caches[i] = apply(
                    {"params": memory.params}, x, context, caches[i], memory.encoded
                )
        return dropout(config, norm(x)) if config.style.pre_norm else x, caches

    def memories(self, encoded: Encoded | None, transposes: bool) -> list[LayerMemory]:
        apply: Any = self._block(self.windows[0]).apply
        return [
            LayerMemory(
                with_transposed_kernels(params) if transposes else params,
                encoded and apply({"params": params}, encoded, method="memory"),
            )
            for params in _unstack(self.get_variable("params", LAYERS))
        ]

    def _initialize(self, x: Hidden, context: Context) -> None:
        block, mutable = self._block(self.windows[0]), self._mutable()
        init = jax.vmap(lambda key: block.init(key, x, context, mutable=mutable))

        def is_declaration(node: Any) -> bool:
            return isinstance(node, Declaration)

        variables = jax.tree.map(
            lambda node: node.stacked() if is_declaration(node) else node,
            init(self._key_per_layer("params")),
            is_leaf=is_declaration,
        )
        for collection, stacked in variables.items():
            self.put_variable(collection, LAYERS, stacked)

    def _run(self, x: Hidden, context: Context) -> Hidden:
        keys = self._key_per_layer("dropout") if self.has_rng("dropout") else None
        layers: Any = self.get_variable("params", LAYERS), keys
        # In a loop, the layers share their memory.
        scans, sown = self.config.scan or x.shape[1] > stretches.BOOK_LENGTH, []
        functions = {window: self._layer(window, context, scans) for window in self.windows}
        if scans:
            first = 0
            for window, run in itertools.groupby(self.windows):
                alike = slice(first, first := first + len(list(run)))
                run_layers = jax.tree.map(lambda stacked, alike=alike: stacked[alike], layers)
                x, of_run = jax.lax.scan(functions[window], x, run_layers)
                sown.append(of_run)
        else:
            for window, layer in zip(self.windows, _unstack(layers), strict=True):
                x, of_layer = functions[window](x, layer)
                sown.append(jax.tree.map(lambda array: array[None], of_layer))
        for collection, stacked in jax.tree.map(
            lambda *parts: jnp.concatenate(parts), *sown
        ).items():
            self.put_variable(collection, LAYERS, stacked)
        return x

    @nn.nowrap
    def _layer(self, window: Window, context: Context, scans: bool) -> Callable[[Hidden, Any], Any]:
        """A block as a pure function, which also gives what the block has sown."""
        # A relative bias needs the true distance to a global token, which a stretch does not keep.
        is_local = window.radius and context.encoded is None and context.relative_bias is None
        in_stretches = is_local and stretches.reads_a_book(self, context.segments.shape[1])

        def layer(x: Hidden, params_and_key: Any) -> Any:
            params, key = params_and_key
            if in_stretches:
                reach = (window.radius or 0) * max(window.dilation)
                apply: Any = functools.partial(self._block(window).apply, {"params": params})
                return stretches.in_stretches(lambda *a: apply(*a)[0], x, context, reach), {}
            rngs = None if key is None else {"dropout": key}
            # Unlike `apply`, `bind` leaves the caller's `capture_intermediates` in force.
            block = self._block(window).bind({"params": params}, rngs=rngs, mutable=self._mutable())
            x, _ = block(x, context)
            return x, {
                name: sown for name, sown in block.variables.items() if name != "params" and sown
            }

        if self.config.remat:
            return jax.checkpoint(layer, prevent_cse=not scans)
        # Layers with the same window are then traced once.
        return jax.jit(layer)

    @nn.nowrap
    def _mutable(self) -> Any:
        assert self.scope is not None
        return self.scope.mutable

    @nn.nowrap
    def _block(self, window: Window) -> Block:
        return Block(self.config, window, parent=None)

    def _key_per_layer(self, stream: str) -> Array:
        return jax.random.split(self.make_rng(stream), len(self.windows))

    def _with_positions(self, x: Hidden, context: Context) -> tuple[Hidden, Context]:
        config, step = self.config, context.step
        if config.positions == "rotary":
            positions = jnp.arange(x.shape[1]) if step is None else step[None]
            return x, context._replace(rotation=rotation_at(positions, config.head_dim))
        init = nn.initializers.normal(config.width**-0.5)
        if config.positions == "relative":
            table = weight(
                self,
                "relative_bias",
                init,
                (RELATIVE_BUCKETS, config.heads),
                "position",
                ("buckets", "heads"),
            )
            bias = table[relative_buckets(self.windows[0].causal)].T
            return x, context._replace(relative_bias=bias)
        table = weight(
            self,
            "positions",
            init,
            (self.max_positions, config.width),
            "position",
            ("positions", "width"),
        )
        places = places_in_segment(context.segments) if step is None else step
        # Callers refuse longer inputs. Should one get here, it gives NaN and not a wrong number.
        return x + jnp.take(table, places, axis=0, mode="fill").astype(x.dtype), context


def _unstack(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [
        jax.tree.unflatten(structure, row) for row in zip(*map(jnp.unstack, leaves), strict=True)
    ]
