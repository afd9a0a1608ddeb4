"""BART: an encoder and a decoder of BERT's blocks, with RoBERTa's subwords."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.families.base import Family, Tensor, with_bias
from longchar.checkpoints.families.bert import ACTIVATIONS, PROJECTIONS, THEIR_ACTIVATIONS
from longchar.checkpoints.families.heads import warn_of_head
from longchar.checkpoints.families.roberta import SPECIAL_IDS
from longchar.data.tokenizer import Tokenizer
from longchar.models.config import ModelConfig


def _attention(ours: str, theirs: str) -> dict[str, str]:
    pairs = zip((*PROJECTIONS, "output"), ("q", "k", "v", "out"), strict=True)
    names = {f"{ours}/{name}": f"{theirs}.{short}_proj" for name, short in pairs}
    return names | {f"{ours}_norm": f"{theirs}_layer_norm"}


ENCODER_LAYER = _attention("attention", "self_attn")
ENCODER_LAYER |= {"mlp/up": "fc1", "mlp/down": "fc2", "mlp_norm": "final_layer_norm"}
_DECODER_LAYER = ENCODER_LAYER | _attention("cross_attention", "encoder_attn")
_DROPOUT = {"attention": "attention_dropout", "activations": "activation_dropout"}
_SIZES = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "mlp_width": "encoder_ffn_dim",
    "encoder_layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
}
TIED = {
    "shared.weight": (
        "encoder.embed_tokens.weight",
        "decoder.embed_tokens.weight",
        "lm_head.weight",
    )
}


class Bart(Family):
    prefix, template, aliases = "model.", "pair", TIED
    classes: ClassVar[Mapping[str, str]] = {"decoder": "BartForConditionalGeneration"}
    encoder_layer: ClassVar[Mapping[str, str]] = ENCODER_LAYER
    position_keys = "max_position_embeddings", "max_position_embeddings"
    first_position = 2

    def model_settings(self) -> dict[str, Any]:
        settings, get = self.settings, self.settings.get
        self.require(
            {
                "activation_function": ACTIVATIONS,
                "decoder_start_token_id": [get("eos_token_id", 2)],
                "decoder_attention_heads": [settings["encoder_attention_heads"]],
                "decoder_ffn_dim": [settings["encoder_ffn_dim"]],
                "scale_embedding": [False],
            }
        )
        warn_of_head(self.source, settings)
        sizes = {ours: settings[theirs] for ours, theirs in _SIZES.items()}
        inputs, outputs = (settings[key] for key in self.position_keys)
        return sizes | {
            "head": "decoder" if "decoder.embed_positions.weight" in self.names else "none",
            "eos_id": get("eos_token_id", 2),
            "head_dim": sizes["width"] // sizes["heads"],
            "block": "bert",
            "positions": "learned",
            "tie_embeddings": get("tie_word_embeddings", True),
            "norm_epsilon": 1e-5,
            "activation": ACTIVATIONS[get("activation_function", "gelu")],
            "max_positions": inputs,
            "decoder_max_positions": outputs,
            "dropout": get("dropout", 0.1),
            "dropout_on": tuple(place for place, key in _DROPOUT.items() if get(key)),
        }

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        if model.block != "bert" or model.token_types:
            return None
        positions = model.max_positions, model.decoder_max_positions
        return {
            **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
            **dict(zip(cls.position_keys, positions, strict=True)),
            **{
                key: model.dropout if at in model.dropout_on else 0.0
                for at, key in _DROPOUT.items()
            },
            **SPECIAL_IDS,
            "decoder_attention_heads": model.heads,
            "decoder_ffn_dim": model.mlp_width,
            "decoder_start_token_id": model.start_id,
            "tie_word_embeddings": model.tie_embeddings,
            "activation_function": THEIR_ACTIVATIONS.get(model.activation),
            "dropout": model.dropout,
            "is_encoder_decoder": True,
        }

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        tensors = [Tensor("embedding", "shared.weight")]
        tensors += self._stack("encoder", self.encoder_layer, model.encoder_layers)
        if not model.has_decoder:
            return tensors
        tensors += self._stack("decoder", _DECODER_LAYER, model.decoder_layers)
        if not model.tie_embeddings:
            tensors.append(Tensor("logits/kernel", "lm_head.weight", transposed=True))
        return [*tensors, Tensor("logits/bias", "final_logits_bias", absent_zeros=model.vocab_size)]

    def tokenizer(self, folder: Path) -> Tokenizer:
        return tokenizer_files.read(folder, tokenizer_files.MERGES)

    def _stack(self, stack: str, names: Mapping[str, str], depth: int) -> list[Tensor]:
        positions = f"{stack}/positions", f"{stack}.embed_positions.weight"
        tensors = [Tensor(*positions, skipped_rows=self.first_position)]
        tensors += with_bias(f"{stack}/norm", f"{stack}.layernorm_embedding")
        for ours, theirs in names.items():
            tensors += with_bias(f"{stack}/layers/{ours}", f"{stack}.layers.{{}}.{theirs}", depth)
        return tensors
