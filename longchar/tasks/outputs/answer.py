"""`data.target=answer`: a stretch of a context, which a decoder writes or a head points at."""

import collections
import dataclasses
import re
import string
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import regex
from jaxtyping import Array, Float
from scipy import special

from longchar.attention.dense import MASKED
from longchar.batch import Batch, Example
from longchar.config import DataConfig, RunConfig
from longchar.data.tokenizer import Tokenizer
from longchar.models.losses import target_losses
from longchar.tasks.inputs import InputEncoder, Passage
from longchar.tasks.outputs.base import Output, SampleScorer, Typos
from longchar.tasks.records import Answers, Record, Row
from longchar.tasks.squad import QUESTION_FIELDS, read_squad
from longchar.tasks.words import PUNCTUATION, WORD

MAX_ANSWER_CHARACTERS = 200
# A head points at the first id to say that a window holds no answer.
_NOWHERE = (0, 0)

_ASCII_PUNCTUATION = regex.compile(f"[{regex.escape(string.punctuation)}]")
_TRIVIA_PUNCTUATION = regex.compile(f"[{regex.escape(string.punctuation)}\u2018\u2019\u00b4]")
_MLQA_CHINESE_WORD = re.compile(r"[\u4e00-\u9fa5]|[^\s\u4e00-\u9fa5]+")
_ARTICLES = {
    "en": r"\b(a|an|the)\b",
    "es": r"\b(un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "vi": r"\b(của|là|cái|chiếc|những)\b",
    # MLQA's script removes it inside words too.
    "ar": "\u0627\u0644",
}


@dataclasses.dataclass(frozen=True)
class Answer(Output):
    """`scoring` names the benchmark whose rules compare answers. MLQA's depend on `language`."""

    scoring: str = "any_script"
    language: str = "en"

    metrics = ("exact_match", "f1")
    heads = ("span",)
    head_size = 2
    is_written = is_free_text = keeps_field_order = True

    @classmethod
    def fields(cls, data: DataConfig) -> tuple[str, ...]:
        return QUESTION_FIELDS

    @classmethod
    def read(cls, path: Path, data: DataConfig) -> list[Row]:
        return read_squad(path, data.label_column)

    @classmethod
    def source_texts(cls, row: Row) -> tuple[str, ...]:
        _, context = row.texts
        return (context,)

    def parse(self, row: Row) -> Answers:
        return row.label

    def is_missing(self, row: Row) -> bool:
        return not row.label.texts

    def with_typos(self, record: Record, typos: Typos) -> Record:
        """The context stays clean, since the answer is a stretch of it."""
        question, context = record.texts
        return Record(("".join(typos(question)), context), record.label)

    def to_json(self, label: Answers) -> Sequence[str]:
        return label.texts

    def defaults(
        self, records: Sequence[Record], config: RunConfig, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        model, length = config.model, config.data.target_length
        room = model.decoder_max_positions if model.positions == "learned" else length
        unanswerable = not all(record.label.texts for record in records)
        return {"data.unanswerable": unanswerable, "data.target_length": min(length, room)}

    def passages(
        self, encoder: InputEncoder, inputs: Sequence[Sequence[str]]
    ) -> tuple[list[list[Passage]], int]:
        return encoder.windows(inputs)

    def passage_labels(
        self, passages: Sequence[Passage], label: Answers, is_written: bool
    ) -> Iterable[tuple[Passage, Answers]]:
        has_answer = [locate(passage, label) is not None for passage in passages]
        if label.texts and not any(has_answer):
            # Only a decoder can learn an answer that is no stretch of the context.
            return [(passages[0], label)] if is_written else []
        labels = (label if found else Answers(()) for found in has_answer)
        return zip(passages, labels, strict=True)

    def head_example(self, passage: Passage, label: Answers) -> Example:
        return passage.example._replace(targets=np.array(locate(passage, label) or _NOWHERE))

    @classmethod
    def loss(cls, outputs: Float[Array, "batch input 2"], batch: Batch) -> Float[Array, "batch 2"]:
        logits = jnp.where(batch.input_segments[..., None] != 0, outputs, MASKED)
        return target_losses(logits.mT, batch)

    def from_passages(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], data: DataConfig
    ) -> str:
        margin, answer, _ = max(map(best_answer, passages, outputs))
        return "" if data.unanswerable and margin <= 0 else answer

    def probabilities(
        self, passages: Sequence[Passage], outputs: Sequence[np.ndarray], prediction: Any
    ) -> dict[str, Any]:
        """Of its start and its end together, within their window."""
        *_, probability = max(map(best_answer, passages, outputs))
        return {"probability": probability if prediction else None}

    def to_text(self, label: Answers) -> str:
        return label.texts[0] if label.texts else ""

    def from_texts(self, texts: Sequence[str], log_probabilities: Sequence[float]) -> str:
        answers = zip(log_probabilities, map(str.strip, texts), strict=True)
        _, surest = max((pair for pair in answers if pair[1]), default=(0, ""))
        return surest

    def for_transformers(self) -> dict[str, Any]:
        return {}

    def score(
        self, labels: Sequence[Answers], predictions: Sequence[str], outputs: Sequence[np.ndarray]
    ) -> dict[str, float]:
        return self.sample_scorer(labels, predictions, outputs)(np.arange(len(labels)))

    def sample_scorer(
        self, labels: Sequence[Answers], predictions: Sequence[str], outputs: Sequence[np.ndarray]
    ) -> SampleScorer:
        """Each prediction counts against its closest answer. With no answer, only "" is right."""

        def words(text: str) -> list[str]:
            return _ANSWER_WORDS[self.scoring](text.lower(), self.language)

        matches, overlaps = [], []
        for label, guess in zip(labels, map(words, predictions), strict=True):
            answers = [words(text) for text in label.texts or [""]]
            matches.append(guess in answers)
            overlaps.append(max(_f1(guess, answer) for answer in answers))
        by_question = {"exact_match": np.array(matches), "f1": np.array(overlaps)}
        return lambda sample: {k: 100 * float(v[sample].mean()) for k, v in by_question.items()}


