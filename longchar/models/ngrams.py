"""Hashed embeddings of the byte n-grams that end at each position."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, UInt32

from longchar.mesh import BATCH, SEQUENCE, active_mesh, row_shards, sequence_shards
from longchar.models.gbst import shifted
from longchar.models.weights import weight

# Saved weights depend on this and on the hash.
LONGEST_NGRAM = 5
_BY_DEVICE = PartitionSpec(BATCH, SEQUENCE)


class NgramEmbedding(nn.Module):
    """Looks only leftward, so a causal stack may use it. All orders share one table."""

    rows: int
    width: int

    def setup(self) -> None:
        shape, axes = (self.rows, self.width), ("vocab", "width")
        self.table = weight(self, "embedding", nn.initializers.zeros, shape, "embedding", axes)
        # In training, each device looks up in a copy of its own. The gradients of all look-ups then
        # add up there, and are reduced across the devices once, not once for each.
        mesh, self.copies = active_mesh(), None
        if mesh and self.is_mutable_collection("losses"):
            copies = jnp.broadcast_to(self.table, (row_shards(mesh), sequence_shards(), *shape))
            self.copies = jax.lax.with_sharding_constraint(copies, _BY_DEVICE)

    def __call__(
        self, ids: Int[Array, "batch length"], segments: Int[Array, "batch length"]
    ) -> Float[Array, "batch length width"]:
        hashed, by_order = jnp.full(ids.shape, 0x811C9DC5, jnp.uint32), []
        for order in range(1, LONGEST_NGRAM + 1):
            hashed ^= shifted(ids, segments, 1 - order).astype(jnp.uint32)
            hashed *= jnp.uint32(0x9E3779B1)
            hashed ^= hashed >> 15
            if order > 1:
                by_order.append(hashed % self.rows)
        if self.copies is None or np.mod(ids.shape, self.copies.shape[:2]).any():
            return _summed(self.table, by_order)
        return jax.shard_map(
            lambda copy, by_order: _summed(copy[0, 0], by_order),
            in_specs=_BY_DEVICE,
            out_specs=_BY_DEVICE,
        )(self.copies, by_order)


def _summed(
    table: Float[Array, "rows width"], by_order: list[UInt32[Array, "batch length"]]
) -> Float[Array, "batch length width"]:
    first, *others = (jnp.take(table, rows, axis=0, mode="clip") for rows in by_order)
    return sum(others, first)
