"""Which weights a run leaves as they are."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict

from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.models.transformer import param_declarations
from longchar.models.weights import LAYERS, Path
from longchar.settings import unknown


class Frozen(NamedTuple):
    """The weights at these paths, and those of the encoder's lowest layers."""

    paths: frozenset[Path] = frozenset()
    layers: int = 0

    @classmethod
    def of(cls, config: RunConfig, more: Iterable[str] = ()) -> Self:
        """From the parts that `train.freeze` and `more` name, or the starts of weights' paths."""
        model, layers = config.model, config.train.freeze_layers
        if layers > model.encoder_layers:
            raise UserError(
                f"train.freeze_layers={layers}, but the encoder has {model.encoder_layers}"
            )
        weights = param_declarations(model)
        paths = {path for path, weight in weights.items() if weight.role == "constant"}
        parts = {
            "front_end": [model.front_end_name, "embedding", "ngrams", "token_types"],
            "decoder": ["decoder", "logits"],
        }
        for name in [*config.train.freeze, *more]:
            starts = [
                tuple(start.split("/")) for start in parts.get(name.replace(" ", "_"), [name])
            ]
            if not (found := {p for p in weights for start in starts if p[: len(start)] == start}):
                raise unknown(
                    "part to freeze", name, ["front_end", *sorted({p[0] for p in weights})]
                )
            paths |= found
        if paths == weights.keys():
            raise UserError("every weight is frozen, so there is nothing to train")
        return cls(frozenset(paths), layers)

    def trained(self, params: Any) -> Any:
        """The parameters without those at `paths`, which need no gradient or optimizer state."""
        return unflatten_dict(
            {p: x for p, x in flatten_dict(params).items() if p not in self.paths}
        )

    def in_low_layers(self, tree: Any, replacement: Callable[[Any], Any]) -> Any:
        """A tree like the parameters, with `replacement` applied to the frozen layers."""

        def one_leaf(path: Any, array: Any) -> Any:
            if not self.layers or path[:2] != ("encoder", LAYERS):
                return array
            is_low = np.arange(len(array)).reshape(-1, *[1] * (array.ndim - 1)) < self.layers
            return jnp.where(is_low, replacement(array), array)

        return path_aware_map(one_leaf, tree)


def overlaid(params: Any, some: Any) -> Any:
    """The parameters, with some of them replaced."""
    return unflatten_dict(flatten_dict(params) | flatten_dict(some))
