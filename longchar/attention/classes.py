"""Rearranges operands for a kernel: residue classes, or stretches of a long row, become rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from longchar.attention.window import Band, ExtraKeys, Operands

_LEAST_STRETCH = 16384
_BANDS_IN_A_STRETCH = 16


def map_by_position(
    by_position: Callable[[Array], Any], by_slot: Callable[[Array], Any], operands: Operands
) -> Operands:
    """Changes the arrays that have a length, and those that have slots in its place."""
    extra = operands.extra and ExtraKeys(
        by_slot(operands.extra.key),
        by_slot(operands.extra.value),
        by_position(operands.extra.mask),
        jax.tree.map(by_position, operands.extra.bias),
    )
    changed = jax.tree.map(by_position, operands._replace(relative_bias=None, extra=None))
    return changed._replace(relative_bias=operands.relative_bias, extra=extra)


def padded(operands: Operands, before: int, after: int) -> Operands:
    def pad(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), (before, after)] + [(0, 0)] * (array.ndim - 2))

    return map_by_position(pad, lambda array: array, operands)


def with_classes_as_rows(backend: Callable[..., Array]) -> Callable[..., Array]:
    """Gives dilation to a back end that has none: a dilated window is a plain one on each class."""

    @functools.wraps(backend)
    def dilated(band: Band, operands: Operands, **options: Any) -> Array:
        step, shape = band.dilation, operands.query.shape

        def to_rows(array: Array) -> Array:
            array = array.reshape(len(array), -1, step, *array.shape[2:])
            return jax.lax.collapse(array.swapaxes(1, 2), 0, 2)

        rows = map_by_position(to_rows, lambda array: array.repeat(step, axis=0), operands)
        output = backend(band._replace(dilation=1), rows, **options)
        return output.reshape(shape[0], step, -1, *shape[2:]).swapaxes(1, 2).reshape(shape)

    return dilated


def with_stretches_as_rows(backend: Callable[..., Array]) -> Callable[..., Array]:
    """For a back end whose tables grow with the square of the length. Neighbours share a band."""

    @functools.wraps(backend)
    def in_stretches(band: Band, operands: Operands, **options: Any) -> Array:
        (batch, length, *heads), reach = operands.query.shape, band.before + band.after
        count = -(-length // max(_LEAST_STRETCH, _BANDS_IN_A_STRETCH * reach))
        if count == 1:
            return backend(band, operands, **options)
        size = -(-length // count)

        def to_rows(array: Array) -> Array:
            stretches = [array[:, at * size : (at + 1) * size + reach] for at in range(count)]
            return jax.lax.collapse(jnp.stack(stretches, 1), 0, 2)

        whole = padded(operands, band.before, band.after + count * size - length)
        rows = map_by_position(to_rows, lambda array: array.repeat(count, axis=0), whole)
        output = backend(band, rows, **options)[:, band.before : band.before + size]
        return output.reshape(batch, -1, *heads)[:, :length]

    return in_stretches
