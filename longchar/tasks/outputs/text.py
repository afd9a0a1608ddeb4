"""`data.target=text`: a summary, a correction, a transliteration. Only a decoder can write it."""

import dataclasses
import operator
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import regex

from longchar.config import DataConfig, RunConfig
from longchar.data.files import has_typed_records
from longchar.data.tokenizer import Tokenizer
from longchar.tasks.outputs.base import Output, SampleScorer
from longchar.tasks.records import Record, Row
from longchar.tasks.tables import read_table
from longchar.tasks.words import PUNCTUATION, WORD

ROUGE_METRICS = ("rouge1", "rouge2", "rougeLsum")
_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+|(?<=[。！？।])")  # noqa: RUF001
_LONGEST_TARGET = 4096

# Where a short text is rewritten letter by letter, the decoder must see each letter, and a table
# of n-grams would learn the training words by heart.
_SHORT_BYTES = 256
_TRANSDUCTION = {
    "model.downsample": 1,
    "model.ngram_rows": 0,
    "model.dropout": 0.2,
    "train.batch_size": 64,
    "train.steps": 1500,
    "optimizer.learning_rate": 4e-3,
    "optimizer.weight_decay": 0.1,
}


@dataclasses.dataclass(frozen=True)
class Text(Output):
    metrics = (*ROUGE_METRICS, "exact_match", "cer", "chrf")
    heads = ()
    is_written = is_free_text = True

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        if has_typed_records(path):  # Where a string that spells a list is meant as a text.
            return list(read_table(path, data.text_columns, data.label_column))
        return super().read(path, data)

    def parse(self, row: Row) -> str:
        if not (text := row.single_label().strip()):
            raise ValueError("the target text is empty")
        return text

    def defaults(
        self, records: Sequence[Record], config: RunConfig, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        model = config.model
        targets = tokenizer.for_targets.encode([record.label for record in records])
        room = model.decoder_max_positions if model.positions == "learned" else _LONGEST_TARGET
        defaults = {
            "data.target_length": min(max(config.data.target_length, *map(len, targets)), room)
        }
        inputs = statistics.median(
            len("".join(record.texts).encode(errors="replace")) for record in records
        )
        rewrites = inputs <= min(_SHORT_BYTES, 2 * statistics.median(map(len, targets)))
        return _TRANSDUCTION | defaults if rewrites and not config.init_from else defaults

    def to_text(self, label: str) -> str:
        return label

    def from_text(self, text: str) -> str:
        return text.strip()

    def score(
        self, labels: Sequence[str], predictions: Sequence[str], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        return self.sample_scorer(labels, predictions, outputs)(np.arange(len(labels)))

    def sample_scorer(
        self, labels: Sequence[str], predictions: Sequence[str], outputs: Sequence[np.ndarray]
    ) -> SampleScorer:
        """The character error rate and chrF are those of the whole set, not means over texts."""
        import jiwer
        import sacrebleu

        by_text = _rouge_by_text(labels, predictions)
        by_text["exact_match"] = 100 * np.array([*map(operator.eq, labels, predictions)])
        aligned = [*map(jiwer.process_characters, labels, predictions)]
        edits = np.array([one.substitutions + one.deletions + one.insertions for one in aligned])
        lengths = np.array([one.substitutions + one.deletions + one.hits for one in aligned])
        # The two halves of `corpus_score`, which sacreBLEU's own bootstrap also calls.
        chrf = sacrebleu.CHRF()
        counts = np.array(chrf._extract_corpus_statistics(predictions, [labels]))

        def score(sample: np.ndarray) -> dict[str, float]:
            return {name: float(values[sample].mean()) for name, values in by_text.items()} | {
                "cer": float(100 * edits[sample].sum() / max(lengths[sample].sum(), 1)),
                "chrf": chrf._compute_score_from_stats(counts[sample].sum(0).tolist()).score,
            }

        return score


def _rouge_by_text(labels: Sequence[str], predictions: Sequence[str]) -> dict[str, np.ndarray]:
    """F-measures from Google's rouge-score, with stemming."""
    from rouge_score import rouge_scorer, tokenizers

    class AnyScript(tokenizers.DefaultTokenizer):
        """The library's own keeps only ASCII, and would score a Russian summary 0."""

        def tokenize(self, text: str) -> list[str]:
            stems = super().tokenize
            words = WORD.findall(PUNCTUATION.sub(" ", text.lower()))
            return [stem for word in words for stem in (stems(word) if word.isascii() else [word])]

    scorer = rouge_scorer.RougeScorer(ROUGE_METRICS, tokenizer=AnyScript(use_stemmer=True))
    scores = [
        scorer.score(*(_SENTENCE_END.sub("\n", text) for text in pair))
        for pair in zip(labels, predictions, strict=True)
    ]
    return {m: 100 * np.array([row[m].fmeasure for row in scores]) for m in ROUGE_METRICS}
