"""Operations whose plain form is slow or inexact on some platform. The layers know of none.

`matmul` keeps bfloat16 operands and float32 sums in both passes. Autodiff would multiply a float32
gradient by a bfloat16 operand, at float32 speed. XLA on a CPU also widens any matmul with two batch
axes or a transposed left side, and ignores `jax.default_matmul_precision("bfloat16")`.
"""

import functools
import math
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8

from longchar.mesh import sequence_shards, tensor_shards

Side = Literal["left", "right"] | None

_FEW_ROWS = 64
# On the right side of an int8 matmul, a CPU takes as long for fewer rows as for this many.
_NARROWEST_RIGHT = 8
_EQUATIONS = {
    None: "...mk,...kn->...mn",
    "left": "...km,...kn->...mn",
    "right": "...mk,...nk->...mn",
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Without these instructions, XLA's bfloat16 products are slower than its float32 ones."""
    features = Path("/proc/cpuinfo")
    return features.exists() and "avx512_bf16" in features.read_text()


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # For `maximum`, XLA on a CPU fills an array of this size with zeros. A NaN stays one.
    return jnp.where(x <= 0, 0, x)


def gelu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    # `nn.gelu` takes `erfc`, which is slower. With `erf`, the sum needs float32.
    return (x * (1 + jax.lax.erf(x.astype(jnp.float32) * 0.5**0.5)) / 2).astype(x.dtype)


def argmax(x: Float[Array, "batch size"]) -> Int[Array, "batch"]:
    # Two plain reductions are many times quicker on a CPU than `jnp.argmax`, which pairs them.
    indices = jnp.arange(size := x.shape[1], dtype=jnp.float32)
    return jnp.where(x == x.max(-1, keepdims=True), indices, size - 1).min(-1).astype(jnp.int32)


def computed_once(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """XLA on a CPU computes a broadcast array again for each use, unless a matmul is in the way."""
    return jnp.matmul(x, jnp.eye(x.shape[-1]), precision="highest")


def operand_type(array: Array) -> Any:
    """The type in which to multiply by `array`: its own, unless JAX is asked for bfloat16."""
    asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return jnp.dtype(jnp.bfloat16) if asked == "bfloat16" else array.dtype


def forward_matmul(
    left: Array, right: Array, dtype: Any, transpose: Side = None
) -> Float[Array, "... m n"]:
    """`left @ right` in float32, from operands rounded to `dtype`, one of them maybe transposed."""
    if on_cpu() and transpose == "left" and (dtype != jnp.float32 or left.ndim > 2):
        if left.shape[-1] > right.shape[-1]:
            return forward_matmul(right, left, dtype, "left").mT
        return forward_matmul(transposed(left.astype(dtype)), right, dtype)
    *batch, rows, _ = left.shape
    if batch:
        left, right = jax.lax.collapse(left, 0, -2), jax.lax.collapse(right, 0, -2)
    elif transpose == "right" and prefers_rows(rows, dtype) and len(right) > _FEW_ROWS:
        return forward_matmul(right, left, dtype, "right").T
    if on_cpu() and rows == 1 and transpose != "left":
        result = _one_row(left, right, transpose)
    else:
        result = _einsum(left, right, dtype, transpose)
    if on_cpu():
        # Or XLA would fold a later transpose or sum into the matmul, and lose its fast kernel.
        result = jax.lax.optimization_barrier(result)
    return result.reshape(*batch, *result.shape[-2:])


def prefers_rows(rows: int, dtype: Any) -> bool:
    """Whether so few rows are quicker through a kernel that is stored as `[outputs, inputs]`.

    XLA on a CPU lays the right side of a matmul out afresh, so that had better be the small one.
    """
    return on_cpu() and 1 < rows <= _FEW_ROWS and dtype == jnp.float32


def transposed(x: Float[Array, "*batch m n"]) -> Float[Array, "*batch n m"]:
    """Moved in halves and behind a barrier, or XLA would fold it into a later matmul."""
    *batch, m, n = x.shape
    halves = x.reshape(*batch, m, math.gcd(n, 2), -1)
    return jax.lax.optimization_barrier(jnp.moveaxis(halves, -3, -1)).reshape(*batch, n, m)


def _one_row(left: Array, right: Array, transpose: Side) -> Float[Array, "... 1 n"]:
    """For a CPU, where XLA widens such a matmul anyway, so that rounding would only cost time."""
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    if len(left) > _FEW_ROWS and not transpose:
        return (left.mT * right).sum(-2, keepdims=True)
    # Any higher precision makes it add in order, which is ten times slower and no more exact.
    return jnp.einsum(_EQUATIONS[transpose], left, right, precision="default")


def matmul(
    left: Array, right: Array, dtype: Any, transpose: Literal["right"] | None = None
) -> Float[Array, "... m n"]:
    """`forward_matmul`, with a gradient of its precision. A plain matrix serves every batch."""
    if sequence_shards() * tensor_shards() > 1:
        # Joining a split batch axis to split positions or heads, as below, would gather them.
        return _einsum(left, right, dtype, transpose)
    if right.ndim > 2:
        return _matmul(left, right, dtype, transpose)
    return _matmul(jax.lax.collapse(left, 0, -1), right, dtype, transpose).reshape(
        *left.shape[:-1], -1
    )


def integer_matmul(left: Int8[Array, "m k"], right: Int8[Array, "n k"]) -> Int[Array, "m n"]:
    """`left @ right.T`."""
    if not on_cpu() or (rows := len(left)) > _FEW_ROWS:
        return jnp.einsum("mk,nk->mn", left, right, preferred_element_type=jnp.int32)

    def product(a: Array, b: Array) -> Array:
        result = jax.lax.dot_general(a, b, (((1,), (1,)), ((), ())), None, jnp.int32)
        return jax.lax.optimization_barrier(result)

    if rows >= _NARROWEST_RIGHT:  # As in `prefers_rows`, the small side goes to the right.
        return product(right, left).T
    # XLA widens a matmul with one row.
    return product(jnp.pad(left, ((0, int(rows == 1)), (0, 0))), right)[:rows]


def _einsum(left: Array, right: Array, dtype: Any, transpose: Side) -> Float[Array, "... m n"]:
    # Spelt out, since the backward pass is traced outside `jax.default_matmul_precision`, where an
    # accelerator would round float32.
    precision = "highest" if dtype == jnp.float32 else None
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(
        _EQUATIONS[transpose], *operands, precision=precision, preferred_element_type=jnp.float32
    )


def _forward(left: Array, right: Array, dtype: Any, transpose: Side) -> tuple[Array, Any]:
    return forward_matmul(left, right, dtype, transpose), (left, right)


def _backward(dtype: Any, transpose: Side, saved: Any, d_result: Array) -> tuple[Array, Array]:
    left, right = saved
    d_left = forward_matmul(d_result, right, dtype, None if transpose else "right")
    first, second = (d_result, left) if transpose else (left, d_result)
    return d_left.astype(left.dtype), forward_matmul(first, second, dtype, "left").astype(
        right.dtype
    )


_matmul = jax.custom_vjp(forward_matmul, nondiff_argnums=(2, 3))
_matmul.defvjp(_forward, _backward)
