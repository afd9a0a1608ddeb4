"""For inference, a kernel may give way to a form of it that is quicker to apply."""

from typing import Any, NamedTuple, Protocol

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from longchar.platforms import matmul, operand_type, transposed

PREPARED = "prepared"


class Prepared(Protocol):
    def kernel(self) -> Float[Array, "inputs outputs"]: ...

    def applied(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """`x @ self.kernel()`."""


def prepared_kernel(module: nn.Module) -> Prepared | None:
    """What has been left in the place of the module's kernel."""
    is_prepared = module.has_variable("params", PREPARED)
    return module.get_variable("params", PREPARED) if is_prepared else None


class Transposed(NamedTuple):
    rows: Float[Array, "outputs inputs"]

    def kernel(self) -> Float[Array, "inputs outputs"]:
        return self.rows.T

    def applied(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return matmul(x, self.rows, operand_type(x), "right")


def with_transposed_kernels(layer: Any) -> Any:
    flat = flatten_dict(layer)
    for path in [path for path in flat if path[-1] == "kernel"]:
        flat[(*path[:-1], PREPARED)] = Transposed(transposed(flat.pop(path)))
    return unflatten_dict(flat)
