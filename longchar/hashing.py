"""A quick hash of integers on the device. Saved weights depend on it."""

import jax.numpy as jnp
from jaxtyping import Array, Integer, UInt32


def scrambled(numbers: Integer[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer."""
    x = numbers.astype(jnp.uint32)
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
