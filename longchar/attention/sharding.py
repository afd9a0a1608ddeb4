"""Attention on a mesh. Each device computes its own rows, stretch of positions and heads.

A length that cannot be split, or whose stretches are shorter than a window's edge, stays whole.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int

from longchar.attention.classes import map_by_position, padded
from longchar.attention.window import Operands
from longchar.mesh import (
    BATCH,
    SEQUENCE,
    TENSOR,
    active_mesh,
    row_shards,
    sequence_shards,
    tensor_shards,
)

Dilations = tuple[int, ...]


def can_split(length: int, edge: int, shards: int) -> bool:
    return shards > 1 and length % shards == 0 and edge <= length // shards


def on_each_device(
    windows: Callable[[Dilations, Operands], Array],
    dilations: Dilations,
    operands: Operands,
    edges: tuple[int, int],
) -> Array:
    """`edges` says how far a window reaches, before and after its query."""
    if not active_mesh():
        return windows(dilations, operands)
    batch, length = operands.query_segments.shape
    is_split = can_split(length, max(edges), sequence_shards())
    rows, positions = _row_axes(batch), SEQUENCE if is_split else None
    heads = None if len(dilations) % tensor_shards() else TENSOR
    own_windows = _for_own_heads(windows, dilations, tensor_shards() if heads else 1)

    def with_neighbours(own: Operands) -> Array:
        key, value, segments = (
            _with_edges(x, edges) for x in (own.key, own.value, own.key_segments)
        )
        own_and_edges = padded(own, *edges)._replace(key=key, value=value, key_segments=segments)
        return own_windows(own_and_edges)[:, edges[0] : edges[0] + own.query.shape[1]]

    def spec(positions: str | None, array: Array) -> Any:
        return PartitionSpec(rows, positions, *([heads] if array.ndim == 4 else []))

    specs = map_by_position(
        functools.partial(spec, positions), functools.partial(spec, None), operands
    )
    by_head: Any = PartitionSpec(heads)
    return jax.shard_map(
        with_neighbours if is_split else own_windows,
        in_specs=(specs._replace(relative_bias=by_head),),
        out_specs=spec(positions, operands.query),
        check_vma=False,
    )(operands)


def _for_own_heads(
    windows: Callable[[Dilations, Operands], Array], dilations: Dilations, shards: int
) -> Callable[[Operands], Array]:
    """All devices run one program, which so needs a branch for each way that heads are dilated."""
    size = len(dilations) // shards
    by_device = [dilations[first : first + size] for first in range(0, len(dilations), size)]
    distinct = list(dict.fromkeys(by_device))
    branches = [functools.partial(windows, own) for own in distinct]

    def on_one_device(operands: Operands) -> Array:
        chosen = jnp.array([*map(distinct.index, by_device)])[jax.lax.axis_index(TENSOR)]
        return jax.lax.switch(chosen, branches, operands)

    return on_one_device if len(branches) > 1 else branches[0]


def around_the_ring(
    attend: Callable[..., Array],
    anchors: Int[Array, "batch queries"],
    by_query: tuple[Array, ...],
    by_key: tuple[Array, ...],
    edge: int = 0,
) -> Array:
    """`attend(anchors, *by_query, *by_key)`, in which an anchor of -1 must give zeros.

    An anchor may lie on any device. So the queries go round the ring of devices, as in ring
    attention, and each is computed where its anchor is. A device that holds none skips the work.
    """
    shards, length = sequence_shards(), by_key[0].shape[1]
    if not (can_split(length, edge, shards) and can_split(anchors.shape[1], 0, shards)):
        return attend(anchors, *by_query, *by_key)

    def on_one_device(anchors: Array, by_query: Any, by_key: Any) -> Array:
        first = jax.lax.axis_index(SEQUENCE) * (stretch := length // shards)
        by_key = [_with_edges(array, (edge, edge)) for array in by_key]

        @jax.checkpoint
        def add_own(anchors: Array, by_query: Any, by_key: Any, output: Array) -> Array:
            is_here = (first <= anchors) & (anchors < first + stretch)
            here = jnp.where(is_here, anchors - first + edge, -1)
            return jax.lax.cond(
                is_here.any(), lambda: output + attend(here, *by_query, *by_key), lambda: output
            )

        def pass_on(carry: Any, _: None) -> tuple[Any, None]:
            anchors, by_query, output = carry
            carry = anchors, by_query, add_own(anchors, by_query, by_key, output)
            return jax.lax.ppermute(carry, SEQUENCE, _to_next(shards, shards)), None

        zeros = jnp.zeros_like(jax.eval_shape(attend, anchors, *by_query, *by_key))
        (_, _, output), _ = jax.lax.scan(pass_on, (anchors, by_query, zeros), length=shards)
        return output

    spec = PartitionSpec(_row_axes(len(anchors)), SEQUENCE)
    return jax.shard_map(on_one_device, in_specs=spec, out_specs=spec, check_vma=False)(
        anchors, by_query, by_key
    )


def _row_axes(batch: int) -> tuple[str, ...] | None:
    return None if batch % row_shards(jax.sharding.get_abstract_mesh()) else BATCH


def _with_edges(array: Array, edges: tuple[int, int]) -> Array:
    """Between its neighbours' nearest positions. Beyond the ends come zeros, which are padding."""
    shards, (before, after) = jax.lax.axis_size(SEQUENCE), edges
    forward = _to_next(shards - 1, shards)
    parts = [jax.lax.ppermute(array[:, -before:], SEQUENCE, forward)] if before else []
    backward = [(target, source) for source, target in forward]
    parts += [array, jax.lax.ppermute(array[:, :after], SEQUENCE, backward)] if after else [array]
    return jnp.concatenate(parts, axis=1)


def _to_next(senders: int, shards: int) -> list[tuple[int, int]]:
    return [(index, (index + 1) % shards) for index in range(senders)]
