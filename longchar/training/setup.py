"""From settings to a config and a mesh that are known to suit each other."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from longchar.attention.sharding import can_split
from longchar.batch import Batch, padded, round_up
from longchar.checkpoints.saved import SavedModel
from longchar.checkpoints.sources import open_parent
from longchar.config import RunConfig
from longchar.errors import UserError
from longchar.mesh import make_mesh, row_shards
from longchar.models.config import ModelConfig
from longchar.models.front_ends import alignment, max_latents
from longchar.training.recipes import Recipe, parent_defaults, recipe_for
from longchar.training.workdir import earlier_defaults


@dataclasses.dataclass(frozen=True)
class Launch:
    """A run's config while its unset keys get their values.

    Attributes:
      parent: the model of `init_from`.
      given: the keys that the settings gave.
      settled: those, and the keys that an earlier launch of this run chose.
    """

    config: RunConfig
    parent: SavedModel | None
    given: frozenset[str]
    settled: frozenset[str]

    @property
    def recipe(self) -> Recipe:
        return recipe_for(self.parent.config if self.parent else None)

    def with_defaults(self, defaults: Mapping[str, Any], settles: bool = False) -> Self:
        """Applies those of the dotted keys that are not settled. With `settles`, they then are."""
        changes = {key: value for key, value in defaults.items() if key not in self.settled}
        if "train.batch_size" in changes:
            mesh = self.config.mesh
            shards = max(jax.device_count() // (mesh.sequence * mesh.tensor), 1)
            multiple = shards * self.config.train.accumulation
            changes["train.batch_size"] = round_up(changes["train.batch_size"], multiple)
        config = self.config.updated(unflatten_dict(changes, "."))
        settled = self.settled | changes.keys() if settles else self.settled
        return dataclasses.replace(self, config=config, settled=frozenset(settled))


def resolve(settings: Mapping[str, Any], workdir: Path | None = None) -> Launch:
    """Fills unset keys from the run in `workdir`, or else from `init_from` and its recipe."""
    settings = dict(settings)
    preset, init_from = settings.pop("preset", {}), settings.get("init_from")
    parent = open_parent(init_from) if init_from else None
    # The parent may have been trained on other hardware.
    model = parent.config.model.updated({"attention": "auto"}) if parent else None
    given = {k: v for k, v in flatten_dict(settings, sep=".").items() if v is not None}
    given = {k: v for k, v in given.items() if v or k not in ("data.labels", "data.label_range")}
    settled = (earlier_defaults(workdir, given) if workdir else {}) | given
    config = RunConfig(model=model or ModelConfig().updated(preset))
    config = config.updated(unflatten_dict(settled, sep="."))
    if config.model.has_subwords and not parent:
        kind = config.model.tokenizer
        raise UserError(f"model.tokenizer={kind} needs init_from, which brings the subwords")
    if config.model.precision == "int8":
        raise UserError("model.precision=int8 is for inference; give it when you load the model")
    launch = Launch(config, parent, frozenset(given), frozenset(settled))
    if not config.data.is_supervised:
        return launch
    return launch.with_defaults(parent_defaults(config, parent.config if parent else None))


def mesh_for(config: RunConfig) -> Mesh:
    model, shards = config.model, config.mesh.sequence
    mesh = make_mesh(config.mesh.fsdp, shards, tensor := config.mesh.tensor)
    if model.heads % tensor or model.mlp_width % tensor:
        raise UserError(
            f"mesh.tensor={tensor} must divide model.heads={model.heads} and "
            f"model.mlp_width={model.mlp_width}"
        )
    size, accumulation = config.train.batch_size, config.train.accumulation
    if size % (row_shards(mesh) * accumulation):
        raise UserError(
            f"train.batch_size={size} is not a multiple of {row_shards(mesh)} device(s) times "
            f"train.accumulation={accumulation}"
        )
    latents = max_latents(model, round_up(config.data.input_length, alignment(model) * shards))
    edge = max((w.radius or latents) * max(w.dilation) for w in model.encoder_windows)
    if shards > 1 and not can_split(latents, edge, shards):
        raise UserError(
            f"mesh.sequence={shards} leaves each device {latents // shards} positions, "
            f"but a window reaches {edge}"
        )
    return mesh


def splittable(batch: Batch, config: RunConfig) -> Batch:
    """Padded so that `mesh.sequence` devices get equal stretches, which suit the front end."""
    shards = config.mesh.sequence
    if shards == 1:
        return batch
    return padded(
        batch, alignment(config.model) * shards, shards if config.model.predicts_ids else 1
    )
