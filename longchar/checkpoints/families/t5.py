"""T5, T5 v1.1, Flan-T5 and ByT5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.families.bart import TIED
from longchar.checkpoints.families.base import Family, Tensor
from longchar.checkpoints.families.heads import warn_of_head
from longchar.data.tokenizer import TOKENIZER_FILE, ByteTokenizer, Tokenizer
from longchar.models.config import ModelConfig
from longchar.models.positions import RELATIVE_BUCKETS, RELATIVE_REACH
from longchar.vocabulary import VOCAB_SIZE

# The activation, and whether it is gated.
_FEED_FORWARD = {"relu": ("relu", False), "gated-gelu": ("gelu_tanh", True)}
_SIZES = {
    "vocab_size": "vocab_size",
    "width": "d_model",
    "heads": "num_heads",
    "head_dim": "d_kv",
    "mlp_width": "d_ff",
    "encoder_layers": "num_layers",
    "dropout": "dropout_rate",
}


class T5(Family):
    prefix, aliases = "transformer.", TIED
    classes: ClassVar[Mapping[str, str]] = {
        "decoder": "T5ForConditionalGeneration",
        "none": "T5EncoderModel",
    }
    # Those of transformers, for a key that a config leaves out.
    defaults: ClassVar[Mapping[str, Any]] = {
        **{"vocab_size": 32128, "d_model": 512, "num_heads": 8, "d_kv": 64, "d_ff": 2048},
        **{"num_layers": 6, "feed_forward_proj": "relu", "tie_word_embeddings": True},
        "dropout_rate": 0.1,
    }

    def model_settings(self) -> dict[str, Any]:
        self.require(
            {
                "feed_forward_proj": _FEED_FORWARD,
                "relative_attention_num_buckets": [RELATIVE_BUCKETS],
                "relative_attention_max_distance": [RELATIVE_REACH],
                "layer_norm_epsilon": [1e-6],
                "eos_token_id": [1],
                "decoder_start_token_id": [0],
            }
        )
        warn_of_head(self.source, settings := {**self.defaults, **self.settings})
        activation, gated = _FEED_FORWARD[settings["feed_forward_proj"]]
        return {ours: settings[theirs] for ours, theirs in _SIZES.items()} | {
            "head": "decoder" if "decoder.final_layer_norm.weight" in self.names else "none",
            "decoder_layers": settings.get("num_decoder_layers") or settings["num_layers"],
            "activation": activation,
            "gated": gated,
            "tie_embeddings": "lm_head.weight" not in self.names
            and settings["tie_word_embeddings"],
            "positions": "relative",
            "scale_scores": False,
            "dropout_on": ("attention", "activations"),
        }

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        if model.block != "t5":
            return None
        return {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()} | {
            "num_decoder_layers": model.decoder_layers,
            "feed_forward_proj": "gated-gelu" if model.gated else "relu",
            "tie_word_embeddings": model.tie_embeddings,
            "is_encoder_decoder": model.has_decoder,
            **{"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1},
        }

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        tensors = [Tensor("embedding", "shared.weight")]
        tensors += _stack("encoder", model.encoder_layers, model.gated)
        if not model.has_decoder:
            return tensors
        # We scale the decoder's output exactly when embeddings are tied; a checkpoint may differ.
        scales = model.tie_embeddings, self.scales_outputs()
        ours, theirs = (model.width**-0.5 if is_scaled else 1.0 for is_scaled in scales)
        tensors += _stack("decoder", model.decoder_layers, model.gated, theirs / ours)
        if not model.tie_embeddings:
            tensors.append(Tensor("logits/kernel", "lm_head.weight", transposed=True))
        return tensors

    def scales_outputs(self) -> bool:
        get = self.settings.get
        return get("scale_decoder_outputs", get("tie_word_embeddings", True))

    def tokenizer(self, folder: Path) -> Tokenizer:
        has_file = (folder / TOKENIZER_FILE).exists()
        named = tokenizer_files.settings_in(folder).get("tokenizer_class")
        is_named = (named or self.settings.get("tokenizer_class")) == "ByT5Tokenizer"
        if is_named or (self.settings.get("vocab_size") == VOCAB_SIZE and not has_file):
            return ByteTokenizer()
        return tokenizer_files.read(folder, tokenizer_files.T5_PIECES).ignoring_extra_spaces()


def _stack(stack: str, depth: int, gated: bool, scale: float = 1.0) -> list[Tensor]:
    bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    layers = (
        Tensor(f"{stack}/layers/{ours}", f"{stack}.block.{{}}.layer.{theirs}.weight", depth, True)
        for ours, theirs in _layer_names(stack, gated).items()
    )
    norm = Tensor(f"{stack}/norm/scale", f"{stack}.final_layer_norm.weight", scale=scale)
    return [Tensor(f"{stack}/relative_bias", bias), *layers, norm]


def _layer_names(stack: str, gated: bool) -> dict[str, str]:
    attentions = {"attention": "SelfAttention"}
    if stack == "decoder":
        attentions["cross_attention"] = "EncDecAttention"
    names = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        names[f"{ours}_norm/scale"] = f"{index}.layer_norm"
        for projection in "query", "key", "value", "output":
            names[f"{ours}/{projection}/kernel"] = f"{index}.{theirs}.{projection[0]}"
    index = len(attentions)
    matrices = {"up": "wi_0", "linear": "wi_1"} if gated else {"up": "wi"}
    names["mlp_norm/scale"] = f"{index}.layer_norm"
    for ours, theirs in (matrices | {"down": "wo"}).items():
        names[f"mlp/{ours}/kernel"] = f"{index}.DenseReluDense.{theirs}"
    return names
