"""The accelerators' back ends for a CPU's compiler, which can then count their memory.

Each kernel gives way to an opaque call with the same operands and gradients. These never run.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jaxtyping import Array

from longchar.attention import cudnn, splash
from longchar.attention.backends import BACKENDS
from longchar.attention.hopper import backend as hopper
from longchar.attention.hopper.sweep import Side


def _opaque_call(results: Any, *operands: Any) -> Any:
    shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), results)
    return jax.pure_callback(print, shapes, *operands, vmap_method="broadcast_all")


@jax.custom_vjp
def _kernel(operands: list[Array], constants: Any) -> Array:
    return _opaque_call(operands[0], operands, constants)


def _forward(operands: list[Array], constants: Any) -> tuple[Array, Any]:
    return (output := _kernel(operands, constants)), (operands, constants, output)


def _backward(saved: Any, d_output: Array) -> tuple[Any, None]:
    return _opaque_call(saved[0], saved, d_output), None


_kernel.defvjp(_forward, _backward)


def _cudnn(*qkv: Array, bias: Array | None, mask: Array, scale: float) -> Array:
    # JAX hands cuDNN the mask as a bias, which gets a gradient only if it joins a real one.
    as_bias = mask.astype(qkv[0].dtype)
    return _kernel([*qkv], as_bias) if bias is None else _kernel([*qkv, bias + as_bias], None)


def _splash(query: Array, key: Array, value: Array, segments: Any, *_: Any) -> Array:
    return _kernel([query, key, value], segments)


def _hopper(scale: float, links: Any, queries: Side, keys: list[Side]) -> Array:
    return _kernel([x for side in (queries, *keys) for x in side.matrices], queries.segments)


_STAND_INS = {
    "xla": BACKENDS["xla"],
    "cudnn": functools.partial(cudnn.window_attention, kernel=_cudnn),
    "hopper": functools.partial(hopper.window_attention, kernel=_hopper),
    "splash": functools.partial(splash.window_attention, kernel=_splash),
}


@contextlib.contextmanager
def standing_in_for(backend: str) -> Iterator[None]:
    """Meanwhile "xla" means the stand-in for `backend`."""
    with mock.patch.dict(BACKENDS, xla=_STAND_INS[backend]):
        yield
