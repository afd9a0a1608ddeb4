"""Longformer: RoBERTa with windows, and with projections of their own for global tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from longchar.checkpoints.families.base import Tensor
from longchar.checkpoints.families.bert import PROJECTIONS, classes_of
from longchar.checkpoints.families.roberta import Roberta
from longchar.data.tokenizer import Tokenizer
from longchar.models.config import ModelConfig

# Only the slots in use cost time.
GLOBAL_SLOTS = 512
_ATTENTION = "encoder.layer.{}.attention.self"


class Longformer(Roberta):
    prefix, classes = "longformer.", classes_of("Longformer")

    def model_settings(self) -> dict[str, Any]:
        return super().model_settings() | window_settings(self.settings)

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        settings = super().settings_for(model, tokenizer) if model.radius else None
        return settings and settings | their_windows(model) | {"sep_token_id": model.eos_id}

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        return super().tensors(model) + global_projections(_ATTENTION, model.encoder_layers)

    def inert_tensors(self, model: ModelConfig) -> dict[str, np.ndarray]:
        return super().inert_tensors(model) | global_key_biases(_ATTENTION, model)


def window_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    windows = np.ravel(settings.get("attention_window", 512))
    return {"radius": tuple(int(window) // 2 for window in windows), "global_slots": GLOBAL_SLOTS}


def their_windows(model: ModelConfig) -> dict[str, Any]:
    return {"attention_window": [2 * (window.radius or 0) for window in model.encoder_windows]}


def global_key_biases(attention: str, model: ModelConfig) -> dict[str, np.ndarray]:
    """A key's bias shifts all scores alike."""
    names = (f"{attention.format(i)}.key_global.bias" for i in range(model.encoder_layers))
    return {name: np.zeros(model.width, np.float32) for name in names}


def global_projections(attention: str, layers: int) -> list[Tensor]:
    tensors = []
    for projection in PROJECTIONS:
        ours = f"encoder/layers/attention/global_{projection}"
        theirs = f"{attention}.{projection}_global"
        tensors.append(Tensor(ours, f"{theirs}.weight", layers, transposed=True))
        if projection != "key":
            tensors.append(Tensor(f"{ours}_bias", f"{theirs}.bias", layers))
    return tensors
