"""Longformer's pattern, reduced to the plain band that a back end computes."""

import functools
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from longchar.attention.backends import BACKENDS, Job, choose_backend
from longchar.attention.classes import padded
from longchar.attention.dense import bias_at, same_segment
from longchar.attention.dropout import Dropout, draw_seeds
from longchar.attention.global_rows import FoldedGlobalQKV, GlobalQKV, global_rows
from longchar.attention.sharding import on_each_device
from longchar.attention.window import Backend, Band, ExtraKeys, Operands
from longchar.errors import UserError
from longchar.platforms import operand_type


def local_global_attention(
    query: Float[Array, "batch length heads dim"],
    key: Float[Array, "batch length heads dim"],
    value: Float[Array, "batch length heads dim"],
    *,
    radius: int | None,
    dilation: int | Iterable[int] = 1,
    causal: bool = False,
    segment_ids: Int[Array, "batch length"] | None = None,
    global_positions: Int[Array, "batch slots"] | None = None,
    global_qkv: GlobalQKV | FoldedGlobalQKV | None = None,
    scale: float | None = None,
    relative_bias: Float[Array, "heads offsets"] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    backend: str = "auto",
) -> Float[Array, "batch length heads dim"]:
    """Sliding-window attention with global tokens, linear in length in both passes.

    Query i takes one softmax over the keys `i + dilation * m`, for `|m| <= radius`, and the global
    keys. A global query attends to its whole segment instead.

    Args:
      radius: keys on each side of a query. None is full attention, whatever the dilation.
      dilation: the step between keys, for all heads or for each.
      causal: no query sees a later key.
      segment_ids: attention stays within a segment. 0 is padding, and its output is zero.
      global_positions: -1 is an unused slot. Repeats, and positions on padding, are ignored.
      global_qkv: separate projections for the global queries; the ordinary ones by default.
      scale: multiplies the scores; 1/sqrt(dim) by default.
      relative_bias: added to the scores. Of its `2 * reach + 1` columns, column `reach + j - i`
        serves query i and key j, and the outermost ones serve every further offset.
      dropout_rate: the chance of dropping each weight, given a `dropout_key`. Only "xla" does so.
      backend: "xla", "splash" (TPU), "cudnn" or "hopper" (NVIDIA), or "auto" for the usual one.
    """
    batch, length, heads, dim = query.shape
    dilations = tuple(dilation) if isinstance(dilation, Iterable) else (dilation,) * heads
    if key.shape != query.shape or value.shape != query.shape:
        raise UserError(f"query, key and value differ: {query.shape}, {key.shape}, {value.shape}")
    if radius is not None and radius < 0:
        raise UserError(f"radius must be None or at least 0, not {radius}")
    if len(dilations) != heads or min(dilations) < 1:
        raise UserError(f"dilation must be positive, once or for each of {heads} heads: {dilation}")
    if segment_ids is not None and segment_ids.shape != (batch, length):
        raise UserError(f"segment_ids has shape {segment_ids.shape}, not {(batch, length)}")
    if relative_bias is not None and (len(relative_bias), relative_bias.shape[1] % 2) != (heads, 1):
        raise UserError(f"relative_bias has shape {relative_bias.shape}, not ({heads}, odd)")
    if not 0 <= dropout_rate < 1:
        raise UserError(f"dropout_rate must be from 0 to below 1, not {dropout_rate}")
    backend, _ = choose_backend(backend, Job(operand_type(query), dim, relative_bias is not None))
    _check_globals(global_positions, global_qkv, batch, length)
    if radius is None:
        radius, dilations = length, (1,) * heads
    scale = dim**-0.5 if scale is None else float(scale)
    return _attend(
        query,
        key,
        value,
        jnp.ones((batch, length), jnp.int32) if segment_ids is None else segment_ids.astype(int),
        global_positions if global_positions is not None and global_positions.size else None,
        global_qkv,
        relative_bias,
        dropout_key if dropout_rate and backend == "xla" else None,
        band=Band(radius, 0 if causal else radius, scale, dropout=dropout_rate),
        dilations=tuple(map(int, dilations)),
        causal=causal,
        backend=BACKENDS[backend],
    )


def global_positions_from_mask(
    is_global: Bool[ArrayLike, "batch length"], slots: int
) -> Int[np.ndarray, "batch slots"]:
    """Turns a flag per position into `global_positions`. Call it outside `jax.jit`."""
    positions = np.full((np.shape(is_global)[0], slots), -1, np.int32)
    for row, flags in enumerate(np.asarray(is_global)):
        found = np.flatnonzero(flags)
        if len(found) > slots:
            raise UserError(f"row {row} has {len(found)} global positions but only {slots} slots")
        positions[row, : len(found)] = found
    return positions


