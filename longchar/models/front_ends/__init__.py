"""The table of front ends, which `model.front_end` chooses from."""

from longchar.errors import UserError
from longchar.models.config import ModelConfig
from longchar.models.front_ends.base import BorderFrontEnd, FrontEnd, Latents
from longchar.models.front_ends.chunks import Chunks
from longchar.models.front_ends.gbst import GBSTFrontEnd
from longchar.models.front_ends.lookup import Lookup
from longchar.registry import Registry

__all__ = [
    "FRONT_ENDS",
    "BorderFrontEnd",
    "FrontEnd",
    "Latents",
    "alignment",
    "finds_borders",
    "front_end_of",
    "max_latents",
]

FRONT_ENDS: Registry[FrontEnd] = Registry(
    "front end", FrontEnd, {"gbst": GBSTFrontEnd, "lookup": Lookup, "chunks": Chunks}
)


def front_end_of(config: ModelConfig) -> type[FrontEnd]:
    kind = FRONT_ENDS[name := config.front_end_name]
    if kind.merges_ids and (config.is_causal or config.predicts_masked):
        raise UserError(
            f"{name} looks ahead and merges ids, and model.head={config.head} predicts single "
            "ones; set model.gbst=False, or model.front_end=lookup"
        )
    return kind


def finds_borders(config: ModelConfig) -> bool:
    return issubclass(front_end_of(config), BorderFrontEnd)


def max_latents(config: ModelConfig, length: int) -> int:
    return front_end_of(config).max_latents(config, length)


def alignment(config: ModelConfig) -> int:
    return front_end_of(config).alignment(config)
