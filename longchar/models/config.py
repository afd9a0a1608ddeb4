"""The settings that turn the one Transformer into each model. `docs/configs.md` explains them."""

import dataclasses
from typing import Literal, NamedTuple

from longchar.settings import Settings, positive
from longchar.vocabulary import EOS, PAD, VOCAB_SIZE

# These change how a model runs or trains, and leave its weights and their meaning alone.
RUNTIME_KEYS = ("dropout", "dropout_on", "attention", "precision", "remat", "scan")


class BlockStyle(NamedTuple):
    """The choices that `model.block` stands for."""

    pre_norm: bool
    layer_norm: bool
    biases: bool
    scales_tied_logits: bool
    starts_with_eos: bool
    embedding_std: float


# fmt: off
BLOCK_STYLES = {
    "t5": BlockStyle(pre_norm=True, layer_norm=False, biases=False, scales_tied_logits=True,
                     starts_with_eos=False, embedding_std=1.0),
    "bert": BlockStyle(pre_norm=False, layer_norm=True, biases=True, scales_tied_logits=False,
                       starts_with_eos=True, embedding_std=0.02),
}
# fmt: on


class Window(NamedTuple):
    """One layer's attention pattern."""

    radius: int | None
    dilation: tuple[int, ...]
    causal: bool


@dataclasses.dataclass(frozen=True)
class ModelConfig(Settings):
    """The defaults are the tiny preset."""

    tokenizer: Literal["bytes", "byt5", "subwords", "byteified"] = "bytes"
    vocab_size: int = positive(VOCAB_SIZE)
    eos_id: int = EOS
    width: int = positive(128)
    heads: int = positive(2)
    head_dim: int = positive(64)
    mlp_width: int = positive(384)
    encoder_layers: int = positive(3)
    decoder_layers: int = positive(2)
    head: str = "decoder"
    head_outputs: int = 0
    pooler: bool = False
    pooling: Literal["mean", "first", "max", "none"] = "mean"
    unit_vectors: bool = False

    block: Literal["t5", "bert"] = "t5"
    norm_epsilon: float = positive(1e-6)
    activation: Literal["squared_relu", "relu", "gelu", "gelu_tanh"] = "squared_relu"
    gated: bool = False
    positions: Literal["rotary", "relative", "learned"] = "rotary"
    max_positions: int = positive(512)
    decoder_max_positions: int = positive(512)
    token_types: int = 0
    second_type: bool = False
    qk_norm: bool = True
    scale_scores: bool = True
    zero_init_outputs: bool = True
    tie_embeddings: bool = False

    radius: tuple[int, ...] = (32,)
    dilation: tuple[int, ...] = positive((1,))
    dilated_heads: int = 0
    global_slots: int = 4
    decoder_radius: tuple[int, ...] = (64,)
    cross_radius: int = 32

    front_end: str = ""
    gbst: bool = True
    max_block_size: int = positive(4)
    downsample: int = positive(4)
    calibrate: bool = False
    ngram_rows: int = 65536
    anchor: bool = True
    merge: float = 0.0

    dropout: float = 0.0
    dropout_on: tuple[Literal["attention", "activations"], ...] = ("activations",)
    precision: Literal["auto", "float32", "mixed", "bfloat16", "int8"] = "auto"
    attention: Literal["auto", "xla", "splash", "hopper", "cudnn"] = "auto"
    remat: bool = False
    scan: bool = False

    def check(self) -> None:
        self.require(self.dropout < 1, "dropout must be below 1")
        self.require(
            self.token_types > 1 or not self.second_type, "second_type needs token_types=2"
        )
        self.require(self.merge < 1, "merge must be below 1")
        self.require(
            not self.merge or self.tokenizer == "byteified", "merge is for a byteified model"
        )
        self.require(self.dilated_heads <= self.heads, "dilated_heads exceeds heads")
        self.require(
            self.positions != "rotary" or self.head_dim % 2 == 0,
            "head_dim must be even for rotary positions",
        )
        self.require(self.vocab_size >= VOCAB_SIZE, f"vocab_size must be at least {VOCAB_SIZE}")
        self.require(len(self.dilation) > 0, "dilation needs a value; (1,) is no dilation")
        for key, layers in [
            ("radius", self.encoder_layers),
            ("dilation", self.encoder_layers),
            ("decoder_radius", self.decoder_layers),
        ]:
            count = len(getattr(self, key))
            self.require(count <= layers, f"{key} has {count} values for {layers} layers")

    @property
    def style(self) -> BlockStyle:
        return BLOCK_STYLES[self.block]

    @property
    def front_end_name(self) -> str:
        if self.tokenizer == "byteified":
            return self.front_end or "chunks"
        return self.front_end or ("gbst" if self.gbst else "lookup")

    @property
    def has_subwords(self) -> bool:
        """Whether its embeddings, and whatever it writes, are a public model's subwords."""
        return self.tokenizer in ("subwords", "byteified")

    @property
    def has_decoder(self) -> bool:
        return self.head == "decoder"

    @property
    def is_causal(self) -> bool:
        return self.head == "next"

    @property
    def predicts_masked(self) -> bool:
        return self.head == "masked"

    @property
    def predicts_ids(self) -> bool:
        return self.has_decoder or self.is_causal or self.predicts_masked

    @property
    def has_globals(self) -> bool:
        """Full attention has no need of them, and a causal model no use."""
        return self.global_slots > 0 and bool(self.radius) and not self.is_causal

    def folds_cross_attention(self, targets: int) -> bool:
        """For a few targets, projecting their queries costs less than projecting every key."""
        return targets <= self.head_dim // 2 and not (self.qk_norm or self.cross_radius)

    @property
    def start_id(self) -> int:
        """What a decoder reads first: padding as in T5, or EOS as in BART."""
        return self.eos_id if self.style.starts_with_eos else PAD

    @property
    def score_scale(self) -> float:
        return self.head_dim**-0.5 if self.scale_scores else 1.0

    @property
    def encoder_windows(self) -> tuple[Window, ...]:
        return self._windows(self.encoder_layers, self.radius, self.dilation, self.is_causal)

    @property
    def decoder_windows(self) -> tuple[Window, ...]:
        return self._windows(self.decoder_layers, self.decoder_radius, (1,), causal=True)

    def _windows(
        self, layers: int, radii: tuple[int, ...], dilations: tuple[int, ...], causal: bool
    ) -> tuple[Window, ...]:
        """Spreads the values over the depth: with two, each serves half of the layers."""
        dilated = self.dilated_heads or self.heads
        return tuple(
            Window(
                radii[layer * len(radii) // layers] if radii else None,
                (1,) * (self.heads - dilated)
                + (dilations[layer * len(dilations) // layers],) * dilated,
                causal,
            )
            for layer in range(layers)
        )
