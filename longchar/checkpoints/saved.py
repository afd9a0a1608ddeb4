"""A model on disk, and how its weights move into a new one."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from longchar.config import RunConfig
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.models.config import RUNTIME_KEYS
from longchar.models.heads import head_of
from longchar.models.transformer import param_shapes, with_sharding

log = logging.getLogger(__name__)

_GLOBAL = re.compile(r"(.*)/global_(query|key|value)_?(bias)?")


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """The settings are at hand. The weights are read on request, into given shapes.

    `identity` lists files whose content tells these weights from any others.
    `task_definitions` describe, as data, those of its tasks that are not built in.
    `generation` has the keys of its `generation_config.json`, and `step` is a run's.
    """

    source: str
    config: RunConfig
    tokenizer: Tokenizer
    read: Callable[[Any], Any]
    identity: Sequence[Path]
    task_definitions: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    step: int | None = None

    def read_params(self, mesh: Mesh) -> Any:
        model = self.config.model
        return self.read(with_sharding(model, param_shapes(model), mesh))

    def check_fits(self, config: RunConfig) -> None:
        if config.model.tokenizer != self.config.model.tokenizer:
            raise UserError(
                f"{self.source} has model.tokenizer={self.config.model.tokenizer}; "
                "use a config that leaves the model's keys to init_from, such as finetune"
            )
        saved = jax.eval_shape(lambda p: self._reusable(p, config), param_shapes(self.config.model))
        before, harmless = self.config.model.flat(), (*RUNTIME_KEYS, "head_outputs", "pooler")
        changes = "; ".join(
            f"{key}={value} in place of its {before[key]}"
            for key, value in config.model.flat().items()
            if value != before[key] and key.removeprefix("model.") not in harmless
        )
        misfits = _misfits(saved, _by_name(param_shapes(config.model)))
        _refuse(f"{self.source}, with {changes},", misfits)
        if changes:
            log.warning("%s is loaded with %s", self.source, changes)

    def load_into(self, fresh: Any, config: RunConfig, mesh: Mesh) -> Any:
        """Replaces each of the `fresh` weights, or their shapes, that this model also has."""
        saved, params = self._reusable(self.read_params(mesh), config), _by_name(fresh)
        shared = sorted(saved.keys() & params.keys())
        for kind, names in [
            (f"Loaded from {self.source}", shared),
            ("New", params.keys() - shared),
            ("Not used", saved.keys() - shared),
        ]:
            groups = sorted({"/".join(name.split("/")[:3]) for name in names})
            log.info("%s: %s", kind, ", ".join(groups) or "nothing")
        loaded = {name: jax.device_put(saved[name], params[name].sharding) for name in shared}
        return unflatten_dict(params | loaded, sep="/")

    def _reusable(self, params: Any, config: RunConfig) -> dict[str, Any]:
        """Everything but a head that was trained for other labels, converted as in Longformer.

        Position tables are tiled to their new length, and new global projections start as copies.
        """
        old, new = (
            (c.data.tasks, c.data.target, c.data.labels, c.data.label_range, c.model.pooler)
            if head_of(c.model).depends_on_labels
            else c.model.head
            for c in (self.config, config)
        )
        saved = _by_name({k: v for k, v in params.items() if k != "head" or old == new})
        for name, wanted in _by_name(param_shapes(config.model)).items():
            if name.endswith("/positions") and name in saved:
                saved[name] = saved[name][np.arange(wanted.shape[0]) % len(saved[name])]
            elif name not in saved and (match := _GLOBAL.fullmatch(name)):
                original = f"{match[1]}/{match[2]}/{match[3] or 'kernel'}"
                saved |= {name: saved[original].copy()} if original in saved else {}
        return saved


def place(tensors: Mapping[str, np.ndarray], shapes: Any, source: str) -> Any:
    """Puts named arrays on the devices, if they are exactly those that `shapes` asks for."""
    wanted = _by_name(shapes)
    problems = _misfits(tensors, wanted)
    problems += [f"{name} is missing" for name in sorted(wanted.keys() - tensors.keys())]
    problems += [f"{name} is unexpected" for name in sorted(tensors.keys() - wanted.keys())]
    _refuse(source, problems)
    arrays = {name: to_shape(tensors[name], like) for name, like in wanted.items()}
    return unflatten_dict(arrays, sep="/")


def to_shape(array: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
    """The array as float32, on the devices of a shape's sharding."""
    values = np.asarray(array, np.float32)
    return jax.make_array_from_callback(like.shape, like.sharding, values.__getitem__)


def _misfits(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {saved[name].shape}, not {wanted[name].shape}"
        for name in sorted(saved.keys() & wanted.keys())
        if saved[name].shape != wanted[name].shape
    ]


def _refuse(source: str, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise UserError(f"{source} does not fit the model: {'; '.join(problems[:8])}{more}")


def _by_name(params: Any) -> dict[str, Any]:
    return flatten_dict(params, sep="/")