def locate(passage: Passage, answers: Answers) -> tuple[int, int] | None:
    """The positions of the answer's first and last id, if the window holds it whole."""
    if not answers.texts or not len(passage.positions):
        return None
    first, last, answer = passage.starts[0], passage.ends[-1], answers.texts[0]
    if answers.start >= 0 and passage.text.startswith(answer, answers.start):
        start = answers.start + len(answer) - len(answer.lstrip())
        end = start + len(answer.strip())
    else:
        names = "|".join(map(re.escape, sorted(answers.texts, key=len, reverse=True)))
        any_name = re.compile(rf"(?<![a-z])({names})(?![a-z])", re.IGNORECASE)
        found = any_name.search(passage.text, first, last + 1)
        start, end = found.span() if found else (0, 0)
    inside = passage.positions[(passage.ends > start) & (passage.starts < end)]
    return (inside[0], inside[-1]) if len(inside) and first <= start and end <= last else None


def best_answer(passage: Passage, logits: Float[np.ndarray, "input 2"]) -> tuple[float, str, float]:
    """By how much the best stretch beats "no answer here", its text, and its probability."""
    starts, ends = logits[passage.positions].T
    best, answer = -np.inf, ""
    for first in np.argsort(-starts)[:20]:
        stop = np.searchsorted(passage.starts, passage.starts[first] + MAX_ANSWER_CHARACTERS)
        last = first + ends[first:stop].argmax()
        if (total := starts[first] + ends[last]) > best:
            best, answer = total, passage.text[passage.starts[first] : passage.ends[last]]
    rivals = logits[np.insert(passage.positions, 0, 0)]
    probability = float(np.exp(best - special.logsumexp(rivals, axis=0).sum()))
    return best - logits[0].sum(), answer.strip(), probability


def _f1(guess: list[str], answer: list[str]) -> float:
    shared = (collections.Counter(guess) & collections.Counter(answer)).total()
    return 2 * shared / (len(guess) + len(answer)) if guess or answer else 1.0


def _without_articles(text: str, language: str = "en") -> str:
    return re.sub(_ARTICLES[language], " ", text) if language in _ARTICLES else text


def _squad_words(text: str, language: str) -> list[str]:
    """XQuAD and TyDiQA's gold passages use this script too, in every language."""
    return _without_articles(_ASCII_PUNCTUATION.sub("", text)).split()


def _mlqa_words(text: str, language: str) -> list[str]:
    bare = _without_articles(PUNCTUATION.sub("", text), language)
    return _MLQA_CHINESE_WORD.findall(bare) if language == "zh" else bare.split()


def _triviaqa_words(text: str, language: str) -> list[str]:
    return _without_articles(_TRIVIA_PUNCTUATION.sub(" ", text)).split()


def _any_script_words(text: str, language: str) -> list[str]:
    return WORD.findall(_without_articles(PUNCTUATION.sub("", text), language))


_ANSWER_WORDS = {
    "squad": _squad_words,
    "mlqa": _mlqa_words,
    "triviaqa": _triviaqa_words,
    "any_script": _any_script_words,
}
