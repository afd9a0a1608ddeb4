"""The small pieces of a Transformer block."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from longchar.attention.dropout import Dropout, dense_keep_factors
from longchar.mesh import keep_units_split
from longchar.models.config import ModelConfig
from longchar.models.prepared import prepared_kernel
from longchar.models.weights import Role, weight
from longchar.platforms import cpu_has_bfloat16, gelu, matmul, on_cpu, operand_type, relu

ACTIVATIONS: dict[str, Any] = {
    "squared_relu": lambda x: jnp.square(relu(x)),
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": nn.gelu,
}


class Precision(NamedTuple):
    """The type of activations, and of the operands of matmuls. Weights are float32."""

    activations: str
    matmuls: str


def precision_of(config: ModelConfig) -> Precision:
    name: str = config.precision
    if name in ("auto", "int8"):
        # Published scores reproduce in float32. Under int8, this is for what is not quantized.
        name = "float32" if on_cpu() else "bfloat16"
    return Precision("float32", "bfloat16") if name == "mixed" else Precision(name, name)


def for_training(config: ModelConfig) -> ModelConfig:
    """Training takes bfloat16 products on a CPU too, if it has them."""
    is_quicker = config.precision == "auto" and on_cpu() and cpu_has_bfloat16()
    return config.updated({"precision": "mixed"}) if is_quicker else config


class Dense(nn.Module):
    config: ModelConfig
    inputs: int
    outputs: int
    axes: tuple[str, str]
    zero_init: bool = False
    role: Role = "matrix"

    def setup(self) -> None:
        init = nn.initializers.zeros if self.zero_init else nn.initializers.lecun_normal()
        shape, self.prepared = (self.inputs, self.outputs), prepared_kernel(self)
        if self.prepared:
            self.kernel = self.prepared.kernel()
        else:
            self.kernel = weight(self, "kernel", init, shape, self.role, self.axes)
        self.bias = (
            weight(self, "bias", nn.initializers.zeros, (self.outputs,), "bias", self.axes[1:])
            if self.config.style.biases
            else None
        )

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        if self.prepared:
            result = self.prepared.applied(x)
        else:
            result = matmul(x, self.kernel.astype(x.dtype), operand_type(x))
        result = (result if self.bias is None else result + self.bias).astype(x.dtype)
        return keep_units_split(result, self.axes[1])


class Norm(nn.Module):
    """An RMS norm or a layer norm over the last axis, computed in float32."""

    config: ModelConfig
    axis: str = "width"

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        is_centred, wide = self.config.style.layer_norm, x.astype(jnp.float32)
        if is_centred:
            wide -= wide.mean(-1, keepdims=True)
        wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.config.norm_epsilon)
        wide *= weight(self, "scale", nn.initializers.ones, x.shape[-1:], "norm", (self.axis,))
        if is_centred:
            wide += weight(self, "bias", nn.initializers.zeros, x.shape[-1:], "norm", (self.axis,))
        return wide.astype(x.dtype)


class _Dropout(nn.Module):
    rate: float

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not self.rate or not self.has_rng("dropout"):
            return x
        keep = dense_keep_factors(Dropout(self.rate, self.make_rng("dropout")), x.shape)
        return jnp.multiply(x, keep).astype(x.dtype)  # type: ignore[arg-type]


def dropout(config: ModelConfig, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Call it in a compact method. It acts only when the model is given a "dropout" key."""
    return _Dropout(config.dropout)(x)


class FeedForward(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        config = self.config
        widen = functools.partial(Dense, config, config.width, config.mlp_width, ("width", "mlp"))
        hidden = ACTIVATIONS[config.activation](widen(name="up")(x))
        if config.gated:
            hidden *= widen(name="linear")(x)
        down = Dense(
            config,
            config.mlp_width,
            config.width,
            ("mlp", "width"),
            config.zero_init_outputs,
            name="down",
        )
        return down(dropout(config, hidden) if "activations" in config.dropout_on else hidden)
