"""The least time that some work can take on this machine, to set beside the time that it takes."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

import longchar
from benchmarks.machine import ON_CPU
from benchmarks.timing import seconds_of
from longchar.models.flops import training_flops
from longchar.platforms import forward_matmul, integer_matmul

_SIDE = 2048 if ON_CPU else 8192
_TRIALS = 10


def forward_flops(
    model: longchar.Model, texts: Sequence[str], targets: Iterable[int]
) -> list[float]:
    """For each text, with as many targets as its entry says."""
    pairs = zip(map(len, model.tokenizer.encode(texts)), targets, strict=False)
    return [training_flops(model.config.model, *lengths) / 3 for lengths in pairs]


def matmuls_alone(flops: float, dtype: str) -> dict[str, float]:
    """At the rate of one large matmul, with nothing wasted on padding or masked pairs."""
    matrix = jax.random.normal(jax.random.key(0), (_SIDE, _SIDE)).astype(dtype)
    matmul = integer_matmul if dtype == "int8" else functools.partial(forward_matmul, dtype=dtype)
    square = functools.partial(jax.jit(matmul), matrix, matrix)
    best = min(seconds_of(square) for _ in range(_TRIALS))
    return {"limit: the matmuls alone": best * flops / (2 * _SIDE**3)}


def reading_alone(size: int, times: int) -> dict[str, float]:
    """For `size` bytes of weights that are read again and again, at the speed of a plain sum."""
    weights = jax.random.normal(jax.random.key(0), (size // 4 // _SIDE, _SIDE))
    total = functools.partial(jax.jit(lambda x: jnp.sum(x, 1)), weights)
    best = min(seconds_of(total) for _ in range(_TRIALS))
    return {"limit: reading the weights alone": best * times}
