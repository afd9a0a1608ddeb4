"""Flash attention's arithmetic on one tile (Dao, 2023), with logarithms to base 2."""

import math
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from longchar.attention.dense import MASKED
from longchar.attention.hopper.sweep import BLOCK, Kernel, by_column, by_row

_LOG2_E = math.log2(math.e)
# For a query without keys, whose output is then zero.
_LEAST_TOTAL = 1e-30


def forward(scale: float) -> Kernel:
    """Queries visit keys and values. It gives the output, and the log of the softmax's total."""

    def start(own: Any, _: Any) -> Any:
        vector = plgpu.layout_cast(jnp.zeros(BLOCK, jnp.float32), plgpu.Layout.WGMMA.reduce(1))
        return _zeros_like(own[0]), vector + MASKED, vector

    def step(own: Any, other: Any, _: Any, masked: Any, carry: Any) -> Any:
        (query,), (key, value), (output, peak, total) = own, other, carry
        scores = masked(_pairwise((query, key))[0] * (scale * _LOG2_E))
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp2(scores - by_row(new_peak)), jnp.exp2(peak - new_peak)
        (output,) = _accumulated((output * by_row(shrink, output.shape[1]), weights, value))
        return output, new_peak, total * shrink + weights.sum(1)

    def finish(carry: Any) -> Any:
        output, peak, total = carry
        total = jnp.maximum(total, _LEAST_TOTAL)
        return [output * by_row(1 / total, output.shape[1])], [peak + jnp.log(total) * _LOG2_E]

    return Kernel(start, step, finish, (1, 1))


def query_gradient(scale: float) -> Kernel:
    """Queries visit keys and values again. It also gives the mean gradient of their weights."""

    def start(own: Any, statistics: Any) -> Any:
        query, d_output, output = own
        products = d_output[...].astype(jnp.float32) * output[...].astype(jnp.float32)
        mean = plgpu.layout_cast(products, plgpu.Layout.WGMMA).sum(1)
        return _zeros_like(query), statistics[0], mean

    def step(own: Any, other: Any, _: Any, masked: Any, carry: Any) -> Any:
        (query, d_output, _), (key, value), (d_query, log_total, mean) = own, other, carry
        scores, d_weights = _pairwise((query, key), (d_output, value))
        weights = jnp.exp2(masked(scores * (scale * _LOG2_E) - by_row(log_total)))
        (d_query,) = _accumulated((d_query, weights * (d_weights - by_row(mean)), key))
        return d_query, log_total, mean

    return Kernel(start, step, lambda carry: ([carry[0] * scale], [carry[2]]), (1, 1))


def key_gradient(scale: float) -> Kernel:
    """Keys and values visit their queries, so each tile is the transpose of the other passes'."""

    def step(own: Any, other: Any, statistics: Any, masked: Any, carry: Any) -> Any:
        (key, value), (query, d_output), (log_total, mean) = own, other, statistics
        scores, d_weights = _pairwise((key, query), (value, d_output))
        weights = jnp.exp2(masked(scores * (scale * _LOG2_E) - by_column(log_total)))
        d_scores = weights * (d_weights - by_column(mean))
        return _accumulated((carry[0], d_scores, query), (carry[1], weights, d_output))

    def finish(carry: Any) -> Any:
        return [carry[0] * scale, carry[1]], []

    return Kernel(lambda own, _: tuple(map(_zeros_like, own)), step, finish, (2, 0))


def _zeros_like(matrix: Any) -> Float[Array, "block dim"]:
    return plgpu.layout_cast(jnp.zeros(matrix.shape, jnp.float32), plgpu.Layout.WGMMA)


def _pairwise(*pairs: tuple[Any, Any]) -> list[Float[Array, "block block"]]:
    """`left @ right.T` for each pair. All are started before any is awaited."""

    def multiply(*results: Any) -> list[Array]:
        for result, (left, right) in zip(results, pairs, strict=True):
            plgpu.wgmma(result, left, right.transpose((1, 0)))
        return [result[...] for result in results]

    return pl.run_scoped(multiply, *[plgpu.ACC((BLOCK, BLOCK), jnp.float32)] * len(pairs))


def _accumulated(*terms: tuple[Array, Array, Any]) -> tuple[Float[Array, "block dim"], ...]:
    """`total + left @ right` for each term."""
    lefts = [left.astype(right.dtype) for _, left, right in terms]

    def multiply(totals: Any) -> None:
        for total, left, (*_, right) in zip(totals, lefts, terms, strict=True):
            plgpu.wgmma(total, left, right)

    return pl.run_state(multiply)(tuple(plgpu.ACC.init(total) for total, *_ in terms))
