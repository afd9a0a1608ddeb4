"""Dropout as a function of a seed for each query and of the key's offset.

So no mask is stored, and any tiling or sharding of the queries, in either pass, drops the same
weights. It is also far quicker than JAX's own random bits.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from longchar.hashing import scrambled


class Dropout(NamedTuple):
    """The chance of dropping a weight, and a random key."""

    rate: float
    key: Array


def draw_seeds(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "*shape 1"]:
    first, *_, last = jax.random.key_data(key)
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(*shape, 1)
    return scrambled(scrambled(first + index) ^ last)


def keep_factors(
    rate: float, seeds: UInt32[Array, "*batch queries 1"], offsets: Int[Array, "#queries keys"]
) -> Float[Array, "*batch queries keys"]:
    """Zero for a dropped weight, and `1 / (1 - rate)` for a kept one."""
    bits = scrambled(seeds + offsets.astype(jnp.uint32) * jnp.uint32(0x9E3779B9))
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), jnp.float32(1 / (1 - rate)), 0)


def dense_keep_factors(
    dropout: Dropout | None, shape: tuple[int, ...]
) -> Float[Array, "*shape"] | None:
    if dropout is None:
        return None
    return keep_factors(dropout.rate, draw_seeds(dropout.key, shape[:-1]), jnp.arange(shape[-1]))
