"""What all objectives on raw text share: corpora, languages, stages and held-out passages."""

import abc
import math
import statistics
from collections.abc import Mapping

import grain
from jax.sharding import Mesh

from longchar.batch import Batch, pack
from longchar.checkpoints.provenance import HELD_OUT_TEXT, TRAINING_DATA
from longchar.config import RunConfig
from longchar.data.corpus import Corpus, FlatCorpus, corpora_fingerprint
from longchar.data.pretraining import ExampleMaker, held_out_examples, training_batches
from longchar.data.sources import by_language, open_text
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

# Slots cost time even when empty. Documents after this many in a row go without a global token.
MAX_PACKED_GLOBALS = 16


class TextObjective(Objective):
    """Learns from the corpus at `data.path`.

    Attributes:
      default_for_head: the `model.head` for which an empty `objective` means this one.
      scores_all_text: whether `longchar eval` goes beyond `eval.max_examples`.
      latents: the room in a row, if its examples have borders.
      corpora: after `load`, the training text by path.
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

    @staticmethod
    def loss(model: Transformer, batch: Batch) -> dict[str, LossTerm]:
        return {"cross_entropy": cross_entropy(model(batch), batch)}

    def load(self, launch: Launch, mesh: Mesh) -> None:
        config, train = self.config, self.config.train
        self.held_out: dict[str, FlatCorpus] = {}
        corpora = self.corpora = {}
        for language, data in by_language(config.data).items():
            try:
                corpora[data.path], self.held_out[language] = open_text(data)
            except UserError as error:
                raise UserError(f"language {language!r}: {error}" if language else error) from None
        self.fingerprints = {
            TRAINING_DATA: corpora_fingerprint(corpora.values()),
            HELD_OUT_TEXT: corpora_fingerprint(self.held_out.values()),
        }
        stages, rows = [], local_rows(mesh, train.batch_size).tolist()
        for stage in map(config.in_stage, range(train.stage_of(train.steps) + 1)):
            makers = [self._checked_maker(stage, text) for text in self.held_out.values()]
            # Where languages differ in bytes per id, the fewest suit all.
            maker = min(makers, key=lambda maker: maker.raw_length)
            require_lengths(stage.model, maker.input_length, maker.target_length)
            sampling = config.seed, train.batch_size, rows, config.data.temperature
            stages.append(
                training_batches(
                    corpora,
                    maker,
                    alignment(config.model),
                    *sampling,
                    _slots(config.model),
                    self.latents,
                )
            )
        self.batches = grain.MapDataset.range(train.steps).map(
            lambda index: stages[train.stage_of(index + 1)][index]
        )

    def evaluate(self, model: Model) -> dict[str, float]:
        return self.scores_by_language(model, self.held_out, self.config.eval.max_examples)

    def scores_by_language(
        self, model: Model, texts: Mapping[str, FlatCorpus], limit: int | None
    ) -> dict[str, float]:
        """The mean of each score, and then each language's own as "language/score"."""
        scores = {}
        for language, text in texts.items():
            self._checked_maker(model.config, text)
            share = max(limit // len(texts), 1) if limit else len(text.text)
            scores[language] = self.score(model, text, share)
        first, *_ = rows = scores.values()
        means = {name: statistics.fmean(row[name] for row in rows) for name in first}
        means["examples"] = sum(row.get("examples", 0) for row in rows)
        return means | {
            f"{lang}/{k}": v for lang, row in scores.items() for k, v in row.items() if lang
        }

    def largest_batch(self) -> Batch:
        config = self.config
        maker = self.example_maker(config, FlatCorpus.from_documents([b"Any text will do."]))
        return pack(
            [[]] * config.train.batch_size,
            maker.input_length,
            maker.target_length,
            slots=_slots(config.model),
            latents=self.latents,
        )

    def _checked_maker(self, config: RunConfig, held_out: FlatCorpus) -> ExampleMaker:
        maker = self.example_maker(config, held_out)
        held_out_examples(held_out, maker, 2)  # Refuses text that is too short to score.
        return maker


def _slots(model: ModelConfig) -> int:
    return min(model.global_slots, MAX_PACKED_GLOBALS) if model.has_globals else 1


def bits(nats: float, count: float) -> float:
    return float(nats / count / math.log(2))
