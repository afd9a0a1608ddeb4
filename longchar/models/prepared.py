"""For inference, a kernel may give way to a form of it that is quicker to apply."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from longchar.models.weights import Path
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


def with_prepared_kernels(
    params: Any,
    prepare: Callable[[Array], Prepared],
    is_chosen: Callable[[Path], bool] = lambda _: True,
) -> Any:
    flat = flatten_dict(params)
    for path in [path for path in flat if path[-1] == "kernel" and is_chosen(path)]:
        flat[(*path[:-1], PREPARED)] = prepare(flat.pop(path))
    return unflatten_dict(flat)


def with_transposed_kernels(layer: Any) -> Any:
    return with_prepared_kernels(layer, lambda kernel: Transposed(transposed(kernel)))
