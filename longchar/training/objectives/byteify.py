"""Gives a subword model a front end for bytes, which learns to find the clean text's subwords.

The parent's tokenizer makes the targets, so its layers never run, and stay as they are.
"""

import collections
import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.sharding import Mesh
from jaxtyping import Float

from longchar.batch import Batch, Example
from longchar.checkpoints.saved import SavedModel
from longchar.config import RunConfig
from longchar.data.byteified import ByteifiedTokenizer
from longchar.data.corpus import FlatCorpus
from longchar.data.pretraining import held_out_examples, spread
from longchar.data.subword_rows import SubwordRows
from longchar.data.tokenizer import SubwordTokenizer, Tokenizer
from longchar.errors import UserError
from longchar.inference import programs
from longchar.inference.model import Model
from longchar.models.chunks.borders import chosen_blocks, log_partition
from longchar.models.chunks.lexicon import lexicon_weights
from longchar.models.chunks.matching import Ranking
from longchar.models.config import ModelConfig
from longchar.models.front_ends import front_end_of
from longchar.models.front_ends.chunks import cut
from longchar.models.losses import LossTerm
from longchar.models.transformer import Transformer, param_declarations, param_shapes
from longchar.training.objectives.text import TextObjective
from longchar.training.setup import Launch

LEAST_BYTES = 250_000
NOISY = 0.1
_COUNTED_WINDOWS, _COUNTED_BYTES = 1000, 4096
# The share of a subword's frequency that comes from its place in the vocabulary, which is sorted
# from common to rare. A word that the corpus lacks then stays possible.
_ZIPF_SHARE = 0.3


