"""A small convolutional network, which tells each byte or chunk what surrounds it."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from longchar.models.gbst import shifted
from longchar.models.weights import weight
from longchar.platforms import matmul, operand_type, relu

Segments = Int[Array, "batch length"]
Features = Float[Array, "batch length width"]

_WIDE_FEATURES = 8


class Linear(nn.Module):
    outputs: int
    zero_init: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        zeros, shape = nn.initializers.zeros, (x.shape[-1], self.outputs)
        init = zeros if self.zero_init else nn.initializers.lecun_normal()
        kernel = weight(self, "kernel", init, shape, "matrix", ("inputs", "outputs"))
        bias = weight(self, "bias", zeros, shape[1:], "bias", ("outputs",))
        return matmul(x, kernel, operand_type(x)) + bias


def normalized(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-8)


def neighbours(x: Features, segments: Segments, offset: int) -> Features:
    """What lies `offset` places further on, or zeros where that is outside the segment."""
    is_inside = shifted(segments, segments, offset) != 0
    return jnp.where(is_inside[..., None], jnp.roll(x, -offset, axis=1), 0)


class Context(nn.Module):
    """Residual convolutions of width 3, and after the first, a mean over `3**reach` positions.

    The mean shows how noisy the text is. In a clean one, an odd spelling is probably meant.
    """

    dilations: tuple[int, ...]
    reach: int

    @nn.compact
    def __call__(self, x: Features, segments: Segments) -> Features:
        for layer, dilation in enumerate(self.dilations):
            own = normalized(x)
            taps = [neighbours(own, segments, -dilation), own, neighbours(own, segments, dilation)]
            x += relu(Linear(x.shape[-1], name=f"convolution_{layer}")(jnp.concatenate(taps, -1)))
            if layer == 0:
                mean = self._mean(relu(Linear(_WIDE_FEATURES, name="summary")(x)), segments)
                x += Linear(x.shape[-1], name="from_mean")(mean)
        return normalized(x)

    def _mean(self, x: Features, segments: Segments) -> Features:
        sums = jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1)
        for offset in (3**power for power in range(self.reach)):
            sums += neighbours(sums, segments, -offset) + neighbours(sums, segments, offset)
        return sums[..., :-1] / sums[..., -1:]
