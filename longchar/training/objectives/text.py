"""What all objectives on raw text share: corpora, languages, stages and held-out passages."""

import abc
import functools
import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float
from tqdm import tqdm

from longchar.batch import Batch, pack
from longchar.checkpoints.provenance import HELD_OUT_TEXT, TRAINING_DATA
from longchar.cluster import from_every_host
from longchar.config import RunConfig
from longchar.data.corpus import Corpus, FlatCorpus, corpora_fingerprint
from longchar.data.pretraining import ExampleMaker, TrainingBatches, held_out_examples
from longchar.data.sources import corpus_settings, open_corpora
from longchar.data.streaming import StreamedCorpus
from longchar.errors import UserError
from longchar.inference.model import Model
from longchar.mesh import local_rows
from longchar.models.capacity import require_lengths
from longchar.models.config import ModelConfig
from longchar.models.front_ends import alignment
from longchar.models.losses import LossTerm, cross_entropy
from longchar.models.transformer import Transformer
from longchar.training.objectives.base import Objective
from longchar.training.setup import Launch

log = logging.getLogger(__name__)

# Slots cost time even when empty. Documents after this many in a row go without a global token.
MAX_PACKED_GLOBALS = 16


class TextObjective(Objective):
    """Learns from the corpus at `data.path`.

    Attributes:
      default_for_head: the `model.head` for which an empty `objective` means this one.
      scores_all_text: whether `longchar eval` goes beyond `eval.max_examples`.
      latents: the room in a row, if its examples have borders.
      corpora: after `load`, the training text by name.
    """

    default_for_head = ""
    scores_all_text = False
    latents = 0
    corpora: dict[str, Corpus]

    @abc.abstractmethod
    def example_maker(self, config: RunConfig, sample: FlatCorpus) -> ExampleMaker:
        """For one stage's config. It refuses a model that cannot learn from its examples."""

    @abc.abstractmethod
    def score(self, model: Model, text: FlatCorpus, limit: int) -> dict[str, float]:
        """Of up to `limit` passages, with their number as "examples". The first is a loss."""

    def maker_at(self, maker: Any, step: int) -> ExampleMaker:
        """For a curriculum: what makes the batch after `step` others, at `maker`'s lengths."""
        return maker

    def passage_losses(
        self, model: Model, text: FlatCorpus, limit: int
    ) -> Float[np.ndarray, "passages 2"]:
        """The nats of each passage that `score` reads, and its number of targets."""
        raise UserError(f"{type(self).__name__} has no passage_losses, which a comparison needs")

    @staticmethod
    def loss(model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        return {"cross_entropy": cross_entropy(model(batch), batch)}

    def load(self, launch: Launch, mesh: Mesh) -> None:
        config, train = self.config, self.config.train
        self.corpora, self.held_out = open_corpora(config.data)
        self.fingerprints = {
            TRAINING_DATA: corpora_fingerprint(self.corpora.values()),
            HELD_OUT_TEXT: corpora_fingerprint(self.held_out.values()),
        }
        rows = local_rows(mesh, train.batch_size).tolist()
        first_steps = [0, *train.stages][: train.stage_of(train.steps) + 1]
        self._stages = [self._stage_after(step, rows) for step in first_steps]
        self.batches = grain.MapDataset.range(train.steps).map(
            lambda index: self._batches_at(index + 1)[index]
        )
        self._log_shares()

    def bookmarks(self, step: int) -> list[list[int]]:
        batches = self._batches_at(step)
        if own := batches.bookmarks(step):
            # Each host has read on in only some of the lanes.
            for theirs in from_every_host(np.array(own)):
                batches.add_bookmarks(theirs.tolist())
        return [list(bookmark) for bookmark in batches.bookmarks(step)]

    def resume(self, step: int, bookmarks: list[list[int]]) -> None:
        self._batches_at(step).add_bookmarks(bookmarks)

    def progress(self, step: int) -> dict[str, float]:
        self.bookmarks(step)  # They say how far the other hosts have read.
        epochs = self._batches_at(step).epochs(step)
        return {f"epochs/{name}" if name else "epochs": count for name, count in epochs.items()}

    def evaluate(self, model: Model) -> dict[str, float]:
        return self.scores_by_corpus(model, self.held_out, self.config.eval.max_examples)

    def scores_by_corpus(
        self, model: Model, texts: Mapping[str, FlatCorpus], limit: int | None
    ) -> dict[str, float]:
        """The mean of each score, and then each language's or corpus's own as "name/score"."""
        scores = {}
        for name, text in texts.items():
            self._checked_maker(model.config, text)
            share = max(limit // len(texts), 1) if limit else len(text.text)
            scores[name] = self.score(model, text, share)
        first, *_ = rows = scores.values()
        means = {name: statistics.fmean(row[name] for row in rows) for name in first}
        means["examples"] = sum(row.get("examples", 0) for row in rows)
        return means | {
            f"{name}/{k}": v for name, row in scores.items() for k, v in row.items() if name
        }

    def largest_batch(self) -> Batch:
        config = self.config
        maker = self.example_maker(config, FlatCorpus.from_documents([b"Any text will do."]))
        batch = pack(
            [[]] * config.train.batch_size,
            maker.input_length,
            maker.target_length,
            slots=_slots(config.model),
            latents=self.latents,
        )
        return batch._replace(text_bytes=batch.text_bytes + maker.raw_length)

    def _stage_after(self, first_step: int, rows: Sequence[int]) -> TrainingBatches:
        config = self.config.at_step(first_step + 1)
        makers = [self._checked_maker(config, text) for text in self.held_out.values()]
        # Where languages differ in bytes per id, the fewest suit all.
        maker = min(makers, key=lambda maker: maker.raw_length)
        require_lengths(config.model, maker.input_length, maker.target_length)
        return TrainingBatches(
            self.corpora,
            maker,
            alignment(config.model),
            config.seed,
            config.train.batch_size,
            rows,
            config.data.temperature,
            weights=config.data.weights,
            first_step=first_step,
            slots=_slots(config.model),
            latents=self.latents,
            maker_at=functools.partial(self.maker_at, maker),
        )

    def _batches_at(self, step: int) -> TrainingBatches:
        return self._stages[self.config.train.stage_of(step)]

    def _log_shares(self) -> None:
        batches, settings = self._stages[-1], corpus_settings(self.config.data)
        epochs = batches.epochs(self.config.train.steps)
        for name, corpus in self.corpora.items():
            if isinstance(corpus, StreamedCorpus):
                stored = tqdm.format_sizeof(sum(shard.size for shard in corpus.shards), "B")
                how = f"streamed from {len(corpus.shards):,} shard(s) of {stored} in all"
            else:
                how = f"{epochs[name]:.3g} epochs"
            title = f"{name} ({settings[name].path})" if name else settings[name].path
            log.info("%s: %.3g%% of the rows, %s", title, 100 * batches.shares[name], how)

    def _checked_maker(self, config: RunConfig, held_out: FlatCorpus) -> ExampleMaker:
        maker = self.example_maker(config, held_out)
        held_out_examples(held_out, maker, 2)  # Refuses text that is too short to score.
        return maker


def _slots(model: ModelConfig) -> int:
    return min(model.global_slots, MAX_PACKED_GLOBALS) if model.has_globals else 1


def bits(nats: float, count: float) -> float:
    return float(nats / count / math.log(2))
