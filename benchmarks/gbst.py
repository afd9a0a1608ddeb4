"""GBST, forward and backward, beside charformer-pytorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import charformer_pytorch
import jax
import numpy as np
import torch
from jaxtyping import Int

from benchmarks.machine import OUR_TYPES, PEER_DEVICE, PEER_TYPES, eager_and_compiled
from benchmarks.timing import Row, compare
from longchar import GBST

Ids = Int[np.ndarray, "batch length"]


def our_passes(ids: Ids, width: int, dtype: str) -> Callable[[], Any]:
    module = GBST(width, max_block_size=4, downsample=2)

    @jax.jit
    def run(params: Any, ids: jax.Array) -> Any:
        with jax.default_matmul_precision(dtype):
            latents, pull_back = jax.vjp(lambda params: module.apply(params, ids)[0], params)
            return latents, pull_back(latents)

    return functools.partial(run, module.init(jax.random.key(0), ids), ids)


def peer_passes(ids: Ids, width: int, dtype: str) -> dict[str, Callable[[], None]]:
    module = charformer_pytorch.GBST(
        num_tokens=384, dim=width, max_block_size=4, downsample_factor=2, score_consensus_attn=False
    ).to(PEER_DEVICE)
    tensor = torch.from_numpy(ids).to(PEER_DEVICE)

    def run(module: Any) -> Any:
        # The module fails when cast to bfloat16 whole; autocast is its way to that precision.
        with torch.autocast(PEER_DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
            latents, _ = module(tensor, mask=tensor > 0)
        return torch.autograd.grad(latents, list(module.parameters()), latents.detach())

    return eager_and_compiled("charformer-pytorch", module, run)


def gbst() -> Iterator[Row]:
    for batch, length, width in (8, 1024, 768), (3, 5003, 256), (2, 130, 128):
        ids = np.random.default_rng(0).integers(3, 259, (batch, length))
        for dtype, peer_type in zip(OUR_TYPES, PEER_TYPES, strict=False):
            yield from compare(
                f"GBST, {dtype}, {batch} x {length:,} x {width}",
                {"longchar": our_passes(ids, width, dtype)},
                peer_passes(ids, width, peer_type),
            )
