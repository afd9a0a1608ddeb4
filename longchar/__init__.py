"""Tokenizer-free Transformers for long documents."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longchar.attention.pattern import global_positions_from_mask, local_global_attention
    from longchar.inference.model import Model, load
    from longchar.models.gbst import GBST
    from longchar.training.api import train

__all__ = ["GBST", "Model", "global_positions_from_mask", "load", "local_global_attention", "train"]

_NAMES = {
    "longchar.attention.pattern": ("global_positions_from_mask", "local_global_attention"),
    "longchar.inference.model": ("Model", "load"),
    "longchar.models.gbst": ("GBST",),
    "longchar.training.api": ("train",),
    # What a plug-in needs.
    "longchar.batch": ("Example",),
    "longchar.checkpoints.families": ("FAMILIES", "Family"),
    "longchar.models.front_ends": ("FRONT_ENDS", "BorderFrontEnd", "FrontEnd", "Latents"),
    "longchar.models.heads": ("HEADS", "Head"),
    "longchar.models.losses": ("LossTerm",),
    "longchar.tasks.catalog": ("TASKS", "Task"),
    "longchar.tasks.outputs": ("OUTPUTS", "Output"),
    "longchar.tasks.records": ("Row",),
    "longchar.training.objectives": ("OBJECTIVES", "Objective", "TextObjective"),
    "longchar.training.writers": ("TRACKERS", "Writer"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `longchar --help` does not wait for JAX.
    if name not in _HOMES:
        raise AttributeError(f"module 'longchar' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
