"""What each weight is, said where it is made, for the optimizer and the sharding to read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from longchar.mesh import LAYERS

# Muon and weight decay act on a "matrix", and an "embedding" has its own learning rate. Nothing
# trains a "constant".
Role = Literal["matrix", "embedding", "position", "output", "norm", "bias", "constant", "other"]
Path = tuple[str, ...]

_SUFFIX = ":declaration"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Declaration:
    """A weight's role, and a logical name for each of its axes."""

    role: Role = "other"
    axes: tuple[str, ...] = ()

    @property
    def is_stacked(self) -> bool:
        return LAYERS in self.axes

    def stacked(self) -> "Declaration":
        return Declaration(self.role, (LAYERS, *self.axes))


def weight(
    module: nn.Module,
    name: str,
    init: Callable[..., Any],
    shape: tuple[int, ...],
    role: Role,
    axes: tuple[str, ...],
) -> Array:
    """`module.param`, declared. It is sown and not boxed, so that parameters stay plain arrays."""
    if module.is_initializing():
        module.sow("intermediates", name + _SUFFIX, Declaration(role, axes))
    return module.param(name, init, shape)


def declarations_in(variables: Mapping[str, Any]) -> dict[Path, Declaration]:
    """For each parameter of `init(..., mutable=True)`. An undeclared one has the role "other"."""
    sown = flatten_dict(variables.get("intermediates", {}))
    return {
        path: sown.get((*path[:-1], path[-1] + _SUFFIX), [Declaration()])[0]
        for path in flatten_dict(variables["params"])
    }


def declaration_at(declarations: Mapping[Path, Declaration], key_path: Any) -> Declaration:
    """For a parameter's key path, or for that of the optimizer's state, which ends in it."""
    names = tuple(key.key for key in key_path if isinstance(key, jax.tree_util.DictKey))
    endings = (names[first:] for first in range(len(names)))
    return next((declarations[path] for path in endings if path in declarations), Declaration())
