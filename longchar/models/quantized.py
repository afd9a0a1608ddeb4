"""Products of 8-bit integers, for inference. Each output and each position has its own scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from longchar.models.config import ModelConfig
from longchar.models.prepared import PREPARED, with_prepared_kernels
from longchar.models.weights import Declaration, Path
from longchar.platforms import integer_matmul


class Quantized(NamedTuple):
    """A transposed kernel, and the sum of each of its rows."""

    values: Int8[Array, "*layers outputs inputs"]
    scales: Float[Array, "*layers outputs"]
    sums: Float[Array, "*layers outputs"]

    @classmethod
    def of(cls, rows: Float[Array, "*layers outputs inputs"]) -> "Quantized":
        values, scales = _rounded(rows, jnp.abs(rows).max(-1))
        return cls(values, scales, values.sum(-1, dtype=jnp.float32) * scales)

    def kernel(self) -> Float[Array, "inputs outputs"]:
        return (self.values * self.scales[:, None]).T

    def applied(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """`x @ self.kernel()`. Each position is centred, which after a ReLU gains a bit."""
        flat = jax.lax.collapse(x, 0, -1).astype(jnp.float32)
        low, high = flat.min(-1), flat.max(-1)
        # The centre is a whole number of steps, so that zeros stay exact.
        step = (high - low).clip(1e-30) / 253
        centres = (jnp.round((low + high) / 2 / step) * step)[:, None]
        values, scales = _rounded(flat - centres, 127 * step)
        result = integer_matmul(values, self.values) * scales[:, None] * self.scales
        return (result + centres * self.sums).reshape(*x.shape[:-1], -1)


def _rounded(rows: Float[Array, "*rows n"], reach: Float[Array, "*rows"]) -> tuple[Array, Array]:
    scales = reach.clip(1e-30) / 127
    return jnp.round(rows / scales[..., None]).astype(jnp.int8), scales


def quantize(config: ModelConfig, params: Any, declarations: Mapping[Path, Declaration]) -> Any:
    """Replaces the kernels of the layers and of the logits. Embeddings stay as they are."""

    def is_rounded(path: Path) -> bool:
        return path in declarations and (declarations[path].is_stacked or path[:-1] == ("logits",))

    rounded = jax.jit(lambda kernel: Quantized.of(kernel.mT))
    params = with_prepared_kernels(params, rounded, is_rounded)
    if config.predicts_ids and config.tie_embeddings:
        params.setdefault("logits", {})[PREPARED] = jax.jit(Quantized.of)(params["embedding"])
    return params
