"""The table of objectives, which the key `objective` chooses from."""

from longchar.config import RunConfig
from longchar.data.tokenizer import Tokenizer
from longchar.errors import UserError
from longchar.registry import Registry
from longchar.training.objectives.base import Objective
from longchar.training.objectives.byteify import Byteify
from longchar.training.objectives.language_model import LanguageModel
from longchar.training.objectives.masked_tokens import MaskedTokens
from longchar.training.objectives.merge_chunks import MergeChunks
from longchar.training.objectives.span_corruption import SpanCorruptionObjective
from longchar.training.objectives.supervised import Supervised
from longchar.training.objectives.text import TextObjective

__all__ = ["OBJECTIVES", "Objective", "TextObjective", "objective_for", "objective_name"]

OBJECTIVES: Registry[Objective] = Registry(
    "objective",
    Objective,
    {
        "span_corruption": SpanCorruptionObjective,
        "masked_tokens": MaskedTokens,
        "language_model": LanguageModel,
        "supervised": Supervised,
        "byteify": Byteify,
        "merge_chunks": MergeChunks,
    },
)


def objective_name(config: RunConfig) -> str:
    if config.objective or config.data.is_supervised:
        return config.objective or "supervised"
    for name, kind in OBJECTIVES.items():
        if getattr(kind, "default_for_head", None) == config.model.head:
            return name
    raise UserError("model.head must be decoder, masked or next to learn from raw text")


def objective_for(config: RunConfig, tokenizer: Tokenizer) -> Objective:
    return OBJECTIVES[objective_name(config)](config, tokenizer)
