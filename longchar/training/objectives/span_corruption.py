"""T5's objective on bytes: the decoder writes what sentinels have replaced in the input."""

import dataclasses
import sys
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from longchar import vocabulary
from longchar.batch import Batch, Example
from longchar.config import RunConfig
from longchar.data.corpus import FlatCorpus
from longchar.data.corruption import SpanCorruption, require_span_corruption, with_anchors
from longchar.data.pretraining import held_out_examples
from longchar.inference import programs
from longchar.inference.model import Model
from longchar.inference.runner import Runner
from longchar.mesh import keep_whole
from longchar.models.config import ModelConfig
from longchar.models.gbst import shifted
from longchar.models.losses import LossTerm, cross_entropy
from longchar.models.transformer import Transformer
from longchar.terminal import printable
from longchar.training.objectives.text import TextObjective, bits

SHOWN_BYTES = 400
FIRST_SPAN = 3.0


@dataclasses.dataclass(frozen=True)
class SpanLoss:
    """It is a value, so that runs of one shape share their compiled step."""

    next_byte_weight: float

    def __call__(self, model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        terms = {"cross_entropy": cross_entropy(model(with_anchors(batch)), batch)}
        if self.next_byte_weight:
            total, count = _next_byte_loss(model, batch)
            terms["next_byte"] = LossTerm(self.next_byte_weight * total, count)
        return terms


def _next_byte_loss(model: Transformer, batch: Batch) -> LossTerm:
    """Teaches the embeddings from unmasked bytes too, which far outnumber the targets.

    Half of a row gives most of the gain, at half of the cost.
    """
    half = batch.inputs.shape[1] // 2
    ids, segments = keep_whole(batch.inputs[:, :half]), keep_whole(batch.input_segments[:, :half])
    following = shifted(ids, segments, 1)
    scored = jnp.where(vocabulary.is_byte(following), segments, 0)
    logits = model.embedding_logits(ids, segments)
    return cross_entropy(logits, batch._replace(targets=following, target_segments=scored))


class SpanCorruptionObjective(TextObjective):
    default_for_head = "decoder"

    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> SpanCorruption:
        require_span_corruption(config.model)
        return SpanCorruption.of(config)

    def maker_at(self, maker: SpanCorruption, step: int) -> SpanCorruption:
        """Only the ends of a span need the encoder, so short spans teach it sooner."""
        warmup = self.config.train.span_warmup * self.config.train.steps
        if step >= warmup or maker.mean_span <= FIRST_SPAN:
            return maker
        return maker.with_span(FIRST_SPAN * (maker.mean_span / FIRST_SPAN) ** (step / warmup))

    @property
    def loss(self) -> SpanLoss:  # type: ignore[override]
        return SpanLoss(self.config.train.next_byte_weight)

    def flops(self, model: ModelConfig, batch: Batch) -> int:
        guesses = batch.inputs.size // 2 if self.config.train.next_byte_weight else 0
        return super().flops(model, batch) + 6 * guesses * model.width * model.vocab_size

    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        examples = held_out_examples(text, self.example_maker(model.config, text), limit)
        return span_scores(model.runner, examples) | {"examples": len(examples)}

    def passage_losses(
        self, model: Model, text: FlatCorpus, limit: int
    ) -> Float[np.ndarray, "passages 2"]:
        maker = self.example_maker(model.config, text)
        return _masked_byte_losses(model.runner, held_out_examples(text, maker, limit))

    def show(self, model: Model) -> str:
        corruption, (text, *_) = SpanCorruption.of(model.config), self.held_out.values()
        length = min(corruption.input_length, SHOWN_BYTES)
        examples = held_out_examples(text, dataclasses.replace(corruption, input_length=length), 5)
        example = max(examples[::-1], key=lambda candidate: len(candidate.inputs))
        pieces = vocabulary.split_at_sentinels(example.inputs)
        answers = vocabulary.split_at_sentinels(example.targets)[1:]
        mark = "\033[1;36m[{}]\033[0m" if sys.stdout.isatty() else "[{}]"

        def joined(gaps: list[str]) -> str:
            marked = [*(mark.format(printable(gap)) for gap in gaps), ""]
            return "".join(
                printable(piece) + gap for piece, gap in zip(pieces, marked, strict=True)
            )

        guesses = model.fill(pieces)
        return (
            f"\nA held-out passage, with its [gaps] filled by the model:\n{joined(guesses)}"
            f"\n\nThe original:\n{joined(answers)}"
        )


def span_scores(runner: Runner, examples: Sequence[Example]) -> dict[str, float]:
    """Bits per masked byte, and how many more they are given another passage's input.

    That context gain is near zero when the decoder ignores the encoder, however low the loss.
    """
    half = len(examples) // 2
    others = [*examples[half:], *examples[:half]]
    mismatched = [
        e._replace(inputs=other.inputs) for e, other in zip(examples, others, strict=True)
    ]
    own, other = (bits(*_masked_byte_losses(runner, x).sum(0)) for x in (examples, mismatched))
    return {"bits_per_byte": own, "context_gain": other - own}


def _anchored_losses(model: Transformer, batch: Batch, keys: Array) -> Float[Array, "batch target"]:
    return programs.losses(model, with_anchors(batch), keys)


def _masked_byte_losses(
    runner: Runner, examples: Sequence[Example]
) -> Float[np.ndarray, "passages 2"]:
    rows = []
    for example, losses in zip(examples, runner.map(_anchored_losses, examples), strict=True):
        masked = losses[: len(example.targets)][vocabulary.is_byte(example.targets)]
        rows.append((masked.sum(dtype=float), len(masked)))
    return np.array(rows)
