"""Products of 8-bit integers, for inference. Each output and each position has its own scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int8

from longchar.models.config import ModelConfig
from longchar.models.weights import Declaration, Path
from longchar.platforms import integer_matmul

_NAME = "quantized"


class Quantized(NamedTuple):
    values: Int8[Array, "*batch rows columns"]
    scales: Float[Array, "*batch rows"]

    @classmethod
    def of(cls, x: Float[Array, "*batch rows columns"]) -> "Quantized":
        scales = jnp.abs(x := x.astype(jnp.float32)).max(-1).clip(1e-30) / 127
        return cls(jnp.round(x / scales[..., None]).astype(jnp.int8), scales)

    def kernel(self) -> Float[Array, "columns rows"]:
        return (self.values * self.scales[:, None]).T

    def applied(self, x: Float[Array, "*batch columns"]) -> Float[Array, "*batch rows"]:
        """`x @ self.kernel()`."""
        inputs = Quantized.of(jax.lax.collapse(x, 0, -1))
        result = integer_matmul(inputs.values, self.values) * inputs.scales[:, None] * self.scales
        return result.reshape(*x.shape[:-1], -1)


def quantized_kernel(module: nn.Module) -> Quantized | None:
    """What `quantize` has left in the place of the module's kernel."""
    return module.get_variable("params", _NAME) if module.has_variable("params", _NAME) else None


def quantize(config: ModelConfig, params: Any, declarations: Mapping[Path, Declaration]) -> Any:
    """Replaces the kernels of the layers and of the logits. Embeddings stay as they are."""
    flat, rounded = flatten_dict(params), jax.jit(lambda kernel: Quantized.of(kernel.mT))
    for path, declaration in declarations.items():
        if path[-1] == "kernel" and (declaration.is_stacked or path[:-1] == ("logits",)):
            flat[(*path[:-1], _NAME)] = rounded(flat.pop(path))
    if config.predicts_ids and config.tie_embeddings:
        flat["logits", _NAME] = jax.jit(Quantized.of)(params["embedding"])
    return unflatten_dict(flat)