class Byteify(TextObjective):
    tokenizer: ByteifiedTokenizer
    latents = SubwordRows.target_length

    def __init__(self, config: RunConfig, tokenizer: Tokenizer) -> None:
        if isinstance(tokenizer, SubwordTokenizer):
            tokenizer = ByteifiedTokenizer(tokenizer)
        if not isinstance(tokenizer, ByteifiedTokenizer):
            raise _reads_bytes(config)
        # Masked tokens are single subwords, which the model no longer sees.
        head = "decoder" if config.model.has_decoder else "none"
        config = config.updated({"model": {"tokenizer": "byteified", "head": head}})
        super().__init__(config, tokenizer)
        self.frozen = tuple(part for part in param_shapes(config.model) if part != "chunks")

    def load(self, launch: Launch, mesh: Mesh) -> None:
        parent, config = launch.parent, self.config
        if not parent or parent.config.model.tokenizer != "subwords":
            raise _reads_bytes(config)
        if parent.config.model.head_outputs:
            raise UserError(
                f"{parent.source} has a task's head; byteify its parent, and fine-tune that"
            )
        self.config = with_parents_inputs(launch, config)
        super().load(launch, mesh)
        self._samples = [corpus.sample() for corpus in self.corpora.values()]
        size = sum(len(sample.text) for sample in self._samples)
        if size < LEAST_BYTES:
            raise UserError(
                f"{config.data.path} has about {size:,} bytes to train on, and byteifying needs "
                f"at least {LEAST_BYTES:,}"
            )

    def check_parent(self, parent: SavedModel) -> None:
        kept = {"tokenizer": "subwords", "head": parent.config.model.head}
        parent.check_fits(self.config.updated({"model": kept}))

    def first_weights(self) -> dict[str, Any]:
        subwords, size = self.tokenizer.subwords, self.config.model.vocab_size
        # Some models have more embeddings than subwords, and some have fewer.
        unused = max(size - len(subwords.spellings), 0)
        spellings = subwords.spellings[:size] + [np.zeros(0, np.int32)] * unused
        preferences = np.pad(subwords.preferences()[:size], (0, unused))
        lexicon = lexicon_weights(spellings, self._frequencies(), preferences, subwords.unknown)
        return {"chunks": {"lexicon": lexicon}}

    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> SubwordRows:
        return SubwordRows(self.tokenizer.subwords)

    @staticmethod
    def loss(model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        ids, segments, front_end = batch.inputs, batch.input_segments, model.front_end
        scores = front_end.block_scores(ids, segments)
        is_chosen = chosen_blocks((batch.borders != 0) | (segments == 0))
        chunked = cut(ids, segments, batch.borders, batch.targets.shape[1])
        reading, count = (
            front_end.read(chunked, model.shared.embed),
            jnp.count_nonzero(batch.borders),
        )

        def surprise(ranking: Ranking) -> LossTerm:
            """A subword that is not among the candidates has none."""
            is_right = (ranking.subwords == batch.targets[..., None]) & (ranking.subwords >= 0)
            is_right &= batch.target_segments[..., None] != 0
            return LossTerm(-ranking.log_probabilities.sum(where=is_right), count)

        return {
            "borders": LossTerm(log_partition(scores) - scores.sum(where=is_chosen), count),
            "by_spelling": surprise(reading.by_spelling),
            "by_context": surprise(reading.by_context),
        }

    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        """An agreement is the F1 of the chunks against the parent's subwords and borders."""
        scores = {}
        for name, level in ("clean", 0.0), ("noisy", NOISY):
            truth = held_out_examples(text, SubwordRows(self.tokenizer.subwords, level), limit)
            found = model.runner.with_borders([Example(example.inputs) for example in truth])
            readings = model.runner.map(programs.chunk_readings, found)
            theirs = _placed(truth, [example.targets for example in truth])
            ours = _placed(found, [subwords for subwords, _ in readings])
            scores[f"{name}_agreement"] = 200 * len(theirs & ours) / (len(theirs) + len(ours))
            size = sum(example.text_bytes for example in truth)
            scores[f"{name}_bytes_per_latent"] = size / sum(example.size for example in found)
        return scores | {"examples": len(truth)}

    def flops(self, model: ModelConfig, batch: Batch) -> int:
        """Only the front end runs. Its matrices for borders serve each byte."""
        by_part = _matrix_sizes(model)
        return 6 * (by_part["blocks"] * batch.inputs.size + by_part["matcher"] * batch.targets.size)

    def _frequencies(self) -> Float[np.ndarray, "vocab"]:
        size, texts = self.config.model.vocab_size, []
        for corpus in self._samples:
            for index in spread(
                corpus.count(_COUNTED_BYTES, 0), _COUNTED_WINDOWS // len(self.corpora)
            ):
                pieces = corpus.window(index, _COUNTED_BYTES, 0)
                texts += [piece.tobytes().decode(errors="ignore") for piece in pieces]
        counts = np.bincount(
            np.concatenate(self.tokenizer.for_targets.encode(texts)), minlength=size
        )[:size]
        zipf = 1 / (np.arange(size) + 100)
        return np.log((1 - _ZIPF_SHARE) * counts / counts.sum() + _ZIPF_SHARE * zipf / zipf.sum())


def with_parents_inputs(launch: Launch, config: RunConfig) -> RunConfig:
    """What the new model will read in a task. Its training rows have a length of their own."""
    assert launch.parent
    parent, ratio = launch.parent.config, front_end_of(config.model).ids_per_latent(config.model)
    length = parent.data.input_length * (ratio if parent.model.tokenizer == "subwords" else 1)
    defaults = {"data.input_length": length, "data.template": parent.data.template}
    return dataclasses.replace(launch, config=config).with_defaults(defaults).config


def _reads_bytes(config: RunConfig) -> UserError:
    if not config.init_from:
        return UserError("byteify needs init_from, a model that reads subwords")
    return UserError(f"{config.init_from} already reads bytes")


def _placed(examples: list[Example], subwords: list[np.ndarray]) -> set[tuple[int, ...]]:
    """Each chunk as its example, its start, its end and its subword."""
    placed: set[tuple[int, ...]] = set()
    for index, (example, own) in enumerate(zip(examples, subwords, strict=True)):
        assert example.borders is not None
        edges = [*np.flatnonzero(example.borders).tolist(), len(example.inputs)]
        placed |= {(index, *chunk) for chunk in zip(edges, edges[1:], own.tolist(), strict=False)}
    return placed


@functools.cache
def _matrix_sizes(model: ModelConfig) -> dict[str, int]:
    sizes, shapes = collections.Counter[str](), flatten_dict(param_shapes(model))
    for path, weight in param_declarations(model).items():
        if path[0] == "chunks" and weight.role == "matrix":
            sizes[path[1]] += shapes[path].size
    return sizes
