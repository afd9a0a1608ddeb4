"""Attention, forward and backward, beside Hugging Face's `LongformerSelfAttention`.

Its projections are taken out, so that both sides do attention alone, on the same arrays.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import LongformerConfig
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

from benchmarks.bounds import matmuls_alone
from benchmarks.machine import (
    ON_CPU,
    OUR_TYPES,
    PEER_DEVICE,
    PEER_TYPES,
    eager_and_compiled,
    peak_megabytes,
    waiting,
)
from benchmarks.timing import Row, compare, median_seconds
from longchar import local_global_attention
from longchar.attention.backends import Job, kernels_for
from longchar.models.config import Window
from longchar.models.flops import attended_pairs


class Shape(NamedTuple):
    length: int = 4096
    heads: int = 12
    dim: int = 64
    radius: int = 256
    globals: int = 8
    dilation: int = 1

    def __str__(self) -> str:
        return "{:,} x {} x {}, radius {}, {} globals".format(*self)

    def flops(self) -> int:
        """Two matmuls forward, and five backward, since the scores are not kept."""
        window = Window(self.radius, (self.dilation,) * self.heads, causal=False)
        return 14 * self.dim * attended_pairs(window, self.length, self.globals)

    def arrays(self) -> np.ndarray:
        """Query, key and value."""
        return np.random.default_rng(0).standard_normal((3, 1, *self[:3]), np.float32)


def our_passes(shape: Shape, dtype: str, backend: str = "auto") -> tuple[Callable[[], Any], Any]:
    """The compiled call, and XLA's count of its memory."""

    def run(arrays: list[jax.Array], positions: jax.Array) -> Any:
        options: Any = {"radius": shape.radius, "dilation": shape.dilation, "backend": backend}
        attend = functools.partial(local_global_attention, **options, global_positions=positions)
        output, pull_back = jax.vjp(attend, *arrays)
        return output, pull_back(arrays[0])

    # A CPU is quickest with float32 arrays, even for bfloat16 products.
    arrays = [jnp.asarray(array, "float32" if ON_CPU else dtype) for array in shape.arrays()]
    arguments = arrays, jnp.arange(shape.globals)[None]
    with jax.default_matmul_precision(dtype):
        compiled: Any = jax.jit(run).lower(*arguments).compile()
    return functools.partial(compiled, *arguments), compiled.memory_analysis()


def longformer_passes(shape: Shape, dtype: str) -> tuple[Any, Callable[[Any], Any]]:
    """The module, and what runs it."""
    width, window = shape.heads * shape.dim, 2 * shape.radius
    config = LongformerConfig(
        hidden_size=width, num_attention_heads=shape.heads, attention_window=[window]
    )
    module = LongformerSelfAttention(config, 0).eval()
    padding = -shape.length % window  # It takes only whole windows.
    arrays = np.pad(shape.arrays().reshape(3, -1, 1, width), ((0, 0), (0, padding), (0, 0), (0, 0)))
    tensors = [_tensor(array, dtype) for array in arrays]
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        # It scales its queries in place.
        given = tensor.clone if name == "query" else tensor.contiguous
        getattr(module, name).forward = lambda _, given=given: given()
        getattr(module, f"{name}_global").forward = lambda x, t=tensor: t[: len(x)]
    module.query_global.forward = lambda x: tensors[0][: len(x)].clone()
    inputs = tensors[0].detach().transpose(0, 1)
    flags = torch.zeros_like(inputs[..., 0])
    flags[:, : shape.globals], flags[:, shape.length :] = 1e4, -1e4

    def run(module: Any) -> Any:
        options = {"is_index_masked": flags < 0, "is_index_global_attn": flags > 0}
        output = module(inputs, flags, is_global_attn=True, **options)[0]
        return output, torch.autograd.grad(output, tensors, inputs)

    return module, run


def flex_passes(shape: Shape) -> Callable[[], Any]:
    def sees(batch: Any, head: Any, query: Any, key: Any) -> Any:
        offset, step = key - query, shape.dilation
        in_window = (offset.abs() <= shape.radius * step) & (offset % step == 0)
        return in_window | (query < shape.globals) | (key < shape.globals)

    mask = create_block_mask(sees, None, None, shape.length, shape.length, device=PEER_DEVICE)
    tensors = [_tensor(array.swapaxes(1, 2).copy(), "bfloat16") for array in shape.arrays()]
    attend = torch.compile(flex_attention)
    return lambda: torch.autograd.grad(attend(*tensors, block_mask=mask), tensors, tensors[0].data)


def _tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.from_numpy(array).to(PEER_DEVICE, getattr(torch, dtype)).requires_grad_()


def attention() -> Iterator[Row]:
    for shape in Shape(), Shape(700, 4, 32, 32, 1), Shape(10_007, 6, 48, 100, 3):
        for dtype, peer_type in zip(OUR_TYPES, PEER_TYPES, strict=False):
            (ours, counts), (module, run) = (
                our_passes(shape, dtype),
                longformer_passes(shape, peer_type),
            )
            if dtype == "float32":
                output, expected = ours()[0], run(module)[0][:, : shape.length].numpy(force=True)
                np.testing.assert_allclose(output, expected.reshape(output.shape), atol=1e-4)
            peers = eager_and_compiled("Hugging Face", module, run)
            work, limit = f"Attention, {dtype}, {shape}", matmuls_alone(shape.flops(), dtype)
            own, *others = compare(work, {"longchar": ours}, peers, limit)
            yield from [own | {"scratch MB": counts.temp_size_in_bytes / 1e6}, *others]


def dilation() -> Iterator[Row]:
    plain, _ = our_passes(Shape(), OUR_TYPES[-1])
    dilated = {f"dilation {d}": our_passes(Shape(dilation=d), OUR_TYPES[-1])[0] for d in (2, 3, 4)}
    yield from compare(f"Dilated attention, {Shape()}", dilated, {"no dilation": plain})


def lengths() -> Iterator[Row]:
    """For the plot. Memory is the peak on both sides, with the output and the gradients."""
    for length in 1024, 2048, 4096, 8192, 16384:
        ours, counts = our_passes(shape := Shape(length), OUR_TYPES[-1])
        module, run = longformer_passes(shape, PEER_TYPES[-1])
        peer = waiting(functools.partial(run, module))
        memory = (counts.temp_size_in_bytes + counts.output_size_in_bytes) / 1e6
        seconds = median_seconds({"longchar": ours, "Hugging Face Longformer": peer})
        for name, peak in zip(seconds, (memory, peak_megabytes(peer)), strict=True):
            row = {"work": "Attention", "length": length, "contender": name}
            yield row | {"ms": 1000 * seconds[name], "peak MB": peak}


def long_attention() -> Iterator[Row]:
    """Hugging Face has no dilation, and reads as many keys without it."""
    shape = Shape(16384, dilation=2)
    backends = kernels_for(Job(jnp.dtype(OUR_TYPES[-1]), shape.dim, has_bias=False)) or ["xla"]
    ours = {f"longchar, {name}": our_passes(shape, OUR_TYPES[-1], name)[0] for name in backends}
    peers = eager_and_compiled("Hugging Face", *longformer_passes(shape, PEER_TYPES[-1]))
    yield from compare(work := f"Dilated attention, {OUR_TYPES[-1]}, {shape}", ours, peers)
    if PEER_DEVICE == "cuda":  # Elsewhere it has no backward pass.
        yield from compare(work, ours, {"FlexAttention": waiting(flex_passes(shape))})
