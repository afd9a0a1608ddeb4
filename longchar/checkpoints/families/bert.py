"""BERT, and so also mBERT and MiniLM."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from longchar.checkpoints import tokenizer_files
from longchar.checkpoints.families.base import Family, Tensor, with_bias
from longchar.checkpoints.families.heads import TaskHead, task_head
from longchar.data.tokenizer import SubwordTokenizer, Tokenizer
from longchar.models.config import ModelConfig

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "relu": "relu"}
THEIR_ACTIVATIONS = {ours: theirs for theirs, ours in ACTIVATIONS.items()}
PROJECTIONS = ("query", "key", "value")
_LAYER = {f"attention/{name}": f"attention.self.{name}" for name in PROJECTIONS} | {
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
_SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "encoder_layers": "num_hidden_layers",
}
EMBEDDING = "embeddings.word_embeddings.weight"
# The bias of a tag that a checkpoint lacks.
_NEVER = -1e4


def classes_of(name: str) -> dict[str, str]:
    endings = {"none": "Model", "masked": "ForMaskedLM", "first": "ForSequenceClassification"}
    endings |= {"tokens": "ForTokenClassification", "span": "ForQuestionAnswering"}
    return {head: name + ending for head, ending in endings.items()}


class Bert(Family):
    """Its relatives differ in these.

    Attributes:
      masked_head: their names for its dense layer, its norm, and what holds its bias.
      classifier: their names for the pooler and the last layer of the head for whole texts.
      subwords: the kind of model in its `tokenizer.json`.
    """

    prefix, template, classes = "bert.", "pair", classes_of("Bert")
    aliases: ClassVar[Mapping[str, tuple[str, ...]]] = {
        EMBEDDING: ("cls.predictions.decoder.weight",),
        "cls.predictions.bias": ("cls.predictions.decoder.bias",),
    }
    masked_head = (
        "cls.predictions.transform.dense",
        "cls.predictions.transform.LayerNorm",
        "cls.predictions",
    )
    classifier = "pooler.dense", "classifier"
    subwords = "WordPiece"

    def model_settings(self) -> dict[str, Any]:
        self.require(
            {
                "hidden_act": ACTIVATIONS,
                "position_embedding_type": ["absolute"],
                "is_decoder": [False],
                "embedding_size": [self.settings["hidden_size"]],
            }
        )
        get, sizes = self.settings.get, {ours: self.settings[key] for ours, key in _SIZES.items()}
        settings = sizes | {
            "head_dim": sizes["width"] // sizes["heads"],
            "head": "masked" if f"{self.masked_head[0]}.weight" in self.names else "none",
            "block": "bert",
            "positions": "learned",
            "tie_embeddings": get("tie_word_embeddings", True),
            "norm_epsilon": get("layer_norm_eps", 1e-12),
            "activation": ACTIVATIONS[get("hidden_act", "gelu")],
            "max_positions": self.settings["max_position_embeddings"] - self.first_position(),
            "token_types": get("type_vocab_size", 2),
            "second_type": get("type_vocab_size", 2) > 1,
            "dropout": get("hidden_dropout_prob", 0.1),
            "dropout_on": ("attention",) if get("attention_probs_dropout_prob", 0.1) else (),
        }
        return settings | (self._head.model if self._head else {})

    def data_settings(self) -> dict[str, Any]:
        return self._head.data | {"label_column": "label"} if self._head else {}

    @classmethod
    def settings_for(cls, model: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any] | None:
        is_own = isinstance(tokenizer, SubwordTokenizer) and tokenizer.kind == cls.subwords
        if not (is_own and model.token_types):
            return None
        return {theirs: getattr(model, ours) for ours, theirs in _SIZES.items()} | {
            "tie_word_embeddings": model.tie_embeddings,
            "layer_norm_eps": model.norm_epsilon,
            "hidden_act": THEIR_ACTIVATIONS.get(model.activation),
            "max_position_embeddings": model.max_positions,
            "type_vocab_size": model.token_types,
            "hidden_dropout_prob": model.dropout,
            "attention_probs_dropout_prob": model.dropout
            if "attention" in model.dropout_on
            else 0.0,
        }

    def tensors(self, model: ModelConfig) -> list[Tensor]:
        positions = "embeddings.position_embeddings.weight"
        tensors = [
            Tensor("embedding", EMBEDDING),
            Tensor("token_types", "embeddings.token_type_embeddings.weight"),
            Tensor("encoder/positions", positions, skipped_rows=self.first_position()),
            *with_bias("encoder/norm", "embeddings.LayerNorm"),
        ]
        for ours, theirs in _LAYER.items():
            tensors += with_bias(
                f"encoder/layers/{ours}", f"encoder.layer.{{}}.{theirs}", model.encoder_layers
            )
        return tensors + self._head_tensors(model)

    def inert_tensors(self, model: ModelConfig) -> dict[str, np.ndarray]:
        # It shifts the scores of all positions alike.
        return {"qa_outputs.bias": np.zeros(2, np.float32)} if model.head == "span" else {}

    def tokenizer(self, folder: Path) -> Tokenizer:
        return tokenizer_files.read(folder, tokenizer_files.WORD_PIECES)

    def first_position(self) -> int:
        return 0

    @functools.cached_property
    def _head(self) -> TaskHead | None:
        return task_head(self.source, self.settings)

    def _head_tensors(self, model: ModelConfig) -> list[Tensor]:
        if model.head == "first":
            pooler, last = self.classifier
            return with_bias("head/pooler", pooler) + with_bias("head", last)
        if model.head == "span":
            return [Tensor("head/kernel", "qa_outputs.weight", transposed=True)]
        if model.head == "tokens" and self._head:
            kernel, bias = with_bias("head", "classifier")
            order = self._head.order
            return [
                kernel._replace(picked_rows=order),
                bias._replace(picked_rows=order, filler=_NEVER),
            ]
        if not model.predicts_masked:
            return []
        dense, norm, outer = self.masked_head
        tensors = with_bias("logits/transform", dense) + with_bias("logits/norm", norm)
        if not model.tie_embeddings:
            tensors.append(Tensor("logits/kernel", f"{outer}.decoder.weight", transposed=True))
        return [*tensors, Tensor("logits/bias", f"{outer}.bias")]
