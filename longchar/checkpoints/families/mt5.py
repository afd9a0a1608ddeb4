"""mT5: T5 v1.1 with subwords for 101 languages."""

from collections.abc import Mapping
from typing import Any, ClassVar

from longchar.checkpoints.families.t5 import T5
from longchar.data.tokenizer import Tokenizer
from longchar.models.config import ModelConfig

_VOCAB_SIZE = 250112


class MT5(T5):
    classes: ClassVar[Mapping[str, str]] = {
        "decoder": "MT5ForConditionalGeneration",
        "none": "MT5EncoderModel",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **T5.defaults,
        **{"vocab_size": _VOCAB_SIZE, "num_heads": 6, "d_ff": 1024, "num_layers": 8},
        "feed_forward_proj": "gated-gelu",
    }

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        """With another vocabulary, it is written as the T5 that it equals."""
        return super().settings_for(model, tokenizer) if model.vocab_size == _VOCAB_SIZE else None

    def scales_outputs(self) -> bool:
        return False
