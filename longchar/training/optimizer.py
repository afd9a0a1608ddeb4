"""Optimizers and learning-rate schedules.

The rate is computed on the host and passed to the step, so runs that differ only in their rate,
schedule or length share one compilation and one layout of optimizer state.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from longchar.config import OptimizerConfig
from longchar.models.weights import Declaration, Path, declaration_at
from longchar.training import muon


class UpdateRule(NamedTuple):
    """The part of an `OptimizerConfig` that is compiled into the step."""

    name: str
    weight_decay: float
    clip_norm: float
    embedding_factor: float
    decay_all: bool = False
    transfer: bool = False

    @classmethod
    def of(cls, config: OptimizerConfig) -> "UpdateRule":
        return cls(*(getattr(config, key) for key in cls._fields))


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate for update `step`, from 1 to `steps`."""
    warmup = max(config.warmup_steps, 1)
    if config.schedule == "inverse_sqrt":
        # As in T5, it holds the peak during the warm-up.
        return config.learning_rate * math.sqrt(warmup / max(step, warmup))
    # However short the run, the rate reaches its peak.
    warmup = min(warmup, max(steps // 2, 1))
    left = min(1.0, (steps + 1 - step) / min(config.decay_fraction * steps, steps + 1 - warmup))
    decay = {"constant": 1.0, "linear": left, "cosine": math.sin(left * math.pi / 2) ** 2}
    return config.learning_rate * min(step / warmup, decay[config.schedule])


def make_optimizer(
    rule: UpdateRule,
    rate: Any,
    declarations: Mapping[Path, Declaration],
    matmul_type: str = "float32",
    rate_factors: Mapping[Path, float] | None = None,
) -> optax.GradientTransformation:
    def where(test: Callable[[Declaration], Any]) -> Callable[[Any], Any]:
        return functools.partial(
            jax.tree.map_with_path, lambda path, _: test(declaration_at(declarations, path))
        )

    decay = rule.weight_decay
    decayed = where(lambda weight: rule.decay_all or weight.role == "matrix")
    if rule.name == "adafactor":
        # Optax's, except that stacked layers each have their own scale, and decay follows the rate.
        optimizer = optax.chain(
            optax.scale_by_factored_rms(),
            _layer_by_layer(optax.clip_by_block_rms(1.0), declarations),
            optax.scale_by_learning_rate(rate, flip_sign=False),
            _layer_by_layer(optax.scale_by_param_block_rms(), declarations),
            optax.add_decayed_weights(decay * rate, decayed),
            optax.scale(-1),
        )
    elif rule.name == "adamw":
        optimizer = optax.adamw(rate, b2=0.98, weight_decay=decay, mask=decayed)
    else:
        for_matrices = optax.chain(
            muon.scale_by_muon(declarations, matmul_type),
            muon.scale_by_size(),
            optax.add_decayed_weights(decay),
            optax.scale_by_learning_rate(rate),
        )
        others_decay = decay if rule.decay_all else 0.0
        for_others = optax.adamw(rate, b2=0.98, weight_decay=others_decay, nesterov=True)
        optimizer = optax.partition(
            {"muon": for_matrices, "adam": for_others},
            where(lambda weight: "muon" if weight.role == "matrix" else "adam"),
        )
    if rule.name != "adafactor":
        # Embeddings' entries are far larger than other weights. Adafactor allows for that itself.
        embeddings = where(lambda weight: weight.role == "embedding")
        optimizer = optax.chain(
            optimizer, optax.masked(optax.scale(rule.embedding_factor), embeddings)
        )
    clip = _clipped(rule.clip_norm) if rule.clip_norm else optax.identity()
    optimizer = optax.chain(clip, optimizer)
    return _scaled(optimizer, rate_factors) if rate_factors else optimizer


def _clipped(most: float) -> optax.GradientTransformation:
    """Optax's divides each entry, for which XLA on a CPU makes another pass over all of them."""

    def clip(gradients: Any, _: Any) -> Any:
        return optax.tree.scale(most / jnp.maximum(optax.tree.norm(gradients), most), gradients)

    return optax.stateless(clip)


def _scaled(
    optimizer: optax.GradientTransformation, factors: Mapping[Path, float]
) -> optax.GradientTransformation:
    """Scales each step but not its weight decay, and leaves the stored state's layout as it is."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        own = jax.tree.map_with_path(lambda at, _: factors[tuple(k.key for k in at)], gradients)
        updates, state = optimizer.update(gradients, state, jax.tree.map(jnp.divide, params, own))
        return jax.tree.map(jnp.multiply, updates, own), state

    return optax.GradientTransformation(optimizer.init, update)


def _layer_by_layer(
    stateless: optax.GradientTransformation, declarations: Mapping[Path, Declaration]
) -> optax.GradientTransformation:
    def one_array(update: Any, weights: Any) -> Any:
        return stateless.update(update, optax.EmptyState(), weights)[0]

    def one_leaf(path: Any, update: Any, weights: Any) -> Any:
        is_stacked = declaration_at(declarations, path).is_stacked
        return (jax.vmap(one_array) if is_stacked else one_array)(update, weights)

    return optax.stateless(functools.partial(jax.tree.map_with_path, one_leaf))
