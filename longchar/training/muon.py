"""Muon (Jordan et al., 2024), with each matrix orthogonalized whole, on one device.

Optax's leaves the iteration to the compiler, which sends a sharded matrix round at every matmul.
The state is Optax's, and so is the result.
"""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jaxtyping import Array, Float

from longchar.mesh import active_mesh, state_spec
from longchar.models.weights import Declaration, Path, declaration_at
from longchar.platforms import forward_matmul

_MOMENTUM = 0.95
_ITERATIONS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
# Of an update's entries, which is about Adam's. One rate then serves both.
_ROOT_MEAN_SQUARE = 0.2

Matrices = Float[Array, "count rows columns"]


class _Kind(NamedTuple):
    """Matrices that can be stacked. They are turned so as to have no more rows than columns."""

    shape: tuple[int, ...]
    spec: tuple[str | None, ...]


def scale_by_muon(
    declarations: Mapping[Path, Declaration], dtype: Any
) -> optax.GradientTransformation:
    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        mean = optax.tree.update_moment(gradients, state.mu, _MOMENTUM, 1)
        count = state.count + 1
        nesterov = optax.tree.update_moment(
            optax.tree.bias_correction(gradients, _MOMENTUM, count),
            optax.tree.bias_correction(mean, _MOMENTUM, count + 1),
            _MOMENTUM,
            1,
        )
        return _orthogonalized(nesterov, declarations, dtype), state._replace(count=count, mu=mean)

    return optax.GradientTransformation(optax.contrib.scale_by_muon().init, update)


def scale_by_size() -> optax.GradientTransformation:
    return optax.stateless_with_tree_map(
        lambda update, _: update * (_ROOT_MEAN_SQUARE * math.sqrt(max(update.shape[-2:])))
    )


def flops_per_device(matrices: Iterable[tuple[tuple[int, ...], Declaration]], mesh: Mesh) -> int:
    """Of the iteration, for weights of these shapes, on the device that has most to do."""
    counts = collections.Counter[_Kind]()
    for shape, weight in matrices:
        counts[_kind(shape, weight, mesh)] += math.prod(shape[:-2])
    return sum(
        -(-count // mesh.size) * _ITERATIONS * 2 * rows**2 * (2 * columns + rows)
        for ((rows, columns), _), count in counts.items()
    )


def _kind(shape: tuple[int, ...], weight: Declaration, mesh: Mesh | AbstractMesh | None) -> _Kind:
    spec = state_spec(shape, weight.axes, mesh)[-2:] if mesh else [None, None]
    order = -1 if _is_tall(shape) else 1
    return _Kind(shape[-2:][::order], tuple(spec[::order]))


def _is_tall(shape: tuple[int, ...]) -> bool:
    return shape[-2] > shape[-1]


def _orthogonalized(tree: Any, declarations: Mapping[Path, Declaration], dtype: Any) -> Any:
    mesh, (leaves, structure) = active_mesh(), jax.tree.flatten_with_path(tree)
    arrays = [array for _, array in leaves]
    groups = collections.defaultdict(list)
    for at, (path, array) in enumerate(leaves):
        groups[_kind(array.shape, declaration_at(declarations, path), mesh)].append(at)
    for kind, members in groups.items():
        stacks = [_as_wide_stack(arrays[at].astype(dtype)) for at in members]
        if mesh:
            specs = [PartitionSpec(None, *kind.spec)] * len(stacks)
            spread = functools.partial(_spread_over_devices, kind.spec, mesh)
            stacks = jax.shard_map(spread, in_specs=(specs,), out_specs=specs, check_vma=False)(
                stacks
            )
        else:
            stacks = [_newton_schulz(stack) for stack in stacks]
        for at, stack in zip(members, stacks, strict=True):
            turned = stack.mT if _is_tall(arrays[at].shape) else stack
            arrays[at] = turned.reshape(arrays[at].shape).astype(arrays[at].dtype)
    return jax.tree.unflatten(structure, arrays)


def _as_wide_stack(array: Float[Array, "*layers rows columns"]) -> Matrices:
    stack = array.reshape(-1, *array.shape[-2:])
    return stack.mT if _is_tall(array.shape) else stack


def _spread_over_devices(
    spec: tuple[str | None, ...], mesh: AbstractMesh, stacks: list[Matrices]
) -> list[Matrices]:
    """A device trades its part of every matrix for the whole of a few, and afterwards back."""
    x = jnp.concatenate(stacks)
    x = jnp.pad(x, ((0, -len(x) % mesh.size), (0, 0), (0, 0)))
    splits = [(name, axis) for axis, name in enumerate(spec, 1) if name]
    copies = tuple(name for name in mesh.axis_names if name not in spec)
    share = len(x) // math.prod(mesh.shape[name] for name in copies)
    x = jax.lax.dynamic_slice_in_dim(x, share * jax.lax.axis_index(copies), share)
    # Or XLA on a CPU gives the parts of the exchange different layouts, and then refuses it.
    x = jax.lax.optimization_barrier(x)
    for name, axis in splits:
        x = jax.lax.all_to_all(x, name, 0, axis, tiled=True)
    x = _newton_schulz(x)
    for name, axis in reversed(splits):
        x = jax.lax.all_to_all(x, name, axis, 0, tiled=True)
    x = jax.lax.all_gather(x, copies, tiled=True)
    sizes = [len(stack) for stack in stacks]
    return list(jax.lax.split(x[: sum(sizes)], sizes))


def _newton_schulz(x: Matrices) -> Matrices:
    """Brings every singular value near to 1."""
    dtype, (a, b, c) = x.dtype, _COEFFICIENTS

    def iterate(_: Array, x: Matrices) -> Matrices:
        gram = forward_matmul(x, x, dtype, "right")
        factor = b * gram + c * forward_matmul(gram, gram, dtype)
        return (a * x.astype(jnp.float32) + forward_matmul(factor, x, dtype)).astype(dtype)

    norms = jnp.linalg.norm(x.astype(jnp.float32), axis=(1, 2), keepdims=True)
    return jax.lax.fori_loop(0, _ITERATIONS, iterate, (x / (norms + 1e-8)).astype(dtype))
