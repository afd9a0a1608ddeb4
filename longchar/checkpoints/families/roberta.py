"""RoBERTa: BERT with other subwords, other names for its heads, and one token type in use."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.families.bert import EMBEDDING, Bert, classes_of
from longchar.data.tokenizer import Tokenizer
from longchar.models.config import ModelConfig

SPECIAL_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


class Roberta(Bert):
    prefix, classes = "roberta.", classes_of("Roberta")
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {
        EMBEDDING: ("lm_head.decoder.weight",),
        "lm_head.bias": ("lm_head.decoder.bias",),
    }
    masked_head = "lm_head.dense", "lm_head.layer_norm", "lm_head"
    classifier = "classifier.dense", "classifier.out_proj"
    subwords = "BPE"

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | {"second_type": False}

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        settings = super().settings_for(model, tokenizer)
        positions = model.max_positions + SPECIAL_IDS["pad_token_id"] + 1
        return settings and settings | SPECIAL_IDS | {"max_position_embeddings": positions}

    def tokenizer(self, folder: Path) -> Tokenizer:
        return tokenizer_files.read(folder, tokenizer_files.MERGES)

    def first_position(self) -> int:
        """It counts positions from the id after padding."""
        return self.settings.get("pad_token_id", 1) + 1
