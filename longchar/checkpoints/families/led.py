"""LED: BART with Longformer's attention in its encoder."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from longchar.checkpoints.families import longformer
from longchar.checkpoints.families.bart import ENCODER_LAYER, Bart
from longchar.checkpoints.families.base import Tensor
from longchar.checkpoints.families.bert import PROJECTIONS
from longchar.data.tokenizer import Tokenizer
from longchar.models.config import ModelConfig

_WINDOWED = "self_attn.longformer_self_attn"
_ATTENTION = f"encoder.layers.{{}}.{_WINDOWED}"
_ENCODER_LAYER = ENCODER_LAYER | {"attention/output": "self_attn.output"}
_ENCODER_LAYER |= {f"attention/{name}": f"{_WINDOWED}.{name}" for name in PROJECTIONS}


class LED(Bart):
    prefix, encoder_layer, first_position = "led.", _ENCODER_LAYER, 0
    classes: ClassVar[Mapping[str, str]] = {"decoder": "LEDForConditionalGeneration"}
    position_keys = "max_encoder_position_embeddings", "max_decoder_position_embeddings"

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | longformer.window_settings(self.settings)

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        settings = super().settings_for(model, tokenizer) if model.radius else None
        return settings and settings | longformer.their_windows(model)

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        projections = longformer.global_projections(_ATTENTION, model.encoder_layers)
        return super().tensors(model) + projections

    def inert_tensors(self, model: ModelConfig) -> dict[str, np.ndarray]:
        return longformer.global_key_biases(_ATTENTION, model)
