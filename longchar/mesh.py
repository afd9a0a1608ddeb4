"""Where arrays live: a mesh, and one rule for sharding.

Rows are split over the axes "data" and "fsdp", state over "fsdp", positions over "sequence", and
heads and feed-forward units over "tensor".
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Shaped

from longchar.errors import UserError

BATCH = ("data", "fsdp")
SEQUENCE = "sequence"
TENSOR = "tensor"
AXES = (*BATCH, SEQUENCE, TENSOR)
# Logical axes of weights.
LAYERS = "layers"
_ON_TENSOR = ("heads", "mlp")
# Gathering a smaller array costs more than keeping a copy on every device.
MIN_SHARDED_SIZE = 2**12


def make_mesh(fsdp: int = 1, sequence: int = 1, tensor: int = 1) -> Mesh:
    placed = place_devices(jax.devices(), fsdp, sequence, tensor)
    return Mesh(placed, AXES, (AxisType.Auto,) * len(AXES))


def place_devices(devices: Sequence[Any], fsdp: int, sequence: int, tensor: int) -> np.ndarray:
    """`sequence * tensor` devices share a row. `fsdp` such groups share the state.

    Only "data" goes across TPU slices, whose network is slow. An `fsdp` of 0 fills a slice.
    """
    is_tpu = devices[0].platform == "tpu"
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if is_tpu else 1
    count = len(devices) // slices
    if count % (sequence * tensor * (fsdp or 1)):
        raise UserError(
            f"mesh.fsdp={fsdp} with mesh.sequence={sequence} and mesh.tensor={tensor} does not "
            f"divide {count} device(s){' of a slice' if slices > 1 else ''}"
        )
    groups = count // (sequence * tensor)
    shape = groups // (fsdp or groups), fsdp or groups, sequence, tensor
    # `jax.make_mesh` cannot spread two axes over one side of a TPU's torus.
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return mesh_utils.create_hybrid_device_mesh(
        shape, (slices, 1, 1, 1), devices, allow_split_physical_axes=True
    )


def row_shards(mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[axis] for axis in BATCH)


def active_mesh() -> AbstractMesh | None:
    """The mesh in force, if it is longchar's, has several devices, and is not split by hand yet."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == AXES and mesh.size > 1 and not mesh.manual_axes else None


def sequence_shards() -> int:
    return mesh.shape[SEQUENCE] if (mesh := active_mesh()) else 1


def tensor_shards() -> int:
    return mesh.shape[TENSOR] if (mesh := active_mesh()) else 1


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH))


def state_spec(
    shape: Sequence[int], axes: Sequence[str], mesh: Mesh | AbstractMesh
) -> list[str | None]:
    """The mesh axis for each axis of a weight, or of state that was made from one.

    `axes` are the weight's logical ones. "fsdp" takes the longest axis that is left, never layers.
    """
    spec: list[str | None] = [None] * len(shape)
    if math.prod(shape) < MIN_SHARDED_SIZE:
        return spec
    free = list(range(1 if LAYERS in axes else 0, len(shape)))
    if mesh.shape[TENSOR] > 1 and len(axes) == len(shape):
        named = (at for at in free if axes[at] in _ON_TENSOR)
        if split := [at for at in named if shape[at] % mesh.shape[TENSOR] == 0]:
            spec[split[0]] = TENSOR
            free.remove(split[0])
    if fitting := [at for at in free if shape[at] % mesh.shape["fsdp"] == 0]:
        spec[max(fitting, key=shape.__getitem__)] = "fsdp"
    return spec


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, tree)


def keep_sharded(x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "batch length ..."]:
    """Tells the compiler to gather weights and leave activations split."""
    if not active_mesh():
        return x
    positions = None if x.shape[1] % sequence_shards() else SEQUENCE
    return jax.lax.with_sharding_constraint(x, PartitionSpec(BATCH, positions))


def keep_units_split(
    x: Shaped[Array, "batch length units"], axis: str
) -> Shaped[Array, "batch length units"]:
    """`keep_sharded`, where the last axis is a logical one that "tensor" may split."""
    shards = tensor_shards()
    if shards == 1 or axis not in _ON_TENSOR or x.ndim != 3 or x.shape[2] % shards:
        return x
    positions = None if x.shape[1] % sequence_shards() else SEQUENCE
    return jax.lax.with_sharding_constraint(x, PartitionSpec(BATCH, positions, TENSOR))


def keep_whole(ids: Shaped[Array, "batch ..."]) -> Shaped[Array, "batch ..."]:
    """Each device has its rows' ids whole. Split, they would be gathered for each shift."""
    is_split = sequence_shards() > 1
    return jax.lax.with_sharding_constraint(ids, PartitionSpec(BATCH)) if is_split else ids


def local_rows(mesh: Mesh, batch_size: int) -> Int[np.ndarray, "rows"]:
    """The rows of a global batch that this host's devices hold."""
    held = batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return np.unique([np.arange(batch_size)[index] for index in held])


def to_devices(mesh: Mesh, local_batch: Any) -> Any:
    """A global batch, from each host's `local_rows` of it."""
    return jax.make_array_from_process_local_data(batch_sharding(mesh), local_batch)