def _check_globals(
    positions: Array | None, qkv: GlobalQKV | FoldedGlobalQKV | None, batch: int, length: int
) -> None:
    if positions is None:
        if qkv is not None:
            raise UserError("global_qkv needs global_positions")
        return
    if positions.ndim != 2 or len(positions) != batch or positions.dtype == bool:
        raise UserError(f"global_positions must be integers of shape ({batch}, slots)")
    if qkv is not None and qkv[0].shape[1] != positions.shape[1]:
        slots = qkv[0].shape[1]
        raise UserError(f"{positions.shape[1]} global positions, but global_qkv has {slots} slots")
    if not isinstance(positions, jax.core.Tracer) and (np.asarray(positions) >= length).any():
        raise UserError(f"global position {positions.max()} is outside an input of length {length}")


@functools.partial(jax.jit, static_argnames=("band", "dilations", "causal", "backend"))
def _attend(
    query: Array,
    key: Array,
    value: Array,
    segments: Array,
    positions: Array | None,
    global_qkv: GlobalQKV | FoldedGlobalQKV | None,
    table: Array | None,
    dropout_key: Array | None,
    *,
    band: Band,
    dilations: tuple[int, ...],
    causal: bool,
    backend: Backend,
) -> Array:
    length = segments.shape[1]
    seeds = global_dropout = None
    if dropout_key is not None:
        band_key, global_key = jax.random.split(dropout_key)
        seeds = draw_seeds(band_key, query.shape[:3])
        global_dropout = Dropout(band.dropout, global_key)
    operands = Operands(query, key, value, segments, segments, table, None, seeds)
    windows = functools.partial(_windows, backend, band)
    edges = band.before * max(dilations), band.after * max(dilations)
    if positions is None:
        return on_each_device(windows, dilations, operands, edges)

    positions, slot_segments = usable_slots(positions, segments)
    # Row by row. Indexed by a row's number, a batch that is split would be gathered.
    at_slots = functools.partial(jax.vmap(lambda at, row: row[at]), positions.clip(max=length - 1))
    offsets = positions[:, None, :] - jnp.arange(length)[:, None]
    together = same_segment(segments, slot_segments)
    # Global positions leave the band: as keys they then count once, and as queries give zeros.
    ordinary = jax.vmap(lambda row, at: row.at[at].set(0, mode="drop"))(segments, positions)
    global_keys = ExtraKeys(
        at_slots(key),
        at_slots(value),
        together & (offsets <= 0) if causal else together,
        None if table is None else bias_at(table, offsets).swapaxes(1, 2),
    )
    operands = operands._replace(query_segments=ordinary, key_segments=ordinary, extra=global_keys)
    global_outputs = global_rows(
        (at_slots(query), key, value) if global_qkv is None else global_qkv,
        band.scale,
        (together & (offsets >= 0) if causal else together).mT,
        None if table is None else bias_at(table, -offsets.mT),
        global_dropout,
    )
    output = on_each_device(windows, dilations, operands, edges)
    add = jax.vmap(lambda row, at, values: row.at[at].add(values, mode="drop"))
    return add(output, positions, global_outputs.astype(output.dtype))


def usable_slots(
    positions: Int[Array, "batch slots"], segments: Int[Array, "batch length"]
) -> tuple[Int[Array, "batch slots"], Int[Array, "batch slots"]]:
    """Each slot's position and segment. A slot to ignore points past the end, in segment 0."""
    is_repeat = jnp.tril(positions[:, :, None] == positions[:, None, :], -1).any(-1)
    found = jnp.take_along_axis(segments, positions.clip(0), 1, mode="fill", fill_value=0)
    usable = (positions >= 0) & ~is_repeat & (found != 0)
    return jnp.where(usable, positions, segments.shape[1]), jnp.where(usable, found, 0)


def _windows(backend: Backend, band: Band, dilations: tuple[int, ...], operands: Operands) -> Array:
    """One call of the back end for each run of heads that share a dilation."""
    outputs, first = [], 0
    for dilation, run in itertools.groupby(dilations):
        heads = slice(first, first := first + len(list(run)))
        outputs.append(_dilated(backend, band, dilation, _select_heads(operands, heads)))
    return jnp.concatenate(outputs, axis=2)


def _select_heads(operands: Operands, heads: slice) -> Operands:
    selected = jax.tree.map(
        lambda array: array[:, :, heads] if array.ndim == 4 else array, operands
    )
    table = operands.relative_bias
    return selected._replace(relative_bias=None if table is None else table[heads])


def _dilated(backend: Backend, band: Band, dilation: int, operands: Operands) -> Array:
    length, table = operands.query.shape[1], operands.relative_bias
    if table is not None and dilation > 1:
        reach = table.shape[1] // 2
        table = bias_at(table, dilation * jnp.arange(-reach, reach + 1)[None])[:, 0]
    whole = padded(operands._replace(relative_bias=table), 0, -length % dilation)
    return backend(band._replace(dilation=dilation), whole)[:, :length]
